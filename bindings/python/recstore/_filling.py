"""Writes a tensor's first rows once for a store, however many processes ask.

The metadata entry ("filled", tensor, n) holds where the fill that began at row n ended, so tensors can grow.
"""

import secrets
import time
from collections.abc import Callable

import numpy as np
import recore
import torch

from . import _metadata
from ._store import ops
from ._tensors import TensorInfo

InitFunction = Callable[[tuple[int, int], torch.dtype], torch.Tensor]

#: A writer that takes longer than this, plus a second for each million floats, is presumed dead.
FILL_TIMEOUT = 30.0


def _filled_ends(tensor: TensorInfo) -> list[int]:
    marks = [0]
    while end := _metadata.get("filled", tensor.identity, marks[-1]):
        marks.append(end)
    return marks


def mark_filled(tensor: TensorInfo) -> None:
    """Keeps later processes from filling it."""
    while (done := _filled_ends(tensor)[-1]) < tensor.rows:
        _metadata.setdefault("filled", tensor.identity, done, value=tensor.rows)


def unmark_filled(tensor: TensorInfo) -> None:
    for start in reversed(_filled_ends(tensor)):
        _metadata.delete("filled", tensor.identity, start)


def _source(tensor: TensorInfo, init: InitFunction | recore.Init) -> Callable[[slice], torch.Tensor]:
    if isinstance(init, recore.Init):
        table = recore.open().create_table(tensor.name, tensor.width, init=init)
        return lambda rows: torch.from_numpy(table.read(np.arange(rows.start, rows.stop)))
    if (whole := init(shape := (tensor.rows, tensor.width), torch.float32)).shape != shape:
        raise RuntimeError(f"init_func gave the shape {tuple(whole.shape)}, not {shape}")
    return lambda rows: whole[rows].detach().to("cpu", torch.float32).contiguous()


def fill(tensor: TensorInfo, init: InitFunction | recore.Init) -> None:
    """Returns once the rows are there, whoever wrote them."""
    if _filled_ends(tensor)[-1] >= tensor.rows:
        return
    source, lock, own = _source(tensor, init), ("filling", tensor.identity), 1 + secrets.randbits(62)
    writer, since = 0, 0.0
    while _filled_ends(tensor)[-1] < tensor.rows:
        if (holder := _metadata.setdefault(*lock, value=own)) == own:
            try:
                for rows, keys in tensor.chunks(_filled_ends(tensor)[-1]):
                    if _metadata.get(*lock) != own:
                        break
                    ops.emb_write(keys, source(rows))
                else:
                    mark_filled(tensor)
            finally:
                if _metadata.get(*lock) == own:
                    _metadata.delete(*lock)
        elif holder != writer:
            writer, since = holder, time.monotonic()
        elif time.monotonic() - since > FILL_TIMEOUT + tensor.rows * tensor.width / 1e6:
            _metadata.delete(*lock)
        else:
            time.sleep(0.01)
