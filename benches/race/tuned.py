"""Whole jobs, each beside its peer's fastest path."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import recore
import recore.torch
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from . import collection, lookups
from .common import BAG, BATCH, KINDS_OF_IDS, Entrant, Ids, fill, filled, heading, line, race, sampler, versus

WIDTH, RATE = 64, 0.01
OFFSETS = torch.arange(0, BATCH + 1, BAG)
#: The samples and the width of a step on many tables.
SHAPES = (256, 16), (4096, 64)
#: Calls in a turn. PyTorch's threads spin for some milliseconds after theirs, which slows the next entrant.
BURST = 5

Entrants = Mapping[str, Entrant]


def _compare(
    job: str, threads: int, ours: Entrants, peers: Entrants, rows: int, keys: int, rounds: int
) -> None:
    """The fastest peer counts."""
    rates = [
        race({**ours, **peers}, sampler(kind, rows, keys), rounds, BURST) for kind in ("uniform", "zipf")
    ]
    peer = max(peers, key=rates[0].__getitem__)
    line(job, threads, peer, *(versus(rate[kind], rate[peer]) for kind in ours for rate in rates))


def _pooling(table: recore.Table, kind: str) -> Entrant:
    return lambda rows: partial(table.pool, KINDS_OF_IDS[kind](rows), OFFSETS.numpy())


def _training(table: recore.Table, kind: str) -> Entrant:
    offsets, grads = OFFSETS.numpy(), np.random.default_rng(0).standard_normal((BATCH // BAG, WIDTH), "f")

    def train(keys: Ids) -> None:
        table.pool(keys, offsets)
        table.update(keys, grads, offsets)

    return lambda rows: partial(train, KINDS_OF_IDS[kind](rows))


def _embedding_bag(weights: torch.Tensor) -> Entrant:
    pool = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    return lambda ids: partial(pool, torch.from_numpy(ids), weights, OFFSETS)


def _quantized(rows: int) -> Entrant:
    weights = torch.ops.quantized.embedding_bag_byte_prepack(torch.rand(rows, WIDTH))
    pool = partial(torch.ops.quantized.embedding_bag_byte_rowwise_offsets, include_last_offset=True)
    return lambda ids: partial(pool, weights, torch.from_numpy(ids), OFFSETS)


def _inference(rows: int, kind: Any) -> Entrant:
    spec = ("t", rows, WIDTH, kind, EmbeddingLocation.HOST)
    bags = IntNBitTableBatchedEmbeddingBagsCodegen([spec], device="cpu", output_dtype=SparseType.FP32)
    bags.initialize_weights()
    # Random bytes would be denormal or NaN, which are slow.
    bags.weights_host.fill_(0x3C)
    return lambda ids: partial(bags, torch.from_numpy(ids).int(), OFFSETS.int())


def _one_table(rows: int, threads: int, rounds: int) -> None:
    fbgemm = lookups.new_fbgemm(rows, WIDTH, EmbOptimType.EXACT_SGD)
    with recore.open(threads=threads) as store:
        tables = {kind: filled(store, kind, rows, WIDTH, optimizer=recore.SGD(RATE)) for kind in KINDS_OF_IDS}
        works, _ = lookups.entrants_of(tables["hashed"], fbgemm, BATCH)
        ours = {kind: _training(table, kind) for kind, table in tables.items()}
        _compare("Pooled read and SGD", threads, ours, {"FBGEMM": works["fbgemm train"]}, rows, BATCH, rounds)
        ours = {kind: _pooling(table, kind) for kind, table in tables.items()}
        bag = _embedding_bag(fbgemm.split_embedding_weights()[0])
        peers = {"FBGEMM": works["fbgemm pool"], "`embedding_bag`": bag}
        _compare("Pooled read", threads, ours, peers, rows, BATCH, rounds)


def _narrow_rows(rows: int, rounds: int) -> None:
    # PyTorch's operators call FBGEMM's kernels too. Its own module may fall back to a slower one.
    peers: dict[str, Callable[[], Entrants]] = {
        "f16": lambda: {
            "`embedding_bag`": _embedding_bag(torch.ones(rows, WIDTH, dtype=torch.float16)),
            "FBGEMM": _inference(rows, SparseType.FP16),
        },
        "int8": lambda: {
            "`embedding_bag_byte`": _quantized(rows),
            "FBGEMM": _inference(rows, SparseType.INT8),
        },
    }
    for dtype, make in peers.items():
        with recore.open(threads=1) as store:
            ours = {
                kind: _pooling(filled(store, kind, rows, WIDTH, dtype=dtype), kind) for kind in KINDS_OF_IDS
            }
            _compare(f"Pooled read, {dtype}", 1, ours, make(), rows, BATCH, rounds)


def _many_tables(rows: int, samples: int, width: int, threads: int, rounds: int) -> None:
    configs, ours = collection.configs_of(rows, width), {}
    for kind, to_keys in KINDS_OF_IDS.items():
        store = recore.open(threads=threads)
        module = recore.torch.EmbeddingBagCollection(configs, optimizer=recore.SGD(RATE), store=store)
        for config in configs:
            fill(module.table(config.name), rows, to_keys)
        ours[kind] = collection.entrant(module, recore.torch.Optimizer(module).step, to_keys, samples, width)
    theirs = FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": RATE})
    peers = {"TorchRec": collection.entrant(theirs, lambda: None, np.asarray, samples, width)}
    job = f"SGD on {len(configs)} tables, {samples:,} x {width}"
    _compare(job, threads, ours, peers, rows, len(configs) * samples, rounds * 4096 // samples)


def run(rows: int, rounds: int) -> None:
    columns = [f"{kind.title()}, {keys}" for kind in KINDS_OF_IDS for keys in ("uniform", "Zipf")]
    heading(f"Beside tuned peers, on {rows:,} rows", "Work", "Threads", "The fastest peer", *columns)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        _one_table(rows, threads, rounds)
        if threads == 1:
            _narrow_rows(rows, rounds)
        for samples, width in SHAPES:
            _many_tables(max(1, rows // collection.TABLES), samples, width, threads, rounds)
