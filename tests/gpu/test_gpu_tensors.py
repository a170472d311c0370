"""Results on a GPU equal those on the CPU. PyTorch runs no kernel here, so tests/standin runs these too."""

import copy

import pytest
import recore
import recore.torch
import torch

IDS = torch.tensor([[7, -1, 7], [2**40, 3, 5]])


def twins(kind, **options):
    return [kind(8, optimizer=recore.Adagrad(0.1), init=recore.Normal(seed=1), **options) for _ in range(2)]


def assert_same_step(modules, inputs, late, in_backward=False):
    """The first module gets the inputs as they are, and the second gets them on the GPU."""
    moved = [late(tensor) for tensor in inputs]
    optimizer = recore.torch.Optimizer(torch.nn.ModuleList(modules), in_backward=in_backward)
    want, got = modules[0](*inputs), modules[1].cuda()(*moved)
    assert got.is_cuda and torch.equal(got.detach().cpu(), want)
    grad = torch.randn_like(want)
    want.backward(grad)
    got.backward(late(grad))
    optimizer.step()
    assert len(modules[0].table) == len(modules[1].table)
    assert torch.equal(*(recore.torch.read(module.table, inputs[0]) for module in modules))
    for tensor, on_gpu in zip(inputs, moved, strict=True):
        assert not tensor.requires_grad or torch.equal(on_gpu.grad.cpu(), tensor.grad)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("ids", [IDS, IDS[:0], torch.arange(100_000) % 9999], ids=["few", "none", "many"])
def test_an_embedding_trains(late, ids, in_backward):
    assert_same_step(twins(recore.torch.Embedding, padding_idx=3), [ids], late, in_backward)


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_and_their_weights_train(late, mode):
    bags = twins(recore.torch.EmbeddingBag, mode=mode, include_last_offset=True)
    assert_same_step(bags, [IDS], late)
    assert_same_step(bags, [IDS.flatten(), torch.tensor([0, 2, 2, 6]), torch.rand(6).requires_grad_()], late)


def test_features_pool_into_one_matrix(late):
    with recore.open() as store:
        for width in (2, 5):
            store.create_table(str(width), width, init=recore.Normal())
        layout = (store.name, ["2", "5"], [1, 0], [0, 1], 2, 7, None)
        keys, offsets = IDS.flatten(), torch.tensor([0, 1, 3, 3, 6], dtype=torch.int32)
        got = torch.ops.recore.pool(*layout, late(keys), late(offsets), None)
        assert torch.equal(got.cpu(), torch.ops.recore.pool(*layout, keys, offsets, None))


def test_an_update_takes_ids_and_gradients_from_either_side(late):
    table = recore.torch.Embedding(2, optimizer=recore.SGD(1), init=recore.Zeros()).table
    ids, grads = torch.tensor([4]), torch.tensor([[1.0, 2.0]])
    recore.torch.update(table, ids, late(grads))
    recore.torch.update(table, late(ids), grads)
    assert recore.torch.read(table, late(ids)).cpu().tolist() == [[-2, -4]]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_prefetcher_takes_ids_on_the_gpu(stream, staleness):
    embedding = recore.torch.Embedding(4)
    batches = [IDS.cuda(), (IDS + 1).cuda()]
    for ids in recore.torch.Prefetcher(batches, {embedding: lambda ids: ids}, staleness=staleness):
        rows = embedding._prefetched[1][0] if staleness else embedding(ids).detach()
        assert torch.equal(rows.cpu().view(2, 3, 4), embedding(ids.cpu()))


@pytest.mark.parametrize("size", [1, 1 << 20, (33 << 20) + 3])
@pytest.mark.parametrize("pinned", [False, True])
def test_copies_go_there_across_and_back(copier, stream, late, size, pinned):
    values = torch.randint(256, (size,), dtype=torch.uint8)
    there, across, back = late(~values), late(~values), ~values
    if pinned:
        values, back = values.pin_memory(), back.pin_memory()
    steps = [(there, values.numpy()), (across, there), (back.numpy(), across)]
    futures = [copier.copy(*step, stream=stream) for step in steps]
    assert torch.equal(across.cpu(), values)
    futures[-1].result()
    assert torch.equal(back, values)


def test_a_copy_of_tensors_follows_the_current_stream(copier, late):
    values = torch.arange(1000.0)
    assert torch.equal(copier.copy(torch.zeros(1000), late(values)).result(), values)


@pytest.mark.parametrize("table_on_gpu", [False, True])
def test_rows_are_gathered_and_scattered(copier, stream, late, table_on_gpu):
    values, rows, indices = torch.randn(5000, 512), torch.randn(3000, 512), torch.randperm(5000)[:3000]
    table, packed = (late(values), rows.clone()) if table_on_gpu else (values.clone(), late(rows))
    copier.scatter(table, indices, packed, stream=stream).result()
    values[indices] = rows
    copier.gather(table, indices.flip(0), packed, stream=stream).result()
    assert torch.equal(torch.as_tensor(table).cpu(), values)
    assert torch.equal(torch.as_tensor(packed).cpu(), rows.flip(0))


@pytest.mark.parametrize("packed_on_gpu", [False, True])
@pytest.mark.parametrize(("count", "width"), [(70_000, 16), (999, 12), (999, 3), (50, 20_000)])
def test_the_last_of_equal_indices_wins_in_a_table_on_the_gpu(
    copier, stream, late, packed_on_gpu, count, width
):
    values, rows = torch.randint(256, (2, count, width), dtype=torch.uint8)
    indices, table, packed = (
        torch.randint(count, (count,)),
        late(values),
        late(rows) if packed_on_gpu else rows.clone(),
    )
    copier.scatter(table, indices, packed, stream=stream)
    values.numpy()[indices.numpy()] = rows.numpy()
    copier.gather(table, indices, packed, stream=stream).result()
    assert torch.equal(table.cpu(), values) and torch.equal(packed.cpu(), values[indices])
    assert copier.info()["kernel"] == (not torch.version.hip)


def cached_twins(kind=recore.torch.EmbeddingBag, **options):
    options = {"init": recore.Normal(seed=1), **options}
    return kind(8, **options), kind(8, cache="32KiB", **options).cuda()


@pytest.mark.parametrize("kind", [recore.torch.Embedding, recore.torch.EmbeddingBag])
@pytest.mark.parametrize("ids_on_gpu", [False, True])
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_cache_trains_as_the_host_does(late, stream, kind, ids_on_gpu, looks_ahead):
    layers = cached_twins(kind, padding_idx=3)
    optimizer = torch.optim.Adam([layer.weight for layer in layers], 0.1)
    batches = [(ids, late(ids) if ids_on_gpu else ids) for ids in torch.randint(600, (20, 6, 5))]
    stream.synchronize()
    for ids, given in (
        recore.torch.Prefetcher(batches, {layers[1]: lambda it: it[1]}) if looks_ahead else batches
    ):
        want, got = layers[0](ids), layers[1](given)
        assert got.is_cuda and torch.equal(got.detach().cpu(), want)
        grad = torch.randn_like(want)
        want.backward(grad), got.backward(late(grad))
        optimizer.step(), optimizer.zero_grad()
    stats = layers[1].cache_stats()
    assert (
        stats["reads"] == 20
        and stats["written_bytes"] > 0
        and (stats["prefetched_reads"] > 15) == looks_ahead
    )
    states = [layer.state_dict() for layer in layers]
    for layer, state in zip(layers, reversed(states), strict=True):
        before = recore.torch.read(layer.table, torch.arange(600))
        layer.load_state_dict(state)
        assert torch.equal(layer(torch.arange(20)[:, None]).detach().cpu().view(20, 8)[4:], before[4:20])
        assert torch.equal(recore.torch.read(layer.table, torch.arange(600)), before)


def test_ids_that_change_after_their_prefetch_are_planned_again(late, stream):
    layers, batches = cached_twins(), [torch.arange(6).view(2, 3), late(torch.arange(6).view(2, 3))]
    stream.synchronize()
    for ids in recore.torch.Prefetcher(batches, {layers[1]: lambda ids: ids}):
        ids.copy_(IDS) if ids.is_cuda else ids.numpy().__setitem__(..., IDS.numpy())
        assert torch.equal(layers[1](ids).detach().cpu(), layers[0](IDS))


def test_a_cache_follows_its_layer(late):
    layer = cached_twins(recore.torch.Embedding, optimizer=recore.SGD(1))[1]
    optimizer = recore.torch.Optimizer(layer)
    layer(IDS).backward(late(torch.ones(2, 3, 8))), optimizer.step()
    rows, copied = layer(IDS).detach().cpu(), copy.deepcopy(layer).cuda()
    assert copied.cache_stats() is None and torch.equal(copied(IDS).detach().cpu(), rows)
    assert copied.cache_stats()["size"] == 32 << 10
    assert torch.equal(layer.cpu()(IDS), rows) and layer.cache_stats() is None
    assert "caches" not in layer.table.store.stats()
