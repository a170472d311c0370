"""One model on recore's layer and on Keras's own, from the same weights."""

import keras
import numpy as np
import recore.tensorflow as rt

SIZE, WIDTH = 6, 3
MATRIX = np.random.default_rng(0).normal(0, 0.5, (SIZE, WIDTH)).astype(np.float32)


def data(batches=4, seed=0):
    """Each batch of 4 samples names every row, and some several times."""
    rng = np.random.default_rng(seed)
    ids = [rng.permutation([*range(SIZE), *rng.integers(0, SIZE, 12 - SIZE)]) for _ in range(batches)]
    return np.reshape(ids, (-1, 3)), rng.normal(size=(4 * batches, 1)).astype(np.float32)


IDS, TARGETS = data()


def build(layer, optimizer=None, dtype="int64", **options):
    ids = keras.Input((3,), dtype=dtype)
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 0.5, seed=1))
    model = keras.Model(ids, head(keras.layers.Flatten()(layer(ids))))
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    return model


def twins(make_optimizer=lambda: None, compile_options=None, **options):
    return [
        build(kind(SIZE, WIDTH, weights=[MATRIX], **options), make_optimizer(), **compile_options or {})
        for kind in (rt.Embedding, keras.layers.Embedding)
    ]


def fit(model, ids=IDS, targets=TARGETS, **options):
    return model.fit(ids, targets, **{"batch_size": 4, "shuffle": False, "verbose": 0, **options}).history


def table_of(model):
    return next(it.table for it in model.layers if isinstance(it, rt.Embedding))


def assert_same(ours, theirs, atol=1e-5):
    for pair in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        assert np.isfinite(pair[1]).all()
        np.testing.assert_allclose(*pair, atol=atol, rtol=1e-5)
