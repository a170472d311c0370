"""Workloads, interleaved timing, and the printed table."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import recore
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.int64]
#: Takes row numbers, does any preparation, and returns the work to time.
Entrant: TypeAlias = Callable[[Ids], Callable[[], Any]]

ROOT = Path(__file__).parents[2]

BATCH = 81_920
BAG = 20

#: A child process prints this before its results, since TFRA prints notices of its own.
BEGIN = "results:"


def output_of(python: Path | str, module: str, *arguments: object) -> str:
    environment = {
        **os.environ,
        "PYTHONPATH": f"{ROOT}/benches:{ROOT}/bindings/python",
        # For TFRA. recore's layer stays on Keras 3.
        "TF_USE_LEGACY_KERAS": "0" if python == sys.executable else "1",
    }
    command = [python, "-m", f"race.{module}", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"race.{module} failed:\n{result.stderr}")
    return result.stdout.partition(BEGIN)[2].rstrip()


def compiled(compiler: str, source: str, *flags: object) -> ctypes.CDLL:
    """A source file of this folder, as a loaded library."""
    with tempfile.TemporaryDirectory() as scratch:
        library, path = f"{scratch}/library.so", Path(__file__).with_name(source)
        subprocess.run([compiler, "-shared", "-fPIC", path, *map(str, flags), "-o", library], check=True)
        return ctypes.CDLL(library)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def scatter(rows: Ids) -> Ids:
    """A distinct 64-bit key for each row number, spread over the whole range."""
    return (rows.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)).view(np.int64)


def sampler(distribution: str, rows: int, count: int) -> Callable[[], Ids]:
    rng = np.random.default_rng(0)
    if distribution == "uniform":
        return lambda: rng.integers(rows, size=count)
    mass = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    row_of_rank = rng.permutation(rows)
    return lambda: row_of_rank[np.searchsorted(mass, rng.uniform(0, mass[-1], count))]


#: From row numbers to keys, for a table that hashes them and for one that has them dense.
KINDS_OF_IDS: dict[str, Callable[[Ids], Ids]] = {"hashed": scatter, "dense": np.asarray}


def filled(store: recore.Store, kind: str, rows: int, width: int, **settings: Any) -> recore.Table:
    """A new table that has every id of that kind."""
    name, dense_keys = f"t{len(store.tables())}", rows if kind == "dense" else None
    return fill(store.create_table(name, width, dense_keys=dense_keys, **settings), rows, KINDS_OF_IDS[kind])


def fill(table: recore.Table, rows: int, to_keys: Callable[[Ids], Ids] = scatter) -> recore.Table:
    values = np.random.default_rng(1).standard_normal((16_384, table.width), np.float32)
    for start in range(0, rows, len(values)):
        keys = to_keys(np.arange(start, min(rows, start + len(values))))
        table.write(keys, values[: len(keys)])
    return table


def race(
    entrants: Mapping[str, Entrant], draw: Callable[[], Ids], rounds: int, burst: int = 1
) -> dict[str, float]:
    """Each entrant's median, in millions of keys a second. They take turns, each time on fresh batches.

    A turn is a `burst` of calls, of which the last is timed.
    """
    rates = defaultdict(list)
    for _ in range(rounds + 2):
        for name, entrant in entrants.items():
            batches = [draw() for _ in range(burst)]
            for work in [entrant(rows) for rows in batches]:
                start = time.perf_counter()
                work()
            rates[name].append(len(batches[-1]) / (time.perf_counter() - start) / 1e6)
    return {name: statistics.median(samples[2:]) for name, samples in rates.items()}


def medians(entrants: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Of entrants that time themselves. They take turns."""
    turns = [[entrant() for entrant in entrants] for _ in range(rounds)]
    return [statistics.median(figures) for figures in zip(*turns, strict=True)]


def heading(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    line(*columns)
    line(*["---"] * len(columns))


def line(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def versus(ours: float, theirs: float) -> str:
    return f"**{ours / theirs:.2f}x** ({ours:.3g} / {theirs:.3g})"
