"""Keeps XLA off a model that has tables."""

import functools
from collections.abc import Generator
from typing import Any

import keras
import tensorflow as tf

from recore._patching import Function

from .._autodiff.anchors import Anchors
from .._wrapping import around


def is_built(model: Any) -> bool:
    return all(it.built for it in model._flatten_layers())


def _prepare(mode: str, make: Function, model: Any, force: bool = False) -> Any:
    """On a host with a GPU, Keras turns XLA on unless a layer that it can see objects.

    It cannot see a layer that is made in `build`, or into a loaded model. So the first batch settles that.
    """
    name = f"{mode}_function"
    before, result = getattr(model, name), make(model, force)
    made = getattr(model, name)
    if made is before or not (model.jit_compile and (Anchors.alive or not is_built(model))):
        return result
    chosen: list[Function] = []

    def choose(data: Any) -> Any:
        if not chosen:
            data, holder = list(data) if isinstance(data, Generator) else data, getattr(model, name)
            if _calls_tables(getattr(model, f"{mode}_step"), getattr(data, "element_spec", None) or data[0]):
                model.jit_compile = False
                make(model, True)
            chosen.append(made if model.jit_compile else getattr(model, name))
            setattr(model, name, chosen[0] if holder is choose else holder)
            data = iter(data) if isinstance(data, list) and mode != "predict" else data
        return chosen[0](data)

    setattr(model, name, choose)
    return result


def _calls_tables(step: Function, batch: Any) -> bool:
    try:
        graph = tf.function(step).get_concrete_function(batch).graph.as_graph_def()
    except Exception:
        return False  # Keras is about to raise it.
    nodes = [*graph.node, *(node for it in graph.library.function for node in it.node_def)]
    return any(node.op.startswith(("Recore", "RecstoreEmb")) for node in nodes)


for _mode in ("train", "test", "predict"):
    around(keras.Model, f"make_{_mode}_function")(functools.partial(_prepare, _mode))
