"""A small write-once map on the servers, through which clients agree on numbers."""

import hashlib

import numpy as np
import recore

from ._store import store


def digest(*parts: object) -> int:
    """56 bits, never zero. Digests are stored, so they never change."""
    text = "\0".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little") or 1


def _key(subject: tuple[object, ...]) -> int:
    """On RecStore's own server an entry is a row. Its top byte keeps it apart from any trainable key."""
    return 0xA5 << 56 | digest(*subject)


def table() -> recore.Table:
    """A write does not replace an entry that exists."""
    return store().table("notes")


def get(*subject: object) -> int:
    """Zero if there is none."""
    return int(table().read([_key(subject)]).view(np.uint64).item())


def setdefault(*subject: object, value: int) -> int:
    """Sets the entry unless it exists, and returns its value."""
    # Another client may delete the entry between our write and our read.
    for _ in range(5):
        if existing := get(*subject):
            return existing
        table().write([_key(subject)], np.array([[value]], np.uint64).view(np.float32))
    raise RuntimeError("the server drops what is written to it; it may be full")


def delete(*subject: object) -> None:
    table().delete([_key(subject)])
