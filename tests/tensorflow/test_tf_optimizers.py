"""The compiled optimizer trains a table as it trains Keras's own layer."""

import os

import keras
import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf
from keras import optimizers as opt
from keras_twins import IDS, MATRIX, SIZE, TARGETS, WIDTH, assert_same, build, data, fit, table_of, twins

KINDS = {
    "adam": lambda: opt.Adam(0.05),
    "frozen": lambda: opt.Adam(0.0),
    "named": lambda: "rmsprop",
    "adagrad": lambda: opt.Adagrad(),
    "adagrad-eps": lambda: opt.Adagrad(0.3, initial_accumulator_value=0.0, epsilon=0.5, weight_decay=0.1),
    "sgd": lambda: opt.SGD(0.1, nesterov=True, weight_decay=0.1),
    "momentum": lambda: opt.SGD(opt.schedules.CosineDecay(0.0, 6, 0.1, "warm", 0.1, 3), momentum=0.9),
    "nesterov": lambda: opt.SGD(opt.schedules.ExponentialDecay(0.1, 2, 0.5), momentum=0.8, nesterov=True),
    "amsgrad": lambda: opt.Adam(0.05, 0.8, 0.7, 1e-2, amsgrad=True),
    "adamw": lambda: opt.AdamW(0.05, weight_decay=0.3),
    "centered": lambda: opt.RMSprop(opt.schedules.InverseTimeDecay(0.02, 1, 1), 0.95, 0.5, 1e-2, True),
    "ftrl": lambda: opt.Ftrl(0.1),
    "ftrl-all": lambda: opt.Ftrl(0.3, -0.3, 0.2, 0.01, 0.1, 0.05, 0.5, weight_decay=0.1),
    "function": lambda: opt.SGD(lambda: 0.05),
    "clipvalue": lambda: opt.Adagrad(0.1, clipvalue=0.02),
    "clipnorm": lambda: opt.Adagrad(0.1, clipnorm=0.05),
    "global-clipnorm": lambda: opt.Adagrad(0.5, 1e-6, global_clipnorm=0.01),
    "accumulation": lambda: opt.Adam(0.05, gradient_accumulation_steps=3),
    "accumulation-clipped": lambda: opt.SGD(0.5, gradient_accumulation_steps=4, global_clipnorm=0.1),
    "loss-scale": lambda: opt.LossScaleOptimizer(opt.Adagrad(0.1, clipnorm=0.1), 64.0, 3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_trains_the_table_as_it_does_a_matrix(kind):
    ours, theirs = twins(KINDS[kind])
    np.testing.assert_allclose(fit(ours, epochs=2)["loss"], fit(theirs, epochs=2)["loss"], rtol=1e-4)
    assert_same(ours, theirs)
    assert np.array_equal(ours.get_weights()[0], MATRIX) == (kind == "frozen")


@pytest.mark.parametrize("kind", ["adam", "accumulation", "global-clipnorm", "loss-scale"])
def test_so_it_does_eagerly_on_servers_and_with_raw_ids(kind):
    theirs, raw = twins(KINDS[kind])[1], lambda ids: ids * -(2**60) + 2**40
    with recore.serve() as one, recore.serve() as two, recore.connect([one.address, two.address]) as store:
        table = store.create_table("t", WIDTH)
        table.write(raw(np.arange(SIZE)), MATRIX)
        ours = build(rt.Embedding(table), KINDS[kind](), run_eagerly=True)
        fit(ours, raw(IDS)), fit(theirs)
        np.testing.assert_allclose(table.read(raw(np.arange(SIZE))), theirs.get_weights()[0], atol=1e-5)


def test_a_fixed_loss_scale_changes_nothing():
    ours, theirs = twins(lambda: opt.Adagrad(0.1))
    ours.compile(opt.Adagrad(0.1, loss_scale_factor=256.0), "mse")
    fit(ours), fit(theirs)
    assert_same(ours, theirs)


def test_bags_take_the_step_of_rows_that_are_pooled_afterwards():
    def model(*layers):
        made = keras.Sequential(
            [keras.Input((3,), dtype="int64"), *layers, keras.layers.Dense(1, None, True, "ones")]
        )
        made.compile(opt.Adam(0.05), "mse")
        fit(made)
        return made

    theirs = model(
        keras.layers.Embedding(SIZE, WIDTH, weights=[MATRIX]), keras.layers.GlobalAveragePooling1D()
    )
    assert_same(
        model(
            rt.Embedding(SIZE, WIDTH, weights=[MATRIX], input_length=None, name="x"),
            keras.layers.GlobalAveragePooling1D(),
        ),
        theirs,
    )
    assert_same(model(rt.Embedding(WIDTH, "mean", input_dim=SIZE, weights=[MATRIX])), theirs)


def test_rows_that_a_step_does_not_name_stay():
    ours, theirs = twins(lambda: opt.AdamW(0.05))
    for model in (ours, theirs):
        model.train_on_batch(np.zeros((1, 3), int), np.ones(1))
    assert np.array_equal(ours.get_weights()[0][1:], MATRIX[1:])
    assert not np.array_equal(theirs.get_weights()[0][1:], MATRIX[1:])


def test_a_table_may_be_excluded_from_weight_decay():
    def make():
        optimizer = opt.AdamW(0.05, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["embeddings"])
        return optimizer

    ours, theirs = twins(make)
    fit(ours), fit(theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize("second", [lambda: opt.Adam(0.01), lambda: opt.Adagrad(0.1)], ids=["same", "other"])
@pytest.mark.everywhere
@pytest.mark.slow
def test_a_new_optimizer_starts_afresh(second, store):
    theirs = twins(KINDS["adam"])[1]
    ours = build(rt.Embedding(store.create_table("t", WIDTH), input_dim=SIZE, weights=MATRIX), opt.Adam(0.05))
    for model in (ours, theirs):
        fit(model)
        model.compile(second(), "mse")
        fit(model)
    assert_same(ours, theirs)


def test_a_new_client_keeps_the_state_of_one_that_is_training():
    with (
        recore.serve() as server,
        recore.connect(server.address) as one,
        recore.connect(server.address) as two,
    ):
        fit(build(rt.Embedding(one.create_table("t", WIDTH)), "adam"))
        fit(build(rt.Embedding(two.table("t")), "adam"))
        assert one.table("t")._info()["optimizer_steps"] == 8


def test_two_optimizers_may_not_take_turns_with_one_state():
    layer = rt.Embedding(WIDTH)
    first, second = build(layer, "adam"), build(layer, "adam")
    fit(first), fit(second)
    with pytest.raises(tf.errors.InvalidArgumentError, match="take turns"):
        fit(first)


class Rates(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seen = []

    def on_epoch_end(self, epoch, logs=None):
        self.seen.append(table_of(self.model).lr)


def test_a_table_with_a_rule_keeps_it_at_its_own_rate_scaled():
    model, rates = build(rt.Embedding(WIDTH, optimizer=recore.RowWiseAdagrad(0.5)), opt.Lion(0.01)), Rates()
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr / 2)
    fit(model, epochs=2, callbacks=[halve, rates])
    assert rates.seen == pytest.approx([0.25, 0.125]) and table_of(model).optimizer == recore.RowWiseAdagrad(
        0.5
    )
    table_of(model).lr = 0.3
    fit(model, callbacks=[halve, rates])
    assert rates.seen == [0.3]


def test_a_warm_up_scales_a_tables_own_rate_from_its_peak():
    class WarmUp(opt.schedules.LearningRateSchedule):
        def __call__(self, step):
            step = tf.cast(step, tf.float32)
            return 1e-3 * tf.minimum(step / 777, (777 / (step + 1e-9)) ** 0.5)

    model = build(rt.Embedding(WIDTH, optimizer=recore.SGD(0.5)), opt.Adam(WarmUp()))
    fit(model)
    assert table_of(model).lr == pytest.approx(0.5 * 3 / 777)


def test_a_lowered_rate_is_not_the_base_rate_after_a_load(tmp_path):
    model = build(rt.Embedding(WIDTH, optimizer=recore.SGD(0.5)), opt.Adam(0.01))
    fit(model)
    model.optimizer.learning_rate = 0.001
    fit(model)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    fit(loaded)
    assert table_of(loaded).lr == pytest.approx(0.05)
    loaded.compile("sgd", "mse")
    fit(loaded)
    assert table_of(loaded).lr == 0.5


class Custom(opt.SGD):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, tf.sign(gradient) * learning_rate)


OTHERS = [it for it in vars(opt).values() if isinstance(it, type) and issubclass(it, opt.Optimizer)]
FUSED = (
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "RMSprop",
    "Ftrl",
    "Optimizer",
    "LossScaleOptimizer",
    "MultiOptimizer",
)


@pytest.mark.parametrize("kind", [Custom, *(it for it in OTHERS if it.__name__ not in FUSED)])
def test_any_other_optimizer_needs_a_rule_of_the_tables_own(kind):
    with pytest.raises(
        recore.InvalidArgumentError, match=f"{kind.__name__} has no fused version.*optimizer="
    ):
        fit(build(rt.Embedding(SIZE, WIDTH), kind()))
    model = build(rt.Embedding(SIZE, WIDTH, optimizer=recore.SGD(0.1)), kind())
    fit(model)
    assert table_of(model).steps == 4


def test_averaging_is_refused():
    model = twins(lambda: opt.Adam(use_ema=True))[0]
    with pytest.raises(recore.InvalidArgumentError, match="use_ema cannot"):
        fit(model)
    assert_same(model, twins()[1])


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_gradient_that_is_nan_moves_nothing_and_terminate_on_nan_acts(run_eagerly):
    ours, theirs = twins(lambda: opt.AdamW(0.05), {"run_eagerly": run_eagerly})
    targets = np.concatenate([TARGETS[:4], TARGETS[4:] * np.nan])
    history = fit(ours, targets=targets, epochs=3, callbacks=[keras.callbacks.TerminateOnNaN()])
    fit(theirs, IDS[:4], TARGETS[:4])
    assert len(history["loss"]) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="neither it nor any dense weight took"):
        fit(ours, IDS[4:], targets[4:])
    assert_same(ours, theirs)


def gradients_of(model, batch, ids=IDS):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(ids[batch]) - TARGETS[batch]) ** 2)
    return tape.gradient(loss, model.trainable_weights)


SUMS = {
    "plus": lambda first, second, weight: first + second,
    "builtin": lambda first, second, weight: sum([first, second]),
    "add": lambda first, second, weight: tf.add(first, second),
    "add_n": lambda first, second, weight: tf.add_n([first, second]),
    "zeros": lambda first, second, weight: tf.zeros_like(weight) + first + second,
    "mean": lambda first, second, weight: tf.constant(4.0) * (first + second) / 2 * 0.5,
}


@pytest.mark.parametrize("wrap", [lambda it: it, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("total", SUMS)
def test_gradients_summed_by_hand_train(total, wrap):
    theirs, layer, raw = twins()[1], rt.Embedding(WIDTH), IDS * -(2**60)
    layer.table.write(np.arange(SIZE) * -(2**60), MATRIX)

    def step(model, ids, add):
        optimizer = opt.Adagrad(0.1)
        optimizer.build(weights := model.trainable_weights)
        halves = wrap(lambda: [gradients_of(model, slice(at, at + 4), ids) for at in (0, 4)])
        wrap(lambda: optimizer.apply(list(map(add, *halves(), weights)), weights))()

    step(build(layer), raw, SUMS[total])
    step(theirs, IDS, SUMS["add"])
    np.testing.assert_allclose(
        layer.table.read(np.arange(SIZE) * -(2**60)), theirs.get_weights()[0], atol=1e-6
    )


def test_gradients_summed_in_variables_need_a_size():
    def step(model, ids=IDS):
        sums = [tf.Variable(tf.zeros(it.shape)) for it in model.trainable_weights]
        for at in (0, 4):
            for total, gradient in zip(sums, gradients_of(model, slice(at, at + 4), ids), strict=True):
                total.assign_add(gradient)
        opt.Adam(0.1).apply(sums, model.trainable_weights)
        return model

    assert_same(*map(step, twins()))
    for layer, ids in ((rt.Embedding(WIDTH), IDS), (rt.Embedding(SIZE, WIDTH), IDS - 1)):
        with pytest.raises(recore.InvalidArgumentError, match="not all below an input_dim"):
            step(build(layer), ids)


@pytest.mark.parametrize("wrap", [lambda it: it, tf.function], ids=["eager", "function"])
def test_a_recomputed_lookup_trains(wrap):
    layer, optimizer = rt.Embedding(1, "sum", init=recore.Zeros()), opt.SGD(1.0)
    scaled = tf.recompute_grad(lambda factor: layer([[-1, 2**40, -1]]) * factor)

    def step():
        with tf.GradientTape() as tape:
            loss = scaled(tf.constant(2.0)) + layer([[7]])
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    wrap(step)()
    assert layer.table.read([-1, 2**40, 7]).ravel().tolist() == [-4, -2, -1]


def test_accumulated_mentions_count_for_admission():
    model = build(rt.Embedding(WIDTH, admit_after=4), opt.Adam(gradient_accumulation_steps=2))
    fit(model, np.array([[1, 1, 2], [1, 1, 2]]), np.ones(2), batch_size=1)
    assert table_of(model).contains([1, 2]).tolist() == [True, False]


def draw_optimizer(rng):
    kind = rng.choice(["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "Ftrl"])
    rate, coin = float(rng.uniform(0.01, 0.05)), lambda: bool(rng.integers(2))
    options = {
        "SGD": {"momentum": 0.9 * coin(), "nesterov": coin()},
        "Adagrad": {"initial_accumulator_value": rng.uniform(0, 1)},
        "Adam": {"amsgrad": coin(), "beta_2": 0.9, "epsilon": 1e-4},
        "AdamW": {"weight_decay": rng.uniform(0, 1), "epsilon": 1e-4},
        "RMSprop": {"momentum": 0.5 * coin(), "epsilon": 1e-4},
        "Ftrl": {"l1_regularization_strength": 0.01 * coin(), "beta": rng.uniform(0, 1)},
    }[kind]
    options |= {rng.choice(["clipnorm", "clipvalue", "global_clipnorm"]).item(): 0.1} if coin() else {}
    options |= {"gradient_accumulation_steps": int(rng.integers(2, 4))} if rng.random() < 0.3 else {}
    options |= {"weight_decay": 0.2} if coin() else {}
    if coin():
        return lambda: getattr(opt, kind)(opt.schedules.ExponentialDecay(rate, 3, 0.7), **options)
    return lambda: getattr(opt, kind)(rate, **options)


def run_script(model, seed, folder):
    rng, kept = np.random.default_rng(seed), model.get_weights()
    actions = ["fit", "batch", "compile", "get", "set", "save", "load", "reload", "clone", "rate"]
    model.compile(draw_optimizer(rng)(), "mse", run_eagerly=True)
    for action in ["fit", "save", *rng.choice(actions, 10), "fit"]:
        ids, targets = data(2, rng.integers(1000))
        if action == "fit":
            fit(model, ids, targets)
        elif action == "batch":
            model.train_on_batch(ids, targets)
        elif action == "compile":
            model.compile(draw_optimizer(rng)(), "mse", run_eagerly=True)
        elif action == "get":
            kept = model.get_weights()
        elif action == "set":
            model.set_weights(kept)
        elif action == "save":
            model.save_weights(folder / "m.weights.h5")
            saved_with = type(model.optimizer), model.optimizer.get_config() | {"name": ""}
        elif action == "load":
            # Keras takes any optimizer's variables if their number is right.
            if saved_with == (type(model.optimizer), model.optimizer.get_config() | {"name": ""}):
                model.load_weights(folder / "m.weights.h5")
        elif action == "reload":
            model.save(folder / "m.keras")
            model = keras.saving.load_model(folder / "m.keras")
        elif action == "clone":
            model, weights = keras.models.clone_model(model), model.get_weights()
            model.set_weights(weights)
            model.compile(draw_optimizer(rng)(), "mse", run_eagerly=True)
        elif not callable(model.optimizer._learning_rate):
            model.optimizer.learning_rate = 0.02
    return model


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("seed", range(int(os.environ.get("RECORE_SCRIPTS", 12))))
def test_a_drawn_script_ends_as_it_does_on_keras_own_layer(seed, tmp_path):
    assert_same(*(run_script(model, seed, tmp_path) for model in twins()), atol=5e-5)


@pytest.mark.everywhere
def test_adam_counts_the_optimizers_steps_though_the_table_misses_some(store):
    def train(model):
        optimizer = opt.AdamW(0.05, 0.1)
        optimizer.build(weights := model.trainable_weights)
        for step in range(9):
            gradients = gradients_of(model, slice(0, 4))
            first = 0 if step > 2 and step % 3 else 1
            optimizer.apply(gradients[first:], weights[first:])
            optimizer.iterations.assign_add(100 * (step == 6))
        return model

    ours = build(rt.Embedding(store.create_table("t", WIDTH), input_dim=SIZE, weights=MATRIX))
    assert_same(train(ours), train(twins()[1]))


def test_an_optimizer_with_a_weight_decay_of_its_own_applies_it_once():
    class Decays(opt.SGD):
        def _apply_weight_decay(self, variables):
            for variable in variables:
                variable.assign(variable * 0.9)

    theirs = build(keras.layers.Embedding(SIZE, WIDTH, weights=[MATRIX], trainable=False), Decays(0.1))
    ours = build(rt.Embedding(WIDTH, weights=MATRIX, optimizer=recore.SGD(0.0)), Decays(0.1))
    fit(ours), fit(theirs)
    np.testing.assert_allclose(ours(IDS), theirs(IDS), atol=1e-6)


class Listed(opt.schedules.LearningRateSchedule):
    def __call__(self, step):
        return tf.gather([0.01, 0.04, 0.02, 0.01], step)


@pytest.mark.parametrize(
    ("rate", "expected"),
    [(opt.schedules.ExponentialDecay(0.001, 1, 2.0), 0.8), (Listed(), 0.025), (0.05, 0.1)],
)
def test_a_tables_own_rate_under_a_schedule_that_rises_or_ends_or_a_rate_set_before_training(rate, expected):
    model = build(rt.Embedding(WIDTH, optimizer=recore.SGD(0.1)), "adam")
    model.optimizer.learning_rate = rate
    fit(model)
    assert table_of(model).lr == pytest.approx(expected)


def test_the_optimizers_state_is_reset_with_its_count_and_not_as_a_tensor():
    ours, theirs = twins(KINDS["adam"])
    for model in (ours, theirs):
        fit(model)
        for variable in [model.optimizer.variables[0], *model.optimizer.variables[2:]]:
            variable.assign(tf.zeros_like(variable))
        fit(model)
    assert_same(ours, theirs)
    with pytest.raises(recore.InvalidArgumentError, match="make a new optimizer"):
        ours.optimizer.variables[2].assign(tf.zeros([0, WIDTH]))


def test_callbacks_with_no_model_run_as_ever():
    ends = []
    keras.callbacks.CallbackList(
        [keras.callbacks.LambdaCallback(on_epoch_end=lambda at, _: ends.append(at))]
    ).on_epoch_end(3, {})
    assert ends == [3]
