"""Whether the arrays of a call share memory."""

from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = list[NDArray[Any]]


def overlaps(outputs: Arrays, inputs: Arrays) -> bool:
    """Whether an output shares a byte with any other array. Inputs are contiguous, as are outputs' rows."""
    if len(outputs) == 1:
        return any(np.shares_memory(outputs[0], it) for it in inputs)
    # Taking an address is slow, so first rule out the inputs that NumPy allocated separately.
    written = {_allocation(it) for it in outputs}
    shared = written | {None}
    suspects = inputs if None in written else [it for it in inputs if _allocation(it) in shared]
    if not suspects and len(written) == len(outputs) and None not in written:
        return False
    arrays = outputs + list({id(it): it for it in suspects}.values())
    for group in _ranges_that_meet(arrays):
        if not _are_column_blocks(group, arrays):
            pairs = combinations(sorted(at for _, at in group), 2)
            if any(a < len(outputs) and np.shares_memory(arrays[a], arrays[b]) for a, b in pairs):
                return True
    return False


def _allocation(array: NDArray[Any]) -> int | None:
    """Identifies the array that owns its memory. None if another library does."""
    owner = array if array.base is None else array.base
    return id(owner) if type(owner) is np.ndarray and owner.flags.owndata else None


def _ranges_that_meet(arrays: Arrays) -> list[list[tuple[int, int]]]:
    """Groups whose address ranges overlap: each array's address and index, sorted."""
    groups: list[list[tuple[int, int]]] = []
    end = 0
    for start, at in sorted([(it.ctypes.data, at) for at, it in enumerate(arrays) if it.size]):
        if start >= end:
            groups.append([])
        groups[-1].append((start, at))
        array = arrays[at]
        end = max(end, start + (len(array) - 1) * array.strides[0] + array.nbytes // len(array))
    return [group for group in groups if len(group) > 1]


def _are_column_blocks(group: list[tuple[int, int]], arrays: Arrays) -> bool:
    """Those of one wide array interleave, yet share nothing. This saves comparing each pair."""
    strides = {arrays[at].strides for _, at in group}
    if len(strides) > 1 or len(stride := strides.pop()) < 2:
        return False
    blocks = pairwise([*group, (group[0][0] + stride[0], 0)])  # The last must end before the second row.
    return all(start + 4 * arrays[at].shape[1] <= after for (start, at), (after, _) in blocks)
