"""A step of `Model.fit` on 26 tables: a collection, separate layers, and Keras's own layer."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import recore
import recore.tensorflow
import tensorflow as tf

from .common import BEGIN, heading, line, medians, versus

NAMES = [f"f{number}" for number in range(26)]
WIDTH, RATE = 16, 0.01

LookUp = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@contextmanager
def serving() -> Iterator[str]:
    command = [str(Path(sys.executable).with_name("recore")), "serve", "--listen", ":0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def tables(store: recore.Store, prefix: str, rows: int) -> dict[str, recore.Table]:
    made = {name: store.create_table(prefix + name, WIDTH) for name in NAMES}
    for table in made.values():
        table.write(np.arange(rows), np.full((rows, WIDTH), 0.01, np.float32))
    return made


def separately(layers: Mapping[str, Any]) -> LookUp:
    return lambda ids: {name: layer(ids[name]) for name, layer in layers.items()}


def entrant(look_up: LookUp, rows: int, batch: int, steps: int) -> Callable[[], float]:
    """Gives thousands of samples a second, from the end of an epoch's first step to the end of its last."""
    ids = {name: keras.Input((), dtype="int64", name=name) for name in NAMES}
    joined = keras.layers.Concatenate()(list(look_up(ids).values()))
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(32, "relu")(joined)))
    model.compile(keras.optimizers.Adagrad(RATE), "binary_crossentropy")
    rng, ends = np.random.default_rng(0), []
    features = {name: rng.integers(rows, size=steps * batch) for name in NAMES}
    data = (
        tf.data.Dataset.from_tensor_slices((features, rng.integers(2, size=steps * batch)))
        .batch(batch)
        .cache()
    )
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )

    def run() -> float:
        ends.clear()
        model.fit(data, shuffle=False, verbose=0, callbacks=[clock])
        return batch * (steps - 1) / (ends[-1] - ends[0]) / 1e3

    run()
    return run


def run(rows: int, rounds: int, steps: int = 100) -> None:
    rows = max(1, rows // 100)
    print(BEGIN, end="")
    title = f"A step of fit on 26 tables of {rows:,} rows (thousands of samples a second)"
    heading(
        title,
        "Store",
        "Batch",
        "Collection / separate layers",
        "Collection / Keras's own layer",
    )
    with serving() as address, recore.connect(address, "tcp") as remote, recore.open() as embedded:
        for place, store in (("embedded", embedded), ("a server, TCP", remote)):
            together, apart = (tables(store, prefix, rows) for prefix in ("together-", "apart-"))
            for batch in (256, 4096):
                look_ups: list[LookUp] = [
                    recore.tensorflow.EmbeddingCollection(together),
                    separately({name: recore.tensorflow.Embedding(it) for name, it in apart.items()}),
                    separately({name: keras.layers.Embedding(rows, WIDTH) for name in NAMES}),
                ]
                ours, *others = medians([entrant(it, rows, batch, steps) for it in look_ups], rounds)
                line(place, f"{batch:,}", *(versus(ours, it) for it in others))


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
