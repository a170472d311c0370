"""A DLRM's sparse step through PyTorch, against TorchRec's fused collection."""

from collections.abc import Callable
from functools import partial
from typing import Any

import recore
import recore.torch
import torch
import torchrec
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from .common import Entrant, Ids, fill, heading, line, race, sampler, scatter, versus

TABLES, SAMPLES, WIDTH = 26, 4096, 64
NAMES = [f"f{number}" for number in range(TABLES)]
WAYS = ("A stock optimizer", "recore.torch.Optimizer", "in_backward=True")


def configs_of(rows: int, width: int) -> list[Any]:
    return [torchrec.EmbeddingBagConfig(rows, width, name, feature_names=[name]) for name in NAMES]


def entrant(
    module: torch.nn.Module, step: Callable[[], Any], to_ids: Callable[[Ids], Ids], samples: int, width: int
) -> Entrant:
    lengths, grads = torch.ones(TABLES * samples, dtype=torch.int32), torch.randn(samples, TABLES * width)

    def train(features: Any) -> None:
        module(features).values().backward(grads)
        step()

    return lambda rows: partial(
        train, torchrec.KeyedJaggedTensor(NAMES, torch.from_numpy(to_ids(rows)), lengths=lengths)
    )


def _ours(configs: list[Any], threads: int, way: str) -> Entrant:
    store, rule = recore.open(threads=threads), recore.RowWiseAdagrad()
    module = recore.torch.EmbeddingBagCollection(configs, optimizer=rule, store=store)
    for config in configs:
        fill(module.table(config.name), config.num_embeddings)
    if way != WAYS[0]:
        ours = recore.torch.Optimizer(module, in_backward=way == WAYS[2])
        return entrant(module, ours.step, scatter, SAMPLES, WIDTH)
    for name in NAMES:
        module.table(name).configure(optimizer=None)
    optimizer = torchrec.optim.RowWiseAdagrad(module.parameters(), rule.lr)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return entrant(module, step, scatter, SAMPLES, WIDTH)


def run(rows: int, rounds: int) -> None:
    rows //= TABLES
    configs = configs_of(rows, WIDTH)
    peer = FusedEmbeddingBagCollection(configs, torchrec.optim.RowWiseAdagrad, {"lr": 0.01})
    heading(
        f"{TABLES} tables of {rows:,} rows, {SAMPLES:,} samples, a whole step (M keys/s, recore / TorchRec)",
        "Keys",
        "Threads",
        *WAYS,
    )
    for threads in (1, 2):
        torch.set_num_threads(threads)
        entrants = {
            **{way: _ours(configs, threads, way) for way in WAYS},
            "peer": entrant(peer, lambda: None, lambda ids: ids, SAMPLES, WIDTH),
        }
        for distribution in ("uniform", "zipf"):
            rate = race(entrants, sampler(distribution, rows, TABLES * SAMPLES), rounds)
            line(distribution, threads, *(versus(rate[way], rate["peer"]) for way in WAYS))
        del entrants
