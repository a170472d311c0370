"""A checkpoint of several shards commits as a whole or not at all."""

import itertools
import os
import random
import signal
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import calls
import numpy as np
import pytest
import recore
from proxy import Trap, asks
from shards import KEYS, ONES, contents, count, counted, counter, together


def at_message(number):
    seen = itertools.count()
    return lambda *_: next(seen) == number


def recovered(cluster):
    """The count at the head, which must be that of its metadata, on every shard."""
    with cluster.connect(recover=True) as store:
        store.rollback(head := store.current_checkpoint())
        assert counted(store.table("t")) == head.metadata
        return head.metadata


def step_and_save(store, before_saving):
    count(table := counter(store))
    steps = table.steps
    before_saving()
    return store.checkpoint(metadata=steps).metadata


@pytest.mark.parametrize(("how", "options"), [("crash", ["--no-log"]), ("crash", []), ("restart", [])])
@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_server_ends_at_each_message_of_a_checkpoint(serve, proxied, victim, how, options):
    cluster, trap, outcomes = serve(2, *options, saves=True), Trap(), set()
    addresses, head = proxied(cluster, trap), step_and_save(cluster.connect(), int)
    for number in itertools.count():
        with cluster.connect(addresses, transport="tcp") as store:
            allowed = {head + 1}
            try:
                step_and_save(store, partial(trap.set, at_message(number), getattr(cluster[victim], how)))
            except (recore.LostUpdatesError, recore.UnavailableError):
                assert options
                allowed.add(head)
            if not trap.disarm():
                break
        old, head = head, recovered(cluster)
        assert head in allowed
        outcomes.add(head - old)
    assert outcomes == ({0, 1} if options else {1})


def test_the_client_is_killed_at_each_request_of_a_checkpoint(serve, proxied, spawn):
    cluster, trap, outcomes = serve(2, saves=True), Trap(), set()
    addresses, head = proxied(cluster, trap), step_and_save(store := cluster.connect(), int)
    for request in ("lock", "hold", "cut", "await", "commit", "unlock"):
        count(store.table("t"))
        started = []
        trap.set(partial(asks, request), lambda it=started: it[0].kill())
        started.append(
            spawn(f"import recore; recore.connect({addresses}, 'tcp').checkpoint(metadata={head + 1})")
        )
        assert started[0].wait() == -signal.SIGKILL
        assert counted(store.table("t")) == head + 1
        old, head = head, recovered(cluster)
        outcomes.add(head - old)
        store = cluster.connect()
    assert outcomes == {0, 1}


def test_servers_are_killed_at_random_moments_while_they_write(serve):
    cluster, rng, keys = serve(2, saves=True), random.Random(0), np.arange(20_000)
    grads, known = -np.ones((len(keys), 32), np.float32), 0
    for _ in range(8):
        store = cluster.connect(recover=True)
        table = store.create_table("t", 32, recore.SGD(1), exist_ok=True)
        assert (table.read(keys) == table.steps).all() and table.steps in (known, known + 1)
        known, victim = table.steps, rng.choice(cluster)
        killer = threading.Timer(rng.random() * 0.05, victim.crash)
        killer.start()
        with suppress(recore.LostUpdatesError, recore.IncompleteError, recore.UnavailableError):
            while killer.is_alive():
                table.update(keys, grads)
                store.checkpoint()
                known += 1
        killer.join()


@pytest.mark.parametrize("has_gone", [True, False])
def test_recover_leaves_no_half_a_call_on_a_server_that_died_before_it_came(serve, proxied, has_gone):
    cluster, trap = serve(2, saves=True), Trap()
    step_and_save(store := cluster.connect(proxied(cluster, trap), transport="tcp"), int)
    table = store.table("t")
    trap.set(lambda shard, *_: shard == 1, cluster[1].crash)
    with suppress(recore.LostUpdatesError, recore.IncompleteError):
        count(table)
    if has_gone:
        store.close(save=False)
    assert counted(cluster.connect(recover=True).table("t")) in (1, 2)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_server_is_killed_at_each_message_of_a_rollback(serve, proxied, victim):
    cluster, trap = serve(2, saves=True), Trap()
    addresses, store = proxied(cluster, trap), cluster.connect()
    assert [step_and_save(store, int) for _ in range(2)] == [1, 2]
    old, new = store.checkpoints()
    for number in itertools.count():
        with cluster.connect(addresses, transport="tcp") as store:
            store.rollback(new)
            trap.set(at_message(number), cluster[victim].crash)
            store.rollback(old)
            assert counted(store.table("t")) == 1
            if not trap.disarm():
                break


def full_disk(serve, path):
    """The server has a small file system to itself."""
    mount = 'mount -t tmpfs -o size=32m none "$0" && exec "$@"'
    [server] = serve([path], under=["unshare", "-Urm", "sh", "-c", mount, path])
    filler = Path(f"/proc/{server.process.pid}/root{path}/filler")

    def fill():
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass

    return server, fill, filler.unlink


def read_only_disk(serve, path):
    """In a user namespace of its own, not even root may ignore a directory's mode."""
    [server] = serve([path], under=["unshare", "-U"])
    return server, partial(path.chmod, 0o500), partial(path.chmod, 0o700)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("disk", [full_disk, read_only_disk])
def test_one_shards_disk_fails_the_whole_checkpoint_and_loses_nothing(serve, tmp_path, disk, victim):
    (tmp_path / "disk").mkdir()
    cluster, (server, harm, mend) = serve(1, saves=True), disk(serve, tmp_path / "disk")
    cluster.insert(victim, server)
    store, keys = cluster.connect(), np.arange(6000)
    big = store.create_table("big", 1024)
    step_and_save(store, int)
    big.write(keys, np.ones((len(keys), 1024), np.float32))
    harm()
    with pytest.raises(recore.DiskError, match=f"^shard {victim} "):
        step_and_save(store, int)
    assert [checkpoint.metadata for checkpoint in store.checkpoints()] == [1]
    server.process.terminate()
    assert "the rows are still here" in server.process.stderr.readline()
    mend()
    if disk is read_only_disk:
        server.stop()
        server.start()
        assert step_and_save(store, int) == recovered(cluster) == 3 and len(big) == len(keys)


def test_a_shard_that_cannot_note_a_change_takes_it_later(serve, tmp_path):
    (tmp_path / "disk").mkdir()
    cluster, (server, harm, mend) = serve(1, saves=True), read_only_disk(serve, tmp_path / "disk")
    cluster.append(server)
    step_and_save(store := cluster.connect(), int)
    harm()
    with pytest.raises(recore.IncompleteError, match=r"^shard 1 "):
        count(store.table("t"))
    mend()
    store.flush()
    assert counted(store.table("t")) == 2


def test_several_clients_checkpoint_and_compact_at_once(serve):
    cluster = serve(3, saves=True)

    def work(store, name):
        for number in range(5):
            count(counter(store))
            store.checkpoint(wait=False, name=f"{name} {number}").result()
        store.compact()

    together(*(partial(work, cluster.connect(), name) for name in "abc"))
    store, counts = cluster.connect(), []
    for checkpoint in filter(lambda it: it.name, store.checkpoints()):
        store.rollback(checkpoint)
        counts.append(counted(store.table("t")))
    assert counts == sorted(counts) and (len(counts), counts[-1]) == (15, 15)


def test_a_checkpoint_holds_the_calls_before_it_and_none_after(serve):
    store = serve(3, saves=True).connect()
    table = counter(store)
    table.update_async(KEYS, -ONES)
    future = store.checkpoint(wait=False)
    table.update_async(KEYS, -ONES)
    table.delete(KEYS[::2])
    store.rollback(future.result())
    assert counted(table) == 1


@pytest.mark.parametrize("options", [[], ["--memory", "300KB"]], ids=["memory", "ssd"])
def test_random_histories_are_those_of_an_embedded_store(serve, tmp_path, options):
    def play(store, restart):
        rng, seen = np.random.default_rng(1), []
        calls.create_tables(store, rng)
        store.checkpoint()
        for turn in range(40):
            tables = [*map(store.table, store.tables()[1:]), store.table("int8")]
            for _ in range(3):
                with suppress(recore.NonFiniteError):
                    calls.make_call(store, tables, rng)
            chosen, action = calls.pick(rng, *store.checkpoints()), rng.integers(6)
            if action < 2:
                store.checkpoint(name=calls.pick(rng, None, None, "a", "b"), metadata=turn)
            elif action == 2:
                store.rollback(chosen)
            elif action == 3 and chosen != store.current_checkpoint():
                store.drop_checkpoint(chosen)
            elif action == 4:
                restart(turn % 3)
            listed = [(it.id, it.name, it.metadata) for it in store.checkpoints()]
            seen.append((listed, store.current_checkpoint().id, contents(store)))
        return seen

    cluster = serve(3, *options, saves=True)
    with recore.open(tmp_path / "embedded") as embedded:
        wanted = play(embedded, int)
    got = play(cluster.connect(), lambda at: cluster[at].restart())
    for turn in range(len(wanted)):
        assert got[turn] == wanted[turn]


def test_every_shard_frees_the_files_of_checkpoints_that_have_gone(serve):
    cluster = serve(3, saves=True)
    store = cluster.connect()
    for number in range(8):
        step_and_save(store, int)
        if number == 2:
            count(counter(store))
            cluster.stop()
            cluster.start()
    store.drop_checkpoint(store.checkpoints()[0])
    store.compact()
    assert [len(list(path.glob("*.manifest"))) for path in cluster.paths] == [1] * 3


def test_checkpoints_need_a_directory_on_every_server(serve):
    cluster = serve(1, saves=True)
    cluster += serve(1)
    store = cluster.connect()
    with pytest.raises(
        recore.InvalidArgumentError, match=f"{cluster[1].address} keeps its rows in memory only"
    ):
        store.checkpoint()
    assert (store.path, store.current_checkpoint()) == (None, None)


def test_only_shard_zeros_keep_counts(serve):
    cluster = serve(1, saves=True)
    cluster += serve(1, "--keep", 1, saves=True)
    store = cluster.connect()
    assert [step_and_save(store, int) for _ in range(2)] == [1, 2]
    cluster[1].restart()
    store.rollback(store.checkpoints()[0])
    assert counted(store.table("t")) == 1


@pytest.mark.parametrize(("victim", "kind"), [(0, "manifest"), (1, "segment")])
def test_a_rollback_to_a_damaged_checkpoint_changes_nothing(serve, victim, kind):
    cluster = serve(2, saves=True)
    step_and_save(store := cluster.connect(), int)
    count(table := store.table("t"))
    for file in cluster[victim].path.glob(f"*.{kind}"):
        os.truncate(file, 20)
    with pytest.raises(recore.DamagedError, match=f"^shard {victim} "):
        store.rollback(1)
    assert counted(table) == 2
    store.rollback(store.checkpoint())
    assert counted(table) == 2


def test_a_checkpoint_has_a_rate_that_was_set_back_after_a_step(serve):
    store = serve(2, saves=True).connect()
    (table := counter(store)).lr = 0.5
    count(table)
    table.lr = 1
    store.rollback(store.checkpoint())
    assert table.lr == 1
