"""Servers that freeze, stop, die, or come back as others."""

import shutil
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
import recore
from proxy import Trap, asks
from shards import (
    KEYS,
    LONG,
    ONES,
    SHORT,
    contents,
    count,
    counted,
    counter,
    hasty_counter,
    keys_on,
    together,
    wait_until,
)


def naming(cluster, shard):
    return f"^shard {shard} at {cluster[shard].address}"


def test_a_frozen_server_is_named_and_a_retried_update_applies_once(serve, transport):
    cluster = serve(2)
    table = hasty_counter(cluster, transport=transport)
    cluster[1].freeze()
    started = time.monotonic()
    with pytest.raises(recore.IncompleteError, match=naming(cluster, 1)):
        count(table)
    assert SHORT <= time.monotonic() - started < 10 * SHORT
    assert (table.read(keys_on(0, 2, 5)) == 1).all()
    with pytest.raises(recore.UnavailableError, match="unfinished"):
        table.write(KEYS, ONES)
    cluster[1].thaw()
    count(table)
    assert counted(table) == 1
    count(table)
    assert counted(table) == 2


@pytest.mark.parametrize(
    "finish", [recore.Table.step, lambda table: table.store.flush()], ids=["step", "flush"]
)
def test_an_unfinished_step_is_finished_once(serve, finish):
    cluster = serve(2)
    table = hasty_counter(cluster)
    table.accumulate(KEYS, -ONES)
    cluster[0].freeze()
    with pytest.raises(recore.IncompleteError, match=naming(cluster, 0)):
        table.step()
    cluster[0].thaw()
    finish(table)
    assert counted(table) == 1 and table.stats()["pending_keys"] == 0


def test_a_read_has_a_deadline_and_its_late_reply_is_not_taken_for_anothers(serve, rows_of):
    cluster = serve(2)
    table = hasty_counter(cluster)
    table.write(KEYS, rows := rows_of(KEYS, 4))
    cluster[1].freeze()
    with pytest.raises(recore.DeadlineError, match=naming(cluster, 1)):
        table.read(KEYS)
    cluster[1].thaw()
    assert (table.read(KEYS[::-1]) == rows[::-1]).all()


@pytest.mark.parametrize("request_name", ["hello", "join"])
def test_a_server_that_freezes_after_its_handshake_fails_a_connect_by_its_deadline(
    serve, proxied, request_name
):
    cluster, trap = serve(1), Trap()
    trap.set(partial(asks, request_name), cluster[0].freeze)
    [address] = proxied(cluster, trap)
    with pytest.raises(recore.DeadlineError, match=f"shard 0 at {address}: no answer within {SHORT}s"):
        cluster.connect([address], SHORT, transport="tcp")
    cluster[0].thaw()
    assert trap.disarm() and cluster.connect().tables() == []


def test_a_frozen_shard_keeps_no_other_from_its_part(serve):
    """The call is larger than any buffer on the way to the frozen one."""
    cluster, keys = serve(2), np.arange(8000)
    table = cluster.connect(timeout=SHORT, transport="shm").create_table("t", 512, recore.SGD(1))
    cluster[0].freeze()
    with pytest.raises(recore.Error, match=naming(cluster, 0)) as raised:
        table.update(keys, -np.ones((len(keys), 512), np.float32))
    cluster[0].thaw()
    table.store.flush()
    assert (table.read(keys) == (raised.type is recore.IncompleteError)).all()


def test_ctrl_c_ends_any_wait_for_a_frozen_server(serve, spawn, transport):
    cluster = serve(2, saves=True)
    waits = [
        "table.update(keys, -ones)",
        "store.flush()",
        "table.read(keys)",
        "len(table)",
        "store.rollback(1)",
        "other.checkpoint()",
        "connect()",
        "(kept := table.read_async(keys)).result()",  # Dropping a read's future would be another wait.
        "table.read(keys)",
        "store.flush()",
    ]
    client = spawn(f"""
import os, signal, sys, threading, time, numpy as np, recore
signal.signal(signal.SIGINT, signal.default_int_handler)
connect = lambda: recore.connect({cluster.addresses}, {transport!r}, 600)
store, other, keys, ones = connect(), connect(), np.arange(200), np.ones((200, 4), "f")
table = store.create_table("t", 4, recore.SGD(1))
os.kill({cluster[1].process.pid}, signal.SIGSTOP)
while open("/proc/{cluster[1].process.pid}/stat").read().split()[2] != "T":
    pass
def interrupt(main=threading.get_ident(), before=None):
    while (frame := sys._current_frames()[main]) is not before or "recore" not in frame.f_globals["__name__"]:
        before = frame
        time.sleep(0.03)
    os.kill(os.getpid(), signal.SIGINT)
for wait in {waits}:
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        eval(wait)
    except KeyboardInterrupt:
        print(wait, flush=True)
os.kill({cluster[1].process.pid}, signal.SIGCONT)
store.flush()
print(len(np.unique(table.read(keys))))
""")
    watchdog = threading.Timer(LONG / 3, client.kill)
    watchdog.start()
    said = client.stdout.read().splitlines()
    watchdog.cancel()
    assert said == [*waits, "1"]


def test_a_server_killed_during_an_update_is_named_and_an_empty_one_is_not_taken_for_it(serve, proxied):
    cluster, trap = serve(2), Trap()
    addresses = proxied(cluster, trap)
    table = hasty_counter(cluster, addresses, transport="tcp")

    def kill():
        cluster[1].kill()
        return 0

    trap.set(lambda shard, is_request, _: shard == 1 and not is_request, kill)
    with pytest.raises(recore.IncompleteError, match=f"^shard 1 at {addresses[1]}"):
        count(table)
    cluster[1].start()
    for call in (partial(table.read, KEYS), table.store.flush, cluster.connect):
        with pytest.raises(
            (recore.LostUpdatesError, recore.IncompleteError), match=r"shard 1 .* come back empty"
        ):
            call()
    with pytest.raises(recore.LostUpdatesError, match="come back empty"):
        cluster.connect(recover=True)


def test_a_change_for_a_server_known_to_be_away_changes_nothing(serve, transport):
    cluster = serve(2, saves=True)
    table = hasty_counter(cluster, transport=transport)
    cluster[1].stop()
    for call in (partial(count, table), cluster.connect):
        with pytest.raises(recore.DisconnectedError, match=naming(cluster, 1)):
            call()
    cluster[1].start()
    table.store.flush()
    assert counted(table) == 0


@pytest.mark.parametrize(("shards", "size"), [(1, None), (3, None), (3, 3)])
def test_clients_go_on_while_servers_are_restarted_in_turn(serve, transport, shards, size):
    cluster, turns, done, verdicts = serve(shards, saves=True), [0, 0, 0], threading.Event(), [False]
    seats = [size and recore.Ranks("run", rank, size) for rank in range(3)]
    tables = [counter(cluster.connect(transport=transport, ranks=seat)) for seat in seats]
    # Ranks must all stop after the same step.
    pause = threading.Barrier(3, lambda: verdicts.append(done.is_set()), LONG)

    def train(at):
        while not verdicts[-1]:
            for _ in range(10):
                count(tables[at])
                turns[at] += 1
            pause.wait()

    def restart():
        try:
            for number in range(6):
                wait_until(partial(lambda least: min(turns) >= least, min(turns) + 3))
                cluster[number % shards].restart(signal.SIGINT if number == 4 else signal.SIGTERM)
        finally:
            done.set()

    together(restart, *(partial(train, at) for at in range(3)))
    assert (cluster.connect().table("t").read(KEYS) == sum(turns)).all()


def test_servers_that_all_stop_start_as_they_were(serve):
    cluster = serve(3, saves=True)
    store = cluster.connect()
    table = counter(store, admit_after=2, ttl_steps=9)
    first = store.checkpoint()
    for keys in (KEYS, KEYS[:100], []):
        table.update(keys, -ONES[: len(keys)])
    table.lr = 0.5
    store.flush()
    before = contents(store)
    for _ in range(2):
        cluster.stop()
        cluster.start()
        assert contents(cluster.connect()) == contents(store) == before
    assert store.checkpoints() == [first] and store.stats()["changed"]
    count(table)
    assert len(table) == len(KEYS)


def test_a_rate_that_was_set_outlives_its_client(serve):
    cluster = serve(2)
    with cluster.connect() as store:
        counter(store).lr = 0.25
    assert cluster.connect().table("t").lr == 0.25


@pytest.mark.parametrize("victim", [0, 2])
def test_lost_updates_are_reported_to_old_and_new_clients_until_a_rollback(serve, transport, victim):
    cluster = serve(3, "--no-log", saves=True)
    store, other = (cluster.connect(transport=transport) for _ in range(2))
    count(table := counter(store))
    saved, others = store.checkpoint(), other.table("t")
    count(table)
    cluster[victim].crash()
    assert "lost updates" in cluster[victim].stop()
    cluster[victim].start()
    calls = [
        partial(table.read, KEYS),
        partial(count, table),
        partial(len, table),
        lambda: list(table.scan()),
    ]
    for call in [*calls, store.checkpoint, store.compact, cluster.connect]:
        with pytest.raises(recore.LostUpdatesError, match=naming(cluster, victim)):
            call()
    store.rollback(saved)
    count(table)
    assert counted(table) == counted(cluster.connect().table("t")) == 2
    count(others)
    store.checkpoint()  # The call that was refused must not look like half a call.
    assert counted(table) == 3


def test_a_crash_with_nothing_unsaved_loses_nothing(serve):
    cluster = serve(2, saves=True)
    count(table := counter(cluster.connect()))
    table.store.checkpoint()
    cluster[1].crash()
    table.store.checkpoint()
    count(table)
    assert counted(table) == 2


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_recover_goes_back_to_the_last_save_once(serve, has_checkpoint):
    cluster = serve(3, "--no-log", saves=True)
    count(table := counter(cluster.connect()))
    if has_checkpoint:
        table.store.checkpoint()
    count(table)
    cluster.stop()
    cluster.start()
    count(table)
    cluster[1].crash()
    together(*[lambda: count(counter(cluster.connect(recover=True)))] * 3)
    assert counted(cluster.connect(recover=True).table("t")) == 5
    cluster.stop()
    cluster.start()
    assert counted(cluster.connect().table("t")) == 5


def test_a_rollback_undoes_an_unfinished_call(serve):
    cluster = serve(2, saves=True)
    table = hasty_counter(cluster)
    saved = cluster.connect().checkpoint()
    cluster[1].freeze()
    with pytest.raises(recore.IncompleteError):
        count(table)
    cluster[1].thaw()
    table.store.rollback(saved)
    table.store.flush()
    assert counted(table) == 0
    count(counter(cluster.connect()))
    count(table)
    assert counted(table) == 2


@pytest.mark.parametrize("unsaved_calls, cause", [(0, "no longer knows"), (1, "was killed")])
def test_a_crash_turns_an_unfinished_call_into_lost_updates(serve, unsaved_calls, cause):
    cluster = serve(2, "--no-log", saves=True)
    table, patient = hasty_counter(cluster), cluster.connect()
    saved = patient.checkpoint()
    for _ in range(unsaved_calls):
        count(patient.table("t"))
    cluster[1].freeze()
    with pytest.raises(recore.IncompleteError, match="flush the store"):
        count(table)
    cluster[1].crash()
    with pytest.raises(recore.IncompleteError, match=f"{naming(cluster, 1)}.*{cause}.*cannot be finished"):
        table.store.flush()
    for finish in (table.store.flush, partial(count, table)):
        with pytest.raises(recore.LostUpdatesError, match=f"{naming(cluster, 1)}.*{cause}"):
            finish()
    table.store.rollback(saved)
    count(table)
    assert counted(table) == 1


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("is_from_before_the_head", [True, False])
def test_a_server_that_comes_back_from_an_old_copy_is_noticed(
    serve, tmp_path, victim, is_from_before_the_head
):
    cluster = serve(2, saves=True)
    count(table := counter(store := cluster.connect()))
    store.checkpoint()
    shutil.copytree(cluster[victim].path, tmp_path / "old")
    count(table)
    if is_from_before_the_head:
        store.checkpoint()
    cluster[victim].stop()
    cluster[victim].path = tmp_path / "old"
    cluster[victim].start()
    if is_from_before_the_head:
        for use in (cluster.connect, partial(table.read, KEYS)):
            with pytest.raises(recore.LostUpdatesError, match=naming(cluster, victim) + ".*old copy"):
                use()
    else:
        store.close()
        assert counted(cluster.connect(recover=True).table("t")) == 1


def test_only_the_first_list_of_addresses_is_taken(serve):
    cluster, other = serve(3), serve(3)
    (a, b, c), blank = cluster.addresses, serve(1).addresses
    with pytest.raises(recore.InvalidArgumentError, match="same server"):
        cluster.connect([a, b, a.replace("127.0.0.1", "")])
    count(counter(cluster.connect()))
    other.connect()
    for listed, words in [
        ([a, c, b], "is shard|two stores"),
        ([b, a, c], "is shard 1 of 3, but the list has it as shard 0 of 3"),
        ([a, b], "as shard 0 of 2"),
        ([a], "as shard 0 of 1"),
        ([a, b, c, *blank], "as shard 0 of 4"),
        ([a, b, b], "same server|two stores"),
        ([a, b, other.addresses[2]], "two stores"),
        ([], "1 to 1024 servers"),
    ]:
        with pytest.raises(recore.InvalidArgumentError, match=words):
            cluster.connect(listed)
    with pytest.raises(recore.LostUpdatesError, match="not the server"):
        cluster.connect([*blank, b, c])
    assert counted(cluster.connect(f"{a}, {b},{c}").table("t")) == 1
    assert cluster.connect(blank).tables() == []


def test_servers_that_swap_addresses_are_noticed(serve):
    cluster = serve(2, saves=True)
    count(table := counter(cluster.connect()))
    cluster.stop()
    cluster[0].path, cluster[1].path = cluster.paths[::-1]
    cluster.start()
    with pytest.raises(recore.LostUpdatesError, match="not the server"):
        count(table)
    assert counted(cluster.connect(cluster.addresses[::-1]).table("t")) == 1


def test_of_two_first_clients_with_different_orders_one_wins():
    start = threading.Barrier(2)

    def connect(addresses):
        start.wait()
        try:
            recore.connect(addresses).close()
        except recore.InvalidArgumentError:
            return 0
        return 1

    for _ in range(60):
        with recore.serve() as first, recore.serve() as second:
            addresses = [first.address, second.address]
            assert sum(together(partial(connect, addresses), partial(connect, addresses[::-1]))) == 1


def test_a_budget_that_refuses_on_one_shard_leaves_a_call_to_finish(serve):
    cluster = serve(1)
    cluster += serve(1, "--memory", "64KiB")
    store = cluster.connect()
    table, filler = counter(store), store.create_table("filler", 121)
    keys = keys_on(1, 2, 128)
    filler.write(keys, np.ones((128, 121)))
    for _ in range(2):
        with pytest.raises(recore.IncompleteError, match=naming(cluster, 1) + ".*budget"):
            count(table)
    filler.delete(keys)
    store.drop_table("filler")
    count(table)
    assert counted(table) == 1


def test_a_call_that_no_shard_has_room_for_changes_nothing(serve):
    store = serve(2, "--memory", "64KiB").connect()
    table = store.create_table("t", 1000)
    with pytest.raises(recore.OutOfMemoryError, match="budget"):
        table.update(KEYS, np.ones((len(KEYS), 1000)))
    table.update([1], np.ones((1, 1000)))
    assert (len(table), table.steps) == (1, 1)


def test_only_the_silent_shard_is_blamed(serve):
    """The other's reply has many frames, which wait meanwhile."""
    cluster = serve(2)
    cluster.connect().create_table("t", 128)
    table = cluster.connect(timeout=SHORT, transport="tcp").table("t")
    cluster[1].freeze()
    for _ in range(2):  # The second has to connect again.
        with pytest.raises(recore.DeadlineError, match=naming(cluster, 1)):
            table.read(np.arange(2000))


def test_a_signal_handler_may_use_the_store_that_a_step_waits_on(serve, python):
    result = python(f"""
import signal, threading, recore
stores = [recore.connect({serve(2).addresses}, ranks=recore.Ranks("run", rank, 2)) for rank in (0, 1)]
table, late = (store.create_table("t", 1, exist_ok=True) for store in stores)
signal.signal(signal.SIGALRM, lambda *_: print(table.stats()["rows"] < 2))
table.accumulate([1], [[1]])
signal.setitimer(signal.ITIMER_REAL, 0.05)
threading.Timer(0.2, late.step).start()
table.step()
print(len(table))
""")
    assert result.stdout == "True\n1\n", result.stderr


def test_a_background_call_is_never_taken_for_a_retry(serve):
    cluster = serve(2)
    table = hasty_counter(cluster)
    cluster[1].freeze()
    futures = [table.update_async(KEYS, -ONES) for _ in range(2)]
    for future, error in zip(futures, (recore.IncompleteError, recore.UnavailableError), strict=True):
        with pytest.raises(error):
            future.result()
    cluster[1].thaw()
    table.store.flush()
    assert counted(table) == 1
