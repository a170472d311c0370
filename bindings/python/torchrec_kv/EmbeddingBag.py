"""TorchRec's collection of pooled embeddings, with its rows in the store."""

import functools
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import recore
import torch
from recstore._clients import adapt
from recstore._prefetches import PrefetchedRows
from recstore._tensors import TensorInfo
from recstore._tracing import Tracing
from recstore.KVClient import get_kv_client, is_distributed
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor


def _pooling(config: EmbeddingBagConfig) -> str:
    return str(config.pooling.name) if hasattr(config, "pooling") else "SUM"


class RecStoreEmbeddingBagCollection(Tracing):
    """Sums or averages each bag's rows, which start at zero.

    `SparseSGD` trains it, at that optimizer's rate: `lr` is not used.

    With fusion, a key is its id plus its table's number shifted left by `fusion_k`.
    """

    def __init__(
        self,
        embedding_bag_configs: Iterable[Mapping[str, Any] | EmbeddingBagConfig],
        lr: float = 0.01,
        enable_fusion: bool = True,
        fusion_k: int = 30,
        ps_host: str | None = None,
        ps_port: int | None = None,
        kv_client: Any = None,
        initialize_tables: bool = True,
    ) -> None:
        super().__init__()
        self._configs = [
            EmbeddingBagConfig(**it) if isinstance(it, Mapping) else it for it in embedding_bag_configs
        ]
        self._id_limit = 1 << fusion_k if enable_fusion and len(self._configs) > 1 else None
        self._check_configs()
        self.kv_client = get_kv_client() if kv_client is None else kv_client
        if ps_host is not None or ps_port is not None:
            self.kv_client.set_ps_config(ps_host or "", ps_port or 0)
        tensors = [
            TensorInfo(it.name, it.num_embeddings, it.embedding_dim, number * (self._id_limit or 0))
            for number, it in enumerate(self._configs)
        ]
        for group in [tensors] if enable_fusion else [[tensor] for tensor in tensors]:
            adapt(self.kv_client).declare(group, initialize_tables)
        self._tensors = {tensor.name: tensor for tensor in tensors}
        self._averaged = {name for it in self._configs if _pooling(it) == "MEAN" for name in it.feature_names}
        #: With this, RecStore's ranks send each id to the one that owns it. Here each reaches all the rows.
        self.enable_single_node_distributed_fast_path = False
        #: Each feature's table. RecStore's programs know a collection by this name.
        self._config_names = {feature: it.name for it in self._configs for feature in it.feature_names}
        self.feature_keys = list(self._config_names)
        self._is_fused = enable_fusion
        self._fused_handles: deque[tuple[int, float]] = deque()
        self._feature_handles: dict[str, tuple[int, float]] = {}
        self._totals: defaultdict[str, float] = defaultdict(float)

    def _check_configs(self) -> None:
        names = [config.name for config in self._configs]
        features = [feature for config in self._configs for feature in config.feature_names]
        if not names or len(set(names)) < len(names) or len(set(features)) < len(features):
            raise ValueError("a collection needs at least one table, and no name or feature may come twice")
        for config in self._configs:
            if _pooling(config) not in ("SUM", "MEAN"):
                raise ValueError(f"table {config.name!r}: its pooling must be SUM or MEAN")
            if self._id_limit and config.num_embeddings > self._id_limit:
                raise ValueError(f"table {config.name!r} has over 2**fusion_k rows; raise fusion_k")

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def set_fusion(self, enabled: bool) -> None:
        """Whether tables share a read. Rows stay under the keys that they were made with."""
        self._is_fused = enabled

    def _tensor(self, feature: str) -> TensorInfo:
        if feature not in self._config_names:
            raise KeyError(f"no table has the feature {feature!r}")
        return adapt(self.kv_client).locate(self._tensors[self._config_names[feature]])

    def _ids(self, features: KeyedJaggedTensor) -> dict[str, torch.Tensor]:
        """Each feature's, with its table's offset."""
        if features.inverse_indices_or_none() is not None:
            raise ValueError("this collection cannot expand inverse_indices; recore.torch's can")
        ids = features.values().to("cpu", torch.int64)
        if self._id_limit and len(ids) and (ids.min() < 0 or ids.max() >= self._id_limit):
            raise ValueError(
                f"ids from {int(ids.min())} to {int(ids.max())} would reach another table's keys; "
                "raise fusion_k, or make the collection with enable_fusion=False"
            )
        parts = zip(features.keys(), ids.split(features.length_per_key()), strict=True)
        return {feature: part + self._tensor(feature).base for feature, part in parts}

    def issue_fused_prefetch(
        self, features: KeyedJaggedTensor, *, record_handle: bool = True
    ) -> int | tuple[int, int, float, torch.Tensor, torch.Tensor]:
        """Starts reading a batch's rows.

        Unless it records the handle, it returns the arguments for setting it.
        """
        keys = torch.cat([self._tensor(feature).keys(ids) for feature, ids in self._ids(features).items()])
        distinct, inverse = keys.unique(return_inverse=True)
        handle = adapt(self.kv_client).prefetches.start(distinct)
        if not record_handle:
            return handle, len(keys), time.time(), distinct, inverse
        self.set_fused_prefetch_handle(handle, len(keys))
        return handle

    def set_fused_prefetch_handle(
        self,
        handle: int,
        num_ids: int | None = None,
        issue_ts: float | None = None,
        *unused: Any,
        **more: Any,
    ) -> None:
        """Queues a handle. Each forward pass takes the oldest."""
        self._fused_handles.append((handle, issue_ts or time.time()))
        self._totals["ids"] += num_ids or 0

    def set_prefetch_handles(self, handles: Mapping[str, Any]) -> None:
        """Gives the next forward pass a handle for each feature. An empty mapping drops all handles."""
        new = {name: it[0] if isinstance(it, tuple) else it for name, it in handles.items()}
        dropped = [handle for handle, _ in self._feature_handles.values() if handle not in new.values()]
        while self._fused_handles and not handles:
            dropped.append(self._fused_handles.popleft()[0])
        self._feature_handles = {name: (handle, time.time()) for name, handle in new.items()}
        adapt(self.kv_client).prefetches.take(dropped, self._widest())

    def _widest(self) -> int:
        return max(int(config.embedding_dim) for config in self._configs)

    def _take_prefetched(self) -> PrefetchedRows:
        handles, self._feature_handles = list(self._feature_handles.values()), {}
        if self._fused_handles:
            handles.append(self._fused_handles.popleft())
        start = time.time()
        prefetched = adapt(self.kv_client).prefetches.take([handle for handle, _ in handles], self._widest())
        if handles:
            self._totals["batches"] += 1
            self._totals["waiting"] += time.time() - start
            self._totals["ahead"] += start - min(issued for _, issued in handles)
        return prefetched

    def report_prefetch_stats(self, reset: bool = True) -> dict[str, float]:
        totals, batches = self._totals, self._totals["batches"]
        if reset:
            self._totals = defaultdict(float)
        return {
            "batches_prefetched": int(batches),
            "avg_wait_ms": 1e3 * totals["waiting"] / (batches or 1),
            "avg_issue_to_wait_ms": 1e3 * totals["ahead"] / (batches or 1),
            "total_prefetched_ids": int(totals["ids"]),
            "embeddings_per_sec_during_wait": totals["ids"] / totals["waiting"] if totals["waiting"] else 0.0,
        }

    def _check_rows_are_shared(self) -> None:
        has_peers = is_distributed() and torch.distributed.get_world_size() > 1
        is_local = self.kv_client is get_kv_client() and self.kv_client.current_ps_backend() == "hierkv"
        if has_peers and is_local and "shards" not in recore.find().stats():
            raise RuntimeError(
                "with the backend hierkv, each rank would train rows of its own; start `recore serve` with a "
                "recstore_config.json whose ps_type is LOCAL_SHM, or use recore.torch.distributed"
            )

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        if self.enable_single_node_distributed_fast_path:
            self._check_rows_are_shared()
        ids, prefetched, device = self._ids(features), self._take_prefetched(), features.values().device
        lengths = dict(zip(ids, features.lengths().view(len(ids), features.stride()), strict=True))
        groups = defaultdict(list)
        for feature in ids:
            tensor = self._tensor(feature)
            groups[(tensor.salt, tensor.width) if self._is_fused else tensor.name].append(feature)
        pooled: dict[str, torch.Tensor] = {}
        for group in groups.values():
            # The first table of those that share a read names their updates.
            tensor = self._tensor(min(group, key=self.feature_keys.index))
            distinct, inverse = torch.cat([ids[feature] for feature in group]).unique(return_inverse=True)
            read = functools.partial(adapt(self.kv_client).read, tensor)
            rows = prefetched.read(tensor.keys(distinct), tensor.width, read).to(device)
            sizes = torch.cat([lengths[feature] for feature in group]).long()
            bags = torch.nn.functional.embedding_bag(
                inverse.to(device),
                self._traced(tensor.name, distinct, rows),
                sizes.cumsum(0) - sizes,
                mode="sum",
            )
            pooled |= dict(zip(group, bags.view(len(group), features.stride(), tensor.width), strict=True))
        for feature in self._averaged & set(ids):
            pooled[feature] = pooled[feature] / lengths[feature].clamp(min=1).unsqueeze(1)
        columns = [pooled[feature] for feature in ids]
        return KeyedTensor(list(ids), [block.shape[1] for block in columns], torch.cat(columns, 1))
