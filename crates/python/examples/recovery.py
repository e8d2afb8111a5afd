"""Trains with DDP through the death of a rank: fail, shrink, take a replacement, restore the state.

    allfold run --ranks 3 --respawn 1 -- python recovery.py --kill 1

Every step has the same batch however many ranks share it, so the result is that of a run without a
fault. Add `--device cuda` to train on GPUs.
"""

import argparse
import io
import os
import signal

import allfold.torch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, FATAL_STEP = 20, 48, 8


class Training:
    """All the state, which every rank has in full."""

    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        self.model = torch.nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9)
        self.device, self.step = device, 0

    def restored(self) -> "Training":
        """A copy of the newest state of any rank. A fault can leave some ranks a step ahead."""
        steps = [0] * dist.get_world_size()
        dist.all_gather_object(steps, self.step)
        saved = io.BytesIO()
        torch.save((self.model.state_dict(), self.optimizer.state_dict()), saved)
        dist.broadcast_object_list(newest := [saved.getvalue()], src=steps.index(max(steps)))
        weights, momenta = torch.load(io.BytesIO(newest[0]), map_location=self.device)
        # A new model has none of the hooks that the old group's DDP has put on this one.
        copy = Training(self.device)
        copy.model.load_state_dict(weights)
        copy.optimizer.load_state_dict(momenta)
        copy.step = max(steps)
        return copy

    def run(self, is_doomed: bool) -> None:
        model = DistributedDataParallel(self.model)
        rank, size = dist.get_rank(), dist.get_world_size()
        while self.step < STEPS:
            if is_doomed and self.step == FATAL_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(self.step))
            inputs = batch[rank::size].to(self.device)
            errors = model(inputs) - inputs.sin().sum(1, keepdim=True)
            self.optimizer.zero_grad()
            (errors.square().sum() * size / BATCH).backward()
            # On a GPU, `backward` does not wait. This raises before bad gradients reach the weights.
            dist.barrier()
            self.optimizer.step()
            self.step += 1


def recover(patience: float) -> None:
    allfold.torch.shrink()
    if missing := int(os.environ["WORLD_SIZE"]) - dist.get_world_size():
        try:
            allfold.torch.grow(missing, timeout=patience)
        except allfold.Error as error:
            print(f"going on with {dist.get_world_size()} ranks: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--kill", type=int, help="the rank that dies half way")
    parser.add_argument("--patience", type=float, default=120, help="seconds to wait for a rank")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    training = Training(torch.device(arguments.device))
    # In a replacement, this returns once the survivors have called `grow`.
    dist.init_process_group("allfold")
    is_doomed = dist.get_rank() == arguments.kill and not allfold.torch.communicator().is_newcomer
    while True:
        try:
            training = training.restored()
            training.run(is_doomed)
            break
        except RuntimeError as error:
            if not (cause := allfold.torch.cause(error)):
                raise
            print(f"step {training.step} failed because of ranks {cause.blamed}")
        recover(arguments.patience)

    weights = torch.nn.utils.parameters_to_vector(training.model.parameters())
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: the norm is {weights.norm():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
