"""100 steps with repeated keys, from equal weights, against PyTorch's and TorchRec's own optimizers."""

from dataclasses import asdict

import numpy as np
import pytest
import recore
import recore.torch
import torch
import torchrec

ROWS, STEPS = 60, 100


def assert_rows_close(got, expected):
    """Within 1e-5 of each row's size: a single value may pass through zero."""
    error = np.linalg.norm(got - expected, axis=1) / np.maximum(np.linalg.norm(expected, axis=1), 1)
    assert error.max() < 1e-5


@pytest.mark.parametrize("width", [1, 13, 64])
@pytest.mark.parametrize(
    ("ours", "theirs", "sparse"),
    [
        (recore.SGD(0.1), torch.optim.SGD, True),
        (recore.Adagrad(0.1), torch.optim.Adagrad, True),
        (
            recore.Adagrad(0.1, lr_decay=0.01, initial_accumulator_value=0.2, eps=1e-3),
            torch.optim.Adagrad,
            True,
        ),
        (recore.Adam(0.05), torch.optim.SparseAdam, True),
        (recore.Adam(0.05, (0.5, 0.9), 1e-3), torch.optim.SparseAdam, True),
        (recore.RowWiseAdagrad(0.1), torchrec.optim.RowWiseAdagrad, False),
        (
            recore.RowWiseAdagrad(0.1, lr_decay=0.01, initial_accumulator_value=0.2),
            torchrec.optim.RowWiseAdagrad,
            False,
        ),
        # PyTorch decays only dense parameters, so in these every step names every row.
        (recore.SGD(0.1, weight_decay=0.05), torch.optim.SGD, False),
        (recore.Adagrad(0.1, weight_decay=0.05), torch.optim.Adagrad, False),
        (recore.RowWiseAdagrad(0.1, weight_decay=0.05), torchrec.optim.RowWiseAdagrad, False),
        (recore.Adam(0.05, eps=1e-12, weight_decay=0.05), torch.optim.Adam, False),
        (
            recore.Adam(0.05, eps=1e-12, weight_decay=0.05, decoupled_weight_decay=True),
            torch.optim.Adam,
            False,
        ),
    ],
)
def test_rows_follow_pytorch(ours, theirs, sparse, width):
    torch.manual_seed(0)
    reference = torch.nn.EmbeddingBag(ROWS, width, mode="sum", sparse=sparse)
    module = recore.torch.EmbeddingBag(width, mode="sum", optimizer=ours)
    module.load_state_dict(reference.state_dict())
    settings = {name: value for name, value in asdict(ours).items() if value}
    optimizers = [recore.torch.Optimizer(module), theirs(reference.parameters(), **settings)]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.5) for optimizer in optimizers]
    for _ in range(STEPS):
        ids = torch.randint(ROWS, (20, 3))
        if ours.weight_decay:
            ids = torch.cat([ids, torch.randperm(ROWS).view(20, 3)])
        grads = torch.randn(len(ids), width)
        for model, optimizer, scheduler in zip([module, reference], optimizers, schedulers, strict=True):
            optimizer.zero_grad()
            model(ids).backward(grads)
            optimizer.step()
            scheduler.step()
    assert module.table.lr == ours.lr / 8
    assert_rows_close(module.table.read(range(ROWS)), reference.weight.detach().numpy())


@pytest.mark.parametrize(
    "settings", [recore.Ftrl(0.1), recore.Ftrl(0.5, 2, 0.3, 1, 0.01, initial_accumulator_value=0)]
)
def test_ftrl_follows_its_paper(store, settings):
    """Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches", in float64."""
    rng, width = np.random.default_rng(0), 19
    table = store.create_table("t", width, settings, recore.Normal())
    w = table.read(range(ROWS)).astype(float)
    z, n = np.zeros_like(w), np.full_like(w, settings.initial_accumulator_value)
    for _ in range(STEPS):
        keys, grads = rng.integers(ROWS, size=50), rng.standard_normal((50, width), np.float32)
        table.update(keys, grads)
        for key in set(keys):
            g = grads[keys == key].sum(axis=0, dtype=float) + settings.weight_decay * w[key]
            sigma = (np.sqrt(n[key] + g**2) - np.sqrt(n[key])) / settings.lr
            z[key] += g - sigma * w[key]
            n[key] += g**2
            shrunk = z[key] - np.sign(z[key]) * settings.l1
            w[key] = np.where(
                abs(z[key]) <= settings.l1,
                0,
                -shrunk / ((settings.beta + np.sqrt(n[key])) / settings.lr + settings.l2),
            )
    assert_rows_close(table.read(range(ROWS)), w)
    assert (table.read(range(ROWS)) == 0).any() == (settings.l1 > 0)


@pytest.mark.parametrize(
    "kind", [recore.SGD, recore.Adagrad, recore.RowWiseAdagrad, recore.Adam, recore.Ftrl]
)
def test_a_rate_of_zero_moves_nothing(store, kind):
    table = store.create_table("t", 3, kind(lr=0), recore.Constant(2))
    table.update([1], [[1, 0, -1]])
    assert (table.read([1]) == 2).all()
