"""The collections against TorchRec's own, eager and compiled."""

import copy
from functools import partial

import pytest
import recore
import recore.torch as rt
import torch
import torchrec
from torch.testing import assert_close
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

FEATURES = ["unused", "c", "a", "b"]


def features(samples=7, dtype=torch.int64, weighted=False):
    lengths = torch.randint(4, (len(FEATURES) * samples,), dtype=torch.int32)
    count = int(lengths.sum())
    weights = torch.rand(count, requires_grad=True) if weighted else None
    return KeyedJaggedTensor(FEATURES, torch.randint(20, (count,), dtype=dtype), weights, lengths)


def bag_configs(widths=(3, 16), pooling=PoolingType.MEAN):
    """One table serves two features, and one feature is served by two tables."""
    return [
        EmbeddingBagConfig(20, widths[0], "shared", feature_names=["a", "b"]),
        EmbeddingBagConfig(20, widths[1], "own", feature_names=["c", "a"], pooling=pooling),
    ]


def with_optimizers(ours, theirs, in_backward=False):
    ours.load_state_dict(theirs.state_dict())
    return (ours, rt.Optimizer(ours, in_backward=in_backward)), (
        theirs,
        torch.optim.Adagrad(theirs.parameters(), 0.1, eps=0.01),
    )


ADAGRAD = recore.Adagrad(0.1, eps=0.01)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("weighted", "dtype"), [(False, torch.int32), (False, torch.int64), (True, torch.int64)]
)
def test_bag_collection_trains_as_torchrecs(weighted, dtype, in_backward):
    torch.manual_seed(0)
    configs = bag_configs(pooling=PoolingType.SUM if weighted else PoolingType.MEAN)
    ours = rt.EmbeddingBagCollection(configs, weighted, optimizer=ADAGRAD)
    pair = with_optimizers(ours, torchrec.EmbeddingBagCollection(configs, weighted), in_backward)
    for samples in [7] * 20 + [1, 3000]:
        batch, grads, results = features(samples, dtype, weighted), torch.randn(samples, 38), []
        for module, optimizer in pair:
            optimizer.zero_grad()
            pooled = module(batch)
            pooled.values().backward(grads)
            optimizer.step()
            results.append((pooled.to_dict(), batch.weights().grad if weighted else None))
            if weighted:
                batch.weights().grad = None
        assert_close(*results)
    assert_close(ours(batch).values(), pair[1][0](batch).values())
    assert ours(features(0, dtype, weighted)).values().shape == (0, 38)


def test_collection_trains_as_torchrecs():
    torch.manual_seed(0)
    configs = [EmbeddingConfig(20, 5, "shared", feature_names=["a", "b"]), EmbeddingConfig(20, 5, "a")]
    ours, theirs = rt.EmbeddingCollection(configs, optimizer=ADAGRAD), torchrec.EmbeddingCollection(configs)
    assert ours.embedding_names_by_table() == theirs.embedding_names_by_table()
    pair = with_optimizers(ours, theirs)
    for _ in range(20):
        batch, results = features(), []
        for module, optimizer in pair:
            optimizer.zero_grad()
            jagged = module(batch)
            sum(jagged[name].values().square().sum() for name in ("a@shared", "b", "a@a")).backward()
            optimizer.step()
            results.append({name: (rows.values(), rows.lengths()) for name, rows in jagged.items()})
        assert_close(*results)


def dlrm(collection):
    configs = [EmbeddingBagConfig(20, 8, name) for name in "abc"]
    return DLRM(collection(configs), 4, [8], [5, 1])


@pytest.mark.parametrize("compiled", [False, True])
def test_it_drops_into_torchrecs_dlrm(compiled):
    torch.manual_seed(0)
    ours, theirs = (
        dlrm(partial(rt.EmbeddingBagCollection, optimizer=recore.SGD(0.1))),
        dlrm(torchrec.EmbeddingBagCollection),
    )
    ours.load_state_dict(theirs.state_dict())
    optimizers = [rt.Optimizer(ours), *(torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs))]
    models = [torch.compile(ours, fullgraph=True) if compiled else ours, theirs]
    for _ in range(10):
        dense, batch = torch.randn(7, 4), features()
        losses = [model(dense, batch).square().mean() for model in models]
        assert_close(*losses)
        sum(losses).backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert_close(copy.deepcopy(ours)(dense, batch), theirs(dense, batch))


def test_settings_by_table_padding_and_frozen_tables(store):
    configs = bag_configs()
    configs[1].init_fn = partial(torch.nn.init.constant_, val=2)
    rules = {"shared": recore.SGD(1), "own": recore.Adam()}
    ours = rt.EmbeddingBagCollection(configs, optimizer=rules, store=store, padding_idx=0)
    assert store.table("shared").init.high == 20**-0.5
    ours.embedding_bags["own"].requires_grad_(False)
    optimizer = rt.Optimizer(ours)
    pooled = ours(
        KeyedJaggedTensor(["a", "b", "c"], torch.tensor([0, 5, 0]), lengths=torch.tensor([2, 1, 0]))
    )
    assert (pooled["a@own"] == 2).all() and not pooled["b"].any()
    pooled.values().sum().backward()
    optimizer.step()
    assert [len(store.table(name)) for name in rules] == [1, 0]


def test_an_init_fn_may_be_any_function_that_treats_the_rows_alike():
    config = torchrec.EmbeddingBagConfig(
        10**12, 4, "t", init_fn=lambda it: torch.nn.init.uniform_(it).data.mul_(3)
    )
    init = rt.EmbeddingBagCollection([config]).table("t").init
    assert (init.low, init.high) == (0, 3)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="init_fn"):
        rt.EmbeddingBagCollection([EmbeddingBagConfig(5, 2, "t", init_fn=torch.nn.init.orthogonal_)])
    with pytest.raises(ValueError, match="FP32"):
        rt.EmbeddingBagCollection([EmbeddingBagConfig(5, 2, "t", torchrec.DataType.INT4)])
    with pytest.raises(ValueError, match="different names"):
        rt.EmbeddingBagCollection(bag_configs() * 2)
    with pytest.raises(ValueError, match=r"lacks the features \['t'\]"):
        rt.EmbeddingBagCollection([EmbeddingBagConfig(5, 2, "t")])(features())
    with pytest.raises(ValueError, match="no weights"):
        rt.EmbeddingBagCollection(bag_configs(), is_weighted=True)(features())


def test_a_table_whose_rows_went_unused_takes_no_step():
    ours = rt.EmbeddingCollection([EmbeddingConfig(20, 2, name) for name in "ab"])
    optimizer = rt.Optimizer(ours)
    ours(features())["a"].values().sum().backward()
    optimizer.step()
    assert [ours.table(name).steps for name in "ab"] == [1, 0]


def test_a_collection_reopens_its_tables_and_a_follower_serves_them(tmp_path):
    configs, batch = bag_configs(), features()
    configs[0].data_type, configs[1].data_type = torchrec.DataType.FP16, torchrec.DataType.BF16

    def step(module):
        optimizer = rt.Optimizer(module)
        module(batch).values().sum().backward()
        optimizer.step()
        return module(batch).values()

    with recore.open(tmp_path) as store:
        limits = {"shared": 99, "own": None}
        ours = rt.EmbeddingBagCollection(
            configs, optimizer=ADAGRAD, init=recore.Normal(seed=7), max_rows=limits, store=store
        )
        assert [(it.dtype, it.max_rows) for it in map(ours.table, limits)] == [("f16", 99), ("bf16", None)]
        first = step(ours)
    with (
        recore.open(tmp_path, memory="1MiB") as store,
        recore.open(tmp_path, read_only=True, follow=0) as reader,
    ):
        ours = rt.EmbeddingBagCollection(configs, optimizer=ADAGRAD, init=recore.Normal(), store=store)
        served = rt.EmbeddingBagCollection(configs, store=reader)
        assert ours.table("own").init == served.table("own").init != served.table("shared").init
        assert torch.equal(ours(batch).values(), first) and not store.stats()["changed"]
        second = step(ours)
        store.checkpoint()
        assert torch.equal(served(batch).values(), first) and not torch.equal(first, second)
        reader.refresh()
        assert torch.equal(served(batch).values(), second)
        with pytest.raises(RuntimeError, match="read-only"):
            step(served)
        with pytest.raises(KeyError, match='no table named "new"'):
            rt.EmbeddingCollection([EmbeddingConfig(5, 2, "new")], store=reader)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (EmbeddingConfig(5, 3, "old"), {}),
        (EmbeddingConfig(5, 2, "old", torchrec.DataType.FP16), {}),
        (EmbeddingConfig(5, 2, "old"), {"optimizer": ADAGRAD}),
        (EmbeddingConfig(5, 2, "old"), {"init": recore.Normal(seed=2)}),
        (EmbeddingConfig(5, 2, "old"), {"ttl_steps": 5}),
    ],
)
def test_a_collection_that_disagrees_with_its_store_is_refused_and_adds_no_table(store, config, settings):
    store.create_table("old", 2, init=recore.Normal(seed=1))
    with pytest.raises(recore.AlreadyExistsError, match='"old" already exists'):
        rt.EmbeddingCollection([EmbeddingConfig(5, 2, "new"), config], store=store, **settings)
    assert store.tables() == ["old"]


@pytest.mark.parametrize(
    ("values", "lengths", "sizes", "inverse"),
    [
        ([1, 2, 3, 4, 5, 6], [1] * 6, None, [[1, 0]] * 3),
        ([1, 2, 3, 4, 5, 6], [1] * 6, None, [[0, 1, 0], [1, 1, 1], [0, 0, 1]]),
        (
            [1, 2, 3, 4, 5, 6, 7],
            [2, 1, 0, 3, 1, 0],
            [[1], [3], [2]],
            [[0, 0, 0, 0], [2, 1, 0, 2], [0, 1, 1, 0]],
        ),
    ],
)
def test_inverse_indices_and_batch_sizes_by_feature(values, lengths, sizes, inverse):
    batch = KeyedJaggedTensor(
        ["c", "a", "b"],
        torch.tensor(values),
        lengths=torch.tensor(lengths),
        stride_per_key_per_rank=sizes,
        inverse_indices=(["c", "a", "b"], torch.tensor(inverse)),
    )
    ours, theirs = rt.EmbeddingBagCollection(bag_configs()), torchrec.EmbeddingBagCollection(bag_configs())
    ours.load_state_dict(theirs.state_dict())
    results = []
    for module in (ours, theirs):
        module(batch).values().square().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
        results.append(module(batch).to_dict())
    assert_close(*results)


@pytest.mark.parametrize("init", [None, recore.Normal(), recore.Normal(seed=3)])
def test_initial_rows_follow_pytorchs_seed_and_differ_between_tables(init):
    def rows(seed):
        torch.manual_seed(seed)
        ours = rt.EmbeddingCollection([EmbeddingConfig(9, 4, name) for name in ("user", "item")], init=init)
        return [ours.table(name).read([5]).tolist() for name in ("user", "item")]

    assert rows(0) == rows(0) and rows(0)[0] != rows(0)[1]
    assert (rows(0) == rows(1)) == (init == recore.Normal(seed=3))


def test_a_collections_tables_are_layers_that_a_script_can_initialize():
    ours = rt.EmbeddingBagCollection(bag_configs(), missing="zeros")
    for module in ours.modules():
        if isinstance(module, torch.nn.EmbeddingBag):
            torch.nn.init.constant_(module.weight, 2)
    assert (ours.table("own").read([2**50]) == 2).all() and not ours.eval()(features()).values().any()
    ours.reset_parameters()
    assert ours.table("own").init.high == 20**-0.5


@pytest.mark.parametrize("given", [lambda it: it, torch.autograd.graph.get_gradient_edge])
@pytest.mark.parametrize("is_copy", [False, True])
def test_backward_with_inputs_reaches_only_those_tables(given, is_copy):
    torch.manual_seed(0)
    batch, scale = features(), torch.ones((), requires_grad=True)
    theirs = torchrec.EmbeddingBagCollection(bag_configs())
    ours = rt.EmbeddingBagCollection(bag_configs())
    ours.load_state_dict(theirs.state_dict())
    if is_copy:
        ours(batch)
        ours = copy.deepcopy(ours)
    for module in (ours, theirs):
        shared, own = (module.embedding_bags[name].weight for name in ("shared", "own"))
        loss = (module(batch).values() * scale).square().sum()
        loss.backward(inputs=[scale], retain_graph=True)
        assert shared.grad is None and own.grad is None
        loss.backward(inputs=[given(own)], retain_graph=True)
        assert shared.grad is None
        loss.backward()
    for name, layer in theirs.embedding_bags.items():
        assert_close(ours.embedding_bags[name].weight.grad.clone(), layer.weight.grad)


def test_a_collection_that_has_run_follows_a_tied_table():
    store, batch = recore.open(), features()
    ours = rt.EmbeddingBagCollection(bag_configs((3, 3)), store=store, init=recore.Zeros())
    assert not ours(batch).values().any()
    other = rt.EmbeddingBag(store.create_table("other", 3, init=recore.Constant(1)), num_embeddings=20)
    ours.embedding_bags["own"].weight = other.weight
    pooled = ours(batch).values()
    pooled.sum().backward(inputs=[other.weight])
    assert pooled.any() and other.weight.grad.clone().any()


@pytest.mark.parametrize(
    ("init_fn", "init", "std"),
    [
        (torch.nn.init.zeros_, None, 0),
        (None, recore.Zeros(), 0),
        (lambda weight: weight, None, 1),
        (lambda weight: weight.mul_(0.1), None, 0.1),
    ],
)
def test_a_collection_starts_from_the_rows_that_were_asked_for(init_fn, init, std):
    ours = rt.EmbeddingBagCollection([EmbeddingBagConfig(20, 8, "t", init_fn=init_fn)], init=init)
    rt.Embedding(ours.table("t"))  # A second layer changes nothing.
    rows = ours.table("t").read(range(2000))
    assert rows.std() == pytest.approx(std, rel=0.05) and abs(rows.mean()) <= 0.05 * std


def test_a_collection_trains_after_a_first_call_inside_a_transform():
    ours, batch = rt.EmbeddingBagCollection(bag_configs()), features()
    with torch.no_grad():
        torch.func.jvp(lambda scale: ours(batch).values() * scale, (torch.ones(()),), (torch.ones(()),))
    ours(batch).values().sum().backward()
    assert all(weight.grad is not None for weight in ours.parameters())


def test_a_plain_pass_inside_one_with_inputs_reaches_the_tables():
    ours, outer = rt.EmbeddingBagCollection(bag_configs()), torch.ones((), requires_grad=True)
    inner, loss = ours(features()).values().sum(), 2 * outer
    loss.register_hook(lambda _: inner.backward())
    loss.backward(inputs=[outer])
    assert all(weight.grad is not None for weight in ours.parameters())
