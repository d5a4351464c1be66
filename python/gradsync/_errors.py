"""One exception for each status of the C library."""


class Error(RuntimeError):
    """Any failure of gradsync. `rank` is the rank at fault, if there is one."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class ArgumentError(Error, ValueError):
    """A bad argument or setting. Nothing was done."""


class OutOfMemoryError(Error):
    """Host or device memory ran out."""


class OperatingSystemError(Error):
    """The operating system refused something."""


class MismatchError(Error):
    """Ranks disagree on a call, a setting or a version."""


class TimedOutError(Error):
    """A rank did not arrive in time."""


class PeerError(Error):
    """A rank died, left, stopped sending heartbeats or cannot be reached."""


class AbortedError(Error):
    """A rank aborted the group, or was interrupted while it waited."""


class CorruptError(Error):
    """Received or stored data is damaged."""


class UnsupportedError(Error):
    """A driver, library or feature is not available here."""


class DeviceError(Error):
    """A device or its compiler failed."""


class DeniedError(Error):
    """The job's secret is missing or wrong."""


class StateError(Error):
    """The call is not valid in the object's current state."""


# Tracebacks and pickles then use the public name.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "gradsync"
