"""Times all-reduce on NumPy arrays as mpi_bench.c does on C's, for compare-peers.

numpy_bench.py allfold|mpi4py all-reduce MIN_BYTES MAX_BYTES FACTOR
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

SECONDS_PER_REPEAT = 0.05

Array = NDArray[Any]
# Makes this many calls in the library's plainest form.
Repeat = Callable[[Array, Array, int], None]


def join_allfold() -> tuple[int, int, Repeat]:
    import allfold

    comm = allfold.init()
    cores = sorted(os.sched_getaffinity(0))
    if comm.size <= len(cores):  # The MPI launchers do this for their ranks.
        os.sched_setaffinity(0, [cores[comm.rank]])

    def repeat(array: Array, out: Array, calls: int) -> None:
        for _ in range(calls):
            comm.all_reduce(array, out=out)

    return comm.rank, comm.size, repeat


def join_mpi4py() -> tuple[int, int, Repeat]:
    import mpi4py

    mpi4py.rc.thread_level = "single"  # The default makes every call take locks.
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def repeat(array: Array, out: Array, calls: int) -> None:
        for _ in range(calls):
            comm.Allreduce(array, out)

    return comm.rank, comm.size, repeat


def main() -> None:
    library, _, *numbers = sys.argv[1:]
    size, largest, factor = map(int, numbers)
    rank, ranks, repeat = {"allfold": join_allfold, "mpi4py": join_mpi4py}[library]()

    def slowest(seconds: float) -> float:
        own, everyone = np.zeros((2, ranks))
        own[rank] = seconds
        repeat(own, everyone, 1)
        return float(everyone.max())

    def seconds_per_call(array: Array, out: Array, calls: int) -> float:
        slowest(0)
        start = time.perf_counter()
        repeat(array, out, calls)
        return slowest(time.perf_counter() - start) / calls

    while size <= largest:
        pattern = np.resize(np.arange(251, dtype="float32"), size // 4)
        array, out = pattern + rank, np.zeros_like(pattern)
        calls, estimate = 1, seconds_per_call(array, out, 1)
        while calls == 1 or estimate * calls < SECONDS_PER_REPEAT / 5:
            calls *= 2
            estimate = seconds_per_call(array, out, calls)
        calls = max(1, int(SECONDS_PER_REPEAT / estimate))
        out[:] = 0
        seconds = statistics.median(seconds_per_call(array, out, calls) for _ in range(3))
        if not np.array_equal(out, ranks * pattern + sum(range(ranks))):
            sys.exit(f"wrong result: rank {rank}, {size} bytes")
        if rank == 0:
            print(size, f"{seconds * 1e6:.4f}")
        size *= factor


if __name__ == "__main__":
    main()
