"""A server on loopback, beside Valkey or Redis, and beside an embedded store."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint64, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
import recore

from . import recstore, valkey
from .common import ROOT, compiled, fill, heading, line, versus

KEYS = 500
WIDTH = 128
MANY = 256

#: Calls a second, and their 99th percentile in seconds.
Result = tuple[float, float]


@contextmanager
def serving() -> Iterator[tuple[str, str, Callable[[], float]]]:
    """Gives its own address, RecStore's, and a function for the most MiB that it has had in memory."""
    command = [str(Path(sys.executable).with_name("recore")), "serve", "--listen", ":0", "--recstore", ":0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:

        def peak() -> float:
            status = Path(f"/proc/{server.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) / 1024

        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1], server.stdout.readline().split()[-1], peak
        finally:
            server.kill()


def driver(rows: int) -> Callable[..., Result]:
    package = Path(recore.__file__).parent
    flags = ["-O2", "-pthread", f"-I{ROOT}/include", package / "librecore.so.0", f"-Wl,-rpath,{package}"]
    drive = compiled("cc", "clients.c", *flags).drive
    drive.argtypes = [c_char_p, c_uint64, c_size_t, c_bool, c_size_t, c_size_t, c_double, c_void_p, c_size_t]
    drive.restype = c_double

    def run(store: recore.Store, writes: bool, threads: int, seconds: float, buffers: int = 1) -> Result:
        latencies = np.zeros(1 << 17)
        rate = drive(
            store.name.encode(),
            rows,
            KEYS,
            writes,
            threads,
            buffers,
            seconds,
            latencies.ctypes.data,
            len(latencies),
        )
        assert rate > 0, "a call failed"
        return rate, float(np.quantile(latencies[latencies > 0], 0.99)) if latencies.any() else np.nan

    return run


def _race(entrants: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, Result]:
    """Medians, as millions of keys a second and microseconds. The entrants take turns."""
    turns = [{name: entrant() for name, entrant in entrants.items()} for _ in range(rounds + 1)][1:]
    medians = {
        name: [statistics.median(turn[name][at] for turn in turns) for at in (0, 1)] for name in entrants
    }
    return {name: (rate * KEYS / 1e6, p99 * 1e6) for name, (rate, p99) in medians.items()}


def run(rows: int, rounds: int) -> None:
    rows, seconds, rounds = rows // 10, min(0.5, rows / 2e7), (rounds + 1) // 2
    drive, calls = driver(rows), max(20, int(1000 * seconds))
    with serving() as (address, recstores, peak), valkey.serving(rows, 4 * WIDTH) as peer:
        stores = {
            "tcp": recore.connect(address, "tcp"),
            "shm": recore.connect(address, "shm"),
            "embedded": recore.open(),
        }
        for name in ("shm", "embedded"):
            fill(stores[name].create_table(f"recstore/{WIDTH}", WIDTH), rows)

        title = f"One client, {KEYS} keys of {4 * WIDTH} B a call, {rows:,} rows"
        heading(title, "Work", "Beside", "Million keys a second", "p99 of a call, in µs")
        for work, theirs, command in (("read", peer.read, "MGET"), ("write", peer.write, "pipelined SET")):
            entrants = {
                name: partial(drive, store, work == "write", 1, seconds) for name, store in stores.items()
            }
            results = _race({**entrants, "peer": partial(theirs, KEYS, calls)}, rounds)
            for ours, other, label in (
                ("tcp", "peer", f"{valkey.version()}, {command}"),
                ("shm", "embedded", "embedded"),
            ):
                (rate, p99), (beside, their_p99) = results[ours], results[other]
                line(f"{work} over {ours}", label, versus(rate, beside), f"{p99:.0f} / {their_p99:.0f}")

        gets = {"gRPC": recstore.over_grpc(recstores), "bRPC": recstore.over_brpc(recstores)}
        entrants = {
            name: partial(recstore.read, get, rows, KEYS, 4 * WIDTH, calls) for name, get in gets.items()
        }
        results = _race({**entrants, "peer": partial(peer.read, KEYS, calls)}, rounds)
        for name in gets:
            (rate, p99), (beside, their_p99) = results[name], results["peer"]
            line(
                f"read over RecStore's {name}",
                f"{valkey.version()}, MGET",
                versus(rate, beside),
                f"{p99:.0f} / {their_p99:.0f}",
            )

        heading(
            f"Reads on {MANY} connections, beside 2",
            "Transport",
            "Million keys a second",
            "Server's peak grew by",
        )
        for name in ("tcp", "shm"):
            before = peak()
            # Both fill as many buffers, so the client's own cache misses are the same.
            read = partial(drive, stores[name], False)
            results = _race({str(n): partial(read, n, 2 * seconds, MANY // n) for n in (2, MANY)}, rounds)
            line(name, versus(results[str(MANY)][0], results["2"][0]), f"{peak() - before:.0f} MiB")
            stores[name].close()


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
