"""Where a group and its newcomers find each other: in a store of torch's at MASTER_PORT.

That is the one place which a replacement knows. The job's first store may still be there. If its
host has died, whichever process can take the port hosts a new one, for as long as it needs to meet.
"""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from .._errors import InvalidArgumentError
from ._stores import serve

_REPEAT_SECONDS = 0.2
_CONNECT_SECONDS = 5.0


@contextmanager
def meeting_place(options: Any) -> Iterator[Any]:
    """Gives `options` with a place to meet, unless they have one."""
    if options.get("store") is not None or options.get("address") is not None:
        yield options
        return
    host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not (host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise InvalidArgumentError(
            "a group and its newcomers need a place to meet. Set MASTER_ADDR and MASTER_PORT, or "
            "give the same `store` or `address` to grow and in the newcomers' pg_options."
        )
    store = _MeetingStore(host, int(port))
    try:
        yield options | {"store": store}
    finally:
        store.close()


class _MeetingStore:
    """The server may come late, or be replaced by an empty one, so keys are written repeatedly."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._connection: c10d.Store | None = None
        self._written: dict[str, bytes] = {}
        self._is_closed = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="allfold", daemon=True)

    def set(self, key: str, value: bytes, /) -> None:
        self._written[key] = value
        if self._writer.ident is None:
            self._writer.start()

    def get(self, key: str, /) -> bytes | None:
        with self._reconnecting():
            store = self._connected()
            return store.get(key) if store.check([key]) else None
        return None

    def close(self) -> None:
        self._is_closed.set()
        if self._writer.is_alive():
            self._writer.join(_CONNECT_SECONDS)
        # The job keeps this object among its options, and must not keep the port.
        self._connection = None

    def _keep_writing(self) -> None:
        while not self._is_closed.is_set():
            with self._reconnecting():
                for key, value in self._written.copy().items():
                    self._connected().set(key, value)  # type: ignore[arg-type]
            self._is_closed.wait(_REPEAT_SECONDS)

    @contextmanager
    def _reconnecting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError):
            self._connection = None

    def _connected(self) -> c10d.Store:
        connection = self._connection or c10d.PrefixStore("allfold.grow", self._connect())
        if not self._is_closed.is_set():
            self._connection = connection
        return connection

    def _connect(self) -> c10d.Store:
        with suppress(OSError):  # The port is taken, or is another host's.
            return serve(self._listen())
        # torch would try for its whole timeout, and print each failure.
        socket.create_connection((self._host, self._port), _CONNECT_SECONDS).close()
        return c10d.TCPStore(self._host, self._port, timeout=timedelta(seconds=_CONNECT_SECONDS))

    def _listen(self) -> socket.socket:
        family, _, _, _, (ip, *_) = socket.getaddrinfo(self._host, 0, type=socket.SOCK_STREAM)[0]
        socket.create_server((ip, 0), family=family).close()
        # A host's own name may resolve to loopback there, and to its real address elsewhere.
        is_exact = self._host in (ip, "localhost")
        return socket.create_server((ip if is_exact else "", self._port), family=family)
