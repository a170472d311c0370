"""What earlier releases saved must load. To add a fixture, run this file with its name, such as v2."""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf

SAVED = Path(__file__).with_name("saved")


class Module(tf.Module):
    def __init__(self):
        self.bags = rt.Embedding(1, "sum", optimizer=recore.Adagrad(lr=1.0), init=recore.Constant(0.5))
        self.rows = rt.Embedding(self.bags.table)

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int64)])
    def look_up(self, ids):
        return self.bags(ids) + self.rows(ids[:, 0])


def model():
    return keras.Sequential([keras.Input((2,), dtype="int64"), Module().bags])


def fill(table):
    table.write([-1, 2**40], [[1], [10]], state=[[9], [0]])
    table.steps = 3


def check(table):
    assert np.hstack(table.read([-1, 2**40, 7], state=True)).tolist() == [[1, 9], [10, 0], [0.5, 0]]
    assert (len(table), table.steps) == (2, 3)


@pytest.mark.parametrize("folder", sorted(SAVED.iterdir()), ids=lambda it: it.name)
def test_it_loads(folder):
    module, ids = Module(), tf.constant([[-1, 7], [7, 2**40]], tf.int64)
    tf.train.Checkpoint(module=module).read(str(folder / "checkpoint")).assert_consumed()
    check(module.bags.table)
    check(keras.saving.load_model(folder / "model.keras").layers[0].table)

    loaded = tf.saved_model.load(folder / "model")
    with tf.GradientTape() as tape:
        rows = loaded.look_up(ids)
    assert rows.numpy().tolist() == [[2.5], [11]]
    weights = tape.watched_variables()
    keras.optimizers.SGD().apply(tape.gradient(rows, weights, tf.constant([[2.0], [0.0]])), weights)
    assert float(loaded.look_up([[-1]])[0, 0]) == pytest.approx(2 * (1 - 4 / 5))


def referring(store):
    layer = rt.Embedding(
        store.create_table("t", 1, init=recore.Constant(0.5), exist_ok=True), carry_rows=False
    )
    return keras.Sequential([keras.Input((), dtype="int64"), layer])


@pytest.mark.parametrize(("version", "row"), [("v1", 2), ("v2", 1)])
def test_a_file_that_refers_to_a_store_loads(tmp_path, version, row):
    """Format 1 has no checkpoint in it, and leaves the store as it is."""
    with recore.open(shutil.copytree(SAVED / version / "store", tmp_path / "store"), name="fixture"):
        assert keras.saving.load_model(SAVED / version / "referring.keras")(np.array([7])) == row


def save_referring(folder):
    """A checkpoint notes its file's path, so this saves under one that says nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        with recore.open(f"{scratch}/store", name="fixture") as store:
            referred = referring(store)
            store.table("t").write([7], [[1]])
            referred.save(f"{scratch}/referring.keras")
            store.table("t").write([7], [[2]])
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("lock", "reserve"), dirs_exist_ok=True)


@pytest.mark.parametrize("name", ["_layer.Embedding", "_collection.EmbeddingCollection"])
def test_old_pickles_find_the_layers(name):
    module, name = name.split(".")
    assert pickle.loads(f"crecore.tensorflow.{module}\n{name}\n.".encode()) is getattr(rt, name)


if __name__ == "__main__":
    folder, module, sequential = SAVED / sys.argv[1], Module(), model()
    fill(module.bags.table)
    fill(sequential.layers[0].table)
    tf.train.Checkpoint(module=module).write(str(folder / "checkpoint"))
    tf.saved_model.save(module, folder / "model")
    sequential.save(folder / "model.keras")
    save_referring(folder)
