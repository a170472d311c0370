"""A training step on a server, and on a store with room for a quarter of its rows."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import recore
import recore.torch
import torch

from . import fio
from .common import BAG, BATCH, Ids, fill, heading, line, medians, sampler, scatter, versus
from .servers import serving
from .ssd import KEY_BYTES, RECORD_BYTES, ROW_BYTES, WIDTH

OFFSETS = np.arange(0, BATCH + 1, BAG)
GRADS = np.random.default_rng(0).standard_normal((BATCH // BAG, WIDTH), "f")
#: Steps in a turn.
STEPS = 12
SECTOR_BYTES = 512


def _trained(store: recore.Store, rows: int) -> recore.Table:
    return fill(store.create_table("t", WIDTH, recore.RowWiseAdagrad()), rows)


def _in_turn(table: recore.Table, batches: Sequence[Ids]) -> None:
    for keys in batches:
        table.pool(keys, OFFSETS)
        table.update(keys, GRADS, OFFSETS)


def _in_flight(table: recore.Table, batches: Sequence[Ids]) -> None:
    """The next batch's read starts before this one's step."""
    read = table.pool_async(batches[0], OFFSETS)
    for at, keys in enumerate(batches, 1):
        read.result()
        if at < len(batches):
            read = table.pool_async(batches[at], OFFSETS)
        table.update_async(keys, GRADS, OFFSETS)
    table.store.flush()


def _rate(
    draw: Callable[[], Ids], loop: Callable[[recore.Table, list[Ids]], None], table: recore.Table
) -> float:
    batches, start = [scatter(draw()) for _ in range(STEPS)], time.perf_counter()
    loop(table, batches)
    return STEPS * BATCH / (time.perf_counter() - start) / 1e6


def _served(rows: int, rounds: int) -> None:
    columns = "Keys", "Transport", "One call at a time", "The next read in flight"
    heading("Training on a server, beside one embedded thread", *columns)
    with serving() as (address, *_), recore.open(threads=1) as embedded:
        own, clients = _trained(embedded, rows), {it: recore.connect(address, it) for it in ("tcp", "shm")}
        _trained(clients["shm"], rows)
        for kind in ("uniform", "zipf"):
            rate = partial(_rate, sampler(kind, rows, BATCH))
            for transport, client in clients.items():
                served = [partial(rate, loop, client.table("t")) for loop in (_in_turn, _in_flight)]
                *ours, base = medians([*served, partial(rate, _in_turn, own)], rounds)
                line(kind, transport, *(versus(it, base) for it in ours))


def _sectors() -> Ids:
    """Those that this process has read and written."""
    counts = dict(it.split(": ") for it in Path("/proc/self/io").read_text().splitlines())
    return np.array([int(counts[it]) // SECTOR_BYTES for it in ("read_bytes", "write_bytes")])


def _spilled(folder: Path, rows: int, rounds: int) -> None:
    store = recore.open(folder / "store", memory=rows * (KEY_BYTES + ROW_BYTES // 4))
    layer = recore.torch.EmbeddingBag(_trained(store, rows), mode="sum")
    optimizer, grads = recore.torch.Optimizer(layer), torch.from_numpy(GRADS)
    draw = sampler("zipf", rows, BATCH)

    def batches(count: int) -> list[torch.Tensor]:
        return [torch.from_numpy(scatter(draw())).view(-1, BAG) for _ in range(count)]

    def train(loader: Iterable[torch.Tensor]) -> None:
        for ids in loader:
            layer(ids).backward(grads)
            optimizer.step()

    train(batches(2 * rows // BATCH))
    fio.write_rate(folder / "fio", rows * RECORD_BYTES)
    figures = defaultdict(list)
    for _ in range(rounds):
        for way in ("none", "`Prefetcher`"):
            loader, misses, sectors = batches(min(40, rows // BATCH + 1)), store.stats()["misses"], _sectors()
            start = time.perf_counter()
            train(loader if way == "none" else recore.torch.Prefetcher(loader, {layer: lambda ids: ids}))
            seconds, keys = time.perf_counter() - start, len(loader) * BATCH
            misses = store.stats()["misses"] - misses
            figures[way].append((keys / seconds, misses / keys, *(_sectors() - sectors) / keys))
        figures["fio"].append((fio.queued_reads(folder / "fio", rows * RECORD_BYTES, 512, 128, 0.5),))
    store.close(save=False)

    (peer,), cold_share = np.median(figures.pop("fio"), 0), statistics.median(it[1] for it in figures["none"])
    columns = (
        "Prefetching",
        "Million keys a second",
        "Cold reads, beside fio",
        "Sectors read a key",
        "Written",
    )
    heading(f"Training with a quarter of the rows in memory; {cold_share:.1%} of the keys are cold", *columns)
    for way, turns in figures.items():
        rate, _, read, written = np.median(turns, 0)
        # A row that was read twice counts once.
        cold_reads = versus(rate * cold_share / 1e3, peer / 1e3)
        line(way, f"{rate / 1e6:.2f}", cold_reads, f"{read:.3f}", f"{written:.3f}")


def run(folder: Path, rows: int, rounds: int) -> None:
    torch.set_num_threads(1)
    _served(rows, (rounds + 1) // 2)
    _spilled(folder, rows, (rounds + 2) // 3)
