"""recore's tables as PyTorch modules. The collections and sharders need TorchRec; the rest does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _pickle_aliases, distributed  # noqa: F401
from ._autograd.lookups import read, update
from ._autograd.operators import LIBRARY
from ._export import frozen  # noqa: F401
from ._export.portable import portable
from ._nn.base import dense_parameters, state_dict
from ._nn.embedding import Embedding, EmbeddingBag
from ._nn.prefetch import Prefetcher
from ._optim.optimizer import Optimizer
from ._parallel import dcp, ddp, fsdp  # noqa: F401

if TYPE_CHECKING:
    from ._torchrec.collections import EmbeddingBagCollection as EmbeddingBagCollection
    from ._torchrec.collections import EmbeddingCollection as EmbeddingCollection
    from ._torchrec.sharders import EmbeddingBagCollectionSharder as EmbeddingBagCollectionSharder
    from ._torchrec.sharders import EmbeddingCollectionSharder as EmbeddingCollectionSharder

__all__ = [
    "LIBRARY",
    "Embedding",
    "EmbeddingBag",
    "Optimizer",
    "Prefetcher",
    "dense_parameters",
    "distributed",
    "portable",
    "read",
    "state_dict",
    "update",
]


def __getattr__(name: str) -> Any:
    if name.removesuffix("Sharder") in ("EmbeddingBagCollection", "EmbeddingCollection"):
        module = "sharders" if name.endswith("Sharder") else "collections"
        return getattr(import_module(f"._torchrec.{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
