"""recore's tables as PyTorch modules. The collections and sharders need TorchRec; the rest does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import _dcp as _dcp
from . import _ddp as _ddp
from . import _fsdp as _fsdp
from . import distributed
from ._lookups import read, update
from ._modules import Embedding, EmbeddingBag
from ._optimizer import Optimizer
from ._prefetch import Prefetcher
from ._table_module import dense_parameters, state_dict

if TYPE_CHECKING:
    from ._collections import EmbeddingBagCollection as EmbeddingBagCollection
    from ._collections import EmbeddingCollection as EmbeddingCollection
    from ._sharders import EmbeddingBagCollectionSharder as EmbeddingBagCollectionSharder
    from ._sharders import EmbeddingCollectionSharder as EmbeddingCollectionSharder

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "Optimizer",
    "Prefetcher",
    "dense_parameters",
    "distributed",
    "read",
    "state_dict",
    "update",
]


def __getattr__(name: str) -> Any:
    if name.removesuffix("Sharder") in ("EmbeddingBagCollection", "EmbeddingCollection"):
        return getattr(
            import_module("._sharders" if name.endswith("Sharder") else "._collections", __name__), name
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
