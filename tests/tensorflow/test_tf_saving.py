"""Checkpoints, SavedModels and Keras's own files."""

import gc
import json
import shutil
import threading

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf
from recore.tensorflow._ops.library import handle_of

IDS = np.array([[1, -1], [2**62, 1], [-(2**63), 0]])
#: With keys that no step has seen, which read from the initializer.
PROBE = np.concatenate([IDS, [[77, 78]]])


def model_of(table=2, **options):
    if table == 2:
        options.setdefault("optimizer", recore.Adam(lr=0.1))
    ids = keras.Input((2,), dtype="int64", name="ids")
    return keras.Model(ids, keras.layers.Dense(1)(rt.Embedding(table, "sum", name="bags", **options)(ids)))


def table_of(model):
    return model.get_layer("bags").table


def train(model, call=None):
    with tf.GradientTape() as tape:
        loss = tf.square((call or model)(IDS) - 1)
    weights = list(model.trainable_variables)
    keras.optimizers.SGD(0.1).apply(tape.gradient(loss, weights), weights)
    return model


def contents(table):
    return [*table.read(PROBE.ravel(), state=True, found=True), len(table), table.steps, table.lr]


def by_checkpoint(source, target, path):
    tf.train.Checkpoint(model=target).read(
        tf.train.Checkpoint(model=source).write(path / "c")
    ).assert_consumed()
    return target


def by_function(source, target, path):
    written = tf.function(tf.train.Checkpoint(model=source).write)(str(path / "c"))
    tf.train.Checkpoint(model=target).read(written.numpy().decode())
    return target


def by_weights(source, target, path):
    source.save_weights(path / "m.weights.h5")
    target.load_weights(path / "m.weights.h5")
    return target


def by_keras_file(source, _, path):
    source.save(path / "m.keras")
    return keras.saving.load_model(path / "m.keras")


@pytest.mark.parametrize("copy", [by_checkpoint, by_function, by_weights, by_keras_file])
def test_a_restored_model_trains_on_as_the_original_does(tmp_path, copy):
    model, other = train(train(model_of())), model_of()
    table_of(model).lr = 0.05
    table_of(other).write([77], [[9, 9]])
    other = copy(model, other, tmp_path)
    np.testing.assert_equal(contents(table_of(other)), contents(table_of(model)))
    np.testing.assert_array_equal(train(other)(PROBE), train(model)(PROBE))
    assert table_of(other).steps == 3


@pytest.mark.parametrize("copy", [by_checkpoint, by_weights])
def test_an_empty_table_and_one_of_many_batches(tmp_path, rows_of, copy):
    def wide():
        return keras.Sequential(
            [keras.Input((1,), dtype="int64"), rt.Embedding(4096, optimizer=recore.Adagrad())]
        )

    source, keys = wide(), np.arange(1100) * -7
    assert len(copy(source, wide(), tmp_path).layers[0].table) == 0
    source.layers[0].table.write(keys, rows_of(keys, 4096), rows_of(keys + 1, 4096))
    restored = copy(source, wide(), tmp_path).layers[0].table.read(keys, state=True)
    assert all(map(np.array_equal, restored, (rows_of(keys, 4096), rows_of(keys + 1, 4096))))


def test_a_table_that_the_user_holds_survives_a_restore(tmp_path):
    model, other = train(model_of()), model_of()
    held, predict = table_of(other), tf.function(other)
    predict(PROBE)
    by_checkpoint(model, other, tmp_path)
    np.testing.assert_equal(contents(held), contents(table_of(model)))
    np.testing.assert_array_equal(predict(PROBE), model(PROBE))


def test_state_of_one_width_and_another_meaning_starts_afresh(tmp_path):
    model = train(model_of(optimizer=recore.RMSprop(momentum=0.5)))
    other = by_checkpoint(model, model_of(optimizer=recore.RMSprop(centered=True)), tmp_path)
    keys = next(table_of(model).scan())[0]
    assert (
        table_of(model).read(keys, state=True)[1].any()
        and not table_of(other).read(keys, state=True)[1].any()
    )


def test_another_optimizer_starts_afresh(tmp_path):
    model = train(model_of())
    other = by_checkpoint(
        model, model_of(optimizer=recore.Adagrad(0.5, initial_accumulator_value=3)), tmp_path
    )
    np.testing.assert_array_equal(other(PROBE), model(PROBE))
    table = table_of(other)
    assert (table.read([1], state=True)[1].tolist(), table.steps, table.lr) == ([[3, 3]], 0, 0.5)


@pytest.mark.parametrize(
    ("width", "options", "cause"),
    [
        (3, {}, "saved rows"),
        (2, {"max_rows": 4}, "5 rows, but the table has max_rows=4"),
    ],
)
def test_a_checkpoint_that_does_not_fit_leaves_the_table_alone(tmp_path, store, width, options, cause):
    table = store.create_table("t", width, **options)
    table.write([5], [[5] * width])
    path = tf.train.Checkpoint(it=train(model_of()).get_layer("bags")._resource).write(tmp_path / "c")
    with pytest.raises(recore.InvalidArgumentError, match=cause):
        tf.train.Checkpoint(it=rt.Embedding(table)._resource).read(path)
    assert (len(table), table.read([5]).tolist()) == (1, [[5] * width])


def test_weights_without_a_table_are_refused(tmp_path):
    class Embedding(keras.layers.Dense):
        """It is saved under the same name."""

    keras.Sequential([keras.Input((1,)), Embedding(2)]).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="holds no table"):
        keras.Sequential([keras.Input((1,)), rt.Embedding(2)]).load_weights(tmp_path / "m.weights.h5")


def test_layers_that_shared_a_table_still_do(tmp_path, store):
    table, ids = store.create_table("t", 2), keras.Input((2,), dtype="int64")
    model = keras.Model(ids, rt.Embedding(table, "sum")(ids) + rt.Embedding(table, "mean")(ids))
    first, second = (it.table for it in by_keras_file(model, None, tmp_path).layers[1:3])
    assert first is second and first.store.name != store.name


@keras.saving.register_keras_serializable("test")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.bags, self.dense = rt.Embedding(2, "sum"), keras.layers.Dense(1)

    def call(self, ids):
        return self.dense(self.bags(ids))


def test_a_subclassed_model_which_keras_rebuilds_with_floats(tmp_path):
    model = Subclassed()
    model.compile("adam", "mse")
    model.fit(IDS, np.ones(3), verbose=0)
    np.testing.assert_array_equal(by_keras_file(model, None, tmp_path)(PROBE), model(PROBE))
    model.export(tmp_path / "m", input_signature=[tf.TensorSpec([None, 2], tf.int64)], verbose=False)
    loaded = tf.saved_model.load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.serve(PROBE), model(PROBE))


def test_a_clone_has_a_table_of_its_own():
    model = train(model_of())
    clone = keras.models.clone_model(model)
    assert (len(table_of(clone)), table_of(clone).optimizer) == (0, table_of(model).optimizer)


def test_a_saved_model_moves_to_a_new_process_and_trains_there(tmp_path, python):
    model = train(model_of())
    model.export(tmp_path / "saved", verbose=False)
    shutil.move(tmp_path / "saved", tmp_path / "moved")
    done = python(f"""
import json, keras, tensorflow as tf, recore.tensorflow
path, probe = {str(tmp_path / "moved")!r}, {PROBE.tolist()}
loaded = tf.saved_model.load(path)
results = [loaded.signatures["serving_default"](tf.constant(probe, tf.int64))["output_0"].numpy()]
with tf.GradientTape() as tape:
    loss = tf.square(loaded.serve({IDS.tolist()}) - 1)
weights = list(loaded.trainable_variables)
keras.optimizers.SGD(0.1).apply(tape.gradient(loss, weights), weights)
results.append(loaded.serve(probe).numpy())

# As TensorFlow Serving loads it.
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    signature = tf.compat.v1.saved_model.load(session, ["serve"], path).signature_def["serving_default"]
    feed = {{signature.inputs["ids"].name: probe}}
    results += [session.run(signature.outputs["output_0"].name, feed) for _ in range(2)]
print(json.dumps([it.tolist() for it in results]))
""")
    assert done.returncode == 0, done.stderr
    before, after = model(PROBE), train(model)(PROBE)
    assert not np.allclose(before, after)
    np.testing.assert_allclose(json.loads(done.stdout), [before, after, before, before], atol=1e-6)


class Trainer(tf.Module):
    def __init__(self):
        self.layer = rt.Embedding(1, optimizer=recore.SGD(lr=1.0), init=recore.Zeros())
        self.optimizer = keras.optimizers.SGD()
        self.optimizer.build(self.layer.weights)

    @tf.function(input_signature=[])
    def step(self):
        with tf.GradientTape() as tape:
            row = self.layer([7])
        self.optimizer.apply(tape.gradient(row, self.layer.weights))
        return row[0, 0]


def test_each_load_has_its_own_tables(tmp_path):
    trainer = Trainer()
    trainer.step()
    tf.saved_model.save(trainer, tmp_path)
    trainer.step()
    first, second = tf.saved_model.load(tmp_path), tf.saved_model.load(tmp_path)
    tf.random.set_seed(0)  # This empties TensorFlow's cache of kernels.
    assert [float(it.step()) for it in (first, first, second, trainer)] == [-1, -2, -1, -2]


def test_a_loaded_table_goes_with_its_model(tmp_path):
    train(model_of()).export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    loaded.serve(PROBE)
    store = bytes(handle_of(loaded._misc_assets[0]).numpy()).partition(b"\0")[0].decode()
    assert recore.find(store).stats()["rows"] == 5
    del loaded
    while gc.collect():
        pass
    with pytest.raises(recore.NotFoundError):
        recore.find(store)


def test_a_table_that_was_not_restored_cannot_be_read(tmp_path):
    train(model_of()).export(tmp_path, verbose=False)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        rows = tf.saved_model.load(tmp_path).serve(PROBE)
        session.run([tf.compat.v1.global_variables_initializer(), tf.compat.v1.tables_initializer()])
        with pytest.raises(tf.errors.NotFoundError, match='no table named "restored rows"'):
            session.run(rows)


def test_a_checkpoint_in_the_background_holds_the_rows_at_its_start(tmp_path, monkeypatch):
    layer, other, has_moved_on = rt.Embedding(1), rt.Embedding(1), threading.Event()
    checkpoint = tf.train.Checkpoint(it=layer._resource)
    write = checkpoint._write
    monkeypatch.setattr(
        type(checkpoint),
        "_write",
        lambda self, *it, **named: has_moved_on.wait() and write.__func__(self, *it, **named),
    )
    for value in (1, 2):
        has_moved_on.clear()
        layer.table.write([7], [[value]])
        path = checkpoint.save(tmp_path / "c", tf.train.CheckpointOptions(enable_async=True))
        layer.table.write([7], [[9]])
        has_moved_on.set()
        checkpoint.sync()
        tf.train.Checkpoint(it=other._resource).restore(path).expect_partial()
        assert other.table.read([7]) == value


def test_formats_that_would_lose_rows_are_refused(tmp_path):
    with pytest.raises(recore.InvalidArgumentError, match=r"\.h5 file cannot"):
        model_of().save(tmp_path / "m.h5")
    model_of().export(tmp_path / "saved", verbose=False)
    outer = keras.Sequential([keras.Input((2,), dtype="int64"), keras.layers.TFSMLayer(tmp_path / "saved")])
    outer.save_weights(tmp_path / "m.weights.h5")
    outer.compile("sgd", "mse", jit_compile=False)
    outer.fit(IDS, np.ones(3), verbose=0)
    with pytest.raises(recore.InvalidArgumentError, match=r"use model\.export"):
        outer.save_weights(tmp_path / "m.weights.h5")
    outer.export(tmp_path / "again", verbose=False)
    again = tf.saved_model.load(tmp_path / "again")
    np.testing.assert_array_equal(again.serve(PROBE), outer(PROBE))


@pytest.mark.parametrize("carry_rows", [False, True])
def test_a_checkpoint_and_its_layer_must_agree_on_carrying_rows(tmp_path, carry_rows):
    store = recore.open(name=f"carrying-{carry_rows}")
    source = model_of(store.create_table("a", 2), carry_rows=carry_rows)
    target = model_of(store.create_table("b", 2), carry_rows=not carry_rows)
    with pytest.raises(tf.errors.NotFoundError, match="not found in checkpoint"):
        by_checkpoint(source, target, tmp_path)
    with pytest.raises(ValueError, match=r"holds no table|carry_rows=False"):
        by_weights(source, target, tmp_path)


def test_other_layers_of_the_table_are_not_in_a_checkpoint(tmp_path, store):
    models = [model_of(table) for table in [store.create_table("a", 2)] * 2]
    other = by_checkpoint(train(models[1]), model_of(store.create_table("b", 2)), tmp_path)
    assert len(table_of(other)) == 5


def test_a_saved_model_without_its_rows_does_not_load(tmp_path):
    train(model_of()).export(tmp_path, verbose=False)
    (data,) = tmp_path.glob("variables/*.data-*")
    data.write_bytes(data.read_bytes()[:10])
    with pytest.raises((tf.errors.OpError, RuntimeError, IndexError)):
        tf.saved_model.load(tmp_path)


def test_a_model_may_only_name_its_table(tmp_path):
    with recore.open(tmp_path / "store", name="items") as store:
        model = train(model_of(store.create_table("t", 2, recore.SGD(lr=0.1)), carry_rows=False))
        model.export(tmp_path / "saved", verbose=False)
        model.save(tmp_path / "m.keras")
        checkpoint = tf.train.Checkpoint(model=model)
        path = checkpoint.write(tmp_path / "c")
        store.table("t").write([77], [[1, 2]])
        checkpoint.read(path).assert_consumed()
        assert 77 not in store.table("t")
        expected = model(PROBE)
        with pytest.raises(recore.InvalidArgumentError, match="agree on carry_rows"):
            rt.Embedding(store.table("t"))
    loaded = tf.saved_model.load(tmp_path / "saved")
    with pytest.raises(tf.errors.NotFoundError, match='no store named "items"'):
        loaded.serve(PROBE)
    with recore.open(tmp_path / "store", name="items", read_only=True):
        np.testing.assert_array_equal(loaded.serve(PROBE), expected)
        np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "m.keras")(PROBE), expected)
