"""A made-up click log, with a signal that a model can learn."""

from collections.abc import Iterator

import numpy as np

from .batches import COUNTS, IDS, Samples, log_scale

_RUN = 8192


def read(samples: int) -> Iterator[tuple[Samples, float]]:
    """Each id has a hidden effect on the odds of a click, and so have two of the counts."""
    rng = np.random.default_rng(0)
    vocabularies = np.geomspace(10, 10**7, IDS)
    for start in range(0, samples, _RUN):
        size = min(_RUN, samples - start)
        # Log-uniform ranks: a few ids are common, and most are rare.
        ranks = (vocabularies ** rng.random((size, IDS))).astype(np.uint64)
        ids = (ranks * np.uint64(IDS) + np.arange(IDS, dtype=np.uint64)) * np.uint64(0xD1342543DE82EF95)
        effects = (ids * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)) / 2**23 - 1
        dense = log_scale(np.floor(rng.lognormal(1, 1.5, (size, COUNTS))))
        log_odds = effects[:, :12].sum(axis=1) + 0.4 * (dense[:, 0] - dense[:, 1]) - 1.5
        labels = (rng.logistic(size=size) < log_odds).astype(np.float32)
        yield Samples(labels, dense, ids.view(np.int64)), (start + size) / samples
