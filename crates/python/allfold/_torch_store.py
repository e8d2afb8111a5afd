"""Rendezvous through a store of torch's. Nothing here imports torch."""

import os
import sys
from typing import Any

from . import _native
from ._errors import InvalidArgumentError
from ._types import JobOptions


class _Store:
    """torch's store, without the waiting."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: bytes, /) -> None:
        (self._store or _default_store()).set(key, value)

    def get(self, key: str, /) -> bytes | None:
        store = self._store or _default_store()
        return store.get(key) if store.check([key]) else None

    def let_go(self) -> None:
        """From now on it is the store of whichever default group torch has."""
        self._store = None


def _default_store() -> Any:
    dist = sys.modules["torch.distributed"]
    return dist.PrefixStore("allfold.init", dist.distributed_c10d._get_default_store())


def join(options: JobOptions) -> _native.Group:
    options = _beside_torch(options)
    try:
        return _native.join(options)
    finally:
        # A job keeps its store for `grow`, and torch's would then keep its port.
        if isinstance(store := options.get("store"), _Store):
            store.let_go()


def rendezvous_in(store: Any, rank: int, size: int) -> JobOptions:
    # torch's store belongs to one job, however many of the scheduler's that spans.
    return {"store": _Store(store), "rank": rank, "size": size, "job_id": "torch"}


def _beside_torch(options: JobOptions) -> JobOptions:
    """Has the ranks of torch's default group meet in its store, where they have no other place."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()) or dist.get_backend() == "fake":
        return options
    given: Any = {key: value for key, value in options.items() if value is not None}
    if "store" in given or "address" in given or os.environ.get("ALLFOLD_STORE"):
        return options
    if (found := _rank_and_size(dist.get_rank(), dist.get_world_size(), given)) is None:
        return options
    return rendezvous_in(_default_store(), *found) | given  # type: ignore[no-any-return]


def _rank_and_size(rank: int, size: int, given: Any) -> tuple[int, int] | None:
    """The rank and the size of a job that needs the store of torch's, which has these."""
    # torchrun's own store serves anyone. Otherwise torch holds the port.
    is_agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if "rank" in given or "size" in given:
        return (given.get("rank"), size) if given.get("size") == size and not is_agents else None
    try:
        launched = _native.launched()
    except InvalidArgumentError:
        launched = None  # Lightning, for one, sets WORLD_SIZE and no RANK.
    if launched is None or launched[1] < size:
        # The program has started its ranks itself.
        return rank, size
    is_port_taken = bool(os.environ.get("MASTER_PORT")) and not is_agents
    return launched if launched[1] == size and is_port_taken else None
