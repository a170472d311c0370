"""Servers with directories, and a trainer that keeps one busy."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import recore

from .common import BAG, BATCH, Ids, fill, sampler, scatter

WIDTH = 64
OFFSETS = np.arange(0, BATCH + 1, BAG)
GRADS = np.random.default_rng(0).standard_normal((BATCH // BAG, WIDTH), "f")


class Server:
    """A process that can be killed, and started again at the same address."""

    def __init__(self, path: Path, *options: str) -> None:
        self._options, self.address = ["--path", str(path), *options], ":0"
        self.start()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *details: object) -> None:
        self.kill()

    def start(self) -> None:
        command = [str(Path(sys.executable).with_name("recore")), "serve", "--listen", self.address]
        self.process = subprocess.Popen([*command, *self._options], stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        self.address = self.process.stdout.readline().split()[-1]

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


def trained(store: recore.Store, rows: int) -> recore.Table:
    return fill(store.create_table("t", WIDTH, recore.RowWiseAdagrad()), rows)


def batches(kind: str, rows: int) -> list[Ids]:
    """Enough to name every row about twice. They are drawn beforehand, so that the trainer never rests."""
    draw = sampler(kind, rows, BATCH)
    return [scatter(draw()) for _ in range(2 * rows // BATCH + 1)]


def train(table: recore.Table, keys: list[Ids], is_over: Callable[[], bool]) -> float:
    """Gives the steps a second."""
    start, steps, first = time.perf_counter(), 0, table.steps
    while not (steps and is_over()):
        table.pool(batch := keys[(first + steps) % len(keys)], OFFSETS)
        table.update(batch, GRADS, OFFSETS)
        steps += 1
    return steps / (time.perf_counter() - start)


def after(seconds: float) -> Callable[[], bool]:
    end = time.perf_counter() + seconds
    return lambda: time.perf_counter() > end
