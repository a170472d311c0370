"""A store for the embedding tables of recommendation models.

>>> import recore
>>> table = recore.open().create_table("item", 2, optimizer=recore.SGD(lr=0.5))
>>> table.update([7, 7], [[1, 0], [1, 2]])
>>> table.read([7, 8]).tolist()
[[-1.0, -1.0], [0.0, 0.0]]
"""

from . import _native
from ._call import Call
from ._checkpoint import Checkpoint
from ._cluster import Ranks, Server, connect, follow, reshard, serve
from ._errors import (
    AlreadyExistsError,
    ClosedError,
    DamagedError,
    DeadlineError,
    DeniedError,
    DeviceError,
    DisconnectedError,
    DiskError,
    Error,
    ForkedError,
    IncompleteError,
    InternalError,
    InterruptedError,
    InvalidArgumentError,
    LockedError,
    LostUpdatesError,
    NewerFormatError,
    NonFiniteError,
    NoStoreError,
    NotFoundError,
    OutOfMemoryError,
    ReadOnlyError,
    TimeoutError,
    UnavailableError,
)
from ._freeze import freeze
from ._future import Future
from ._hash import hash
from ._open import find, open
from ._settings import (
    SGD,
    Adagrad,
    Adam,
    Constant,
    Ftrl,
    Init,
    Normal,
    Optimizer,
    RMSprop,
    RowWiseAdagrad,
    Uniform,
    Xavier,
    Zeros,
)
from ._store import Store, Table
from ._trace import trace

__version__ = _native.VERSION

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AlreadyExistsError",
    "Call",
    "Checkpoint",
    "ClosedError",
    "Constant",
    "DamagedError",
    "DeadlineError",
    "DeniedError",
    "DeviceError",
    "DisconnectedError",
    "DiskError",
    "Error",
    "ForkedError",
    "Ftrl",
    "Future",
    "IncompleteError",
    "Init",
    "InternalError",
    "InterruptedError",
    "InvalidArgumentError",
    "LockedError",
    "LostUpdatesError",
    "NewerFormatError",
    "NoStoreError",
    "NonFiniteError",
    "Normal",
    "NotFoundError",
    "Optimizer",
    "OutOfMemoryError",
    "RMSprop",
    "Ranks",
    "ReadOnlyError",
    "RowWiseAdagrad",
    "Server",
    "Store",
    "Table",
    "TimeoutError",
    "UnavailableError",
    "Uniform",
    "Xavier",
    "Zeros",
    "connect",
    "find",
    "follow",
    "freeze",
    "hash",
    "open",
    "reshard",
    "serve",
    "trace",
]
