"""A table as TensorFlow tracks it: something that functions capture, and that checkpoints may hold."""

from __future__ import annotations

import functools
import json
import random
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

import recore
from recore._adapters import check_max_rows, decoding, is_open, needs_seed
from recore._settings import decode

from .._autodiff.anchors import Anchors
from .._distribute import from_first_worker
from .._ops.library import boxed, handle_of, ops
from . import arrays, copies, loads, references, rollback

_by_name: weakref.WeakValueDictionary[tuple[str, str], ReferredTable] = weakref.WeakValueDictionary()


@keras.saving.register_keras_serializable("recore", "ReferredTable")
class ReferredTable(tf.saved_model.experimental.TrackableResource):  # type: ignore[misc]
    """Saved as its names and a reference. There is one for each table, however many layers share it."""

    carries_rows = False
    fields: ClassVar[dict[str, tf.DType]] = {"handle": tf.uint8}

    def __init__(self, table: recore.Table) -> None:
        super().__init__(device="CPU")
        self.table, self.store_name = table, table.store.name
        self.anchors = Anchors(self)
        with tf.init_scope(), tf.device("CPU"):
            self._resource_handle = ReferredTable._create_resource(self)
        _by_name[table.store.name, table.name] = self

    @classmethod
    def of(cls, table: recore.Table) -> ReferredTable:
        resource = _by_name.get((table.store.name, table.name))
        if resource is None or not is_open(resource.table):
            return cls(table)
        if type(resource) is not cls:
            raise recore.InvalidArgumentError(f"the layers of table {table.name!r} must agree on carry_rows")
        return resource

    def _names(self) -> bytes:
        return f"{self.store_name}\0{self.table.name}\0".encode()

    def _create_resource(self) -> tf.Tensor:
        """Traced into a SavedModel, and run when that is loaded."""
        return boxed(tf.constant(np.frombuffer(self._names(), np.uint8)))

    def _trackable_children(self, save_type: str = "checkpoint", **options: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **options))
        return children | ({"anchors": self.anchors} if save_type == "savedmodel" else {})

    def _copy_trackable_to_cpu(self, object_map: dict[Any, Any]) -> None:
        """For a checkpoint that is written in the background."""
        if self not in object_map:
            object_map[self] = _Snapshot(self.fields)
        object_map[self]._restore_from_tensors(self.save())

    def get_config(self) -> dict[str, Any]:
        return {"store": self.store_name, "name": self.table.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ReferredTable:
        try:
            store = recore.find(config["store"])
        except recore.NotFoundError as cause:
            remedy = f"recore.open or recore.connect, and name={config['store']!r}"
            raise recore.NotFoundError(
                f"{cause}. It has the model's rows: open it first, with {remedy}"
            ) from None
        return cls.of(store.table(config["name"]))

    def save(self) -> dict[str, tf.Tensor]:
        def handle() -> Any:
            return np.frombuffer(
                self._names() + references.reference_to(self.table).encode().encode(), np.uint8
            )

        self.anchors.finish_step()
        return {"handle": tf.numpy_function(handle, [], tf.uint8)}

    def load(self, saved: Mapping[str, Any], weight: Any = None) -> None:
        if "handle" not in saved:
            raise recore.InvalidArgumentError(
                "a table's rows were saved, but this layer has carry_rows=False"
            )
        # A file of format 1 has only the names.
        if text := bytes(np.asarray(saved["handle"], np.uint8)).split(b"\0", 2)[-1]:
            rollback.load(self.anchors, weight, references.Reference.decode(text))
        elif weight is not None:
            copies.mark_current([weight], None)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        """Also called to learn the fields, and for a SavedModel, which serves the store as it then is."""
        return self.save() if references.current.get() else {"handle": handle_of(self)}

    def _restore_from_tensors(self, saved: Mapping[str, Any]) -> Any:
        if tf.executing_eagerly():
            self.load(saved)
        elif loads.current.get():
            tf.py_function(lambda handle: self.load({"handle": handle}), [saved["handle"]], [])


@keras.saving.register_keras_serializable("recore", "CarriedTable")
class CarriedTable(ReferredTable):
    """Saved whole. A model that is loaded gets a table of its own, and so cannot overwrite this one."""

    carries_rows = True
    #: What `RecoreExport` gives, and `RecoreImport` takes.
    fields: ClassVar[dict[str, tf.DType]] = {
        "keys": tf.int64,
        "rows": tf.float32,
        "optimizer_state": tf.float32,
        "steps": tf.int64,
        "lr": tf.float64,
        "settings": tf.uint8,
    }
    #: If it was loaded from a model whose table is on disk or on servers: that table, in words.
    copy_of: str | None = None
    #: Whether it was made with no initializer, and so has its layer's.
    takes_layers_init = False

    @classmethod
    def private(
        cls, width: int, settings: dict[str, Any], store: recore.Store | None = None, name: str = "embedding"
    ) -> CarriedTable:
        init = settings.get("init")
        # These tables may all have one name, so its seed would give them all the same rows.
        if init is not None and needs_seed(init):
            init = replace(init, seed=int(from_first_worker(np.int64(random.getrandbits(62)))))
        resource = cls((store or recore.open()).create_table(name, width, **{**settings, "init": init}))
        resource.takes_layers_init = init is None
        return resource

    def _create_resource(self) -> tf.Tensor:
        return boxed(ops.recore_create())

    def get_config(self) -> dict[str, Any]:
        table, store = self.table, self.table.store
        settings = json.loads(table._native.settings())
        settings |= {"optimizer": None} if self.anchors.accepts_rule else {}
        settings |= {"init": None} if self.takes_layers_init else {}
        place = ", ".join(store.servers) if store.servers else store.path
        origin = f"table {table.name!r} of the store at {place}" if place else self.copy_of
        return {"width": table.width, "settings": json.dumps(settings), "copy_of": origin}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CarriedTable:
        settings = json.loads(config["settings"])
        decoded = {it: settings[it] and decode(settings[it]) for it in ("optimizer", "init")}
        resource = cls.private(config["width"], settings | decoded)
        resource.copy_of = config.get("copy_of")
        return resource

    def save(self) -> dict[str, tf.Tensor]:
        return dict(zip(self.fields, ops.recore_export(handle_of(self)), strict=True))

    def load(self, saved: Mapping[str, Any], weight: Any = None) -> None:
        if missing := [field for field in self.fields if field not in saved]:
            raise recore.InvalidArgumentError(f"what was saved holds no table: it lacks {', '.join(missing)}")
        keys, rows, lines = saved["keys"], saved["rows"], bytes(np.asarray(saved["settings"], np.uint8))
        with decoding("the saved table's settings are"):
            settings, info = (json.loads(it or "{}") for it in lines.partition(b"\n")[::2])
            decode(settings["init"])
        if tuple(rows.shape) != (*keys.shape[:1], self.table.width):
            raise recore.InvalidArgumentError(
                f"the saved rows have shape {tuple(rows.shape)}, but the table has width {self.table.width}"
            )
        check_max_rows(self.table, len(rows))
        owner = self.anchors

        def apply() -> None:
            # In Keras, an optimizer's state changes only if the optimizer is loaded too.
            is_loaded = any(owner in Anchors.owners(it._trainable_variables) for it in load.optimizers)
            keeps_state = owner.optimizer is not None and owner.optimizer() is not None and not is_loaded
            if keeps_state and self.table.state_width and self.anchors.accepts_rule:
                arrays.replace_rows(owner, keys, rows, {"init": settings["init"]})
            else:
                self._import(saved)

        with loads.scope() as load:
            check = functools.partial(arrays.check_other_writers, owner, info, len(rows))
            load.add_once(loads.Change(owner, apply, check))

    def _import(self, saved: Mapping[str, Any]) -> Any:
        return ops.recore_import(handle_of(self), *(saved[field] for field in self.fields))

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return self.save()

    def _restore_from_tensors(self, saved: Mapping[str, Any]) -> Any:
        return self.load(saved) if tf.executing_eagerly() else self._import(saved)


class _Snapshot(tf.__internal__.tracking.Trackable):  # type: ignore[misc]
    """A copy of what a table saved."""

    def __init__(self, fields: Mapping[str, tf.DType]) -> None:
        with tf.init_scope():
            anything = tf.TensorShape(None)
            self._fields = {
                name: tf.Variable(0, False, dtype=it, shape=anything) for name, it in fields.items()
            }

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {name: it.read_value() for name, it in self._fields.items()}

    def _restore_from_tensors(self, saved: Mapping[str, Any]) -> None:
        for name, variable in self._fields.items():
            variable.assign(saved[name])
