"""`cache=` among a GPU's kernels. test_gpu_tensors.py has what needs none of PyTorch's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import recore
import recore.torch
import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "standin"))
from cache_history import OPTIMIZERS, History, assert_same_tables

SEEDS = range(*map(int, os.environ.get("RECORE_HISTORIES", "0..120").split("..")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_history_gives_the_same_bits(seed, tmp_path):
    assert History(seed, tmp_path).run()["reads"] > 0


def twins(kind, *arguments, cache="1MiB", **options):
    """One on the CPU, and one on the GPU with a cache."""
    options["init"] = recore.Normal(seed=1)
    return kind(*arguments, **options), kind(*arguments, cache=cache, **options).cuda()


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_every_optimizer_gives_the_same_bits_even_near_overflow(optimizer, dtype):
    layers = twins(recore.torch.Embedding, 35, optimizer=optimizer, row_dtype=dtype)
    stepper = recore.torch.Optimizer(nn.ModuleList(layers))
    for scale in (1, 1e-6, 1e-21, 1e20, 1, 1e37):
        ids, grads = torch.randint(100, (150,)), scale * torch.randn(150, 35)
        layers[0](ids).backward(grads), layers[1](ids).backward(grads.cuda())
        stepper.step()
    assert layers[1].cache_stats()["written_bytes"] == 0
    assert_same_tables(layers[1].table, layers[0].table)


@pytest.mark.parametrize("width", [16, 128, 300])
def test_large_skewed_batches_evict_and_give_the_same_bits(width):
    layers = twins(recore.torch.EmbeddingBag, width, mode="mean", cache=150_000 * (8 * width + 32))
    optimizer = torch.optim.SGD([it.weight for it in layers], 0.01, momentum=0.5)
    batches = [(torch.rand(10_000, 20) ** 6 * 1e6).long() for _ in range(8)]
    for ids in recore.torch.Prefetcher(batches, {layers[1]: lambda ids: ids}, depth=1):
        (want, got), grads = [layer(ids) for layer in layers], torch.randn(10_000, width) / 100
        assert torch.equal(got.cpu(), want)
        want.backward(grads), got.backward(grads.cuda())
        optimizer.step(), optimizer.zero_grad()
    assert layers[1].cache_stats()["written_bytes"] > 0
    ids = torch.cat(batches).unique()
    assert torch.equal(*(recore.torch.read(it.table, ids) for it in layers))
    assert len(layers[1].table) == len(ids)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("in_backward", [False, True])
def test_with_look_ahead_a_step_does_not_wait_for_the_gpu(device, in_backward, stream):
    bag = recore.torch.EmbeddingBag(16, optimizer=recore.Adam(0.1), cache="8MiB").cuda()
    optimizer, grads = (
        recore.torch.Optimizer(bag, in_backward=in_backward),
        torch.ones(100, 16, device="cuda"),
    )
    batches = [
        (torch.randint(10**6, (400,), device=device), torch.arange(0, 400, 4, device=device))
        for _ in range(9)
    ]
    stream.synchronize()
    for step, batch in enumerate(recore.torch.Prefetcher(batches, {bag: lambda batch: batch})):
        if step == 6:  # By now it has all its buffers.
            torch.cuda._sleep(2_000_000_000)
        bag(*batch).backward(grads), optimizer.step()
        assert step != 6 or not stream.query()


@pytest.mark.parametrize(
    "options", [{"mode": "max"}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}], ids=str
)
def test_what_pytorch_pools(options):
    layers = twins(recore.torch.EmbeddingBag, 8, padding_idx=3, **options)
    optimizer, ids = torch.optim.SGD([it.weight for it in layers], 0.1), torch.randint(20, (10, 4))
    for _ in range(3):
        want, got = (layer(ids) for layer in layers)
        torch.testing.assert_close(got.cpu(), want)
        (want.sum() + got.sum()).backward(), optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_weights_get_their_gradients_on_the_gpu(mode):
    layers = twins(recore.torch.EmbeddingBag, 8, mode=mode, padding_idx=3)
    optimizer = torch.optim.SGD([it.weight for it in layers], 0.1)
    for _ in range(3):
        ids, offsets, weights = torch.randint(6, (30,)), torch.tensor([0, 9, 9, 10]), torch.rand(30)
        given = [weights.clone().requires_grad_(), weights.cuda().requires_grad_()]
        for layer, own in zip(layers, given, strict=True):
            layer(ids, offsets, own).square().sum().backward()
        torch.testing.assert_close(given[1].grad.cpu(), given[0].grad, rtol=1e-4, atol=1e-4)
        optimizer.step(), optimizer.zero_grad()
    assert layers[1].cache_stats()["written_bytes"] == 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["EmbeddingBag", "Embedding"])
def test_collections(kind, device, stream):
    torchrec = pytest.importorskip("torchrec")
    config = getattr(torchrec, kind + "Config")
    configs = [config(100, 8, "a", feature_names=["x", "y"]), config(100, 20, "b", feature_names=["z", "x"])]
    modules = twins(getattr(recore.torch, kind + "Collection"), configs, cache="32KiB")
    optimizer, batches = torch.optim.Adam(nn.ModuleList(modules).parameters(), 0.1), []
    for _ in range(10):
        lengths = torch.randint(3, (18,), dtype=torch.int32)
        batch = torchrec.KeyedJaggedTensor(
            ["z", "x", "y"], torch.randint(500, (int(lengths.sum()),)), lengths=lengths
        )
        batches.append((batch, batch.to(torch.device(device))))
    stream.synchronize()
    for batch in recore.torch.Prefetcher(batches, {modules[1]: lambda batch: batch[1]}):
        results = [module(own) for module, own in zip(modules, batch, strict=True)]
        want, got = (
            [it.values()] if kind == "EmbeddingBag" else [own.values() for own in it.values()]
            for it in results
        )
        assert all(
            torch.equal(own.cpu(), theirs) and own.is_cuda for own, theirs in zip(got, want, strict=True)
        )
        torch.autograd.backward([it.sum() for it in (*want, *got)]), optimizer.step(), optimizer.zero_grad()
    assert modules[1].cache_stats()["prefetched_reads"] >= 6
    for name in "ab":
        assert_same_tables(modules[1].table(name), modules[0].table(name))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_compiled_training(mode, device, stream):
    layers = twins(recore.torch.EmbeddingBag, 8, optimizer=recore.Adagrad(0.1))
    optimizer, losses = (
        recore.torch.Optimizer(nn.ModuleList(layers)),
        [lambda ids, it=it: it(ids).tanh().sum() for it in layers],
    )
    compiled, batches = (
        torch.compile(losses[1], mode=mode),
        list(torch.randint(50, (5, 10, 4), device=device)),
    )
    stream.synchronize()
    for ids in recore.torch.Prefetcher(batches, {layers[1]: lambda ids: ids}):
        losses[0](ids.cpu()).backward(), compiled(ids).backward(), optimizer.step()
    assert layers[1].cache_stats()["prefetched_reads"] >= 2
    torch.testing.assert_close(*(it.table.read(range(50)) for it in layers), atol=1e-4, rtol=0)


def test_a_cache_larger_than_the_gpu_is_refused():
    with pytest.raises(recore.OutOfMemoryError, match="no room for a cache"):
        recore.torch.Embedding(8, cache="100TiB").cuda()(torch.arange(3))


def test_an_exit_saves_the_dirty_rows(tmp_path):
    code = f"""
import ctypes, recore.torch, torch
layer = recore.torch.Embedding(4, store=recore.open({str(tmp_path)!r}), name="t", cache="1MiB").cuda()
optimizer = torch.optim.SGD(layer.parameters(), 1)
for step in range(3):
    layer(torch.arange(10 * step + 10)).sum().backward(), optimizer.step()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(layer))  # Only the exit handlers are left to save it.
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    with recore.open(tmp_path) as store:
        assert (len(store.table("t")), store.table("t").steps) == (30, 3)
