"""The layers take `torch.nn`'s arguments."""

import pytest
import recore
import recore.torch as rt
import torch
from torch import nn, optim, tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import ALL, ROWS, WIDTH, both, tower, train

IDS, OFFSETS = tensor([1, 2, 11, 2, 2, 5, 0]), tensor([0, 0, 3, 4])


def trained(*inputs):
    def script(layer):
        optimizer, results = optim.SGD(layer.parameters(), 0.3), []
        for _ in range(3):
            optimizer.zero_grad()
            results.append(rows.values() if (rows := layer(*inputs)).is_nested else rows)
            results[-1].backward(torch.randn_like(results[-1]))
            optimizer.step()
        return results

    return script


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sparse": True, "device": "cpu"},
        {"padding_idx": 2},
        {"padding_idx": -1},
        {"max_norm": 1.0},
        {"max_norm": 2.0, "norm_type": 1.0, "padding_idx": 2},
        {"scale_grad_by_freq": True},
    ],
    ids=str,
)
def test_an_embedding(options):
    both(lambda layers: layers.Embedding(ROWS, WIDTH, **options), trained(IDS.view(7, 1)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": -1}, {"padding_idx": 2, "max_norm": 1.0}], ids=str)
@pytest.mark.parametrize("inputs", [(IDS, OFFSETS), (IDS[1:].view(3, 2),)], ids=["offsets", "matrix"])
def test_a_bag(mode, options, inputs):
    both(lambda layers: layers.EmbeddingBag(ROWS, WIDTH, mode=mode, **options), trained(*inputs))


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_jagged_ids(kind):
    ids = torch.nested.nested_tensor([IDS[:3], IDS[3:4], IDS[4:]], layout=torch.jagged)
    ours, theirs = both(lambda layers: getattr(layers, kind)(ROWS, WIDTH), trained(ids))
    assert ours(ids).shape == theirs(ids).shape


def test_arguments_by_name_and_by_position():
    for layers in (nn, rt):
        named = layers.Embedding(num_embeddings=5, embedding_dim=3)
        bags = layers.EmbeddingBag(5, 3, None, 2.0, False, "sum", False, None, True, 4)
        assert (named.weight.shape, bags.mode, bags.include_last_offset, bags.padding_idx) == (
            (5, 3),
            "sum",
            True,
            4,
        )
    assert rt.Embedding(table=3).embedding_dim == rt.Embedding(embedding_dim=3).embedding_dim == 3
    assert rt.Embedding(5, 3)(tensor([2**62, -7])).shape == (2, 3)
    with pytest.raises(TypeError, match="embedding_dim"):
        rt.Embedding(num_embeddings=5)
    with pytest.raises(TypeError, match="row_dtype='bf16'"):
        rt.Embedding(5, dtype="bf16")


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
@pytest.mark.parametrize("freeze", [True, False])
def test_pretrained_rows(kind, freeze):
    vectors, results = torch.randn(ROWS, WIDTH), []
    for layers in (rt, nn):
        layer = getattr(layers, kind).from_pretrained(vectors.clone(), freeze, padding_idx=2)
        model = nn.Sequential(layer, nn.Tanh())
        assert model(IDS[None]).requires_grad == layer.weight.requires_grad != freeze
        if not freeze:
            train(model, optim.SGD(model.parameters(), 1), ids=IDS[None])
        results.append((model(IDS[None]), layer.weight.detach().clone()))
    assert_close(*results)


def test_the_padding_is_zeros_until_a_script_sets_it():
    for layers in (rt, nn):
        layer = layers.Embedding(ROWS, WIDTH, padding_idx=2)
        assert not layer(IDS)[1].any() and not layer.weight[2].any()
        nn.init.normal_(layer.weight)
        before = layer(IDS)[1]
        train(layer, optim.SGD(layer.parameters(), 1))
        assert before.all() and torch.equal(layer(IDS)[1], before)
        layer.reset_parameters()
        assert not layer(IDS)[1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_results_have_the_models_dtype(dtype):
    ours, _ = both(tower, lambda model: model.to(dtype)(ALL))
    train(ours, optim.SGD(ours.parameters(), 0.1))
    assert ours[0].table.dtype == "f32" and ours[0].weight.grad.dtype == dtype
    assert rt.EmbeddingBag(ROWS, WIDTH, dtype=dtype)(IDS, OFFSETS).dtype == dtype


@pytest.mark.parametrize("bags", [False, True])
def test_a_nan_that_reaches_only_padding_or_an_empty_bag_does_no_harm(bags):
    def script(layer):
        rows = layer(IDS, OFFSETS) if bags else layer(IDS)
        rows.square().sum(1).sqrt().sum().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1, error_if_nonfinite=True)
        optim.SGD(layer.parameters(), 0.1).step()

    both(
        lambda layers: (layers.EmbeddingBag if bags else layers.Embedding)(ROWS, WIDTH, padding_idx=2), script
    )


@pytest.mark.parametrize("kind", [rt.Embedding, rt.EmbeddingBag])
def test_unseen_ids_can_read_as_zeros_except_in_training(kind):
    layer, ids = kind(WIDTH, missing="zeros"), tensor([[1], [5]])
    initial = layer(ids)
    assert initial.all() and torch.equal(
        checkpoint(lambda x: x * layer(ids), torch.ones(1, requires_grad=True), use_reentrant=True), initial
    )
    train(layer, optim.SGD(layer.parameters(), 0.1), ids=ids[:1])
    with torch.no_grad():
        assert layer(ids)[0].all() and not layer(ids)[1].any()
    assert layer.eval()(ids)[0].all() and not layer(ids)[1].any()
    assert not torch.compile(layer, backend="aot_eager", fullgraph=True)(ids)[1].any()


def test_max_norm_adds_no_row_in_evaluation():
    layer = rt.Embedding(16, max_norm=1)
    with torch.no_grad():
        assert_close(layer(IDS).norm(dim=1), torch.ones(7))
    assert len(layer.table) == 0


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_falling_offsets_are_recores_error(mode):
    with pytest.raises(recore.InvalidArgumentError, match="never fall"):
        rt.EmbeddingBag(WIDTH, mode=mode)(IDS, tensor([0, 3, 2]))


def test_tracing_and_exporting_keep_the_lookup():
    model = tower(rt)
    traced = torch.fx.symbolic_trace(model)
    model[0].carry_rows = False
    with torch.no_grad():
        exported = torch.export.export(model, (IDS,)).module()
    train(traced, optim.SGD(model.parameters(), 0.1))
    assert len(model[0].table) == ROWS and torch.equal(exported(IDS), model(IDS))


def test_a_cache_waits_for_a_gpu():
    layers = [rt.EmbeddingBag(4, init=recore.Normal(seed=1), cache=cache) for cache in (None, "4GiB")]
    ids = torch.tensor([[1, 2]])
    assert torch.equal(*(layer(ids) for layer in layers)) and layers[1].cache_stats() is None
    for cache in (
        "lots",
        0,
        -1,
        1.5,
        True,
        {"exclusive": True},
        {"size": 1, "shared": True},
        {"size": 1, "exclusive": "false"},
    ):
        with pytest.raises(recore.InvalidArgumentError, match="cache"):
            rt.Embedding(4, cache=cache)
