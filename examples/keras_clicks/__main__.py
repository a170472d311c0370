"""Trains one click model twice from the same start. Only the name of its embedding layer differs."""

import argparse
from typing import Any

import keras
import numpy as np
import recore.tensorflow

from .log import HISTORY, SIZES, batches

WIDTH, BATCH = 8, 256


def build(embedding: type[keras.layers.Layer]) -> keras.Model:
    user = keras.Input((), dtype="int64", name="user")
    ad = keras.Input((), dtype="int64", name="ad")
    history = keras.Input((HISTORY,), dtype="int64", name="history")
    features = [
        embedding(SIZES["user"], WIDTH)(user),
        embedding(SIZES["ad"], WIDTH)(ad),
        keras.layers.GlobalAveragePooling1D()(embedding(SIZES["history"], WIDTH, mask_zero=True)(history)),
    ]
    hidden = keras.layers.Dense(32, "tanh")(keras.layers.Concatenate()(features))
    model = keras.Model(
        {"user": user, "ad": ad, "history": history}, keras.layers.Dense(1, "sigmoid")(hidden)
    )
    model.compile(keras.optimizers.Adagrad(0.3, clipnorm=1.0), "binary_crossentropy", metrics=["auc"])
    return model


def train(name: str, model: keras.Model, samples: int) -> Any:
    """Returns its predictions for samples that it has not seen."""
    model.fit(batches(samples, BATCH, 1), shuffle=False, verbose=0)
    unseen = batches(5000, 1000, 2)
    loss, auc = model.evaluate(unseen, verbose=0)
    print(f"{name:<28} loss {loss:.5f}  AUC {auc:.4f}")
    return model.predict(unseen, verbose=0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="keras_clicks", description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000, help="how many to generate and train on")
    parser.add_argument("--export", metavar="DIR", help="write recore's model there, as a SavedModel")
    options = parser.parse_args()
    if not 1 <= options.samples <= 10**8:
        parser.error("--samples must be from 1 to 100,000,000")

    keras.utils.set_random_seed(0)
    ours, theirs = build(recore.tensorflow.Embedding), build(keras.layers.Embedding)
    theirs.set_weights(ours.get_weights())
    predictions = train("recore.tensorflow.Embedding", ours, options.samples)
    expected = train("keras.layers.Embedding", theirs, options.samples)
    print(f"no prediction differs by more than {np.abs(predictions - expected).max():.1e}")
    if options.export:
        ours.export(options.export, verbose=False)


main()
