"""Stores: their tables, memory, background calls, threads and forks."""

import doctest
import os
import pickle
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import recore


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_the_docstring_runs():
    assert doctest.testmod(recore)[:2] == (0, 4)


def test_the_package_needs_only_numpy(python):
    code = "import sys, numpy; old = set(sys.modules); import recore; print(*set(sys.modules) - old)"
    imported = {name.partition(".")[0] for name in python(code).stdout.split()}
    assert imported - sys.stdlib_module_names - {"numpy"} == {"recore"}


@pytest.mark.everywhere
def test_tables_by_name(store):
    name = 'ü/../"<b>\n'
    table = store.create_table(name, 2, recore.Adam(betas=(0.5, 0.6)), recore.Uniform(seed=2**64 - 1))
    table.write([1], [[1, 2]])
    table.lr = 0.5
    again = store.create_table(
        name, 2, recore.Adam(betas=(0.5, 0.6)), recore.Uniform(seed=2**64 - 1), exist_ok=True
    )
    assert (again.optimizer, again.init, again.lr, len(again)) == (
        recore.Adam(betas=(0.5, 0.6)),
        recore.Uniform(seed=2**64 - 1),
        0.5,
        1,
    )
    assert recore.find(store.name).tables() == [name]
    with pytest.raises(recore.AlreadyExistsError, match="exist_ok"):
        store.create_table(name, 2)
    with pytest.raises(recore.AlreadyExistsError, match=r"adam.*not.*sgd"):
        store.create_table(name, 2, exist_ok=True)
    with pytest.raises(ValueError, match="scan"):
        pickle.dumps(table)
    store.drop_table(name)
    for use in (
        lambda: store.table(name),
        lambda: store.drop_table(name),
        lambda: table.read([1]),
        table.step,
    ):
        with pytest.raises(KeyError):
            use()


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("width", {"width": 0}),
        ("width", {"width": 65537}),
        ("width", {"width": 2.0}),
        ("name", {"name": ""}),
        ("name", {"name": "x" * 256}),
        ("name", {"name": "a\0b"}),
        ("name", {"name": "\ud800"}),
        ("recore.SGD", {"optimizer": "sgd"}),
        ("recore.Zeros", {"init": recore.SGD()}),
        ("lr", {"optimizer": recore.SGD(-1)}),
        ("finite", {"optimizer": recore.SGD(float("inf"))}),
        ("eps", {"optimizer": recore.Adagrad(eps=0)}),
        ("betas", {"optimizer": recore.Adam(betas=(1, 0.5))}),
        ("low <= high", {"init": recore.Uniform(1, 0)}),
        ("finite", {"init": recore.Constant(1e39)}),
        ("refuse", {"nonfinite": "ignore"}),
        ("f64", {"dtype": "f64"}),
        ("admit_after", {"admit_after": 0}),
        ("ttl_steps", {"ttl_steps": 0}),
        ("max_rows", {"max_rows": -1}),
        ("fifo", {"evict": "fifo"}),
        ("cannot be trained", {"dtype": "int8", "optimizer": recore.Adam()}),
    ],
)
@pytest.mark.everywhere
def test_bad_settings(store, words, arguments):
    with pytest.raises(recore.InvalidArgumentError, match=words):
        store.create_table(**{"name": "t", "width": 2, **arguments})
    assert store.tables() == []


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("threads", {"threads": 0}),
        ("8GiB", {"memory": "lots"}),
        ("8GiB", {"memory": -1}),
        ("with a path", {"read_only": True}),
        ("with a path", {"index": "ssd"}),
        ("path must", {"path": ""}),
    ],
)
def test_bad_options(words, arguments):
    with pytest.raises(recore.InvalidArgumentError, match=words):
        recore.open(**arguments)


def test_closing_frees_the_name():
    with recore.open(name="mine") as store:
        table = store.create_table("t", 1)
        with pytest.raises(recore.AlreadyExistsError):
            recore.open(name="mine")
    with pytest.raises(recore.ClosedError):
        table.read([1])
    with recore.open(name="mine") as again:
        store.close()
        assert recore.find("mine").tables() == again.tables() == []


def test_kernels_can_be_chosen(python):
    code = "import recore; print(recore.open().stats()['kernels'])"
    baseline = "neon" if os.uname().machine == "aarch64" else "portable"
    assert python(code, RECORE_KERNELS=baseline).stdout.strip() == baseline
    assert 'no "mmx" kernels' in python(code, RECORE_KERNELS="mmx").stderr


def test_a_budget_refuses_new_rows_and_drops_none(rows_of):
    store = recore.open(memory="64KiB")
    table, other = store.create_table("t", 121), store.create_table("other", 121)
    keys = np.arange(1000)
    rows = rows_of(keys, 121)
    table.write(keys[:128], rows[:128])
    for refused in (
        lambda: table.write(keys, rows),
        lambda: table.update(keys, rows),
        lambda: other.write([1], rows[:1]),
    ):
        with pytest.raises(MemoryError, match="budget of 65536"):
            refused()
    assert (len(table), table.steps) == (128, 0)
    table.update(keys % 128, np.zeros_like(rows))
    np.testing.assert_array_equal(table.read(keys[:128]), rows[:128])
    table.delete(keys[:100])
    table.write(keys[500:600], rows[:100])
    store.drop_table("t")
    other.write(keys[:128], rows[:128])


def test_an_address_space_limit_refuses_the_call(python):
    result = python("""
import resource, numpy as np, recore
table, rows = recore.open(threads=1).create_table("t", 1024), np.ones((4096, 1024), "f")
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (200 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    for batch in range(100):
        table.write(np.arange(4096) + 4096 * batch, rows)
except recore.OutOfMemoryError as error:
    print(batch > 0, len(table) == 4096 * batch, "ulimit" in str(error))
""")
    assert result.stdout.split() == ["True"] * 3, result.stderr


@pytest.mark.parametrize(
    "release", [lambda s: s.drop_table("t"), lambda s: s.table("t").clear(), lambda s: s.close()]
)
def test_memory_is_returned(store, release):
    table = store.create_table("t", 256)
    table.write(np.arange(200_000), np.ones((200_000, 256), np.float32))
    full = resident_bytes()
    release(store)
    assert full - resident_bytes() > 200_000 * 1024 * 0.95


def test_small_tables_are_small(store):
    before = resident_bytes()
    for n in range(500):
        store.create_table(str(n), 16, recore.Adam()).update(range(20), np.ones((20, 16)))
    assert resident_bytes() - before < 500 * 64 * 1024


@pytest.mark.everywhere
def test_background_calls_keep_their_order_inputs_and_rate(store):
    table = store.create_table("t", 64, recore.SGD(1))
    keys, values = np.arange(2000), np.ones((2000, 64), np.float32)
    table.write_async(keys, values)
    reads = []
    for step in range(100):
        table.lr = step
        values[:] = -1
        table.update_async(keys, values)
        values[:] = np.nan
        reads.append(table.pool_async(keys[:2], [0, 2]) if step % 2 else table.read_async(keys[:1]))
    assert (table.read(keys) == 1 + sum(range(100))).all()
    assert all(read.done() for read in reads)
    assert [read.result()[0, 0] for read in reads] == [
        (1 + sum(range(n + 1))) * (1 + n % 2) for n in range(100)
    ]


@pytest.mark.everywhere
def test_a_background_failure_is_reported_once(store):
    table = store.create_table("t", 1)
    with pytest.raises(ValueError, match="offsets"):
        table.update_async([1], [[1]], [0, 2])
    with pytest.raises(recore.NonFiniteError):
        table.update_async([1], [[np.nan]]).result()
    store.flush()
    futures = [table.update_async([1], [[np.nan]]) for _ in range(2)]
    while not all(future.done() for future in futures):
        time.sleep(0.001)
    for _ in futures:
        with pytest.raises(recore.NonFiniteError):
            store.flush()
    store.flush()


def test_a_wait_can_time_out_and_calls_release_the_gil():
    table = recore.open(threads=1).create_table("t", 1024, init=recore.Normal())
    keys, offsets = np.arange(100_000), [0, 100_000]
    future = table.pool_async(keys, offsets)
    with pytest.raises(TimeoutError):
        future.result(timeout=0.001)
    thread = threading.Thread(target=table.pool, args=(keys, offsets))
    thread.start()
    ticks = 0
    while thread.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 10 and future.result().shape == (1, 1024)


@pytest.mark.parametrize("last", ["scan", "call"])
def test_freeing_a_stores_last_handle_saves_it_without_the_gil(python, tmp_path, last):
    result = python(f"""
import json, sys, threading, time, numpy as np
from recore import _native
store = _native.Store.open(json.dumps(dict(path={str(tmp_path / "store")!r})))
table, call = store.create_table("t", 64, "{{}}", False), _native.Call()
call.add("write", table, np.arange(100_000), np.ones((100_000, 64), "f"))
call.run()
scan, ticks = table.scan(), []
last = {last}
del store, table, call, scan
def tick():
    while True:
        ticks.append(time.sleep(0.001))
sys.setswitchinterval(1000)
threading.Thread(target=tick, daemon=True).start()
ticks.clear()
del last
print(len(ticks) > 0)
""")
    assert result.stdout == "True\n", result.stderr
    assert len(recore.open(tmp_path / "store", read_only=True).table("t")) == 100_000


def test_a_forked_child_is_refused_and_can_open_its_own(python):
    result = python("""
import os, threading, numpy as np, recore
store = recore.open(threads=2)
table, keys, rows = store.create_table("t", 8), np.arange(50_000), np.ones((50_000, 8), "f")
table.write_async(keys, rows).result()
def churn():
    while True:
        table.write(keys, rows), recore.open().close()
threading.Thread(target=churn, daemon=True).start()
for _ in range(20):
    if not (child := os.fork()):
        for use in (lambda: table.read(keys), store.close, lambda: recore.find(store.name)):
            try:
                use()
                os._exit(1)
            except recore.ForkedError as error:
                assert "fork" in str(error)
        own = recore.open(threads=2).create_table("t", 8)
        own.write(keys, rows)
        del table, store
        os._exit(int(own.read(keys).min() != 1))
    assert os.waitpid(child, 0)[1] == 0
print(table.read(keys).min())
""")
    assert (result.returncode, result.stdout.strip()) == (0, "1.0"), result.stderr


def test_a_budget_counts_only_new_rows_across_tables_and_threads():
    store = recore.open(memory=3000 * (32 + 28))
    tables, keys = [store.create_table(name, 8) for name in "ab"], np.arange(2900) % 100
    call = recore.Call()
    for table in tables:
        call.update(table, keys, np.ones((len(keys), 8)))
    call.run()
    assert store.stats()["rows"] == 200

    table, keys = recore.open(memory=620_000 * (4 + 28)).create_table("t", 1), np.arange(600_000)
    table.write([0], [[0]])
    filling = threading.Thread(target=table.write, args=(keys, np.ones((len(keys), 1))))
    filling.start()
    while filling.is_alive():
        table.update([0], [[0]])
    assert len(table) == len(keys)


def test_no_two_processes_give_a_store_the_same_name(python):
    names = {python("import recore; print(recore.open().name)").stdout for _ in range(2)}
    assert len(names) == 2 and recore.open().name != recore.open().name
