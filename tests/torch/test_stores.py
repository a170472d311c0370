"""Models whose tables are in a store with a directory, or have small or short-lived rows."""

import copy
import io
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import recore
import recore.torch as rt
import torch
from torch import nn

BUDGET = "1MiB"
PROBE = torch.arange(-6000, 6000).view(-1, 4) * 0x9E3779B97F4A7
SETTINGS = {
    "nonfinite": "skip",
    "admit_after": 2,
    "admit_keys": 999,
    "ttl_steps": 50,
    "max_rows": 5000,
    "evict": "lfu",
}


class Model(nn.Module):
    """Two tables in the store, one of them used twice, and a private one."""

    def __init__(self, store, **settings):
        super().__init__()
        options = {"optimizer": recore.Adam(0.05), "init": recore.Normal(), "exist_ok": True}
        self.user = rt.EmbeddingBag(store.create_table("user", 16, **options))
        self.item = rt.EmbeddingBag(store.create_table("item", 16, **options, **settings))
        self.history = rt.EmbeddingBag(self.item.table, mode="sum")
        self.private = rt.EmbeddingBag(16, optimizer=recore.Adagrad(0.1))
        self.top = nn.Linear(16, 1)

    def forward(self, ids):
        return self.top(self.user(ids) * self.item(ids) + self.history(ids[:, :2]) + self.private(ids % 7))


def optimizers_of(model):
    return [rt.Optimizer(model), torch.optim.Adam(rt.dense_parameters(model))]


def train(model, steps, optimizers=None):
    optimizers = optimizers or optimizers_of(model)
    for step in steps:
        rows = torch.randint(len(PROBE), (200,), generator=torch.Generator().manual_seed(step))
        model(PROBE[rows]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model


def assert_equal(one, other):
    assert one.keys() == other.keys()
    for key in one:
        assert torch.equal(one[key], other[key]), key


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.fixture
def disk(tmp_path):
    with recore.open(tmp_path / "store") as store:
        yield store


RUNS = {"plain": (None, {}), "tiered": (BUDGET, {}), "brief": (BUDGET, {"dtype": "bf16", **SETTINGS})}


def resume_all():
    """What the new process does."""
    for name, (memory, settings) in RUNS.items():
        saved = torch.load(f"{name}.pt", weights_only=True)
        with recore.open(f"moved/{name}", memory=memory, create=False) as store:
            model = Model(store, **settings)
            optimizers = optimizers_of(model)
            model.load_state_dict(saved["model"])
            for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
                optimizer.load_state_dict(state)
            predictions = model(PROBE).detach()
            state = train(model, range(10, 20), optimizers).state_dict()
            torch.save({"predictions": predictions, **state}, f"{name}.result")


def test_a_moved_model_predicts_and_trains_in_a_new_process_as_if_unbroken(tmp_path):
    expected = {}
    for name, (memory, settings) in RUNS.items():
        torch.manual_seed(0)
        unbroken = Model(recore.open(), **settings)
        optimizers = optimizers_of(unbroken)
        predictions = train(unbroken, range(10), optimizers)(PROBE).detach()
        expected[name] = {
            "predictions": predictions,
            **train(unbroken, range(10, 20), optimizers).state_dict(),
        }

        with recore.open(tmp_path / "stores" / name, memory=memory) as store:
            torch.manual_seed(0)
            model = Model(store, **settings)
            optimizers = optimizers_of(model)
            saved = {"model": rt.state_dict(train(model, range(10), optimizers), "ten")}
            saved["optimizers"] = [optimizer.state_dict() for optimizer in optimizers]
            torch.save(saved, tmp_path / f"{name}.pt")
            for step in range(4):  # More checkpoints than are kept, which the load must go back past.
                train(model, [100 + step], optimizers)
                store.checkpoint()
            assert (store.stats()["misses"] > 0) == bool(memory)
        assert (tmp_path / f"{name}.pt").stat().st_size < 20_000

    (tmp_path / "stores").rename(tmp_path / "moved")
    code = f"import runpy; runpy.run_path({str(Path(__file__))!r})['resume_all']()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for name in RUNS:
        assert_equal(torch.load(tmp_path / f"{name}.result"), expected[name])


def test_a_store_is_saved_once_and_rolled_back_once_and_only_if_it_must_be(disk, monkeypatch):
    model, rollbacks, rollback = train(Model(disk), range(2)), [], recore.Store.rollback
    monkeypatch.setattr(recore.Store, "rollback", lambda *given: rollbacks.append(rollback(*given)))
    saved, rows = through_a_file(rt.state_dict(model, "two", {"epoch": 2})), copy.deepcopy(model.state_dict())
    assert [(it.name, it.metadata) for it in disk.checkpoints()] == [("two", {"epoch": 2})]
    assert {"user.checkpoint", "history.checkpoint", "private.rows", "top.weight"} < saved.keys()
    assert "user.rows" in rows and "user.rows" not in saved
    for steps, expected in ((0, 0), (2, 1)):
        optimizer = rt.Optimizer(train(model, range(steps)))
        model.load_state_dict(saved)
        assert len(rollbacks) == expected
        model(PROBE).sum().backward()  # These gradients are for rows that the load replaces.
        model.load_state_dict(saved)
        optimizer.step()
        model.zero_grad()
        assert_equal(model.state_dict(), rows)
        rollbacks.clear()


def test_a_reused_name_never_gives_an_old_file_the_new_rows(disk):
    model = train(Model(disk), range(2))
    old, rows = copy.deepcopy(rt.state_dict(model, "best")), model(PROBE)
    new = copy.deepcopy(rt.state_dict(train(model, range(2)), "best"))
    model.load_state_dict(old)
    assert torch.equal(model(PROBE), rows)
    model.load_state_dict(new)
    disk.checkpoint()
    with pytest.raises(RuntimeError, match=r"does not have the checkpoint .* 'best' .* took its name"):
        model.load_state_dict(old)


def remade(store, **settings):
    store.drop_table("item")
    return Model(store, **settings)


def with_a_new_table(store):
    model = Model(store)
    model.new = rt.Embedding(store.create_table("new", 2))
    return model


def swapped(store):
    model = Model(store)
    model.user, model.item, model.history = model.item, model.user, model.user
    return model


@pytest.mark.parametrize(
    ("words", "build"),
    [
        ("does not have the checkpoint", lambda store, empty: Model(empty)),
        ("in memory only", lambda store, empty: Model(recore.open())),
        ("saved with dtype=f32, but the table has f16", lambda store, empty: remade(store, dtype="f16")),
        ("lacks table 'new'", lambda store, empty: with_a_new_table(store)),
        ("saved from table 'user'", lambda store, empty: swapped(store)),
    ],
)
def test_a_reference_that_does_not_fit_is_refused_before_the_store_changes(disk, tmp_path, words, build):
    saved = rt.state_dict(train(Model(disk), range(2)), "two")
    with recore.open(tmp_path / "empty") as empty:
        model = train(build(disk, empty), [5])
        before = model.user.state_dict(), model.item.state_dict()
        with pytest.raises(RuntimeError, match=words):
            model.load_state_dict(saved, strict=False)
        assert_equal(model.user.state_dict(), before[0])
        assert_equal(model.item.state_dict(), before[1])


def test_damaged_or_mixed_references_are_refused(disk):
    model = train(Model(disk), range(2))
    one, two = rt.state_dict(model, "one"), rt.state_dict(model, "two")
    for damaged in (one["user.checkpoint"][:-1], torch.ones(2), torch.tensor(list(b"{}"))):
        with pytest.raises(RuntimeError, match="damaged"):
            model.load_state_dict({**one, "user.checkpoint": damaged})
    with pytest.raises(RuntimeError, match="loaded from elsewhere"):
        model.load_state_dict({**one, "item.checkpoint": two["item.checkpoint"]})
    del one["user.checkpoint"]
    with pytest.raises(RuntimeError, match="loaded from elsewhere"):
        model.load_state_dict({**one, **model.user.state_dict(prefix="user.")})
    with pytest.raises(ValueError, match="need a name"):
        rt.state_dict(model, None)


def test_a_reader_stays_with_the_dense_weights_that_it_loaded(disk, tmp_path):
    model = train(Model(disk), range(2))
    saved, predictions = through_a_file(rt.state_dict(model, "two")), model(PROBE)
    with recore.open(disk.path, read_only=True, follow=0.01) as reader:
        served = Model(reader)
        served.load_state_dict(saved)
        rt.state_dict(train(model, range(2)), "four")
        time.sleep(0.2)
        assert torch.equal(served(PROBE), predictions)
        with pytest.raises(recore.ReadOnlyError, match="copies the rows"):
            rt.state_dict(served, "mine")
        with pytest.raises(RuntimeError, match=r"cannot load user.* read-only"):
            served.load_state_dict(model.state_dict())

    shutil.copytree(disk.path, tmp_path / "copy")
    disk.copy_checkpoint(tmp_path / "export", "two")
    for name in ("copy", "export"):
        with recore.open(tmp_path / name, read_only=True) as reader:
            served = Model(reader)
            served.load_state_dict(saved)
            assert torch.equal(served(PROBE), predictions)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_tiered_model_has_its_settings_and_all_its_rows_in_memory(tmp_path, duplicate):
    with recore.open(tmp_path, memory=BUDGET) as store:
        model = train(Model(store, dtype="f16", **SETTINGS), range(10))
        other = duplicate(model)
        assert other.user.table.store.path is None and other.user.table.store.stats()["bytes"] > 2**20
        assert {name: getattr(other.item.table, name) for name in SETTINGS} == SETTINGS
        assert_equal(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("make", [rt.Embedding, rt.EmbeddingBag])
@pytest.mark.parametrize("row_dtype", ["f16", "bf16", "int8"])
def test_a_private_table_keeps_its_settings_through_a_load(make, row_dtype, rows_of):
    module, other = (make(8, row_dtype=row_dtype, **SETTINGS) for _ in range(2))
    module.table.write(range(8), rows_of(range(8), 8))
    other.load_state_dict(module.state_dict())  # The seeds differ, so this makes the table anew.
    assert {name: getattr(other.table, name) for name in SETTINGS} == SETTINGS
    ids = torch.arange(16).view(-1, 1)
    assert other.table.dtype == row_dtype and other(ids).dtype == torch.float32
    torch.testing.assert_close(other(ids), module(ids))


def test_settings_that_cannot_apply_are_refused(store):
    with pytest.raises(TypeError, match=r"'rows'.*max_rows"):
        rt.Embedding(4, rows=5)
    with pytest.raises(ValueError, match="its own max_rows"):
        rt.Embedding(store.create_table("t", 4), max_rows=5)


@pytest.mark.parametrize("steps_before", [0, 500])
def test_loaded_rows_live_a_whole_ttl_from_the_load(steps_before):
    module, other = rt.Embedding(2, ttl_steps=3), rt.Embedding(2, ttl_steps=3)
    module.table.steps, other.table.steps = 100, steps_before
    module.table.write([1], [[1, 1]])
    other.load_state_dict(module.state_dict())
    alive = []
    for _ in range(3):
        other.table.update([2], [[1, 1]])
        alive.append(1 in other.table)
    assert alive == [True, True, False]


def test_rows_that_a_table_cannot_hold_are_refused_not_dropped():
    source, module = rt.Embedding(2), rt.Embedding(2, max_rows=3, row_dtype="int8")
    source.table.write(range(4), torch.ones(4, 2))
    module.table.write([9], [[1, 1]])
    for words, state in (
        ("4 rows, but the table has max_rows=3", source.state_dict()),
        ("4 rows, but the table has max_rows=3", {"weight": torch.ones(4, 2)}),
        ("int8 rows cannot hold", {"weight": torch.full((3, 2), torch.inf)}),
    ):
        with pytest.raises(RuntimeError, match=words):
            module.load_state_dict(state)
        assert 9 in module.table
    module.load_state_dict({"weight": torch.ones(3, 2)})
    assert len(module.table) == 3


@pytest.mark.parametrize("staleness", [0, 2])
def test_prefetching_past_the_budget_never_moves_a_gradient_to_another_key(tmp_path, rows_of, staleness):
    """One batch fills the budget, so the next one's prefetch pushes its rows out before its backward pass."""
    width, batches = 1024, list((torch.arange(512) * 0x9E3779B97F4A7).view(8, 64))
    results = []
    for store in (recore.open(), recore.open(tmp_path, memory=64 * (4 * width + 100))):
        with store:
            table = store.create_table("t", width, recore.SGD(1))
            for ids in batches:
                table.write(ids, rows_of(ids, width))
            module = rt.Embedding(table)
            optimizer = rt.Optimizer(module)
            for ids in rt.Prefetcher(batches * 3, {module: lambda ids: ids}, staleness=staleness):
                rows = module(ids)
                time.sleep(0.002)
                (rows.square().sum() / 4).backward()
                optimizer.step()
            results.append(torch.from_numpy(table.read(torch.cat(batches))))
            in_memory = table.stats()["rows_in_memory"]
    assert in_memory < 256
    expected = torch.from_numpy(rows_of(torch.cat(batches), width)) / 8
    assert torch.equal(results[0], expected) and torch.equal(results[1], expected)


def test_a_layers_size_makes_its_ids_dense_also_in_a_copy():
    layer = rt.Embedding.from_pretrained(torch.randn(20_000, 16))
    for it in (layer, copy.deepcopy(layer)):
        assert it.table.dense_keys == 20_000
        assert it.table.stats()["bytes"] < 20_000 * (4 * 16 + 2)
    assert rt.Embedding(16).table.dense_keys is None
