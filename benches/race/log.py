"""What a server's log costs, and how soon a killed server is back."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import recore

from . import servers, valkey
from .common import BATCH, Ids, fill, heading, line, versus
from .training import GRADS, WIDTH, Server, after, batches, train, trained


def _log(store: recore.Store) -> dict[str, Any]:
    return dict(store.stats()["shards"][0]["log"])


def _signal(pid: int, number: int) -> None:
    """Valkey rewrites its log in a child."""
    os.kill(pid, number)
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(child), number)


def _alone(pid: int, work: Callable[[], float]) -> float:
    """A server is frozen between its turns, so that its saves and syncs fall in no other's."""
    _signal(pid, signal.SIGCONT)
    try:
        return work()
    finally:
        _signal(pid, signal.SIGSTOP)


def _restart(server: Server, table: recore.Table, keys: list[Ids]) -> tuple[float, float]:
    """Kills it as it is about to end a save, when its log is longest.

    Gives the seconds until it serves, and the ratio of the steps' time to their replay's.
    """

    def until_saved() -> float:
        saves, start, limit = _log(table.store)["saves"], time.perf_counter(), after(len(keys))
        train(table, keys, lambda: _log(table.store)["saves"] > saves or limit())
        return time.perf_counter() - start

    until_saved()
    rate = train(table, keys, after(0.9 * until_saved()))
    steps, start = _log(table.store)["mutations"], time.perf_counter()
    server.kill()
    server.start()
    table.read([0])
    return time.perf_counter() - start, steps / rate / _log(table.store)["replay_seconds"]


def _training(folder: Path, rows: int, rounds: int) -> None:
    columns = (
        "Keys",
        "Logged / unlogged",
        "Saves",
        "Rows / calls, in bytes",
        "Replay / steps",
        "Serving after",
    )
    heading("Training on a server with a log, in million keys a second", *columns)
    with Server(folder / "logged") as logged, Server(folder / "unlogged", "--no-log") as unlogged:
        pair = [(it, trained(recore.connect(it.address, timeout=600), rows)) for it in (logged, unlogged)]
        for kind in ("uniform", "zipf"):
            keys, table = batches(kind, rows), pair[0][1]
            for server, own in pair:
                server.process.send_signal(signal.SIGCONT)
                own.store.checkpoint()
            saves = _log(table.store)["saves"]

            def turn(table: recore.Table, keys: list[Ids] = keys) -> float:
                return train(table, keys, after(rows / 5e6)) * BATCH / 1e6

            # The mean, since a median would leave out the saves.
            turns = [[_alone(it.process.pid, partial(turn, own)) for it, own in pair] for _ in range(rounds)]
            logged.process.send_signal(signal.SIGCONT)
            saves = _log(table.store)["saves"] - saves
            as_rows = len(np.unique(keys[0])) * (8 + 4 * (WIDTH + table.state_width))
            as_calls = keys[0].nbytes + GRADS.nbytes + 8 * len(GRADS)
            seconds, replay = _restart(logged, table, keys)
            ratio = versus(*np.mean(turns, 0))
            line(kind, ratio, saves, f"{as_rows / as_calls:.1f}", f"**{replay:.2f}x**", f"{seconds:.1f} s")


def _writes(folder: Path, rows: int, rounds: int) -> None:
    title = f"Logged writes: one client, {servers.KEYS} keys of {4 * servers.WIDTH} B a call, {rows:,} rows"
    heading(title, "Sync", "Beside", "Million keys a second")
    drive, seconds = servers.driver(rows), min(1, rows / 1e6)
    for sync, theirs in (("second", "everysec"), ("always", "always")):
        (folder / theirs).mkdir()
        options = "--dir", str(folder / theirs), *valkey.logging(theirs)
        with (
            Server(folder / f"ours-{sync}", "--sync", sync) as server,
            valkey.serving(rows, 4 * servers.WIDTH, *options) as peer,
            recore.connect(server.address, "tcp") as store,
        ):
            fill(store.create_table(f"recstore/{servers.WIDTH}", servers.WIDTH), rows)
            calls = max(20, int(600 * seconds))
            turns = [
                (
                    _alone(server.process.pid, lambda: drive(store, True, 1, seconds)[0]),
                    _alone(peer.pid, lambda: peer.write(servers.KEYS, calls)[0]),  # noqa: B023
                )
                for _ in range(rounds)
            ]
            for pid in (server.process.pid, peer.pid):
                _signal(pid, signal.SIGCONT)
            peer.ask("config", "set", "appendonly", "no")  # Which ends any child.
            rates = np.mean(turns, 0) * servers.KEYS / 1e6
            line(sync, f"{valkey.version()}, `appendfsync {theirs}`", versus(*rates))


def run(folder: Path, rows: int, rounds: int) -> None:
    _writes(folder, rows // 10, (rounds + 1) // 3)
    _training(folder, rows, (rounds + 1) // 2)
