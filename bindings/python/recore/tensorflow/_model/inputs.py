"""Keeps ids exact, though Keras casts data to its `Input`'s dtype, and clones and exports it as dense."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf
from keras.src.models import cloning
from keras.src.models.functional import Functional

from recore._patching import Function

from .._autodiff.anchors import Anchors
from .._layers.embedding import Embedding, LookupLayer, is_ragged
from .._ops.inputs import check_exact, exact_range
from .._wrapping import around


@dataclass
class InputUse:
    """How a model uses one of its inputs."""

    #: The layers whose ids may come from it, held weakly.
    layers: list[Any] = field(default_factory=list)
    #: Whether it goes nowhere but straight to them.
    is_only_ids: bool = True


_known: weakref.WeakKeyDictionary[Any, list[InputUse]] = weakref.WeakKeyDictionary()


def _uses(model: Any) -> list[InputUse]:
    if model in _known:
        return _known[model]
    uses = [InputUse() for _ in model._inputs]
    direct = {id(tensor): use for tensor, use in zip(model._inputs, uses, strict=True)}
    sources = {id(tensor): {at} for at, tensor in enumerate(model._inputs)}
    nodes = [node for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for node in level]
    for node in (it for it in nodes if not it.is_input):
        operation, reached = node.operation, set()
        within = operation._flatten_layers() if isinstance(operation, keras.layers.Layer) else []
        layers = [it for it in within if isinstance(it, Embedding)]
        is_lookup = isinstance(operation, LookupLayer)
        for tensor in node.input_tensors:
            readers = _readers(node, tensor) if is_lookup else layers
            if id(tensor) in direct and not (is_lookup and readers):
                direct[id(tensor)].is_only_ids = False
            for at in sources.get(id(tensor), ()):
                uses[at].layers += [weakref.proxy(it) for it in readers]
                reached.add(at)
        sources |= {id(it): set() if is_lookup else reached for it in node.outputs}
    _known[model] = uses
    return uses


def _readers(node: Any, tensor: Any) -> list[Embedding]:
    operation, ids = node.operation, (*node.arguments.args, node.arguments.kwargs.get("ids"))[0]
    pairs = [(None, operation, ids)] if isinstance(operation, Embedding) else operation._pairs(ids)
    return [layer for _, layer, its_ids in pairs if its_ids is tensor]


@around(Functional, "_convert_inputs_to_tensors")
def _keep_ids_exact(convert: Function, model: Any, data: Any) -> Any:
    converted = convert(model, data)
    for at, (given, use) in enumerate(zip(data, _uses(model), strict=False)) if Anchors.alive else ():
        if given is None or not use.layers:
            continue
        uncast = keras.ops.convert_to_tensor(given, sparse=model._inputs[at].sparse)
        dtype = converted[at].dtype
        if use.is_only_ids:
            converted[at] = uncast
        # Floats that a cast has merged are refused by the layer itself, unless they have been widened since.
        elif uncast.dtype != dtype and (
            dtype.is_integer or (uncast.dtype.is_floating and dtype == tf.float64)
        ):
            flat = getattr(uncast, "flat_values", getattr(uncast, "values", uncast))
            check_exact(flat, dtype, f"keras.Input {model._inputs[at].name!r}")
    return converted


@around(keras.Sequential, "build")
def _leave_casts_to_its_graph(build: Function, model: Any, input_shape: Any = None) -> None:
    build(model, input_shape)
    if _graph_of(model):
        model._convert_input_args, model._allow_non_tensor_positional_args = False, True


@around(cloning, "_clone_functional_model", "_clone_sequential_model")
def _keep_layouts(clone: Function, model: Any, *args: Any, **named: Any) -> Any:
    def copy(tensor: Any) -> Any:
        layout = {"ragged": True} if is_ragged(tensor) else {"sparse": tensor.sparse}
        return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name, **layout)

    graph = _graph_of(model)
    has_sparse_inputs = graph and any(is_ragged(it) or it.sparse for it in graph._inputs)
    if has_sparse_inputs and named.get("input_tensors") is None:
        named["input_tensors"] = tf.nest.map_structure(copy, graph._inputs_struct)
    return clone(model, *args, **named)


def _graph_of(model: Any) -> Any:
    """None, unless it has tables and was made from its inputs."""
    graph = getattr(model, "_functional", None) or model
    return graph if isinstance(graph, Functional) and Anchors.any_in(graph) else None


def signature_of(model: Any, only_if_special: bool = False) -> Any:
    """None, unless it has tables and was made from its inputs. It is special if Keras's would make a table
    look up padding, or could not hold ids that a table has."""
    if (model := _graph_of(model)) is None:
        return None
    exact = {id(it): _exact_spec(it, use) for it, use in zip(model._inputs, _uses(model), strict=True)}
    if only_if_special and not any(exact.values()):
        return None
    return tf.nest.map_structure(
        lambda it: exact[id(it)] or tf.TensorSpec((None, *it.shape[1:]), it.dtype, it.name),
        model._inputs_struct,
    )


def _exact_spec(tensor: Any, use: InputUse) -> Any:
    shape, dtype = (None, *tensor.shape[1:]), tf.as_dtype(tensor.dtype)
    if use.is_only_ids and dtype not in (tf.int64, tf.uint64, tf.string):
        low, high = exact_range(dtype)
        batches = (keys for layer in use.layers for keys, _ in layer.table.scan())
        dtype = dtype if all(low <= keys.min() and keys.max() <= high for keys in batches) else tf.int64
    if (is_ragged(tensor) or tensor.sparse) and any(layer.padding_id is None for layer in use.layers):
        return (tf.SparseTensorSpec if tensor.sparse else tf.RaggedTensorSpec)(shape, dtype)
    return None if dtype == tensor.dtype else tf.TensorSpec(shape, dtype, tensor.name)


def _serving_function(model: Any) -> Any:
    signature = signature_of(model, only_if_special=True)
    return signature is not None and tf.function(lambda inputs: model(inputs), input_signature=[signature])


@around(keras.Model, "export")
def _export(export: Function, model: Any, filepath: Any, *args: Any, **named: Any) -> Any:
    options = dict(zip(("format", "verbose", "input_signature"), args, strict=False)) | named
    is_saved_model = options.get("format", "tf_saved_model") == "tf_saved_model"
    if not (is_saved_model and not options.get("input_signature") and (serve := _serving_function(model))):
        return export(model, filepath, *args, **named)
    return export_with(model, serve, filepath, options.get("verbose"))


def export_with(model: Any, serve: Any, filepath: Any, verbose: Any) -> Any:
    serve.get_concrete_function()
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", serve)
    return archive.write_out(filepath, **({"verbose": False} if verbose is False else {}))


_dense_signature = keras.Model._default_save_signature
keras.Model._default_save_signature = property(lambda it: _serving_function(it) or _dense_signature.fget(it))
