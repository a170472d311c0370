"""Trains, serves, follows, evicts, compacts and checkpoints on two shards through faults, beside a model.

Usage: soak.py SECONDS [SEED]. It mounts small disks, so it needs a mount namespace of its own: `make soak`.
"""

import copy
import errno
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import recore
from shards import Server, command

KEYS, WIDTH, BATCH, TIMEOUT = 300_000, 32, 2000, 1
#: It goes on until each of these has happened.
NEEDED = ("changes", "reads served", "reads followed", "kills", "restarts", "freezes", "full disks")
TABLES = {"item": None, "recent": 40}
FAULTS = (
    recore.DisconnectedError,
    recore.DeadlineError,
    recore.UnavailableError,
    recore.DiskError,
    recore.OutOfMemoryError,
    recore.IncompleteError,
    recore.LostUpdatesError,
)


def keys_of(ids):
    return ids.astype(np.uint64) * np.uint64(0xD1342543DE82EF95)


def rows_of(ids, counts):
    """Every row is a multiple of its key's own pattern, so half a row or another key's shows."""
    pattern = 1 + ids[:, None] * (1 + np.arange(WIDTH)) % 251 % 7
    return (pattern * np.reshape(counts, (-1, 1))).astype(np.float32)


class Model:
    """One table: each key's multiple, and the step at which it last changed, or -1 if it has no row."""

    def __init__(self, ttl):
        self.counts, self.changed, self.steps, self.ttl = np.zeros(KEYS, int), np.full(KEYS, -1), 0, ttl

    def update(self, ids, by):
        self.steps += 1
        np.add.at(self.counts, ids, by)
        self.changed[ids] = self.steps
        if self.ttl:
            self.delete((self.changed >= 0) & (self.changed <= self.steps - self.ttl))

    def write(self, ids, count):
        self.counts[ids], self.changed[ids] = count, self.steps

    def delete(self, ids):
        self.counts[ids], self.changed[ids] = 0, -1

    def check(self, table, ids):
        rows, found = table.read(keys_of(ids), found=True)
        np.testing.assert_array_equal(found, self.changed[ids] >= 0)
        np.testing.assert_array_equal(rows, rows_of(ids, self.counts[ids]))


class Trainer:
    def __init__(self, addresses, seed, tally):
        self.addresses, self.random, self.tally = addresses, np.random.default_rng(seed), tally
        self.store, self.models = self.connect(), {name: Model(ttl) for name, ttl in TABLES.items()}
        for name, ttl in TABLES.items():
            self.store.create_table(name, WIDTH, recore.SGD(1), ttl_steps=ttl)
        self.saved, self.acknowledged = {}, 0
        self.checkpoint()
        self.followers = [recore.follow(addresses, memory=it, timeout=TIMEOUT) for it in (None, "16MiB")]

    def connect(self, **options):
        return recore.connect(self.addresses, self.random.choice(["tcp", "shm"]).item(), TIMEOUT, **options)

    def checkpoint(self):
        number = max(self.saved, default=0) + 1
        self.saved[number] = copy.deepcopy(self.models)
        self.store.checkpoint(metadata=number)
        self.saved, self.acknowledged = {number: self.saved[number]}, number
        self.tally["checkpoints"] += 1

    def check_all(self):
        for name, model in self.models.items():
            for ids in np.array_split(np.arange(KEYS), 30):
                model.check(self.store.table(name), ids)
            assert (len(table := self.store.table(name)), table.steps) == (
                (model.changed >= 0).sum(),
                model.steps,
            )
        for follower in self.followers:
            persist(follower.refresh)
            for name, model in self.models.items():
                model.check(follower.table(name), np.arange(KEYS))
        self.tally["whole checks"] += 1

    def change(self, table, model, ids):
        number, kind = self.random.integers(-3, 4), self.random.choice(3, p=[0.8, 0.15, 0.05])
        ours, models = [
            (lambda: table.update(keys_of(ids), rows_of(ids, -number)), lambda: model.update(ids, number)),
            (lambda: table.write(keys_of(ids), rows_of(ids, number)), lambda: model.write(ids, number)),
            (lambda: table.delete(keys_of(ids)), lambda: model.delete(ids)),
        ][kind]
        try:
            ours()
        except recore.IncompleteError as cause:
            if needs_rollback(cause):
                raise
            persist(self.store.flush, unless=needs_rollback)
            self.tally["calls finished later"] += 1
        models()
        self.tally["changes"] += 1

    def step(self):
        name = self.random.choice(list(TABLES)).item()
        ids = (KEYS * self.random.random(BATCH) ** 3).astype(int)
        try:
            self.models[name].check(table := self.store.table(name), ids)
            self.change(table, self.models[name], ids)
            for chance, chore in [(0.01, self.checkpoint), (0.002, self.check_all), (0.002, self.compact)]:
                if self.random.random() < chance:
                    chore()
            if self.random.random() < 0.001:
                persist(self.recover)
        except FAULTS as cause:
            self.tally[type(cause).__name__] += 1
            if isinstance(cause, recore.LostUpdatesError | recore.IncompleteError):
                persist(self.recover)

    def compact(self):
        self.checkpoint()
        self.store.compact()
        self.tally["compactions"] += 1

    def recover(self):
        """The trainer keeps its client, which must go on after this other one's recovery."""
        with self.connect(recover=True) as other:
            # Those with no number are what the servers saved as they stopped, at a moment that no model has.
            head = [it for it in other.checkpoints() if it.metadata][-1]
            assert head.metadata >= self.acknowledged, (
                f"checkpoint {self.acknowledged} is lost: the newest is {head}"
            )
            other.rollback(head)
            for stopped in (it for it in other.checkpoints() if not it.metadata):
                other.drop_checkpoint(stopped)
                self.tally["saves kept by recovery"] += 1
        with suppress(recore.LostUpdatesError):  # It is told of the rollback, once.
            len(self.store.table("item"))
        self.models = copy.deepcopy(self.saved[head.metadata])
        self.check_all()
        self.tally["recoveries"] += 1


def needs_rollback(cause):
    return isinstance(cause, recore.LostUpdatesError) or "cannot be finished" in str(cause)


def persist(call, unless=lambda cause: False):
    deadline = time.monotonic() + 60
    while True:
        try:
            return call()
        except FAULTS as cause:
            assert time.monotonic() < deadline, f"it never came back: {cause}"
            if unless(cause):
                raise
            time.sleep(0.05)


def check_rows(store, draws):
    rows = store.table("item").read(keys_of(ids := draws.integers(KEYS, size=200)))
    np.testing.assert_array_equal(rows, rows_of(ids, rows[:, 0] / rows_of(ids, 1)[:, 0]))


def serve_rows(addresses, followers, is_over, tally):
    """A follower serves through every fault."""
    draws = np.random.default_rng(0)
    while not is_over.wait(0.05):
        for follower in followers * 10:
            check_rows(follower, draws)
            tally["reads followed"] += 1
        with suppress(*FAULTS), recore.connect(addresses, timeout=TIMEOUT) as store:
            for _ in range(50):
                check_rows(store, draws)
                tally["reads served"] += 1


def fill_disk(server):
    with (ballast := server.path.with_name("ballast")).open("wb", buffering=0) as file:
        end = time.monotonic() + 2 * TIMEOUT
        while time.monotonic() < end:
            try:
                file.write(bytes(1 << 22))
            except OSError as cause:
                assert cause.errno == errno.ENOSPC
                time.sleep(0.01)
    ballast.unlink()


def freeze(server):
    server.freeze()
    time.sleep(random.uniform(0.1, 2 * TIMEOUT))
    server.thaw()


def make_trouble(servers, seconds, is_over, tally):
    """Shard 0 is left to live after the first third, so that a leak would show in it."""
    start, mortal = time.monotonic(), {"kills": Server.crash, "restarts": Server.restart}
    faults = {**mortal, "freezes": freeze, "full disks": fill_disk}
    while not is_over.is_set():
        for name in random.sample(list(faults), len(faults)):
            if not is_over.wait(random.uniform(0, min(seconds / 12, 6))):
                is_late = time.monotonic() - start > seconds / 3
                faults[name](servers[1] if name in mortal and is_late else random.choice(servers))
                tally[name] += 1


def usage(pid):
    status = dict(
        line.split(":")
        for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        if line.count(":") == 1
    )
    return [
        int(status["RssAnon"].split()[0]) >> 10,
        len(os.listdir(f"/proc/{pid}/fd")),
        int(status["Threads"]),
    ]


def check_level(name, samples):
    """The last sixth of the run, against the fourth."""
    sixths = np.array_split(np.array(samples), 6)
    before, after = np.median(sixths[3], 0), np.median(sixths[5], 0)
    print(f"{name}: MiB, descriptors and threads went from {before} to {after}")
    assert (after <= 1.2 * before + [32, 24, 4]).all(), f"{name} keeps growing"


def soak(folder, seconds, seed, stack):
    servers, tally, is_over, failures = [], Counter(), threading.Event(), []
    for disk in (folder / "a", folder / "b"):
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "soak", disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", disk])
        servers.append(Server(disk / "shard", ["--memory", "8MiB"]))
        stack.callback(servers[-1].kill)
    addresses = [server.address for server in servers]
    trainer, samples = Trainer(addresses, seed, tally), {"the client": [], "shard 0": []}
    threading.excepthook = lambda failure: (failures.append(failure.exc_value), is_over.set())
    threads = [
        threading.Thread(target=serve_rows, args=(addresses, trainer.followers, is_over, tally)),
        threading.Thread(target=make_trouble, args=(servers, seconds, is_over, tally)),
    ]
    try:
        [thread.start() for thread in threads]
        start = time.monotonic()
        while (
            (elapsed := time.monotonic() - start) < seconds or not all(map(tally.get, NEEDED))
        ) and not failures:
            trainer.step()
            with suppress(OSError, KeyError):
                while len(samples["shard 0"]) < 120 * elapsed / seconds:
                    for name, used in zip(
                        samples, [usage("self"), usage(servers[0].process.pid)], strict=True
                    ):
                        samples[name].append(used)
    finally:
        is_over.set()
        [thread.join() for thread in threads]
        print(*(f"{count:,} {what}" for what, count in sorted(tally.items())), sep=", ")
    if failures:
        raise failures[0]
    persist(trainer.recover)
    for server in servers:
        assert "panic" not in server.stop()
        assert (verified := command("verify", server.path)).returncode == 0, verified.stderr
    # A short run is still warming up.
    for name, taken in samples.items() if seconds >= 60 else []:
        check_level(name, taken)


if __name__ == "__main__":
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else random.randrange(2**32)
    print("seed", seed, flush=True)
    random.seed(seed)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        soak(Path(folder), float(sys.argv[1]), seed, stack)
    print("No checkpoint was lost, and no row was wrong.")
