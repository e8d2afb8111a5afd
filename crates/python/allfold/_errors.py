"""What allfold raises."""


class Error(RuntimeError):
    """Any failure of allfold. Its message names the cause."""

    blamed: tuple[int, ...] = ()
    """The ranks at fault, numbered as in the group of the failed call."""

    culprits: tuple[int, ...] = ()
    """The ranks where the fault began, numbered as in the whole job."""


class InvalidArgumentError(Error, ValueError):
    """An argument, option or variable is wrong. Nothing was sent, and the group still works."""


class UnavailableError(Error):
    """This machine lacks the back end, library, device or resource that was asked for."""


class OutOfMemoryError(Error):
    """The memory asked for cannot be had."""


class StartupError(Error):
    """The ranks could not form a job."""


class PeerLostError(Error):
    """A rank that the call needs has ended or cannot be reached."""


class MismatchError(Error):
    """Ranks made different calls."""


class DeadlineError(Error):
    """The call did not finish within its timeout."""


class AbortedError(Error):
    """A rank aborted the group, or was interrupted in a blocking call."""


class ProtocolError(Error):
    """A peer sent bytes that break the protocol."""


for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = "allfold"
