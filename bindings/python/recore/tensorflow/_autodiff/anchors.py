"""A table's gradient goes to its anchors: variables with no rows, one for each of its layers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import keras
import tensorflow as tf

import recore

from .._ops.library import handle_of, ops

_LOADER = tf.__internal__.saved_model.load

#: The name of a table that a SavedModel brought with it.
_RESTORED = "restored rows"


class Anchors(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """The anchors of one table. A SavedModel restores this too, so that the loaded model can be trained."""

    _object_identifier = "recore.anchors"
    alive: ClassVar[weakref.WeakSet[Anchors]] = weakref.WeakSet()

    def __init__(self, resource: Any = None) -> None:
        self.resource = resource
        #: The strategy of its latest layer.
        self.strategy = tf.distribute.get_strategy()
        #: The last optimizer whose step of the table was run or traced.
        self.optimizer: weakref.ref[Any] | None = None
        self._weights: list[weakref.ref[Any]] = []
        self.alive.add(self)

    @property
    def handle(self) -> tf.Tensor:
        return handle_of(self.resource)

    @property
    def table(self) -> recore.Table:
        if isinstance(table := getattr(self.resource, "table", None), recore.Table):
            return table
        with tf.init_scope():
            store, name, *_ = bytes(self.handle.numpy()).split(b"\0")
        return recore.find(store.decode()).table(name.decode())

    @property
    def carries_rows(self) -> bool:
        return bool(getattr(self.resource, "carries_rows", self.table.name == _RESTORED))

    @property
    def is_referred(self) -> bool:
        """Whether it is a layer's table, with `carry_rows=False`."""
        return getattr(self.resource, "carries_rows", True) is False

    @property
    def accepts_rule(self) -> bool:
        """Whether the table has no optimizer of its own, and so takes Keras's."""
        return self.table._native.offer("{}")

    def finish_step(self) -> None:
        """Waits for any step of the table's store that is in the background, and raises its error."""
        ops.recore_finish_step(self.handle)

    @classmethod
    def owners(cls, weights: Iterable[Any]) -> list[Anchors | None]:
        by_id = {id(_variable(it)): owner for owner in list(cls.alive) for it in owner.weights()}
        return [by_id.get(id(_variable(weight))) if by_id else None for weight in weights]

    @classmethod
    def any_in(cls, layer: Any) -> bool:
        return bool(cls.alive) and any(cls.owners(getattr(layer, "weights", ())))

    def add(self, weight: keras.Variable) -> None:
        def trackable_children(save_type: str = "checkpoint", cache: Any = None) -> dict[str, Any]:
            if cache is not None:
                cache[self] = True
            # A checkpoint that reaches the weight, even without its layer, has the rows.
            return {"table": self.resource} if save_type == "checkpoint" else {}

        weight._trackable_children = trackable_children
        self.strategy = tf.distribute.get_strategy()
        self._weights = [it for it in self._weights if it() is not None] + [weakref.ref(weight)]

    def weights(self) -> list[Any]:
        return [weight for it in self._weights if _variable(weight := it()) is not None]

    def weight_of(self, variable: Any) -> Any:
        """The layer's own weight, for that or the variable within it."""
        return next(it for it in self.weights() if _variable(it) is _variable(variable))

    def _trackable_children(self, save_type: str = "checkpoint", cache: Any = (), **_: Any) -> dict[str, Any]:
        # A SavedModel has either Keras's weights or only their variables. The other would be loaded as a
        # second variable, and take the gradient from the first.
        weights = self.weights() if self in cache else map(_variable, self.weights())
        return {"table": self.resource, **{str(number): it for number, it in enumerate(weights)}}

    def _take_loaded_child(self, name: str, child: Any) -> None:
        if name == "table":
            self.resource = child
        else:
            self._weights.append(weakref.ref(child))
            setattr(self, f"_{name}", child)  # No layer may be there to keep it.


def _variable(weight: Any) -> tf.Variable | None:
    """A Keras weight that is made while a model is traced gets its variable only later."""
    return weight if isinstance(weight, tf.Variable) else getattr(weight, "_value", None)


def size_of(weight: Any) -> int:
    """Its layer's `input_dim`, or else 0."""
    return int(weight.shape[0])


_LOADER.register_revived_type(
    Anchors._object_identifier,
    lambda it: isinstance(it, Anchors),
    versions=[
        _LOADER.VersionedTypeRegistration(lambda _: Anchors(), 1, 1, 1, setter=Anchors._take_loaded_child)
    ],
)
