"""The parts that time allfold beside something else. Contenders take turns, round by round."""

import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from session import COMPANIONS, PACKAGE, Failed, Session, Skipped

MIB = 1 << 20
GIB = 1 << 30
ROUNDS = 3
ONE_SIDED_CALLS = 200
ONE_SIDED_WARMUP = 20
SHORT_BYTES = 32 << 10

# Microseconds for each case.
Times = dict[tuple[str, int], float]


def read_times(text: str, label: str) -> Times:
    """Takes lines of JSON as `allfold bench` prints them, which may have labels of their own."""
    rows = [json.loads(line[line.index("{") :]) for line in text.splitlines() if '"bytes"' in line]
    if not rows or any(row["wrong"] != 0 for row in rows):
        raise Failed(f"{label} gave wrong results, or none")
    return {(row.get("label", label), row["bytes"]): row["time_us"] for row in rows}


def bench(session: Session, label: str, flags: str, **variables: str) -> Times:
    text = session.run(60, session.allfold, "bench", *flags.split(), "--json", **variables)
    return read_times(text, label)


def medians(rounds: int, *contenders: Callable[[], Times]) -> Times:
    samples: dict[tuple[str, int], list[float]] = {}
    for contender in contenders * rounds:
        for case, time in contender().items():
            samples.setdefault(case, []).append(time)
    return {case: median(times) for case, times in samples.items()}


def all_reduce(session: Session) -> None:
    with session.step("all-reduce"):
        flags = f"all-reduce --memory cuda -b 8 -e 1G -f {GIB // 8}"
        copy = [sys.executable, str(COMPANIONS / "device_copy.py"), str(GIB)]
        ways = {"threads": "--threads", "processes": "", "processes, registered": "--registered"}
        times = medians(
            ROUNDS,
            lambda: read_times(session.run(30, *copy), "copy"),
            *(partial(bench, session, way, f"{flags} {more}") for way, more in ways.items()),
        )
        copy_rate = 2 * GIB / times["copy", GIB] / 1e3
        session.measured(f"{copy_rate:.0f} GB/s, read plus written", name="device copy, 1 GiB")
        for way in ways:
            small, large = times[way, 8], times[way, GIB]
            # Both inputs are read, and both outputs written.
            share = 4 * GIB / large / 1e3 / copy_rate
            figures = (
                f"8 B in {small:.0f} us; 1 GiB in {large:.0f} us, {share:.0%} of the copy rate"
            )
            is_met = share >= 0.9 and small <= 30 if way == "threads" else None
            target = "" if is_met is None else "; targets 30 us and 90%"
            session.measured(figures + target, is_met, f"all-reduce, 2 {way}")

    with session.step("all-reduce by Gloo, 2 processes"):
        times = read_times(run_torch(session, "gloo.py", GLOO_SOCKET_IFNAME="lo"), "Gloo")
        session.measured(f"8 B in {times['Gloo', 8]:.0f} us, 1 GiB in {times['Gloo', GIB]:.0f} us")


def build_nvshmem(session: Session) -> Callable[[], Times]:
    spec = find_spec("nvidia") and find_spec("nvidia.nvshmem")
    nvcc = shutil.which("nvcc")
    if not (spec and spec.submodule_search_locations and nvcc and shutil.which("mpicxx")):
        raise Skipped("it needs the Python package nvidia.nvshmem, CUDA's toolkit and Open MPI")
    nvshmem, cuda = Path(spec.submodule_search_locations[0]), Path(nvcc).resolve().parent.parent
    program = session.scratch / "nvshmem"
    includes = [f"-I{it}" for it in (nvshmem / "include", cuda / "include", cuda / "include/cccl")]
    folders = [f"-L{it}" for it in (nvshmem / "lib", cuda / "lib64")]
    libraries = ["-l:libnvshmem_host.so.3", "-lcudart"]
    # Unlike a run path, this also holds for the plugins that NVSHMEM loads.
    path = f"-Wl,--disable-new-dtags,-rpath,{nvshmem}/lib:{cuda}/lib64"
    source = COMPANIONS / "nvshmem.cpp"
    session.run(60, "mpicxx", "-O2", source, "-o", program, *includes, *folders, *libraries, path)

    mpirun = "mpirun --allow-run-as-root --oversubscribe --bind-to none -np 2"
    mpirun += " --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    command = [*mpirun.split(), str(program), str(ONE_SIDED_CALLS), str(ONE_SIDED_WARMUP)]
    return lambda: read_times(session.run(30, *command, NVSHMEM_REMOTE_TRANSPORT="none"), "NVSHMEM")


def one_sided(session: Session) -> None:
    contenders: list[Callable[[], Times]] = []
    with session.step("NVSHMEM"):
        contenders.append(build_nvshmem(session))
    with session.step("put and get"):
        ways = [f"{call} --issue {by}" for by in ("stream", "host") for call in ("put", "get")]
        flags = f"--memory cuda -b 8 -e 256M -f 2 -n {ONE_SIDED_CALLS} -w {ONE_SIDED_WARMUP}"
        contenders += [partial(bench, session, way, f"{way} {flags}") for way in ways]
        joined = [
            f"{call} {how}" for how in ("--issue batch", "--graph") for call in ("put", "get")
        ]
        short = f"--memory cuda -b 8 -e {SHORT_BYTES} -f 8 -n {10 * ONE_SIDED_CALLS}"
        contenders += [partial(bench, session, way, f"{way} {short}") for way in joined]
        times = medians(ROUNDS, *contenders)
        sizes = sorted({size for _, size in times})
        print(f"{'us, and NVSHMEM':>15}", *(f"{way:>19}" for way in ways))
        for size in sizes:
            pairs = [(times[way, size], times.get((f"NVSHMEM {way}", size))) for way in ways]
            cells = [
                f"{ours:10.2f} {f'{theirs:.2f}' if theirs else '':>8}" for ours, theirs in pairs
            ]
            print(f"{size:13} B", *cells, flush=True)
        for way in ways:
            compare_with_nvshmem(session, way, sizes, times)
        for way in joined:
            own = {size: time for (label, size), time in times.items() if label == way}
            figures = f"{min(own.values()):.2f} to {max(own.values()):.2f} us"
            theirs = f"NVSHMEM {way.split()[0]} --issue stream"
            ratio = min(times.get((theirs, size), 0) / time for size, time in own.items())
            beside = (
                f", at worst {ratio:.1f}x NVSHMEM's speed on a stream; target 3x" if ratio else ""
            )
            session.measured(figures + beside, ratio >= 3 if ratio else None, way)


def compare_with_nvshmem(session: Session, way: str, sizes: list[int], times: Times) -> None:
    ends = f"{times[way, sizes[0]]:.2f} to {times[way, sizes[-1]]:.0f} us"
    if (f"NVSHMEM {way}", sizes[0]) not in times:
        session.measured(ends, name=way)
        return
    targets = [(way, sizes, 1)]
    if way.endswith("host"):
        targets.append((f"{way}, to 1 MiB", [size for size in sizes if size <= MIB], 2))
    for name, among, target in targets:
        ratio, size = min((times[f"NVSHMEM {way}", it] / times[way, it], it) for it in among)
        figures = f"at worst {ratio:.2f}x NVSHMEM's speed, at {size} B; target {target}x"
        session.measured(figures, ratio >= target, name)


def run_torch(session: Session, script: str, *arguments: str, **variables: str) -> str:
    if not find_spec("torch"):
        raise Skipped("this Python has no torch")
    job = ["run", "--ranks", "2", "--", sys.executable, str(COMPANIONS / script), *arguments]
    return session.run(60, session.allfold, *job, **variables)


def hosts(session: Session) -> None:
    def on_hosts(each: int) -> Times:
        flags = "bench all-reduce --memory cuda -b 128M -e 128M -n 4 -w 2 --json"
        command = [*session.two_hosts(each), session.allfold, *flags.split()]
        return read_times(session.run(60, *command), str(each))

    with session.step("all-reduce, 128 MiB, 2 hosts"):
        times = medians(ROUNDS, partial(on_hosts, 1), partial(on_hosts, 4))
        one, four = (times[each, 128 * MIB] / 1e3 for each in "14")
        session.measured(
            f"{four:.1f} ms with 4 ranks each; target {one:.1f} ms, as with 1", four <= one
        )


def torch_send(session: Session) -> None:
    with session.step("send through torch, 256 MiB, 2 processes"):
        if not any(PACKAGE.glob("allfold/_native*.so")):
            raise Skipped("the Python package is not built; scripts/test-python builds it")
        text = run_torch(session, "torch_send.py", PYTHONPATH=str(PACKAGE))
        time = read_times(text, "send")["send", 256 * MIB]
        session.measured(f"{time:.0f} us; target 2000 us", time <= 2000)
