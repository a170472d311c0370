"""The loader wrapper."""

import queue
import threading
import weakref
from itertools import islice

import pytest
import recore
import recore.torch as rt
import torch
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor


def lags(staleness, depth=3, make=rt.Embedding):
    """Each step adds 1 to one row, so the row that a batch is served tells how stale it is."""
    module = make(1, optimizer=recore.SGD(1), init=recore.Zeros())
    optimizer, drawn = rt.Optimizer(module), threading.Semaphore(0)

    def loader():
        for _ in range(12):
            drawn.release()
            yield torch.tensor([[5]])

    result = []
    for step, ids in enumerate(rt.Prefetcher(loader(), {module: lambda ids: ids}, depth, staleness)):
        for _ in range(depth + 1 if step == 0 else step + depth < 12):  # Let the thread get ahead.
            assert drawn.acquire(timeout=30)
        row = module(ids)
        result.append(step - int(row.item()))
        (-row).sum().backward()
        optimizer.step()
    assert module.table.read([5]) == 12
    return result


@pytest.mark.parametrize("make", [rt.Embedding, rt.EmbeddingBag])
def test_rows_are_fresh_unless_the_user_opts_in(make):
    assert lags(0, make=make) == [0] * 12
    assert max(lags(1, make=make)) == 1
    assert 2 <= max(lags(5, make=make)) <= 3


@pytest.mark.parametrize("staleness", [0, 2])
def test_other_ids_than_were_prefetched_get_their_own_rows(staleness):
    module = rt.EmbeddingBagCollection([EmbeddingBagConfig(9, 2, name) for name in "ab"])
    loader = [
        KeyedJaggedTensor(["b", "a"], torch.tensor([n, 7, 8]), lengths=torch.tensor([1, 2])) for n in range(4)
    ]
    prefetcher = rt.Prefetcher(loader, {module: lambda batch: batch}, staleness=staleness)
    for _ in range(2):
        for batch in prefetcher:
            batch.values().add_(100)
            assert module(batch)["b"].tolist() == module.table("b").read(batch.values()[:1]).tolist()
    assert len(prefetcher) == 4


def test_errors_arrive_in_order_and_the_thread_ends():
    def loader():
        yield 1
        raise OSError("bad batch")

    threads, seen = threading.active_count(), []
    with pytest.raises(OSError, match="bad batch"):
        seen.extend(rt.Prefetcher(loader(), {}))
    for _ in rt.Prefetcher(iter(int, 1), {}):
        break
    assert (seen, threading.active_count()) == ([1], threads)


def test_rows_read_before_a_load_are_not_served_after_it():
    module = rt.Embedding(1)
    for turn, ids in enumerate(
        rt.Prefetcher([torch.tensor([0])] * 6, {module: lambda ids: ids}, staleness=3)
    ):
        assert turn == 0 or module(ids) == turn - 1
        module.load_state_dict({"weight": torch.tensor([[float(turn)]])})


def test_leaving_the_loop_does_not_wait_for_the_loader():
    batches = queue.Queue()
    batches.put(0)
    loader = iter(batches.get, None)
    assert next(iter(rt.Prefetcher(loader, {}))) == 0
    batches.put(1), batches.put(None)
    assert list(rt.Prefetcher(loader, {})) == [1]


@pytest.mark.parametrize("make", [lambda: iter(range(7)), lambda: (batch for batch in range(7))])
@pytest.mark.parametrize("is_reused", [False, True])
def test_an_iterator_goes_on_where_the_last_loop_stopped(make, is_reused):
    loader = make()
    first = rt.Prefetcher(loader, {})
    rounds = [list(islice(first if is_reused else rt.Prefetcher(loader, {}), 2)) for _ in range(5)]
    assert rounds == [[0, 1], [2, 3], [4, 5], [6], []]
    assert [list(islice(rt.Prefetcher(range(7), {}), 2)) for _ in range(2)] == [[0, 1], [0, 1]]


def test_an_abandoned_iterator_is_let_go():
    loader = (batch for batch in range(7))
    reference = weakref.ref(loader)
    next(iter(rt.Prefetcher(loader, {})))
    del loader
    list(rt.Prefetcher([], {}))
    assert reference() is None
