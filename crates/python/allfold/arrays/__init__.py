"""Spreads, collects, saves and loads arrays by their rows, and moves Python objects.

>>> comm = allfold.init()
>>> rows = allfold.arrays.load(comm, "samples")  # this rank's share, whatever saved them
>>> allfold.arrays.save_shards(comm, "doubled", 2 * rows)

Every rank makes each call, except `share`, `send_object` and `receive_object`. What fails on one
rank raises the same error on all of them, and the group still works. A lost rank, a timeout or
Ctrl-C fails the group as usual.
"""

from ._hdf5 import load_hdf5
from ._load import load
from ._objects import agree, broadcast_object, elect, gather_objects, receive_object, send_object
from ._rows import share
from ._save import save, save_shards
from ._spread import collect, spread
from ._step import StorageError

__all__ = [
    "StorageError",
    "agree",
    "broadcast_object",
    "collect",
    "elect",
    "gather_objects",
    "load",
    "load_hdf5",
    "receive_object",
    "save",
    "save_shards",
    "send_object",
    "share",
    "spread",
]
