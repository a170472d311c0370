"""How speed holds with more threads, beside a writer, at other widths, and as a table grows."""

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import recore
import torch

from .common import (
    BAG,
    BATCH,
    KINDS_OF_IDS,
    Entrant,
    Ids,
    fill,
    filled,
    heading,
    line,
    race,
    resident_bytes,
    sampler,
    scatter,
    versus,
)
from .lookups import Gather

WIDTH = 64
WIDTHS = 8, 24, 32, 48, 64, 100, 256
OFFSETS = np.arange(0, BATCH + 1, BAG)


def _works(table: recore.Table) -> dict[str, Entrant]:
    out, grads = torch.ones(BATCH, table.width).numpy(), np.ones((BATCH // BAG, table.width), np.float32)
    return {
        "read": lambda rows: partial(table.read, scatter(rows), out),
        "pool": lambda rows: partial(table.pool, scatter(rows), OFFSETS),
        "update": lambda rows: partial(table.update, scatter(rows), grads, OFFSETS),
    }


def _threads(rows: int, rounds: int) -> None:
    with recore.open(threads=1) as one, recore.open(threads=2) as two:
        sides = [
            _works(fill(store.create_table("t", WIDTH, recore.RowWiseAdagrad()), rows))
            for store in (one, two)
        ]
        heading("Two threads, beside one", *sides[0])
        draw = sampler("uniform", rows, BATCH)
        rates = [race({"one": sides[0][work], "two": sides[1][work]}, draw, rounds) for work in sides[0]]
    line(*(versus(rate["two"], rate["one"]) for rate in rates))


def _beside_a_writer(rows: int, rounds: int) -> None:
    """The writer takes steps without a pause, on keys that are drawn as the reader's are."""
    heading("Reads beside one writer, over reads alone", "Keys", "read", "pool")
    with recore.open(threads=1) as store:
        works = _works(fill(store.create_table("t", WIDTH, recore.SGD()), rows))
        update = works.pop("update")
        for kind in ("uniform", "zipf"):
            draw = sampler(kind, rows, BATCH)
            steps, turns = [update(draw()) for _ in range(16)], []
            for _ in range(rounds):
                alone, done = race(works, draw, 3), threading.Event()
                writer = threading.Thread(target=_repeat, args=(steps, done))
                writer.start()
                turns.append((race(works, draw, 3), alone))
                done.set()
                writer.join()
            sides = [
                [statistics.median(turn[side][work] for turn in turns) for side in (0, 1)] for work in works
            ]
            line(kind, *(versus(*rates) for rates in sides))


def _repeat(steps: list[Callable[[], Any]], done: threading.Event) -> None:
    for step in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(steps)):
        step()


def _shares_of_a_gather(rows: int, width: int, rounds: int) -> Iterator[str]:
    """For each kind of id, and each distribution."""
    out = torch.ones(BATCH, width)
    gather = Gather(rows, width).entrant(out)
    for kind, to_keys in KINDS_OF_IDS.items():
        with recore.open(threads=1) as store:
            read = partial(_reading, filled(store, kind, rows, width), to_keys, out.numpy())
            for keys in ("uniform", "zipf"):
                rate = race({"read": read, "gather": gather}, sampler(keys, rows, BATCH), rounds)
                yield versus(rate["read"], rate["gather"])


def _reading(table: recore.Table, to_keys: Callable[[Ids], Ids], out: Any, rows: Ids) -> Callable[[], Any]:
    return partial(table.read, to_keys(rows), out)


def _widths(rows: int, rounds: int) -> None:
    """The largest table is narrow enough to fit in memory twice."""
    columns = [f"{kind.title()}, {keys}" for kind in KINDS_OF_IDS for keys in ("uniform", "Zipf")]
    heading("Reads, beside a bare gather", "Rows", "Width", *columns)
    for size, width in [*((rows // 2, width) for width in WIDTHS), (5 * rows, 32)]:
        line(f"{size:,}", width, *_shares_of_a_gather(size, width, rounds))


def _grown(store: recore.Store, rows: int) -> tuple[recore.Table, str, str]:
    """Also gives its slowest batch over the median, and its resident bytes a row."""
    values, times = np.ones((BATCH, WIDTH), np.float32), []
    before, table = resident_bytes(), store.create_table(str(rows), WIDTH, recore.RowWiseAdagrad())
    for start in range(0, rows, BATCH):
        keys = scatter(np.arange(start, start + BATCH))
        began = time.perf_counter()
        table.write(keys, values)
        times.append(time.perf_counter() - began)
    return (
        table,
        f"{max(times) / statistics.median(times):.1f}x",
        f"{(resident_bytes() - before) / len(table):.0f}",
    )


def _sizes(rows: int, rounds: int) -> None:
    sizes = rows // 2, 5 * rows
    with recore.open(threads=1) as store:
        grown = [_grown(store, size) for size in sizes]
        # Each table's entrants take the draws modulo its size.
        entrants: dict[str, Entrant] = {
            f"{size} {work}": partial(lambda entrant, size, ids: entrant(ids % size), entrant, size)
            for size, (table, *_) in zip(sizes, grown, strict=True)
            for work, entrant in _works(table).items()
        }
        rates, works = race(entrants, sampler("uniform", sizes[1], BATCH), rounds), ("read", "pool", "update")
    heading("As a table grows (ns a key)", "Rows", "Slowest batch over the median", "Bytes a row", *works)
    for size, (_, *figures) in zip(sizes, grown, strict=True):
        line(f"{size:,}", *figures, *(f"{1e3 / rates[f'{size} {work}']:.0f}" for work in works))


def run(rows: int, rounds: int) -> None:
    torch.set_num_threads(1)
    for part in (_threads, _beside_a_writer, _widths, _sizes):
        part(rows, rounds)
