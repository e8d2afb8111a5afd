"""One rank's part in timing Gloo's all-reduce of CUDA tensors."""

import json
import time

import torch
import torch.distributed as dist


def seconds_per_call(data: torch.Tensor, calls: int) -> float:
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(data)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def main() -> None:
    dist.init_process_group("gloo")
    for size, calls in [(8, 100), (1 << 30, 2)]:
        data = torch.ones(size // 4, device="cuda")
        seconds_per_call(data, 1)
        wrong = int((data != dist.get_world_size()).sum())
        time_us = seconds_per_call(data, calls) * 1e6
        if dist.get_rank() == 0:
            print(json.dumps({"bytes": size, "time_us": time_us, "wrong": wrong}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
