"""Writes traces with known contents, as docs/internals/trace-format.md gives them."""

import itertools
import json
import random

EPOCH = 1_800_000_000e6
CLIENT, SERVERS = f"{1:016x}", [f"{2:016x}", f"{3:016x}"]
HOT_KEY = 2**64 - 1
MIB = 2**20


class Training:
    """A client of two shards that pools each table by itself, then steps them all. Times are microseconds."""

    def __init__(self, tables=("users", "items"), delay=0):
        self.tables, self.delay = tables, delay
        self.ids, self.random, self.now = itertools.count(1), random.Random(0), EPOCH

    def span(self, parent, layer, name, start, duration, **fields):
        own = f"{next(self.ids):016x}"
        family = {"trace": parent["trace"], "parent": parent["id"]} if parent else {"trace": own}
        what = {"layer": layer, "name": name, "start": start, "duration": duration, "weight": 4}
        return {"kind": "span", "process": CLIENT, "thread": 7, "id": own, **family, **what, **fields}

    def call(self, name, request, tables, work):
        def part(table):
            sample = [HOT_KEY, self.random.randrange(20), self.random.randrange(10**9)]
            return {"table": table, "keys": 1000, "rows": 250, "width": 64, "dtype": "f32", "sample": sample}

        work, start = work * self.random.uniform(0.9, 1.1), self.now
        waits = [work + 40, work + 40 + self.delay]
        yield (root := self.span(None, "binding", name, start, waits[1] + 30, tables=[*map(part, tables)]))
        yield self.span(root, "client", "route", start, 20)
        yield (exchange := self.span(root, "client", "exchange", start + 20, waits[1] + 5))
        for shard, wait in enumerate(waits):
            where = {"shard": shard, "address": f"10.0.0.{shard + 1}:7411", "keys": 500 * len(tables)}
            there = {"process": SERVERS[shard]}
            yield (sent := self.span(exchange, "transport", "tcp", start + 21 + shard, wait, **where))
            yield (served := self.span(sent, "server", request, start + 40, work, **where, **there))
            yield self.span(served, "index", "locate", start + 40, work / 2, **there)
        self.now += root["duration"]

    def memory(self, tick):
        """Each table grows by 1 MiB a shard at each tick, up to 8 MiB, and then shrinks to 6."""
        size = (tick + 1 if tick < 8 else 6) * MIB
        each = {"rows": 1, "rows_in_memory": 1, "bytes": size, "cold_bytes": tick * MIB // 8}
        for shard, server in enumerate(SERVERS):
            for process in (server, CLIENT):
                whose = {
                    "process": process,
                    "time": EPOCH + tick * 250e3,
                    "store": f"s{shard}",
                    "shard": shard,
                }
                counts = {"budget": 20 * MIB, "hits": 9500 * tick, "misses": 500 * tick}
                yield {"kind": "memory", **whose, **counts, "tables": dict.fromkeys(self.tables, each)}

    def records(self, steps):
        for process in (CLIENT, *SERVERS):
            about = {"pid": 1, "host": "host", "program": "python", "cores": 2, "huge_pages": "madvise"}
            yield {"kind": "process", "process": process, "version": 1, "time": EPOCH, **about}
        for tick in range(12):
            yield from self.memory(tick)
        for _ in range(steps):
            for at, table in enumerate(self.tables):
                yield from self.call("pool", "read", [table], 100 * (at + 1))
            yield from self.call("step", "update", self.tables, 900)
            self.now += 25_000

    def write(self, path, steps=100):
        with path.open("w") as file:
            file.writelines(json.dumps(record) + "\n" for record in self.records(steps))
        return path
