"""Training gives the losses of a single process."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import allfold.torch
import torch
import torch.distributed as dist
import torch_training
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch_ranks import DEVICE, TORCHRUN, on_ranks
from torch_training import new_model, sharded, train


def check(losses_of_ranks):
    alone = torch.tensor(train(new_model()))
    assert alone[-1] < 0.6 * alone[0]
    torch.testing.assert_close(torch.tensor(losses_of_ranks).mean(0), alone, rtol=1e-4, atol=0)


def check_on_ranks(model, rank, size):
    dist.all_gather_object(losses := [None] * size, train(model, rank, size))
    check(losses)


def under_torchrun(script, *arguments):
    """What each of two ranks leaves in the folder that is its first argument."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*TORCHRUN, script, folder, *arguments], check=True, timeout=300)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


def test_ddp_and_fsdp2_under_torchrun():
    ranks = under_torchrun(torch_training.__file__)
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


@on_ranks(2)
def test_a_pipeline(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    def losses_of(parameters, step):
        optimiser, generator = torch.optim.SGD(parameters, lr=0.2), torch.Generator().manual_seed(1)
        for _ in range(4):
            examples = torch.randn(8, 16, generator=generator).to(DEVICE)
            optimiser.zero_grad()
            yield step(examples, examples.flip(1))
            optimiser.step()

    def new_layers():
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(size))
        return nn.Sequential(*layers).to(DEVICE)

    def step_alone(examples, targets):
        (loss := nn.functional.mse_loss(whole(examples), targets)).backward()
        return loss.item()

    def step_in_stages(examples, targets):
        if rank == 0:
            return schedule.step(examples)
        schedule.step(target=targets, losses=(losses := []))
        return torch.stack(losses).mean().item()

    alone = list(losses_of((whole := new_layers()).parameters(), step_alone))
    for kind in [ScheduleGPipe, Schedule1F1B]:
        stage = PipelineStage(part := new_layers()[rank], rank, size, DEVICE)
        schedule = kind(stage, 4, nn.functional.mse_loss)
        found = list(losses_of(part.parameters(), step_in_stages))
        torch.testing.assert_close(part.state_dict(), whole[rank].state_dict())
        if rank == 1:
            torch.testing.assert_close(found, alone, rtol=1e-5, atol=0)


@on_ranks(2, needs_torch="2.16")
def test_ddp_keeps_its_gradients_in_shared_buffers(rank, size):
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    check_on_ranks(nn.parallel.DistributedDataParallel(new_model(seed=rank)), rank, size)
    big = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024))
    big(torch.ones(1024)).sum().backward()
    assert allfold.torch.communicator().last_algorithm == "shared-window"
