"""Loads the ops of `bindings/tensorflow`, and makes the handles by which they name tables."""

from pathlib import Path

import tensorflow as tf

from recore import _ops

if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 16):
    raise ImportError(f"recore.tensorflow needs TensorFlow 2.16 or later; this is {tf.__version__}")

#: The file that holds the ops.
LIBRARY = str(_ops.library("tensorflow", Path(tf.__file__).parent, tf.__version__))

#: The ops themselves, such as `ops.recstore_emb_read`.
ops = tf.load_op_library(LIBRARY)


def boxed(handle: tf.Tensor) -> tf.Tensor:
    """A resource keeps its table's handle in a variant tensor. Any other would be saved as a constant."""
    return tf.raw_ops.OptionalFromValue(components=[handle])


def handle_of(resource: tf.saved_model.experimental.TrackableResource) -> tf.Tensor:
    with tf.device("CPU"):
        box = resource.resource_handle
        return tf.raw_ops.OptionalGetValue(optional=box, output_types=[tf.uint8], output_shapes=[[None]])[0]
