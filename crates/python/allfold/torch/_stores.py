"""A store for a default group whose ranks have changed, since the old one's host may be gone.

The new rank 0 hosts it, on a port that the kernel picks. The others connect only when they first use
it, so a recovery never waits for a store.
"""

import functools
import os
import secrets
import socket
import struct
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator
from .._errors import Error

_LOOPBACK = "127.0.0.1"
# Older builds may lack it.
_HAS_ONLY_LIBUV = torch.__version__ >= "2.16.0.dev"
# The port, a name for the keys of one group, and the host.
_ANNOUNCEMENT = struct.Struct("<H16s255p")


class Address(NamedTuple):
    host: str
    port: int


def own_address(is_one_host: bool = False) -> Address:
    """Of this process's server, which starts now and lasts until the process ends."""
    host = _LOOPBACK if is_one_host else _own_host()
    return Address(host, _server(host == _LOOPBACK).port)


def _own_host() -> str:
    """The address from which this host reaches MASTER_ADDR, or else its name."""
    if master := os.environ.get("MASTER_ADDR"):
        with suppress(OSError):
            family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # It sends nothing.
                host: str = probe.getsockname()[0]
            # A host's own name may resolve to loopback there, and to its real address elsewhere.
            return master if host.startswith("127.") or host == "::1" else host
    return socket.gethostname()


@functools.cache
def _server(is_loopback: bool) -> c10d.TCPStore:
    if not is_loopback:
        return c10d.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    return serve(socket.create_server((_LOOPBACK, 0)))


def serve(listener: socket.socket) -> c10d.TCPStore:
    """A server on `listener`. By itself, torch would listen on every interface."""
    host, port, *_ = listener.getsockname()
    return c10d.TCPStore(
        {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host),
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=_HAS_ONLY_LIBUV,
    )


def _forwarded(name: str) -> Any:
    def call(self: "LazyStore", *arguments: Any) -> Any:
        return getattr(self._client, name)(*arguments)

    return call


class LazyStore(c10d.Store):
    """A client that connects at its first use. Without an address, it raises `failure` then."""

    def __init__(self, place: Address | Error, prefix: str, timeout: timedelta) -> None:
        super().__init__()
        self.set_timeout(timeout)
        self._place, self._prefix = place, prefix

    @functools.cached_property
    def _client(self) -> c10d.Store:
        if isinstance(self._place, Error):
            raise self._place
        (host, port), timeout = self._place, self.timeout  # type: ignore[attr-defined]
        return c10d.PrefixStore(self._prefix, c10d.TCPStore(host, port, timeout=timeout))

    set, get, add, compare_set = map(_forwarded, ["set", "get", "add", "compare_set"])
    check, wait, delete_key = map(_forwarded, ["check", "wait", "delete_key"])
    num_keys, clone = map(_forwarded, ["num_keys", "clone"])


def store_for(comm: Communicator) -> LazyStore:
    """A new store for the ranks of `comm`. It is a collective.

    If that fails, so has the group. The caller learns of it in its next call, like of any other fault.
    """
    announcement, timeout = bytearray(_ANNOUNCEMENT.size), timedelta(seconds=comm.timeout)
    if comm.rank == 0:
        host, port = own_address(comm.backend == "shm")
        _ANNOUNCEMENT.pack_into(announcement, 0, port, secrets.token_bytes(16), host.encode())
    try:
        comm.broadcast(announcement, 0)
    except Error as error:
        return LazyStore(error.with_traceback(None), "", timeout)
    port, name, encoded = _ANNOUNCEMENT.unpack(announcement)
    return LazyStore(Address(encoded.decode(), port), name.hex(), timeout)
