"""What earlier releases saved must load. To add a fixture, run this file with its name, such as v3."""

import io
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import recore
import recore.torch as rt
import torch
import torchrec
from torch import nn

SAVED, IDS = Path(__file__).with_name("saved"), torch.tensor([[-1, 2**40], [-1, 7]])


def build(store=None):
    store = store or recore.open()
    rules = {"optimizer": recore.Adagrad(0.5), "init": recore.Normal(seed=3)}
    table = store.create_table("t", 2, **rules, exist_ok=True)
    config = torchrec.EmbeddingBagConfig(10, 2, "c")
    frozen = rt.Embedding(store.create_table("f", 2, **rules, exist_ok=True)).requires_grad_(False)
    layers = [rt.Embedding(table, padding_idx=7), rt.EmbeddingBag(table, mode="sum"), frozen]
    return nn.ModuleList(
        [*layers, rt.EmbeddingBagCollection([config], store=store, **rules), nn.Linear(2, 1)]
    )


def train(model, optimizer):
    """Gives the results of three steps."""
    results = []
    for _ in range(3):
        pooled = model[3](torchrec.KeyedJaggedTensor(["c"], IDS.flatten(), lengths=torch.tensor([2, 2])))
        results.append(model[4](model[0](IDS).sum(1) + model[1](IDS) + model[2](IDS[0]) + pooled.values()))
        results[-1].square().sum().backward()
        optimizer.step()
    return torch.cat(results).detach()


@pytest.mark.parametrize("folder", sorted(SAVED.iterdir()), ids=lambda it: it.name)
def test_it_loads_and_trains_on(folder, tmp_path):
    expected = torch.load(folder / "results.pt")
    model, optimizer = torch.load(folder / "model.pt", weights_only=False)
    torch.testing.assert_close(train(model, optimizer), expected)
    assert len(model[2].table) == 0 and model[0].weight is model[1].weight

    with recore.open(shutil.copytree(folder / "store", tmp_path / "store")) as store:
        for file, home in (("by_reference.pt", store), ("by_copy.pt", None)):
            saved, model = torch.load(folder / file), build(home)
            model.load_state_dict(saved["model"])
            (optimizer := rt.Optimizer(model)).load_state_dict(saved["optimizer"])
            torch.testing.assert_close(train(model, optimizer), expected)


def test_pickles_name_only_these():
    """To move or rename one, add its old name to `recore.torch._pickle_aliases`."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps((model := build(), rt.Optimizer(model))))).load()
    assert {name.removeprefix("recore.torch.") for name in names if name.startswith("recore")} == {
        "recore._settings.Normal",
        "_nn.embedding.Embedding",
        "_nn.embedding.EmbeddingBag",
        "_optim.optimizer.Optimizer",
        "_parameter.weight._unpickle",
        "_tables.serialization._unpickle_store",
        "_tables.table_state._unpickle",
        "_torchrec.collections.EmbeddingBagCollection",
    }


@pytest.mark.parametrize("name", ["_collections.EmbeddingCollection", "_prefetch.Prefetcher"])
def test_old_names_that_no_fixture_has_are_found(name):
    module, name = name.split(".")
    assert pickle.loads(f"crecore.torch.{module}\n{name}\n.".encode()) is getattr(rt, name)


if __name__ == "__main__":
    (folder := SAVED / sys.argv[1]).mkdir()
    with tempfile.TemporaryDirectory() as path, recore.open(path) as store:
        model = build(store)
        train(model, optimizer := rt.Optimizer(model))
        optimizer.param_groups[0]["lr"] = 0.25
        torch.save((model, optimizer), folder / "model.pt")
        for file, state in (("by_copy", model.state_dict()), ("by_reference", rt.state_dict(model, "saved"))):
            torch.save({"model": state, "optimizer": optimizer.state_dict()}, folder / f"{file}.pt")
        torch.save(train(model, optimizer), folder / "results.pt")
        shutil.copytree(path, folder / "store", ignore=shutil.ignore_patterns("reserve"))
