"""Named tensors in RecStore's one key space."""

from __future__ import annotations

import atexit
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import recore
import torch

from . import _files, _filling, _metadata, _sharding, _tensors
from ._filling import InitFunction
from ._prefetches import Prefetches
from ._reports import get_reporter, report_metric
from ._store import ops, read, runtime_errors, store, view
from ._tensors import TensorInfo

__all__ = ["RecStoreClient", "get_kv_client", "get_reporter", "report_metric"]


def _ids(ids: Any) -> torch.Tensor:
    tensor = torch.as_tensor(ids)
    if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise RuntimeError(f"ids must be integers, not {tensor.dtype}")
    return tensor.to("cpu", torch.int64).contiguous()


def _rows(tensor: TensorInfo, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if ids.dim() != 1 or rows.shape != (len(ids), tensor.width):
        raise RuntimeError(
            f"tensor {tensor.name!r} needs [n] ids and [n, {tensor.width}] rows; "
            f"got {list(ids.shape)} and {list(rows.shape)}"
        )
    return rows.detach().to("cpu", torch.float32).contiguous()


class _Rows:
    """What a handler gets for a tensor: its rows, by ids."""

    def __init__(self, client: RecStoreClient, tensor: TensorInfo) -> None:
        self._client, self._tensor = client, tensor

    def __getitem__(self, ids: torch.Tensor) -> torch.Tensor:
        return read(self._tensor.keys(_ids(ids)), self._tensor.width)

    def __setitem__(self, ids: torch.Tensor, data: torch.Tensor) -> None:
        self._client._change(self._tensor, ids, data, ops.emb_write)


class RecStoreClient:
    """The process's one client. Ids are raw keys: no base offset is added. `library_path` is not used."""

    _instance: ClassVar[RecStoreClient | None] = None

    def __new__(cls, library_path: str | None = None, role: str = "default") -> RecStoreClient:
        if RecStoreClient._instance is None:
            RecStoreClient._instance = super().__new__(cls)
        return RecStoreClient._instance

    def __init__(self, library_path: str | None = None, role: str = "default") -> None:
        if hasattr(self, "role"):
            return
        self.role, self.ops = role, ops
        self._tensors: dict[str, TensorInfo] = {}
        #: Each name's, as it was given.
        self.part_policy: dict[str, Any] = {}
        self._graph_names: set[str] = set()
        #: When each was last made or changed.
        self._times: dict[str, int] = {}
        #: Set when the store may know none of the names, or have them elsewhere.
        self._is_stale = False
        #: The tensors that this process has changed, and so kept later ones from filling.
        self._marked: set[str] = set()
        self._handlers: dict[tuple[str, str], Callable[..., Any]] = {}
        self._counter = itertools.count(1)
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        """A child must not wait for its parent's threads, or send its updates again."""
        self._queued: dict[int, Callable[[], None]] = {}
        self._prefetches = Prefetches(ops.emb_prefetch, ops.emb_wait_result)
        self._lock = threading.RLock()

    @property
    def client_id(self) -> int:
        """Its rank in `torch.distributed`, or zero."""
        return torch.distributed.get_rank() if is_distributed() else 0

    @property
    def machine_id(self) -> int:
        """Its node's rank under torchrun, or zero."""
        return int(os.environ.get("GROUP_RANK", 0))

    def num_servers(self) -> int:
        with runtime_errors():
            return _sharding.count()

    def _tensor(self, name: str) -> TensorInfo:
        if self._is_stale:
            self._declare([])
        if name not in self._tensors:
            raise RuntimeError(f"Tensor {name!r} has not been initialized: call init_data first")
        return self._tensors[name]

    @runtime_errors()
    def _declare(self, group: Sequence[TensorInfo]) -> list[TensorInfo]:
        with self._lock:
            for salt in sorted({it.salt for it in self._tensors.values()}) if self._is_stale else []:
                self._add(_tensors.place([it for it in self._tensors.values() if it.salt == salt]))
            self._is_stale = False
            if new := [tensor for tensor in group if tensor.name not in self._tensors]:
                self._add(_tensors.place(new))
            return [self._tensors[tensor.name] for tensor in group]

    def _add(self, tensors: list[TensorInfo]) -> None:
        self._times |= {tensor.name: next(self._counter) for tensor in tensors}
        self._marked -= {tensor.name for tensor in tensors}
        self._tensors |= {tensor.name: tensor for tensor in tensors}

    @contextmanager
    def _replacing_rows(self) -> Iterator[None]:
        with self._lock, runtime_errors():
            try:
                yield
            finally:
                self._is_stale = True
                self._prefetches.invalidate(None)
            self._queued.clear()
            self._declare([])

    def _change(
        self,
        tensor: TensorInfo,
        ids: Any,
        rows: torch.Tensor,
        send: Callable[[torch.Tensor, torch.Tensor], Any],
    ) -> None:
        keys = tensor.keys(_ids(ids))
        rows = _rows(tensor, keys, rows)
        with self._lock, runtime_errors():
            self._times[tensor.name] = next(self._counter)
            if tensor.name not in self._marked:
                _filling.mark_filled(tensor)
                self._marked.add(tensor.name)
            try:
                send(keys, rows)
            finally:
                self._prefetches.invalidate(keys)

    @runtime_errors()
    def init_data(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        part_policy: Any = None,
        init_func: InitFunction | recore.Init | None = None,
        is_gdata: bool = True,
        base_offset: int = 0,
    ) -> None:
        """Makes a tensor, unless the name is known. Its rows are at the ids from `base_offset` on.

        `init_func` may also be one of recore's initializers. Only the store's first client with this name
        writes its rows. Without one nothing is written, since a missing row reads as zeros.
        """
        with self._lock:
            if name in self._tensors:
                return
            if len(shape) != 2 or dtype != torch.float32:
                raise RuntimeError(f"a tensor has two dimensions of float32; got {tuple(shape)} of {dtype}")
            [tensor] = _tensors.place(
                [TensorInfo(name, *map(operator.index, (shape[0], shape[1], base_offset)))]
            )
            if init_func is not None:
                _filling.fill(tensor, init_func)
                self._prefetches.invalidate(None)
            self._add([tensor])
            self.part_policy |= {} if part_policy is None else {name: part_policy}
            self._graph_names |= {name} if is_gdata else set()

    def register_tensor_meta(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, base_offset: int = 0
    ) -> None:
        """For a tensor that another process fills."""
        self.init_data(name, shape, dtype, base_offset=base_offset)

    def map_shared_data(self, partition_book: Any) -> None:
        """There is nothing to map: every process reaches all rows through `pull` and `push`."""

    def get_data_meta(self, name: str) -> tuple[torch.dtype, tuple[int, int]]:
        tensor = self._tensor(name)
        return torch.float32, (tensor.rows, tensor.width)

    def data_name_list(self) -> list[str]:
        return sorted(self._tensors)

    def gdata_name_list(self) -> list[str]:
        return sorted(self._graph_names)

    def _by_name(self) -> dict[str, _Rows]:
        return {name: _Rows(self, tensor) for name, tensor in list(self._tensors.items())}

    def pull(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """The rows, on the CPU."""
        handler = self._handlers.get(("pull", name))
        return handler(self._by_name(), name, ids) if handler else _Rows(self, self._tensor(name))[ids]

    def push(self, name: str, ids: torch.Tensor, data: torch.Tensor) -> None:
        if handler := self._handlers.get(("push", name)):
            handler(self._by_name(), name, ids, data)
        else:
            _Rows(self, self._tensor(name))[ids] = data

    def push_async(self, name: str, ids: torch.Tensor, data: torch.Tensor) -> recore.Future[None]:
        """Writes a copy in the background. Later calls see it."""
        tensor, futures = self._tensor(name), []
        self._change(tensor, ids, data, lambda *call: futures.append(view(tensor.width).write_async(*call)))
        _finish_at_exit()
        return futures[0]

    def register_pull_handler(self, name: str, func: Callable[..., torch.Tensor]) -> None:
        """`func(tensors, name, ids)` takes the place of this process's `pull`.

        It may index `tensors[name]`.
        """
        self._handlers["pull", self._tensor(name).name] = func

    def register_push_handler(self, name: str, func: Callable[..., None]) -> None:
        """Likewise `func(tensors, name, ids, data)` for `push`."""
        self._handlers["push", self._tensor(name).name] = func

    def prefetch(self, ids: torch.Tensor) -> int:
        """Starts a read. Where tensors have the same ids, it reads the one that was last made or changed."""
        known = map(self._tensor, sorted(self._tensors, key=self._times.__getitem__))
        return self._prefetches.start(_tensors.keys_without_name(_ids(ids), known))

    def wait_and_get(
        self, prefetch_id: int, embedding_dim: int, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        return self._prefetches.wait(prefetch_id, embedding_dim)[0].to(device)

    def update(self, name: str, ids: torch.Tensor, grads: torch.Tensor, *, lr: float | None = None) -> None:
        """One step of the servers' optimizer, at its own rate unless `lr` is given."""
        tensor = self._tensor(name)

        def send(keys: torch.Tensor, rows: torch.Tensor) -> None:
            # With its sign, the width names a view that no operator uses, and so whose rate is ours to set.
            table = store().table(f"+{tensor.width}/{name}")
            table.lr = table.optimizer.lr if lr is None else lr
            table.update(keys, rows)

        self._change(tensor, ids, grads, send)

    def local_lookup_flat(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """The rows, on the device of the ids."""
        return _Rows(self, self._tensor(name))[ids].to(ids.device)

    def local_update_flat(self, name: str, ids: torch.Tensor, grads: torch.Tensor) -> None:
        self.update(name, ids, grads)

    def update_async(
        self, name: str, ids: torch.Tensor, grads: torch.Tensor, *, lr: float | None = None
    ) -> int:
        """Queues a copy, which `wait` or `flush_async_updates` sends, or else the process's exit."""
        ids, handle = _ids(ids).clone(), next(self._counter)
        grads = _rows(self._tensor(name), ids, grads).clone()
        self._queued[handle] = lambda: self.update(name, ids, grads, lr=lr)
        _finish_at_exit()
        return handle

    def wait(self, handle: int) -> None:
        """Sends that update, unless it has been sent. One that fails is not sent again."""
        with self._lock:
            self._queued.pop(handle, lambda: None)()

    def flush_async_updates(self) -> None:
        for handle in list(self._queued):
            self.wait(handle)

    @runtime_errors()
    def barrier(self) -> None:
        """Finishes this process's writes and queued updates, then waits for `torch.distributed`'s ranks."""
        self.flush_async_updates()
        store().flush()
        if is_distributed():
            torch.distributed.barrier()

    @runtime_errors()
    def exists(self, name: str, ids: torch.Tensor) -> torch.Tensor:
        """A mask of the ids that have a row."""
        tensor = self._tensor(name)
        return torch.from_numpy(view(tensor.width).contains(tensor.keys(_ids(ids))))

    @runtime_errors()
    def delete(self, name: str, ids: torch.Tensor) -> int:
        """Deletes rows, and returns how many there were."""
        tensor = self._tensor(name)
        count = view(tensor.width).delete(keys := tensor.keys(_ids(ids)))
        self._prefetches.invalidate(keys)
        return count

    @runtime_errors()
    def delete_data(self, name: str) -> None:
        """Deletes the rows within the tensor's shape, and frees its name."""
        with self._lock:
            tensor = self._tensor(name)
            for _, keys in _tensors.reserved(tensor).chunks():
                view(tensor.width).delete(keys)
            self._prefetches.invalidate(None)
            _filling.unmark_filled(tensor)
            _tensors.release(self._tensors.pop(name))
            self.part_policy.pop(name, None)
            self._graph_names.discard(name)
            self._handlers = {key: handler for key, handler in self._handlers.items() if key[1] != name}

    def count_nonzero(self, name: str) -> int:
        tensor = self._tensor(name)
        return sum(int(read(keys, tensor.width).count_nonzero()) for _, keys in tensor.chunks())

    @runtime_errors()
    def get_partid(self, name: str, id_tensor: torch.Tensor) -> torch.Tensor:
        """Each id's shard."""
        return torch.from_numpy(
            _sharding.shards_of(self._tensor(name).keys(_ids(id_tensor)).numpy().view(np.uint64))
        )

    def clear(self) -> None:
        """Drops every row of the store. This process's names stay, and its queued updates go."""
        with self._replacing_rows():
            _metadata.table().clear()

    @runtime_errors()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves every row of the store to a directory, atomically. Stop other writers first."""
        self.flush_async_updates()
        _files.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces every row of the store with what `save` wrote."""
        with self._replacing_rows():
            _files.load(path)

    def set_ps_config(self, host: str, port: int) -> None:
        """Moves to another server. The names go along, and the rows do not."""
        self.flush_async_updates()
        with self._replacing_rows():
            ops.set_ps_config(host, port)

    def current_ps_backend(self) -> str:
        return str(ops.current_ps_backend())

    def set_ps_backend(self, backend: str) -> None:
        """With "hierkv" the rows are in this process, and otherwise on the servers. The names go along."""
        if not isinstance(backend, str) or not backend:
            raise ValueError("backend must be a non-empty string")
        if backend.lower() != self.current_ps_backend():
            self.flush_async_updates()
            with self._replacing_rows():
                ops.set_ps_backend(backend)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@functools.cache
def _finish_at_exit() -> None:
    """The store is open by now, so this comes before its closing. Handlers run last to first."""
    atexit.register(lambda: store().flush())
    atexit.register(get_kv_client().flush_async_updates)


def get_kv_client() -> RecStoreClient:
    return RecStoreClient()
