"""What a table does, through the Python API."""

import array

import numpy as np
import pytest
import recore
from numpy.testing import assert_array_equal

EDGE_KEYS = [0, 1, *range(-1, -8, -1), 2**32 + 1, -(2**63), 2**63 - 1]


def contents(table):
    batches = [
        (k, r.tolist(), s.tolist())
        for batch in table.scan(state=True)
        for k, r, s in zip(*batch, strict=True)
    ]
    return sorted(batches), table.steps


@pytest.mark.parametrize("width", [1, 7, 64, 4096, 65536])
def test_every_key_has_its_own_row(store, rows_of, width):
    table = store.create_table("t", width, recore.SGD(1))
    rows = rows_of(EDGE_KEYS, width)
    table.write(EDGE_KEYS, rows)
    table.update(EDGE_KEYS, 3 * rows)
    assert table.delete([-2, -2, 99]) == 1
    expected = -2 * rows
    expected[EDGE_KEYS.index(-2)] = 0
    assert_array_equal(table.read(EDGE_KEYS), expected)
    assert table.contains(EDGE_KEYS).tolist() == [key != -2 for key in EDGE_KEYS]
    assert len(table) == len(EDGE_KEYS) - 1
    assert len(store.create_table("other", width)) == 0


@pytest.mark.parametrize(
    "keys",
    [
        [2**64 - 1, 5],
        (-1, np.uint64(5)),
        np.array([-1, 5], np.int8),
        np.array([-1, 5], ">i4"),
        np.array([2**64 - 1, 5], np.uint64),
        np.array([-1, 5], object),
        array.array("q", [-1, 5]),
        np.frombuffer(b"\0" + np.array([-1, 5]).tobytes(), np.int64, offset=1),
    ],
)
def test_keys_of_any_integer_type(store, keys):
    table = store.create_table("t", 1)
    table.write([-1, 5], [[1], [2]])
    assert table.read(keys).tolist() == [[1], [2]]


def test_a_list_may_mix_negative_and_huge_keys(store):
    table = store.create_table("t", 1)
    table.write([-2, 2**64 - 3], [[1], [2]])
    assert table.read(np.array([-2, -3])).tolist() == [[1], [2]]
    assert -2 in table and 2 not in table


def test_arrays_through_dlpack_alone(store):
    class OnlyDLPack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    table = store.create_table("t", 2)
    table.write(OnlyDLPack(np.array([3])), OnlyDLPack(np.array([[1, 2]], np.float32)))
    assert table.read([3]).tolist() == [[1, 2]]


def test_equal_keys_take_one_merged_step(store):
    table = store.create_table("t", 1, recore.Adagrad(lr=1))
    table.update([7, 7], [[1], [1]])
    assert table.read([7]) == -1


def test_accumulate_then_step(store):
    table = store.create_table("t", 1, recore.Adagrad(lr=1))
    table.accumulate([7], [[5]])
    table.discard()
    grads = np.ones((1, 1), np.float32)
    table.accumulate([7], grads)
    table.accumulate([7], grads)
    grads[:] = -9
    assert (table.read([7]), len(table), table.stats()["pending_keys"], table.gradient_norm()) == (0, 0, 2, 2)
    table.step()
    table.step()
    assert contents(table) == ([(7, [-1], [4])], 2)


def test_write_keeps_the_last_of_equal_keys_and_resets_state(store):
    table = store.create_table("t", 1, recore.Adagrad(initial_accumulator_value=0.5))
    table.update([1, 2], [[3], [3]])
    table.write([1, 1], [[4], [5]])
    table.write([2], [[6]], state=[[7]])
    rows, state, found = table.read([1, 2, 3], state=True, found=True)
    assert (rows.tolist(), state.tolist(), found.tolist()) == (
        [[5], [6], [0]],
        [[0.5], [7], [0.5]],
        [True, True, False],
    )


def test_mean_with_empty_bags(store):
    table = store.create_table("t", 1, recore.SGD(1))
    table.write([1, 2, 3], [[2], [4], [8]])
    keys, offsets = [1, 2, 3], [0, 0, 2, 2, 3, 3]
    assert table.pool(keys, offsets, mode="mean").ravel().tolist() == [0, 3, 0, 8, 0]
    table.update(keys, np.ones((5, 1)), offsets, mode="mean")
    assert table.read(keys).ravel().tolist() == [1.5, 3.5, 7]


def test_weights(store):
    table = store.create_table("t", 1, recore.SGD(1))
    table.write([1, 2], [[1], [2]])
    assert table.pool([1, 2], [0, 2], [10, 100]) == 210
    table.update([1, 2], [[1]], [0, 2], [10, 100])
    assert table.read([1, 2]).ravel().tolist() == [-9, -98]


def test_empty_is_legal(store):
    table = store.create_table("t", 3, init=recore.Constant(1))
    assert table.read([]).shape == table.pool([], [0]).shape == (0, 3)
    assert_array_equal(table.pool([], [0, 0, 0]), np.zeros((2, 3)))
    table.write([], [])
    table.update([], [])
    table.update([], np.ones((2, 3)), [0, 0, 0])
    recore.Call().run()
    assert (table.delete([]), table.contains([]).shape, contents(table)) == (0, (0,), ([], 2))


def test_reads_change_nothing(store, rows_of):
    table = store.create_table("t", 4, init=recore.Normal())
    table.update(range(100), rows_of(range(100), 4))
    before, stats = contents(table), table.stats()
    unseen = np.arange(1000, 101_000)
    initial = table.read(unseen)
    table.prefetch(unseen)
    assert_array_equal(table.pool(unseen, np.arange(len(unseen) + 1)), initial)
    assert not table.read(unseen, missing="zeros").any()
    assert (contents(table), table.stats()) == (before, stats)
    table.update(unseen, np.zeros_like(initial))
    assert_array_equal(table.read(unseen), initial)


def test_views_act_as_their_copies(store, rows_of):
    keys, wide = np.arange(20)[::2], rows_of(range(10), 9)
    for view in (
        wide[:, 2:6],
        wide[:, :8:2],
        wide[::-1, :4],
        np.asfortranarray(wide[:, :4]),
        np.broadcast_to(wide[0, :4], (10, 4)),
    ):
        table = store.create_table("t", 4, recore.SGD(1))
        table.write(keys, view)
        table.update(keys[::-1], view)
        table.accumulate(keys, view)
        table.step()
        out = np.full((10, 7), 5, np.float32)
        table.read(keys, out=out[:, 1:5])
        assert_array_equal(out[:, 1:5], -view[::-1])
        assert (out[:, [0, 5, 6]] == 5).all()
        store.drop_table("t")


ONE = [[1.0, 1.0]]


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("never fall", lambda t: t.update([], ONE * 2, [0, 2, 0])),
        ("never fall", lambda t: t.update(range(5), ONE * 3, [0, 3, 2, 5])),
        ("never fall", lambda t: t.update(range(5), ONE * 2, [0, -1, 5])),
        ("start at 0", lambda t: t.pool([1], [1, 1])),
        ("one entry more", lambda t: t.pool([1, 2], [0, 1])),
        ("offsets is empty", lambda t: t.pool([], [])),
        ("needs offsets", lambda t: t.pool([1], None)),
        ("weights need offsets", lambda t: t.update([1], ONE, weights=[1])),
        ("weights must have shape", lambda t: t.pool([1], [0, 1], [1, 2])),
        ("mode must", lambda t: t.pool([1], [0, 1], mode="max")),
        ("missing must", lambda t: t.read([1], missing="error")),
        (r"shape \(2, 2\)", lambda t: t.write([1, 2], ONE)),
        (r"shape \(1, 2\)", lambda t: t.write([1], [[1], [1]])),
        ("state must have shape", lambda t: t.write([1], ONE, state=[[1]])),
        ("real numbers", lambda t: t.write([1], [["a", "b"]])),
        ("cannot be read as an array", lambda t: t.write([1, 2], [[1, 2], [3]])),
        ("must be integers", lambda t: t.read(np.array([1.0]))),
        ("must be integers", lambda t: t.read([True])),
        ("must be an integer", lambda t: t.read([1.5])),
        ("must be an integer", lambda t: t.read([2**64])),
        ("one dimension", lambda t: t.read([[1]])),
        ("one dimension", lambda t: t.read(1)),
        ("writable float32", lambda t: t.read([1], out=np.zeros((1, 2)))),
        ("writable float32", lambda t: t.read([1], out=np.frombuffer(bytes(8), "f").reshape(1, 2))),
        ("overlap", lambda t: t.read(keys := np.zeros(1, np.int64), out=keys.view("f")[None])),
        ("lr must", lambda t: setattr(t, "lr", -1)),
        ("lr must", lambda t: setattr(t, "lr", float("nan"))),
        ("NaN or infinite", lambda t: t.update([1, 2], [[1, 1], [1, np.nan]])),
        ("NaN or infinite", lambda t: t.accumulate([1], [[-np.inf, 1]])),
        ("NaN or infinite", lambda t: t.update([1], ONE, [0, 1], [np.inf])),
    ],
)
def test_a_refused_call_changes_nothing(store, words, call):
    table = store.create_table("t", 2, recore.Adagrad())
    table.update([1], ONE)
    before = contents(table), table.stats(), table.lr
    with pytest.raises(recore.Error, match=words) as raised:
        call(table)
    assert isinstance(raised.value, ValueError)
    assert (contents(table), table.stats(), table.lr) == before


def test_a_table_can_skip_or_allow_nan(store):
    skips, allows = (store.create_table(policy, 1, nonfinite=policy) for policy in ("skip", "allow"))
    for table in (skips, allows):
        table.update([1, 2], [[1], [np.nan]])
        table.accumulate([3], [[1]])
        table.accumulate([4], [[np.inf]])
        table.step()
    assert (contents(skips), skips.stats()["skipped_steps"]) == (([], 0), 2)
    assert np.isnan(allows.read([2])) and len(allows) == 4


def test_one_call_serves_many_tables(store):
    narrow, wide = (
        store.create_table("narrow", 1, recore.Adagrad(1)),
        store.create_table("wide", 3, recore.SGD(1)),
    )
    call = recore.Call()
    call.update(narrow, [7], [[1]])
    call.update(wide, [7, 8], [[1, 2, 3]], [0, 2])
    call.update(narrow, [7], [[1]])
    call.run()
    assert contents(narrow) == ([(7, [-1], [4])], 1)

    call = recore.Call()
    read, pooled = call.read(narrow, [7]), call.pool(wide, [7, 8], [0, 2])
    call.start().result()
    assert (read.tolist(), pooled.tolist()) == ([[-1]], [[-2, -4, -6]])
    with pytest.raises(ValueError, match="one kind"):
        call.write(narrow, [1], [[1]])
    with pytest.raises(ValueError, match="one store"):
        call.read(recore.open().create_table("far", 1), [1])

    call = recore.Call()
    call.write(narrow, [1], [[1]])
    call.write(wide, [1], [[1, 1, 1]])
    store.drop_table("wide")
    with pytest.raises(KeyError, match="dropped"):
        call.run()
    assert 1 not in narrow


def test_a_scan_survives_growth_and_deletion(store, rows_of):
    table = store.create_table("t", 2)
    table.write(range(5000), rows_of(range(5000), 2))
    seen = []
    for turn, (keys, rows) in enumerate(table.scan(500)):
        assert_array_equal(rows, rows_of(keys, 2))
        seen += keys.tolist()
        if turn < 4:
            more = range(10_000 + turn * 100_000, 10_000 + (turn + 1) * 100_000)
            table.write(more, rows_of(more, 2))
            table.delete(range(4000, 5000))
    assert len(seen) == len(set(seen)) and set(seen) >= set(range(4000))


def test_finite_gradients_that_sum_to_infinity_are_refused(store):
    table = store.create_table("t", 1, recore.SGD(1))
    table.accumulate([1], [[1e10]])
    table.scale_gradients(1e30)
    for overflow in (
        table.step,
        lambda: table.update([1, 1], [[3e38]] * 2),
        lambda: table.update([1], [[1e30]], [0, 1], [1e30]),
    ):
        with pytest.raises(recore.NonFiniteError):
            overflow()
    assert contents(table) == ([], 0)
    table.update([1, 2], [[3e38]] * 2)
    assert (table.read([1, 2]) == np.float32(-3e38)).all()


@pytest.mark.parametrize("start", [recore.Call.run, lambda call: call.start().result()])
@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [
        (np.s_[:4, :2], np.s_[:4, :2], True),
        (np.s_[:4, :2], np.s_[:4, 1:3], True),
        (np.s_[:4, :2], np.s_[3:7, :2], True),
        (np.s_[:4, :2], np.s_[::2, :2], True),
        (np.s_[:4, 2:4], np.s_[:4, :2], False),
        (np.s_[:4, :2], np.s_[4:, :2], False),
        (np.s_[:4, :2], np.s_[1:5, 2:4], False),
        (np.s_[:4, :2], np.s_[::2, 4:], False),
        (np.s_[::2, :2], np.s_[1::2, :2], False),
    ],
)
def test_the_outs_of_one_call_may_interleave_but_not_overlap(store, first, second, is_refused, start):
    tables = [store.create_table(name, 2, init=recore.Constant(at + 1)) for at, name in enumerate("ab")]
    wide, expected, call = np.zeros((8, 6), "f"), np.zeros((8, 6), "f"), recore.Call()
    call.read(tables[0], range(4), wide[first])
    call.pool(tables[1], range(4), range(5), out=wide[second])
    if is_refused:
        with pytest.raises(recore.InvalidArgumentError, match="overlap"):
            start(call)
    else:
        start(call)
        expected[first], expected[second] = 1, 2
    assert_array_equal(wide, expected)


@pytest.mark.parametrize("shared", ["keys", "offsets", "weights", "result"])
def test_out_must_not_overlap_another_parts_arrays(store, shared):
    table, call = store.create_table("t", 2), recore.Call()
    arrays = {"keys": np.arange(2), "offsets": np.arange(3), "weights": np.ones(2, "f")}
    call.pool(table, **arrays)  # Parts may share their inputs.
    arrays["result"] = call.pool(table, **arrays)
    call.read(table, arrays["keys"][:1].copy(), np.empty((1, 2), "f"))
    call.run()
    call.read(table, [1], arrays[shared].view("f").reshape(-1, 2)[-1:])
    with pytest.raises(recore.InvalidArgumentError, match="overlap"):
        call.run()


def test_a_misspelt_or_repeated_setting_is_named(store):
    with pytest.raises(TypeError, match=r"'max_row'.*max_rows"):
        store.create_table("t", 1, max_row=5)
    with pytest.raises(TypeError, match="dtype"):
        store.create_table("t", 1, None, None, "f16", dtype="bf16")
    table = store.create_table("t", 1, None, None, "f16", 2, 3, 4, "lfu")
    given = table.dtype, table.admit_after, table.ttl_steps, table.max_rows, table.evict
    assert given == ("f16", 2, 3, 4, "lfu")
