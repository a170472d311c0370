"""Recovery deletes nothing that was saved, and a damaged shard can be rolled back."""

import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import recore
from shards import KEYS, ONES, command, count, counted, counter, keys_on, together


def counts(store, name="t"):
    """As `counted`, for each of two shards."""
    return [np.unique(store.table(name).read(keys_on(shard, 2, 20))).item() for shard in (0, 1)]


def damage_newest(server, kind):
    """Gives what mends it."""
    file = max(server.path.glob(f"*.{kind}"))
    mend = partial(file.write_bytes, file.read_bytes())
    os.truncate(file, 20)
    return mend


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def edit_catalog(server, edit):
    """As docs/internals/format.md gives it."""
    old = (file := server.path / "catalog").read_bytes()
    edit(catalog := json.loads(old[32:]))
    body = json.dumps(catalog).encode()
    rest = len(body).to_bytes(8, "little") + bytes(8) + body
    file.write_bytes(old[:12] + crc32c(old[:12] + bytes(4) + rest).to_bytes(4, "little") + rest)


def with_checkpoints(serve, number, shards=2, *options):
    """Checkpoint N has the count N."""
    cluster = serve(shards, "--no-log", *options, saves=True)
    table = counter(cluster.connect())
    for _ in range(number):
        count(table)
        table.store.checkpoint()
    return cluster, table


@pytest.mark.parametrize("checkpoints", [0, 2])
@pytest.mark.parametrize("victims", [[0], [1], [0, 1]])
def test_recover_goes_to_what_the_servers_saved_at_one_stop(serve, checkpoints, victims):
    cluster, table = with_checkpoints(serve, checkpoints)
    count(table)
    before = table.store.checkpoints()
    cluster.stop()
    cluster.start()
    count(table)
    for victim in victims:
        cluster[victim].crash()
        cluster[victim].restart()  # Starting must not give the save up either.
    store = cluster.connect(recover=True)
    assert counted(store.table("t")) == checkpoints + 1
    assert store.checkpoints() == [*before, store.current_checkpoint()]


def test_recover_ends_no_checkpoint_that_was_rolled_back_from(serve):
    cluster, table = with_checkpoints(serve, 2)
    table.store.rollback(1)
    table.write(KEYS, 7 * ONES)
    cluster.stop()
    cluster.start()
    count(table)
    cluster[0].crash()
    store = cluster.connect(recover=True)
    assert counts(store) == [7, 7]
    store.rollback(2)
    assert counted(store.table("t")) == 2


def test_saves_of_a_rolling_restart_are_kept_as_a_checkpoint(serve):
    cluster, table = with_checkpoints(serve, 1, 2, "--keep", 1)
    for server in cluster:
        count(table)
        server.restart()
    count(table)
    cluster[0].crash()
    store = cluster.connect(recover=True)
    assert counted(store.table("t")) == 1
    assert [it.name for it in store.checkpoints()] == [None, "stopped-2"]
    count(store.table("t"))
    store.checkpoint()
    store.rollback("stopped-2")
    assert counts(store) == [2, 3]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("checkpoints", [0, 1])
def test_one_servers_save_outlives_the_others_crash(serve, victim, checkpoints):
    cluster, table = with_checkpoints(serve, checkpoints)
    count(table)
    count(counter(table.store, "later"))
    cluster[1 - victim].restart()
    cluster[victim].crash()
    if not checkpoints:
        with pytest.raises(recore.LostUpdatesError, match=r"stopped-1.*connect again"):
            cluster.connect(recover=True)
    store = cluster.connect(recover=True)
    if checkpoints:
        assert store.tables() == ["t"] and counted(store.table("t")) == 1
        store.rollback("stopped-2")
    saved = [shard != victim for shard in (0, 1)]
    assert counts(store, "later") == saved and counts(store) == [checkpoints + it for it in saved]
    count(store.table("later"))
    store.checkpoint()
    cluster.stop()
    assert all(command("verify", path).returncode == 0 for path in cluster.paths)


def test_recover_drops_the_tables_if_nothing_was_ever_saved(serve):
    cluster, table = with_checkpoints(serve, 0)
    count(table)
    cluster[1].crash()
    assert cluster.connect(recover=True).tables() == []


@pytest.mark.parametrize(
    ("shards", "victim", "kind"), [(1, 0, "segment"), (2, 0, "manifest"), (2, 1, "segment")]
)
def test_a_shard_whose_head_is_damaged_starts_and_can_be_rolled_back(serve, shards, victim, kind):
    cluster, table = with_checkpoints(serve, 2, shards)
    cluster[victim].stop()
    damage_newest(cluster[victim], kind)
    cluster[victim].start()
    assert "serves no row" in cluster[victim].stop()
    cluster[victim].start()
    for store in (table.store, cluster.connect(), cluster.connect(recover=True)):
        for call in (count, len, lambda table: table.read(KEYS), lambda table: table.store.checkpoint()):
            with pytest.raises(recore.DamagedError, match=rf"^shard {victim} .*rolled back.*\.{kind}"):
                call(store.table("t"))
    with pytest.raises(recore.DamagedError):
        store.rollback(2)
    assert [it.id for it in store.checkpoints()] == [1, 2]
    store.rollback(1)
    count(store.table("t"))
    store.checkpoint()
    with pytest.raises(recore.LostUpdatesError, match="rolled the store back to checkpoint 1"):
        table.read(KEYS)
    assert counted(table) == 2


@pytest.mark.parametrize("is_seen_at_start", [True, False])
def test_recover_passes_over_no_damaged_save_and_goes_to_it_once_mended(serve, is_seen_at_start):
    cluster, table = with_checkpoints(serve, 1)
    count(table)
    cluster.stop()
    cluster.start()
    count(table)
    mend = damage_newest(cluster[1], "segment")
    cluster[int(is_seen_at_start)].crash()
    store = cluster.connect(recover=True)
    with pytest.raises(recore.DamagedError, match=r"^shard 1 .*\.segment"):
        count(store.table("t"))
    assert [it.id for it in store.checkpoints()] == [1]
    mend()
    cluster[1].crash()
    assert counted(cluster.connect(recover=True).table("t")) == counted(store.table("t")) == 2


@pytest.mark.parametrize(("victim", "is_noted"), [(0, True), (1, True), (1, False)])
def test_a_shard_whose_catalog_lacks_the_head_can_be_rolled_back(serve, victim, is_noted):
    def drop_head(catalog):
        catalog["checkpoints"].pop()
        catalog["head"] = 1
        if not is_noted:
            del catalog["shard"]["notes"]["head"]

    cluster, _ = with_checkpoints(serve, 2)
    cluster.stop()
    edit_catalog(cluster[victim], drop_head)
    cluster.start()
    for _ in range(2):
        with pytest.raises(recore.DamagedError, match=f"^shard {victim} .*lacks.*head"):
            cluster.connect(recover=True).table("t").read(KEYS)
        cluster[victim].restart()
    assert len(list(cluster[1 - victim].path.glob("*.manifest"))) == 2
    (store := cluster.connect()).rollback(1)
    count(store.table("t"))
    store.checkpoint()
    cluster.stop()
    cluster.start()
    assert counted(cluster.connect().table("t")) == 2


def test_a_stop_save_that_the_catalog_lacks_is_lost_updates(serve):
    cluster, table = with_checkpoints(serve, 1)
    count(table)
    cluster.stop()
    edit_catalog(cluster[1], lambda catalog: catalog.pop("aside"))
    cluster.start()
    with pytest.raises(recore.LostUpdatesError, match=r"^shard 1 "):
        cluster.connect()
    (store := cluster.connect(recover=True)).rollback("stopped-2")
    assert counts(store) == [2, 1]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("is_of_a_stop", [True, False])
def test_a_copy_from_since_the_head_is_refused_before_it_serves(serve, tmp_path, victim, is_of_a_stop):
    cluster, table = with_checkpoints(serve, 1)
    if is_of_a_stop:
        count(table)
        cluster[victim].restart()
    shutil.copytree(own := cluster[victim].path, tmp_path / "old")
    for _ in range(2):
        count(table)
    cluster[victim].stop()
    cluster[victim].path = tmp_path / "old"
    cluster[victim].start()
    for use in (cluster.connect, partial(table.read, KEYS), partial(count, table)):
        with pytest.raises(recore.LostUpdatesError, match=f"^shard {victim} .*old copy"):
            use()
    cluster[victim].stop()
    cluster[victim].path = own
    cluster[victim].start()
    assert counted(table) == 3 + is_of_a_stop


def norm(tables):
    for table in tables:
        table.accumulate(KEYS, ONES)
    together(*(table.gradient_norm for table in tables))
    for table in tables:
        table.discard()


def refused(error, call):
    def refuse(table):
        with pytest.raises(error):
            call(table)

    return lambda tables: together(*(partial(refuse, table) for table in tables))


IDLE_CALLS = {
    "norm": norm,
    "nan": refused(recore.NonFiniteError, lambda table: table.update(KEYS, np.nan * ONES)),
    "absent": refused(recore.NotFoundError, lambda table: table.store.drop_table("absent")),
}


@pytest.mark.parametrize("call", IDLE_CALLS)
def test_a_crash_after_a_call_that_changed_nothing_loses_nothing(serve, call):
    cluster, table = with_checkpoints(serve, 1)
    IDLE_CALLS[call]([cluster.connect(ranks=recore.Ranks("run", rank, 2)).table("t") for rank in (0, 1)])
    assert not table.store.stats()["changed"]
    cluster[1].crash()
    count(cluster.connect().table("t"))
    table.store.checkpoint()
    assert counted(table) == 2


def test_a_crash_after_a_write_to_a_dropped_table_loses_nothing(serve):
    cluster, table = with_checkpoints(serve, 1)
    (store := cluster.connect()).drop_table("t")
    store.checkpoint()
    with pytest.raises(recore.NotFoundError):
        table.write(KEYS, ONES)
    cluster[0].crash()
    count(counter(cluster.connect()))
    store.checkpoint()
