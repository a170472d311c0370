"""recore's tables as Keras layers and TensorFlow ops. Import this before loading a model that has them."""

from . import _backward, _model_inputs, _optimizers, _running, _saving  # noqa: F401
from ._calls import pool, read, update, write
from ._collection import EmbeddingCollection
from ._layer import Embedding
from ._library import LIBRARY, ops
from ._loads import loading

__all__ = ["LIBRARY", "Embedding", "EmbeddingCollection", "loading", "ops", "pool", "read", "update", "write"]
