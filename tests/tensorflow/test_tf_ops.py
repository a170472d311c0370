"""The ops, and the functions that wrap them."""

import numpy as np
import pytest
import recore
import recore.tensorflow as rt
import tensorflow as tf

EDGES = [0, 1, -1, -7, 2**32 + 1, -(2**63), 2**63 - 1]


@pytest.fixture
def table(store):
    return store.create_table("t", 2, recore.SGD(lr=1.0))


@pytest.fixture(params=[lambda it: it, tf.function], ids=["eager", "function"])
def run(request):
    return lambda body: request.param(body)()


def test_without_attributes_they_are_recstores(python, tmp_path):
    code = f"""
import tensorflow as tf
ops = tf.load_op_library({rt.LIBRARY!r})
keys = tf.constant([2**64 - 1, 5, 5], tf.uint64)
assert not ops.recstore_emb_read(keys).numpy().any()
ops.recstore_emb_update(keys, tf.ones([3, 128]))
print(ops.recstore_emb_read([5, 6]).shape)
"""
    done = python(code, RECORE_STORE=str(tmp_path))
    assert done.stdout == "(2, 128)\n", done.stderr
    with recore.open(tmp_path) as store:
        np.testing.assert_allclose(store.table("default").read([-1, 5]), [[-0.01] * 128, [-0.02] * 128])


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_every_key_has_its_own_row(table, rows_of, dtype, run):
    keys, rows = tf.constant(np.array(EDGES).view(dtype)), rows_of(EDGES, 2)
    named = {"store": table.store.name, "table": "t", "width": 2}
    run(lambda: [rt.ops.recstore_emb_write(keys, rows, **named), None][1])
    np.testing.assert_array_equal(table.read(EDGES), rows)
    np.testing.assert_array_equal(run(lambda: rt.ops.recstore_emb_read(keys, **named)), rows)


@pytest.mark.parametrize(
    "keys",
    [[[-1, 2**64 - 1]], np.array([[-1, -1]], np.int8), tf.constant([[-1, -1]]), np.full((1, 4), -1)[:, ::2]],
    ids=["list", "int8", "int32", "strided"],
)
def test_keys_may_be_any_integers(table, keys):
    rt.write(table, -1, [1, 2])
    assert rt.read(table, keys).numpy().tolist() == [[[1, 2], [1, 2]]]


def test_empty_is_legal(table, run):
    assert run(lambda: rt.read(table, [])).shape == (0, 2)
    assert run(lambda: rt.pool(table, [], [0])).shape == (0, 2)
    assert run(lambda: rt.pool(table, [], [0, 0, 0], mode="mean")).numpy().tolist() == [[0, 0], [0, 0]]
    run(lambda: rt.update(table, [], tf.zeros([0, 2])))
    assert (table.steps, len(table)) == (1, 0)


@pytest.mark.parametrize("weights", [None, [10, 100, 1]])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_are_as_the_tables(table, store, rows_of, mode, weights, run):
    twin, keys, offsets, grads = (
        store.create_table("twin", 2, table.optimizer),
        [1, 2, 1],
        [0, 2, 2, 3],
        np.eye(3, 2),
    )
    for each in (table, twin):
        each.write([1, 2], rows_of([1, 2], 2))
    run(lambda: rt.update(table, keys, grads, offsets, weights, mode))
    twin.update(keys, grads, offsets, weights, mode)
    ours = run(lambda: rt.pool(table, keys, offsets, weights, mode))
    np.testing.assert_array_equal(ours, twin.pool(keys, offsets, weights, mode))


def test_a_function_keeps_its_ops_in_order_and_tracing_applies_nothing(table):
    @tf.function
    def read_update_read():
        before = rt.read(table, [7])
        rt.update(table, [7], [[1, 1]])
        return before[0, 0], rt.read(table, [7])[0, 0]

    read_update_read.get_concrete_function()
    assert (len(table), table.steps) == (0, 0)
    assert np.array([read_update_read() for _ in range(3)]).tolist() == [[0, -1], [-1, -2], [-2, -3]]


def test_a_graph_knows_the_shapes(table):
    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.int64), tf.TensorSpec([5], tf.int32)])
    def look_up(keys, offsets):
        return rt.read(table, keys), rt.pool(table, keys[0], offsets), rt.ops.recstore_emb_read(keys)

    shapes = [shape.as_list() for shape in look_up.get_concrete_function().output_shapes]
    assert shapes == [[None, 3, 2], [4, 2], [None, 3, None]]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: rt.update(t, [1, 2], [[1, 1]]), r"grads must have shape \[2, 2\]; got \[1, 2\]"),
        (lambda t: rt.update(t, [1, 2], [1, 1, 1, 1]), r"grads must have shape \[2, 2\]; got \[4\]"),
        (lambda t: rt.write(t, [1], [[1, 1, 1]]), r"rows must have shape \[1, 2\]"),
        (lambda t: rt.update(t, [1], [[1, np.nan]]), "NaN"),
        (lambda t: rt.update(t, [], [[1, 1], [1, 1]], [0, 2, 0]), "offsets"),
        (lambda t: rt.update(t, [1] * 5, np.ones((3, 2)), [0, 3, 2, 5]), "offsets"),
        (lambda t: rt.pool(t, [1], [0, -1, 1]), "offsets"),
        (lambda t: rt.pool(t, [1], []), "one entry more"),
        (lambda t: rt.pool(t, [[1]], [0, 1]), "keys must be a vector"),
        (lambda t: rt.pool(t, [1], [0, 1], [1, 2]), "weights"),
        (lambda t: rt.pool(t, [1], [0, 1], []), "weights"),
        (lambda t: rt.ops.recstore_emb_read([1], store=t.store.name, table="t"), "width 2, not 128"),
        (lambda t: rt.ops.recstore_emb_read([1], store=t.store.name, table="t\0"), "NUL"),
        (lambda t: rt.ops.recore_read(tf.constant([1, 0], tf.uint8), [1], []), "no table's handle"),
        (lambda t: rt.ops.recstore_emb_pool([1], [0, 1], [[1.0], [1.0]]), "one tensor, or of none"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(table, call, cause):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"recore: .*{cause}"):
        call(table)
    assert (len(table), table.steps) == (0, 0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t: rt.read(t, tf.constant([True])), "must be integers"),
        (lambda t: rt.read(t, [1.5]), "key"),
        (lambda t: rt.pool(t, [1], [0.0, 1.0]), "offsets must be integers"),
        (lambda t: rt.pool(t, [1], [0, 1], mode="max"), "mode must be"),
        (lambda t: rt.update(t, [1], [[1, 1]], weights=[1]), "need offsets"),
        (lambda t: rt.read([1], t), "must be a recore.Table"),
        (lambda t: tf.function(lambda: rt.read(t, [1]), jit_compile=True)(), "XLA cannot compile"),
    ],
)
def test_bad_arguments_are_refused(table, call, cause):
    with pytest.raises(Exception, match=cause):
        call(table)


def test_a_missing_table_or_store_is_an_error(table):
    with pytest.raises(tf.errors.NotFoundError, match='no table named "absent"'):
        rt.ops.recstore_emb_read([1], store=table.store.name, table="absent")
    table.store.close()
    with pytest.raises(tf.errors.NotFoundError, match="no store named"):
        rt.read(table, [1])


def test_numpy_writes_pytorch_updates_and_tensorflow_reads(table):
    import torch
    from recore.torch import Embedding, Optimizer

    table.write(np.array([2**40]), np.array([[1, 2]]))
    module = Embedding(table)
    optimizer = Optimizer(module)
    module(torch.tensor([2**40, 2**40])).sum().backward()
    optimizer.step()
    assert rt.read(table, [2**40]).numpy().tolist() == [[-1, 0]]
