"""One pass reads the log into piles and notes its ids. A second writes the piles out, shuffled and ranked."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .. import text
from ..batches import COUNTS, IDS, DataError
from .piles import Piles
from .staging import publish, scratch
from .vocabulary import Vocabulary

_RECORD = np.dtype([("key", "u8"), ("dense", "f4", COUNTS), ("ids", "i4", IDS), ("label", "i4")])
_ARRAYS = {"dense": ("<f4", COUNTS), "sparse": ("<i8", IDS), "labels": ("<i4", 1)}
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def _find(path: Path) -> Path:
    if path.is_dir():
        if found := [file for file in (path / "day_0", path / "day_0.gz") if file.is_file()]:
            return found[0]
        raise DataError(f"{path}: there is no day_0 or day_0.gz in it; name the file")
    if not path.exists():
        raise DataError(f"{path}: no such file or directory")
    if not path.is_file() or path.suffix == ".npy":
        raise DataError(f"{path}: give a text file, plain or gzipped, not a pipe or an array")
    return path


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.samples, self.vocabulary = path, 0, Vocabulary()

    def _narrow(self, ids: NDArray[np.uint64]) -> NDArray[np.int32]:
        ids = np.where(ids == text.BLANK, 0, ids)
        if len(wide := np.argwhere(ids >> 32)):  # Cutting them short would merge distinct ids.
            row, column = wide[0]
            raise DataError(
                f"{self.path}: sample {self.samples + row + 1}: C{column + 1} is {ids[row, column]:x}, but "
                "RecStore's ids have 32 bits. The example can train on this file as it is, with --data"
            )
        return ids.astype(np.int32)

    def records(self) -> Iterator[NDArray[Any]]:
        keys = np.random.PCG64(0)  # Unlike a Generator's, its stream is the same in every NumPy.
        with tqdm(total=1.0, desc="reading", bar_format=_LAYOUT, leave=False, disable=None) as bar:
            for run, done in text.read(self.path):
                records = np.empty(run.size, _RECORD)
                records["key"], records["ids"] = keys.random_raw(run.size), self._narrow(run.ids.view("u8"))
                records["dense"], records["label"] = run.dense, run.labels
                self.vocabulary.add(records["ids"])
                self.samples += run.size
                bar.update(min(done, 1.0) - bar.n)
                yield records
        if not self.samples:
            raise DataError(f"{self.path}: there are no samples in it")


def _write(paths: list[Path], piles: Piles, samples: int, vocabulary: Vocabulary) -> None:
    with ExitStack() as stack:
        bar = stack.enter_context(
            tqdm(total=samples, desc="writing", bar_format=_LAYOUT, leave=False, disable=None)
        )
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for file, (dtype, columns) in zip(files, _ARRAYS.values(), strict=True):
            header = {"descr": dtype, "fortran_order": False, "shape": (samples, columns)}
            np.lib.format.write_array_header_1_0(file, header)
        for run in piles.drain():
            arrays = run["dense"], vocabulary.ranks(run["ids"]), run["label"]
            for file, array, (dtype, _) in zip(files, arrays, _ARRAYS.values(), strict=True):
                file.write(np.asarray(array, dtype).tobytes())
            bar.update(len(run))


def convert(source: Path, directory: Path) -> None:
    reader = _Reader(_find(source))
    name = re.sub(r"(\.(txt|tsv|csv))?(\.tar|\.tgz)?(\.gz)?$", "", reader.path.name, flags=re.IGNORECASE)
    if directory.exists() and not directory.is_dir():
        raise DataError(f"{directory}: the output must be a directory")
    with scratch(directory / f".{name}.partial") as work:
        print(f"Reading {reader.path}", flush=True)
        paths = [work / f"{name}_{part}.npy" for part in _ARRAYS]
        piles = Piles(reader.records(), _RECORD, work / "pile")
        print(f"{reader.samples:,} samples, {reader.vocabulary.finish():,} distinct ids", flush=True)
        _write(paths, piles, reader.samples, reader.vocabulary)
        publish(paths, directory)
    print(f"Wrote {directory / name}_{{{','.join(_ARRAYS)}}}.npy")
