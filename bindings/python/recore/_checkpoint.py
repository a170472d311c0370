"""A checkpoint, and the ways to name one."""

import json
from dataclasses import dataclass, field
from typing import Any

from . import _arguments as arguments
from . import _native
from ._errors import InvalidArgumentError, NotFoundError
from ._settings import to_json


@dataclass(frozen=True)
class Checkpoint:
    """A consistent snapshot of a store, on disk.

    Attributes:
        id: Rises with each checkpoint of the store.
        uid: Tells it from every other checkpoint of any store, and stays with its copies.
        name: What it is kept under, if anything.
        time: Seconds since 1970.
        metadata: What was attached to it, as JSON gives it back.
    """

    id: int
    uid: str
    name: str | None = field(compare=False)
    time: float
    metadata: Any = field(compare=False)


Which = Checkpoint | int | str


def which(checkpoint: Which) -> str:
    if isinstance(checkpoint, Checkpoint):
        return checkpoint.uid
    if checkpoint == "":
        raise InvalidArgumentError("a checkpoint's name is never empty")
    if isinstance(checkpoint, str):
        return arguments.name(checkpoint)
    return str(arguments.integer("a checkpoint's id", checkpoint, 0, 2**63 - 1))


def label(name: str | None, metadata: Any) -> str:
    return to_json("metadata", {"name": None if name is None else arguments.name(name), "metadata": metadata})


def list_checkpoints(path: str) -> list[Checkpoint] | None:
    """Reads them without opening the store. None if the directory holds no store."""
    try:
        return [Checkpoint(**it) for it in json.loads(_native.list_checkpoints(path))["checkpoints"]]
    except NotFoundError:
        return None
