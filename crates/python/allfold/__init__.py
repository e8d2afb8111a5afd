"""Collectives for the ranks of a distributed job: fast, and never hanging.

>>> import allfold, numpy
>>> comm = allfold.init()  # under a launcher this joins the job; alone, it is a group of one
>>> gradients = numpy.ones(1024, dtype="float32")
>>> comm.all_reduce(gradients, op="sum")

`allfold.sim` runs such code on the simulator, `allfold.torch` is a back end for
`torch.distributed`, and `allfold.arrays` spreads, saves and loads arrays.

Later versions keep each module's `__all__`, and the members of its classes that have no leading
underscore. Make only `ScaledSum` and `Signal` yourself: the other classes come from calls.
"""

from ._batch import Batch
from ._communicator import Communicator, init, threads
from ._errors import (
    AbortedError,
    DeadlineError,
    Error,
    InvalidArgumentError,
    MismatchError,
    OutOfMemoryError,
    PeerLostError,
    ProtocolError,
    StartupError,
    UnavailableError,
)
from ._gpus import Registration
from ._heap import GpuHeap, HeapBatch, Signal, Symmetric, SymmetricHeap
from ._native import __version__
from ._pending import Pending
from ._types import Envelope, OffloadStatus, ScaledSum, Store

__all__ = [
    "AbortedError",
    "Batch",
    "Communicator",
    "DeadlineError",
    "Envelope",
    "Error",
    "GpuHeap",
    "HeapBatch",
    "InvalidArgumentError",
    "MismatchError",
    "OffloadStatus",
    "OutOfMemoryError",
    "PeerLostError",
    "Pending",
    "ProtocolError",
    "Registration",
    "ScaledSum",
    "Signal",
    "StartupError",
    "Store",
    "Symmetric",
    "SymmetricHeap",
    "UnavailableError",
    "__version__",
    "init",
    "threads",
]
