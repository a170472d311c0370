"""One process's models on a store that is on servers."""

import copy
import pickle
from contextlib import ExitStack

import pytest
import recore
import recore.torch as rt
import torch
import torchrec
from rank_job import Model, batch, contents, train


@pytest.fixture
def remote(tmp_path):
    with ExitStack() as stack:
        servers = [recore.serve(path=tmp_path / str(n), token="rw", read_token="ro") for n in range(2)]
        addresses = [stack.enter_context(server).address for server in servers]
        yield stack.enter_context(recore.connect(addresses, token="rw"))


def assert_same(model, other):
    torch.testing.assert_close(contents(model), contents(other), rtol=0, atol=1e-6)


def test_training_compiled_and_copying_give_an_embedded_stores_results(remote, store):
    model, expected = Model(remote), train(Model(store), range(4))
    train(model, range(2))
    train(torch.compile(model, backend="aot_eager", fullgraph=True), range(2, 4))
    assert_same(model, expected)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert copied.user.table.store.servers is None
        assert_same(copied, expected)


def test_a_collection_makes_its_tables_there_and_finds_them_again(remote, store):
    configs = [torchrec.EmbeddingBagConfig(100, 4, name) for name in ("a", "b")]
    features = torchrec.KeyedJaggedTensor(["a", "b"], torch.arange(5), lengths=torch.tensor([2, 0, 1, 2]))
    results = []
    for home in (remote, store):
        torch.manual_seed(0)
        tables = rt.EmbeddingBagCollection(configs, store=home)
        tables(features).values().sum().backward()
        rt.Optimizer(tables).step()
        results.append(rt.EmbeddingBagCollection(configs, store=home)(features).values())
    torch.testing.assert_close(*results)


def test_a_reference_rolls_the_servers_back_and_a_reader_takes_it_only_there(remote):
    model = train(Model(remote), range(2))
    saved, expected = rt.state_dict(model, "two"), copy.deepcopy(model)
    saved = copy.deepcopy(saved)
    train(model, range(2, 4))
    with recore.connect(remote.servers, token="ro") as reader:
        served = Model(reader)
        with pytest.raises(RuntimeError, match="only reading"):
            served.load_state_dict(saved)
        model.load_state_dict(saved)
        served.load_state_dict(saved)
        assert_same(served, expected)


def test_early_rows_are_used_only_while_they_are_fresh(remote, monkeypatch):
    model = Model(remote)
    optimizer, ids = rt.Optimizer(model), batch(0, 0)[:, 0]
    monkeypatch.delattr(recore.Table, "steps")  # It would be a round trip for each table and batch.
    history = [rt.read(model.user.table, ids)]
    for given in rt.Prefetcher([ids] * 6, {model.user: lambda it: it}, depth=3, staleness=1):
        rows = model.user(given)
        # A lookup beside a step may find some rows moved, and others not yet.
        assert (torch.stack(history[-2:]) == rows).all(-1).any(0).all()
        rows.sum().backward()
        optimizer.step()
        history.append(rt.read(model.user.table, ids))


def test_a_lookup_raises_the_error_of_its_fault():
    with recore.serve() as server:
        store = recore.connect(server.address, timeout=0.5)
        bags = rt.EmbeddingBag(store.create_table("t", 2))
    with pytest.raises(recore.DisconnectedError, match=r"^shard 0 at") as raised:
        bags(torch.tensor([[1]]))
    assert isinstance(raised.value, RuntimeError)
