"""RecStore's Python modules, on recore. `docs/guides/recstore.md` lists the differences."""

from ._store import LIBRARY
from .DistEmb import DistEmbedding
from .DistTensor import DistTensor

__all__ = ["LIBRARY", "DistEmbedding", "DistTensor"]
