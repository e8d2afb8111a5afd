"""Tagged messages between two ranks."""

from . import _lifetime, _native
from ._pending import Pending
from ._types import Array, Envelope, Stream


class Messages:
    """A `source` or `tag` of None matches any.

    Messages in CUDA memory have no tags and need a source. They pair up in order, must have the
    same type and length at both ends, and never meet those in host memory.
    """

    _group: _native.Group

    def send(self, array: Array, to: int, tag: int = 0, *, stream: Stream = None) -> None:
        """Sends `array` to rank `to`, and returns once it can be reused."""
        self._group.send(array, to, tag, stream, True)

    def send_async(
        self, array: Array, to: int, tag: int = 0, *, stream: Stream = None
    ) -> Pending[None]:
        """Starts `send`."""
        return Pending(self._group.send(array, to, tag, stream, False))

    def receive(
        self, array: Array, source: int | None = None, tag: int | None = 0, *, stream: Stream = None
    ) -> Envelope:
        """Receives the first message that matches into the start of `array`.

        A message that is longer, or of another type, fails the call and stays for the next.
        """
        return self._group.receive(array, source, tag, stream, True)

    def receive_async(
        self, array: Array, source: int | None = None, tag: int | None = 0, *, stream: Stream = None
    ) -> Pending[Envelope]:
        """Starts `receive`. Cancelling or dropping it loses no message."""
        return Pending(self._group.receive(array, source, tag, stream, False))

    def send_receive(
        self,
        array: Array,
        to: int,
        out: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        stream: Stream = None,
    ) -> Envelope:
        """Sends and receives at once, so that ranks which all do so cannot wait for each other."""
        return self._group.send_receive(array, to, out, source, tag, stream)

    def receive_bytes(
        self, source: int | None = None, tag: int | None = 0
    ) -> tuple[bytes, Envelope]:
        """Receives a message of bytes, however long it is."""
        return self._group.receive_bytes(source, tag, True)

    def receive_bytes_async(
        self, source: int | None = None, tag: int | None = 0
    ) -> Pending[tuple[bytes, Envelope]]:
        """Starts `receive_bytes`."""
        return Pending(self._group.receive_bytes(source, tag, False))

    def probe(self, source: int | None = None, tag: int | None = 0) -> Envelope:
        """Waits for a message that matches, and describes it without taking it."""
        return self._group.probe(source, tag, True)

    def probe_async(self, source: int | None = None, tag: int | None = 0) -> Pending[Envelope]:
        """Starts `probe`."""
        return Pending(self._group.probe(source, tag, False))

    def try_probe(self, source: int | None = None, tag: int | None = 0) -> Envelope | None:
        """A `probe` that does not wait."""
        _lifetime.let_others_run()
        return self._group.try_probe(source, tag)

    def flush(self) -> None:
        """Returns once this group's earlier sends have left this process."""
        self._group.flush(True)

    def flush_async(self) -> Pending[None]:
        """Starts `flush`."""
        return Pending(self._group.flush(False))
