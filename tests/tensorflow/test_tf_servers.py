"""The ops and the layer on a store that is on servers."""

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf
from keras_twins import MATRIX, build, data, fit, twins

IDS = np.array([[7, -1], [2**62, 7], [3, 4]])


@pytest.fixture
def remote():
    with (
        recore.serve() as first,
        recore.serve() as second,
        recore.connect([first.address, second.address], name="remote") as store,
    ):
        yield store


def trained(store, **options):
    keras.utils.set_random_seed(0)
    table = store.create_table("t", 4, recore.Adagrad(0.1), recore.Normal())
    layers = [keras.Input((2,), dtype="int64"), rt.Embedding(table, "sum", **options), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    model.train_on_batch(IDS, np.ones(3))
    return model


def test_the_ops_run_in_order(remote):
    table = remote.create_table("t", 1, recore.SGD(lr=1.0))

    @tf.function
    def step():
        rt.write(table, [1], [[5.0]])
        rt.update(table, [1, 2], [[1.0], [1.0]])
        return rt.read(table, [1, 2]), rt.pool(table, [1, 2], [0, 2])

    assert [rows.numpy().tolist() for rows in step()] == [[[4], [-1]], [[3]]]


@pytest.mark.parametrize("carry_rows", [True, False])
def test_the_layer_trains_and_is_saved(remote, store, tmp_path, carry_rows):
    model, expected = trained(remote, carry_rows=carry_rows), trained(store)(IDS)
    np.testing.assert_allclose(model(IDS), expected, atol=1e-6)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.layers[0].table.store.servers is None) == carry_rows
    np.testing.assert_allclose(loaded(IDS), expected, atol=1e-6)
    if carry_rows:
        remote.table("t").clear()
        model.load_weights(tmp_path / "model.keras")
        np.testing.assert_allclose(model(IDS), expected, atol=1e-6)


def fitted(table, batches, *callbacks, **options):
    model = build(rt.Embedding(table, weights=MATRIX), keras.optimizers.Adam(0.05))
    return model, model.fit(batches, verbose=0, shuffle=False, callbacks=list(callbacks), **options).history


@pytest.mark.parametrize("has_known_length", [True, False])
def test_fit_steps_in_the_background_on_batches_of_several_shapes(remote, has_known_length):
    batches = tf.data.Dataset.from_tensor_slices(data()).batch(6)
    batches = batches if has_known_length else batches.filter(lambda *_: True)
    table, seen, theirs = remote.create_table("t", 3), [], twins(lambda: keras.optimizers.Adam(0.05))[1]
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: seen.append(table.steps))
    model, history = fitted(table, batches, note, epochs=2)
    np.testing.assert_allclose(history["loss"], fit(theirs, batch_size=6, epochs=2)["loss"], rtol=1e-5)
    assert seen == list(range(1, 7)) and int(model.optimizer.iterations) == 6
    np.testing.assert_allclose(table.read(range(6)), theirs.get_weights()[0], atol=1e-5)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_step_that_servers_refuse_in_the_background_ends_the_fit(batches):
    ids, saves = np.arange(batches * 600_000).reshape(batches, -1, 3), []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: saves.append(1))
    with recore.serve(memory="8MiB") as server, recore.connect(server.address) as store:
        with pytest.raises(tf.errors.ResourceExhaustedError, match="budget"):
            dataset = tf.data.Dataset.from_tensor_slices((ids, np.ones(ids.shape[:2])))
            fitted(store.create_table("t", 3), dataset, note)
        assert not saves
