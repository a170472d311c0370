"""Many features in one layer, and how many requests a step makes."""

import json

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf

RAGGED = tf.ragged.constant([[1, 2, 1], [], [2**50], [3, 0]], tf.int64)
DATA = {
    "user": tf.constant([5, 5, -1, 7], tf.int64),
    "history": RAGGED,
    "words": tf.constant([[1, 0, 0], [2, 1, 0]] * 2, tf.int64),
    "tags": RAGGED.to_sparse(),
}
WEIGHTS = RAGGED.with_values([0.5, 2, 1, 3, 0.25, 4])


def features():
    keras.utils.set_random_seed(0)
    user = rt.Embedding(2)
    return {
        "words": rt.Embedding(3, mask_zero=True),
        "user": user,
        "history": rt.Embedding(user.table, "mean"),
        "tags": rt.Embedding(4, "sqrtn"),
    }


def model_of(look_up):
    ids = {
        "user": keras.Input((), dtype="int32", name="user"),
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
        "words": keras.Input((3,), dtype="int64", name="words"),
        "tags": keras.Input((None,), dtype="int64", sparse=True, name="tags"),
    }
    rows = dict(look_up(ids))
    rows["words"] = keras.layers.GlobalAveragePooling1D()(rows["words"])
    joined = keras.layers.Concatenate()([rows[name] for name in ids])
    model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer="ones")(joined))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return train(model)


def train(model):
    model.fit(tf.data.Dataset.from_tensors((DATA, np.arange(4.0))).repeat(3), verbose=0, shuffle=False)
    return model


def test_a_collection_trains_as_its_layers_do_and_is_saved_and_cloned(tmp_path):
    layers = features()
    separate = model_of(lambda ids: {name: layers[name](it) for name, it in ids.items()})
    model = model_of(rt.EmbeddingCollection(features(), name="all"))
    np.testing.assert_allclose(model(DATA), separate(DATA), atol=1e-6)
    model.save(tmp_path / "m.keras")
    loaded, clone = keras.saving.load_model(tmp_path / "m.keras"), keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    np.testing.assert_array_equal(clone(DATA), model(DATA))
    other = model_of(rt.EmbeddingCollection(features(), name="all"))
    path = tf.train.Checkpoint(model=model).write(tmp_path / "c")
    tf.train.Checkpoint(model=train(other)).read(path).expect_partial()
    np.testing.assert_array_equal(other(DATA), model(DATA))
    model.export(tmp_path / "saved", verbose=False)
    exported = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(exported.serve(DATA), model(DATA), atol=1e-6)
    np.testing.assert_array_equal(train(loaded)(DATA), train(model)(DATA))
    for other in (loaded, clone):
        tables = other.get_layer("all").tables
        assert list(tables) == sorted(layers) and tables["user"] is tables["history"]


def test_widths_make_tables_and_weights_are_by_feature(store):
    bags = rt.EmbeddingCollection({"a": 2, "b": 2}, "sum", store=store, optimizer=recore.SGD(0.5))
    rows = bags({"a": RAGGED, "b": RAGGED, "unused": 0}, {"b": WEIGHTS})
    assert store.tables() == ["a", "b"] and bags.tables["a"].optimizer == recore.SGD(0.5)
    assert not np.array_equal(store.table("a").read([1]), store.table("b").read([1]))
    np.testing.assert_array_equal(rows["a"], store.table("a").pool(RAGGED.values, RAGGED.row_splits))
    np.testing.assert_array_equal(
        rows["b"], store.table("b").pool(RAGGED.values, RAGGED.row_splits, WEIGHTS.values)
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: rt.EmbeddingCollection({}), "at least one"),
        (lambda: rt.EmbeddingCollection({"a": rt.Embedding(2)}, "sum"), "its own settings"),
        (lambda: rt.EmbeddingCollection({"a": 2}, carry_rows=False), "needs a store"),
        (lambda: rt.EmbeddingCollection({"a": 2})({"b": [1]}), "lack 'a'"),
        (lambda: rt.EmbeddingCollection({"a": 2})([1]), "must be a dict"),
        (lambda: rt.EmbeddingCollection({"a": 2}, "sum")({"a": [1]}, {"b": [1.0]}), "no feature"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(recore.InvalidArgumentError, match=cause):
        call()


@pytest.mark.parametrize("is_collection", [True, False])
def test_a_step_on_26_tables_is_one_update_for_each_server(tmp_path, is_collection):
    names = [f"f{number}" for number in range(26)]
    with recore.serve() as one, recore.serve() as two, recore.connect([one.address, two.address]) as store:
        layers = {name: rt.Embedding(store.create_table(name, 4), "sum") for name in names}
        ids = {name: keras.Input((2,), dtype="int64", name=name) for name in names}
        rows = (
            rt.EmbeddingCollection(layers)(ids) if is_collection else {it: layers[it](ids[it]) for it in ids}
        )
        model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Concatenate()(list(rows.values()))))
        model.compile("adam", "mse")
        batch = dict.fromkeys(names, np.arange(32).reshape(16, 2)), np.ones(16)
        model.train_on_batch(*batch)
        with recore.trace(tmp_path / "trace.jsonl", rate=10**6):
            model.train_on_batch(*batch)
    spans = [json.loads(it) for it in (tmp_path / "trace.jsonl").read_text().splitlines()]
    requests = [it["name"] for it in spans if it.get("layer") == "server" and it.get("tables")]
    assert sorted(requests) == ["read"] * (2 if is_collection else 52) + ["update"] * 2


def test_tables_are_loaded_by_name(tmp_path):
    def model(*names):
        ids = {name: keras.Input((), dtype="int64", name=name) for name in names}
        return keras.Model(ids, rt.EmbeddingCollection(dict.fromkeys(names, 2))(ids))

    first, second, ids = (
        model("user", "ad"),
        model("ad", "user"),
        dict.fromkeys(["ad", "user"], np.array([7])),
    )
    first.save_weights(path := tmp_path / "m.weights.h5")
    second.load_weights(path)
    np.testing.assert_array_equal(second(ids)["user"], first(ids)["user"])
    with pytest.raises(recore.InvalidArgumentError, match=r"features \['ad', 'user'\] were saved"):
        model("ad", "age", "user").load_weights(path, skip_mismatch=True)
