"""Caches on the stand-in. test_standin.py runs these in a process that finds it as the driver."""

import contextlib
import json
import operator
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import recore
from cache_calls import DEVICE, Cache, Gpu, Part
from cache_history import OPTIMIZERS, History, assert_same_tables
from device_memory import counts, standin, stream
from numpy.testing import assert_allclose, assert_array_equal

SEEDS = range(*map(int, os.environ.get("RECORE_HISTORIES", "0..60").split("..")))
numbers = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def sound_gpu():
    yield
    counts.eagerness = counts.device_limit = counts.ignores_waits = counts.loses_downloads = 0


class Twins:
    """A table with a cache, and one without."""

    def __init__(self, size="64KiB", width=4, store=None, exclusive=False, **settings):
        settings = {"optimizer": recore.Adam(0.1), "init": recore.Normal(), **settings}
        self.store, self.plain_store = store or recore.open(), recore.open()
        self.table, self.plain = (
            it.create_table("t", width, **settings) for it in (self.store, self.plain_store)
        )
        self.cache, self.gpu = Cache([self.table], size, exclusive=exclusive), Gpu(self.store)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.gpu.__exit__(), self.cache.__exit__()

    def update(self, keys, scale=1.0, kind="update"):
        grads = scale * numbers.normal(size=(len(keys), self.table.width)).astype(np.float32)
        self.gpu.call(kind, [Part("t", keys)], [grads])
        getattr(self.plain, kind)(keys, grads)

    def assert_same_read(self, keys):
        assert_array_equal(self.gpu.read(Part("t", keys))[0], self.plain.read(keys))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_history_gives_the_same_bits(seed, tmp_path):
    assert History(seed, tmp_path).run()["reads"] > 0


@pytest.mark.parametrize("fault", ["ignores_waits", "loses_downloads"])
def test_histories_notice_a_planted_fault(fault):
    """In a process of their own, since a kernel that runs too early may crash."""
    code = f"""
from cache_history import History
from device_memory import counts
counts.{fault} = 1
print("planted", flush=True)
for seed in range(4): History(seed, None, "memory").run()
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.stdout == "planted\n" and (done.returncode < 0 or "AssertionError" in done.stderr)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_every_optimizer_steps_on_the_gpu_even_near_overflow(optimizer, dtype):
    with Twins(width=19, optimizer=optimizer, dtype=dtype) as twins:
        for scale in (1, 1e-6, 1e20, 1, 1e37):
            twins.update(numbers.integers(0, 12, 16), scale)
        assert twins.cache.stats()["written_bytes"] == 0
        assert_same_tables(twins.table, twins.plain)


def test_a_power_other_than_a_root_is_close():
    with Twins(optimizer=recore.Ftrl(0.1, lr_power=-0.3, keras=True)) as twins:
        for _ in range(3):
            twins.update(np.arange(50))
        assert_allclose(twins.table.read(range(50)), twins.plain.read(range(50)), atol=1e-6)


@pytest.mark.parametrize(
    ("width", "optimizer"), [(6, recore.Adagrad(0.1, keras=True)), (21, recore.SGD(0.1))]
)
def test_thousands_of_keys_with_some_very_hot(width, optimizer):
    """Several tiles and shards, three passes of the sort, and sums that whole blocks load."""
    with Twins("8MiB", width, optimizer=optimizer) as twins:
        hot = np.repeat(np.arange(6), [1100, 513, 512, 130, 129, 128])
        twins.update(numbers.permutation(np.r_[hot, np.arange(6, 1500)]))
        assert twins.cache.stats()["slots"] > 2**16
        assert_same_tables(twins.table, twins.plain)


def test_more_parts_than_a_launch_takes():
    with Twins() as twins:
        parts = [Part("t", np.arange(n, 2 * n)) for n in range(70)]
        for got, part in zip(twins.gpu.read(*parts), parts, strict=True):
            assert_array_equal(got, twins.plain.read(part.keys))


@pytest.mark.parametrize("width", [1, 7, 64])
def test_int8_rows_are_held_as_bytes_and_read_exactly(width):
    with Twins(width=width, dtype="int8", optimizer=None) as twins:
        rows = numbers.normal(size=(200, width)) * np.logspace(-8, 8, 200)[:, None] + numbers.normal(
            size=(200, 1)
        )
        for table in (twins.table, twins.plain):
            table.write(range(200), rows)
        twins.assert_same_read(np.arange(220))
        part = Part("t", np.arange(220), np.array([0, 100, 220]), mode="mean")
        assert_array_equal(twins.gpu.read(part)[0], part.read(twins.plain_store))
        assert twins.cache.stats()["slots"] >= 2**16 // (width + 64)
        with pytest.raises(recore.InvalidArgumentError, match="for serving"):
            twins.update(np.arange(2))


@pytest.mark.parametrize("kind", ["update", "accumulate"])
def test_with_look_ahead_a_step_waits_for_nothing(kind):
    with Twins("16KiB") as twins:
        parts = [
            Part("t", numbers.integers(0, 1000, 30), np.array([0, 9, 30]), np.ones(30)) for _ in range(40)
        ]
        grads, waits = np.ones((2, 4)), []
        twins.update(np.arange(3))
        for at, part in enumerate(parts):
            for later in parts[at + 2 * (at > 0) : at + 3]:
                twins.gpu.call("prefetch", [later])
            before = standin.standin_waits()
            twins.gpu.call("read", [part]), twins.gpu.call(kind, [part], [grads])
            twins.table.step() if kind == "accumulate" else None
            waits.append(standin.standin_waits() - before)
            twins.plain.update(part.keys, grads, part.offsets)
        stats = twins.cache.stats()
        assert not any(waits) and stats["prefetched_reads"] == 40 and stats["written_bytes"] > 0
        assert_same_tables(twins.table, twins.plain)


def test_a_batch_that_does_not_fit_still_works():
    with Twins("4KiB") as twins:
        for keys in (np.arange(20), np.arange(500), np.arange(10, 30)):
            twins.assert_same_read(keys), twins.update(keys)
        assert twins.cache.stats()["oversized_reads"] == 1
        assert_same_tables(twins.table, twins.plain)


def test_a_gpu_with_no_room_says_so_and_loses_nothing():
    with Twins() as twins:
        twins.update(np.arange(100)), twins.update(np.arange(50, 400), kind="accumulate")
        counts.device_limit = counts.device_bytes // 2
        with pytest.raises(recore.OutOfMemoryError, match=f"{DEVICE} has no room .* working space"):
            twins.table.step()
        with pytest.raises(recore.OutOfMemoryError, match="working space"):
            twins.gpu.call("prefetch", [Part("t", np.arange(5000) % 200 + 1000)])
        with pytest.raises(recore.OutOfMemoryError, match="no room for a cache of 1048576 bytes"):
            Cache([twins.store.create_table("other", 4)], "1MiB")
        assert_same_tables(twins.table, twins.plain)
        counts.device_limit = 0
        twins.table.step(), twins.plain.step()
        twins.assert_same_read(np.arange(300, 1100))


def test_memory_goes_back_to_the_gpu():
    before = counts.device_bytes
    with Twins() as twins:
        twins.update(np.arange(100))
    assert counts.device_bytes == before and len(twins.table) == 100


def test_a_refusal_comes_from_its_own_step_unless_that_was_prefetched():
    with Twins() as twins:
        keys, bad = np.arange(3), [np.full((3, 4), np.nan)]
        with pytest.raises(recore.NonFiniteError, match="so nothing was changed"):
            twins.gpu.call("update", [Part("t", keys)], bad)
        for at in range(3):
            twins.gpu.call("prefetch", [Part("t", keys)]), twins.gpu.call("read", [Part("t", keys)])
            twins.update(keys) if at else twins.gpu.call("update", [Part("t", keys)], bad)
        standin.standin_run(stream)
        with pytest.raises(recore.NonFiniteError, match="an earlier step"):
            twins.gpu.call("update", [Part("t", keys)], [np.ones((3, 4))])
        twins.plain.update(keys, np.ones((3, 4)))
        twins.update(keys)
        assert_same_tables(twins.table, twins.plain)


@pytest.mark.parametrize("call", ["store.flush", "store.checkpoint", "store.close", "cache.close"])
def test_a_refusal_of_the_last_step_is_heard_once(call, tmp_path):
    with Twins(store=recore.open(tmp_path)) as twins:
        part = Part("t", np.arange(3))
        twins.update(part.keys), twins.gpu.call("prefetch", [part]), twins.gpu.call("read", [part])
        twins.gpu.call("update", [part], [np.full((3, 4), np.nan)])
        with pytest.raises(recore.NonFiniteError, match="an earlier step"):
            operator.attrgetter(call)(twins)()
        operator.attrgetter(call)(twins)(), twins.store.close()
        assert_same_tables(recore.open(tmp_path).table("t"), twins.plain)


def test_rows_that_a_server_could_not_take_are_kept(tmp_path):
    server = recore.serve(path=tmp_path)
    with Twins(store=recore.connect(server.address, timeout=0.3), exclusive=True) as twins:
        twins.update(np.arange(100))
        server.close()
        with pytest.raises(recore.Error):
            twins.cache.close()
        with recore.serve(server.address, path=tmp_path):
            twins.store.flush()
            assert_same_tables(twins.table, twins.plain)


def test_other_clients_changes_are_seen_and_only_their_rows_fetched_again():
    with recore.serve() as server, Twins(store=recore.connect(server.address)) as twins:
        other, keys = recore.connect(server.address).table("t"), np.arange(100)
        twins.gpu.call("prefetch", [Part("t", keys)])
        for table in (other, twins.plain):
            table.update([1, 2, 2, 500], np.ones((4, 4)))
        twins.assert_same_read(keys), twins.update(keys[:5])
        assert twins.cache.stats()["fetched_bytes"] == 102 * 16
        assert_same_tables(other, twins.plain)
        for table in (other, twins.plain):
            table.clear(), table.configure(dtype="f16")
        twins.assert_same_read(keys)


def test_an_exclusive_cache_reports_another_writer():
    with recore.serve() as server, Twins(store=recore.connect(server.address), exclusive=True) as twins:
        twins.update(np.arange(10))
        for table in (recore.connect(server.address).table("t"), twins.plain):
            table.write([50], np.ones((1, 4)))
        with pytest.raises(recore.LockedError, match="another client changed"):
            twins.assert_same_read(np.arange(60))
        twins.update(np.arange(60)), twins.assert_same_read(np.arange(60))
        assert twins.cache.stats()["write_through"] == ["t"]


def test_an_exclusive_cache_drops_the_steps_that_a_rollback_undid(tmp_path):
    with (
        recore.serve(path=tmp_path) as server,
        Twins(store=recore.connect(server.address), exclusive=True) as twins,
    ):
        other, before = recore.connect(server.address), twins.store.checkpoint()
        twins.update(np.arange(10)), twins.update(np.arange(10))
        other.rollback(before)
        with pytest.raises(recore.LostUpdatesError):
            twins.store.flush(), len(twins.table)
        with contextlib.suppress(
            recore.LostUpdatesError
        ):  # The client may have told of it before the cache did.
            twins.store.flush()
        twins.plain.clear()
        twins.assert_same_read(np.arange(10))
        assert (len(twins.table), twins.table.steps) == (0, 0)


def test_an_exclusive_cache_reports_another_clients_clear():
    with recore.serve() as server, Twins(store=recore.connect(server.address), exclusive=True) as twins:
        twins.update(np.arange(10))
        recore.connect(server.address).table("t").clear()
        with pytest.raises(recore.LockedError, match="another client changed"):
            twins.store.flush()


def test_a_budget_that_cannot_spill_refuses_the_step_itself():
    with recore.serve(memory="1MiB") as server:
        for store in (recore.open(memory="1MiB"), recore.connect(server.address)):
            with Twins("8MiB", 256, store, exclusive=True) as twins:
                with pytest.raises(recore.OutOfMemoryError):
                    twins.update(np.arange(1000))
                assert len(twins.table) == 0 and twins.cache.stats()["write_through"] == ["t"]


def test_a_store_with_a_log_gets_each_step_at_once(tmp_path):
    with Twins(store=recore.open(tmp_path, log=True)) as twins:
        twins.update(np.arange(10)), twins.assert_same_read(np.arange(20))
        assert twins.cache.stats()["write_through"] == ["t"]


def test_a_refused_step_does_not_spoil_the_next():
    with Twins() as twins:
        twins.gpu.call("accumulate", [Part("t", np.arange(3))], [np.full((3, 4), np.nan)])
        with pytest.raises(recore.NonFiniteError):
            twins.table.step()
        twins.update(np.arange(3), kind="accumulate"), twins.table.step(), twins.plain.step()
        assert_same_tables(twins.table, twins.plain)


def test_reads_that_get_no_gradients_do_not_crowd_out_prefetches():
    with Twins("16KiB", optimizer=recore.SGD(1)) as twins:
        parts = [Part("t", np.arange(40) + 40 * at) for at in range(40)]
        twins.gpu.call("prefetch", parts[:1])
        for at, part in enumerate(parts):
            twins.gpu.call("prefetch", parts[at + 1 : at + 2])
            twins.gpu.read(Part("t", np.arange(5))), twins.gpu.read(part), twins.update(part.keys)
        assert twins.cache.stats()["prefetched_reads"] == 40


def test_many_small_writes_leave_the_other_rows_cached():
    with Twins() as twins:
        twins.assert_same_read(np.arange(500))
        for key in range(200):
            twins.table.write([key % 7], [[key] * 4]), twins.plain.write([key % 7], [[key] * 4])
        twins.assert_same_read(np.arange(500))
        assert twins.cache.stats()["fetched_bytes"] == 507 * 16


def test_ranks_train_one_table():
    with recore.serve() as one, recore.serve() as two:
        addresses, plain = [one.address, two.address], recore.open()
        stores = [recore.connect(addresses, ranks=recore.Ranks("job", rank, 2)) for rank in range(2)]
        for store in (*stores, plain):
            store.create_table("t", 4, recore.SGD(1), recore.Constant(1), exist_ok=True)
        batches, seen = numbers.integers(0, 60, (8, 2, 20)), [[], []]

        def train(rank):
            with Cache([stores[rank].table("t")], "16KiB") as cache, Gpu(stores[rank]) as gpu:
                parts = [Part("t", keys) for keys in batches[:, rank]]
                gpu.call("prefetch", parts[:1])
                for at, part in enumerate(parts):
                    gpu.call("prefetch", parts[at + 1 : at + 2])
                    seen[rank] += gpu.read(part)
                    gpu.call("update", [part], [np.full((20, 4), rank + 1)])
                seen[rank].append(cache.stats()["prefetched_reads"])

        threads = [threading.Thread(target=train, args=[rank]) for rank in range(2)]
        [it.start() for it in threads], [it.join() for it in threads]
        for at, keys in enumerate(batches):
            assert_array_equal([own[at] for own in seen], [plain.table("t").read(own) for own in keys])
            plain.table("t").update(keys.ravel(), np.repeat([1, 2], 80).reshape(40, 4))
        assert seen[0][-1] == seen[1][-1] == 8
        with pytest.raises(recore.InvalidArgumentError, match="cannot be exclusive"):
            Cache([stores[0].table("t")], "16KiB", exclusive=True)


def test_a_reader_follows_checkpoints(tmp_path):
    with recore.open(tmp_path) as writer:
        table, keys = writer.create_table("t", 4), np.arange(100)
        table.write(keys, numbers.normal(size=(100, 4))), writer.checkpoint()
        reader = recore.open(tmp_path, read_only=True, follow=0)
        with Cache([reader.table("t")], "16KiB"), Gpu(reader) as gpu:
            for changed in (keys[:3], keys):
                gpu.read(Part("t", keys))
                (
                    table.write(changed, numbers.normal(size=(len(changed), 4))),
                    writer.checkpoint(),
                    reader.refresh(),
                )
                assert_array_equal(gpu.read(Part("t", keys))[0], table.read(keys))


def test_checkpoints_beside_training_and_prefetching_are_of_one_step(tmp_path):
    """Each step adds 1 to one of every row's group of keys, so the rows add up to the steps."""
    settings = {"optimizer": recore.SGD(1), "init": recore.Zeros()}
    with Twins("8KiB", 1, recore.open(tmp_path, keep=99), **settings) as twins:
        parts, counts.eagerness = [Part("t", numbers.integers(0, 500, 25)) for _ in range(150)], 10
        room = threading.Semaphore(2)

        def prefetch():
            for part in parts:
                room.acquire(), twins.gpu.call("prefetch", [part])

        def train():
            for part in parts:
                (
                    twins.gpu.call("read", [part]),
                    twins.gpu.call("update", [part], [-np.ones((25, 1))]),
                    room.release(),
                )

        threads, taken = [threading.Thread(target=it) for it in (prefetch, train)], []
        [it.start() for it in threads]
        while threads[1].is_alive() and len(taken) < 50:
            taken.append(twins.store.checkpoint())
        [it.join() for it in threads]
        for checkpoint in [*taken, twins.store.checkpoint()]:
            with recore.open(tmp_path, read_only=True, checkpoint=checkpoint) as saved:
                keys = [key for part in parts[: saved.table("t").steps] for key in part.keys]
                assert_array_equal(
                    saved.table("t").read(range(500))[:, 0], np.bincount(np.int64(keys), minlength=500)
                )
        assert twins.table.steps == 150


@pytest.mark.parametrize("ending", ["", "twins.store.close()"])
def test_an_exit_saves_the_dirty_rows(tmp_path, ending):
    code = f"""
from cache_cases import Twins, np, recore
twins = Twins(store=recore.open({str(tmp_path)!r}))
twins.update(np.arange(30))
{ending}
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
    with recore.open(tmp_path) as store:
        assert (len(store.table("t")), store.table("t").steps) == (30, 1)


def test_a_dropped_table_leaves_the_others_their_rows():
    store = recore.open()
    tables = [store.create_table(name, 4, recore.SGD(1)) for name in "ab"]
    with Cache(tables, "2KiB"), Gpu(store) as gpu:
        gpu.call("update", [Part(name, np.arange(15)) for name in "ab"], [np.ones((15, 4))] * 2)
        store.drop_table("a"), store.create_table("a", 4)
        gpu.call("update", [Part("b", np.arange(35))], [np.ones((35, 4))])
        assert_array_equal(tables[1].read(range(35))[:, 0], [-2] * 15 + [-1] * 20)
        assert not gpu.read(Part("a", np.arange(15)))[0].any()


def test_stats_count_keys_and_bytes():
    with Twins(optimizer=recore.SGD(1)) as twins:
        for keys in ([1, 2, 2], [2, 3, 1, 1, 1]):
            twins.assert_same_read(np.array(keys))
        twins.update(np.array([2, 3, 1, 1, 1])), twins.gpu.call("prefetch", [Part("t", np.array([9]))])
        (stats,) = twins.store.stats()["caches"]
        counters = ["rows", "hits", "misses", "hit_rate", "reads", "fetched_bytes", "written_bytes"]
        assert [stats[name] for name in counters] == [4, 4, 4, 0.5, 2, 64, 64] and stats["wait_seconds"] > 0


def test_a_trace_has_the_counters(tmp_path):
    with recore.trace(tmp_path / "trace", 10**6), Twins(optimizer=recore.SGD(1)) as twins:
        twins.assert_same_read(np.arange(5)), twins.assert_same_read(np.arange(8))
    lines = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    first, *_, last = (line["gpu_cache"] for line in lines if "gpu_cache" in line)
    assert (first["misses"], last["hits"], last["misses"], last["fetched_bytes"]) == (0, 5, 8, 128)
    assert {"read", "plan", "fetch"} <= {line.get("name") for line in lines}


def test_bad_arguments_are_named():
    with Twins() as twins:
        other = twins.store.create_table("other", 64)
        for tables, size, options, error in [
            ([twins.table], "1MiB", {}, "has a cache already"),
            ([], "1MiB", {}, "one or more tables"),
            ([other, twins.plain], "1MiB", {}, "one store"),
            ([other], "lots", {}, "size must be"),
            ([other], 100, {}, "no room for a row"),
            ([other], "1MiB", {"device": "cpu"}, "on a GPU"),
            ([other], "1MiB", {"colour": 1}, "unknown field"),
        ]:
            with pytest.raises(recore.Error, match=error):
                Cache(tables, size, **options)
        for part, error in [
            (Part("t", np.arange(3), np.array([0, 4])), "must end at"),
            (
                Part("t", np.arange(3), np.array([0, 3]), np.ones(2), on_gpu={"weights"}),
                "2 weights for 3 keys",
            ),
            (Part("t", np.arange(3), None, np.ones(3), on_gpu={"weights"}), "weights need offsets"),
        ]:
            with pytest.raises(recore.InvalidArgumentError, match=error):
                twins.gpu.read(part)
