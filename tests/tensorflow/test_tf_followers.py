"""A Keras model that serves from a follower."""

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt

IDS = np.array([[1, 2], [3, 2**40]])


@pytest.mark.parametrize("carry_rows", [True, False])
def test_it_loads_the_dense_weights_and_keeps_the_latest_rows(tmp_path, carry_rows):
    def model(table):
        layer = rt.Embedding(table, combiner="sum", carry_rows=carry_rows)
        return keras.Sequential([keras.Input((2,), dtype="int64"), layer, keras.layers.Dense(1)])

    with (
        recore.serve(path=tmp_path / "shard") as server,
        recore.connect(server.address, name="trained") as store,
    ):
        trained = model(table := store.create_table("item", 4, recore.Adam()))
        table.write([1], np.ones((1, 4)))
        trained.save_weights(file := tmp_path / "m.weights.h5")
        table.write([2], np.ones((1, 4)))
        with recore.follow(server.address, name="served") as follower:
            served = model(follower.table("item"))
            served.load_weights(file)
            np.testing.assert_allclose(served(IDS), trained(IDS), rtol=1e-6)
