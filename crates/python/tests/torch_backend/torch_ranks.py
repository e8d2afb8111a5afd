"""Runs tests on ranks that are forked from one process, which has imported torch for all.

Nothing here needs pytest, so that `on_gpu.py` can run the same tests. TEST_DEVICE names the device,
and TEST_SECONDS sets the groups' timeout.
"""

import importlib
import itertools
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import SkipTest

import allfold.torch  # noqa: F401 - registers the back end
import torch
import torch.distributed as dist

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
TIMEOUT = timedelta(
    seconds=int(os.environ.get("TEST_SECONDS") or (120 if DEVICE.type == "cpu" else 30))
)
IS_NEW_TORCH = torch.__version__ >= "2.14.0.dev"
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--local-addr", "127.0.0.1", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"),
]

_forking = multiprocessing.get_context("forkserver")
# A process cannot use CUDA if its parent has, and torch's larger modules may look for a GPU.
_preloaded = ["torch._dynamo", "torch.distributed.fsdp"] if DEVICE.type == "cpu" else ["torch"]
_forking.set_forkserver_preload(_preloaded)

# torch has renamed these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _be_rank(module, name, rank, size, folder, backend, report):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    body = getattr(importlib.import_module(module), name).body
    try:
        if backend is None:
            body(rank, size, folder)
        else:
            address = f"file://{folder}/store"
            dist.init_process_group(backend, address, TIMEOUT, world_size=size, rank=rank)
            body(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
        report.send(None)
    except BaseException:  # noqa: BLE001 - the test's process raises it
        report.send(traceback.format_exc())


def _failures(reports, dying):
    waiting, failures = dict(zip(reports, itertools.count())), []
    # After a failure, the other ranks get only a moment to tell their side.
    while waiting and (ready := wait(list(waiting), 2 if failures else 2 * TIMEOUT.seconds)):
        rank = waiting.pop(ready[0])
        try:
            outcome = ready[0].recv()
        except EOFError:
            outcome = "it died"
        if outcome != ("it died" if rank in dying else None):
            failures.append(f"rank {rank}: {outcome}")
    return failures + [f"rank {rank}: it still runs" for rank in waiting.values()]


def on_ranks(size, backend="allfold", dying=(), needs_torch="2.11"):
    """Makes a test of `body(rank, size)`. With no back end, the body gets a folder to meet in."""

    def make_test(body):
        def test():
            if torch.__version__ < f"{needs_torch}.0.dev":
                raise SkipTest(f"{body.__name__} needs torch {needs_torch}")
            ranks, reports = [], []
            with tempfile.TemporaryDirectory() as folder:
                try:
                    for rank in range(size):
                        report, theirs = _forking.Pipe(duplex=False)
                        words = (
                            body.__module__,
                            body.__name__,
                            rank,
                            size,
                            folder,
                            backend,
                            theirs,
                        )
                        ranks.append(_forking.Process(target=_be_rank, args=words))
                        ranks[-1].start()
                        theirs.close()
                        reports.append(report)
                    failures = _failures(reports, dying)
                finally:
                    for process in ranks:
                        process.kill()
                        process.join()
            assert not failures, "\n".join(failures)

        test.body = body
        return test

    return make_test


def values(rank, shape, dtype=torch.float32, salt=0):
    """Small whole numbers that any rank can work out, whose sums and products are exact."""
    generator = torch.Generator().manual_seed(1000 * salt + rank)
    shape = (shape,) if isinstance(shape, int) else shape

    def draw(low, high):
        return torch.randint(low, high, shape, generator=generator)

    if dtype.is_complex:
        return torch.complex(draw(-4, 5).float(), draw(-4, 5).float()).to(DEVICE, dtype)
    numbers = draw(0, 2) if dtype == torch.bool else draw(-4 if dtype.is_signed else 0, 5)
    return numbers.to(dtype).to(DEVICE)


def total(size, shape, **keywords):
    return sum(values(rank, shape, **keywords) for rank in range(size))


def empty(shape, dtype=torch.float32):
    """Holds what no call gives."""
    return torch.full((shape,) if isinstance(shape, int) else shape, 96).to(dtype).to(DEVICE)


def same(found, expected, case=""):
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            same(*pair, case)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case
    assert found.cpu().tolist() == expected.cpu().tolist(), f"{case}: {found} is not {expected}"


def is_completed(work):
    """On a GPU, a wait only orders the streams."""
    if DEVICE.type == "cuda":
        work.wait(TIMEOUT)
        torch.cuda.synchronize()
    return work.is_completed()


@contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} lacks {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
