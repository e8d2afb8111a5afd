"""Times cuMemcpyDtoD of as many bytes as the argument says, on GPU 0."""

import json
import sys
import time
from ctypes import CDLL, byref, c_size_t, c_ubyte, c_uint64, c_void_p

COPIES = 50


def main(size: int) -> None:
    driver = CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := driver[name](*arguments):
            sys.exit(f"{name} failed with error {status}")

    def seconds_per_copy() -> float:
        start = time.perf_counter()
        for _ in range(COPIES):
            call("cuMemcpyDtoD_v2", target, source, c_size_t(size))
        call("cuCtxSynchronize")
        return (time.perf_counter() - start) / COPIES

    context, source, target, last = c_void_p(), c_uint64(), c_uint64(), c_ubyte()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    for value, buffer in enumerate((target, source)):
        call("cuMemAlloc_v2", byref(buffer), c_size_t(size))
        call("cuMemsetD8_v2", buffer, value, c_size_t(size))
    seconds_per_copy()
    time_us = seconds_per_copy() * 1e6
    call("cuMemcpyDtoH_v2", byref(last), c_uint64(target.value + size - 1), c_size_t(1))
    print(json.dumps({"bytes": size, "time_us": time_us, "wrong": int(last.value != 1)}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
