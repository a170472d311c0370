"""`torch.compile` neither drops, merges nor reorders calls on tables."""

import pytest
import recore
import recore.torch as rt
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused_with_a_remedy():
    with pytest.raises(recore.InvalidArgumentError, match=r"use torch\.compile"):
        torch.jit.script(torch.nn.Sequential(rt.Embedding(4)))


def test_reads_see_the_updates_between_them(store):
    table = store.create_table("t", 1, recore.SGD(1))

    @torch.compile(fullgraph=True)
    def read_update_read(ids):
        before = rt.read(table, ids)
        rt.update(table, ids, torch.ones(1, 1))
        return before, rt.read(table, ids)

    results = [tuple(map(float, read_update_read(torch.tensor([9])))) for _ in range(3)]
    assert results == [(0, -1), (-1, -2), (-2, -3)]


@pytest.mark.parametrize("in_backward", [False, True])
def test_compiled_training_equals_eager(in_backward):
    results = []
    for compile in (lambda function: function, torch.compile(fullgraph=True, dynamic=True)):
        torch.manual_seed(0)
        rows, bags = (
            rt.Embedding(3, optimizer=recore.SGD(0.1)),
            rt.EmbeddingBag(3, optimizer=recore.Adam(0.1)),
        )
        optimizer = rt.Optimizer([*rows.parameters(), *bags.parameters()], in_backward=in_backward)

        @compile
        def loss_of(ids, weights, rows=rows, bags=bags):
            return (rows(ids).sum(1) * bags(ids, per_sample_weights=weights) + rows(ids[:, 0])).tanh().sum()

        for samples in (4, 9, 6):
            weights = torch.rand(samples, 2, requires_grad=True)
            loss_of(torch.randint(5, (samples, 2)), weights).backward()
            optimizer.step()
        results.append((weights.grad, rows.state_dict(), bags.state_dict()))
    assert_close(*results)


def test_models_of_one_class_share_their_compiled_code():
    counter, ids = CompileCounterWithBackend("aot_eager"), torch.tensor([[1, 2]])
    for _ in range(12):
        model = torch.nn.Sequential(rt.EmbeddingBag(9, 3, mode="sum"), torch.nn.Tanh())
        before = model(ids)
        compiled = torch.compile(model, backend=counter, fullgraph=True)(ids)
        compiled.sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
        assert torch.equal(compiled, before) and len(model[0].table) == 2
    assert counter.frame_count == 1


def test_a_lookup_is_kept_out_of_cuda_graphs():
    """tests/gpu runs such a model. This is what its compiler asks about each node."""
    graph, with_effects = torch.fx.Graph(), torch.ops.higher_order.with_effects
    operators = (
        torch.ops.recore.read.default,
        torch.ops.recore_python.pool.default,
        torch.ops.aten.sin.default,
    )
    nodes = [graph.call_function(with_effects, (None, operator)) for operator in operators]
    assert list(map(torch._inductor.utils.is_cudagraph_unsafe_fx_node, nodes)) == [True, True, False]
