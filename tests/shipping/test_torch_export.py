"""Exported programs that carry their rows, and portable copies through ONNX Runtime."""

import copy
import gc
import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import recore
import recore.torch as rt
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
IDS = torch.tensor([0, 1, 2, 3, 5, 8, -1, 2**63 - 1, -(2**63), 2**40, 77, -5])


class Scaled(rt.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Layers(nn.Module):
    def __init__(self, missing="zeros"):
        super().__init__()
        self.plain = Scaled(3, missing=missing, row_dtype="bf16")
        self.sized = rt.Embedding(9, 3, padding_idx=1, max_norm=0.5, init=recore.Constant(0.25))
        modes = [("sum", None), ("mean", 2), ("max", 2)]
        self.bags = nn.ModuleList(
            rt.EmbeddingBag(3, mode=mode, padding_idx=it, missing=missing) for mode, it in modes
        )
        self.again, self.top = rt.EmbeddingBag(self.plain.table, missing=missing), nn.Linear(3, 1)

    def forward(self, ids, offsets, weights):
        bags = [self.bags[0](ids, offsets, weights), self.bags[1](ids, offsets), self.bags[2](ids, offsets)]
        return self.top(self.plain(ids)), self.sized(ids), self.again(ids[:, None]), *bags


def batch(count, bags):
    offsets = torch.randint(count + 1, (bags,)).sort().values
    offsets[0] = 0
    return IDS[torch.randint(len(IDS), (count,))], offsets, torch.rand(count)


class Collections(nn.Module):
    def __init__(self):
        super().__init__()
        pooled = [
            EmbeddingBagConfig(9, 4, "a", feature_names=["x", "z"]),
            EmbeddingBagConfig(9, 2, "b", feature_names=["y"], pooling=PoolingType.MEAN),
        ]
        self.bags = rt.EmbeddingBagCollection(pooled, is_weighted=True, missing="zeros", padding_idx=3)
        self.rows = rt.EmbeddingCollection([EmbeddingConfig(9, 2, "c", feature_names=["y"])], missing="zeros")

    def forward(self, values, lengths, weights):
        features = KeyedJaggedTensor(["x", "y", "z"], values, weights, lengths.reshape(-1))
        return self.bags(features).values(), self.rows(features)["y"].values()


def jagged(samples):
    lengths = torch.randint(4, (3, samples))
    count = int(lengths.sum())
    return IDS[torch.randint(len(IDS), (count,))], lengths, torch.rand(count)


CASES = {
    "layers": (Layers, lambda size: batch(3 * size, size), [{0: Dim.DYNAMIC}] * 3),
    "collections": (Collections, jagged, [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}]),
}


def trained(case):
    """The last two ids stay unseen."""
    torch.manual_seed(0)
    make, draw, shapes = CASES[case]
    model = make()
    optimizer, (ids, *rest) = torch.optim.Adagrad(model.parameters(), 0.5), draw(20)
    sum(it.sin().sum() for it in model(ids.where(~torch.isin(ids, IDS[-2:]), 0), *rest)).backward()
    optimizer.step()
    return model.eval(), draw, shapes


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_an_exported_program_outlives_its_tables(case, strict):
    model, draw, shapes = trained(case)
    torch.export.save(torch.export.export(model, draw(5), dynamic_shapes=shapes, strict=strict), "model.pt2")
    batches = [draw(2), draw(30)]
    wanted = [model(*inputs) for inputs in batches]
    sum(it.sum() for it in wanted[0]).backward()
    assert all(it.grad is not None for it in model.parameters()), "the model still trains"
    for layer in model.modules():
        if isinstance(layer, rt.Embedding | rt.EmbeddingBag):
            layer.table.store.close()
    loaded = torch.export.load("model.pt2").module()
    assert_close([loaded(*inputs) for inputs in batches], wanted)


@pytest.mark.parametrize("case", CASES)
def test_a_portable_copy_runs_in_onnx_runtime(case):
    model, draw, shapes = trained(case)
    portable = rt.portable(model)
    torch.onnx.export(portable, draw(5), "model.onnx", dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession("model.onnx")
    for inputs in (draw(1), draw(30)):
        with torch.no_grad():
            wanted = model(*inputs)
            assert_close(copy.deepcopy(portable)(*inputs), wanted)
        feeds = {it.name: tensor.numpy() for it, tensor in zip(session.get_inputs(), inputs, strict=True)}
        assert_close(tuple(map(torch.from_numpy, session.run(None, feeds))), wanted)


def test_a_portable_copy_shares_nothing_and_names_the_setting_for_unseen_ids():
    with pytest.raises(recore.InvalidArgumentError, match='missing="zeros"'):
        rt.portable(Layers("initial"))
    model, draw, _ = trained("layers")
    portable, inputs = rt.portable(model), draw(4)
    wanted = portable(*inputs)
    nn.init.zeros_(model.top.weight)
    model.plain.table.store.close()
    torch.save(portable, "portable.pt")
    assert_close(torch.load("portable.pt", weights_only=False)(*inputs), wanted)
    assert portable.double()(*inputs)[0].dtype is torch.float64


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 4, 5, 100])
def test_the_search_finds_every_key(rows):
    layer, keys = rt.Embedding(1, init=recore.Constant(-1)), torch.arange(rows) * 2 - 5
    layer.table.write(keys, keys[:, None] + 10)
    assert_close(rt.portable(layer)(ids := torch.arange(-9, 2 * rows)), layer(ids))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = (
            rt.Embedding.from_pretrained(torch.randn(5, 3), missing="zeros"),
            nn.Linear(3, 5),
        )
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids)) + self.words(ids) @ self.words.weight.T


def test_a_tied_weight_goes_along():
    model, ids = Tied(), torch.tensor([4, 0])
    for shipped in (torch.export.export(model, (ids,)).module(), rt.portable(model)):
        assert_close(shipped(ids), model(ids))
    assert model.head.weight is model.words.weight


def test_each_program_reads_its_own_file_and_checks_it():
    layer, ids = rt.Embedding(2), torch.tensor([7])
    for value in range(5):
        layer.table.write([7], [[value, 0]])
        assert torch.export.export(layer, (ids,)).module()(ids).tolist() == [[value, 0]]
        gc.collect()
    program = torch.export.export(layer, (ids,))
    program.state_dict["recore.file"][4096] ^= 1
    with pytest.raises(RuntimeError, match="wrong checksum"):
        program.module()(ids)


def test_a_model_is_built_on_a_frozen_file():
    def make(store):
        return nn.Sequential(rt.Embedding(3, store=store, name="t", optimizer=recore.Adam()), nn.Linear(3, 1))

    model = make(store := recore.open())
    model[0].table.write(IDS[:4], torch.randn(4, 3))
    recore.freeze(store, "f")
    served = make(recore.open("f"))
    served.load_state_dict(model.state_dict())
    assert_close(served(IDS), model(IDS))


def test_a_table_that_memory_cannot_hold_is_refused(monkeypatch):
    layer = rt.Embedding.from_pretrained(torch.ones(100, 100), missing="zeros")
    monkeypatch.setattr(os, "sysconf", lambda _: 100)
    for ship in (rt.portable, lambda it: torch.export.export(it, (IDS,))):
        with pytest.raises(recore.OutOfMemoryError, match="frozen file"):
            ship(layer)


def test_state_dicts_are_imported_and_none_of_their_code_is_run(command):
    layer, matrix = rt.Embedding(3, optimizer=recore.Adam(0.5)), torch.randn(3, 5).bfloat16().T
    layer.table.update(IDS, torch.randn(len(IDS), 3))
    torch.save({"epoch": 1, "model": nn.Sequential(layer).state_dict(), "matrix": matrix}, "model.pt")
    torch.save(matrix, "old.pt", _use_new_zipfile_serialization=False)
    Path("json.py").write_text("open('ran', 'w')")
    command("import s t model.pt --tensor model.0.rows")
    command("import s u old.pt")
    torch.save({"vocab": dict(zip("edcba", range(4, -1, -1), strict=True)), "weight": matrix}, "words.pt")
    command("import s words words.pt")
    torch.save({"w": matrix, "trap": Trap()}, "trap.pt")
    assert "only running it" in command("import s v trap.pt", status=1) and not Path("ran").exists()
    with recore.open("s") as store:
        assert_close(store.table("t").read(IDS, state=True), layer.table.read(IDS, state=True))
        assert_close(store.table("u").read(range(5)), matrix.float().numpy(), check_stride=False)
        assert_close(store.table("words").read(list("abcde")), store.table("u").read(range(5)))


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_compiled_package_runs_in_a_process_with_only_the_operators(case):
    model, draw, shapes = trained(case)
    with torch.no_grad():
        program = torch.export.export(model, draw(5), dynamic_shapes=shapes)
        torch._inductor.aoti_compile_and_package(program, package_path="compiled.pt2")
        torch.export.save(program, "model.pt2")
        torch.save((inputs := draw(30), model(*inputs)), "wanted.pt")
    script = f"""
import sys, torch, torch._inductor.codecache
torch.ops.load_library({rt.LIBRARY!r})
inputs, wanted = torch.load("wanted.pt")
for loaded in torch._inductor.aoti_load_package("compiled.pt2"), torch.export.load("model.pt2").module():
    torch.testing.assert_close(loaded(*inputs), wanted)
assert "recore" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
