"""The host's copies of a batch's ids and offsets, made ahead so that its lookup need not wait for the GPU."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

#: Each tensor on a GPU, which keeps its address from being reused, and its copy.
HostCopies = dict[tuple[Any, ...], tuple[Tensor, Tensor]]

#: Where the copies go that are being made ahead.
being_made: ContextVar[HostCopies | None] = ContextVar("being_made", default=None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_host(tensor: Tensor, ready: HostCopies | None) -> Tensor:
    if tensor.is_inference():  # It has no version, so a change to it would go unseen.
        return tensor.cpu()
    key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor._version)
    if (making := being_made.get()) is not None:
        making[key] = (tensor, tensor.cpu())
    found = (making or ready or {}).get(key)
    return tensor.cpu() if found is None else found[1]
