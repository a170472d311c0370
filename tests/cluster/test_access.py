"""Who may connect, what they may do, and how much of a server they can take."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import recore
from proxy import Trap, asks
from shards import (
    KEYS,
    LONG,
    ONES,
    RECORE,
    SHORT,
    command,
    contents,
    count,
    counted,
    counter,
    freeze,
    wait_until,
)

TOKENS = {"RECORE_TOKEN": "writer's secret", "RECORE_READ_TOKEN": "reader's secret"}
WRITER, READER = TOKENS.values()


def isolated(*arguments):
    """In a network namespace of its own, where nothing of this machine's is in reach."""
    return subprocess.run(["unshare", "-Urn", *arguments], capture_output=True, text=True, timeout=2 * LONG)


def test_hosts_in_separate_network_namespaces_outlast_a_partition():
    done = isolated(sys.executable, Path(__file__).with_name("hosts.py"))
    assert done.stdout == "exact\n", done.stderr


def test_a_server_listens_on_loopback_unless_told_otherwise():
    with recore.serve() as server:
        assert server.address.startswith("127.0.0.1:")


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_other_addresses_need_a_token_or_the_flag(address):
    done = isolated(RECORE, "serve", "--listen", address)
    assert (done.returncode, done.stdout) == (1, "") and "token" in done.stderr and "insecure" in done.stderr


def test_a_wrong_or_missing_token_is_refused_and_never_shown(serve, transport, monkeypatch):
    cluster = serve(2, environment=TOKENS)
    for token in (None, "guess", WRITER + "2"):
        with pytest.raises(recore.DeniedError, match=r"^shard 0 .*token") as raised:
            cluster.connect(token=token, transport=transport)
        assert "secret" not in str(raised.value) and "guess" not in str(raised.value)
    monkeypatch.setenv("RECORE_TOKEN", WRITER + "\r\n")
    count(table := counter(store := cluster.connect(transport=transport)))
    assert counted(table) == 1 and "secret" not in repr([store, store.stats(), cluster[0].stop()])


def test_a_read_only_token_changes_nothing(serve, transport, tmp_path):
    cluster = serve(2, saves=True, environment=TOKENS)
    count(counter(writer := cluster.connect(token=WRITER)))
    saved, _ = writer.checkpoint(), writer.checkpoint()
    before = contents(writer), writer.checkpoints()
    store = cluster.connect(token=READER, transport=transport)
    table = counter(store)
    changes = [table.write, table.update, table.accumulate, table.write_async, table.update_async]
    for change in [
        *(partial(change, KEYS, ONES) for change in changes),
        *(table.step, table.clear, store.checkpoint, store.compact),
        partial(table.delete, KEYS),
        partial(setattr, table, "steps", 7),
        partial(store.create_table, "new", 1),
        partial(store.drop_table, "t"),
        partial(store.rollback, saved),
        partial(store.drop_checkpoint, saved),
    ]:
        with pytest.raises(recore.ReadOnlyError):
            change()
    assert (contents(store), store.checkpoints()) == before and store.stats()["read_only"]
    store.copy_checkpoint(tmp_path / "copy")
    with recore.open(tmp_path / "copy") as copy:
        assert contents(copy) == before[0]
    table.lr = 9
    store.close()
    assert (contents(cluster.connect(token=WRITER)), writer.checkpoints()) == before


def test_what_destroys_rows_and_who_is_refused_are_logged_by_default(serve, transport):
    cluster = serve(1, saves=True, environment=TOKENS)
    with pytest.raises(recore.DeniedError):
        cluster.connect(token="guess")
    count(table := counter(store := cluster.connect(token=WRITER, transport=transport), "a\nb"))
    first, _ = store.checkpoint(), table.clear()
    second = store.checkpoint()
    store.rollback(first)
    store.drop_checkpoint(second)
    store.drop_table("a\nb")
    lines = cluster[0].stop().splitlines()
    assert len(lines) == 5 and all('="127.0.0.1:' in line for line in lines)
    for words in (
        "refused a log-in",
        'cleared a table table="a\\nb"',
        f"rolled back checkpoint={first.id}",
        f"dropped a checkpoint checkpoint={second.id}",
        "dropped a table",
    ):
        assert words in "\n".join(lines)


def test_a_reader_neither_forms_a_store_nor_recovers_one(serve):
    cluster = serve(2, saves=True, environment=TOKENS)
    with pytest.raises(recore.UnavailableError, match="no store yet"):
        cluster.connect(cluster.addresses[::-1], token=READER)
    count(counter(cluster.connect(token=WRITER)))
    cluster[0].crash()
    with pytest.raises(recore.ReadOnlyError):
        cluster.connect(token=READER, recover=True)


@pytest.mark.parametrize("text", ["sécret", "sécret\n", "sécret\r\n", "\ufeffsécret\r\n\r\n", " sécret \n"])
def test_token_files_as_editors_save_them(serve, tmp_path, text):
    (tmp_path / "w").write_bytes(text.encode())
    (tmp_path / "r").write_bytes(text.replace("é", "e").encode())
    cluster = serve(
        1, "--token-file", tmp_path / "w", "--read-token-file", tmp_path / "r", environment=TOKENS
    )
    assert [cluster.connect(token=token).stats()["read_only"] for token in ("sécret", "secret")] == [
        False,
        True,
    ]
    with pytest.raises(recore.DeniedError):
        cluster.connect(token=WRITER)


@pytest.mark.parametrize("data", [b"", b" \n", b"secret\nsecret\n", "secret".encode("utf-16"), None])
def test_a_file_that_holds_no_token_is_refused_and_not_shown(tmp_path, data):
    if data is not None:
        (tmp_path / "file").write_bytes(data)
    done = command("serve", "--listen", ":0", "--token-file", tmp_path / "file")
    assert done.returncode == 1 and str(tmp_path / "file") in done.stderr and "secret" not in done.stderr


def tls_options(pem):
    return ["--tls-certificate", pem("server")["certificate"], "--tls-key", pem("server")["key"]]


def test_tls_hides_the_rows_and_checks_the_server(serve, proxied, pem):
    cluster, seen, ca = serve(2, *tls_options(pem), environment=TOKENS), [], pem("ca")["certificate"]
    addresses = proxied(cluster, lambda *passing: seen.append(passing[2]))
    store = cluster.connect(addresses, token=WRITER, tls={"ca": ca})
    table, keys = store.create_table("confidential", 256), np.arange(3000)
    table.write(keys, rows := np.random.default_rng(0).random((3000, 256), np.float32))
    assert (table.read(keys) == rows).all()
    assert not any(clear in b"".join(seen) for clear in (b"confidential", rows[0, :4].tobytes()))
    assert cluster.connect(token=READER, tls={"ca": ca, "name": "shards.test"}).tables() == ["confidential"]
    for words, options in [
        ("certificate", {"token": WRITER, "tls": {"ca": pem("other")["certificate"]}}),
        ("certificate", {"token": WRITER, "tls": {"ca": ca, "name": "elsewhere.test"}}),
        ("token", {"tls": {"ca": ca}}),
    ]:
        with pytest.raises(recore.DeniedError, match=words):
            cluster.connect(**options)
    for connect in (partial(cluster.connect, token=WRITER), partial(serve(1).connect, tls={"ca": ca})):
        with pytest.raises(recore.UnavailableError, match="TLS"):
            connect()


def test_mutual_tls_takes_only_the_authoritys_clients(serve, pem):
    ca = pem("ca")["certificate"]
    cluster = serve(2, *tls_options(pem), "--tls-ca", ca, saves=True)
    for own in ({}, pem("stranger")):
        with pytest.raises(recore.DeniedError, match="certificate"):
            cluster.connect(tls={"ca": ca, **own})
    count(table := counter(cluster.connect(tls={"ca": ca, **pem("client")})))
    cluster[1].restart()
    count(table)
    assert counted(table) == 2


def test_a_call_past_max_call_is_refused_whole(serve):
    cluster = serve(1)
    cluster += serve(1, "--max-call", "1MiB")
    table, keys = cluster.connect().create_table("t", 256), np.arange(3000)
    for change in (table.write, table.update):
        with pytest.raises(recore.InvalidArgumentError, match=r"shard 1.*smaller batches"):
            change(keys, np.ones((3000, 256)))
    assert (len(table), table.steps) == (0, 0)
    table.write(keys[:1500], np.ones((1500, 256)))
    assert table.read(keys).sum() == 1500 * 256


def test_connections_past_the_limit_are_turned_away_until_one_ends(serve, transport):
    cluster = serve(1, "--max-connections", 2)
    first, second = (cluster.connect(transport=transport) for _ in range(2))
    with pytest.raises(recore.UnavailableError, match="2 connections"):
        cluster.connect(transport=transport)
    count(counter(first))
    second.close()

    def has_room():
        try:
            return counted(cluster.connect(transport=transport).table("t"))
        except recore.UnavailableError:
            return False

    wait_until(has_room)


def test_connections_that_say_nothing_or_nonsense_harm_no_other(serve):
    cluster = serve(1)
    table, port = counter(cluster.connect()), cluster[0].port.getsockname()
    with socket.create_connection(port), socket.create_connection(port, LONG) as noisy:
        noisy.sendall(b"GET / HTTP/1.1\r\n\r\n" * 50)
        count(cluster.connect().table("t"))
    assert counted(table) == 1


@pytest.mark.parametrize("stage", ["mid-call", "hold", "cut", "await"])
def test_a_client_that_stalls_holds_up_no_other_for_long(serve, proxied, spawn, stage):
    cluster, trap, started, sizes = serve(2, "--timeout", SHORT, saves=True), Trap(), [], []
    store, addresses = cluster.connect(), proxied(cluster, trap)
    table, big = counter(store), store.create_table("big", 1024, recore.SGD(1))

    def is_due(shard, is_request, data):
        sizes.append(len(data))
        return sum(sizes) > 1 << 20 if stage == "mid-call" else asks(stage, shard, is_request, data)

    trap.set(is_due, lambda: freeze(started[0]))
    started.append(
        spawn(f"""
import numpy as np, recore
store = recore.connect({addresses}, "tcp", {LONG})
store.table("big").update(range(8000), -np.ones((8000, 1024), "f")) if {stage == "mid-call"} else 0
store.checkpoint(name="stalled") if {stage != "mid-call"} else 0
""")
    )
    assert trap.sprung.wait(LONG)
    before = time.monotonic()
    count(table)
    store.checkpoint()
    assert time.monotonic() - before < LONG / 3
    started[0].send_signal(signal.SIGCONT)
    started[0].wait()
    assert counted(table) == 1 and (big.read(range(8000)) == (stage == "mid-call")).all()
    for checkpoint in store.checkpoints():
        store.rollback(checkpoint)
        assert counted(table) in (0, 1)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("HOST:PORT", ["--listen", "7411"]),
        ("HOST:PORT", ["--listen", ":70000"]),
        ("8GiB", ["--memory", "lots"]),
        ("max_call", ["--max-call", "lots"]),
        ("max_call", ["--max-call", "0"]),
        ("max_connections", ["--max-connections", "0"]),
        ("threads", ["--threads", "0"]),
        ("timeout", ["--timeout", "0"]),
        ("timeout", ["--timeout", "nan"]),
        ("--path", ["--keep", "2"]),
        ("--tls-key", ["--tls-certificate", "a.pem"]),
        ("missing.pem", ["--tls-certificate", "missing.pem", "--tls-key", "missing.pem"]),
        ("devise", ["--rdma", '{"devise": 1}']),
        ("Not a directory", ["--path", os.devnull]),
        ("path", ["--path", ""]),
    ],
)
def test_bad_options_of_a_server(words, options):
    arguments = [RECORE, "serve", *([] if "--listen" in options else ["--listen", ":0"]), *options]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        said = server.stdout.readline()
        server.kill()
        assert said == "" and words in server.stderr.read()


def test_a_port_or_directory_that_is_taken(serve, tmp_path):
    [server] = serve(1, saves=True)
    assert server.address in command("serve", "--listen", server.address, "--path", tmp_path / "new").stderr
    assert "another writer" in command("serve", "--listen", ":0", "--path", server.path).stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("HOST:PORT", {"servers": ["127.0.0.1"]}),
        ("HOST:PORT", {"servers": ""}),
        ("list", {"servers": 7411}),
        ("timeout", {"timeout": 0}),
        ("timeout", {"timeout": -1}),
        ("transport", {"transport": "udp"}),
        ("wire", {"wire": "int8"}),
        ("token", {"token": ""}),
        ("token", {"token": b"bytes"}),
        ("finite", {"gradient_scale": float("nan")}),
        ("finite", {"gradient_scale": 1e39}),
        ("Ranks", {"ranks": ("run", 0, 1)}),
        ("tls", {"tls": "ca.pem"}),
        ("authority", {"tls": {"authority": "ca.pem"}}),
    ],
)
def test_bad_options_of_a_client(words, options):
    with recore.serve() as server, pytest.raises(recore.InvalidArgumentError, match=words):
        recore.connect(**{"servers": server.address, **options})


def test_a_transport_that_the_server_does_not_offer(serve):
    cluster = serve(1, "--transport", "tcp")
    with pytest.raises(recore.UnavailableError, match="shm"):
        cluster.connect(transport="shm")
    assert cluster.connect().stats()["shards"][0]["transport"] == "tcp"
