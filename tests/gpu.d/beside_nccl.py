"""allfold's all-reduce beside NCCL's, on threads and over loopback TCP."""

import shutil
from functools import partial
from pathlib import Path

from session import COMPANIONS, Session, Skipped
from speeds import GIB, MIB, ROUNDS, Times, bench, medians, read_times, run_torch

SIZES = [16 * MIB, 128 * MIB, GIB]
TCP_SIZES = [16 * MIB, 64 * MIB, 256 * MIB]
# NCCL's kernels wait for each other, so those of all ranks must fit on the GPU together.
NCCL_BLOCKS = 128


def build(session: Session) -> Path:
    if not session.nccl or not shutil.which("nvcc"):
        raise Skipped("it needs nvcc, and --nccl with NCCL 2.30 or later")
    program, source = session.scratch / "nccl_bench", COMPANIONS / "nccl_bench.cu"
    flags = [f"-I{session.nccl}/include", "-Xlinker", f"{session.nccl}/lib/libnccl.so.2"]
    session.run(120, "nvcc", "-O2", source, *flags, "-o", program)
    return program


def run_nccl(session: Session, program: Path, ranks: int) -> Times:
    variables = {
        "LD_LIBRARY_PATH": f"{session.nccl}/lib",
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_CTAS": str(NCCL_BLOCKS // ranks),
        "NCCL_SOCKET_IFNAME": "lo",
        "CUDA_MODULE_LOADING": "EAGER",
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    }
    return read_times(session.run(60, program, *map(str, [ranks, *SIZES]), **variables), "NCCL")


def compare(
    session: Session, name: str, times: Times, sides: tuple[str, str], target: float
) -> None:
    ours, theirs = sides
    sizes = sorted(size for label, size in times if label == ours)
    ratios = [times[theirs, size] / times[ours, size] for size in sizes]
    cells = [
        f"{size // MIB} MiB: {times[ours, size]:.0f} us, {ratio:.2f}x ({times[theirs, size]:.0f})"
        for size, ratio in zip(sizes, ratios)
    ]
    figures = f"{'; '.join(cells)}; target {target}x the speed of {theirs}"
    session.measured(figures, min(ratios) >= target, name)


def threads(session: Session) -> None:
    with session.step("all-reduce beside NCCL"):
        program = build(session)
        for ranks in (2, 4, 8):
            flags = (
                f"all-reduce --memory cuda --threads --ranks {ranks} -b 16M -e 1G -f 8 -n 20 -w 5"
            )
            ways = {"ring": "--algorithm ring", "tree": "--algorithm tree", "automatic": ""}
            ours = (partial(bench, session, way, f"{flags} {more}") for way, more in ways.items())
            times = medians(ROUNDS, partial(run_nccl, session, program, ranks), *ours)
            for way, other, target in [
                ("ring", "NCCL", 1),
                ("tree", "ring", 0.5),
                ("automatic", "NCCL", 1.5),
            ]:
                compare(session, f"{way}, {ranks} threads", times, (way, other), target)


def tcp(session: Session) -> None:
    def sockets() -> Times:
        variables = {"NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none", "NCCL_SOCKET_IFNAME": "lo"}
        sizes = ",".join(map(str, TCP_SIZES))
        text = run_torch(session, "nccl_rank.py", "all-reduce", TIMED_BYTES=sizes, **variables)
        return {("NCCL's sockets", size): time for (_, size), time in read_times(text, "").items()}

    with session.step("all-reduce over TCP, 2 processes"):
        flags = "all-reduce --backend tcp --memory cuda -b 16M -e 256M -f 4 -n 5 -w 2"
        times = medians(ROUNDS, partial(bench, session, "allfold", flags), sockets)
        compare(session, session.current, times, ("allfold", "NCCL's sockets"), 1)
