"""A Keras layer for many features."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import recore
from recore import _arguments as arguments
from recore._adapters import pop_settings

from .._ops import inputs
from .._ops.plans import Combiner
from .._saving import loads
from .._saving.resource import CarriedTable
from .embedding import Embedding, LookupLayer, look_up_all

_FEATURE_OPTIONS = ("embeddings_initializer", "mask_zero", "padding_id", "carry_rows")


@keras.saving.register_keras_serializable("recore")
class EmbeddingCollection(LookupLayer):
    """Looks up a dict of features with one call for each store, and gives a dict of results.

    Args:
        features: For each name: an `Embedding`, a table, or the width of a new table.
        combiner: For the features that are not given as layers.
        store: Where the new tables are, each under its feature's name. One that is there already is used.
            Without it, they are in memory.
        **options: Any layer's. For the features that are not given as layers, also `Embedding`'s.
    """

    def __init__(
        self,
        features: Mapping[str, Embedding | recore.Table | int],
        combiner: Combiner | None = None,
        *,
        store: recore.Store | None = None,
        **options: Any,
    ) -> None:
        settings = pop_settings(options)
        each = {name: options.pop(name) for name in _FEATURE_OPTIONS if name in options}
        super().__init__(**options)
        if not (isinstance(features, Mapping) and features and all(isinstance(it, str) for it in features)):
            raise recore.InvalidArgumentError("features must be a dict with a name for each of at least one")
        are_layers = [isinstance(it, Embedding) for it in features.values()]
        are_widths = [not isinstance(it, Embedding | recore.Table) for it in features.values()]
        if (all(are_layers) and (each or combiner)) or (not any(are_widths) and (settings or store)):
            raise recore.InvalidArgumentError("a layer or a table that exists has its own settings and store")
        if store is None and any(are_widths) and not each.get("carry_rows", True):
            raise recore.InvalidArgumentError("carry_rows=False needs a store: a new one would be lost")
        private = recore.open() if store is None and any(are_widths) else None

        def layer_of(name: str, feature: Any) -> Embedding:
            if isinstance(feature, Embedding):
                if feature.activity_regularizer:
                    raise recore.InvalidArgumentError("give an activity_regularizer to the collection itself")
                return feature
            if not isinstance(feature, recore.Table):
                arguments.integer(
                    f"feature {name!r}, unless it is a recore layer or table,", feature, 1, 65536
                )
                if store is None:
                    feature = CarriedTable.private(feature, settings, private, name)
                else:
                    feature = store.create_table(name, feature, **settings, exist_ok=True)
            layer_name = f"{self.name}_{name}".replace("/", "_")
            return Embedding(
                feature, combiner, name=layer_name, dtype=self.dtype_policy, trainable=self.trainable, **each
            )

        # Keras saves and loads layers by position, so that must not depend on the order of a dict.
        self._names = tuple(sorted(features))
        self._features = [layer_of(name, features[name]) for name in self._names]
        for name, layer in zip(self._names, self._features, strict=True):
            self._track_trackable(layer, f"feature {name}")  # TensorFlow does not look into Keras's lists.
        self.built = True

    @property
    def tables(self) -> dict[str, recore.Table]:
        """Each feature's table."""
        return {name: layer.table for name, layer in zip(self._names, self._features, strict=True)}

    def _pairs(self, ids: Any) -> list[tuple[str, Embedding, Any]]:
        if not isinstance(ids, Mapping):
            raise recore.InvalidArgumentError(f"ids must be a dict by feature; got {type(ids).__name__}")
        if missing := [name for name in self._names if name not in ids]:
            raise recore.InvalidArgumentError(f"the ids lack {', '.join(map(repr, missing))}")
        return [(name, layer, ids[name]) for name, layer in zip(self._names, self._features, strict=True)]

    def __call__(self, ids: Any, weights: Any = None, **options: Any) -> Any:
        """Keras takes a dict only if all its entries are tensors."""
        if isinstance(ids, Mapping):
            ids = _as_tensors(ids, self._names, inputs.keys)
        if weights is not None:
            options["weights"] = _as_tensors(weights, list(weights), inputs.floats)
        return super().__call__(ids, **options)

    def call(self, ids: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """`ids` may have other entries too. `weights` has those of any of the features."""
        names, layers, each = zip(*self._pairs(ids), strict=True)
        if unknown := [name for name in weights or () if name not in names]:
            raise recore.InvalidArgumentError(f"there are weights for {unknown[0]!r}, which is no feature")
        results = look_up_all(layers, each, [(weights or {}).get(name) for name in names])
        return dict(zip(names, results, strict=True))

    def compute_mask(self, ids: Any, mask: Any = None) -> dict[str, Any]:
        return {name: layer.compute_mask(it) for name, layer, it in self._pairs(ids)}

    def compute_output_spec(self, ids: Any, weights: Any = None) -> dict[str, keras.KerasTensor]:
        return {name: layer.compute_output_spec(it) for name, layer, it in self._pairs(ids)}

    def save_own_variables(self, store: Any) -> None:
        store["names"] = np.frombuffer(json.dumps(self._names).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        """With `skip_mismatch`, an error here would only warn, and the layers would load by position."""
        saved = json.loads(bytes(store["names"][...])) if "names" in store.keys() else self._names  # noqa: SIM118
        if tuple(saved) != self._names:
            with loads.scope() as load:
                load.refusal = f"the features {saved} were saved, but the collection has {list(self._names)}"

    def get_config(self) -> dict[str, Any]:
        # As objects, so that a clone knows which layers share a table.
        return {**super().get_config(), "names": list(self._names), "layers": list(self._features)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> EmbeddingCollection:
        options, clones = dict(config), {}
        names, layers = options.pop("names"), options.pop("layers")
        for layer in layers:
            if isinstance(layer, Embedding) and id(layer) not in clones:
                clones[id(layer)] = type(layer).from_config(layer.get_config())
        made = [clones.get(id(it)) or keras.saving.deserialize_keras_object(it) for it in layers]
        return cls(dict(zip(names, made, strict=True)), **options)


def _as_tensors(given: Mapping[str, Any], names: Sequence[str], convert: Callable[[Any], Any]) -> Any:
    tensors = {
        name: it for name, it in given.items() if tf.is_tensor(it) or isinstance(it, keras.KerasTensor)
    }
    return tensors | {name: convert(given[name]) for name in names if name in given and name not in tensors}
