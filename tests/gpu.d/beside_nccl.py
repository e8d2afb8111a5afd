"""allfold's collectives beside NCCL's, on threads and over loopback TCP."""

import shutil
import sys
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from session import COMPANIONS, PACKAGE, Session, Skipped
from speeds import MIB, ROUNDS, Times, bench, medians, read_times, run_torch

RANKS = (2, 4, 8)
LEAST, MOST, MOST_IN_GRAPH = 64, 128 * MIB, 32 << 10
TCP_SIZES = [16 * MIB, 64 * MIB, 256 * MIB]
# NCCL's kernels wait for each other, so those of all ranks must fit on the GPU together.
NCCL_BLOCKS = 128
# For both, when they are limited alike.
SAME_BLOCKS = 8


def build(session: Session) -> Path:
    if not session.nccl or not shutil.which("nvcc"):
        raise Skipped("it needs nvcc, and --nccl with NCCL 2.30 or later")
    program, source = session.scratch / "nccl_bench", COMPANIONS / "nccl_bench.cu"
    flags = [f"-I{session.nccl}/include", "-Xlinker", f"{session.nccl}/lib/libnccl.so.2"]
    session.run(120, "nvcc", "-O2", source, *flags, "-o", program)
    return program


def nccl_variables(session: Session, blocks: int) -> dict[str, str]:
    return {
        "LD_LIBRARY_PATH": f"{session.nccl}/lib",
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_CTAS": str(blocks),
        "NCCL_SOCKET_IFNAME": "lo",
        # A thread that connects in its first call waits for the kernels of the others.
        "NCCL_RUNTIME_CONNECT": "0",
        "CUDA_MODULE_LOADING": "EAGER",
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    }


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


def sweep(
    session: Session, program: Path, ranks: int, case: str, blocks: int | None = None
) -> tuple[list[int], Times]:
    """`case` is an operation, perhaps with `--graph` behind it."""
    operation, *mode = case.split()
    most = MOST_IN_GRAPH if mode else MOST
    factor = 2 if operation == "all-reduce" and not blocks else 8
    limit = {"ALLFOLD_GPU_MAX_BLOCKS": str(blocks)} if blocks else {}
    flags = f"{case} --memory cuda --threads --ranks {ranks} -b {LEAST} -e {most} -f {factor}"
    times = bench(session, "allfold", flags, **limit)
    command = [program, *map(str, [ranks, operation, LEAST, most, factor, *mode])]
    variables = nccl_variables(session, blocks or NCCL_BLOCKS // ranks)
    times |= read_times(session.run(20, *command, **variables), "NCCL")
    return sorted({size for _, size in times}), times


def threads(session: Session, blocks: int | None = None) -> None:
    # The least that the geometric mean of the speeds may be, and that any of them may be.
    targets = {"all-reduce": (1.5, 1.0), "all-reduce --graph": (1.5, 1.5)}
    targets |= dict.fromkeys(["all-gather", "reduce-scatter", "all-to-all"], (1.0, 1.0))
    programs: list[Path] = []
    with session.step("NCCL's benchmark"):
        programs.append(build(session))
    for program, ranks, case in product(programs, RANKS, targets):
        name = f"{case}, {ranks} threads" + (f", {blocks} blocks" if blocks else "")
        with session.step(name):
            sizes, times = sweep(session, program, ranks, case, blocks)
            ratios = [times["NCCL", size] / times["allfold", size] for size in sizes]
            cells = (f"{it}: {times['allfold', it]:.1f} ({times['NCCL', it]:.1f})" for it in sizes)
            print("in us (NCCL's):", *cells, flush=True)
            mean, (least, size) = geometric_mean(ratios), min(zip(ratios, sizes))
            mean_target, least_target = targets[case]
            figures = f"{mean:.2f}x NCCL's speed, and at worst {least:.2f}x, at {size} B"
            is_met = None if blocks else mean >= mean_target and least >= least_target
            target = "" if blocks else f"; targets {mean_target}x and {least_target}x"
            session.measured(figures + target, is_met)


def same_blocks(session: Session) -> None:
    threads(session, SAME_BLOCKS)


def overlap(session: Session) -> None:
    with session.step("a matrix product beside an all-reduce"):
        if not (session.nccl and find_spec("cupy") and any(PACKAGE.glob("allfold/_native*.so"))):
            raise Skipped("it needs --nccl, CuPy and the built Python package")
        for ranks in RANKS:
            script = [COMPANIONS / "overlap.py", session.nccl / "lib/libnccl.so.2", str(ranks)]
            variables = nccl_variables(session, NCCL_BLOCKS // ranks)
            text = session.run(60, sys.executable, *script, PYTHONPATH=str(PACKAGE), **variables)
            times = {label: time for (label, _), time in read_times(text, "overlap").items()}
            figures = "; ".join(f"{label}: {time:.0f} us" for label, time in times.items())
            is_met = all(
                times[f"allfold, {it}"] <= times[f"NCCL, {it}"] for it in ("product", "both")
            )
            session.measured(figures, is_met, f"product beside 256 MiB, {ranks} threads")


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
