"""Drops the checkpoints that saves have taken, once nothing is known to refer to them."""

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

from .._autodiff.anchors import Anchors

#: A store's name, and a checkpoint's uid.
CheckpointKey = tuple[str, str]

#: Checkpoints to drop. A store's head cannot be, so it stays here until there is a later one.
_released: list[CheckpointKey] = []

#: Checkpoints whose file was overwritten, with the copies of it that were beside it.
_copied: dict[CheckpointKey, list[Path]] = {}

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
    """Processes with the same value can see each other's ids."""
    return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"


def metadata_for(file: str | None, is_in_memory: bool) -> dict[str, Any]:
    """A checkpoint's metadata."""
    process = {"keras_host": _host(), "keras_pid": os.getpid()} if is_transient.get() else {}
    return {"keras_file": file, "keras_arrays": is_in_memory, **process}


def _all_metadata() -> dict[CheckpointKey, dict[str, Any]]:
    found: dict[CheckpointKey, dict[str, Any]] = {}
    for name in {it.resource.store_name for it in list(Anchors.alive) if it.is_referred}:
        with suppress(recore.Error):  # It may be closed, or have no directory.
            found |= {
                (name, it.uid): it.metadata
                for it in recore.find(name).checkpoints()
                if isinstance(it.metadata, dict)
            }
    return found


def _of_file(path: str) -> list[CheckpointKey]:
    return [key for key, metadata in _all_metadata().items() if metadata.get("keras_file") == path]


def _refers_to(file: Path, key: CheckpointKey) -> bool:
    """Keras and TensorFlow keep a reference's bytes as they are."""
    with suppress(OSError, ValueError), file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ).find(key[1].encode()) >= 0
    return False


def _files_of(path: str) -> list[Path]:
    return [Path(it) for it in (path, *glob.glob(f"{glob.escape(path)}.data-*")) if os.path.isfile(it)]


def checkpoints_in(path: str) -> dict[CheckpointKey, bool]:
    """The checkpoints that the file refers to, each with whether it has been read since it was saved."""
    files = _files_of(path)
    was_read = any(it.stat().st_atime_ns >= it.stat().st_mtime_ns for it in files)
    return {
        key: was_read for key in (_of_file(path) if files else ()) if any(_refers_to(it, key) for it in files)
    }


def mark_unread(path: str) -> None:
    """Linux records the first read of a file after a change, and copying it is one."""
    for file in _files_of(path):
        with suppress(OSError):
            changed = file.stat().st_mtime_ns
            os.utime(file, ns=(changed - 2 * 10**9, changed))


def release_unless_copied(path: str, overwritten: dict[CheckpointKey, bool]) -> None:
    alike = _files_like(Path(path)) if overwritten else []
    for key, was_read in overwritten.items():
        copies = [it for it in alike if _refers_to(it, key)]
        if copies or not was_read:
            _copied[key] = copies
    for key, files in list(_copied.items()):
        # A copy that is gone may have been moved.
        if all(it.exists() and not _refers_to(it, key) for it in files):
            _released.append(key)
            del _copied[key]


def _files_like(file: Path) -> list[Path]:
    """The files in its directory of about its size."""
    found = []
    for other in file.parent.iterdir():
        with suppress(OSError):
            size = file.stat().st_size
            found += [other] if abs(other.stat().st_size - size) <= (64 << 10) + size // 100 else []
    return found


def release(file: Any) -> None:
    """For a file that has been deleted."""
    _released.extend(_of_file(absolute(file)))
    drop_released()


def drop_released() -> None:
    for key, metadata in _all_metadata().items():
        if metadata.get("keras_host") == _host() and not os.path.exists(f"/proc/{metadata.get('keras_pid')}"):
            _released.append(key)
    for key in list(_released):
        with suppress(recore.Error):
            with suppress(recore.NotFoundError):
                store = recore.find(key[0])
                if (current := store.current_checkpoint()) and current.uid == key[1]:
                    continue
                store.drop_checkpoint(key[1])
            _released.remove(key)
            _copied.pop(key, None)
