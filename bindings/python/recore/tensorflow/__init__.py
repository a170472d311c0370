"""recore's tables as Keras layers and TensorFlow ops. Import this before loading a model that has them."""

from recore._patching import alias_module

from ._autodiff import backward as _backward  # noqa: F401
from ._layers.collection import EmbeddingCollection
from ._layers.embedding import Embedding
from ._model import fit, inputs  # noqa: F401
from ._model.portable import portable
from ._ops.calls import hash, pool, read, update, write
from ._ops.library import LIBRARY, ops
from ._optimizers import patches as _optimizer_patches  # noqa: F401
from ._saving import patches as _saving_patches  # noqa: F401
from ._saving.loads import loading

__all__ = [
    "LIBRARY",
    "Embedding",
    "EmbeddingCollection",
    "hash",
    "loading",
    "ops",
    "pool",
    "portable",
    "read",
    "update",
    "write",
]


# Earlier releases named these modules when they pickled a layer.
alias_module(__name__, "_layer", {"Embedding": "Embedding"})
alias_module(__name__, "_collection", {"EmbeddingCollection": "EmbeddingCollection"})
