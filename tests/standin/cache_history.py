"""A seeded history of calls on a store with a cache, beside the same calls on one without."""

import itertools
import random
from collections import deque
from contextlib import ExitStack

import numpy as np
import recore
from cache_calls import Cache, Gpu, Part
from device_memory import new_stream, run, shuffle
from numpy.testing import assert_allclose, assert_array_equal
from recore import _native

FLAGS = list(itertools.product([False, True], repeat=2))
OPTIMIZERS = [
    recore.SGD(0.1),
    recore.SGD(0.1, weight_decay=0.1),
    recore.SGD(0.1, momentum=0.9, dampening=0.2),
    recore.SGD(0.1, momentum=0.9, nesterov=True),
    recore.Adagrad(0.1, lr_decay=0.01, initial_accumulator_value=0.1),
    recore.RowWiseAdagrad(0.1),
    recore.RowWiseAdagrad(0.1, weight_decay=0.1),
    recore.Adam(0.1),
    recore.Adam(0.1, weight_decay=0.1, decoupled_weight_decay=True, amsgrad=True, corrected_eps=True),
    recore.Ftrl(0.1, l1=0.1, l2=0.1, beta=0.5),
    *(recore.RMSprop(0.1, momentum=m, centered=c, keras=k) for m in (0, 0.5) for c, k in FLAGS),
    recore.SGD(0.1, weight_decay=0.1, keras=True),
    recore.SGD(0.1, momentum=0.9, nesterov=True, keras=True),
    recore.Adagrad(0.1, keras=True),
    recore.Adam(0.1, keras=True),
    recore.Adam(0.1, amsgrad=True, keras=True),
    recore.Ftrl(0.1, l1=0.1, l2=0.1, l2_shrinkage=0.1, keras=True),
]
STORES = ["memory", "directory", "ssd", "budget", "servers", "exclusive"]
KEYS = np.array([0, -1, 2**63 - 1, -(2**63), *range(1, 150), *range(2**40, 2**40 + 150)])
STREAMS = [None, *(new_stream() for _ in range(2))]


def contents(table):
    """Each key's row and state."""
    return {
        int(key): np.append(*rest)
        for batch in table.scan(state=True)
        for key, *rest in zip(*batch, strict=True)
    }


def assert_same_tables(got, want):
    np.testing.assert_equal(contents(got), contents(want))
    counters = [
        "rows",
        "steps",
        "skipped_steps",
        "pending_keys",
        "expired_rows",
        "evicted_rows",
        "unadmitted_keys",
    ]
    assert [got.stats()[name] for name in counters] == [want.stats()[name] for name in counters]


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except recore.NonFiniteError:
        return "refused"


class History:
    def __init__(self, seed, directory, kind=None):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.kind, self.directory = kind or STORES[seed % len(STORES)], directory
        self.is_remote, self.has_path = (
            self.kind in ("servers", "exclusive"),
            self.kind in ("directory", "ssd"),
        )
        #: Batches that have been prefetched, those that have been read, and results yet to be compared.
        self.ahead, self.read_batches, self.results = deque(), deque(maxlen=3), []
        self.checkpoints = []
        shuffle(seed, self.random.choice([0, 0, 3, 30]))

    def _open(self, stack):
        if self.is_remote:
            self.servers = [stack.enter_context(recore.serve()).address for _ in range(2)]
            return recore.connect(self.servers)
        memory = {"ssd": "48KiB", "budget": "1GiB"}.get(self.kind)
        return recore.open(
            self.directory / "cached" if self.has_path else None,
            memory=memory,
            keep=99 if self.has_path else None,
        )

    def _settings(self):
        choose = self.random.choice
        retention = [{"admit_after": 2}, {"ttl_steps": 5}, {} if self.is_remote else {"max_rows": 60}]
        return {
            "optimizer": choose(OPTIMIZERS),
            "dtype": choose(["f32", "f32", "f16", "bf16"]),
            "nonfinite": choose(["refuse", "skip", "skip", "allow"]),
            **choose(retention + [{}] * 20),
        }

    def run(self, length=120):
        with ExitStack() as stack:
            self.store = stack.enter_context(self._open(stack))
            plain = recore.open(self.directory / "plain", keep=99) if self.has_path else recore.open()
            self.stores = [self.store, stack.enter_context(plain)]
            self.names = [f"table {n}" for n in range(self.random.randint(1, 3))]
            for name in self.names:
                width, settings = self.random.choice([1, 3, 4, 8, 18, 32, 133]), self._settings()
                for store in self.stores:
                    store.create_table(name, width, init=recore.Normal(), **settings)
            tables = [self.store.table(name) for name in self.names]
            size = self.random.choice([40, 150, 400, 2000]) * max(
                48 + 4 * (it.width + it.state_width) for it in tables
            )
            self.gpu = stack.enter_context(Gpu(self.store))
            cache = stack.enter_context(Cache(tables, size, exclusive=self.kind == "exclusive"))
            # How often the host steps in decides how long rows stay dirty, and steps in flight.
            rare = self.random.choice([0.02, 0.2, 1])
            actions = {self.prefetch: 8, self.read: 10, self.update: 5, self.accumulate: 5, self.step: 5}
            actions |= {self.on_gradients: 1, self.set_rate: 1, self.compare: rare, self.on_host: 4 * rare}
            actions |= {self.configure: rare, self.checkpoint: rare * self.has_path}
            for action in self.random.choices(list(actions), list(actions.values()), k=length):
                action()
            self.compare()
            stats = cache.stats()
            cache.close()
            for name in self.names:
                assert_same_tables(*(store.table(name) for store in self.stores))
        return stats

    def both(self, action):
        """Of one table."""
        name = self.random.choice(self.names)
        np.testing.assert_equal(*(outcome(action, store.table(name)) for store in self.stores))

    def keys(self):
        count = self.random.choice([0, 1, 5, 20, 40, 70])
        return KEYS[(len(KEYS) * self.numbers.random(count) ** 3).astype(int)]

    def part(self):
        chance, part = self.random.random, Part(self.random.choice(self.names), self.keys())
        if chance() < 0.7:
            inner = np.sort(self.numbers.integers(0, len(part.keys) + 1, self.random.randint(0, 12)))
            part.offsets, part.mode = (
                np.array([0, *inner, len(part.keys)]),
                self.random.choice(["sum", "mean"]),
            )
            part.weights = (
                self.numbers.normal(size=len(part.keys)).astype(np.float32) if chance() < 0.4 else None
            )
        part.padding, part.missing = -1 if chance() < 0.3 else None, "zeros" if chance() < 0.2 else "initial"
        part.on_gpu = {
            name for name, odds in (("keys", 0.05), ("offsets", 0.05), ("weights", 0.5)) if chance() < odds
        }
        return part

    def batch(self):
        return [self.part() for _ in range(self.random.choice([1, 1, 2, 3]))]

    def call(self, kind, parts, grads=None):
        self.stream = self.random.choice(STREAMS)
        return self.gpu.call(kind, parts, grads, self.stream, gap=self.random.choice([0, 0, 1, 4]))

    def prefetch(self):
        if len(self.ahead) < 4:
            self.ahead.append(self.batch())
            self.call("prefetch", self.ahead[-1])

    def read(self):
        parts = self.ahead.popleft() if self.ahead and self.random.random() < 0.9 else self.batch()
        self.read_batches.append(parts)
        self.results += zip(
            self.call("read", parts), (part.read(self.stores[1]) for part in parts), strict=True
        )

    def compare(self):
        for stream in self.random.sample(STREAMS, len(STREAMS)):
            run(stream)
        for got, want in self.results:
            # A batch that does not fit is pooled by the servers, shard by shard.
            if self.is_remote and np.isfinite(want).all():
                assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max(initial=1))
            elif not self.is_remote:
                assert_array_equal(got, want)
        self.results.clear()

    def gradients(self, kind):
        parts = self.read_batches.pop() if self.read_batches and self.random.random() < 0.9 else self.batch()
        tables = [self.stores[1].table(part.name) for part in parts]
        grads = [
            self.numbers.normal(size=(p.rows, t.width)).astype(np.float32)
            for p, t in zip(parts, tables, strict=True)
        ]
        # The host refuses an accumulation at once, and a cache only its step.
        if (
            grads[0].size
            and self.random.random() < 0.1
            and (kind == "update" or tables[0].nonfinite != "refuse")
        ):
            grads[0][-1, -1] = self.random.choice([np.nan, np.inf, 1e30, 1e30])
        call = recore.Call()
        for part, own in zip(parts, grads, strict=True):
            part.add_to(call, kind, self.stores[1], own)
        is_refused = outcome(call.run) == "refused"
        if outcome(self.call, kind, parts, grads) == "refused":
            assert is_refused
        elif is_refused:
            assert outcome(self.store.flush) == "refused"

    def update(self):
        self.gradients("update")

    def accumulate(self):
        self.gradients("accumulate")

    def step(self):
        names = self.random.sample(self.names, self.random.randint(1, len(self.names)))
        method = self.random.choice(["step", "step", "apply_gradients"])
        for store in self.stores:
            getattr(_native.Tables([store.table(name)._native for name in names]), method)()

    def on_gradients(self):
        name, factor, order = (
            self.random.choice(self.names),
            self.random.random(),
            self.random.choice([1, 2, 3, np.inf]),
        )
        assert_allclose(*(store.table(name).gradient_norm(order) for store in self.stores), rtol=1e-6)
        self.both(self.random.choice([recore.Table.discard, lambda table: table.scale_gradients(factor)]))

    def set_rate(self):
        lr = self.random.random() / 10
        self.both(lambda table: setattr(table, "lr", lr))

    def on_host(self):
        keys, seed = self.keys(), self.random.getrandbits(32)

        def rows(table):
            return np.random.default_rng(seed).normal(size=(len(keys), table.width))

        actions = [
            lambda table: table.read(keys, state=True, found=True),
            lambda table: table.write(keys, rows(table)),
            lambda table: table.update(keys, rows(table)),
            lambda table: table.accumulate(keys, rows(table)),
            lambda table: table.delete(keys),
            lambda table: table.contains(keys),
            lambda table: table.read_async(keys).result(),
            lambda table: table.steps,
            lambda table: table.clear() if seed % 4 == 0 else None,
            lambda table: setattr(table, "steps", table.steps + seed % 3),
            recore.Table.gradients,
            contents,
            len,
        ]
        self.both(self.random.choice(actions))

    def configure(self):
        name, value = self.random.choice([*self._settings().items(), ("init", recore.Uniform(-1, 1))])
        if name != "nonfinite":
            self.both(lambda table: table.configure(**{name: value}))

    def checkpoint(self):
        if self.checkpoints and self.random.random() < 0.5:
            for store, checkpoint in zip(self.stores, self.random.choice(self.checkpoints), strict=True):
                store.rollback(checkpoint)
        else:
            self.checkpoints.append([store.checkpoint() for store in self.stores])
