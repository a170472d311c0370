"""A healthy cluster: its results, its map, and all that takes its URL."""

import re
import time
from functools import partial
from urllib.error import HTTPError
from urllib.request import urlopen

import numpy as np
import pytest
import recore
from local_cluster.process import wait_until
from mirror import Mirror
from shards import KEYS, ONES, command, count, counted, counter, together


@pytest.mark.parametrize(("servers", "replicas", "transport"), [(3, 2, "shm"), (2, 1, "tcp"), (4, 3, "tcp")])
def test_random_calls_give_the_bits_of_an_embedded_store(start, servers, replicas, transport):
    cluster = start(servers, replicas)
    mirror = Mirror(cluster.connect(transport=transport), servers)
    mirror.play(250)
    mirror.check()
    held = cluster.partitions().values()
    assert sum(held) == 1024 * replicas and max(held) - min(held) <= 1


def test_copies_go_to_different_zones(start):
    cluster = start(0)
    alone, *_ = (cluster.add("--zone", zone) for zone in "abb")
    cluster.settle()
    held = cluster.partitions()
    assert (held.pop(alone.address), *held.values()) == (1024, 512, 512)


def test_all_that_takes_addresses_takes_the_url(start, python, tmp_path):
    cluster = start()
    url, store = cluster.url, cluster.connect()
    count(counter(store))
    assert store.servers == [url] and counted(recore.connect(store.servers).table("t")) == 1
    assert python("import recore; print(len(recore.find().table('t')))", RECORE_STORE=url).stdout == "200\n"
    with recore.follow(url) as follower:
        assert (follower.table("t").read(KEYS) == 1).all()

    recore.freeze(url, tmp_path / "frozen")
    assert (recore.open(tmp_path / "frozen").table("t").read(KEYS) == 1).all()
    for words in (
        ["checkpoint", url],
        ["checkpoints", url],
        ["export", url, "t", tmp_path / "t.safetensors"],
        ["copy", url, tmp_path / "copy"],
        ["bench", "store", "--servers", url, "--rows", "1000", "--seconds", "0.05"],
    ):
        done = command(*words)
        assert done.returncode == 0, done
    assert counted(recore.open(tmp_path / "copy").table("t")) == 1
    assert "Epoch" in command("status", url).stdout


def test_a_members_address_points_to_the_url(start):
    cluster = start(2)
    with pytest.raises(recore.InvalidArgumentError, match=f"is in a cluster; connect to {cluster.url}"):
        recore.connect([server.address for server in cluster.servers])
    server = cluster.servers[0]
    server.stop()
    done = command("serve", "--listen", ":0", "--path", server.path)
    assert done.returncode == 1 and "cluster" in done.stderr
    with pytest.raises(recore.Error, match="cluster"):
        recore.open(server.path)


def test_a_python_process_can_be_a_server(start, tmp_path):
    cluster = start(1)
    with recore.serve(path=tmp_path / "own", cluster=cluster.url, host="other") as server:
        count(table := counter(cluster.connect()))
        assert cluster.partitions().get(server.address) == 1024
    count(table)
    assert counted(table) == 2


def test_max_rows_evicts_the_same_rows_from_every_copy(start):
    cluster, rng = start(), np.random.default_rng(0)
    table = counter(store := cluster.connect(), max_rows=3000)
    for _ in range(10):
        table.update(rng.integers(10_000, size=2000), -ONES[:1], [0, 2000])
    before = table.read(np.arange(10_000))
    assert 2500 < len(table) <= 3000
    cluster.members()[1].kill()
    assert (table.read(np.arange(10_000)) == before).all()
    with pytest.raises(recore.InvalidArgumentError, match="1024"):
        counter(store, "small", max_rows=100)


def test_tokens_and_tls_guard_clients_and_servers(start, pem, monkeypatch):
    monkeypatch.setenv("RECORE_TOKEN", "the right token")
    own, ca = pem("server"), str(pem("ca")["certificate"])
    flags = "--tls-certificate", own["certificate"], "--tls-key", own["key"], "--peer-ca", ca
    cluster = start(2, 2, *flags, access=["--tls-ca", ca])
    count(table := counter(cluster.connect(tls={"ca": ca})))
    with pytest.raises(recore.DeniedError):
        cluster.connect(tls={"ca": ca}, token="a wrong token")
    stranger = cluster.add(environment={"RECORE_TOKEN": "a wrong token"})
    wait_until(lambda: "refused" in stranger.log.read_text(), cluster.describe)
    count(table)
    assert counted(table) == 2 and stranger not in cluster.members()


def test_a_server_is_ready_only_while_every_partition_has_its_copies(start):
    def get(path):
        try:
            return urlopen(f"http://{address}/{path}").read().decode()
        except HTTPError as refusal:
            return refusal.code

    cluster = start(1)
    watched = cluster.add("--metrics", ":0")
    cluster.settle()
    address = watched.log.read_text().partition("Metrics at ")[2].split()[0]
    assert get("ready") == get("health") and get("ready") != 503
    cluster.servers[0].kill()
    wait_until(
        lambda: re.search("under_replicated_partitions.* 1024", get("metrics")), lambda: get("metrics")
    )
    assert (get("ready"), get("health")) == (503, get("live"))
    done = cluster.run("status", cluster.url)
    assert done.returncode == 1 and "1024 partitions have fewer than 2 copies; add a server" in done.stdout


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("etcd://{}", "etcd://HOST:PORT/NAME"),
        ("etcd://{}/a/b", "a name of letters"),
        ("etcd://user:secret@{}/ads", "takes no password"),
        ("etcd://{}/missing", "there is no cluster"),
    ],
)
def test_a_bad_url_is_refused(etcd, tmp_path, url, message):
    url = url.format(etcd.address)
    with pytest.raises(recore.Error, match=message) as raised:
        recore.connect(url)
    done = command("serve", "--cluster", url, "--path", tmp_path / "new", "--listen", ":0")
    assert done.returncode == 1 and message in done.stderr and "secret" not in f"{raised.value}{done.stderr}"


def test_a_cluster_says_what_it_waits_for(start):
    cluster = start(1)
    with pytest.raises(recore.UnavailableError, match="1 of the 2 servers"):
        cluster.connect(timeout=0.5)
    assert command("cluster", "create", cluster.url).returncode == 0
    assert (
        "exists already, with replicas 2" in command("cluster", "create", cluster.url, "--replicas=3").stderr
    )


def test_a_conversion_that_one_row_forbids_changes_no_copy(start):
    cluster = start()
    table = cluster.connect().create_table("t", 4)
    table.write(KEYS, ONES)
    table.write([0], np.inf * ONES[:1])
    with pytest.raises(recore.InvalidArgumentError, match="no NaN"):
        table.configure(dtype="int8")
    table.delete([0])
    table.configure(dtype="int8")
    cluster.members()[0].kill()
    cluster.settle()
    assert (table.dtype, len(table)) == ("int8", len(KEYS) - 1)


def test_writers_that_outgrow_the_budget_are_refused_and_the_cluster_goes_on(start):
    cluster = start(2, 2, "--memory", "1MB")

    def fill(first):
        table = counter(cluster.connect())
        with pytest.raises(recore.OutOfMemoryError, match="outgrown"):
            for begin in range(first << 32, (first + 1) << 32, 20_000):
                table.write(np.arange(begin, begin + 20_000), np.ones((20_000, 4)))
        return table

    table, *_ = together(*(partial(fill, first) for first in range(4)))
    assert len(table) % 20_000 == 0 and cluster.is_settled()
    table.clear()
    count(table)
    assert counted(table) == 1


def test_status_shows_the_head_on_every_server_whatever_each_has_saved_since(start):
    cluster = start(2)
    store = cluster.connect()
    table = store.create_table("t", 4)
    saved = store.checkpoint()
    table.write(KEYS, ONES)
    cluster.servers[0].stop()
    cluster.servers[0].start()
    cluster.add()
    cluster.settle()
    shown = cluster.run("status", cluster.url).stdout
    assert shown.count(f"  {saved.id} at ") == 3 and "\n\nEpoch " in shown


def test_a_server_that_cannot_join_is_not_asked_without_a_pause(start):
    cluster = start(2)
    began, outsider = time.monotonic(), cluster.add(environment={"RECORE_TOKEN": "another"})
    wait_until(lambda: "refused a log-in" in outsider.log.read_text())
    time.sleep(1)
    assert outsider.log.read_text().count("refused a log-in") < 10 * (time.monotonic() - began)
