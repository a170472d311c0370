"""Gives an empty table the rows that a Keras initializer would."""

import random
from typing import Any

import keras
import numpy as np

import recore
from recore._adapters import accepts_init, offer_init

from .._autodiff.anchors import Anchors, size_of
from .._distribute import from_first_worker
from .._saving import arrays

_kinds = keras.initializers


def _equivalent(initializer: Any, size: int, width: int) -> recore.Init | None:
    """One that needs no matrix, and has the same distribution."""
    kind = type(initializer)
    if kind in (_kinds.Zeros, _kinds.Ones):
        return recore.Constant(1.0) if kind is _kinds.Ones else recore.Zeros()
    if kind is _kinds.Constant:
        return recore.Constant(float(initializer.value)) if np.ndim(initializer.value) == 0 else None
    # Keras has drawn a seed if none was given. Drawing another would change the layers after this one.
    seed = getattr(initializer, "seed", None)
    seed = int(from_first_worker(np.int64(seed if isinstance(seed, int) else random.getrandbits(62))))
    if kind is _kinds.RandomUniform:
        return recore.Uniform(initializer.minval, initializer.maxval, seed)
    if kind is _kinds.RandomNormal:
        return recore.Normal(initializer.mean, initializer.stddev, seed)
    if size and kind.__call__ is _kinds.VarianceScaling.__call__:
        fan = {"fan_in": size, "fan_out": width, "fan_avg": (size + width) / 2}[initializer.mode]
        std = (initializer.scale / fan) ** 0.5
        uniform, normal = recore.Uniform(-(3**0.5) * std, 3**0.5 * std, seed), recore.Normal(0, std, seed)
        return {"uniform": uniform, "untruncated_normal": normal}.get(initializer.distribution)
    return None


def initialize(owner: Anchors, weight: Any, initializer: Any) -> None:
    """Does nothing to a table that has rows, or an initializer of its own."""
    table, size = owner.table, size_of(weight)
    init, matrix = _equivalent(initializer, size, table.width), None
    is_new = accepts_init(table) and not len(table)
    # A seed that was given must give the same rows as Keras's layer.
    is_seeded = getattr(initializer, "_init_seed", None) is not None and not isinstance(init, recore.Constant)
    can_hold_matrix = 0 < 4 * size * table.width <= arrays.MATRIX_BYTES and table.admit_after == 1
    if is_new and (init is None or (is_seeded and can_hold_matrix and table.max_rows is None)):
        if not size:
            raise recore.InvalidArgumentError(
                f"{getattr(initializer, '__name__', type(initializer).__name__)} needs an input_dim. Without "
                "one, use RandomUniform, RandomNormal or a constant, or give init="
            )
        matrix = from_first_worker(np.asarray(initializer((size, table.width), dtype="float32"), np.float32))
        init = init or recore.Normal(
            float(matrix.mean()), float(matrix.std()), seed=int(matrix.view(np.uint32).sum())
        )
    if is_new and init is not None:
        offer_init(table, init, "embeddings_initializer")
    if matrix is not None:
        arrays.load(owner, weight, matrix)
