"""Training gives the losses of a single process."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch_training
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch_ranks import DEVICE, on_ranks
from torch_training import new_model, sharded, train


def check(losses_of_ranks):
    alone = torch.tensor(train(new_model()))
    assert alone[-1] < 0.6 * alone[0]
    torch.testing.assert_close(torch.tensor(losses_of_ranks).mean(0), alone, rtol=1e-4, atol=0)


def check_on_ranks(model, rank, size):
    dist.all_gather_object(losses := [None] * size, train(model, rank, size))
    check(losses)


def test_ddp_and_fsdp2_under_torchrun():
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    torchrun += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *torchrun.split(), torch_training.__file__, folder]
        subprocess.run(command, check=True, timeout=300)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    for name in ["DDP", "FSDP2"]:
        check([losses[name] for losses in ranks])


@on_ranks(2)
def test_ddp_with_a_hook_and_a_search_for_unused_parameters(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(
        new_model(seed=rank), find_unused_parameters=True, gradient_as_bucket_view=True
    )
    model.register_comm_hook(None, allreduce_hook)
    check_on_ranks(model, rank, size)


@on_ranks(4)
def test_fsdp2_with_replicas(rank, size):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()  # Or the mesh picks a GPU for each rank.
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("replicas", "shards"))
    check_on_ranks(sharded(new_model(), mesh), rank, size)
