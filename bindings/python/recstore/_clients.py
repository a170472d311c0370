"""What a collection and its optimizer need of a `kv_client`, ours or any with RecStore's methods."""

import atexit
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._prefetches import Prefetches
from ._store import read
from ._tensors import TensorInfo
from .KVClient import RecStoreClient


class Own:
    def __init__(self, client: RecStoreClient) -> None:
        self._client = client

    @property
    def prefetches(self) -> Prefetches:
        return self._client._prefetches

    def declare(self, group: Sequence[TensorInfo], initializes: bool) -> None:
        """It writes no row in either case, since a missing one reads as zeros."""
        for asked, known in zip(group, self._client._declare(group), strict=True):
            if (known.rows, known.width) != (asked.rows, asked.width):
                raise TypeError(f"table {known.name!r} already exists, as {known.rows} by {known.width}")

    def locate(self, tensor: TensorInfo) -> TensorInfo:
        return self._client._tensor(tensor.name)

    def read(self, tensor: TensorInfo, keys: torch.Tensor) -> torch.Tensor:
        return read(keys, tensor.width)

    def queue(self, name: str, ids: torch.Tensor, grads: torch.Tensor, lr: float) -> Callable[[], None]:
        """Gives what sends the update."""
        return functools.partial(self._client.wait, self._client.update_async(name, ids, grads, lr=lr))


class Foreign:
    """Such a client places the rows itself, and takes no learning rate."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._queued: dict[int, torch.Tensor] = {}
        self.prefetches = Prefetches(lambda keys: client.prefetch(keys), lambda *it: client.wait_and_get(*it))
        atexit.register(self._send_all)

    def declare(self, group: Sequence[TensorInfo], initializes: bool) -> None:
        declare = self._client.init_data if initializes else self._client.register_tensor_meta
        for it in group:
            declare(name=it.name, shape=(it.rows, it.width), dtype=torch.float32, base_offset=it.base)

    def locate(self, tensor: TensorInfo) -> TensorInfo:
        return tensor

    def read(self, tensor: TensorInfo, keys: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self._client.pull(name=tensor.name, ids=keys))

    def queue(self, name: str, ids: torch.Tensor, grads: torch.Tensor, lr: float) -> Callable[[], None]:
        ids, inverse = ids.unique(return_inverse=True)
        sums = grads.new_zeros(len(ids), grads.shape[1]).index_add_(0, inverse, grads)
        self._queued[handle := self._client.update_async(name=name, ids=ids, grads=sums)] = ids
        return functools.partial(self._send, handle)

    def _send_all(self) -> None:
        for handle in list(self._queued):
            self._send(handle)

    def _send(self, handle: int) -> None:
        ids = self._queued.pop(handle, None)
        self._client.wait(handle)
        self.prefetches.invalidate(ids)


#: By id. An entry keeps its client alive, so no other gets that id.
_foreign: dict[int, Foreign] = {}


def adapt(client: Any) -> Own | Foreign:
    if isinstance(client, RecStoreClient):
        return Own(client)
    if id(client) not in _foreign:
        _foreign[id(client)] = Foreign(client)
    return _foreign[id(client)]
