"""What a client sees of another's rollback, recovery or dropping of a table."""

from dataclasses import dataclass
from functools import partial

import pytest
import recore
from proxy import Trap
from shards import KEYS, ONES, count, counted, counter, hasty_counter, together

TOLD = "another client has rolled the store back to checkpoint 1"


def ahead_of_a_checkpoint(cluster, **options):
    """The checkpoint has the count 1, and the table 2."""
    count(table := counter(cluster.connect(**options)))
    table.store.checkpoint()
    count(table)
    return table


CALLS = {
    "update": count,
    "step": recore.Table.step,
    "read": lambda table: table.read(KEYS),
    "write": lambda table: table.write(KEYS, ONES * 9),
    "delete": lambda table: table.delete(KEYS),
    "len": len,
    "scan": lambda table: list(table.scan()),
    "checkpoint": lambda table: table.store.checkpoint(),
    "create": lambda table: counter(table.store, "new"),
    "flush": lambda table: table.store.flush(),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_client_whose_changes_were_undone_is_told_once(serve, call):
    cluster = serve(2, saves=True)
    table = ahead_of_a_checkpoint(cluster)
    later = counter(table.store, "later")
    table.accumulate(KEYS, -ONES)
    table.lr = 0.5
    (other := cluster.connect()).rollback(1)
    with pytest.raises(recore.LostUpdatesError, match=TOLD):
        CALLS[call](table)
    assert not other.stats()["changed"] and len(other.checkpoints()) == 1
    assert (counted(table), table.lr, table.stats()["pending_keys"]) == (1, 1, 0)
    with pytest.raises(recore.NotFoundError):
        count(later)
    count(table)
    table.store.checkpoint()
    assert counted(table) == 2


@pytest.mark.parametrize("has_seen_the_loss", [True, False])
def test_clients_go_on_after_anothers_recovery(serve, transport, has_seen_the_loss):
    cluster = serve(
        2, "--no-log", saves=True, environment={"RECORE_TOKEN": "write", "RECORE_READ_TOKEN": "read"}
    )
    connect = partial(cluster.connect, transport=transport, token="write")
    table = ahead_of_a_checkpoint(cluster, transport=transport, token="write")
    reader, idle = connect(token="read").table("t"), connect().table("t")
    cluster[1].crash()
    for it in [table, reader, idle] * has_seen_the_loss:
        with pytest.raises(recore.LostUpdatesError, match="lost updates"):
            it.read(KEYS)
    for _ in range(3):
        count(connect(recover=True).table("t"))
    assert counted(reader) == 4
    count(idle)
    with pytest.raises(recore.LostUpdatesError, match=TOLD):
        count(table)
    count(table)
    assert counted(table) == counted(reader) == 6


def test_a_client_is_told_even_after_restarts_and_many_rollbacks(serve):
    cluster = serve(2, saves=True)
    table, other = ahead_of_a_checkpoint(cluster), cluster.connect()
    for _ in range(34):
        other.rollback(1)
    cluster.stop()
    cluster.start()
    with pytest.raises(recore.LostUpdatesError, match=TOLD):
        count(table)


def test_a_client_that_lost_nothing_is_not_told(serve):
    cluster = serve(2, saves=True)
    saver, other = counter(cluster.connect()), counter(cluster.connect())
    count(saver)
    other.store.rollback(other.store.checkpoint())
    count(saver)
    saved = saver.store.checkpoint()
    count(other)
    other.store.rollback(saved)
    count(saver)
    assert counted(saver) == 3


def test_a_rollback_to_before_a_clients_own_checkpoint_is_told(serve):
    cluster = serve(2, saves=True)
    table = ahead_of_a_checkpoint(cluster)
    table.store.checkpoint()
    cluster.connect().rollback(1)
    with pytest.raises(recore.LostUpdatesError, match=TOLD):
        count(table)


def test_ranks_are_told_of_a_strangers_rollback_and_not_of_their_own(serve):
    cluster = serve(2, saves=True)
    tables = [counter(cluster.connect(ranks=recore.Ranks("run", rank, 2))) for rank in (0, 1)]
    step = partial(together, *(partial(count, table) for table in tables))
    tables[0].store.checkpoint()
    for has_crashed in (False, True):
        step()
        if has_crashed:
            cluster[1].crash()
        tables[0].store.rollback(1)
    step()
    assert (tables[1].read(KEYS) == 2).all()
    cluster.connect().rollback(1)
    for table in tables:
        with pytest.raises(recore.LostUpdatesError, match=TOLD):
            count(table)
    step()
    assert (tables[1].read(KEYS) == 2).all()


def test_ranks_that_step_apart_are_not_told_of_their_own_rollback(serve):
    @dataclass(frozen=True)
    class Apart(recore.Ranks):
        apart: bool = True

    cluster = serve(2, saves=True)
    table = ahead_of_a_checkpoint(cluster, ranks=Apart("run", 1, 2))
    cluster.connect(ranks=Apart("run", 0, 2)).rollback(1)
    count(table)
    assert counted(table) == 2


def test_anothers_rollback_settles_an_unfinished_call(serve):
    cluster = serve(2, saves=True)
    table, other = hasty_counter(cluster), cluster.connect()
    other.checkpoint()
    cluster[1].freeze()
    with pytest.raises(recore.IncompleteError):
        count(table)
    cluster[1].thaw()
    other.rollback(1)
    with pytest.raises(recore.LostUpdatesError, match=TOLD):
        table.store.flush()
    assert counted(table) == 0
    count(table)
    other.checkpoint()
    assert counted(table) == 1


def test_a_call_whose_reply_was_lost_is_not_made_again_after_a_rollback_that_kept_it(serve, proxied):
    cluster, trap = serve(1, saves=True), Trap()
    counter(other := cluster.connect())
    table = cluster.connect(proxied(cluster, trap), transport="tcp").table("t")

    def save_and_cut():
        other.rollback(other.checkpoint())
        return 0

    trap.set(lambda _, is_request, __: not is_request, save_and_cut)
    count(table)
    assert trap.disarm() and counted(table) == 1


@pytest.mark.parametrize("how", ["drop", "rollback"])
def test_a_table_that_another_client_took_away_is_not_found(serve, transport, how):
    cluster = serve(2, saves=True)
    store, other = cluster.connect(transport=transport), cluster.connect()
    other.checkpoint()
    for width in (4, 8):
        other.create_table("t", width)
        assert store.table("t").width == store.table("t").width == width
        other.drop_table("t") if how == "drop" else other.rollback(1)
    with pytest.raises(recore.NotFoundError):
        store.table("t")


def test_workers_that_each_save_and_load_the_same_rows_undo_nothing_of_each_other(serve):
    cluster = serve(2, saves=True)
    tables = [counter(cluster.connect()) for _ in range(2)]
    for table in tables:
        count(table)
    saves = [table.store.checkpoint() for table in tables]
    for table in tables:
        count(table)
    for table, save in reversed([*zip(tables, saves, strict=True)]):
        table.store.rollback(save)
    assert [counted(table) for table in tables] == [2, 2]
