"""Compares training under a strategy with training in one piece. Arguments: a folder, and any servers."""

import os
import sys
from contextlib import nullcontext

import keras
import numpy as np
import recore
import recore.tensorflow as rt
import tensorflow as tf
from keras import optimizers
from keras_twins import IDS, TARGETS, WIDTH

folder, *servers = sys.argv[1:]
if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
else:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy, rank = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), 0

RAW = IDS * -(2**60) + 7


def build(layer, optimizer):
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,), dtype="int64"), layer, head])
    model.compile(optimizer, "mse")
    return model


def train(model, is_distributed):
    data = tf.data.Dataset.from_tensor_slices((RAW, TARGETS)).batch(4)
    if not (is_distributed and "TF_CONFIG" in os.environ):
        return model.fit(data, epochs=2, verbose=0, shuffle=False)

    # Keras 3's own `fit` cannot take a dataset that is spread over workers.
    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = model.optimizer.scale_loss(tf.reduce_sum((model(ids) - targets) ** 2) / 4)
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    run = tf.function(lambda batch: strategy.run(step, batch))
    for batch in strategy.experimental_distribute_dataset(data.repeat(2)):
        run(batch)


def check(name, store, optimizer, **options):
    with strategy.scope():
        table = store.create_table(name, WIDTH, exist_ok=True) if store else WIDTH
        model = build(rt.Embedding(table, "mean", **options), optimizer())
        model.optimizer.build(model.trainable_weights)
    alone = build(rt.Embedding(WIDTH, "mean", init=model.layers[0].table.init), optimizer())
    train(model, True), train(alone, False)
    assert model.layers[0].table.steps == 8, name
    np.testing.assert_allclose(model(RAW), expected := alone(RAW), atol=1e-5, err_msg=name)

    model.save_weights(path := f"{folder}/{name}-{rank}.weights.h5")
    train(model, True), train(alone, False)
    with strategy.scope() if options else nullcontext():
        model.load_weights(path)
    np.testing.assert_allclose(model(RAW), expected, atol=1e-5, err_msg=name)
    train(model, True)
    np.testing.assert_allclose(model(RAW), alone(RAW), atol=1e-5, err_msg=name)


check("private", None, lambda: optimizers.Adam(0.05, weight_decay=0.1))
if servers:
    shared = recore.connect(servers, name="shared")
    check("referred", shared, lambda: optimizers.Adagrad(0.1), carry_rows=False)
    check("carried", shared, lambda: optimizers.Adam(0.05))
    check("ranks", recore.connect(servers, ranks=recore.Ranks("job", rank, 2)), lambda: optimizers.Adam(0.05))
else:
    check("scaled", recore.open(), lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.1), 8.0))
print("equal")
