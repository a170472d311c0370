"""Rows go wherever Keras's weights go."""

import copy
import gc
import os
import pickle
import shutil
import time

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf
from keras import callbacks
from keras_twins import IDS, MATRIX, SIZE, TARGETS, WIDTH, assert_same, build, fit, table_of, twins

RAW = IDS * -(2**60) + 7
#: With keys that no step has seen, which read from the initializer.
PROBE = np.concatenate([RAW, IDS, [[77, 78, 2**50]]])


def adam():
    return keras.optimizers.Adam(0.05)


@pytest.fixture
def disk(tmp_path):
    with recore.open(tmp_path / "store", name="disk") as store:
        yield store


@pytest.fixture
def servers(tmp_path):
    with (
        recore.serve(path=tmp_path / "0") as one,
        recore.serve(path=tmp_path / "1") as two,
        recore.connect([one.address, two.address], name="servers") as store,
    ):
        yield store


def on(store, carry_rows=False, name="t"):
    table = store.create_table(name, WIDTH, exist_ok=True)
    return build(rt.Embedding(table, carry_rows=carry_rows), adam())


@pytest.fixture(
    params=[
        pytest.param("sized", marks=pytest.mark.slow),
        "raw",
        "disk",
        pytest.param("servers", marks=pytest.mark.slow),
        pytest.param("servers-carried", marks=pytest.mark.slow),
    ]
)
def case(request):
    """What makes a model, and its ids."""
    kind, _, carried = request.param.partition("-")
    if kind in ("sized", "raw"):
        sizes = (1000, WIDTH) if kind == "sized" else (WIDTH,)
        return lambda: build(rt.Embedding(*sizes), adam()), IDS if kind == "sized" else RAW
    store = request.getfixturevalue(kind)
    return lambda: on(store, bool(carried)), RAW


def test_early_stopping_brings_back_the_best_rows(case):
    make, ids = case
    model, stop = make(), callbacks.EarlyStopping(patience=4, restore_best_weights=True)
    losses = fit(model, ids, validation_data=(ids, -TARGETS), epochs=8, callbacks=[stop])["val_loss"]
    assert min(losses) < losses[-1] - 0.05
    assert model.evaluate(ids, -TARGETS, 4, verbose=0) == pytest.approx(min(losses), rel=1e-6)


def through_a_file(weights, path):
    np.savez(path / "w.npz", *weights)
    with np.load(path / "w.npz") as file:
        return list(file.values())


@pytest.mark.parametrize(
    "carry",
    [lambda it, _: it, through_a_file, lambda it, _: pickle.loads(pickle.dumps(it))],
    ids=["same", "npz", "pickle"],
)
def test_set_weights_takes_what_get_weights_gave(case, carry, tmp_path):
    make, ids = case
    model = make()
    fit(model, ids[:4] * [1, 1, 0], TARGETS[:4])
    weights, expected = carry(model.get_weights(), tmp_path), model(PROBE)
    for _ in range(3):
        fit(model, ids)
        model.get_weights()
        gc.collect()
    model.set_weights(weights)
    np.testing.assert_array_equal(model(PROBE), expected)


@pytest.mark.parametrize("sizes", [(WIDTH,), (1000, WIDTH)])
def test_a_clone_starts_afresh_and_takes_the_weights(sizes):
    model = build(rt.Embedding(*sizes), adam())
    fit(model)
    clone = keras.models.clone_model(model)
    assert not np.array_equal(table_of(clone).read([77]), table_of(model).read([77]))
    clone.set_weights(model.get_weights())
    np.testing.assert_array_equal(clone(PROBE), expected := model(PROBE))
    assert len(table_of(clone)) == SIZE
    clone.compile("sgd", "mse")
    fit(clone)
    np.testing.assert_array_equal(model(PROBE), expected)


def test_layers_of_a_clone_still_share_their_table(store):
    table, ids = store.create_table("t", 2), keras.Input((2,), dtype="int64")
    model = keras.Model(ids, rt.Embedding(table, "sum")(ids) + rt.Embedding(table, "mean")(ids))
    first, second = (it.table for it in keras.models.clone_model(model).layers[1:3])
    assert first is second and first is not table


@pytest.mark.parametrize("way", ["assign", "function", "tree", "deepcopy"])
def test_the_other_ways_to_copy_weights(way):
    source, target = (build(rt.Embedding(WIDTH, name="e"), adam()) for _ in range(2))
    fit(source, RAW), fit(target)

    def assign():
        for to, weight in zip(target.weights, source.weights, strict=True):
            to.assign(weight)

    if way == "tree":
        target, state = source, source.get_state_tree("numpy_array")
        fit(source, RAW)
        expected = source(PROBE)
        source.set_state_tree(state)
        fit(source, RAW)
        np.testing.assert_array_equal(source(PROBE), expected)
    elif way == "deepcopy":
        target = copy.deepcopy(source)
    else:
        (assign if way == "assign" else tf.function(assign))()
    np.testing.assert_array_equal(target(PROBE), source(PROBE))


def test_a_loaded_saved_models_rows_go_with_its_weights(tmp_path):
    build(rt.Embedding(WIDTH)).export(tmp_path, verbose=False)
    model = keras.Sequential([keras.Input((3,), dtype="int64"), keras.layers.TFSMLayer(tmp_path)])
    model.compile(adam(), "mse")
    fit(model, RAW)
    weights, expected = model.get_weights(), model(PROBE)
    fit(model, RAW)
    model.set_weights(weights)
    np.testing.assert_array_equal(model(PROBE), expected)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "gradient_accumulation_steps": 3}])
@pytest.mark.parametrize("file", ["m.weights.h5", "m.keras"])
def test_training_goes_on_from_a_file_of_keras_own_layer(tmp_path, file, options):
    ours, theirs = twins(lambda: keras.optimizers.Adam(0.05, **options))
    fit(theirs)
    (theirs.save if file == "m.keras" else theirs.save_weights)(tmp_path / file)
    table_of(ours).write([2**40], [[1] * WIDTH])
    ours.optimizer.build(ours.trainable_weights)
    ours.load_weights(tmp_path / file)
    fit(ours), fit(theirs)
    assert_same(ours, theirs)


def test_the_optimizers_own_weights_carry_the_rows_state():
    first, second = twins(adam)[0], twins(adam)[0]
    fit(first)
    second.set_weights(first.get_weights())
    second.optimizer.build(second.trainable_weights)
    second.optimizer.set_weights([it.numpy() for it in first.optimizer.variables])
    fit(first), fit(second)
    assert_same(first, second, atol=0)


def test_a_checkpoint_holds_gradients_that_are_accumulating(tmp_path):
    first, second = (
        twins(lambda: keras.optimizers.Adam(0.05, gradient_accumulation_steps=3))[0] for _ in range(2)
    )
    fit(first)
    second.optimizer.build(second.trainable_weights)
    path = tf.train.Checkpoint(model=first).write(tmp_path / "c")
    tf.train.Checkpoint(model=second).read(path).expect_partial()
    fit(first), fit(second)
    assert_same(first, second, atol=0)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (MATRIX[:4], "4 rows, but the layer has input_dim=6"),
        (MATRIX[:, :2], "rows of 3 numbers"),
        (np.empty((0, WIDTH)), "holds no table"),
        (np.array(["{"]), "reference is damaged"),
        (np.zeros(2, [("key", "i8"), ("row", "f4", WIDTH)]), "distinct keys"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(value, cause):
    ids = keras.Input((3,), dtype="int64")
    model = keras.Model(
        ids, [keras.layers.Dense(1)(ids), build(rt.Embedding(SIZE, WIDTH, weights=[MATRIX]))(ids)]
    )
    before = model.get_weights()
    with pytest.raises(recore.InvalidArgumentError, match=cause):
        model.set_weights([value if it.shape == MATRIX.shape else it + 1 for it in before])
    np.testing.assert_equal(model.get_weights(), before)


def test_a_file_whose_dense_weights_do_not_fit_changes_no_row(tmp_path):
    model = twins(adam)[0]
    other = keras.Sequential([keras.Input((3,)), rt.Embedding(SIZE, WIDTH), keras.layers.Dense(7)])
    other.save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match=r"[sS]hape"):
        model.load_weights(tmp_path / "m.weights.h5")
    assert_same(model, twins()[1], atol=0)


@pytest.mark.parametrize("file", ["{epoch}.weights.h5", "{epoch}.keras"])
def test_model_checkpoint_holds_the_rows_of_its_epoch(case, tmp_path, file):
    make, ids = case
    model, seen = make(), []
    note = callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(model(PROBE)))
    save = callbacks.ModelCheckpoint(str(tmp_path / file), save_weights_only="weights" in file)
    fit(model, ids, epochs=5, callbacks=[save, note])
    for epoch in (1, 4):
        model.load_weights(tmp_path / file.format(epoch=epoch))
        np.testing.assert_array_equal(model(PROBE), seen[epoch - 1])
    fit(model, ids)
    np.testing.assert_array_equal(model(PROBE), seen[4])


def test_backup_and_restore_ends_as_an_unbroken_run_does(case, tmp_path):
    class Crash(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 10:
                raise InterruptedError

    make, ids = case
    first = make()
    unbroken = keras.models.clone_model(build(rt.Embedding(WIDTH)))
    table_of(unbroken).configure(init=table_of(first).init)
    unbroken.compile(adam(), "mse")
    fit(unbroken, ids, epochs=4)
    with pytest.raises(InterruptedError):
        fit(first, ids, epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path / "b"), Crash()])
    second = make()
    assert (
        len(fit(second, ids, epochs=4, callbacks=[callbacks.BackupAndRestore(tmp_path / "b")])["loss"]) == 2
    )
    np.testing.assert_allclose(second(PROBE), unbroken(PROBE), atol=1e-6)


def named(store):
    return [it for it in store.checkpoints() if it.name]


def test_checkpoints_that_nothing_refers_to_are_dropped(disk, tmp_path):
    model = on(disk)
    saves = [
        callbacks.ModelCheckpoint(str(tmp_path / "m.keras")),
        callbacks.BackupAndRestore(tmp_path / "b"),
        callbacks.EarlyStopping("loss", restore_best_weights=True),
    ]
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), tmp_path / "c", 1)
    fit(model, epochs=8, callbacks=[*saves, callbacks.LambdaCallback(on_epoch_end=lambda *_: manager.save())])
    assert len(named(disk)) == 3
    expected = model(PROBE)
    fit(model)
    manager.restore_or_initialize()
    np.testing.assert_array_equal(model(PROBE), expected)


@pytest.mark.parametrize("way", ["plain", "function", "background"])
def test_a_tensorflow_checkpoint_refers_to_the_rows_of_its_moment(disk, tmp_path, way):
    model = on(disk)
    checkpoint = tf.train.Checkpoint(model=model)
    fit(model)
    path, expected = str(tmp_path / "c"), model(PROBE)
    write = tf.function(checkpoint.write) if way == "function" else checkpoint.write
    write(path, tf.train.CheckpointOptions(enable_async=True)) if way == "background" else write(path)
    fit(model)
    checkpoint.sync()
    tf.train.Checkpoint(model=model).read(path).expect_partial()
    np.testing.assert_array_equal(model(PROBE), expected)
    assert len(named(disk)) == 1


def test_a_loaded_model_trains_its_store_and_the_one_before_it_is_refused(disk, tmp_path):
    model = on(disk)
    fit(model)
    model.save(tmp_path / "m.keras")
    fit(model)
    expected, loaded = model(PROBE), keras.saving.load_model(tmp_path / "m.keras")
    with pytest.raises(recore.InvalidArgumentError, match="dense weights are stale"):
        model.predict(PROBE)
    fit(loaded)
    assert table_of(loaded).store.name == "disk"
    np.testing.assert_array_equal(loaded(PROBE), expected)
    load = callbacks.LambdaCallback(on_epoch_end=lambda *_: keras.saving.load_model(tmp_path / "m.keras"))
    with pytest.raises(recore.InvalidArgumentError, match="being fitted"):
        fit(loaded, callbacks=[load])
    assert disk.table("t").steps == 12


def test_a_copy_of_a_stores_table_predicts_but_is_trained_only_as_a_clone(disk, tmp_path):
    model = on(disk, carry_rows=True)
    fit(model)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    with pytest.raises(recore.InvalidArgumentError, match=r"copy of table 't' of the store at .*store,"):
        fit(loaded)
    clone = keras.models.clone_model(loaded)
    clone.set_weights(loaded.get_weights())
    np.testing.assert_array_equal(clone(PROBE), model(PROBE))
    clone.compile(adam(), "mse")
    fit(clone)


def test_a_reference_needs_its_checkpoint(disk, tmp_path):
    model = on(disk)
    model.save_weights(tmp_path / "m.weights.h5")
    (saved,) = named(disk)
    fit(model)
    disk.checkpoint(), disk.drop_checkpoint(saved)
    expected = model(PROBE)
    with pytest.raises(recore.NotFoundError, match="lacks the checkpoint"):
        model.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(model(PROBE), expected)


def test_a_store_with_no_directory_loads_only_while_it_is_unchanged(tmp_path):
    with recore.open(name="memory") as store:
        model, path = on(store), tmp_path / "m.weights.h5"
        fit(model)
        model.save_weights(path), model.load_weights(path)
        kernel = model.layers[-1].kernel.numpy()
        fit(model)
        with pytest.raises(recore.InvalidArgumentError, match="has changed since the save"):
            model.load_weights(path)
        with rt.loading("keep"):
            model.load_weights(path)
        assert np.array_equal(model.layers[-1].kernel, kernel) and store.table("t").steps == 8


def test_a_load_does_not_roll_back_another_models_table(disk, tmp_path):
    first, second = on(disk), on(disk, name="other")
    first.save_weights(tmp_path / "m.weights.h5")
    fit(second)
    with pytest.raises(recore.InvalidArgumentError, match="changes to table 'other'"):
        first.load_weights(tmp_path / "m.weights.h5")
    assert len(disk.table("other")) == SIZE


@pytest.mark.parametrize("way", ["file", "arrays", "checkpoint"])
@pytest.mark.parametrize("carry_rows", [True, False])
def test_a_load_does_not_erase_another_clients_rows_unless_asked(servers, tmp_path, carry_rows, way):
    def fill(keys):
        with recore.connect(servers.servers) as other:
            other.table("t").write(keys, np.ones((len(keys), WIDTH)))

    model, path = on(servers, carry_rows), tmp_path / "m.weights.h5"
    fill(range(100, 134))
    fit(model)
    weights, checkpoint = model.get_weights(), tf.train.Checkpoint(model=model)
    model.save_weights(path), checkpoint.write(tmp_path / "c")
    load = {
        "file": lambda: model.load_weights(path),
        "arrays": lambda: model.set_weights(weights),
        "checkpoint": lambda: checkpoint.read(str(tmp_path / "c")),
    }[way]
    fit(model), load(), fit(model)
    fill(range(1000, 6000))
    expected = model(PROBE)
    with pytest.raises(recore.InvalidArgumentError, match="another client has written"):
        load()
    np.testing.assert_array_equal(model(PROBE), expected)
    assert len(servers.table("t")) == 5040
    with rt.loading("replace"):
        load()
    assert len(servers.table("t")) == 40


@pytest.mark.parametrize("carry_rows", [True, False])
def test_a_job_resumes_from_its_own_file_once_it_has_ended(servers, tmp_path, carry_rows):
    with recore.connect(servers.servers, name="trainer") as trainer:
        first = on(trainer, carry_rows)
        fit(first)
        first.save_weights(tmp_path / "m.weights.h5")
        expected, second = first(PROBE), on(servers, carry_rows)
        second.optimizer.build(second.trainable_weights)
        fit(first, RAW)
        with pytest.raises(recore.InvalidArgumentError, match="another client"):
            second.load_weights(tmp_path / "m.weights.h5")
    wait_until_alone(servers)
    second.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(second(PROBE), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: callbacks.ReduceLROnPlateau("loss", 0.5, 0, min_delta=10),
        lambda path: callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
        lambda path: callbacks.EarlyStopping("loss", mode="max", patience=1, restore_best_weights=True),
        lambda path: callbacks.ModelCheckpoint(
            str(path / "m.keras"), "loss", save_best_only=True, save_freq=3
        ),
        lambda path: callbacks.BackupAndRestore(path / "b", 3),
        lambda path: callbacks.CSVLogger(path / "log.csv"),
        lambda path: callbacks.TerminateOnNaN(),
        lambda path: callbacks.ProgbarLogger(),
    ],
)
def test_a_callback_does_what_it_does_on_keras_own_layer(make, tmp_path):
    models = twins(adam)
    for model in models:
        fit(model, epochs=3, callbacks=[make(tmp_path)])
        fit(model)
    assert_same(*models)


@pytest.mark.parametrize("options", [{"amsgrad": True}, {"gradient_accumulation_steps": 3}])
def test_training_goes_on_from_a_tensorflow_checkpoint_of_keras_own_layer(tmp_path, options):
    ours, theirs = twins(lambda: keras.optimizers.Adam(0.05, **options))
    fit(theirs)
    ours.optimizer.build(ours.trainable_weights)
    tf.train.Checkpoint(model=ours).read(
        tf.train.Checkpoint(model=theirs).write(tmp_path / "c")
    ).expect_partial()
    fit(ours), fit(theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "part", [lambda it: list(it.trainable_variables), lambda it: it], ids=["weights", "model"]
)
def test_a_checkpoint_without_the_optimizer_has_the_rows_and_leaves_its_state(tmp_path, part):
    def train(model):
        optimizer, checkpoint = adam(), tf.train.Checkpoint(it=part(model))
        for step in range(6):
            with tf.GradientTape() as tape:
                loss = (model(IDS) - TARGETS) ** 2
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            if step == 1:
                checkpoint.write(tmp_path / "c")
            if step == 3:
                checkpoint.read(str(tmp_path / "c")).assert_consumed()
        return model

    assert_same(*map(train, twins()))


def test_layers_in_nested_containers_are_checkpointed_and_exported(tmp_path):
    class Nested(keras.Model):
        def __init__(self):
            super().__init__()
            self.groups = [{"a": rt.Embedding(1, "sum")}]
            self.compile(adam(), "mse")

        def call(self, ids):
            return self.groups[0]["a"](ids)

    first, second = Nested(), Nested()
    fit(first, RAW), fit(second)
    tf.train.Checkpoint(model=second).read(
        tf.train.Checkpoint(model=first).write(tmp_path / "c")
    ).expect_partial()
    first.export(tmp_path / "m", input_signature=[tf.TensorSpec([None, 3], tf.int64)], verbose=False)
    loaded = tf.saved_model.load(tmp_path / "m")
    for other in (second, loaded.serve):
        np.testing.assert_array_equal(other(PROBE), first(PROBE))


@pytest.mark.parametrize("settings", [{"max_rows": 8}, {"ttl_steps": 3}, {}])
def test_rows_that_came_after_the_weights_were_taken_go(settings):
    model = build(rt.Embedding(1000, WIDTH, **settings), "sgd")
    fit(model)
    weights, expected = model.get_weights(), model(PROBE)
    fit(model, IDS + 100)
    model.set_weights(weights)
    np.testing.assert_array_equal(model(PROBE), expected)
    assert len(table_of(model)) == SIZE


def test_a_load_keeps_to_the_servers_limit_on_a_call(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(40_000, 16)).astype(np.float32)
    with recore.serve(max_call="1MiB") as server, recore.connect(server.address) as store:
        model = build(rt.Embedding(store.create_table("t", 16), weights=matrix))
        model.save_weights(tmp_path / "m.weights.h5"), model.load_weights(tmp_path / "m.weights.h5")
        np.testing.assert_array_equal(store.table("t").read(range(40_000)), matrix)


def test_initial_weights_do_not_erase_a_trained_table(disk):
    fit(on(disk, carry_rows=True), RAW)
    with pytest.raises(recore.InvalidArgumentError, match="has been trained to"):
        rt.Embedding(disk.table("t"), weights=MATRIX)
    with rt.loading("keep"):
        assert rt.Embedding(disk.table("t"), weights=MATRIX).table.contains(RAW[0]).all()


def test_a_copy_of_a_model_that_shares_its_table_is_refused_once_the_other_has_moved_it(disk):
    model = on(disk)
    fit(model)
    weights, best, expected = model.get_weights(), copy.deepcopy(model), model(PROBE)
    follower = keras.models.clone_model(model)
    with rt.loading("keep"):
        follower.set_weights(weights)
    np.testing.assert_array_equal(best(PROBE), expected)
    fit(model), follower(PROBE)
    for use in (best.get_weights, lambda: best.predict(PROBE), lambda: best(PROBE)):
        with pytest.raises(recore.InvalidArgumentError, match="dense weights are stale"):
            use()
    with pytest.raises(recore.InvalidArgumentError, match="being fitted"):
        fit(model, callbacks=[callbacks.LambdaCallback(on_epoch_end=lambda *_: best.set_weights(weights))])
    best.set_weights(weights)
    np.testing.assert_array_equal(best(PROBE), expected)
    with pytest.raises(recore.InvalidArgumentError, match="dense weights are stale"):
        model.predict(PROBE)


@pytest.mark.parametrize("keep", [shutil.copy, shutil.move])
@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_a_file_that_was_copied_or_moved_keeps_its_rows(disk, tmp_path, keep, suffix):
    model, last, best = on(disk), tmp_path / f"last{suffix}", tmp_path / f"best{suffix}"
    for epoch in range(5):
        fit(model)
        (model.save if suffix == ".keras" else model.save_weights)(last)
        if epoch == 1:
            keep(last, best)
            expected = model(PROBE)
    model.load_weights(best)
    np.testing.assert_array_equal(model(PROBE), expected)
    assert len(named(disk)) == 2


def test_a_file_that_was_read_may_have_a_copy_anywhere(disk, tmp_path):
    model, last = on(disk), tmp_path / "m.weights.h5"
    model.save_weights(last)
    expected, contents = model(PROBE), last.read_bytes()
    os.utime(last, ns=(time.time_ns(), last.stat().st_mtime_ns))  # As that did, unless the disk has noatime.
    for _ in range(3):
        fit(model), model.save_weights(last)
    last.write_bytes(contents)
    model.load_weights(last)
    np.testing.assert_array_equal(model(PROBE), expected)


def test_the_checkpoints_of_an_earlier_runs_early_stopping_are_dropped(python, tmp_path):
    done = python(f"""
import keras, numpy as np, recore, recore.tensorflow as rt
with recore.open({str(tmp_path / "store")!r}, name="disk") as store:
    model = keras.Sequential([rt.Embedding(store.create_table("t", {WIDTH}), "sum", carry_rows=False)])
    model.compile("adam", "mse")
    stop = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    model.fit(np.ones((2, 3), int), np.ones((2, 3)), epochs=3, callbacks=[stop])
""")
    assert done.returncode == 0, done.stderr
    with recore.open(tmp_path / "store", name="disk") as store:
        assert named(store)
        fit(model := build(rt.Embedding(store.table("t"), carry_rows=False), "sgd"))
        model.save(tmp_path / "m.keras")
        assert len(named(store)) == 1


def wait_until_alone(store):
    while any(it["is_connected"] for it in store.table("t")._info()["writers"]):
        pass


@pytest.mark.parametrize("carry_rows", [True, False])
def test_a_job_on_servers_resumes_however_often_it_is_stopped(servers, tmp_path, carry_rows):
    def stop(batch, logs):
        if batch == 1 and (tmp_path / "b" / "latest.weights.h5").exists():
            raise InterruptedError

    for run in range(3):
        with recore.connect(servers.servers, name=f"run-{run}") as store, pytest.raises(InterruptedError):
            stops = callbacks.LambdaCallback(on_train_batch_end=stop)
            fit(
                on(store, carry_rows), epochs=3, callbacks=[callbacks.BackupAndRestore(tmp_path / "b"), stops]
            )
        wait_until_alone(servers)
    assert servers.table("t").steps == 6


def test_a_server_remembers_its_other_writers_over_a_restart(tmp_path):
    with recore.serve(path=tmp_path / "0") as server, recore.connect(server.address) as store:
        on(store, carry_rows=True).save_weights(tmp_path / "m.weights.h5")
        recore.connect(server.address).table("t").write([1], MATRIX[:1])
    with recore.serve(path=tmp_path / "0") as server, recore.connect(server.address) as store:
        model = on(store, carry_rows=True)
        with pytest.raises(recore.InvalidArgumentError, match="another client"):
            model.load_weights(tmp_path / "m.weights.h5")


@pytest.mark.parametrize("sizes", [(WIDTH,), (SIZE, WIDTH)])
def test_tensorboard_draws_a_matrix_and_passes_over_a_table_that_has_none(tmp_path, sizes):
    fit(
        build(rt.Embedding(*sizes), "adam"), callbacks=[callbacks.TensorBoard(tmp_path, 1, write_images=True)]
    )
    (events,) = tmp_path.glob("train/events.*")
    assert (b"embeddings/image" in events.read_bytes()) == (len(sizes) == 2)
