"""Samples of a click log, and how they are cut into batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

COUNTS, IDS = 13, 26


class DataError(Exception):
    """A problem with the user's data or settings. The message says where, and is all they need to see."""


class Samples(NamedTuple):
    labels: NDArray[np.float32]
    #: [samples, COUNTS], already on a log scale.
    dense: NDArray[np.float32]
    #: [samples, IDS]
    ids: NDArray[np.int64]

    @property
    def size(self) -> int:
        return len(self.labels)

    def select(self, which: slice | NDArray[np.bool_]) -> "Samples":
        return Samples(self.labels[which], self.dense[which], self.ids[which])


#: Reads a log from its start, in runs of any size, each with the share of the log that has now been read.
Log: TypeAlias = Callable[[], Iterator[tuple[Samples, float]]]


def log_scale(counts: NDArray[np.float64]) -> NDArray[np.float32]:
    """ln(x + 3), as is usual for Criteo's counts, whose least is -2."""
    return np.asarray(np.log(np.maximum(counts, -2) + 3), np.float32)


def batches(log: Log, size: int, held_out: bool) -> Iterator[tuple[Samples, float]]:
    """Every fifth sample is held out for evaluation, since a stream's length is not known up front."""
    waiting: list[Samples] = []
    seen, done = 0, 0.0
    for run, now_done in log():
        waiting.append(run.select((np.arange(seen, seen + run.size) % 5 == 4) == held_out))
        seen += run.size
        if sum(run.size for run in waiting) >= size:
            joined = _join(waiting)
            whole = joined.size - joined.size % size
            for start in range(0, whole, size):
                yield (
                    joined.select(slice(start, start + size)),
                    done + (now_done - done) * (start + size) / whole,
                )
            waiting, done = [joined.select(slice(whole, None))], now_done
    if any(run.size for run in waiting):
        yield _join(waiting), 1.0


def _join(runs: Iterable[Samples]) -> Samples:
    return Samples(*map(np.concatenate, zip(*runs, strict=True)))
