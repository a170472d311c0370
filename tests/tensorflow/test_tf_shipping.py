"""String ids, and portable models."""

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rtf
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

WORDS = [["a", ""], ["é" * 40, "a"]]
IDS = np.array([[0, 5, -1], [2**63 - 1, 5, 5], [-(2**63), 0, 0], [77, 78, 5]])


def test_the_op_has_recores_keys():
    for hash in (rtf.hash, tf.function(rtf.hash)):
        assert_array_equal(hash(tf.constant(WORDS)), recore.hash(WORDS))
        assert hash(tf.ragged.constant([["a"], []])).to_list() == [[recore.hash("a")], []]
    with pytest.raises(recore.InvalidArgumentError, match="only strings"):
        rtf.hash(tf.constant([1]))


def test_a_layer_takes_strings_in_every_layout():
    layer, dense = rtf.Embedding(3, "mean", padding_id=""), tf.constant(WORDS)
    wanted = layer(recore.hash(WORDS))
    assert_array_equal(wanted[0], layer.table.read(["a"])[0])
    for ids in (
        WORDS,
        np.array(WORDS),
        dense,
        tf.RaggedTensor.from_tensor(dense),
        tf.sparse.from_dense(dense),
    ):
        assert_array_equal(layer(ids), wanted)
    with pytest.raises(recore.InvalidArgumentError, match='padding_id=""'):
        rtf.Embedding(3, mask_zero=True)(dense)


def test_a_model_of_strings_trains_saves_and_exports(tmp_path):
    layer, words = rtf.Embedding(3, padding_id=""), tf.constant(WORDS)
    model = keras.Sequential(
        [keras.Input((2,), dtype="string"), layer, keras.layers.GlobalAveragePooling1D()]
    )
    model.compile(keras.optimizers.Adagrad(0.5), "mse")
    model.fit(words, np.ones((2, 3)), verbose=0)
    assert len(layer.table) == 2 and "a" in layer.table
    assert_allclose(model(words)[0], layer.table.read(["a"])[0])
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "exported", verbose=False)
    for loaded in (
        keras.saving.load_model(tmp_path / "model.keras"),
        tf.saved_model.load(tmp_path / "exported").serve,
    ):
        assert_allclose(loaded(words), model(words))
    layer.table.configure(init=recore.Zeros())
    with pytest.raises(recore.InvalidArgumentError, match="takes integers"):
        rtf.portable(model)


def functional():
    inputs = {
        "ids": keras.Input((3,), dtype="int64", name="ids"),
        "ragged": keras.Input((None,), dtype="int64", name="ragged", ragged=True),
        "country": keras.Input((1,), dtype="string", name="country"),
    }
    features = {"ids": rtf.Embedding(2, "mean", padding_id=0), "ragged": rtf.Embedding(2, "sqrtn")}
    parts = [
        *rtf.EmbeddingCollection(features)({name: inputs[name] for name in features}).values(),
        keras.layers.GlobalAveragePooling1D()(rtf.Embedding(9, 2, mask_zero=True)(inputs["ids"])),
        keras.ops.cast(
            keras.layers.StringLookup(vocabulary=["fr"], output_mode="multi_hot")(inputs["country"]),
            "float32",
        ),
    ]
    joined = keras.layers.BatchNormalization()(keras.layers.Concatenate()(parts))
    return keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(joined)))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.bag, self.top = rtf.Embedding(2, "sum"), keras.layers.Dense(1)

    def call(self, inputs):
        return self.top(self.bag(inputs["ids"], tf.fill(tf.shape(inputs["ids"]), 0.5)))


FEED = """{
    "ids": tf.constant(IDS), "ragged": tf.RaggedTensor.from_tensor(tf.constant(IDS), [3, 0, 1, 2]),
    "country": tf.constant([["fr"], ["de"]] * 2),
}"""


def test_portable_models_are_served_without_recore(tmp_path, python):
    feed, wanted = eval(FEED), {}
    for name, model, inputs in (
        ("functional", functional(), feed),
        ("subclassed", Subclassed(), {"ids": feed["ids"]}),
    ):
        model.compile(keras.optimizers.Adagrad(0.5), "mse")
        model.train_on_batch({key: it[:3] for key, it in inputs.items()}, np.ones((3, 1)))
        with pytest.raises(recore.InvalidArgumentError, match=r"configure\(init=recore.Zeros\(\)\)"):
            rtf.portable(model)
        tables = [it.table for it in model._flatten_layers() if isinstance(it, rtf.Embedding)]
        for table, init in zip(tables, [recore.Constant(0.5), recore.Zeros(), recore.Zeros()], strict=False):
            table.configure(init=init)
        portable, wanted[name] = rtf.portable(model), model(inputs).numpy().tolist()
        model.train_on_batch(inputs, np.ones((4, 1)))
        assert_allclose(portable(inputs), wanted[name], atol=1e-6)
        portable.export(tmp_path / name, verbose=False)
        with pytest.raises(NotImplementedError, match="only for `export`"):
            portable.save(tmp_path / "portable.keras")
    served = python(f"""
import sys, numpy as np, tensorflow as tf
IDS = np.array({IDS.tolist()})
feed = {FEED}
for name, wanted in {wanted}.items():
    loaded = tf.saved_model.load("{tmp_path}/" + name)
    inputs = feed if name == "functional" else {{"ids": feed["ids"]}}
    np.testing.assert_allclose(loaded.serve(inputs), wanted, atol=1e-6)
assert "recore" not in sys.modules
""")
    assert served.returncode == 0, served.stderr
