"""Changing the settings of a table in use."""

import json
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import recore
from numpy.testing import assert_array_equal

everywhere = pytest.mark.everywhere

KEYS = np.arange(-1500, 1500) * 0x9E3779B97F4A7


def contents(table):
    keys = np.sort(np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in table.scan())]))
    return keys, *table.read(keys, state=True)


def train(table, steps, keys=KEYS):
    for step in steps:
        table.update(keys, np.random.default_rng(step).standard_normal((len(keys), table.width), np.float32))


def assert_same(one, other):
    for ours, theirs in zip(contents(one), contents(other), strict=True):
        assert_array_equal(ours, theirs)


def offer(table, **offered):
    table._native.offer(json.dumps(offered))


@pytest.fixture
def clients():
    """Two clients of three servers."""
    with ExitStack() as stack:
        servers = [stack.enter_context(recore.serve()).address for _ in range(3)]
        yield [stack.enter_context(recore.connect(servers)) for _ in range(2)]


@everywhere
@pytest.mark.parametrize(
    "new", [recore.Adam(0.1), recore.SGD(0.1, momentum=0.9, dampening=0.5), recore.Adagrad(0.1, lr_decay=0.5)]
)
def test_another_optimizer_trains_as_on_a_new_table_with_those_rows(store, new):
    table = store.create_table("t", 5, recore.RMSprop(), recore.Normal())
    other_handle, fresh = store.table("t"), store.create_table("fresh", 5, new)
    train(table, range(3))
    fresh.write(KEYS, table.read(KEYS))
    table.configure(optimizer=new)
    for each in (other_handle, fresh):
        train(each, range(3))
    assert_same(table, fresh)
    assert (other_handle.optimizer, other_handle.lr, table.steps) == (new, 0.1, 6)


@everywhere
def test_state_that_the_new_rule_can_use_stays(store):
    table = store.create_table("t", 2, recore.RMSprop(momentum=0.5, centered=True))
    train(table, range(2))
    squares, _, means = np.split(contents(table)[2], 3, axis=1)
    table.configure(optimizer=recore.RMSprop(alpha=0.5, centered=True))
    assert_array_equal(contents(table)[2], np.hstack([squares, means]))
    table.configure(optimizer=recore.RMSprop(momentum=0.9))
    assert_array_equal(contents(table)[2], np.hstack([squares, 0 * squares]))


@everywhere
def test_gathered_gradients_and_the_other_settings_stay(store):
    table = store.create_table("t", 1, recore.Adam(), recore.Constant(4), nonfinite="skip")
    table.accumulate([1], [[1]])
    table.configure(optimizer=recore.SGD(1))
    table.configure(lr=2)
    table.step()
    assert (table.read([1, 2]).tolist(), table.nonfinite, table.optimizer) == (
        [[2], [4]],
        "skip",
        recore.SGD(2),
    )
    table.configure(init=recore.Constant(7))
    assert table.read([1, 2]).tolist() == [[2], [7]]


@everywhere
@pytest.mark.parametrize("dtype", ["f16", "bf16", "int8"])
def test_rows_are_rounded_to_a_new_dtype(store, rows_of, dtype):
    table, rounded = store.create_table("t", 19), store.create_table("rounded", 19, dtype=dtype)
    for each in (table, rounded):
        each.write(KEYS, rows_of(KEYS, 19))
    table.configure(dtype=dtype)
    assert_same(table, rounded)
    table.configure(dtype="f32")
    assert_same(table, rounded)


def test_limits_on_rows_take_effect_at_once_and_keep_the_ages(store):
    table = store.create_table("t", 1, ttl_steps=100)
    for key in range(6):
        table.update([key], [[1]])
    table.configure(max_rows=9, dtype="f16")
    table.configure(ttl_steps=4)
    assert contents(table)[0].tolist() == [2, 3, 4, 5]
    table.update([2], [[1]])
    table.configure(ttl_steps=None, max_rows=2)
    assert contents(table)[0].tolist() == [2, 5]
    table.configure(max_rows=None)
    train(table, [0])
    stats = table.stats()
    assert (stats["rows"], stats["expired_rows"], stats["evicted_rows"]) == (len(KEYS) + 2, 2, 2)


@everywhere
def test_admission_keeps_its_counts(store):
    table = store.create_table("t", 1, admit_after=5)
    table.update([1, 1, 2], np.ones((3, 1)))
    table.configure(admit_after=3)
    table.update([1, 2], np.ones((2, 1)))
    assert table.contains([1, 2]).tolist() == [True, False]


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("no setting 'width'", {"width": 3}),
        ("lr must be", {"lr": -1}),
        ("nesterov", {"optimizer": recore.SGD(nesterov=True)}),
        ("cannot be trained", {"dtype": "int8"}),
        ("no NaN", {"dtype": "int8", "optimizer": None}),
        ("budget", {"optimizer": recore.Adam(amsgrad=True)}),
    ],
)
def test_a_refused_change_changes_nothing(words, settings):
    table = recore.open(memory="1MiB").create_table("t", 16, recore.Adagrad())
    train(table, [0])
    table.write([7], np.full((1, 16), np.nan))
    before = contents(table)
    with pytest.raises(recore.Error, match=words):
        table.configure(**settings)
    assert (table.optimizer, table.dtype) == (recore.Adagrad(), "f32")
    np.testing.assert_equal(contents(table), before)


def test_a_setting_cannot_be_assigned(store):
    with pytest.raises(AttributeError, match=r"configure\(max_rows="):
        store.create_table("t", 1).max_rows = 5


@pytest.mark.parametrize("options", [{}, {"memory": "1MiB"}, {"memory": "1MiB", "index": "ssd"}], ids=str)
def test_checkpoints_and_readers_go_to_either_side_of_a_change(tmp_path, options):
    keys, made = np.arange(20_000), {"optimizer": recore.Adagrad(), "init": recore.Normal(), "ttl_steps": 9}
    before, after = (recore.open().create_table("t", 16, **made) for _ in range(2))

    def change(table):
        table.configure(optimizer=recore.Adam(), dtype="bf16", ttl_steps=None)
        train(table, [2], keys[::2])

    with recore.open(tmp_path, **options) as store:
        table = store.create_table("t", 16, **made)
        for each in (table, before, after):
            train(each, [0, 1], keys)
        store.checkpoint(name="before")
        reader = recore.open(tmp_path, read_only=True, follow=0)
        followed = reader.table("t")
        saving = store.checkpoint(wait=False)
        change(table), change(after), saving.result()
        store.checkpoint(name="after")
        reader.refresh()
        assert_same(followed, after)
        store.rollback("before")
        assert_same(table, before)
        assert table.optimizer == recore.Adagrad()
        store.rollback("after")
    with recore.open(tmp_path, **options) as store:
        table = store.create_table("t", 16, **made, exist_ok=True)
        for each in (table, after):
            train(each, [3], keys)
        assert_same(table, after)


def test_calls_on_other_threads_see_whole_rows(store, rows_of):
    table, rows, is_over = store.create_table("t", 8, recore.SGD(0)), rows_of(KEYS, 8), threading.Event()
    table.write(KEYS, rows)

    def reconfigure():
        while not is_over.is_set():
            for optimizer in (recore.Adam(0), recore.SGD(0), recore.RowWiseAdagrad(0)):
                table.configure(optimizer=optimizer)

    thread = threading.Thread(target=reconfigure)
    thread.start()
    try:
        for step in range(100):
            table.update_async(KEYS, rows)
            assert_array_equal(table.read(KEYS), rows, f"step {step}")
    finally:
        is_over.set()
        thread.join()


def test_another_clients_handle_follows(clients):
    ours, theirs = (client.create_table("t", 1, recore.SGD(1), exist_ok=True) for client in clients)
    ours.configure(optimizer=recore.Adagrad(3), admit_after=2)
    assert theirs.read([1]) == 0
    theirs.update([1, 1, 2], np.ones((3, 1)))
    assert (ours.read([1, 2]).tolist(), ours.steps) == ([[-3], [0]], 1)
    ours.configure(optimizer=recore.Adam())
    assert (theirs.read([1], state=True)[1].shape, theirs.optimizer) == ((1, 2), recore.Adam())


def test_racing_clients_leave_all_shards_alike_and_apply_each_step_once(clients):
    tables = [client.create_table("t", 1, recore.SGD(1), exist_ok=True) for client in clients]

    def race(table, setting):
        for step in range(60):
            table.configure(**{setting: 1000 + step})
            table.accumulate(KEYS[:50], np.ones((50, 1)))
            table.step()

    threads = [
        threading.Thread(target=race, args=it) for it in zip(tables, ("admit_keys", "ttl_steps"), strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (tables[0].read(KEYS[:50]) == -120).all() and tables[0].steps == 120
    assert (tables[0].admit_keys, tables[0].ttl_steps) == (1059, 1059)


@everywhere
def test_a_table_takes_what_it_was_not_given(store):
    bare, given = store.create_table("bare", 1), store.create_table("given", 1, recore.SGD(), recore.Zeros())
    for table in (bare, given):
        offer(table, optimizer={"kind": "adam", "lr": 0.5}, init={"kind": "constant", "value": 2})
        offer(table, init={"kind": "constant", "value": 3})
    assert (bare.optimizer, bare.lr, bare.init) == (recore.Adam(0.5), 0.5, recore.Constant(2))
    assert (given.optimizer, given.lr, given.init) == (recore.SGD(), 1e-3, recore.Zeros())
    assert store.create_table("bare", 1, exist_ok=True).optimizer == recore.Adam(0.5)

    given.write([1], [[1]])
    given.configure(optimizer=None, init=None)
    given.lr = 0.25
    offer(given, optimizer={"kind": "adagrad"}, init={"kind": "constant", "value": 2})
    assert (given.optimizer, given.lr, given.init) == (recore.Adagrad(), 0.25, recore.Zeros())


def test_a_change_keeps_the_rate_that_another_client_set(clients):
    one, other = (client.create_table("t", 1, recore.SGD(0.1), exist_ok=True) for client in clients)
    one.lr = 0.5
    one.store.flush()
    other.configure(ttl_steps=100)
    one.update([1], [[1]])
    assert (one.read([1]).item(), other.lr) == (-0.5, 0.5)


def test_a_schedules_rate_never_becomes_the_servers(clients):
    table = clients[0].create_table("t", 1, recore.SGD(1))
    table._native.schedule_lr(0.5, 2, True)
    table.update([1], [[1]])
    assert (table.read([1]), table.lr, clients[1].table("t").lr) == (-0.25, 0.25, 1)


@everywhere
def test_gathered_gradients_can_be_read(store):
    table = store.create_table("t", 1)
    table.accumulate([5, -1, 5, 0], [[1], [2]], offsets=[0, 2, 4], padding=0)
    table.scale_gradients(2)
    assert [it.tolist() for it in table.gradients()] == [[-1, 5], [[2], [6]], [1, 2]]


@everywhere
def test_a_nan_that_reaches_no_key_is_no_fault(store):
    table, nan = store.create_table("t", 1, recore.SGD(1)), np.nan
    table.update([0, 1], [[nan], [1]], padding=0)
    table.update([0, 1, 0], [[nan], [np.inf], [1]], [0, 0, 1, 3], [1, 1, nan], "mean", padding=0)
    assert (table.read([1]), len(table)) == (-2, 1)
    with pytest.raises(recore.NonFiniteError):
        table.update([0, 1], [[1], [nan]], padding=0)


@everywhere
def test_scanned_keys_join_with_signed_ids(store):
    table = store.create_table("t", 1)
    table.write(KEYS, np.ones((len(KEYS), 1)))
    assert np.isin(KEYS, np.concatenate([keys for keys, _ in table.scan()])).all()


@pytest.mark.everywhere
def test_keras_formulas_square_each_mention_of_a_key(store):
    rule = recore.Adagrad(1.0, weight_decay=0.5, eps=11.0, keras=True)
    table = store.create_table("t", 1, rule, recore.Constant(4.0))
    table.update([7, 7, 7], [[3], [2]], offsets=[0, 1, 3], weights=[1, 0, 2])
    assert np.hstack(table.read([7], state=True)).tolist() == [[pytest.approx(2 - 7 / 6), 25]]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (recore.SGD(momentum=0.5, dampening=0.1, keras=True), "no dampening"),
        (recore.Adagrad(lr_decay=0.1, keras=True), "no lr_decay"),
        (recore.RowWiseAdagrad(keras=True), "no RowWiseAdagrad"),
        (recore.Adam(corrected_eps=True, keras=True), "no corrected_eps"),
        (recore.Ftrl(l2_shrinkage=0.1), "no l2_shrinkage"),
        (recore.Ftrl(lr_power=0.5, keras=True), "lr_power"),
    ],
)
def test_a_setting_that_the_formula_lacks_is_refused(store, rule, cause):
    with pytest.raises(recore.InvalidArgumentError, match=cause):
        store.create_table("t", 1, rule)


def test_servers_say_who_last_changed_a_table():
    def writers():
        return [(it["client"], it["is_connected"]) for it in table._info()["writers"]]

    with recore.serve() as server, recore.connect(server.address) as store:
        table, clients = store.create_table("t", 1), []
        for key in range(20):
            with recore.connect(server.address) as other:
                other.table("t").write([key], [[1]])
                clients.append(other.table("t")._info()["client"])
                assert writers()[-1] == (clients[-1], True)
        table.read([1])
        assert [client for client, _ in writers()] == clients[-16:]
        table.delete([1])
        assert writers()[-1] == (table._info()["client"], True)
        store.drop_table("t")
        table = store.create_table("t", 1)
        assert writers() == []
