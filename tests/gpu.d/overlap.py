"""Times a matrix product beside an all-reduce of 256 MiB, with allfold and with NCCL by turns.

    overlap.py NCCL_LIBRARY RANKS

The ranks share GPU 0, and one thread makes all their calls. Each all-reduce has a stream of high
priority. A time is the median, in us, until the product and all the calls have ended.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any

import allfold
import cupy

BYTES = 256 << 20
SIDE = 8192
ROUNDS = 21
NCCL_FLOAT, NCCL_SUM = 7, 0

Start = Callable[[], list[Any]]


def nccl_calls(path: str, buffers: list[Any], streams: list[Any]) -> Start:
    nccl, ranks, pointer = ctypes.CDLL(path), len(buffers), ctypes.c_void_p
    comms = (pointer * ranks)()

    def check(status: int) -> None:
        if status:
            sys.exit(f"NCCL gave {status}")

    def start() -> list[Any]:
        check(nccl.ncclGroupStart())
        for comm, (given, sums), stream in zip(comms, buffers, streams):
            arrays = pointer(given.data.ptr), pointer(sums.data.ptr), ctypes.c_size_t(given.size)
            places = pointer(comm), pointer(stream.ptr)
            check(nccl.ncclAllReduce(*arrays, NCCL_FLOAT, NCCL_SUM, *places))
        check(nccl.ncclGroupEnd())
        return []

    check(nccl.ncclCommInitAll(comms, ranks, (ctypes.c_int * ranks)()))
    return start


def allfold_calls(buffers: list[Any], streams: list[Any]) -> Start:
    comms = allfold.threads(len(buffers))
    with ThreadPoolExecutor(len(comms)) as pool:
        list(pool.map(lambda comm: comm.attach_gpu(0), comms))

    def call(comm: allfold.Communicator, pair: Any, stream: Any) -> Any:
        with stream:
            return comm.all_reduce_async(pair[0], out=pair[1], stream=stream.ptr)

    return lambda: list(map(call, comms, buffers, streams))


def main() -> None:
    library, ranks = sys.argv[1], int(sys.argv[2])
    left, right = (cupy.random.rand(SIDE, SIDE, dtype="f4").astype("f2") - 0.5 for _ in "lr")
    product, compute = cupy.empty_like(left), cupy.cuda.Stream(non_blocking=True)
    buffers = [(cupy.ones(BYTES // 4, "f4"), cupy.zeros(BYTES // 4, "f4")) for _ in range(ranks)]
    streams = [cupy.cuda.Stream(non_blocking=True, priority=-1) for _ in range(ranks)]
    starts = {
        "alone": list,
        "allfold": allfold_calls(buffers, streams),
        "NCCL": nccl_calls(library, buffers, streams),
    }
    times: dict[str, list[float]] = {}
    wrong = dict.fromkeys(starts, 0)
    for label, start in [*starts.items()] * ROUNDS:
        for _, sums in buffers:
            sums.fill(0)
        cupy.cuda.Device().synchronize()
        began, calls = perf_counter(), start()
        with compute:
            cupy.matmul(left, right, out=product)
        compute.synchronize()
        times.setdefault(f"{label}, product", []).append(perf_counter() - began)
        for call in calls:
            call.wait()
        cupy.cuda.Device().synchronize()
        times.setdefault(f"{label}, both", []).append(perf_counter() - began)
        if label != "alone":
            wrong[label] += sum(int((sums != ranks).sum()) for _, sums in buffers)
    for label, samples in times.items():
        row = {"label": label, "bytes": BYTES, "time_us": median(samples) * 1e6}
        print(json.dumps(row | {"wrong": wrong[label.split(",")[0]]}), flush=True)
    # NCCL's communicators are still open.
    os._exit(0)


if __name__ == "__main__":
    main()
