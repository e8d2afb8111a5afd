"""One rank's part in checking and timing PyTorch's own NCCL back end. Arguments name the calls."""

import json
import os
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

# Elements for each rank: odd, so that the last chunks are short.
CHECKED_COUNTS = [1, 1_001, 300_007]
# Bytes in all, and the calls that are timed.
TIMED = {16: 9, 1 << 20: 9, 64 << 20: 5}
if sizes := os.environ.get("TIMED_BYTES"):
    TIMED = dict.fromkeys(map(int, sizes.split(",")), 5)

# The call, what it fills, and what that must then hold.
Case = tuple[Callable[[], object], torch.Tensor, torch.Tensor]


def values(rank: int, count: int) -> torch.Tensor:
    """Small whole numbers, so that sums are exact in any order."""
    return ((torch.arange(count, device="cuda") * 7 + rank * 13) % 251).float()


def prepare(name: str, count: int) -> Case:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    inputs = torch.stack([values(it, ranks * count) for it in range(ranks)])
    own, share = inputs[rank].clone(), slice(rank * count, (rank + 1) * count)
    output = torch.full_like(own, -1)
    if name == "all-reduce":
        return lambda: dist.all_reduce(own), own, inputs.sum(0)
    if name == "all-gather":
        part = own[:count]
        return (
            lambda: dist.all_gather_into_tensor(output, part),
            output,
            inputs[:, :count].flatten(),
        )
    if name == "reduce-scatter":
        part = output[:count]
        return lambda: dist.reduce_scatter_tensor(part, own), part, inputs.sum(0)[share]
    if name == "all-to-all":
        return lambda: dist.all_to_all_single(output, own), output, inputs[:, share].flatten()
    raise ValueError(f"there is no call {name}")


def seconds(call: Callable[[], object]) -> float:
    # The ranks start together.
    dist.all_reduce(torch.zeros(1, device="cuda"))
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def checked(name: str, count: int) -> Callable[[], object]:
    call, output, expected = prepare(name, count)
    call()
    if wrong := int((output != expected).sum()):
        sys.exit(f"rank {dist.get_rank()}: {name} left {wrong} of {output.numel()} elements wrong")
    return call


def main() -> None:
    # NCCL takes two ranks on one GPU only if they seem to be on different hosts.
    os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    for name in sys.argv[1:]:
        for count in CHECKED_COUNTS:
            checked(name, count)
        for size, calls in TIMED.items():
            call = checked(name, size // 4 // dist.get_world_size())
            time_us = median(seconds(call) for _ in range(calls)) * 1e6
            # A wrong element has ended the job by now.
            row = {"label": name, "bytes": size, "time_us": time_us, "wrong": 0}
            if dist.get_rank() == 0:
                print(json.dumps(row), flush=True)
    # Its connections close here, and the plugin logs its counters.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
