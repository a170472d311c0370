"""The directory of a store that ranks host.

    shards-2-17f3a9c0d41e8b22/0, 1    a set of shards: a directory for each rank
    current -> the set in use
    next    -> a set that is being made, and is not yet valid

Renaming `next` to `current` is the atomic commit of a set. Only rank 0 touches the symlinks,
so they need not be visible to the others.
"""

import fcntl
import os
import re
import shutil
import time
import warnings
from pathlib import Path
from typing import IO

import recore
from recore._checkpoint import Which, list_checkpoints, which

from ._rank_group import RankGroup

_SET = re.compile(r"shards-([1-9][0-9]*)-([0-9a-f]{16})")


class ShardDirectory:
    def __init__(self, path: Path, ranks: RankGroup) -> None:
        self._path, self._ranks = path, ranks
        self._lock: IO[str] | None = None
        #: For rank 0: the set that a new one was made from, and so replaces.
        self._source: str | None = None

    def prepare(self, checkpoint: Which | None) -> Path:
        """Gives this rank's directory, in the set in use or in a new one. Rank 0's `checkpoint` is used."""
        ranks = self._ranks
        current, unfinished = ranks.run_on_first("open", self._read_links)
        ranks.run_on_all("open", lambda: self._remove_garbage(current, unfinished))
        chosen, is_blank = ranks.run_on_first("open", lambda: self._choose(current, checkpoint))
        own = self._path / chosen / str(ranks.rank)
        ranks.run_on_all("open", lambda: None if is_blank else self._check_visible(own, chosen != current))
        return own

    def commit(self) -> None:
        """Puts a new set in use, now that its shards have become a store."""
        self._ranks.run_on_first("open", self._commit)

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def _read_links(self) -> tuple[str | None, str | None]:
        if (self._path / "0/catalog").exists():
            raise recore.InvalidArgumentError(
                f"{self._path} is one set of shards; give the directory that holds it"
            )
        self._path.mkdir(parents=True, exist_ok=True)
        self._lock = (self._path / "ranks.lock").open("w")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Forked loaders would inherit a flock.
        except (BlockingIOError, PermissionError):
            raise recore.LockedError(f"another job has {self._path} open") from None
        return self._target("current"), self._target("next")

    def _target(self, name: str) -> str | None:
        link = self._path / name
        if not os.path.lexists(link):
            return None
        if not (link.is_symlink() and _SET.fullmatch(target := os.readlink(link))):
            raise recore.DamagedError(f"{link} must be a symbolic link to one of the shards-* beside it")
        return target

    def _sets(self) -> list[str]:
        """Newest first."""
        names = [it.name for it in self._path.glob("shards-*") if _SET.fullmatch(it.name)]
        return sorted(names, key=lambda name: name[-16:], reverse=True)

    def _remove_garbage(self, current: str | None, unfinished: str | None) -> None:
        for garbage in ("shards-deleted", unfinished):
            if garbage not in (None, current):
                shutil.rmtree(self._path / str(garbage), ignore_errors=True)  # Other ranks may be at it too.
        if current is None and (others := set(self._sets()) - {unfinished}):
            raise recore.DamagedError(
                f"{self._path} holds {min(others)}, but rank 0 sees no link `current` there; on disks that "
                "are not shared, each rank must run on the host that it had"
            )

    def _shards(self, name: str) -> list[Path]:
        """A set's directories. The empty name stands for an embedded store in the path itself."""
        count = _SET.fullmatch(name)
        return [self._path / name / str(shard) for shard in range(int(count[1]))] if count else [self._path]

    def _choose(self, current: str | None, checkpoint: Which | None) -> tuple[str, bool]:
        """Gives a set, and whether its directories have yet to be made."""
        (self._path / "next").unlink(missing_ok=True)
        source = "" if current is None and (self._path / "catalog").exists() else current
        if checkpoint is not None:
            source = self._set_with(source, which(checkpoint))
        if source and source == current and len(self._shards(source)) == self._ranks.size:
            return source, False

        sources = [] if source is None else self._shards(source)
        if missing := [str(shard) for shard in sources if not (shard / "catalog").exists()]:
            raise recore.NoStoreError(
                f"going from {len(sources)} shards to {self._ranks.size} needs all their directories, but "
                f"rank 0 cannot see {', '.join(missing)}; bring them together on a file system that all "
                f"ranks share, or run with {len(sources)} ranks on the hosts that they had"
            )
        new = f"shards-{self._ranks.size}-{time.time_ns():016x}"
        (self._path / "next").symlink_to(new)
        _sync(self._path)
        self._source = source or None
        if not sources:
            return new, True
        try:
            recore.reshard(sources, self._shards(new), checkpoint)
        except recore.NotFoundError:
            if list_checkpoints(str(sources[0])):
                raise
            return new, True  # The last job ended before its first checkpoint.
        if source == "":
            warnings.warn(
                f"the embedded store in {self._path} is copied to shards; its own files stay as they are now",
                stacklevel=1,
            )
        return new, False

    def _set_with(self, source: str | None, wanted: str) -> str:
        """Ids and names may recur in earlier sets, so the set in use comes first."""
        for name in ([] if source is None else [source]) + self._sets():
            checkpoints = list_checkpoints(str(self._shards(name)[0])) or ()
            if any(wanted in (str(it.id), it.uid, it.name) for it in checkpoints):
                return name
        raise recore.NotFoundError(f"there is no checkpoint {wanted!r} in {self._path}")

    def _check_visible(self, own: Path, is_new: bool) -> None:
        if not (own / "catalog").exists():
            advice = (
                "resharding needs a file system that all ranks share, and nothing has been changed"
                if is_new
                else "on disks that are not shared, each rank must run on the host that it had"
            )
            raise recore.NoStoreError(f"rank {self._ranks.rank} cannot see its shard, {own}; {advice}")

    def _commit(self) -> None:
        if (new := self._target("next")) is None:
            return
        _sync(self._path / new)
        (self._path / "next").replace(self._path / "current")
        _sync(self._path)
        if self._source is not None:  # Renamed first, so that a partly deleted set is never used.
            shutil.rmtree(
                (self._path / self._source).rename(self._path / "shards-deleted"), ignore_errors=True
            )


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
