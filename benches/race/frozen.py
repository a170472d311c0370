"""A frozen file against the store that it was made from: opening, size, and warm reads."""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import recore

from .common import (
    BAG,
    BATCH,
    KINDS_OF_IDS,
    Entrant,
    Ids,
    filled,
    heading,
    line,
    medians,
    race,
    sampler,
    versus,
)

WIDTH = 64
PR_SET_THP_DISABLE = 41


def _entrants(table: recore.Table, to_keys: Callable[[Ids], Ids], batch: int) -> dict[str, Entrant]:
    out, offsets = np.ones((batch, WIDTH), np.float32), np.arange(0, batch + 1, BAG)
    return {
        "read": lambda rows: partial(table.read, to_keys(rows), out),
        "pool": lambda rows: partial(table.pool, to_keys(rows), offsets, out=out[: batch // BAG]),
    }


def _seconds_to_open(path: Path) -> float:
    start = time.perf_counter()
    with recore.open(path, read_only=True):
        return time.perf_counter() - start


def _race_reads(live: recore.Table, frozen: recore.Table, kind: str, rounds: int) -> None:
    for batch in (BATCH, 500):
        sides = {"live": live, "frozen": frozen}
        calls = {side: _entrants(table, KINDS_OF_IDS[kind], batch) for side, table in sides.items()}
        entrants: dict[Any, Entrant] = {
            (call, side): calls[side][call] for call in ("read", "pool") for side in sides
        }
        for keys in ("uniform", "zipf"):
            # Every block is then checked and every page mapped, even if the kernel reclaims idle pages.
            for _ in frozen.scan():
                pass
            rate: Any = race(
                entrants, sampler(keys, len(live), batch), rounds if batch == BATCH else 20 * rounds
            )
            line(
                kind,
                f"{batch:,}",
                keys,
                *(versus(rate[it, "frozen"], rate[it, "live"]) for it in ("read", "pool")),
            )


def run(folder: Path, rows: int, rounds: int) -> None:
    file, extra = folder / "rows.recore", {}
    for pages in ("small", "huge"):
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, pages == "small", 0, 0, 0)
        title = f"Warm reads of {rows:,} rows on {pages} pages (M keys/s, frozen / live)"
        heading(title, "Ids", "Batch", "Keys", "Read", "Pool")
        for kind in reversed(KINDS_OF_IDS):
            with recore.open(threads=1) as store:
                table = filled(store, kind, rows, WIDTH)
                recore.freeze(store, file)
                extra[kind] = file.stat().st_size / rows - 4 * WIDTH
                with recore.open(file, threads=1) as frozen:
                    _race_reads(table, frozen.table(table.name), kind, rounds)
    with recore.open(folder / "store") as store:
        filled(store, "hashed", rows, WIDTH)
    mapped, loaded = medians(
        [partial(_seconds_to_open, it) for it in (file, folder / "store")], (rounds + 7) // 8
    )
    heading(
        "Opening and size",
        "ms to open, checkpoint / frozen",
        *(f"Bytes a row beyond values, {it}" for it in extra),
    )
    line(versus(1e3 * loaded, 1e3 * mapped), *(f"{it:.2f}" for it in extra.values()))
