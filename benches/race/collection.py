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


def _entrant(
    module: torch.nn.Module, step: Callable[[], Any], to_ids: Callable[[Ids], Ids], names: list[str]
) -> Entrant:
    lengths, grads = torch.ones(TABLES * SAMPLES, dtype=torch.int32), torch.randn(SAMPLES, TABLES * WIDTH)

    def train(features: Any) -> None:
        module(features).values().backward(grads)
        step()

    return lambda rows: partial(
        train, torchrec.KeyedJaggedTensor(names, torch.from_numpy(to_ids(rows)), lengths=lengths)
    )


def _ours(configs: list[Any], threads: int, in_backward: bool) -> Entrant:
    store = recore.open(threads=threads)
    module = recore.torch.EmbeddingBagCollection(configs, optimizer=recore.RowWiseAdagrad(), store=store)
    for config in configs:
        fill(module.table(config.name), config.num_embeddings)
    optimizer = recore.torch.Optimizer(module, in_backward=in_backward)
    return _entrant(module, optimizer.step, scatter, [config.name for config in configs])


def run(rows: int, rounds: int) -> None:
    rows //= TABLES
    names = [f"f{n}" for n in range(TABLES)]
    configs = [torchrec.EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name in names]
    peer = FusedEmbeddingBagCollection(configs, torchrec.optim.RowWiseAdagrad, {"lr": 0.01})
    heading(
        f"{TABLES} tables of {rows:,} rows, {SAMPLES:,} samples, a whole step (M keys/s, recore / TorchRec)",
        "Keys",
        "Threads",
        "Optimizer.step",
        "in_backward=True",
    )
    for threads in (1, 2):
        torch.set_num_threads(threads)
        entrants = {
            "step": _ours(configs, threads, in_backward=False),
            "in backward": _ours(configs, threads, in_backward=True),
            "peer": _entrant(peer, lambda: None, lambda ids: ids, names),
        }
        for distribution in ("uniform", "zipf"):
            rate = race(entrants, sampler(distribution, rows, TABLES * SAMPLES), rounds)
            line(
                distribution,
                threads,
                versus(rate["step"], rate["peer"]),
                versus(rate["in backward"], rate["peer"]),
            )
        del entrants
