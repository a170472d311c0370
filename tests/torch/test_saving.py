"""Saving or copying a model takes its tables along."""

import copy
import gc
import io
import subprocess
import sys

import pytest
import recore
import recore.torch as rt
import torch
from torch import nn

SEEN, UNSEEN = torch.tensor([[-1, 2**62], [-1, 5]]), torch.tensor([[8, 9]])


def new_model(optimizer=None):
    return nn.Sequential(rt.EmbeddingBag(4, optimizer=optimizer or recore.Adam(0.1)), nn.Linear(4, 1))


def trained(model):
    optimizer = rt.Optimizer(model)
    for _ in range(3):
        model(SEEN).square().sum().backward()
        optimizer.step()
    return model


def assert_same(one, other):
    assert torch.equal(one(SEEN), other(SEEN)) and torch.equal(one(UNSEEN), other(UNSEEN))


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def by_state_dict(model):
    other = new_model()
    other[0].table.write([8], torch.ones(1, 4))
    other.load_state_dict(through_a_file(model.state_dict()))
    return other


@pytest.mark.parametrize(
    "duplicate", [by_state_dict, copy.deepcopy, lambda m: through_a_file(m, weights_only=False)]
)
def test_a_copy_predicts_and_trains_as_the_original_and_apart_from_it(duplicate):
    model = trained(new_model())
    other = duplicate(model)
    assert_same(model, other)
    trained(other)
    assert not torch.equal(model(SEEN), other(SEEN))
    assert_same(trained(model), other)


def test_a_model_loads_in_a_new_process(tmp_path):
    model = trained(rt.EmbeddingBag(4, mode="sum"))
    model.table.write([1, 2], [[1] * 4, [2] * 4])
    torch.save({"state": model.state_dict(), "unseen": model(UNSEEN).detach()}, tmp_path / "model.pt")
    code = """
import sys
sys.modules["torchrec"] = None  # It is optional.
import torch, recore.torch
saved, model = torch.load("model.pt"), recore.torch.EmbeddingBag(4, mode="sum")
model.load_state_dict(saved["state"])
assert torch.equal(model(torch.tensor([[8, 9]])), saved["unseen"])
print(model(torch.tensor([[1, 2]]), per_sample_weights=torch.tensor([[10.0, 100.0]]))[0, 0].item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "210.0\n"


@pytest.mark.parametrize(
    ("words", "damage"),
    [
        ("must all come", lambda state: state.pop("0.rows")),
        ("shape", lambda state: state.update({"0.rows": torch.ones(3, 5)})),
        ("shape", lambda state: state.update({"0.optimizer_state": torch.ones(2, 8)})),
        ("int64", lambda state: state.update({"0.keys": state["0.keys"].float()})),
        ("damaged", lambda state: state.update({"0.settings": state["0.settings"][:9]})),
    ],
)
def test_a_bad_state_dict_leaves_the_table_alone(words, damage):
    model = trained(new_model())
    before, state = copy.deepcopy(model), model.state_dict()
    damage(state)
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(state)
    assert_same(model, before)


def test_rows_load_under_another_optimizer_with_a_warning():
    model, other = trained(new_model()), new_model(recore.SGD())
    with pytest.warns(UserWarning, match="starts afresh"):
        other.load_state_dict(model.state_dict())
    assert_same(model, other)


def test_a_table_in_a_store_takes_the_saved_initializer_and_rule(store):
    model, other = rt.Embedding(4), rt.Embedding(store.create_table("t", 4))
    other.load_state_dict(trained(model).state_dict())
    assert_same(trained(model), trained(other))


def test_new_modules_differ_and_follow_the_seed():
    rows = []
    for _ in range(2):
        torch.manual_seed(3)
        rows.append([rt.Embedding(4)(UNSEEN) for _ in range(2)])
    assert torch.equal(rows[0][0], rows[1][0]) and not torch.equal(rows[0][0], rows[0][1])


def test_a_module_takes_its_rows_with_it_when_it_goes():
    module = trained(rt.Embedding(4)).half()
    name = module.table.store.name
    module(SEEN).sum().backward()
    gc.collect()
    gc.disable()
    try:
        del module
        with pytest.raises(KeyError):
            recore.find(name)
    finally:
        gc.enable()


def test_a_table_taken_before_a_load_has_the_loaded_rows():
    model, other = trained(new_model()), new_model()
    table = other[0].table
    other.load_state_dict(model.state_dict())
    assert (len(table), table.init) == (3, model[0].table.init)
