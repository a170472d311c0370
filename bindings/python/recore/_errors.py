"""One exception for each status of the C ABI."""

import builtins

_BY_STATUS: dict[int, type["Error"]] = {}


class Error(Exception):
    """The base of all recore's errors. Each also derives from the builtin that fits."""

    __module__ = "recore"

    def __init_subclass__(cls, status: int | None = None) -> None:
        if status is not None:
            _BY_STATUS[status], cls.__module__ = cls, "recore"


class InvalidArgumentError(Error, ValueError, status=1):
    """An argument is malformed or past a limit."""


class NotFoundError(Error, KeyError, status=2):
    """No such store, table or checkpoint, or the table was dropped."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes.


class NoStoreError(NotFoundError, FileNotFoundError):
    """The directory holds no store."""

    __module__ = "recore"


class AlreadyExistsError(Error, ValueError, status=3):
    """The name is taken."""


class OutOfMemoryError(Error, MemoryError, status=4):
    """The store's budget, or the system, has no room."""


class NonFiniteError(Error, ValueError, status=5):
    """A gradient or its weight is NaN or infinite."""


class ClosedError(Error, ValueError, status=6):
    """The store was closed."""


class ForkedError(Error, RuntimeError, status=7):
    """The store was opened before a fork, and this is the child."""


class TimeoutError(Error, builtins.TimeoutError, status=8):
    """A wait ran out. The call goes on."""


class IncompleteError(Error, OSError, status=9):
    """The call failed after changing some of its rows. On servers, make it again or `flush` to finish it."""


class InternalError(Error, RuntimeError, status=10):
    """A bug in recore."""


class DiskError(Error, OSError, status=11):
    """The disk refused a read or a write. It may be full."""


class DamagedError(Error, OSError, status=12):
    """A file is damaged, missing or from another store. The message names it."""


class NewerFormatError(Error, OSError, status=13):
    """A file has the format of a later release."""


class LockedError(Error, OSError, status=14):
    """Another writer has the directory open."""


class ReadOnlyError(Error, PermissionError, status=15):
    """The call would change a store that was opened read-only, or with a token that only reads."""


class UnavailableError(Error, OSError, status=16):
    """It cannot be done here or now: say, a driver is missing, or a server is full. The message says why."""


class DisconnectedError(Error, ConnectionError, status=17):
    """The peer could not be reached, or the connection has ended."""


class DeadlineError(Error, builtins.TimeoutError, status=18):
    """The peer did not answer in time. The call has ended, and so has its connection."""


class DeniedError(Error, PermissionError, status=19):
    """The peer refused a token, or an access to its memory."""


class DeviceError(Error, RuntimeError, status=20):
    """A GPU or a network adapter failed a call."""


class LostUpdatesError(Error, OSError, status=21):
    """A server has restarted without some of its updates. Roll the store back to go on."""


class InterruptedError(Error, builtins.InterruptedError, status=22):
    """A wait for a server was ended. Ctrl-C raises `KeyboardInterrupt` in its place."""


def from_status(status: int, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)
