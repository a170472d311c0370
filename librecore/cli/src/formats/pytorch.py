"""Copies the arrays of a file that `torch.save` wrote into an .npz file. It runs none of its code."""

# ruff: noqa: E402
import sys

# No module may come from the working directory, which may be a download's.
sys.path[:] = filter(None, sys.path)

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

try:
    import numpy as np
    import torch
except ImportError:
    sys.exit(f"it is PyTorch's, and {sys.executable} has no PyTorch to read it; pip install 'recore[torch]'")

MAX_DEPTH = 8
#: Stands for what is no array. If its name is that of keys, the import stops at it.
UNREADABLE = np.empty(0, bool)


def load(path: str) -> object:
    if torch.__version__ < "2.10":
        sys.exit(f"PyTorch {torch.__version__} can be made to run a file's code; upgrade it to 2.10 or later")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as cause:
        found = re.search(r"GLOBAL (\S+)", str(cause))
        what = found[1] if found else "more than tensors"
        sys.exit(f"it holds {what}, which only running it can read; save model.state_dict() alone")
    except Exception as cause:
        sys.exit(f"PyTorch cannot read it: {str(cause).partition(chr(10))[0] or type(cause).__name__}")


def ids_of(saved: object) -> Any:
    """A list of ids, or a dict from ids to row numbers, as an array. Otherwise None."""
    if isinstance(saved, Mapping) and {type(it) for it in saved.values()} == {int}:
        saved = (
            sorted(saved, key=saved.__getitem__) if set(saved.values()) == set(range(len(saved))) else None
        )
    kinds = {type(it) for it in saved} if isinstance(saved, list | tuple) else set()
    if kinds == {int}:
        return np.array([it % 2**64 for it in saved], np.uint64)
    return np.array(saved) if kinds in ({str}, {bytes}) else None


def arrays(saved: object, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A training script's checkpoint has its state dict within another dict."""
    name = ".".join(path) or "weight"
    if (ids := ids_of(saved)) is not None:
        yield name, ids
    elif isinstance(saved, Mapping) and id(saved) not in seen and len(path) < MAX_DEPTH:
        seen.add(id(saved))
        found = (it for field, value in saved.items() for it in arrays(value, (*path, str(field)), seen))
        yield next(found, (name, UNREADABLE))
        yield from found
    elif isinstance(saved, torch.Tensor) and saved.dim() <= 2:
        with suppress(TypeError, RuntimeError):  # It is sparse or quantized, or has no values.
            # An expanded one could be far larger than its file.
            if saved.nbytes <= saved.untyped_storage().nbytes():
                yield name, (saved.float() if saved.dtype is torch.bfloat16 else saved).detach().numpy()
    elif isinstance(saved, list | tuple):
        yield name, UNREADABLE


with zipfile.ZipFile(sys.argv[2], "w") as archive:
    for member, array in arrays(load(sys.argv[1]), (), set()):
        with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array(file, array, allow_pickle=False)
