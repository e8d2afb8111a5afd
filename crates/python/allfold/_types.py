"""What calls take and give."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

Array: TypeAlias = Any
"""Anything with the buffer protocol, `__dlpack__` or `__cuda_array_interface__`."""

Stream: TypeAlias = Any
"""A CUDA stream's handle, or an object with `__cuda_stream__`, `cuda_stream` or `ptr`."""

Counts: TypeAlias = Sequence[int] | None


@dataclass(frozen=True)
class ScaledSum:
    """The sum, after each rank's input is multiplied by the factor that this rank gives."""

    factor: float


Op: TypeAlias = Literal["sum", "product", "min", "max", "average", "and", "or", "xor"] | ScaledSum


@dataclass(frozen=True, slots=True)
class Envelope:
    """Describes a message."""

    rank: int
    """The rank that sent it."""
    tag: int
    size: int
    """Its length in elements of `dtype`."""
    dtype: str
    """Such as "float32". A complex number travels as two floats, and any other type as "uint8"."""


@dataclass(frozen=True, kw_only=True)
class OffloadStatus:
    """What a group has agreed about offload. All its ranks get the same."""

    state: str
    """Such as "off", "undecided", "taken", "short calls" or "refused"."""
    reason: str | None
    """Why some or all calls are not offloaded, if the group asked."""


class Store(Protocol):
    """A key-value store that all ranks can reach, through which they find rank 0."""

    def set(self, key: str, value: bytes, /) -> None:
        """Gives `key` a short value, in place of any that it had."""

    def get(self, key: str, /) -> bytes | None:
        """The value of `key` now. It does not wait for one."""


class GroupOptions(TypedDict, total=False):
    """The choices for any group. A subgroup takes those that are left out from its parent."""

    name: str | None
    timeout: float | None
    algorithm: str | None
    wide: bool | None
    reproducible: bool | None
    strict: bool | None
    offload: Literal["off", "preferred", "required"] | None


class GpuOptions(TypedDict, total=False):
    """How ranks use their GPUs. Those that are left out come from the environment."""

    peer_memory: bool | None
    shared_launch: bool | None
    gpu_direct: bool | None
    slot_bytes: int | None
    error_grace: float | None
    max_blocks: int | None


class LinkOptions(GroupOptions, total=False):
    """The choices for a job. Those that are left out come from the environment."""

    backend: str | None
    interface: str | None
    log: str | None
    aggregator: str | None
    aggregator_token: str | bytes | None
    collnet_plugin: str | os.PathLike[str] | None
    verbs_ports: str | None
    verbs_gid: int | None
    verbs_mtu: int | None
    ucx_library: str | os.PathLike[str] | None


class JobOptions(LinkOptions, total=False):
    """Those, and how the processes of a job meet."""

    rank: int | None
    size: int | None
    address: str | None
    store: Store | str | os.PathLike[str] | None
    token: str | bytes | None
    job_id: str | None
    attempt: int | None
    newcomer: bool | None
