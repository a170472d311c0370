"""Servers with a log: a kill loses nothing, and no client notices."""

import json
import shutil
from functools import partial

import kills
import numpy as np
import pytest
import recore
from calls import play
from proxy import Trap, asks
from shards import KEYS, ONES, SHORT, Server, command, contents, count, counted, counter, wait_until


def log_of(store, shard=0):
    return store.stats()["shards"][shard]["log"]


def last_log(path):
    return max(path.glob("*.log"))


def test_training_through_random_kills_ends_with_the_same_bits(tmp_path):
    assert kills.run(tmp_path, 15, seed=1) > 15


@pytest.mark.parametrize("options", [[], ["--sync", "always"], ["--memory", "200kB", "--max-log", "100kB"]])
def test_every_kind_of_call_outlasts_a_kill(serve, options):
    cluster = serve(2, *options, saves=True)
    play(store := cluster.connect(), seed=len(options), count=150)
    store.flush()
    before = contents(store)
    for server in cluster:
        server.crash()
    assert contents(store) == before
    assert store.checkpoints() == [] and log_of(store)["sync"] == (
        "always" if "always" in options else "second"
    )
    store.checkpoint()
    assert command("status", *cluster.addresses).returncode == 0


def test_its_own_saves_bound_the_log_and_push_out_no_checkpoint(serve):
    cluster = serve(2, "--max-log", "200kB", "--keep", 1, saves=True)
    table = counter(store := cluster.connect())
    count(table)
    first = store.checkpoint()
    for saves in range(1, 4):
        while log_of(store)["saves"] < saves:
            count(table)
    wait_until(lambda: log_of(store)["bytes"] <= 200_000 and len(list(cluster[0].path.glob("*.log"))) == 1)
    steps = counted(table)
    cluster[0].crash()
    assert counted(table) == steps and store.checkpoints() == [first] and store.stats()["changed"]

    store.rollback(first)
    count(table)
    for server in cluster:
        server.crash()
    assert counted(table) == 2


def test_a_checkpoint_is_taken_again_if_a_server_is_killed_while_it_writes(serve, proxied):
    cluster, trap = serve(2, saves=True), Trap()
    table = counter(store := cluster.connect(proxied(cluster, trap), transport="tcp"))
    table.write(np.arange(1000, 600_000), np.ones((599_000, 4), np.float32))
    count(table)
    trap.set(partial(asks, "await"), cluster[1].crash)
    taken = store.checkpoint(name="once")
    assert trap.disarm() and [it.uid for it in store.checkpoints()] == [taken.uid]
    count(table)
    store.rollback("once")
    assert counted(table) == 1


def test_a_stop_leaves_no_log_and_a_kill_after_the_next_start_loses_nothing(serve):
    cluster = serve(2, saves=True)
    count(table := counter(cluster.connect()))
    cluster.stop()
    assert not [log for path in cluster.paths for log in path.glob("*.log")]
    cluster.start()
    with pytest.raises(recore.AlreadyExistsError):
        table.store.create_table("t", 9)
    for step in (Server.restart, Server.crash, Server.crash, Server.restart):
        assert counted(table) == 1
        step(cluster[0])
    count(table)
    cluster[0].crash()
    assert counted(table) == 2


def test_a_server_that_gives_up_its_log_saves_what_that_had(serve):
    [server] = cluster = serve(1, saves=True)
    count(table := counter(cluster.connect()))
    server.options = ["--no-log"]
    server.crash()
    count(table)
    server.crash()
    with pytest.raises(recore.LostUpdatesError):
        cluster.connect()
    assert counted(cluster.connect(recover=True).table("t")) == 1


def test_a_killed_servers_directory_and_an_embedded_log_open_as_each_other(serve, tmp_path):
    with recore.open(tmp_path / "store", log=True) as store:
        count(counter(store))
        store.close(save=False)
    [server] = cluster = serve([tmp_path / "store"])
    count(cluster.connect().table("t"))
    server.kill()
    for arguments in (["reshard", "--to", tmp_path / "new"], ["copy", tmp_path / "new"]):
        refused = command(arguments[0], server.path, *arguments[1:])
        assert refused.returncode == 1 and "only in its log" in refused.stderr
    with recore.open(server.path) as store:
        assert counted(store.table("t")) == 2
    server.start()
    assert counted(cluster.connect().table("t")) == 2


def test_shards_that_a_power_loss_has_parted_keep_their_rows_for_the_user_to_choose(serve):
    cluster = serve(2, saves=True)
    count(table := counter(store := cluster.connect()))
    store.checkpoint()
    count(table)
    synced = last_log(cluster[1].path).read_bytes()
    count(table)
    cluster[1].kill()
    last_log(cluster[1].path).write_bytes(synced)
    cluster[1].start()
    with pytest.raises(recore.LostUpdatesError, match="lost power"):
        count(table)

    store = cluster.connect(recover=True)
    assert counted(store.table("t")) == 1
    store.rollback("stopped-2")
    assert np.unique(store.table("t").read(KEYS)).tolist() == [2, 3]
    store.table("t").write(KEYS, ONES)
    store.checkpoint()


@pytest.mark.parametrize("remedy", ["repair", "rollback"])
def test_damage_in_the_middle_serves_no_row_until_it_is_mended(serve, tmp_path, remedy):
    [server] = cluster = serve(1, saves=True)
    count(table := counter(store := cluster.connect()))
    store.checkpoint()
    for _ in range(9):
        count(table)
    server.kill()
    data = bytearray((log := last_log(server.path)).read_bytes())
    data[len(data.rstrip(b"\0")) * 3 // 5] ^= 1
    log.write_bytes(data)
    assert log.name in command("verify", server.path).stdout
    server.start()
    with pytest.raises(recore.DamagedError, match=rf"{log.name} is damaged.*recore repair"):
        cluster.connect(recover=True).table("t")
    if remedy == "rollback":
        assert command("rollback", server.address, "--to", 1).returncode == 0
        server.crash()
        assert counted(cluster.connect().table("t")) == 1
        return
    server.stop()
    found = json.loads(command("repair", server.path, "--to", tmp_path / "new", "--json").stdout)["log"]
    assert found == {"is_cut": True, "kept_calls": 4, "lost_calls": 4}
    shutil.rmtree(server.path)
    shutil.move(tmp_path / "new", server.path)
    server.start()
    assert counted(cluster.connect().table("t")) == 5


def test_a_rollback_that_never_began_leaves_a_damaged_shard_as_it_was(serve, proxied):
    [server], trap = (cluster := serve(1, saves=True)), Trap()
    counter(store := cluster.connect()).store.checkpoint()
    count(store.table("t"))
    server.kill()
    last_log(server.path).write_bytes(b"")
    server.start()
    trap.set(partial(asks, "prepare_roll_back"), lambda: (server.kill(), 0)[1])
    with pytest.raises(recore.DisconnectedError):
        cluster.connect(proxied(cluster, trap), SHORT, transport="tcp").rollback(1)
    assert trap.disarm()
    server.start()
    with pytest.raises(recore.DamagedError, match="log is damaged"):
        cluster.connect().table("t")


def test_a_change_that_the_log_has_no_room_for_is_refused(serve):
    cluster = serve(1, saves=True, under=["prlimit", "--fsize=2000000"])
    count(table := counter(cluster.connect()))
    with pytest.raises(recore.DiskError, match=r"\.log"):
        table.update(np.arange(200_000), np.ones((200_000, 4), np.float32))
    count(table)
    cluster[0].crash()
    assert (counted(table), len(table)) == (2, len(KEYS))

    # A log that has grown to the limit is saved, and goes on in a new file.
    with pytest.raises(recore.DiskError, match=r"\.log"):
        for _ in range(1000):
            count(table)
    wait_until(lambda: log_of(table.store)["saves"] > 0)
    count(table)


def test_the_log_is_synced_in_the_background(serve):
    count(counter(store := serve(1, saves=True).connect()))
    wait_until(lambda: log_of(store)["unsynced_seconds"] == 0)
    assert log_of(store)["mutations"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log": True}, "with a path"),
        ({"path": "p", "log": False, "sync": "always"}, "need it on"),
        ({"path": "p", "sync": "never"}, "sync"),
        ({"path": "p", "max_log": "lots"}, "max_log"),
    ],
)
@pytest.mark.parametrize("start", [recore.open, recore.serve])
def test_bad_options(start, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(recore.InvalidArgumentError, match=message):
        start(**options)
