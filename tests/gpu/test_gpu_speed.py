"""recore beside PyTorch. It prints the times, and asserts only that the results agree."""

import os
import statistics
import time

import pytest
import recore
import recore.torch
import torch

ROWS, WIDTH = int(os.environ.get("RECORE_GPU_ROWS", 1 << 20)), 64


@pytest.fixture
def race(stream, capsys):
    def seconds(work):
        """Of the last of a few calls, by which time the other side's threads have stopped spinning."""
        for _ in range(5):
            start = time.perf_counter()
            work()
            stream.synchronize()
        return time.perf_counter() - start

    def race(title, ours, theirs):
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(12)][2:]
        our_ms, their_ms = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        with capsys.disabled():
            print(
                f"\n{title:<28} recore {our_ms:8.2f} ms  PyTorch {their_ms:8.2f} ms  {their_ms / our_ms:.2f}x"
            )

    return race


def on_gpu(*shape):
    return torch.empty(shape, device="cuda"), torch.empty(shape, device="cuda")


@pytest.mark.parametrize("kind", ["pinned", "pageable"])
def test_copies(copier, stream, race, kind):
    values = torch.randn(ROWS, WIDTH)
    source, back, their_back = (torch.empty_like(values, pin_memory=kind == "pinned") for _ in range(3))
    source.copy_(values)
    ours, theirs = on_gpu(ROWS, WIDTH)
    race(
        f"to the GPU, {kind}",
        lambda: copier.copy(ours, source.numpy(), stream=stream).result(),
        lambda: theirs.copy_(source, non_blocking=True),
    )
    race(
        f"from the GPU, {kind}",
        lambda: copier.copy(back.numpy(), ours, stream=stream).result(),
        lambda: their_back.copy_(theirs, non_blocking=True),
    )
    assert torch.equal(back, values) and torch.equal(their_back, values)


def test_gathers(copier, stream, race):
    table, indices = torch.randn(ROWS, WIDTH), torch.randint(ROWS, (ROWS // 4,))
    pinned, (ours, theirs) = torch.empty(len(indices), WIDTH, pin_memory=True), on_gpu(len(indices), WIDTH)
    race(
        "gather to the GPU",
        lambda: copier.gather(table, indices, ours, stream=stream).result(),
        lambda: theirs.copy_(torch.index_select(table, 0, indices, out=pinned), non_blocking=True),
    )
    assert torch.equal(ours.cpu(), theirs.cpu())


@torch.no_grad()
def test_pooled_lookups(race):
    weight, ids = torch.randn(ROWS, WIDTH), torch.randint(ROWS, (ROWS // 64, 8)).cuda()
    bag, results = recore.torch.EmbeddingBag(WIDTH, mode="sum"), {}
    bag.table.write(torch.arange(ROWS), weight)

    def pool_and_copy():
        pooled = torch.nn.functional.embedding_bag(ids.cpu(), weight, mode="sum")
        return pooled.pin_memory().cuda(non_blocking=True)

    race(
        "pooled lookup, ids on GPU",
        lambda: results.update(ours=bag(ids)),
        lambda: results.update(theirs=pool_and_copy()),
    )
    torch.testing.assert_close(results["ours"].cpu(), results["theirs"].cpu())
