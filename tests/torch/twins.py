"""One script, run on PyTorch's layers and on recore's."""

import recore.torch as rt
import torch
from torch import nn
from torch.testing import assert_close

ROWS, WIDTH = 12, 4
ALL = torch.arange(ROWS)


def twins(build):
    """`build` gets the module that has the layers. Both models start from the same weights."""
    torch.manual_seed(0)
    theirs, ours = build(nn), build(rt)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tower(layers, **options):
    return nn.Sequential(layers.Embedding(ROWS, WIDTH, **options), nn.Linear(WIDTH, 1))


def assert_twins_close(ours, theirs, **tolerances):
    pairs = zip(ours.named_parameters(), theirs.named_parameters(), strict=True)
    for (name, one), (their_name, other) in pairs:
        assert name == their_name
        assert_close(
            one.detach().clone(), other.detach(), msg=lambda text, name=name: f"{name}: {text}", **tolerances
        )


def both(build, script, **tolerances):
    """The script must give the same results on both models, and leave them the same."""
    pair, results = twins(build), []
    for model in pair:
        torch.manual_seed(1)
        results.append(script(model))
    assert_close(*results, **tolerances)
    assert_twins_close(*pair, **tolerances)
    return pair


def train(model, optimizer, steps=3, ids=ALL):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(ids) - 1).square().mean().backward()
        optimizer.step()
