"""A made-up click log: who saw which ad, after which others."""

import numpy as np
import tensorflow as tf

#: Each feature's ids are below this. None is 0, which pads a history.
SIZES = {"user": 2000, "ad": 300, "history": 300}

#: The most ads in a history.
HISTORY = 5


def batches(samples: int, size: int, seed: int) -> tf.data.Dataset:
    """Each id has a hidden effect on a click. A few ids are common, and most are rare."""
    hidden, rng = np.random.default_rng(0), np.random.default_rng(seed)
    features, log_odds = {}, np.full(samples, -1.0)
    for name, count in SIZES.items():
        length = HISTORY if name == "history" else 1
        ids = (count ** rng.random((samples, length))).astype(np.int64)
        ids *= np.arange(length) <= rng.integers(length, size=(samples, 1))
        log_odds += (hidden.normal(size=count)[ids] * (ids > 0)).sum(1)
        features[name] = ids if name == "history" else ids[:, 0]
    clicks = (rng.logistic(size=samples) < log_odds).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices((features, clicks)).batch(size)
