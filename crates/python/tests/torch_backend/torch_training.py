"""Trains a small transformer. Under torchrun, each rank writes its losses to the given folder."""

import json
import os
import sys
from pathlib import Path

import allfold.torch  # noqa: F401 - registers the back end
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
WORDS, WIDTH, LENGTH, BATCH, STEPS = 31, 24, 9, 8, 8


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 45, dropout=0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=words.device)
        hidden = self.embedding(words)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.head(hidden)


def new_model(seed=0):
    torch.manual_seed(seed)
    return Transformer().to(DEVICE)


def train(model, rank=0, size=1):
    """Gives this rank's loss in each step."""
    # Unlike Adam, this shows a gradient that has the wrong scale.
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    generator = torch.Generator().manual_seed(1)
    losses = []
    for _ in range(STEPS):
        first = torch.randint(WORDS, (BATCH, 1), generator=generator)
        text = ((first + 3 * torch.arange(LENGTH + 1)) % WORDS).chunk(size)[rank].to(DEVICE)
        loss = nn.functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


def sharded(model, mesh):
    for part in [*model.layers, model]:
        fully_shard(part, mesh=mesh)
    return model


def main():
    if DEVICE.type == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()  # Or the mesh picks a GPU for each rank.
    dist.init_process_group("allfold")
    rank, size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(DEVICE.type, (size,))
    models = {
        # DDP must give every rank the weights of rank 0, and has several buckets to reduce.
        "DDP": nn.parallel.DistributedDataParallel(new_model(seed=rank), bucket_cap_mb=0.005),
        "FSDP2": sharded(new_model(), mesh),
    }
    losses = {name: train(model, rank, size) for name, model in models.items()}
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
