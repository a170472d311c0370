"""Drops the checkpoints that saves have taken, once nothing is known to refer to them."""

from __future__ import annotations

import glob
import mmap
import os
import socket
import weakref
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import recore

from ._anchors import Anchors

#: A store's name, and a checkpoint's uid.
Held = tuple[str, str]

#: A store's head must stay, and waits here for the next.
_released: list[Held] = []

#: Those whose file was overwritten, with the copies of it that were beside it.
_copied: dict[Held, list[Path]] = {}

#: Whether the arrays that are taken now will end with this process.
is_transient = ContextVar("is_transient", default=False)


class Lease:
    """Keeps a checkpoint while an array refers to it, or for good once that has been written out."""

    def __init__(self, store: recore.Store, uid: str) -> None:
        self._release = weakref.finalize(self, _released.append, (store.name, uid))

    def keep(self) -> None:
        self._release.detach()


def absolute(file: Any) -> str:
    path = str(os.fspath(file))
    return path if "://" in path else os.path.abspath(path)


def _host() -> str:
    """Processes that have the same one can see each other."""
    return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"


def note(file: str | None, is_in_memory: bool) -> dict[str, Any]:
    """A checkpoint's metadata."""
    process = {"keras_host": _host(), "keras_pid": os.getpid()} if is_transient.get() else {}
    return {"keras_file": file, "keras_arrays": is_in_memory, **process}


def _notes() -> dict[Held, dict[str, Any]]:
    notes: dict[Held, dict[str, Any]] = {}
    for name in {it.resource.store_name for it in list(Anchors.alive) if it.is_referred}:
        with suppress(recore.Error):  # It may be closed, or have no directory.
            notes |= {
                (name, it.uid): it.metadata
                for it in recore.find(name).checkpoints()
                if isinstance(it.metadata, dict)
            }
    return notes


def _of_file(path: str) -> list[Held]:
    return [held for held, note in _notes().items() if note.get("keras_file") == path]


def _mentions(file: Path, held: Held) -> bool:
    """Keras and TensorFlow keep a reference's bytes as they are."""
    with suppress(OSError, ValueError), file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ).find(held[1].encode()) >= 0
    return False


def _files_of(path: str) -> list[Path]:
    return [Path(it) for it in (path, *glob.glob(f"{glob.escape(path)}.data-*")) if os.path.isfile(it)]


def checkpoints_in(path: str) -> dict[Held, bool]:
    """Those of the file that is there now, and whether it has been read. Earlier ones may have been moved."""
    files = _files_of(path)
    was_read = any(it.stat().st_atime_ns >= it.stat().st_mtime_ns for it in files)
    return {
        held: was_read
        for held in (_of_file(path) if files else ())
        if any(_mentions(it, held) for it in files)
    }


def note_unread(path: str) -> None:
    """Linux records the first read of a file after a change, and copying it is one."""
    for file in _files_of(path):
        with suppress(OSError):
            changed = file.stat().st_mtime_ns
            os.utime(file, ns=(changed - 2 * 10**9, changed))


def release_unless_copied(path: str, overwritten: dict[Held, bool]) -> None:
    alike = _files_like(Path(path)) if overwritten else []
    for held, was_read in overwritten.items():
        copies = [it for it in alike if _mentions(it, held)]
        if copies or not was_read:
            _copied[held] = copies
    for held, files in list(_copied.items()):
        # A copy that is gone may have been moved.
        if all(it.exists() and not _mentions(it, held) for it in files):
            _released.append(held)
            del _copied[held]


def _files_like(file: Path) -> list[Path]:
    """Those beside it of about its size."""
    found = []
    for other in file.parent.iterdir():
        with suppress(OSError):
            size = file.stat().st_size
            found += [other] if abs(other.stat().st_size - size) <= (64 << 10) + size // 100 else []
    return found


def release(file: Any) -> None:
    """For one that has been deleted."""
    _released.extend(_of_file(absolute(file)))
    drop_released()


def drop_released() -> None:
    for held, note in _notes().items():
        if note.get("keras_host") == _host() and not os.path.exists(f"/proc/{note.get('keras_pid')}"):
            _released.append(held)
    for held in list(_released):
        with suppress(recore.Error):
            with suppress(recore.NotFoundError):
                store = recore.find(held[0])
                if (current := store.current_checkpoint()) and current.uid == held[1]:
                    continue
                store.drop_checkpoint(held[1])
            _released.remove(held)
            _copied.pop(held, None)
