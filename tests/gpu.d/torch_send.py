"""One rank's part in timing sends of a CUDA tensor through torch, there and back. Each is awaited."""

import json
import time
from statistics import median

import allfold.torch  # noqa: F401 - registers the back end
import torch
import torch.distributed as dist

SIZE = 256 << 20


def seconds_per_send(data: torch.Tensor, found: torch.Tensor) -> float:
    start = time.perf_counter()
    for sender in (0, 1):
        if dist.get_rank() == sender:
            dist.send(found if sender else data, 1 - sender)
        else:
            dist.recv(found, sender)
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / 2


def main() -> None:
    dist.init_process_group("allfold")
    data = torch.arange(SIZE // 4, dtype=torch.int32, device="cuda")
    found = torch.zeros_like(data)
    time_us = median(seconds_per_send(data, found) for _ in range(21)) * 1e6
    if dist.get_rank() == 0:
        print(json.dumps({"bytes": SIZE, "time_us": time_us, "wrong": int((found != data).sum())}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
