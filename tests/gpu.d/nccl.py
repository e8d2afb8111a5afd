"""Unmodified PyTorch and NCCL on the plugin, beside NCCL's own socket transport."""

import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from session import COMPANIONS, Failed, Session, Skipped
from speeds import Times, read_times

LIBRARY = "libnccl_net_allfold.so"
CALLS = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all"]
# Ranks that share a GPU take turns on it, so times differ by this much from run to run.
NOISE = 0.05
# The order of those turns lasts for a job, and can double its times. Each side keeps its best job.
ROUNDS = 4


def run_job(session: Session, ranks: int, calls: list[str], **variables: str) -> tuple[Times, str]:
    """Gives the times, and NCCL's log."""
    if not find_spec("torch"):
        raise Skipped("this Python has no torch")
    logs = Path(tempfile.mkdtemp(dir=session.scratch))
    settings = {
        "NCCL_NET_PLUGIN": str(session.programs / LIBRARY),
        "NCCL_NET": "allfold",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,ENV",
        "NCCL_DEBUG_FILE": str(logs / "%p"),
        "ALLFOLD_BACKEND": "tcp",
    }
    job = ["run", "--ranks", str(ranks), "--", sys.executable, str(COMPANIONS / "nccl_rank.py")]
    try:
        text = session.run(90, session.allfold, *job, *calls, **(settings | variables))
    finally:
        log = "".join(path.read_text(errors="replace") for path in sorted(logs.iterdir()))
        with session.log.open("a") as kept:
            kept.write(log)
        for warning in [line for line in log.splitlines() if " WARN " in line][:10]:
            print(warning, flush=True)
    return read_times(text, "NCCL"), log


def counted(pattern: str, log: str) -> int:
    return sum(map(int, re.findall(pattern, log)))


def on_plugin(session: Session, ranks: int) -> tuple[Times, int]:
    """Gives the times, and the bytes that the plugin carried."""
    times, log = run_job(session, ranks, CALLS)
    sent, received = (
        counted(rf"NET/allfold: closed .*: {verb} (\d+) bytes", log)
        for verb in ("sent", "received")
    )
    # Each call moves at least this, over all ranks.
    least = sum(size for _, size in times) * (ranks - 1)
    if sent != received or sent < least:
        raise Failed(f"the plugin sent {sent} bytes and received {received}; expected over {least}")
    return times, sent


def on_sockets(session: Session, ranks: int) -> Times:
    times, log = run_job(session, ranks, CALLS, NCCL_NET="Socket", NCCL_NET_PLUGIN="none")
    if "NET/allfold" in log:
        raise Failed("the plugin took part in the run without it")
    return times


def compare(session: Session, ranks: int) -> None:
    ours, theirs = [], []
    for _ in range(ROUNDS):
        times, sent = on_plugin(session, ranks)
        ours.append(times)
        theirs.append(on_sockets(session, ranks))
    session.passed(f"{len(CALLS)} calls right; the plugin carried {sent} bytes")
    ratios = []
    for call, size in times:
        time, other = (min(job[call, size] for job in jobs) for jobs in (ours, theirs))
        ratios.append(ratio := other / time)
        figures = f"{time:.0f} us, {ratio:.2f}x the speed of Socket ({other:.0f} us)"
        session.measured(figures, ratio >= 1 - NOISE, f"NCCL, {ranks} ranks, {call}, {size} B")
    session.measured(f"{geometric_mean(ratios):.2f}x the speed of Socket in the geometric mean")


def coll_net(session: Session) -> None:
    command = [str(session.allfold), "aggregator"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as aggregator:
        try:
            if not (address := aggregator.stdout and aggregator.stdout.readline().strip()):
                raise Failed("the aggregator did not start")
            times, log = run_job(
                session,
                2,
                ["all-reduce"],
                ALLFOLD_AGGREGATOR=address,
                NCCL_COLLNET_ENABLE="1",
                # CollNetDirect needs an NVSwitch, and NCCL's model may prefer a ring.
                NCCL_ALGO="allreduce:CollNetChain",
            )
        finally:
            aggregator.terminate()
    reduced = counted(r"NET/allfold: .*CollNet.*reduced (\d+) bytes", log)
    (_, largest), time = max(times.items())
    if reduced < largest:
        raise Failed(f"the plugin's CollNet reduced {reduced} bytes; expected over {largest}")
    session.passed(f"the aggregator reduced {reduced} bytes; {largest} B in {time:.0f} us")


def plugin(session: Session) -> None:
    for ranks in (2, 4):
        with session.step(f"NCCL on the plugin, {ranks} ranks"):
            compare(session, ranks)
    with session.step("NCCL's CollNet on the aggregator"):
        coll_net(session)
