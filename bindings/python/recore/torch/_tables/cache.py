"""A module's `cache=`, which its tables share. It takes a GPU's memory only once a lookup is on one."""

import json
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

import recore
from recore import _native

CacheOption = int | str | Mapping[str, Any]


def _as_bytes(size: Any) -> int:
    """A store reads sizes as a cache will, and needs no GPU."""
    try:
        with recore.open(threads=1, memory=size or 0) as store:
            return int(store.stats()["memory"])
    except recore.InvalidArgumentError:
        raise recore.InvalidArgumentError(
            f'cache must be a positive int, which is bytes, or a size like "4GiB"; got {size!r}'
        ) from None


class DeviceCache:
    """Pickles name this class."""

    def __init__(self, option: CacheOption) -> None:
        given = dict(option) if isinstance(option, Mapping) else {"size": option}
        if unknown := given.keys() - {"size", "exclusive"}:
            raise recore.InvalidArgumentError(
                f"a cache's options are size and exclusive; got {unknown.pop()!r}"
            )
        if "size" not in given or not isinstance(exclusive := given.get("exclusive", False), bool):
            raise recore.InvalidArgumentError(
                f"a cache needs a size, and exclusive is True or False; got {option!r}"
            )
        self._options = {"size": _as_bytes(given["size"]), "exclusive": exclusive}
        self._lock = threading.RLock()
        self._native: _native.Cache | None = None
        self._gpu: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceCache, (self._options,)

    def open(self, gpu: int, tables: Callable[[], list[recore.Table]]) -> None:
        """On that GPU, unless it is there already."""
        if self._gpu != gpu:
            with self._lock:
                if self._gpu != gpu:
                    self.close()
                    options = {**self._options, "device": f"{'hip' if torch.version.hip else 'cuda'}:{gpu}"}
                    self._native = _native.Tables([it._native for it in tables()]).new_cache(
                        json.dumps(options)
                    )
                    self._gpu = gpu

    def close(self) -> None:
        with self._lock:
            if self._native is not None:
                try:
                    self._native.close()
                except recore.NonFiniteError:  # It has closed all the same.
                    self._native = self._gpu = None
                    raise
            self._native = self._gpu = None

    def stats(self) -> dict[str, Any] | None:
        return None if (native := self._native) is None else dict(json.loads(native.stats()))
