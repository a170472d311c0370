"""The layer takes `keras.layers.Embedding`'s arguments, and ids stay exact."""

import gc
import json

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf
from keras import initializers
from keras_twins import IDS, MATRIX, SIZE, TARGETS, WIDTH, assert_same, build, fit, table_of, twins

KINDS = (rt.Embedding, keras.layers.Embedding)


@pytest.mark.parametrize(
    ("args", "named", "expected"),
    [
        ((10, 4), {}, (10, 4, None)),
        ((10,), {"output_dim": 4}, (10, 4, None)),
        ((), {"input_dim": 10, "output_dim": 4}, (10, 4, None)),
        ((np.int64(10), np.int32(4), "zeros", None, None, True), {}, (10, 4, None)),
        ((10, 4), {"combiner": "sum"}, (10, 4, "sum")),
        ((4,), {}, (None, 4, None)),
        ((4, "mean"), {}, (None, 4, "mean")),
        ((), {"table": 4, "combiner": "sum"}, (None, 4, "sum")),
        ((), {"output_dim": 4}, (None, 4, None)),
    ],
)
def test_the_ways_to_give_its_sizes(args, named, expected):
    layer = rt.Embedding(*args, **named)
    assert (layer.input_dim, layer.output_dim, layer.combiner) == expected
    assert layer.count_params() == (layer.input_dim or 0) * 4


def test_it_takes_the_config_of_keras_own_layer():
    theirs = keras.layers.Embedding(SIZE, WIDTH, "ones", keras.regularizers.L2(), mask_zero=True)
    ours = rt.Embedding.from_config(theirs.get_config())
    assert ours([1, 2**40]).numpy().tolist() == [[1] * WIDTH] * 2 and ours.mask_zero


def test_mask_zero_masks_a_row_that_is_read_and_trained():
    def model(kind):
        keras.utils.set_random_seed(0)
        layer = kind(SIZE, WIDTH, mask_zero=True, weights=[MATRIX])
        made = keras.Sequential([keras.Input((3,)), layer, keras.layers.GRU(2), keras.layers.Dense(1)])
        made.compile(keras.optimizers.Adam(0.05), "mse")
        fit(made)
        assert layer(np.array([0])).numpy().any()
        return made

    assert_same(*map(model, KINDS))
    bags = rt.Embedding(SIZE, WIDTH, mask_zero=True, weights=[MATRIX], combiner="mean")
    np.testing.assert_array_equal(bags([[0, 1, 0]]), MATRIX[1:2])


@pytest.mark.parametrize(
    "initializer",
    ["uniform", "normal", "zeros", "ones", "glorot_uniform", "he_normal", "orthogonal", "truncated_normal"],
)
def test_an_initializer_gives_keras_distribution(initializer):
    ours, theirs = (kind(2000, 8, initializer)(np.arange(2000)).numpy() for kind in KINDS)
    quantiles = [0.02, 0.2, 0.5, 0.9]
    np.testing.assert_allclose(
        np.quantile(ours, quantiles), np.quantile(theirs, quantiles), atol=0.15 * theirs.std()
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: initializers.Constant(MATRIX),
        lambda: initializers.RandomNormal(seed=3),
        lambda: lambda shape, dtype: np.arange(18.0).reshape(shape),
    ],
    ids=["matrix", "seeded", "function"],
)
def test_an_initializer_that_fixes_the_rows_gives_the_same_ones(make):
    ours, theirs = (kind(SIZE, WIDTH, embeddings_initializer=make()) for kind in KINDS)
    np.testing.assert_array_equal(ours(IDS), theirs(IDS))
    assert ours([2**50]).numpy().any()


def test_a_size_costs_nothing_and_limits_nothing():
    model = build(rt.Embedding(2**40, WIDTH), "adam")
    fit(model, IDS * -(2**60))
    assert len(table_of(model)) == len(model.get_weights()[0]) == SIZE


def test_the_layers_after_it_start_as_they_would_after_keras_own():
    def kernel(kind):
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((3,)), kind(SIZE, WIDTH), keras.layers.Dense(2)]).get_weights()[
            1
        ]

    np.testing.assert_array_equal(*map(kernel, KINDS))


def test_only_an_empty_table_with_no_initializer_takes_the_layers(store):
    bare, own, full = (
        store.create_table(it, 2, init=recore.Zeros() if it == "own" else None)
        for it in ["bare", "own", "full"]
    )
    full.write([1], [[1, 1]])
    assert [rt.Embedding(it)([7]).numpy().any() for it in (bare, own, full)] == [True, False, False]


@pytest.mark.parametrize(
    "options",
    [
        {"embeddings_regularizer": keras.regularizers.L1L2(0.01, 0.1)},
        {"embeddings_constraint": keras.constraints.MaxNorm(0.5, axis=1)},
        {"embeddings_constraint": "non_neg"},
        {"activity_regularizer": "l2"},
        {"trainable": False},
    ],
    ids=["regularizer", "max-norm", "non-neg", "activity", "frozen"],
)
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_penalties_and_constraints_follow_keras(options, run_eagerly):
    options = {
        name: keras.regularizers.get(it) if name.startswith("act") else it for name, it in options.items()
    }
    ours, theirs = twins(lambda: keras.optimizers.Adagrad(0.1), {"run_eagerly": run_eagerly}, **options)
    np.testing.assert_allclose(fit(ours)["loss"], fit(theirs)["loss"], rtol=1e-5)
    assert_same(ours, theirs)


@pytest.mark.parametrize("option", ["embeddings_regularizer", "embeddings_constraint"])
def test_they_refuse_ids_that_the_matrix_lacks(option):
    value = "l2" if "regularizer" in option else "non_neg"
    with pytest.raises(tf.errors.InvalidArgumentError, match="input_dim"):
        fit(build(rt.Embedding(SIZE, WIDTH, **{option: value}), "sgd"), IDS - 1)
    with pytest.raises(recore.InvalidArgumentError, match="needs a matrix"):
        rt.Embedding(WIDTH, **{option: value})


def test_tied_weights_and_edits_of_the_matrix():
    class Tied(keras.Model):
        def __init__(self, kind):
            super().__init__()
            self.rows = kind(SIZE, WIDTH, weights=[MATRIX])

        def call(self, ids):
            return keras.ops.matmul(
                keras.ops.sum(self.rows(ids), 1), keras.ops.transpose(self.rows.embeddings)
            )

    def trained(kind):
        model = Tied(kind)
        model.compile(keras.optimizers.Adam(0.05), "mse")
        model.rows.embeddings.assign(model.rows.embeddings * 0.5)
        model.rows.embeddings.assign_add(np.ones((SIZE, WIDTH), "float32"))
        fit(model, targets=np.tile(TARGETS, SIZE))
        return model

    ours, theirs = map(trained, KINDS)
    assert_same(ours, theirs)
    np.testing.assert_allclose(ours.rows.embeddings[2], theirs.rows.embeddings[2], atol=1e-5)


def test_a_penalty_over_all_weights_needs_a_size():
    layer = rt.Embedding(WIDTH)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer([1])) + tf.nn.l2_loss(layer.weights[0])
    with pytest.raises(recore.InvalidArgumentError, match="only if its layer has an input_dim"):
        tape.gradient(loss, layer.weights)


RAW = np.arange(12).reshape(4, 3) * 2**32 + 5


def ids_of_rows(model, ids):
    model.compile("sgd", "mse")
    fit(model, ids, np.ones((len(ids), 1)))
    return sorted(np.concatenate([keys for keys, _ in table_of(model).scan()]).tolist())


@pytest.mark.parametrize("dtype", ["int32", "float32", "int64", None])
def test_ids_reach_the_table_exactly_whatever_the_inputs_dtype(dtype):
    layers = [rt.Embedding(WIDTH, "sum"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,), dtype=dtype), *layers] if dtype else layers)
    assert ids_of_rows(model, RAW) == RAW.ravel().tolist()
    np.testing.assert_array_equal(model(RAW), model.predict(RAW, verbose=0))


@pytest.mark.parametrize("dtype", ["int32", "float32", "int64"])
def test_floats_are_ids_only_while_they_are_exact(dtype):
    assert ids_of_rows(build(rt.Embedding(WIDTH), dtype=dtype), IDS.astype(float)) == list(range(SIZE))
    for ids in (IDS + 2.0**30, IDS + 0.5, IDS * np.nan):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"whole and below 2\*\*24"):
            ids_of_rows(build(rt.Embedding(WIDTH), dtype=dtype), ids)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_a_cast_before_other_layers_is_refused_if_it_changes_an_id(dtype):
    def model():
        return keras.Sequential(
            [keras.Input((3,), dtype=dtype), keras.layers.Reshape((3,)), rt.Embedding(1, "sum")]
        )

    assert ids_of_rows(model(), IDS) == list(range(SIZE))
    with pytest.raises(tf.errors.InvalidArgumentError, match="int64"):
        ids_of_rows(model(), RAW)


@pytest.mark.parametrize("through", ["int32", "float32"])
def test_a_cast_of_the_models_own_is_refused_if_it_merges_ids(through):
    def model():
        cast = keras.layers.Lambda(lambda it: tf.cast(tf.cast(it, through), tf.int64), output_shape=(3,))
        return keras.Sequential([keras.Input((3,), dtype="int64"), cast, rt.Embedding(1, "sum")])

    assert ids_of_rows(model(), IDS) == list(range(SIZE))
    with pytest.raises(tf.errors.InvalidArgumentError, match="int64"):
        ids_of_rows(model(), RAW)


def test_other_inputs_are_cast_as_ever():
    ids, time = keras.Input((3,), dtype="int64"), keras.Input((3,))
    model = keras.Model([ids, time], rt.Embedding(3, "sum", init=recore.Zeros())(ids) + time)
    np.testing.assert_array_equal(model([RAW, RAW]), RAW.astype(np.float32))


@pytest.mark.parametrize("form", ["ragged", "sparse"])
@pytest.mark.parametrize("save", [lambda model, path: model.export(path, verbose=False), tf.saved_model.save])
def test_an_export_takes_ids_that_have_no_padding_as_they_are(tmp_path, form, save):
    ids, given = (
        keras.Input((None,), dtype="int64", **{form: True}),
        tf.ragged.constant([[1, 2], [3], []], tf.int64),
    )
    given = given if form == "ragged" else given.to_sparse()
    model = keras.Model({"ids": ids}, rt.Embedding(2, "sum")(ids))
    save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    signature = loaded.signatures["serving_default"]
    parts = dict(
        zip(sorted(signature.structured_input_signature[1]), tf.nest.flatten(given, True), strict=True)
    )
    np.testing.assert_array_equal(signature(**parts)["output_0"], model({"ids": given}))
    if save is not tf.saved_model.save:
        np.testing.assert_array_equal(loaded.serve({"ids": given}), model({"ids": given}))


class Late(keras.Model):
    def build(self, shape):
        self.bags = rt.Embedding(1, "sum", "ones")

    def call(self, ids):
        return self.bags(ids)


@pytest.fixture
def gpu_host(monkeypatch):
    devices = [*tf.config.list_physical_devices(), tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *kind: devices)


@pytest.mark.parametrize("first", ["fit", "evaluate", "predict", "train_on_batch"])
@pytest.mark.parametrize("kind", ["late", "loaded"])
def test_on_a_host_with_a_gpu_xla_stays_off_a_table_that_keras_cannot_see(gpu_host, tmp_path, kind, first):
    model = Late()
    if kind == "loaded":
        keras.Sequential([keras.Input((3,), dtype="int64"), rt.Embedding(1, "sum", "ones")]).export(
            tmp_path, verbose=False
        )
        model = keras.Sequential([keras.Input((3,), dtype="int64"), keras.layers.TFSMLayer(tmp_path)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    assert model.jit_compile
    batches = ((IDS[at : at + 4], TARGETS[at : at + 4]) for at in range(0, 16, 4))
    if first in ("fit", "evaluate"):
        getattr(model, first)(batches, verbose=0)
    elif first == "train_on_batch":
        model.train_on_batch(IDS, TARGETS)
    assert model.predict(IDS, verbose=0).tolist() == [[3]] * 16
    assert int(model.optimizer.iterations) == {"fit": 4, "train_on_batch": 1}.get(first, 0)


def test_there_a_model_with_no_table_keeps_xla(gpu_host):
    held, model = rt.Embedding(1), keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, IDS.astype("float32"))
    assert model.jit_compile and int(model.optimizer.iterations) == 4 and not held.table.steps


def test_it_is_keras_layer_by_type_path_keyword_and_config():
    def made(kind):
        layer = kind(SIZE, WIDTH, name="rows")
        keras.Sequential([keras.Input((3,)), layer], name="outer")
        config = json.loads(json.dumps(layer.get_config())) | {"output_dim": 8}
        wider = kind.from_config(config)(inputs=IDS)
        return isinstance(layer, keras.layers.Embedding), layer.weights[0].path, wider.shape

    assert made(rt.Embedding) == made(keras.layers.Embedding)


def test_what_a_table_cannot_do_is_refused():
    layer = rt.Embedding(SIZE, WIDTH)
    for call, cause in [
        (lambda: layer.enable_lora(2), "no lora_rank"),
        (lambda: layer.quantize("int8"), "row_dtype"),
        (lambda: layer.stateless_call([MATRIX], [], IDS), "stateless"),
        (lambda: layer.embeddings.assign(layer.embeddings.value * 2), "the weight itself"),
        (lambda: rt.Embedding(WIDTH, store=recore.open()), "create_table"),
    ]:
        with pytest.raises(recore.InvalidArgumentError, match=cause):
            call()


def test_rows_gathered_from_the_matrix_take_keras_step():
    def stepped(kind):
        layer = kind(SIZE, WIDTH, weights=[MATRIX])
        with tf.GradientTape() as tape:
            loss = tf.sin(tf.gather(layer.embeddings, [1, 1, 4]))
        keras.optimizers.Adagrad(0.5).apply(tape.gradient(loss, layer.weights), layer.weights)
        return layer

    ours, theirs = map(stepped, KINDS)
    assert_same(ours, theirs)


def test_a_table_whose_matrix_was_in_a_graph_goes_with_its_model():
    model = build(rt.Embedding(SIZE, WIDTH, embeddings_regularizer="l2"), "sgd")
    fit(model)
    name = table_of(model).store.name
    del model
    while gc.collect():
        pass
    with pytest.raises(recore.NotFoundError):
        recore.find(name)


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_a_sequential_model_refuses_floats_that_were_merged(dtype):
    model = keras.Sequential(
        [keras.Input((3,), dtype=dtype), keras.layers.Reshape((3,)), rt.Embedding(1, "sum")]
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole and below"):
        ids_of_rows(model, IDS + 2.0**30)


def test_large_numbers_may_go_to_a_layer_that_also_has_a_table():
    class Both(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.bags = rt.Embedding(3, "sum", "zeros")

        def call(self, ids, time):
            return self.bags(ids) + time

    inputs = [keras.Input((3,), dtype="int64"), keras.Input((3,))]
    np.testing.assert_array_equal(keras.Model(inputs, Both()(*inputs))([RAW, RAW]), RAW.astype(np.float32))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("ids", [IDS, RAW], ids=["small", "large"])
def test_an_export_takes_int64_if_its_inputs_dtype_cannot_hold_the_tables_ids(tmp_path, dtype, ids):
    model = build(rt.Embedding(WIDTH), dtype=dtype)
    ids_of_rows(model, ids)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(
        loaded.serve(tf.cast(ids, "int64" if ids is RAW else dtype)), model(ids), atol=1e-6
    )
