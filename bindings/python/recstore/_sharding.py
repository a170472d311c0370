"""Which server has a key."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._store import store

Words = NDArray[np.uint64]


def _city_hash(keys: Words) -> Words:
    seed = np.uint64(0x9AE16A3B2F90404F)
    factor, shifted = seed + np.uint64(16), keys + seed

    def turn(words: Words, by: int) -> Words:
        return words >> np.uint64(by) | words << np.uint64(64 - by)

    def mix(words: NDArray[Any]) -> Words:
        return np.asarray(words * factor ^ words * factor >> np.uint64(47), np.uint64)

    first, second = turn(keys, 37) * factor + shifted, (turn(shifted, 25) + keys) * factor
    return mix(second ^ mix(first ^ second)) * factor


def count() -> int:
    return len(store().stats().get("shards", [None]))


def shards_of(keys: Words) -> NDArray[np.int64]:
    hashes = _city_hash(keys) if store().stats().get("hash") == "city_hash" else keys
    return (hashes % np.uint64(count())).astype(np.int64)
