"""The optimizer that holds a table's parameter steps it."""

import copy
import math
from functools import partial

import pytest
import recore
import recore.torch as rt
import torch
import torchrec
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from twins import ALL, ROWS, WIDTH, assert_twins_close, both, tower, train, twins

pytestmark = pytest.mark.filterwarnings("error:.*table")

SOME = torch.tensor([1, 2, 2, 7])

OPTIMIZERS = [
    partial(optim.SGD, lr=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.01),
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    partial(optim.SGD, lr=0.01, momentum=0.5, maximize=True, fused=True),
    partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.2),
    partial(optim.Adagrad, weight_decay=0.1, foreach=True),
    partial(optim.Adam, lr=0.05, eps=1e-3),
    partial(optim.Adam, lr=torch.tensor(0.05), betas=(0.5, 0.6), amsgrad=True),
    partial(optim.Adam, weight_decay=0.1, fused=True),
    optim.AdamW,
    partial(optim.AdamW, lr=0.05, weight_decay=0.3, maximize=True),
    optim.RMSprop,
    partial(optim.RMSprop, momentum=0.5, weight_decay=0.1),
    partial(optim.RMSprop, alpha=0.9, centered=True),
    partial(optim.RMSprop, alpha=0.9, momentum=0.5, centered=True, eps=1e-3),
]


def rates_of(layer, optimizer, scheduler=None, steps=3):
    """With SGD and a gradient of 1, each step moves a row by its rate."""
    rates = []
    for _ in range(steps):
        optimizer.zero_grad()
        before = layer(SOME[:1]).sum()
        before.backward()
        optimizer.step()
        rates.append(before.item() - layer(SOME[:1]).sum().item())
        if scheduler:
            scheduler.step()
    return pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_steps_that_name_every_row_equal_the_dense_ones(make):
    both(tower, lambda model: train(model, make(model.parameters()), 12))


def test_torchrecs_row_wise_adagrad():
    both(
        lambda layers: layers.Embedding(ROWS, WIDTH),
        lambda model: train(model, torchrec.optim.RowWiseAdagrad(model.parameters(), 0.1, 0.1), 12, SOME),
    )


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("held", ["adam", "sparse adam", "recore's first", "recore's last"])
def test_adam_moves_only_the_named_rows_as_sparse_adam_does(held, set_to_none):
    ours, theirs = twins(lambda layers: layers.Embedding(ROWS, WIDTH, sparse=True))
    optimizers = [rt.Optimizer(ours)] if held == "recore's first" else []
    optimizers.append((optim.SparseAdam if held == "sparse adam" else optim.Adam)(ours.parameters(), lr=0.01))
    optimizers += [rt.Optimizer(ours)] if held == "recore's last" else []
    optimizers.append(optim.SparseAdam(theirs.parameters(), lr=0.01))
    for _ in range(20):
        ids = torch.randint(ROWS, (3,))
        for model in (ours, theirs):
            (model(ids).square().sum() * 1e-6).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert_twins_close(ours, theirs)
    assert ours.table.steps == 20


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.2, total_steps=12),
        partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=3),
        partial(lr_scheduler.CosineAnnealingLR, T_max=8),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 10),
    ],
)
@pytest.mark.parametrize("make", [partial(optim.SGD, lr=0.1, momentum=0.5), optim.AdamW])
def test_schedules_reach_the_rate_and_the_momentum(make, schedule):
    def script(model):
        optimizer = make(model.parameters())
        scheduler = schedule(optimizer)
        for _ in range(11):
            train(model, optimizer, 1)
            scheduler.step()

    both(tower, script)


def test_a_table_with_a_rule_keeps_it_and_follows_the_schedule_until_its_rate_is_set():
    layer = rt.Embedding(1, optimizer=recore.SGD(2))
    optimizer = optim.NAdam(layer.parameters(), lr=0.01)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert rates_of(layer, optimizer, scheduler) == [2, 1, 0.5]
    layer.table.configure(lr=8)
    assert rates_of(layer, optimizer, scheduler, 1) == [1]
    layer.table.lr = 3
    assert rates_of(layer, optimizer, scheduler) == [3, 3, 3]
    optimizer = optim.Adam(layer.parameters())
    assert rates_of(layer, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)) == [3, 1.5, 0.75]
    optimizer.load_state_dict(optimizer.state_dict())


def test_a_rate_set_by_hand_outlasts_the_rule_that_the_table_takes():
    layer = rt.Embedding(1)
    layer.table.lr = 1e-3
    assert rates_of(layer, optim.SGD(layer.parameters(), 0.5)) == [1e-3] * 3


@pytest.mark.parametrize("make", [rt.Optimizer, partial(optim.SGD, lr=0.7)], ids=["recore's", "stock"])
@pytest.mark.parametrize("on_servers", [False, True])
def test_a_new_optimizer_starts_from_the_base_rate(tmp_path, make, on_servers):
    for _ in range(2):
        server = recore.serve(path=tmp_path) if on_servers else None
        with recore.connect(server.address) if server else recore.open(tmp_path) as store:
            layer = rt.Embedding(store.create_table("t", 1, recore.SGD(0.1), exist_ok=True))
            for _ in range(2):
                optimizer = make(layer.parameters())
                assert rates_of(layer, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 2)) == [
                    0.1,
                    0.05,
                    0,
                ]
        if server:
            server.close()


@pytest.mark.parametrize("scheduled", [[0], [1], [0, 1]])
@pytest.mark.parametrize("is_scheduled_early", [False, True])
def test_a_table_in_both_optimizers_follows_either_schedule_once(scheduled, is_scheduled_early):
    layer = rt.Embedding(1)
    halve = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    optimizers = [rt.Optimizer(layer)]
    schedulers = [halve(optimizers[0])] if is_scheduled_early and 0 in scheduled else []
    optimizers.append(optim.SGD(layer.parameters(), 4))
    schedulers += [halve(optimizers[at]) for at in scheduled[len(schedulers) :]]
    for expected in (4, 2, 1):
        optimizers[1].step()
        assert rates_of(layer, optimizers[0], steps=1) == [expected]
        for scheduler in schedulers:
            scheduler.step()


def test_held_only_by_recores_optimizer_it_takes_adam():
    layer = rt.Embedding(2)
    train(layer, rt.Optimizer(layer, lr=0.5))
    assert layer.table.optimizer == recore.Adam(0.5)


@pytest.mark.parametrize("holds_it", [False, True])
def test_a_forgotten_optimizer_is_an_error(holds_it):
    model = tower(rt)
    forgotten = rt.Optimizer(model)
    optimizer = optim.SGD(model.parameters() if holds_it else rt.dense_parameters(model), 0.1)
    with pytest.raises(ValueError, match=r"Call its step\(\) too"):
        train(model, optimizer, 5)
    forgotten.step()
    train(model, optimizer, 5)
    if holds_it:
        with pytest.raises(ValueError, match="or remove it"):
            train(model, optimizer, 5)


@pytest.mark.parametrize("way", ["cleared", "reloaded", "appended"])
def test_a_script_edits_its_optimizer(way):
    def script(model):
        other = model[0].__class__(ROWS, WIDTH)
        optimizer = optim.AdamW([other.weight] if way == "appended" else model.parameters(), 0.1)
        initial = copy.deepcopy(optimizer.state_dict())
        train(model, optimizer)
        model.zero_grad()
        if way == "appended":
            optimizer.param_groups[0]["params"].append(model[0].weight)
        else:
            optimizer.state.clear() if way == "cleared" else optimizer.load_state_dict(initial)
        train(model, optimizer)

    both(tower, script)


def test_gradients_are_zeroed_after_a_step_that_failed():
    layer, refused = rt.Embedding(ROWS, 1), nn.Embedding(ROWS, 1, sparse=True)
    optimizer = optim.Adam([layer.weight, refused.weight])
    with pytest.raises(RuntimeError, match="sparse gradients"):
        train(lambda ids: layer(ids) + refused(ids), optimizer)
    optimizer.zero_grad()
    layer(ALL).sum().backward()
    assert layer.weight.grad.tolist() == [[1]] * ROWS


def test_a_rate_from_zero_cannot_scale_a_tables_own():
    optimizer = optim.SGD((layer := rt.Embedding(1, optimizer=recore.SGD(0.1))).parameters(), 0)
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(ValueError, match="with its full rate"):
        train(layer, optimizer)


def test_clients_keep_their_own_rates_but_must_share_a_kind():
    with recore.serve() as server:
        layers = [rt.Embedding(1, store=recore.connect(server.address), name="t") for _ in range(2)]
        clients = [
            (layer, optim.SGD(layer.parameters(), lr)) for layer, lr in zip(layers, (0.25, 2), strict=True)
        ]
        for layer, optimizer in 3 * clients:
            optimizer.zero_grad()
            (before := layer(ALL[0])).backward()
            optimizer.step()
            assert_close(layer(ALL[0]), before - optimizer.defaults["lr"])
        train(layers[1], optim.Adagrad(layers[1].parameters()))
        with pytest.raises(ValueError, match="give all its clients the same kind"):
            train(*clients[0])


def test_a_rule_that_is_given_later_is_kept_or_refused(store):
    train(layer := rt.Embedding(1, store=store, name="t"), optim.Adagrad(layer.parameters()))
    with pytest.raises(recore.AlreadyExistsError, match="adagrad"):
        rt.Embedding(1, store=store, name="t", optimizer=recore.SGD())
    layer = rt.Embedding(1, store=store, name="t", optimizer=recore.Adagrad())
    train(layer, optim.SGD(layer.parameters()))
    assert layer.table.optimizer == recore.Adagrad()


def test_a_new_optimizer_needs_no_room():
    layer = rt.Embedding(32, store=recore.open(memory="20MiB"))
    for _ in range(2):
        train(layer, optim.Adam(layer.parameters()), 1, torch.arange(30_000))
    assert layer.table.stats()["bytes"] > 10 << 20


class Signed(optim.SGD):
    def step(self):
        pass


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.NAdam, optim.Adadelta, Signed])
def test_a_kind_with_no_fused_rule_is_an_error(kind):
    model = tower(rt)
    with pytest.raises(ValueError, match=f"{kind.__name__} has no fused version.*optimizer="):
        train(model, kind(model.parameters()))
    with pytest.raises(ValueError, match="dense_parameters"):
        optim.LBFGS(model.parameters())


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_and_hooks_see_the_step_as_a_dense_one(by_name):
    def script(model):
        optimizer, seen = optim.AdamW(model.parameters(), 0.1), []
        optimizer.register_step_post_hook(lambda *_: seen.extend([model(ALL), model[0].weight.grad.norm()]))

        def closure():
            optimizer.zero_grad()
            (loss := model(ALL).square().sum()).backward()
            return loss

        seen.append(optimizer.step(closure=closure) if by_name else optimizer.step(closure))
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 0.01))
        train(model, optimizer)
        return seen

    both(tower, script)


def test_gradients_last_until_they_are_zeroed():
    def script(model):
        optimizer = optim.SGD(model.parameters(), 1e-4)
        for _ in range(150):
            model(torch.randint(ROWS, (5,))).tanh().sum().backward()
            optimizer.step()
        optimizer.step()

    ours, _ = both(tower, script, atol=1e-4, rtol=1e-4)
    assert ours[0].table.stats()["pending_keys"] < 64 * 5


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clips", [False, True])
def test_a_scaler_unscales_and_skips(fused, clips):
    def script(model):
        optimizer = optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            scaler.scale(model(SOME).square().sum() * factor).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    both(tower, script)


def test_groups_have_their_own_settings_and_may_come_later():
    def script(model):
        optimizer = optim.AdamW(model[1].named_parameters(), lr=0.1)
        optimizer.add_param_group({"params": model[0].named_parameters(), "lr": 0.3, "weight_decay": 0.5})
        train(model, optimizer)

    both(tower, script)


def test_state_starts_afresh_with_a_new_optimizer_and_resumes_with_a_loaded_one():
    def script(model):
        first = optim.AdamW(model.parameters(), 0.1)
        train(model, first)
        second = optim.AdamW(model.parameters(), 0.1)
        train(model, second)
        saved = copy.deepcopy((model.state_dict(), second.state_dict()))
        for loads_optimizer in (True, False):
            train(model, optim.Adagrad(model.parameters()))
            optimizer = optim.AdamW(model.parameters(), 0.1)
            model.load_state_dict(saved[0])
            if loads_optimizer:
                optimizer.load_state_dict(copy.deepcopy(saved[1]))
            train(model, optimizer)
            yield model(ALL)
        other, copied = copy.deepcopy((model, optimizer))
        train(other, copied)
        yield other(ALL)

    both(tower, lambda model: list(script(model)))


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_run_on_pytorchs_layer_resumes_on_a_table(make):
    theirs = tower(nn)
    train(theirs, their_optimizer := make(theirs.parameters()))
    ours = tower(rt)
    optimizer = make(ours.parameters())
    ours.load_state_dict(theirs.state_dict())
    optimizer.load_state_dict(copy.deepcopy(their_optimizer.state_dict()))
    train(ours, optimizer)
    train(theirs, their_optimizer)
    assert_twins_close(ours, theirs)


def test_a_reopened_store_keeps_its_state_under_a_new_optimizer(tmp_path):
    unbroken = rt.Embedding(recore.open().create_table("t", 2, init=recore.Normal()))
    train(unbroken, optim.Adam(unbroken.parameters(), 0.1), 6)
    for _ in range(2):
        with recore.open(tmp_path) as store:
            layer = rt.Embedding(store.create_table("t", 2, init=recore.Normal(), exist_ok=True))
            train(layer, optim.Adam(layer.parameters(), 0.1))
            rows = layer(ALL)
    assert torch.equal(rows, unbroken(ALL))


def test_two_optimizers_cannot_share_one_state():
    layer = rt.Embedding(2)
    first, second = (optim.Adam(layer.parameters()) for _ in range(2))
    train(layer, first), train(layer, second)
    with pytest.raises(ValueError, match="take turns"):
        train(layer, first)


def test_no_optimizer_makes_a_matrix_for_a_huge_table():
    for make in (optim.Adagrad, torchrec.optim.RowWiseAdagrad, optim.Adam):
        layer = rt.Embedding(10**15, 8)
        nn.init.xavier_uniform_(layer.weight)
        train(layer, make(layer.parameters()))
        assert_close(len(layer.table), ROWS)
    with pytest.raises(MemoryError, match="look rows up by id"):
        layer.weight.sum()


@pytest.mark.slow
def test_a_compiled_step():
    def script(model):
        optimizer = optim.AdamW(model.parameters(), 0.1)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(3):
            optimizer.zero_grad()
            model(ALL).square().sum().backward()
            step()

    both(tower, script)
