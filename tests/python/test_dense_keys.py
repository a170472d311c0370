"""`dense_keys` changes speed and memory, and nothing else."""

import numpy as np
import pytest
import recore

ROWS, WIDTH = 50_000, 16


def _train(table):
    rng = np.random.default_rng(0)
    for _ in range(40):
        keys, offsets = rng.integers(-50, ROWS + 50, 8000), np.arange(0, 8001, 20)
        table.update(keys, table.pool(keys, offsets) + 1, offsets)
    return table.read(np.arange(-100, ROWS + 100))


def _table(store, name, **settings):
    return store.create_table(name, WIDTH, recore.RowWiseAdagrad(), recore.Normal(seed=1), **settings)


def test_results_are_the_same_bits_in_less_memory():
    store = recore.open()
    dense, hashed = _table(store, "dense", dense_keys=ROWS), _table(store, "hashed")
    assert (dense.dense_keys, hashed.dense_keys) == (ROWS, None)
    assert _train(dense).tobytes() == _train(hashed).tobytes()
    assert len(dense) == len(hashed)
    assert dense.stats()["bytes"] < ROWS * (4 * WIDTH + 4 + 2) < hashed.stats()["bytes"]


def test_a_huge_hint_costs_nothing():
    table = _table(recore.open(), "t", dense_keys=2**40)
    table.write([0, 5, 2**31 - 1, 2**39], np.ones((4, WIDTH)))
    assert table.stats()["bytes"] < 64 << 10


@pytest.mark.parametrize("memory", [None, "3MiB"])
def test_it_is_saved_and_the_table_spills_like_any_other(tmp_path, memory):
    with recore.open(tmp_path, memory=memory) as store:
        rows = _train(table := _table(store, "t", dense_keys=ROWS))
        assert (table.stats()["rows_in_memory"] < len(table)) == bool(memory)
    with recore.open(tmp_path, memory=memory) as store:
        table = _table(store, "t", exist_ok=True)
        assert table.dense_keys == ROWS
        assert table.read(np.arange(-100, ROWS + 100)).tobytes() == rows.tobytes()


@pytest.mark.parametrize("shards", [1, 2])
def test_it_shards_like_any_other(shards):
    servers = [recore.serve("127.0.0.1:0") for _ in range(shards)]
    with recore.connect([server.address for server in servers]) as store:
        table = _table(store, "t", dense_keys=ROWS)
        assert table.dense_keys == ROWS
        assert _train(table).tobytes() == _train(_table(store, "hashed")).tobytes()
        keys = np.concatenate([batch[0].copy() for batch in table.scan()])
        assert len(keys) == len(set(keys)) == len(table)
    for server in servers:
        server.close()


def test_it_can_be_given_later_and_taken_away():
    rows = _train(table := _table(recore.open(), "t"))
    sizes = []
    for dense_keys in (ROWS, None):
        table.configure(dense_keys=dense_keys)
        assert table.dense_keys == dense_keys
        assert table.read(np.arange(-100, ROWS + 100)).tobytes() == rows.tobytes()
        sizes.append(table.stats()["bytes"])
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("bad", [-1, 1.5, "many"])
def test_a_bad_hint_is_refused(bad):
    with pytest.raises(recore.InvalidArgumentError, match="dense_keys"):
        recore.open().create_table("t", 4, dense_keys=bad)
