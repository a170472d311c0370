"""Followers of servers and of directories."""

import json
import signal
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import recore
from calls import create_tables, make_call
from shards import KEYS, LONG, ONES, SHORT, command, count, counted, counter, freeze, wait_until


def rows(store):
    """What a model would see: unseen keys too. Rows in int8 are rounded anew, so their last bits differ."""

    def of(table):
        keys = np.sort(np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in table.scan())]))
        values = table.read(np.r_[keys, 2**40])
        return (
            keys.tolist(),
            table.steps,
            values.round(2).tolist() if table.dtype == "int8" else values.tobytes(),
        )

    return {name: of(store.table(name)) for name in store.tables()}


class Source:
    """A store to change, and its followers."""

    def __init__(self, kind, serve, path, stack):
        self.kind, self.stack = kind, stack
        if kind in ("tcp", "shm"):
            self.cluster = serve(3, saves=True)
            self.store, self.where, self.options = (
                self.cluster.connect(),
                self.cluster.addresses,
                {"transport": kind},
            )
        else:
            self.store, self.where, self.options = (
                stack.enter_context(recore.open(path, log=kind == "log")),
                path,
                {},
            )

    def follow(self, **options):
        self.publish()
        return self.stack.enter_context(recore.follow(self.where, **self.options, **options))

    def publish(self):
        if self.kind == "checkpoints":
            self.store.checkpoint()

    def sync(self, follower):
        self.publish()
        follower.refresh()
        return follower


@pytest.fixture(params=["tcp", "shm", "checkpoints", "log"])
def source(request, serve, tmp_path):
    with ExitStack() as stack:
        yield Source(request.param, serve, tmp_path / "store", stack)


@pytest.mark.parametrize(("memory", "index"), [(None, "memory"), ("300kB", "ssd")])
def test_it_comes_to_equal_its_source_after_any_calls(source, memory, index, tmp_path):
    rng = np.random.default_rng(int(bool(memory)))
    tables = create_tables(source.store, rng)
    follower = source.follow(memory=memory, index=index, spill=memory and tmp_path / "spill")
    for _ in range(3):
        for _ in range(60):
            with suppress(recore.NonFiniteError):
                make_call(source.store, tables, rng)
        assert rows(source.sync(follower)) == rows(source.store)
    assert all(follower.table(name).state_width == 0 for name in follower.tables())
    assert bool(follower.stats().get("disk_bytes")) == bool(memory) and follower.lag < LONG
    follower.close()
    assert not list(tmp_path.glob("spill/*"))


def test_it_sees_new_and_dropped_tables_and_rollbacks(source):
    count(table := counter(store := source.store))
    first, follower = store.checkpoint(name="first"), source.follow()
    handle = follower.table("t")
    table.write(KEYS + 1000, ONES)
    counter(store, "later").write([1], ONES[:1])
    assert rows(source.sync(follower)) == rows(store) and follower.tables() == ["later", "t"]

    store.rollback(first)
    assert rows(source.sync(follower)) == rows(store) and (counted(handle), len(handle)) == (1, len(KEYS))
    store.drop_table("t")
    assert source.sync(follower).tables() == []
    with pytest.raises(recore.NotFoundError, match="dropped"):
        handle.read(KEYS)
    store.rollback(first)
    source.sync(follower)
    assert counted(handle) == 1

    store.drop_table("t")
    store.create_table("t", 4, init=recore.Constant(7)).write([1], ONES[:1])
    assert rows(source.sync(follower)) == rows(store) and handle.read([0, 1])[:, 0].tolist() == [7, 1]
    store.drop_table("t")
    store.create_table("t", 9)
    assert rows(source.sync(follower)) == rows(store)
    with pytest.raises(recore.NotFoundError):
        handle.read(KEYS)


def test_it_holds_only_what_it_was_asked_for_and_cannot_be_changed(source, rows_of):
    settings = {"width": 64, "optimizer": recore.Adam(), "ttl_steps": 5}
    table, keys = source.store.create_table("t", **settings), np.arange(50_000)
    table.write(keys, values := rows_of(keys, 64))
    counter(source.store, "other")
    follower = source.sync(source.follow(tables=["t"], dtype="f16"))
    assert follower.tables() == ["t"] and follower.stats()["bytes"] < table.stats()["bytes"] / 4
    own = follower.create_table("t", **settings, exist_ok=True)
    np.testing.assert_array_equal(own.read(keys), values.astype(np.float16))
    for change in (own.clear, lambda: own.write([1], values[:1]), lambda: follower.drop_table("t")):
        with pytest.raises(recore.ReadOnlyError, match="follower"):
            change()
    with pytest.raises(recore.AlreadyExistsError, match="optimizer"):
        follower.create_table("t", 64, recore.Ftrl(), exist_ok=True)
    with pytest.raises(recore.InvalidArgumentError, match="no checkpoints"):
        follower.checkpoint()
    assert not follower.refresh() and source.store.lag is None


def test_it_never_shows_half_a_row_while_it_keeps_up_by_itself(source):
    table, keys, is_over = source.store.create_table("t", 200), np.arange(3000), threading.Event()
    table.write(keys, np.zeros((len(keys), 200), np.float32))
    served = source.sync(source.follow()).table("t")

    def train():
        for number in range(1, 10**6):
            table.write(keys, np.full((len(keys), 200), number, np.float32))
            source.publish()
            if is_over.wait(0.01):
                return

    (trainer := threading.Thread(target=train)).start()
    seen, last, deadline = set(), np.zeros(len(keys)), time.monotonic() + LONG
    try:
        while len(seen) < 5 and time.monotonic() < deadline:
            values = served.read(keys)
            assert (values == values[:, :1]).all() and (values[:, 0] >= last).all()
            last = values[:, 0]
            seen.add(last[0])
    finally:
        is_over.set()
        trainer.join()
    assert len(seen) == 5


def test_it_serves_on_while_a_server_is_away_and_then_catches_up(serve):
    cluster = serve(2, saves=True)
    count(table := counter(store := cluster.connect()))
    with recore.follow(",".join(cluster.addresses), timeout=SHORT / 5) as follower:
        wait_until(lambda: "1 (lag " in command("status", *cluster.addresses).stdout)
        cluster[1].kill()
        with pytest.raises(recore.DisconnectedError, match=f"shard 1 at {cluster[1].address}"):
            follower.refresh()
        assert counted(follower.table("t")) == 1 and follower.lag > SHORT / 5
        assert cluster[1].address in follower.stats()["follower"]["error"]
        cluster[1].start()
        count(table)
        table.delete(KEYS[:50])
        assert follower.refresh() and rows(follower) == rows(store)
        assert follower.stats()["follower"] | {"lag": 0, "changes": 0} == {
            "lag": 0,
            "changes": 0,
            "snapshots": 2,
            "error": None,
        }
    wait_until(lambda: store.stats()["shards"][0]["followers"] == [])


def test_it_follows_a_server_that_was_started_afresh(serve):
    [server] = cluster = serve(1)
    count(counter(cluster.connect()))
    with recore.follow(server.address) as follower:
        server.crash()
        counter(store := cluster.connect()).write([7], ONES[:1])
        wait_until(lambda: rows(follower) == rows(store))


@pytest.mark.parametrize("checkpoints", [0, 1])
def test_it_is_behind_by_what_only_a_stopped_writers_log_has(tmp_path, checkpoints):
    with recore.open(tmp_path, log=True) as store:
        count(table := counter(store))
        for _ in range(checkpoints):
            store.checkpoint()
        count(table)
        store.close(save=False)
    with recore.follow(tmp_path) as follower:
        assert follower.stats()["rows"] == checkpoints * len(KEYS) and follower.lag > 3
        with recore.open(tmp_path, log=True):
            assert follower.refresh() and counted(follower.table("t")) == 2


FOLLOWING = """
import json, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # Before NumPy starts its threads.
import numpy as np, recore
follower = recore.follow({where!r}, **{options!r})
print("following", flush=True)
signal.sigwait([signal.SIGUSR1])
follower.refresh()
table = follower.table("t")
values = np.unique(table.read(np.arange(100_000)), return_counts=True)
print(json.dumps([len(table), *(it.tolist() for it in values), follower.stats()["follower"]["snapshots"]]))
"""


def test_a_frozen_one_costs_a_server_bounded_memory_and_starts_over(serve, spawn):
    [server] = cluster = serve(1)
    table, keys = cluster.connect().create_table("t", 1, recore.SGD(1)), np.arange(100_000)
    follower = spawn(FOLLOWING.format(where=server.address, options={}))
    assert follower.stdout.readline() == "following\n"
    freeze(follower)

    def resident():
        with open(f"/proc/{server.process.pid}/statm") as file:
            return int(file.read().split()[1]) * 4096

    table.update(keys, step := -np.ones((len(keys), 1), np.float32))
    before = resident()
    for _ in range(199):
        table.update(keys, step)
    table.delete(keys[:10])
    assert resident() - before < 64 << 20
    [seen] = json.loads(command("status", "--json", server.address).stdout)["shards"][0]["stats"]["followers"]
    assert seen["lag"] is None or seen["lag"] > 0.1
    follower.send_signal(signal.SIGCONT)
    follower.send_signal(signal.SIGUSR1)
    assert json.loads(follower.stdout.readline()) == [99_990, [0, 200], [10, 99_990], 2]


def test_a_frozen_one_keeps_no_file_of_a_directory_and_a_killed_one_leaves_none(spawn, tmp_path):
    store, keys = recore.open(tmp_path / "store", keep=1), np.arange(100_000)
    (table := store.create_table("t", 1)).write(keys, np.zeros((len(keys), 1), np.float32))
    store.checkpoint()
    options, first = {"memory": "4MiB", "spill": str(tmp_path / "spill")}, set(tmp_path.glob("store/0*"))
    follower, killed = (spawn(FOLLOWING.format(where=store.path, options=options)) for _ in range(2))
    assert follower.stdout.readline() == killed.stdout.readline() == "following\n"
    freeze(follower)
    killed.kill()
    killed.wait()
    table.clear()
    table.write(keys[10:], np.ones((len(keys) - 10, 1), np.float32))
    store.checkpoint()
    wait_until(lambda: not any(path.exists() for path in first))
    recore.follow(store.path, **options).close()
    assert len(list(tmp_path.glob("spill/*"))) == 1
    follower.send_signal(signal.SIGCONT)
    follower.send_signal(signal.SIGUSR1)
    assert json.loads(follower.stdout.readline()) == [99_990, [0, 1], [10, 99_990], 1]


def test_a_frozen_one_stops_causing_saves(spawn, tmp_path):
    count(table := counter(store := recore.open(tmp_path, log=True)))
    follower = spawn(FOLLOWING.format(where=store.path, options={}))
    assert follower.stdout.readline() == "following\n"
    freeze(follower)
    saves = store.stats()["log"]["saves"]
    for _ in range(15):
        count(table)
        time.sleep(0.1)
    assert saves > 0 and store.stats()["log"]["saves"] <= saves + 2


def test_it_needs_only_the_read_token_and_takes_tls(serve, pem):
    tls = ["--tls-certificate", pem("server")["certificate"], "--tls-key", pem("server")["key"]]
    cluster = serve(2, *tls, environment={"RECORE_TOKEN": "w" * 32, "RECORE_READ_TOKEN": "r" * 32})
    trusting = {"tls": {"ca": pem("ca")["certificate"]}}
    count(counter(cluster.connect(token="w" * 32, **trusting)))
    with recore.follow(cluster.addresses, token="r" * 32, **trusting) as follower:
        assert counted(follower.table("t")) == 1
    with pytest.raises(recore.DeniedError):
        recore.follow(cluster.addresses, token="x" * 32, **trusting)


def test_bad_sources_and_options(serve, tmp_path):
    cluster = serve(2, saves=True)
    with pytest.raises(recore.UnavailableError, match="no store yet"):
        recore.follow(cluster.addresses)
    cluster.connect()
    recore.open(tmp_path / "store").close()
    for error, message, source, options in [
        (recore.NotFoundError, "no store at", tmp_path / "absent", {}),
        (recore.InvalidArgumentError, "only shard 0 of 2", cluster[0].path, {}),
        (recore.InvalidArgumentError, "shard 0 of 2", cluster.addresses[:1], {}),
        (recore.InvalidArgumentError, 'no option "timeout"', tmp_path / "store", {"timeout": 1}),
        (recore.InvalidArgumentError, "list of names", cluster.addresses, {"tables": "t"}),
        (recore.InvalidArgumentError, "memory", cluster.addresses, {"memory": "lots"}),
        (recore.InvalidArgumentError, "budget", cluster.addresses, {"spill": tmp_path}),
        (recore.InvalidArgumentError, "must be a directory", 7, {}),
    ]:
        with pytest.raises(error, match=message):
            recore.follow(source, **options)
