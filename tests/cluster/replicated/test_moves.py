"""Servers come and go, and their partitions and checkpoints move."""

import contextlib
import json
import os
import random
import subprocess
import time
from functools import partial

import numpy as np
import pytest
import recore
from local_cluster.process import program, wait_until
from mirror import Mirror, rows_of
from race import minio
from shards import command, count, counted, counter

RECORD = np.dtype([("key", "<i8"), ("row", "<f4", 64), ("checksum", "<u4")])


def holders(etcd, cluster):
    """The addresses of each partition's, from the key that docs/internals/replication.md gives."""
    key = f"/recore/{cluster.url.rpartition('/')[2]}/map"
    get = [program("etcdctl"), "--endpoints", etcd.address, "get", "--print-value-only", key]
    found = json.loads(subprocess.check_output(get))
    return [{found["members"][at]["address"] for at in own} for own in found["holders"]]


def remove(cluster, server):
    done = cluster.run("cluster", "remove", cluster.url, server.address)
    assert done.returncode == 0, done.stderr
    server.stop()


def test_a_server_joins_and_leaves_and_only_its_share_moves(start, etcd):
    cluster = start()
    mirror, first = Mirror(cluster.connect()), holders(etcd, cluster)
    mirror.play_during(cluster.add, cluster.settle)
    second, new = holders(etcd, cluster), cluster.servers[-1].address
    assert set(cluster.partitions().values()) == {512}
    assert all(after - before <= {new} for before, after in zip(first, second, strict=True))

    leaving = cluster.members()[0]
    mirror.play_during(partial(remove, cluster, leaving), cluster.settle)
    moved = [before for before, after in zip(second, holders(etcd, cluster), strict=True) if before != after]
    assert len(moved) == 512 and all(leaving.address in before for before in moved)


def test_a_server_frees_what_has_moved_away(start):
    cluster = start(1, 1)
    store = cluster.connect()
    store.create_table("t", 64).write(np.arange(100_000), np.ones((100_000, 64)))
    store.checkpoint(name="kept")
    cluster.add()
    cluster.settle()

    def saved_keys():
        """Not bytes: compaction may give a checkpoint and the table each a copy of the rows that stay."""
        store.checkpoint()
        store.compact()
        keys = set()
        for file in cluster.servers[0].path.glob("*.segment"):
            with contextlib.suppress(FileNotFoundError):
                data = file.read_bytes()
                keys.update(np.frombuffer(data, RECORD, len(data) // RECORD.itemsize)["key"])
        return len(keys)

    wait_until(lambda: saved_keys() == store.stats()["shards"][0]["rows"] < 51_000, saved_keys)
    assert len(store.table("t")) == 100_000


def test_a_removal_that_would_leave_too_few_servers_is_refused(start):
    cluster = start(2)
    remove = partial(cluster.run, "cluster", "remove", cluster.url)
    assert "add another first" in remove(cluster.servers[0].address).stderr
    assert "the cluster has no server" in remove("127.0.0.1:1").stderr


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_a_kill_during_a_move_loses_nothing(start, seed):
    cluster, rng = start(), random.Random(seed)
    mirror = Mirror(store := cluster.connect(), seed, idle_rows=200_000)
    saved, checkpoint = rows_of(store), store.checkpoint()

    def join_and_kill():
        members, new = cluster.members(), cluster.add()
        wait_until(lambda: new in cluster.members())
        time.sleep(rng.random() / 2)
        (victim := [members[0], new, members[1]][seed % 3]).kill()
        time.sleep(rng.random())
        victim.start()

    mirror.play_during(join_and_kill, cluster.settle)
    store.rollback(checkpoint)
    assert rows_of(store) == saved


def test_checkpoints_outlast_every_server_that_took_them(start, tmp_path):
    cluster = start(2)
    mirror, saved = Mirror(store := cluster.connect()), {}
    for name in ("first", "second"):
        store.checkpoint(name=name)
        saved[name] = rows_of(store)
        mirror.play(30)
    first, second = cluster.servers
    mirror.play_during(cluster.add, cluster.add, cluster.settle, partial(remove, cluster, first))
    mirror.play_during(second.kill, cluster.settle)
    assert command("copy", cluster.url, tmp_path / "copy", "--checkpoint", "first").returncode == 0
    assert rows_of(recore.open(tmp_path / "copy")) == saved["first"]
    for name, rows in saved.items():
        store.rollback(name)
        assert rows_of(store) == rows


def test_checkpoints_are_taken_while_partitions_move(start):
    cluster = start(2)
    table = counter(store := cluster.connect())
    Mirror(store, idle_rows=100_000)
    cluster.add()
    while not cluster.is_settled():
        count(table)
        checkpoint, saved = store.checkpoint(), rows_of(store)
    count(table)
    cluster.members()[0].kill()
    store.rollback(checkpoint)
    assert rows_of(store) == saved


def test_a_copy_in_s3_restores_onto_any_number_of_servers(start, tmp_path, monkeypatch):
    with minio.running(tmp_path) as s3:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in minio.variables(s3.meta.endpoint_url).items():
            monkeypatch.setenv(name, value)
        old = start()
        mirror = Mirror(store := old.connect())
        store.checkpoint()
        assert (done := command("copy", old.url, "s3://models/ads")).returncode == 0, done
        for servers, replicas in ((1, 1), (4, 2)):
            new = start(servers, replicas)
            assert (done := command("copy", "s3://models/ads", new.url)).returncode == 0, done
            mirror.check(new.connect())
        assert "give --force" in command("copy", "s3://models/ads", new.url).stderr


def test_a_store_on_a_fixed_list_joins_with_its_rows_and_checkpoints(start, serve):
    fixed = serve(2, saves=True)
    count(table := counter(store := fixed.connect()))
    store.checkpoint(name="before")
    count(table)
    fixed[0].stop()
    fixed[1].kill()

    cluster = start(0)
    for path in fixed.paths:
        cluster.add(path=path)
    cluster.settle()
    table = counter(store := cluster.connect())
    cluster.members()[0].kill()
    assert counted(table) == 2
    store.rollback("before")
    assert counted(store.table("t")) == 1


def test_a_directory_of_another_store_is_refused_and_left_whole(start, serve):
    cluster, fixed = start(2), serve(1, saves=True)
    count(counter(fixed.connect()))
    fixed.stop()
    server = cluster.add(path=fixed.paths[0])
    assert server.process.wait(60) == 1 and "has another store" in server.log.read_text()
    fixed.start()
    assert counted(fixed.connect().table("t")) == 1


def test_a_rollback_to_settings_that_a_cluster_cannot_have_is_refused(start, serve):
    fixed = serve(1, saves=True)
    counter(store := fixed.connect(), max_rows=100)
    store.checkpoint(name="small")
    store.drop_table("t")
    fixed.stop()
    cluster = start(0, 1)
    cluster.add(path=fixed.paths[0])
    with pytest.raises(recore.InvalidArgumentError, match="at least 1024"):
        cluster.connect().rollback("small")
