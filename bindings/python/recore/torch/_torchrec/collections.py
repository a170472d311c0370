"""TorchRec's collections, on recore."""

import hashlib
import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import recore
from recore import _arguments as arguments
from recore._call import POOLINGS, Missing

from .._autograd.lookups import Parts, Pool, Read, as_keys, as_weights
from .._nn.base import LOOKED_AHEAD, LookupModule, TableModule, padding_key
from .._nn.embedding import Embedding, EmbeddingBag
from .._parameter.weight import Weight
from .._tables.cache import CacheOption, DeviceCache
from .._tables.factory import given_settings, open_table
from .._tables.table_state import TableState

try:
    from torchrec import EmbeddingBagConfig, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor, KeyedTensor
except ModuleNotFoundError as cause:
    raise ImportError(
        f"recore.torch's collections take TorchRec's configs, so they need it: {cause}"
    ) from None


_DTYPES = {"FP32": "f32", "FP16": "f16", "BF16": "bf16", "INT8": "int8"}


class _InitialRows(Weight):
    """Takes only the changes that can be made to each row by itself."""

    def _view(self, like: Tensor, key: int | None) -> Any:
        return _InitialRows(self.table_state, like, key)

    def _read(self, *_: Any) -> Any:
        raise recore.InvalidArgumentError(
            f"table {self.table.name!r} has an init_fn that needs a whole matrix; pass init= instead"
        )

    _copy = _write = _look_up = _read  # type: ignore[assignment]


def _init_of(config: Any) -> recore.Init:
    """What the config's `init_fn` makes of the rows that `nn.Embedding` starts with."""
    start = recore.Normal(seed=0)
    table = recore.open(threads=1).create_table(config.name, config.embedding_dim, init=start)
    state = TableState(table, is_private=True)
    state.size = min(config.num_embeddings, 2**60 // config.embedding_dim)
    with torch.no_grad():
        config.init_fn(_InitialRows(state))
    init = table.init
    return replace(init, seed=None) if isinstance(init, recore.Normal) and init.seed == start.seed else init


def _for_table(what: str, setting: Any, name: str) -> Any:
    if not isinstance(setting, Mapping):
        return setting
    if name not in setting:
        raise recore.InvalidArgumentError(f"{what} has no entry for table {name!r}")
    return setting[name]


def _settings_for(config: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    if config.data_type.value not in _DTYPES:
        raise recore.InvalidArgumentError(
            f"table {config.name!r} is {config.data_type}; only {', '.join(_DTYPES)} are supported"
        )
    given = given_settings({what: _for_table(what, value, config.name) for what, value in settings.items()})
    return {"dtype": _DTYPES[config.data_type.value], **given}


def _own_seed(init: recore.Init, name: str) -> recore.Init:
    """One seed for all tables would give an id the same row in each."""
    if (seed := getattr(init, "seed", None)) is None:
        return init
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    return replace(init, seed=int.from_bytes(digest, "little"))  # type: ignore[call-arg]


def _tables_for(
    configs: Sequence[Any], store: recore.Store, settings: Mapping[str, Any]
) -> dict[str, recore.Table]:
    """A refusal leaves no new table behind, since a store with a path would keep it."""
    before, tables = store.tables(), {}
    try:
        for config in configs:
            name, given = config.name, _settings_for(config, settings)
            is_shared = len(configs) > 1 and isinstance(settings.get("init"), recore.Init)
            if is_shared and not (name in before and store.table(name).init == given["init"]):
                given["init"] = _own_seed(given["init"], name)
            tables[name] = open_table(store, name, config.embedding_dim, given, partial(_init_of, config))
    except recore.Error:
        for name in {config.name for config in configs} & (set(store.tables()) - set(before)):
            store.drop_table(name)
        raise
    return tables


class _Prepared(NamedTuple):
    """What a collection's eager lookups share, until one of its tables is replaced."""

    states: list[TableState]
    widths: list[int]


class _Collection(LookupModule):
    _FORCE_STATE_DICT_LOAD = True

    _prepared: _Prepared | None = None

    def __init__(
        self,
        configs: Sequence[Any],
        device: Any,
        *,
        store: recore.Store | None = None,
        padding_idx: int | None = None,
        missing: Missing = "initial",
        cache: CacheOption | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if device is not None and torch.device(device).type not in ("cpu", "cuda", "meta"):
            raise recore.InvalidArgumentError(f"recore's inputs are on the CPU or a GPU, not {device}")
        names = [config.name for config in configs]
        if not names or len(set(names)) < len(names):
            raise recore.InvalidArgumentError(
                f"a collection needs one or more tables with different names; got {names}"
            )
        self.padding_idx = padding_key(padding_idx)
        self.missing = arguments.choice("missing", missing, "initial", "zeros")  # type: ignore[assignment]
        self._configs, shared_cache = list(configs), None if cache is None else DeviceCache(cache)
        tables = _tables_for(configs, recore.open() if store is None else store, settings)
        self._tables: dict[str, TableModule] = {it.name: self._layer(it, tables[it.name]) for it in configs}
        for layer in self._tables.values():
            layer._table_state.is_private = store is None
            if shared_cache is not None:
                layer._table_state.set_cache(shared_cache)
            if device is not None:
                layer.to(device)
        for config in configs:  # As TorchRec does, and its models expect.
            config.feature_names = config.feature_names or [config.name]

        parts = [(config.name, feature) for config in configs for feature in config.feature_names]
        uses = Counter(feature for _, feature in parts)
        self._part_tables = [table for table, _ in parts]
        self._features = [feature for _, feature in parts]
        self._names = [feature if uses[feature] == 1 else f"{feature}@{table}" for table, feature in parts]

    @abstractmethod
    def _layer(self, config: Any, table: recore.Table) -> TableModule:
        """As TorchRec's collection has for that table."""

    @property
    def device(self) -> torch.device:
        return self._first_state().device

    def reset_parameters(self) -> None:
        for config in self._configs:
            with torch.no_grad():
                config.init_fn(self._tables[config.name].weight)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in ("_prepared", *LOOKED_AHEAD)}

    def _prepare(self) -> _Prepared:
        states = self._part_states()
        if self._prepared is None or self._prepared.states != states:
            if len({state.table.store.name for state in states}) > 1:
                raise recore.InvalidArgumentError(
                    "a collection's tables must be in one store, so tie only such tables"
                )
            self._prepared = _Prepared(states, [state.table.width for state in states])
        return self._prepared

    def _parts(self, reads_padding: bool = False) -> Parts:
        if torch.compiler.is_compiling():
            return super()._parts()
        states, widths = self._prepare()
        return Parts(states, widths.copy(), self.padding_idx, False, self._reads_zeros(states))

    def _part_states(self) -> list[TableState]:
        return [self._tables[name]._table_state for name in self._part_tables]

    def _first_state(self) -> TableState:
        return self._tables[self._part_tables[0]]._table_state

    def table(self, name: str) -> recore.Table:
        """The table of that config, for use outside autograd."""
        return self._tables[name].table

    def _part_modules(self) -> list[TableModule]:
        return [self._tables[name] for name in self._part_tables]

    def _offsets(self, features: KeyedJaggedTensor) -> Any:
        return features.offsets()

    def _by_feature(self, features: KeyedJaggedTensor) -> dict[str, tuple[Tensor, Tensor]]:
        """The values and lengths of each that it uses."""
        jagged = features.to_dict()
        return {name: (jagged[name].values(), jagged[name].lengths()) for name in self._features}

    def _positions(self, features: KeyedJaggedTensor) -> list[int]:
        """Where each part's feature is in the input."""
        positions = {name: position for position, name in enumerate(features.keys())}
        if missing := [feature for feature in self._features if feature not in positions]:
            raise recore.InvalidArgumentError(
                f"the input lacks the features {missing}; it has {features.keys()}"
            )
        return [positions[feature] for feature in self._features]


class EmbeddingBagCollection(_Collection):
    """As TorchRec's, for any 64-bit ids. `num_embeddings` is never a limit.

    Args:
        tables, is_weighted: As in TorchRec.
        device: The tables stay in host memory, and results are on the device of the ids.
        missing, cache: As in `Embedding`. The tables share one cache.
        optimizer, init, settings: Likewise, for all tables or in a dict by name. `init` and `row_dtype`
            follow each config unless given. Each table gets a seed of its own from one that is given for all.
        store: Where the tables are made; a new one unless given. A table that is there already is used:
            it must have its config's width and data type, and the settings that are given.
        padding_idx: An id that is left out of every bag.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> None:
        poolings = {config.name: POOLINGS.get(config.pooling.value.lower()) for config in tables}
        if None in poolings.values():
            raise recore.InvalidArgumentError("every table's pooling must be SUM or MEAN")
        super().__init__(tables, device, **settings)
        self.embedding_bags = nn.ModuleDict(self._tables)
        self._is_weighted = is_weighted
        self._poolings = [poolings[name] or 0 for name in self._part_tables]

    def _layer(self, config: Any, table: recore.Table) -> TableModule:
        mode = config.pooling.value.lower()
        return EmbeddingBag(table, num_embeddings=config.num_embeddings, mode=mode, include_last_offset=True)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    def _lookup(self, features: KeyedJaggedTensor) -> Pool:
        weights = features.weights_or_none() if self._is_weighted else None
        if self._is_weighted and weights is None:
            raise recore.InvalidArgumentError("the collection is weighted, but its input has no weights")
        gpu = self._cache_gpu(features.values())
        return Pool(
            self._parts(),
            self._positions(features),
            self._poolings,
            len(features.keys()),
            as_keys(self._for_cache(features.values(), gpu)),
            _even_offsets(features, self._for_cache(self._offsets(features), gpu).contiguous()),
            None if weights is None else as_weights(weights),
            gpu,
        )

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        if isinstance(features, torch.fx.Proxy):
            return self._as_leaf(features)
        lookup = self._lookup(features)
        pooled, widths = self._run(lookup)[0], lookup.parts.widths
        if (inverse := features.inverse_indices_or_none()) is not None:
            pooled = self._expand(pooled.split(widths, dim=1), *inverse)
        return KeyedTensor(keys=self._names, values=pooled, length_per_key=widths)

    def _expand(self, parts: Sequence[Tensor], names: list[str], indices: Tensor) -> Tensor:
        """Gives each sample the bag that its feature's inverse indices name."""
        if missing := [feature for feature in self._features if feature not in names]:
            raise recore.InvalidArgumentError(f"the inverse indices lack the features {missing}")
        chosen = (indices[names.index(feature)].to(parts[0].device) for feature in self._features)
        return torch.cat(
            [part.index_select(0, rows) for part, rows in zip(parts, chosen, strict=True)], dim=1
        )


def _even_offsets(features: KeyedJaggedTensor, offsets: Tensor) -> Tensor:
    """With empty bags added to the features whose batches are shorter than the longest."""
    if not features.variable_stride_per_key():
        return offsets
    sizes = features.stride_per_key()
    if len(set(sizes)) > 1 and features.inverse_indices_or_none() is None:
        raise recore.InvalidArgumentError("features with different batch sizes need inverse_indices")
    starts = itertools.accumulate(sizes, initial=0)
    bags = torch.arange(max(sizes), device=offsets.device)
    places = [start + bags.clamp(max=size) for start, size in zip(starts, sizes, strict=False)]
    return torch.cat([offsets[torch.cat(places)], offsets[-1:]])


class EmbeddingCollection(_Collection):
    """As TorchRec's, with `EmbeddingBagCollection`'s further arguments. Its tables' widths may differ."""

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(tables, device, **settings)
        self.embeddings = nn.ModuleDict(self._tables)
        self._need_indices = need_indices

    def _layer(self, config: Any, table: recore.Table) -> TableModule:
        return Embedding(table, num_embeddings=config.num_embeddings)

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs

    def embedding_dim(self) -> int:
        """The tables' width, if they share one."""
        widths = {config.embedding_dim for config in self._configs}
        if len(widths) > 1:
            raise recore.InvalidArgumentError(f"the tables have several widths: {sorted(widths)}")
        return int(widths.pop())

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._names)
        return [[next(names) for _ in config.feature_names] for config in self._configs]

    def need_indices(self) -> bool:
        return self._need_indices

    def _lookup(self, features: KeyedJaggedTensor) -> Read:
        self._positions(features)
        jagged, gpu = self._by_feature(features), self._cache_gpu(features.values())
        keys = [as_keys(self._for_cache(jagged[feature][0], gpu)) for feature in self._features]
        return Read(self._parts(), keys, gpu)

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        if isinstance(features, torch.fx.Proxy):
            return self._as_leaf(features)  # type: ignore[no-any-return]
        rows, jagged = self._run(self._lookup(features)), self._by_feature(features)
        return {
            name: JaggedTensor(
                values=values,
                lengths=jagged[feature][1],
                weights=jagged[feature][0] if self._need_indices else None,
            )
            for name, feature, values in zip(self._names, self._features, rows, strict=True)
        }
