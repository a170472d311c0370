"""Sharders for TorchRec's `DistributedModelParallel` that move tables of its own collections into a store."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torchrec
from torch import Tensor, nn
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyAwaitable, ShardedModule
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import recore

from .._nn.prefetch import lookup_ahead
from .._optim.optimizer import Optimizer
from .._parallel.replicas import replicate
from . import collections


class _Merged(LazyAwaitable):  # type: ignore[misc]
    def __init__(self, merge: Callable[[], Any]) -> None:
        super().__init__()
        self._merge = merge

    def _wait_impl(self) -> Any:
        return self._merge()


class _NoTables(ShardedModule, FusedOptimizerModule):  # type: ignore[misc]
    """Stands in for TorchRec's part of a collection when the store has all its tables."""

    def __init__(self, module: nn.Module, attribute: str) -> None:
        super().__init__()
        self._type = type(module)
        self.add_module(attribute, nn.ModuleDict())

    def create_context(self) -> Any:
        return embeddingbag.EmbeddingBagCollectionContext()

    def input_dist(self, ctx: Any, features: Any) -> Any:
        return KJTListSplitsAwaitable([], ctx)

    def compute(self, ctx: Any, dist_input: Any) -> None:
        return None

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return None

    @property
    def fused_optimizer(self) -> Any:
        return CombinedOptimizer([])

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._type


class _WithStore(ShardedModule):  # type: ignore[misc]
    """Adds the store's tables to a sharded collection, under the names that its own would have."""

    def add_tables(self, ours: Any, attribute: str, configs: Sequence[Any]) -> None:
        object.__setattr__(self, "_ours", ours)  # Its layers are this module's children, but it is not.
        getattr(self, attribute).update(ours._tables)
        weights = {f"{attribute}.{name}.weight": layer.weight for name, layer in ours._tables.items()}
        self._our_optimizer = KeyedOptimizerWrapper(weights, lambda all: Optimizer(all, in_backward=True))
        for weight in weights.values():
            weight.table_state.shows_grad, weight._in_backward_optimizers = False, [EmptyFusedOptimizer()]

        # A feature's name in the result depends on which other tables look it up.
        groups = [[it for it in configs if (it.name in ours._tables) == is_ours] for is_ours in (False, True)]
        sources = {
            config.name: [(side, name) for name in names]
            for side, group in enumerate(groups)
            for config, names in zip(group, get_embedding_names_by_table(group), strict=True)
        }
        self._sources = {
            name: source
            for config, names in zip(configs, get_embedding_names_by_table(list(configs)), strict=True)
            for name, source in zip(names, sources[config.name], strict=True)
        }

    def cache_stats(self) -> Any:
        """As that of recore's collections."""
        return self._ours.cache_stats()

    def input_dist(self, ctx: Any, features: Any) -> Any:
        """A pipeline calls this a batch ahead."""
        ctx.our_features = features
        if getattr(self, "_free_features_storage_early", False):
            ctx.our_features = features.permute(list(range(len(features.keys()))))
        if self.is_pipelined:
            lookup, ctx.our_host_copies = lookup_ahead(self._ours, ctx.our_features)
            lookup.prefetch()
        return super().input_dist(ctx, features)

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return self._add_ours(ctx, super().output_dist(ctx, output))

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return self._add_ours(ctx, super().compute_and_output_dist(ctx, input))

    def _add_ours(self, ctx: Any, theirs: Any) -> Any:
        """The lookup runs while TorchRec's results travel."""
        if isinstance(theirs, _Merged):
            return theirs
        self._ours.training, self._ours._host_copies = self.training, getattr(ctx, "our_host_copies", None)
        ours = self._ours(ctx.our_features)
        return _Merged(lambda: ours if theirs is None else self._merge([theirs.wait(), ours]))

    def _merge(self, sides: list[Any]) -> Any:
        parts = {name: sides[side][source] for name, (side, source) in self._sources.items()}
        if isinstance(sides[1], dict):
            return parts
        return torchrec.KeyedTensor.from_tensor_list(list(parts), list(parts.values()))

    @property
    def fused_optimizer(self) -> Any:
        return CombinedOptimizer([super().fused_optimizer, self._our_optimizer])


class _OnlyStore(_WithStore, _NoTables):
    pass


class _ShardedBags(_WithStore, embeddingbag.ShardedEmbeddingBagCollection):  # type: ignore[misc]
    pass


class _ShardedRows(_WithStore, embedding.ShardedEmbeddingCollection):  # type: ignore[misc]
    pass


class _Sharder:
    """Goes before TorchRec's sharder, which gets the other tables."""

    fused_params: dict[str, Any] | None

    #: The names of a collection's layers, and of its method that gives their configs.
    _attribute: ClassVar[str]
    _configs: ClassVar[str]
    _sharded: ClassVar[type[_WithStore]]

    def __init__(
        self,
        store: recore.Store | None = None,
        tables: Iterable[str] | None = None,
        *,
        fused_params: dict[str, Any] | None = None,
        qcomm_codecs_registry: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(fused_params, qcomm_codecs_registry)  # type: ignore[call-arg]
        self._store, self._settings = store, settings
        self._chosen = None if tables is None else {tables} if isinstance(tables, str) else set(tables)
        self._planned: set[str] = set()

    def __deepcopy__(self, memo: Any) -> _Sharder:
        """A planner may copy its sharders, which a store cannot be."""
        return copy.copy(self)

    @abstractmethod
    def _collection(self, module: Any, configs: list[Any], is_ours: bool, **options: Any) -> Any:
        """Of those of the module's tables."""

    def _is_ours(self, table: str) -> bool:
        return self._chosen is None or table in self._chosen

    def shardable_parameters(self, module: nn.Module) -> dict[str, nn.Parameter]:
        """The store's tables take none of the planner's memory, and where it places them does not matter."""
        parameters: dict[str, nn.Parameter] = super().shardable_parameters(module)  # type: ignore[misc]
        self._planned.update(parameters)
        return {
            name: nn.Parameter(it.new_empty(1, it.shape[1], device="meta")) if self._is_ours(name) else it
            for name, it in parameters.items()
        }

    def shard(
        self, module: Any, params: Mapping[str, Any], env: Any, device: Any = None, module_fqn: Any = None
    ) -> Any:
        if self._planned and (unknown := (self._chosen or set()) - self._planned):
            raise recore.InvalidArgumentError(
                f"the model has no tables {sorted(unknown)}; it has {sorted(self._planned)}"
            )
        configs, layers = list(getattr(module, self._configs)()), getattr(module, self._attribute)
        taken, left = ([it for it in configs if self._is_ours(it.name) == side] for side in (True, False))
        if not taken:
            return super().shard(module, params, env, device, module_fqn)  # type: ignore[misc]

        rules = self._settings.get("optimizer") or {
            it.name: _fused_rule(it.name, layers[it.name].weight, self.fused_params) for it in taken
        }
        ours = self._collection(
            module, taken, True, **{**self._settings, "store": self._store, "optimizer": rules}
        )
        ours.to(device)
        replicate([it._table_state for it in ours._tables.values()], env.process_group, device, copies=False)
        if left:
            rest = self._collection(module, left, False, device=torch.device("meta"))
            getattr(rest, self._attribute).update({it.name: layers[it.name] for it in left})
            rest._device = module.device
            plan = type(params)({it.name: params[it.name] for it in left})  # type: ignore[call-arg]
            sharded = super().shard(rest, plan, env, device, module_fqn)  # type: ignore[misc]
            sharded.__class__ = self._sharded
        else:
            sharded = _OnlyStore(module, self._attribute)
        sharded.add_tables(ours, self._attribute, configs)
        return sharded


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):  # type: ignore[misc]
    """As TorchRec's, but some of a collection's tables go to a store.

    Like the others, they take their step inside backward, by the optimizer that `apply_optimizer_in_backward`
    or `fused_params` names, and are part of the model's `fused_optimizer`.

    Args:
        store: With several ranks, one from `recore.torch.distributed`.
        tables: The names of those that go there; all unless given.
        settings: As for `recore.torch.EmbeddingBagCollection`. With `optimizer`, they use that rule.
    """

    _attribute, _configs, _sharded = "embedding_bags", "embedding_bag_configs", _ShardedBags

    def _collection(self, module: Any, configs: list[Any], is_ours: bool, **options: Any) -> Any:
        return (collections if is_ours else torchrec).EmbeddingBagCollection(
            configs, module.is_weighted(), **options
        )


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):  # type: ignore[misc]
    """As `EmbeddingBagCollectionSharder`, for an `EmbeddingCollection`."""

    _attribute, _configs, _sharded = "embeddings", "embedding_configs", _ShardedRows

    def _collection(self, module: Any, configs: list[Any], is_ours: bool, **options: Any) -> Any:
        kind = (collections if is_ours else torchrec).EmbeddingCollection
        return kind(configs, need_indices=module.need_indices(), **options)


#: FBGEMM's settings that would change a step, and that no rule here follows.
_UNMATCHED = (
    "gradient_clipping",
    "max_norm",
    "counter_based_regularization",
    "global_weight_decay",
    "maximize",
)


def _fused_rule(table: str, weight: Tensor, fused_params: dict[str, Any] | None) -> recore.Optimizer:
    """The rule that FBGEMM would have used. `apply_optimizer_in_backward` overrides `fused_params`."""
    given = dict(fused_params or {})
    if classes := getattr(weight, "_optimizer_classes", None):
        given |= {**weight._optimizer_kwargs[0], "optimizer": optimizer_type_to_emb_opt_type(classes[0])}  # type: ignore[attr-defined]
    kind = str(given.get("optimizer") or "exact_sgd")
    lr, eps = given.get("lr", given.get("learning_rate", 0.01)), given.get("eps", 1e-8)
    decay = given.get("weight_decay", 0.0)
    betas = given.get("betas", (given.get("beta1", 0.9), given.get("beta2", 0.999)))
    rules = {
        "sgd": recore.SGD(lr),
        "exact_sgd": recore.SGD(lr),
        "exact_adagrad": recore.Adagrad(lr, eps=eps),
        "exact_row_wise_adagrad": recore.RowWiseAdagrad(lr, eps=eps),
        "adam": recore.Adam(lr, tuple(betas), eps, decay, decoupled_weight_decay=True, corrected_eps=True),
    }
    unmatched = [name for name in _UNMATCHED if given.get(name)]
    unmatched += ["weight_decay"] if decay and kind != "adam" else []
    if kind not in rules or unmatched:
        raise recore.InvalidArgumentError(
            f"no optimizer for table {table!r} matches FBGEMM's {unmatched[0] if unmatched else kind}; "
            "give the sharder one, such as optimizer=recore.RowWiseAdagrad(lr=0.01)"
        )
    return rules[kind]
