"""TorchRec's own DLRM, over recore's tables or TorchRec's."""

import os
import time
from abc import ABC, abstractmethod

import numpy as np
import recore
import recore.torch
import torch
import torchrec
from numpy.typing import NDArray
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel
from torchrec.models.dlrm import DLRM
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from . import ranks
from .batches import COUNTS, IDS, DataError, Samples
from .metrics import Metrics
from .settings import Settings

FEATURES = [f"C{n + 1}" for n in range(IDS)]

#: Large enough that rounding noise in a gradient near zero does not become a full step.
EPS = 1e-4


def jagged(ids: NDArray[np.int64], device: torch.device | str = "cpu") -> torchrec.KeyedJaggedTensor:
    """recore gives its rows on the device of the ids. The lengths stay on the host, which needs them."""
    values = torch.from_numpy(ids.T.flatten()).to(device)
    return torchrec.KeyedJaggedTensor(FEATURES, values, lengths=torch.ones(len(values), dtype=torch.int32))


def _configs(settings: Settings) -> list[torchrec.EmbeddingBagConfig]:
    return [
        torchrec.EmbeddingBagConfig(
            settings.torchrec_rows, settings.embedding_dim, name, feature_names=[name]
        )
        for name in FEATURES
    ]


def _recore_tables(
    settings: Settings, store: recore.Store, cache: str | None = None
) -> recore.torch.EmbeddingBagCollection:
    inits = {
        name: recore.Uniform(-0.05, 0.05, seed=(settings.seed * IDS + n) % 2**64)
        for n, name in enumerate(FEATURES)
    }
    optimizer = recore.RowWiseAdagrad(settings.learning_rate, eps=EPS)
    return recore.torch.EmbeddingBagCollection(
        _configs(settings), optimizer=optimizer, init=inits, store=store, cache=cache
    )


def device_of(settings: Settings) -> torch.device:
    """Under torchrun, plain "cuda" is a GPU for each of a host's ranks."""
    is_spread = settings.device == "cuda" and ranks.SIZE > 1
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if is_spread else settings.device)
    count = torch.cuda.device_count
    if device.type == "cuda" and (device.index or 0) >= count():
        raise DataError(f"there is no {device}: PyTorch finds {count()} GPUs; try --device cpu")
    return device


class Trainer(ABC):
    def __init__(self, tables: torch.nn.Module, settings: Settings) -> None:
        self.device = device_of(settings)
        torch.manual_seed(settings.seed % 2**64)
        dense_layers, over_layers = [64, settings.embedding_dim], [128, 64, 1]
        self.model = DLRM(tables, COUNTS, dense_layers, over_layers)
        for layers in (self.model.dense_arch, self.model.inter_arch, self.model.over_arch):
            layers.to(self.device)
        self._forward = DistributedDataParallel(self.model) if ranks.SIZE > 1 else self.model
        dense = [
            weight for name, weight in self.model.named_parameters() if not name.startswith("sparse_arch")
        ]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Adagrad(dense, settings.learning_rate, eps=EPS)
        ]

    @abstractmethod
    def features(self, batch: Samples) -> torchrec.KeyedJaggedTensor:
        """The ids, as its tables take them."""

    @abstractmethod
    def summary(self) -> str:
        """What the tables hold."""

    def run(self, whole: Samples, train: bool, metrics: Metrics) -> float:
        """Returns the loss of this rank's share, which may be empty. Only the model's own work is timed."""
        batch = ranks.share(whole)
        features, labels = self.features(batch), torch.from_numpy(batch.labels)
        start = time.perf_counter()
        with torch.set_grad_enabled(train):
            logits = self._forward(torch.from_numpy(batch.dense).to(self.device), features).squeeze(1)
            total = binary_cross_entropy_with_logits(logits, labels.to(self.device), reduction="sum")
        if not total.isfinite():
            raise DataError("the loss is no longer finite; lower learning_rate")
        if train:
            # The mean of the ranks' gradients is then the whole batch's, even if their shares are uneven.
            (total * ranks.SIZE / whole.size).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        loss = total.item() / max(batch.size, 1)
        metrics.add(logits.cpu(), labels, loss, time.perf_counter() - start)
        return loss


class RecoreTrainer(Trainer):
    """The raw ids are the keys."""

    def __init__(self, settings: Settings, store: recore.Store) -> None:
        self.store = store
        self.tables = _recore_tables(settings, self.store, settings.cache or None)
        if settings.cache:  # Its results are then on the GPU, though its ids stay on the host.
            self.tables.to(device_of(settings))
        super().__init__(self.tables, settings)
        self._ids_device = torch.device("cpu") if settings.cache else self.device
        self.optimizers.append(recore.torch.Optimizer(self.model))

    def features(self, batch: Samples) -> torchrec.KeyedJaggedTensor:
        return jagged(batch.ids, self._ids_device)

    def summary(self) -> str:
        stats = self.store.stats()
        parts = [f"{stats['rows']:,} rows in {stats['bytes'] / 2**20:.1f} MiB"]
        if self.store.path:
            parts.append(f"{stats['disk_bytes'] / 2**20:.1f} MiB on disk")
        if stats["memory"] and (lookups := stats.get("hits", 0) + stats.get("misses", 0)):
            parts.append(f"hit rate {stats['hits'] / lookups:.1%}")
        for cache in stats.get("caches", []):
            parts.append(
                f"{cache['hit_rate']:.1%} found on the GPU, {cache['wait_seconds']:.1f} s of waiting"
            )
        return ", ".join(parts)


class TorchRecTrainer(Trainer):
    """Its fused tables need row numbers. Each new id gets the next row, set to recore's initial values."""

    def __init__(self, settings: Settings) -> None:
        options = {"lr": settings.learning_rate, "eps": EPS}
        self.tables = FusedEmbeddingBagCollection(_configs(settings), torchrec.optim.RowWiseAdagrad, options)
        super().__init__(self.tables, settings)
        if self.device.type != "cpu":
            # They stay on the host, as recore's do, and only their pooled rows move.
            self.model.sparse_arch.register_forward_hook(lambda _, __, pooled: pooled.to(self.device))
        self._untrained = _recore_tables(settings, recore.open())
        self._capacity = settings.torchrec_rows
        self._rows: list[dict[int, int]] = [{} for _ in FEATURES]
        self._has_overflowed = False

    def _row_numbers(self, name: str, rows: dict[int, int], ids: list[int]) -> list[int]:
        first, new = len(rows), [key for key in dict.fromkeys(ids) if key not in rows]
        fitting = new[: self._capacity - first]
        self._has_overflowed |= len(fitting) < len(new)
        rows.update(zip(fitting, range(first, first + len(fitting)), strict=True))
        initial = torch.from_numpy(self._untrained.table(name).read(fitting))
        self.tables.embedding_bags[name].weight.data[first : len(rows)] = initial
        return [rows.get(key, key % self._capacity) for key in ids]

    def features(self, batch: Samples) -> torchrec.KeyedJaggedTensor:
        return jagged(np.array(list(map(self._row_numbers, FEATURES, self._rows, batch.ids.T.tolist()))).T)

    def summary(self) -> str:
        full = "; some filled up, so ids share rows (raise --torchrec-rows)" if self._has_overflowed else ""
        return f"{IDS} tables of {self._capacity:,} rows{full}"
