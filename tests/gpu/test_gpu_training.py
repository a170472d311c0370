"""recore among a GPU's kernels."""

import pytest
import recore
import recore.torch
import torch
from torch import nn


def trained(device, scaled=False, compiled=False, cache=None):
    """The rows after a few clipped steps under a dense layer."""
    torch.manual_seed(0)
    bag, dense = recore.torch.EmbeddingBag(16, optimizer=recore.SGD(0.1), cache=cache), nn.Linear(16, 1)
    model = nn.ModuleList([bag, dense]).to(device)
    optimizers = [recore.torch.Optimizer(model), torch.optim.SGD(dense.parameters(), 0.1)]
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=scaled)

    def loss(ids, offsets):
        return dense(bag(ids, offsets)).square().mean()

    run = torch.compile(loss, backend="aot_eager") if compiled else loss
    for _ in range(5):
        ids, offsets = torch.randint(100, (256,), dtype=torch.int32), torch.arange(0, 256, 4)
        scaler.scale(run(ids.to(device), offsets.to(device))).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return recore.torch.read(bag.table, torch.arange(100))


@pytest.mark.parametrize("options", [{}, {"scaled": True}, {"compiled": True}], ids=str)
@pytest.mark.parametrize("cache", [None, "1MiB"])
def test_training_follows_the_cpu(options, cache):
    torch.testing.assert_close(trained("cuda", cache=cache, **options), trained("cpu"))


SCRIPTS = {
    "adam": (lambda it: torch.optim.Adam(it, 0.01, eps=1e-6), None),
    "fused, scaled": (lambda it: torch.optim.AdamW(it, 0.01, fused=True), None),
    "by norm": (lambda it: torch.optim.SGD(it, 0.1, momentum=0.9), nn.utils.clip_grad_norm_),
    "by value": (lambda it: torch.optim.RMSprop(it, eps=0.01), nn.utils.clip_grad_value_),
    "adagrad": (lambda it: torch.optim.Adagrad(it, 0.1, eps=0.01), None),
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("cache", [None, "1MiB"])
def test_a_stock_script_follows_pytorchs_layer(script, cache):
    results, (make_optimizer, clip) = [], SCRIPTS[script]
    for layers, options in ((recore.torch, {"cache": cache}), (nn, {})):
        torch.manual_seed(0)
        dense, rows = nn.Linear(16, 1), torch.randn(50, 16)
        model = nn.Sequential(layers.Embedding.from_pretrained(rows, freeze=False, **options), dense).cuda()
        optimizer, scaler = make_optimizer(model.parameters()), torch.amp.GradScaler(init_scale=1024)
        for step in range(6):
            optimizer.zero_grad()
            loss = model(torch.arange(100, device="cuda") % 50).square().mean()
            scaler.scale(loss * (torch.inf if step == 2 else 1)).backward()
            if clip:
                scaler.unscale_(optimizer)
                clip(model.parameters(), 0.001)
            scaler.step(optimizer)
            scaler.update()
        assert all(it.is_cuda for it in model.parameters())
        results.append((model[0].weight.detach().clone(), dense.weight, scaler.get_scale()))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_rows_that_were_looked_up_early_are_used(stream):
    embedding, batches = recore.torch.Embedding(4), [torch.arange(start, 1000).cuda() for start in range(4)]
    stream.synchronize()
    for ids in recore.torch.Prefetcher(batches, {embedding: lambda ids: ids}, staleness=1):
        rows = embedding(ids)
        assert embedding._prefetched is None and torch.equal(rows.cpu(), embedding(ids.cpu()))


def test_a_lookup_does_not_wait_for_other_streams():
    embedding, ids, busy = recore.torch.Embedding(16), torch.arange(100).cuda(), torch.cuda.Stream()
    for cycles in (1, 4_000_000_000):  # The first round makes the buffers, and loads the kernel.
        with torch.cuda.stream(busy):
            torch.cuda._sleep(cycles)
        embedding(ids).detach().cpu()
    assert not busy.query()
    busy.synchronize()


def test_a_graph_refuses_a_lookup():
    embedding, ids = recore.torch.Embedding(16), torch.arange(100).cuda()
    embedding(ids)
    with pytest.raises(RuntimeError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        embedding(ids + 1)
