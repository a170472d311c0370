"""The Keras layer, beside TensorFlow's own lookups on a `tf.Variable`."""

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf

ROWS = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
RAGGED = tf.ragged.constant([[], [1, 2, 1], [], [9, 0], [4], []], tf.int64)
WEIGHTS = RAGGED.with_values([0.5, 2, 1, 3, 0.25, 4])


@pytest.fixture(params=[lambda it: it, tf.function], ids=["eager", "function"])
def wrap(request):
    return request.param


def layer_of(combiner=None, optimizer=None, **options):
    layer = rt.Embedding(3, combiner, optimizer=optimizer or recore.SGD(lr=1.0), **options)
    layer.table.write(range(10), ROWS)
    return layer


def zeros(optimizer=None, combiner=None):
    return rt.Embedding(1, combiner, optimizer=optimizer or recore.SGD(lr=1.0), init=recore.Zeros())


def column(layer, keys):
    return layer.table.read(keys)[:, 0].tolist()


def stepper(weights, loss, optimizer=None):
    optimizer = optimizer or keras.optimizers.SGD(1.0)

    def step():
        with tf.GradientTape() as tape:
            result = loss()
        optimizer.apply_gradients(zip(tape.gradient(result, weights), weights, strict=True))
        return result

    return step


def check_beside(wrap, layer, ours, theirs):
    """The results, and the rows after a step."""
    variable = tf.Variable(ROWS)
    result, expected = wrap(ours)(), theirs(variable)
    assert type(result) is type(expected) and result.shape.as_list() == expected.shape.as_list()
    for pair in zip(*(tf.nest.flatten(it, expand_composites=True) for it in (result, expected)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    wrap(stepper(layer.trainable_weights, lambda: tf.reduce_sum(tf.sin(ours()))))()
    stepper([variable], lambda: tf.reduce_sum(tf.sin(theirs(variable))))()
    np.testing.assert_allclose(layer.table.read(range(10)), variable, atol=1e-5)
    assert (layer.table.steps, len(layer.table)) == (1, 10)


def reversed_sparse(ragged):
    sparse = ragged.to_sparse()
    return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)


@pytest.mark.parametrize(
    "ids",
    [tf.constant(3), tf.constant([[[1, 2], [2, 9]]]), RAGGED, tf.ragged.constant([[[1], []], [[2, 1]]])],
    ids=["scalar", "dense", "ragged", "nested"],
)
def test_rows_follow_a_variable(wrap, ids):
    layer = layer_of()
    check_beside(wrap, layer, lambda: layer(ids), lambda variable: tf.gather(variable, ids))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(
    "form",
    [lambda it: it, reversed_sparse, lambda it: it.to_tensor(-1)],
    ids=["ragged", "sparse", "padded"],
)
def test_bags_follow_embedding_lookup_sparse(form, combiner, is_weighted):
    ids, weights = form(RAGGED), form(WEIGHTS) if is_weighted else None
    layer = layer_of(combiner, padding_id=-1 if isinstance(ids, tf.Tensor) else None)

    def theirs(variable):
        sparse = RAGGED.to_sparse(), WEIGHTS.to_sparse() if is_weighted else None
        return tf.nn.safe_embedding_lookup_sparse(variable, *sparse, combiner=combiner)

    check_beside(tf.function, layer, lambda: layer(ids, weights), theirs)


@pytest.mark.parametrize("form", [tf.constant, tf.sparse.from_dense, tf.RaggedTensor.from_tensor])
def test_only_the_last_axis_is_pooled(wrap, form):
    layer, ids = layer_of("mean"), np.array([[[1, 2], [3, 3], [4, 5]], [[6, 7], [8, 9], [1, 9]]])

    def ours():
        rows = layer(form(ids))
        return rows.to_tensor(shape=[2, 3, 3]) if isinstance(rows, tf.RaggedTensor) else rows

    check_beside(wrap, layer, ours, lambda variable: tf.reduce_mean(tf.gather(variable, ids), 2))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_gaps_read_as_zeros_and_are_not_trained(wrap, is_sparse):
    layer, ids = layer_of(padding_id=None if is_sparse else 0), tf.constant([[1, 0], [0, 2]])
    mask = tf.cast(ids != 0, tf.float32)[..., None]
    given = tf.sparse.from_dense(ids) if is_sparse else ids
    check_beside(wrap, layer, lambda: layer(given), lambda variable: tf.gather(variable, ids) * mask)


def test_padding_is_masked_downstream():
    layer, ids = layer_of(padding_id=2**64 - 1), keras.Input((3,), dtype="int64")
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(layer(ids)))
    np.testing.assert_allclose(model(np.array([[1, -1, 2]])), [ROWS[1:3].mean(0)], rtol=1e-6)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_weights_have_gradients(wrap, combiner):
    layer, weights = layer_of(combiner), tf.Variable(WEIGHTS.values)

    def gradient(look_up):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(look_up(RAGGED.with_values(weights + 0))))
        return tape.gradient(loss, weights)

    expected = gradient(lambda it: tf.nn.embedding_lookup_sparse(ROWS, RAGGED, it, combiner))
    np.testing.assert_allclose(wrap(lambda: gradient(lambda it: layer(RAGGED, it)))(), expected, atol=1e-5)


@pytest.mark.parametrize("inside", [lambda it: it, tf.function], ids=["plain", "in-functions"])
@pytest.mark.parametrize("combiner", [None, "sum"])
@pytest.mark.parametrize(("optimizer", "third"), [(recore.SGD(lr=1.0), -2), (recore.Adagrad(lr=1.0), -1)])
def test_a_layer_called_twice_takes_one_merged_step(wrap, inside, combiner, optimizer, third):
    layer = zeros(optimizer, combiner)
    first, second = (
        inside(lambda: tf.reduce_sum(layer([1, 2, 3]))),
        inside(lambda: tf.reduce_sum(layer([3, 4]))),
    )
    wrap(stepper(layer.trainable_weights, lambda: first() + second()))()
    assert (column(layer, [1, 2, 3, 4]), layer.table.steps) == ([-1, -1, third, -1], 1)


def test_layers_that_share_a_table_take_one_merged_step(wrap, store):
    table = store.create_table("t", 1, recore.Adagrad(lr=1.0), recore.Zeros())
    rows, bags = rt.Embedding(table), rt.Embedding(table, "sum")
    wrap(stepper(rows.weights + bags.weights, lambda: rows([7]) + bags([[7]])))()
    assert (column(rows, [7]), table.steps) == ([-1], 1)


def test_a_function_reads_before_and_after_its_step():
    layer = zeros()
    step = stepper(layer.trainable_weights, lambda: layer([7])[0, 0])
    both = tf.function(lambda: (step(), layer([7])[0, 0]))
    both.get_concrete_function()
    assert layer.table.steps == 0
    assert np.array([both() for _ in range(3)]).tolist() == [[0, -1], [-1, -2], [-2, -3]]


def test_a_gradient_changes_nothing_until_it_is_applied_and_may_be_edited():
    layer = zeros(combiner="mean")
    with tf.GradientTape(persistent=True) as tape:
        rows = layer([[5, 2**62]])
    tape.gradient(rows, layer.trainable_weights)
    (gradient,) = tape.gradient(rows, layer.trainable_weights)
    assert (gradient.indices.numpy().tolist(), gradient.values.numpy().tolist()) == (
        [5, 2**62],
        [[0.5], [0.5]],
    )
    assert len(layer.table) == 0
    optimizer = keras.optimizers.Adam()
    optimizer.build(layer.trainable_weights)
    optimizer.apply(tf.clip_by_global_norm([gradient], 0.5**0.5 / 2)[0])
    assert column(layer, [5, 2**62]) == pytest.approx([-0.25, -0.25])
    with pytest.raises(recore.InvalidArgumentError, match="made dense"):
        optimizer.apply([tf.zeros([0, 1])])


def test_a_graph_never_expands_a_pooled_gradient():
    layer = zeros(combiner="sum")
    graph = tf.function(stepper(layer.trainable_weights, lambda: layer(RAGGED))).get_concrete_function().graph
    (step,) = (op for op in graph.get_operations() if op.type == "RecoreStep")
    assert step.get_attr("modes") == [1] and step.inputs[4].shape[0] == RAGGED.shape[0]


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_lookup_in_a_branch(is_taken):
    layer, flag = zeros(), tf.Variable(is_taken)
    tf.function(stepper(layer.weights, lambda: tf.cond(flag, lambda: layer([7]), lambda: tf.zeros([1, 1]))))()
    assert column(layer, [7]) == [-1 if is_taken else 0]


def test_a_lookup_in_a_graphs_loop_is_refused_when_it_is_traced():
    layer = zeros()
    step = stepper(
        layer.weights, lambda: tf.map_fn(layer, tf.constant([[-1], [-2]]), fn_output_signature="float32")
    )
    with pytest.raises(Exception, match=r"before a tf\.while_loop"):
        tf.function(step).get_concrete_function()


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=1024.0),
        lambda: keras.optimizers.SGD(loss_scale_factor=1024.0),
    ],
    ids=["dynamic", "fixed"],
)
def test_a_scaled_loss_takes_the_unscaled_step_and_an_overflow_takes_none(wrap, make):
    layer, optimizer, factor = zeros(combiner="sum"), make(), tf.Variable(1.0)
    step = wrap(stepper(layer.weights, lambda: optimizer.scale_loss(layer([[7]]) * factor), optimizer))
    step()
    factor.assign(np.inf)
    if optimizer.loss_scale_factor:
        with pytest.raises(tf.errors.InvalidArgumentError, match="NaN or infinite"):
            step()
    else:
        step()
    assert (column(layer, [7]), layer.table.steps) == ([-1], 1)


def fit(embedding, ids, spec, epochs=2, **options):
    given = keras.Input((None,), dtype="int64", **spec)
    model = keras.Model(given, keras.layers.Dense(1, kernel_initializer="ones")(embedding(given)))
    model.compile(keras.optimizers.SGD(0.1), "mse", **options)
    data = tf.data.Dataset.from_tensor_slices((ids, tf.range(6.0))).batch(4)
    return model, model.fit(data, epochs=epochs, verbose=0, shuffle=False).history["loss"]


@pytest.mark.parametrize(
    ("ids", "spec", "options"),
    [
        (RAGGED.to_tensor(-1), {}, {}),
        (RAGGED.to_tensor(-1), {}, {"run_eagerly": True}),
        (RAGGED, {"ragged": True}, {"steps_per_execution": 2}),
        (RAGGED.to_sparse(), {"sparse": True}, {}),
    ],
    ids=["dense", "eager", "ragged", "sparse"],
)
def test_fit_follows_keras_own_embedding(ids, spec, options):
    layer = layer_of("sum", recore.SGD(lr=0.1), padding_id=-1)
    model, losses = fit(layer, ids, spec, **options)
    own = keras.layers.Embedding(10, 3, weights=[ROWS])

    def summed(ids):
        return keras.ops.sum(
            own(keras.ops.maximum(ids, 0)) * keras.ops.cast(ids >= 0, "float32")[..., None], 1
        )

    np.testing.assert_allclose(losses, fit(summed, RAGGED.to_tensor(-1), {})[1], rtol=1e-5)
    np.testing.assert_allclose(layer.table.read(range(10)), own.embeddings.numpy(), atol=1e-5)
    unseen = ids.with_values(ids.values + 100) if spec else ids + 100
    model.predict(tf.data.Dataset.from_tensors(unseen), verbose=0)
    assert (layer.table.steps, len(layer.table)) == (4, 10)


def test_a_layer_made_while_its_model_is_built_trains():
    class Lazy(keras.layers.Layer):
        def build(self, shape):
            self.bags = zeros(combiner="sum")

        def call(self, ids):
            return self.bags(ids)

    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.lazy = Lazy()

        def call(self, ids):
            return self.lazy(ids)

    model = Outer()
    model.compile("adam", "mse", jit_compile=False)
    model(keras.Input((1,), dtype="int64"))
    model.fit(np.array([[-7]]), np.ones(1), verbose=0)
    assert column(model.lazy.bags, [-7]) == [2]


def test_a_call_that_keras_refuses_changes_no_table():
    layer, optimizer = zeros(), keras.optimizers.SGD()
    optimizer.build([tf.Variable(1.0)])
    with pytest.raises(ValueError, match="Unknown variable"):
        stepper(layer.weights, lambda: layer([7]), optimizer)()
    assert layer.table.steps == 0


def test_a_frozen_layer_is_not_trained():
    layer = layer_of("sum", trainable=False)
    fit(layer, RAGGED, {"ragged": True}, epochs=1)
    np.testing.assert_array_equal(layer.table.read(range(10)), ROWS)


def test_mixed_precision_rounds_only_the_results():
    layer = layer_of("sum", dtype="mixed_float16")
    rows = layer([[1]], tf.constant([[1000.4]]))
    np.testing.assert_array_equal(rows, (ROWS[1:2] * np.float32(1000.4)).astype(np.float16), strict=True)


def test_xla_is_kept_off_the_layer_and_may_compile_the_rest():
    with pytest.warns(UserWarning, match="jit_compile"):
        model, _ = fit(zeros(combiner="sum"), RAGGED, {"ragged": True}, epochs=1, jit_compile=True)
    assert not model.jit_compile
    layer, rest = zeros(), tf.function(lambda rows: 3 * rows, jit_compile=True)
    tf.function(stepper(layer.weights, lambda: rest(layer([7]))))()
    assert column(layer, [7]) == [-3]
    with pytest.raises(Exception, match="XLA cannot compile"):
        tf.function(lambda: layer([7]), jit_compile=True)()


def test_new_tables_differ_unless_keras_is_seeded():
    def rows(seed):
        keras.utils.set_random_seed(seed)
        return [rt.Embedding(4)([1]).numpy().tolist() for _ in range(2)]

    first, second = rows(1)
    assert first != second and rows(1) == [first, second]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tf.function(rt.Embedding(2))(tf.ones(1) / 2), "Keep the data int64"),
        (lambda: rt.Embedding(recore.open().create_table("t", 1), carry_rows=False), "with a name"),
        (lambda: rt.Embedding(2)(tf.constant([True])), "must be integers"),
        (lambda: rt.Embedding(2)([1], [1.0]), "weights need a combiner"),
        (lambda: rt.Embedding(2, "max"), "combiner must be"),
        (lambda: rt.Embedding(2, "sum")(1), "they have none"),
        (lambda: rt.Embedding(2, "sum")(RAGGED, WEIGHTS.to_tensor()), "both be dense, ragged or sparse"),
        (lambda: rt.Embedding(2, "sum")(RAGGED, WEIGHTS[::-1]), "shape of their ids"),
        (lambda: rt.Embedding(2, "sum")([[1, 2]], [[1.0], [2.0]]), "shape of their ids"),
        (lambda: rt.Embedding(2, "sum")(RAGGED.to_sparse(), reversed_sparse(WEIGHTS)), "shape of their ids"),
        (
            lambda: rt.Embedding(2, "sum")(tf.SparseTensor([[0, 2, 0]], [1], [2, 2, 1])),
            "outside their dense_shape",
        ),
        (lambda: rt.Embedding(2, carry_rows=False), "would be lost"),
        (lambda: rt.Embedding(zeros().table, optimizer=recore.Adam()), "has its own optimizer"),
        (lambda: rt.Embedding(0), "width"),
        (lambda: rt.Embedding(), "output_dim"),
        (lambda: rt.Embedding(0, 4), "input_dim"),
        (lambda: rt.Embedding(3, input_dim=3, output_dim=3), "both were named"),
        (lambda: rt.Embedding(zeros().table, 2), "has width 1"),
        (lambda: rt.Embedding(9, 2, lora_rank=1), "no lora_rank"),
        (lambda: rt.Embedding(2, embeddings_initializer="he_normal"), "needs an input_dim"),
        (lambda: rt.Embedding(2, mask_zero=True, padding_id=1), "not both"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises((recore.InvalidArgumentError, tf.errors.InvalidArgumentError), match=cause):
        call()


def test_input_dim_makes_the_ids_dense():
    assert rt.Embedding(1000, 4).table.dense_keys == 1000
    assert rt.Embedding(4).table.dense_keys is None
