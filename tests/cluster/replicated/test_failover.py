"""Servers fail while calls go on."""

import subprocess
import time
from functools import partial

import numpy as np
import pytest
import recore
from local_cluster.process import wait_until
from mirror import Mirror
from shards import KEYS, ONES, SHORT, count, counted, counter, together

LEADER, OTHER = 0, -1


def has_left(cluster, server):
    wait_until(lambda: server.address not in cluster.partitions(), cluster.describe)


@pytest.mark.parametrize(
    ("fault", "victim"),
    [
        ("kill", LEADER),
        ("freeze", OTHER),
        pytest.param("kill", OTHER, marks=pytest.mark.slow),
        pytest.param("freeze", LEADER, marks=pytest.mark.slow),
    ],
)
def test_calls_go_on_with_the_same_bits_and_lost_copies_are_rebuilt(start, fault, victim):
    cluster = start()
    mirror, server = Mirror(cluster.connect()), cluster.members()[victim]
    mirror.play_during(
        getattr(server, fault), partial(has_left, cluster, server), server.kill, cluster.settle
    )
    assert set(cluster.partitions().values()) == {1024}
    mirror.play_during(cluster.members()[victim].kill)


@pytest.mark.parametrize("victim", [LEADER, pytest.param(OTHER, marks=pytest.mark.slow)])
def test_a_deposed_server_neither_serves_stale_rows_nor_takes_changes(start, victim):
    cluster = start(2)
    table, reader, writer = (counter(cluster.connect()) for _ in range(3))
    count(table)
    assert counted(reader) == counted(writer) == 1
    (server := cluster.members()[victim]).freeze()
    count(table)
    server.thaw()
    # These two still have the old map, and their connections.
    assert (reader.read(KEYS) == 2).all()
    count(writer)
    assert counted(table) == 3
    cluster.settle()
    next(it for it in cluster.servers if it is not server).kill()
    assert counted(table) == 3


def test_lost_partitions_are_errors_until_their_servers_are_back(start):
    cluster = start(4)
    table, hasty = counter(cluster.connect()), counter(cluster.connect(timeout=0.2))
    count(table)
    victims = cluster.members()[:2]
    for server in victims:
        server.kill()
    wait_until(lambda: cluster.status()["cluster"]["lost_partitions"], cluster.describe)
    assert "all copies of" in cluster.run("status", cluster.url).stdout

    def read(key):
        try:
            return hasty.read([key])[0, 0]
        except recore.UnavailableError as error:
            assert "are gone" in str(error) and all(it.address in str(error) for it in victims)

    wait_until(lambda: all(it["healthy"] for it in cluster.status()["shards"]), cluster.describe)
    assert {read(key) for key in KEYS[:30]} == {1, None}
    for call in (partial(count, hasty), partial(len, hasty), lambda: list(hasty.scan())):
        with pytest.raises(recore.UnavailableError, match="are gone"):
            call()
    together(partial(count, table), victims[1].start)
    assert counted(table) == 2


@pytest.mark.parametrize("fault", ["kill", pytest.param("stop", marks=pytest.mark.slow)])
def test_all_servers_may_go_at_once(start, fault):
    cluster = start()
    mirror = Mirror(cluster.connect())

    def restart():
        together(*(getattr(server, fault) for server in cluster.servers))
        for server in cluster.servers:
            server.start()

    mirror.play_during(restart, cluster.settle)
    mirror.check(cluster.connect())


def test_a_server_that_comes_back_empty_is_a_new_one(start, tmp_path):
    cluster = start(2, 1)
    count(counter(cluster.connect()))
    (old := cluster.servers[0]).kill()
    new = cluster.add(address=old.address)
    wait_until(lambda: cluster.status()["cluster"]["lost_partitions"] == 512, cluster.describe)
    with pytest.raises(recore.UnavailableError, match="are gone"):
        cluster.connect(timeout=SHORT).table("t").read(KEYS)
    new.kill()
    old.start()
    assert counted(cluster.connect().table("t")) == 1


def test_a_rolling_restart_fails_no_call(start):
    cluster = start()
    mirror = Mirror(cluster.connect())
    steps = [step for it in cluster.servers for step in (it.stop, it.start, cluster.settle)]
    mirror.play_during(*steps)


def test_ranks_step_together_through_a_failover(start, store):
    cluster = start()

    def batch(rank, step):
        rng = np.random.default_rng([rank, step])
        return rng.choice(800, 500, replace=False), rng.normal(size=(500, 8))

    def train(store, rank):
        table = store.create_table("t", 8, recore.Adam(), recore.Normal(), exist_ok=True)
        for step in range(60):
            if (rank, step) == (1, 20):
                time.sleep(0.05)  # The others' gradients are then at the servers.
                cluster.members()[LEADER].kill()
            if (rank, step) == (2, 40):
                cluster.add()
            table.update(*batch(rank, step))
        return table

    wanted = store.create_table("t", 8, recore.Adam(), recore.Normal())
    for step in range(60):
        wanted.update(*map(np.concatenate, zip(*(batch(rank, step) for rank in range(3)), strict=True)))
    stores = [cluster.connect(ranks=recore.Ranks("run", rank, 3)) for rank in range(3)]
    tables = together(*(partial(train, own, rank) for rank, own in enumerate(stores)))
    assert tables[0].steps == 60 and (tables[0].read(np.arange(800)) == wanted.read(np.arange(800))).all()


def test_racing_clients_leave_all_copies_equal(start):
    cluster = start(2)

    def race(seed):
        table, rng = counter(cluster.connect()), np.random.default_rng(seed)
        for _ in range(100):
            table.write(KEYS, rng.random(ONES.shape)) if rng.random() < 0.3 else table.update(
                KEYS, rng.random(ONES.shape)
            )
        return table

    table, *_ = together(*(partial(race, seed) for seed in range(4)))
    before = table.read(KEYS)
    cluster.members()[OTHER].kill()
    assert (table.read(KEYS) == before).all()


def test_a_follower_keeps_up_through_a_failover_and_a_join(start):
    cluster = start()
    count(table := counter(cluster.connect()))
    with recore.follow(cluster.url) as follower:
        for steps, change in enumerate([cluster.members()[LEADER].kill, cluster.add], 2):
            change()
            cluster.settle()
            count(table)
            table.delete([1000 + steps - 1])
            table.write([1000 + steps], ONES[:1])
            wait_until(lambda steps=steps: follower.table("t").contains([1000 + steps]).all())
            follower.refresh()
            assert (follower.table("t").read(KEYS) == steps).all() and len(follower.table("t")) == 201


def test_a_server_that_was_dropped_waits_for_the_last_members(start):
    cluster = start()
    table, (dropped, *last) = counter(cluster.connect()), cluster.servers
    dropped.kill()
    cluster.settle()
    count(table)
    together(*(server.stop for server in last))
    dropped.start()
    wait_until(lambda: "waits for a member of the last epoch" in dropped.log.read_text(), cluster.describe)
    for server in last:
        server.start()
    assert counted(table) == 1


def test_a_new_session_outlasts_the_return_of_a_server_that_missed_nothing(start):
    cluster = start()
    counter(cluster.connect())
    (server := cluster.members()[OTHER]).stop()
    has_left(cluster, server)
    first, second = (cluster.connect(ranks=recore.Ranks("run", rank, 2)).table("t") for rank in range(2))

    def late():
        time.sleep(0.2)
        server.start()
        cluster.settle()
        count(second)

    together(partial(count, first), late)
    assert (first.read(KEYS) == 2).all()


HUNG_DISK = """
#include <sys/syscall.h>
#include <unistd.h>
ssize_t pwrite64(int file, const void* bytes, size_t count, off_t offset) {
  while (!access(FLAG, F_OK)) usleep(10000);
  return syscall(SYS_pwrite64, file, bytes, count, offset);
}
"""


@pytest.mark.slow
def test_a_server_whose_disk_hangs_is_left_out(start, tmp_path):
    flag, library = tmp_path / "hangs", tmp_path / "hung.so"
    compile = ["cc", "-shared", "-fPIC", f'-DFLAG="{flag}"', "-xc", "-", "-o", library]
    subprocess.run(compile, input=HUNG_DISK, text=True, check=True)
    cluster = start(2)
    server = cluster.add(environment={"LD_PRELOAD": str(library)})
    cluster.settle()
    mirror = Mirror(cluster.connect())
    mirror.play_during(flag.touch, partial(has_left, cluster, server), flag.unlink, cluster.settle)
