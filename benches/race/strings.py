"""Hashing string ids, against a Python loop over `xxhash`."""

from functools import partial

import numpy as np
import pyarrow as pa
import recore
from xxhash import xxh3_64_intdigest

from .common import heading, line, race, scatter, versus


def run(rows: int, rounds: int) -> None:
    numbers = scatter(np.arange(rows // 10)).view(np.uint64).tolist()
    heading(
        f"Hashing {len(numbers):,} strings (M a second, recore / a loop)",
        "Bytes",
        "From Arrow",
        "From a list",
    )
    for strings in (
        [f"user-{it:016x}"[:13] for it in numbers],
        [f"{it:016x}-{it:019}"[:36] for it in numbers],
    ):
        # The loop gets a list that is there already, and need not make an array.
        work = {
            "arrow": partial(recore.hash, pa.array(strings)),
            "list": partial(recore.hash, strings),
            "loop": lambda strings=strings: [xxh3_64_intdigest(it.encode()) for it in strings],
        }
        entrants = {name: lambda _, it=it: it for name, it in work.items()}
        rate = race(entrants, partial(np.arange, len(strings)), rounds)
        line(len(strings[0]), versus(rate["arrow"], rate["loop"]), versus(rate["list"], rate["loop"]))
