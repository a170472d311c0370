"""Modules and the optimizer in PyTorch's training loops."""

import copy
import math

import pytest
import recore
import recore.torch as rt
import torch
from torch import nn, tensor
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:.*recore")


def zeros(optimizer, width=1, **options):
    module = rt.Embedding(width, optimizer=optimizer, init=recore.Zeros())
    return module, rt.Optimizer(module, **options)


def values(module, keys):
    return module.table.read(keys)[:, 0].tolist()


def twins():
    """The same small model on recore and on PyTorch, each with its optimizers."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
    ours = nn.Sequential(rt.Embedding(4, optimizer=recore.SGD(0.1)), nn.Linear(4, 1))
    ours.load_state_dict(theirs.state_dict())
    return (ours, [torch.optim.SGD(ours.parameters(), 0.1), rt.Optimizer(ours)]), (
        theirs,
        [torch.optim.SGD(theirs.parameters(), 0.1)],
    )


def assert_twins_equal(ours, theirs):
    assert_close(ours[0](torch.arange(10)), theirs[0].weight)
    assert_close(ours[1].weight, theirs[1].weight)


IDS = tensor([1, 2, 2, 2, 7])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_match_pytorch(dtype, padding, mode, weighted):
    torch.manual_seed(0)
    theirs = nn.EmbeddingBag(6, 5, mode=mode, padding_idx=padding)
    ours = rt.EmbeddingBag(5, mode=mode, padding_idx=padding, optimizer=recore.SGD(1))
    ours.load_state_dict(theirs.state_dict())
    ids, offsets = tensor([1, 2, 1, 2, 5, 0], dtype=dtype), tensor([0, 0, 3, 3, 4, 6], dtype=dtype)
    weights, grads, results = torch.rand(6, requires_grad=True), torch.randn(6, 5), []
    for module, optimizer in ((ours, rt.Optimizer(ours)), (theirs, torch.optim.SGD(theirs.parameters(), 1))):
        weights.grad = None
        out = module(ids, offsets, weights if weighted else None)
        out.backward(grads)
        optimizer.step()
        results.append((out, weights.grad, module(torch.arange(6)[:, None])))
    assert_close(*results)


def test_embedding_keeps_the_shape_of_its_ids():
    module = rt.Embedding(3, padding_idx=-1, optimizer=recore.SGD(1), init=recore.Constant(1))
    optimizer = rt.Optimizer(module)
    ids = tensor([[-1, -(2**63)], [5, 2**63 - 1]]).T
    module(ids).sum().backward()  # The gradient has stride 0.
    optimizer.step()
    assert len(module.table) == 3 and not module(ids).any()
    assert [module(ids).shape, module(tensor(4)).shape, module(ids[:0]).shape] == [(2, 2, 3), (3,), (0, 2, 3)]
    assert not module(tensor([2**64 - 1], dtype=torch.uint64)).any()


def test_bad_inputs_are_refused():
    bags = rt.EmbeddingBag(2, include_last_offset=True)
    with pytest.raises(ValueError, match="integers"):
        bags(torch.ones(1, 1))
    with pytest.raises(ValueError, match="offsets"):
        bags(IDS)
    for offsets in ([0, 3, 2, 5], [0, -1, 5], [0, 9], [1, 5], []):
        with pytest.raises(RuntimeError, match="offsets"):
            bags(IDS, tensor(offsets, dtype=torch.int64))
    with pytest.raises(ValueError, match="no recore table"):
        rt.Optimizer(nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("rule", "expected"), [(recore.SGD(1), [-1, -1, -2, -1]), (recore.Adagrad(1), [-1] * 4)]
)
def test_two_lookups_make_one_step(rule, expected):
    module, optimizer = zeros(rule)
    (module(tensor([1, 2, 3])).sum() + module(tensor([3, 4])).sum()).backward()
    optimizer.step()
    assert (values(module, [1, 2, 3, 4]), module.table.steps) == (expected, 1)


def test_gradients_accumulate_until_the_step():
    module, optimizer = zeros(recore.Adagrad(1))
    for _ in range(2):
        module(tensor([7])).sum().backward()
    assert values(module, [7]) == [0]
    optimizer.step()
    optimizer.step()
    assert (values(module, [7]), module.table.steps) == ([-1], 1)


@pytest.mark.parametrize(
    "zero", [lambda m, o: o.zero_grad(), lambda m, o: m.zero_grad(), lambda m, o: m.zero_grad(False)]
)
def test_every_zero_grad_reaches_the_table(zero):
    module, optimizer = zeros(recore.SGD(1))
    (module(tensor([1])) * math.inf).sum().backward()
    module(tensor([1])).sum().backward()
    loss = module(tensor([2])).sum()
    zero(module, optimizer)
    loss.backward()
    optimizer.step()
    assert values(module, [1, 2]) == [0, -1]


def test_modules_can_share_a_table(store):
    table = store.create_table("t", 1, recore.Adagrad(1), recore.Zeros())
    model = nn.ModuleList([rt.Embedding(table), rt.EmbeddingBag(store.table("t"))])
    optimizer = rt.Optimizer(model)
    sum(module(tensor([[7]])).sum() for module in model).backward()
    assert clip_grad_norm_(model.parameters(), 9) == 2
    optimizer.step()
    assert (table.read([7]), table.steps) == (-1, 1)


def test_groups_and_frozen_tables():
    model = nn.ModuleList(rt.Embedding(1, optimizer=recore.SGD(), init=recore.Zeros()) for _ in range(3))
    model[2].requires_grad_(False)
    optimizer = rt.Optimizer(
        [{"params": model[0].parameters(), "lr": 3}, {"params": model[1:].parameters()}], lr=2
    )
    sum(module(tensor([1])) for module in model).backward()
    optimizer.step()
    assert [values(module, [1]) for module in model] == [[-3], [-2], [0]]


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2, 1, 3, math.inf])
def test_stock_clipping_reaches_the_table(order, foreach):
    pair, norms = twins(), []
    for model, optimizers in pair:
        for ids in (IDS, IDS[1:]):
            model(ids).square().sum().backward()
        norms.append(clip_grad_norm_(model.parameters(), 0.5, order, foreach=foreach))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(*norms)
    assert norms[0] > 0.5
    assert_twins_equal(pair[0][0], pair[1][0])


@pytest.mark.parametrize("clip", [False, True])
def test_the_stock_scaler_reaches_the_table(clip):
    pair = twins()
    for model, optimizers in pair:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for factor in (1, math.inf, 1):
            model.zero_grad()
            scaler.scale(model(IDS).square().sum() * factor).backward()
            if clip:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
    assert_twins_equal(pair[0][0], pair[1][0])


@pytest.mark.parametrize("nonfinite", ["refuse", "skip", "allow"])
def test_an_overflow_changes_no_row_state_or_step_count(nonfinite):
    scaled, plain = (
        rt.Embedding(3, optimizer=recore.Adam(1), init=recore.Zeros(), nonfinite=nonfinite) for _ in "ab"
    )
    scaler, (optimizer, plain_optimizer) = (
        torch.amp.GradScaler("cpu", init_scale=1024),
        map(rt.Optimizer, (scaled, plain)),
    )
    for factors in (tensor([0.1, 2, 3]), tensor([math.nan, math.inf, 1]), tensor([4, 5, 0.6])):
        optimizer.zero_grad()
        scaler.scale((scaled(IDS) * factors).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if factors.isfinite().all():
            (plain(IDS) * factors).sum().backward()
            plain_optimizer.step()
        for field in ("keys", "rows", "optimizer_state", "steps"):
            assert torch.equal(scaled.state_dict()[field], plain.state_dict()[field])


def test_an_overflow_without_a_scaler_is_an_error():
    module, optimizer = zeros(recore.SGD(1))
    (module(IDS) * math.nan).sum().backward()
    with pytest.raises(recore.NonFiniteError):
        optimizer.step()
    assert (len(module.table), module.table.steps) == (0, 0)


@pytest.mark.parametrize(
    "dense",
    [
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda parameters: torch.optim.AdamW(parameters, foreach=True),
        lambda parameters: torch.optim.Adam(parameters, fused=True),
        lambda parameters: torch.optim.Adam(parameters, foreach=True, weight_decay=0.1),
        lambda parameters: torch.optim.SGD(parameters, momentum=0.9, nesterov=True, foreach=True),
        lambda parameters: torch.optim.Adagrad(parameters, foreach=True),
        torch.optim.Adam,
        torch.optim.Adagrad,
        torch.optim.RMSprop,
    ],
)
def test_stock_optimizers_leave_alone_the_tables_that_recores_holds(dense):
    results = []
    for parameters_of in (nn.Module.parameters, rt.dense_parameters):
        model, optimizers = twins()[0]
        optimizers[0] = dense(parameters_of(model))
        for _ in range(2):
            model.zero_grad()
            model(IDS).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        results.append(model(IDS))
    assert_close(*results)


def test_gradients_that_no_optimizer_holds_are_warned_of_and_merged():
    module = rt.Embedding(1)
    with pytest.warns(UserWarning, match="no optimizer holds it"):
        for _ in range(200):
            module(IDS).sum().backward()
    assert module.table.stats()["pending_keys"] < 64 * len(IDS)
    assert module.table.gradients()[1].tolist() == [[200], [600], [200]]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_stock_optimizers_zero_grad_after_its_step_leaves_the_tables_theirs(set_to_none):
    module, optimizer = zeros(recore.SGD(1))
    stock = torch.optim.Adam(module.parameters())
    for _ in range(2):
        module(tensor([1])).sum().backward()
        stock.step()
        stock.zero_grad(set_to_none)
        optimizer.step()
    assert values(module, [1]) == [-2]


def test_a_step_inside_backward_follows_its_scheduler_and_refuses_what_it_excludes():
    module, optimizer = zeros(recore.SGD(1), in_backward=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for expected in (-1, -1.5):
        module(tensor([1])).sum().backward()
        assert values(module, [1]) == [expected]
        optimizer.step()
        scheduler.step()
        optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="inside backward"):
        clip_grad_norm_(module.parameters(), 1)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(module(tensor([2])).sum()).backward()
    with pytest.raises(ValueError, match="inside backward"):
        scaler.step(optimizer)
    with pytest.raises(recore.NonFiniteError):
        (module(tensor([1])) * math.inf).sum().backward()


def test_only_passes_that_fill_grad_reach_the_table():
    bags = rt.EmbeddingBag(1, mode="sum", optimizer=recore.SGD(1), init=recore.Constant(2))
    optimizer, weights = rt.Optimizer(bags.named_parameters()), torch.ones(1, 1, requires_grad=True)
    loss = bags(tensor([[1]]), per_sample_weights=weights).sum()
    assert torch.autograd.grad(loss, [weights], retain_graph=True)[0] == 2
    loss.backward(inputs=[weights], retain_graph=True)
    assert bags.table.stats()["pending_keys"] == 0
    loss.backward(inputs=[*bags.parameters()], retain_graph=True)
    loss.backward(retain_graph=True)
    optimizer.step()
    assert values(bags, [1]) == [0]
    with pytest.raises(RuntimeError, match="twice"):
        torch.autograd.grad(loss.square(), [weights], create_graph=True)[0].backward()


def test_a_group_cannot_set_the_tables_rule():
    with pytest.raises(ValueError, match="weight_decay is a setting of a table"):
        rt.Optimizer([{"params": rt.Embedding(1).parameters(), "weight_decay": 0.1}])
