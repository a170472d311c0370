"""Training steps on a GPU: recore's cache, beside the FBGEMM operator that TorchRec's fused tables run."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import recore
import recore.torch
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor

#: Takes a step with each batch of ids. They are on the GPU, and also in pinned memory.
Trainer = Callable[[Sequence[tuple[Tensor, Tensor]]], None]

RULES = {"SGD": (recore.SGD(0.01), EmbOptimType.EXACT_SGD), "Adam": (recore.Adam(0.01), EmbOptimType.ADAM)}
ZIPF = 1.05


def batches_of(options: argparse.Namespace, count: int) -> list[tuple[Tensor, Tensor]]:
    shares = (torch.arange(1, options.rows + 1, device="cuda", dtype=torch.float64) ** -ZIPF).cumsum(0)
    by_rank, batches = torch.randperm(options.rows, device="cuda"), []
    for _ in range(count):
        draws = shares[-1] * torch.rand(options.ids, device="cuda", dtype=torch.float64)
        ids = by_rank[torch.searchsorted(shares, draws).clamp(max=options.rows - 1)]
        batches.append((ids, ids.cpu().pin_memory()))
    return batches


def torchrec(
    options: argparse.Namespace, rule: str, grads: Tensor, is_cached: bool, looks_ahead: bool
) -> Trainer:
    location = fbgemm.EmbeddingLocation.MANAGED_CACHING if is_cached else fbgemm.EmbeddingLocation.DEVICE
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(options.rows, options.width, location, fbgemm.ComputeDevice.CUDA)],
        optimizer=RULES[rule][1],
        cache_load_factor=options.share,
        prefetch_pipeline=looks_ahead,
        uvm_host_mapped=options.host_mapped,
    )
    offsets = torch.arange(0, options.ids + 1, options.bag, device="cuda")
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def train(batches: Sequence[tuple[Tensor, Tensor]]) -> None:
        for at, (ids, _) in enumerate(batches):
            main.wait_stream(side)
            pooled = table(ids, offsets)
            if looks_ahead and at + 1 < len(batches):
                with torch.cuda.stream(side):
                    table.prefetch(batches[at + 1][0], offsets, forward_stream=main)
            pooled.backward(grads)

    return train


def ours(options: argparse.Namespace, rule: str, grads: Tensor, is_cached: bool) -> tuple[Trainer, Any]:
    """The cache holds as many rows as FBGEMM's does. Unlike that, it holds their optimizer state too."""
    table = recore.open().create_table(
        "t", options.width, RULES[rule][0], recore.Uniform(), dense_keys=options.rows
    )
    for keys in torch.arange(options.rows).split(1 << 20):
        table.write(keys, table.read(keys))
    size = int(options.share * options.rows) * (16 + 4 * (table.width + table.state_width))
    bag = recore.torch.EmbeddingBag(
        table, mode="sum", include_last_offset=True, cache=size if is_cached else None
    )
    recore.torch.Optimizer(bag.cuda(), in_backward=True)
    offsets = torch.arange(0, options.ids + 1, options.bag)

    def train(batches: Sequence[tuple[Tensor, Tensor]]) -> None:
        ahead = recore.torch.Prefetcher(batches, {bag: lambda batch: (batch[1], offsets)})
        for on_gpu, on_host in ahead if is_cached else batches:
            bag(on_host if is_cached else on_gpu, offsets).backward(grads)

    return train, bag


def milliseconds(train: Trainer, batches: Sequence[tuple[Tensor, Tensor]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    train(batches)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / len(batches)


def race(options: argparse.Namespace, rule: str, rounds: list[list[tuple[Tensor, Tensor]]]) -> None:
    grads = torch.randn(options.ids // options.bag, options.width, device="cuda") / 1000
    cached, bag = ours(options, rule, grads, is_cached=True)
    trainers = {
        "recore, cached": cached,
        "recore, no cache": ours(options, rule, grads, is_cached=False)[0],
        "TorchRec, cached": torchrec(options, rule, grads, is_cached=True, looks_ahead=False),
        "TorchRec, cached and pipelined": torchrec(options, rule, grads, is_cached=True, looks_ahead=True),
        "TorchRec, all on the GPU": torchrec(options, rule, grads, is_cached=False, looks_ahead=False),
    }
    for train in trainers.values():
        train(rounds[0])
    before = bag.cache_stats()
    times = [
        {name: milliseconds(train, batches) for name, train in trainers.items()} for batches in rounds[1:]
    ]
    for name in trainers:
        ratio = statistics.median(it[name] / it["recore, cached"] for it in times)
        each = ", ".join(f"{it[name]:.2f}" for it in times)
        print(
            f"| {rule} | {name} | {statistics.median(it[name] for it in times):.2f} ({each}) | {ratio:.2f} |"
        )
    after, steps = bag.cache_stats(), sum(map(len, rounds[1:]))
    step = {name: (after[name] - it) / steps for name, it in before.items() if isinstance(it, int | float)}
    work = ", ".join(
        f"{1e3 * step[it + '_seconds']:.2f} ms to {it}" for it in ("plan", "fetch", "write", "wait")
    )
    print(
        f"A cached step: {step['hits'] / options.ids:.1%} hits, "
        f"{step['fetched_bytes'] / 1e6:.0f} MB fetched, {work}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"rows": 10_000_000, "width": 128, "ids": 1 << 20, "bag": 16, "steps": 40, "rounds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--share", type=float, default=0.2, help="of the rows, that each cache holds")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument(
        "--host-mapped", action="store_true", help="FBGEMM's rows are pinned, and not managed"
    )
    options = parser.parse_args()
    rounds = [batches_of(options, options.steps) for _ in range(options.rounds + 1)]
    print(f"{torch.cuda.get_device_name()}, {len(rounds[0][0][0].unique()):,} distinct ids in a step")
    print("| Optimizer | Table | ms a step | Over recore's cached step |\n| --- | --- | --- | --- |")
    for rule in options.rules:
        race(options, rule, rounds)


if __name__ == "__main__":
    main()
