"""What `recore.trace` and RECORE_TRACE write."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import recore
import recore.transfer

COMMAND = Path(sys.executable).with_name("recore")
EVERY_CALL = 1e9


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def lines(path, kind="span"):
    return [line for line in map(json.loads, path.read_text().splitlines()) if line["kind"] == kind]


def ancestry(spans):
    """Each span's path from its root, such as "binding.read index.gather"."""
    by_id = {span["id"]: span for span in spans}

    def of(span):
        parent = by_id.get(span.get("parent"))
        assert span["trace"] == (parent["trace"] if parent else span["id"])
        return (of(parent) + " " if parent else "") + f"{span['layer']}.{span['name']}"

    return [of(span) for span in spans]


def test_each_call_is_a_root_that_names_its_tables(path):
    with recore.trace(path, EVERY_CALL), recore.open(name="traced") as store:
        table = store.create_table('a "b"\n', 4, dtype="f16")
        table.write([1, -1], np.ones((2, 4)))
        table.pool([1, 2, 3], [0, 3])
        table.read_async([1]).result()
        table.accumulate([1], np.ones((1, 4)))
        table.gradient_norm()
        table.step()
        table.contains([1])
        table.prefetch([1])
        table.delete([1])
        with pytest.raises(recore.NonFiniteError):
            table.update([1], np.full((1, 4), np.nan))
    roots = {span["name"]: span for span in lines(path) if "parent" not in span}
    assert " ".join(roots) == "write pool read accumulate norm step contains prefetch delete update"
    assert sorted(roots["write"]["tables"][0]["sample"]) == [1, 2**64 - 1]
    [part] = roots["pool"]["tables"]
    assert part | {"sample": 0} == {
        "table": table.name,
        "keys": 3,
        "rows": 1,
        "width": 4,
        "dtype": "f16",
        "sample": 0,
    }
    assert "NaN" in roots["update"]["error"] and abs(roots["pool"]["start"] / 1e6 - time.time()) < 60
    assert {"binding.read client.queue index.gather", "binding.step index.apply"} <= set(
        ancestry(lines(path))
    )
    assert [line for line in lines(path, "memory") if line["store"] == "traced"][-1]["tables"][table.name][
        "rows"
    ] == 1
    assert lines(path, "process")[0]["pid"] == os.getpid() and lines(path, "usage")[-1]["resident"] > 1e6


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_trace_follows_a_call_to_a_row_on_another_processs_disk(path, tmp_path, transport):
    def serve(shard):
        command = [COMMAND, "serve", "--listen", ":0", "--path", tmp_path / shard, "--memory", "4MiB"]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, env={**os.environ, "RECORE_TRACE": str(path)}
        )

    with serve("a") as one, serve("b") as other:
        try:
            addresses = [server.stdout.readline().split()[-1].decode() for server in (one, other)]
            with recore.connect(addresses, transport) as store, recore.trace(path, EVERY_CALL):
                (table := store.create_table("t", 64)).write(np.arange(100_000), np.ones((100_000, 64)))
                assert table.read(np.arange(20_000)).all()
                table.update([5], np.ones((1, 64)))
                store.checkpoint()
        finally:
            one.terminate(), other.terminate()
    spans, to_server = lines(path), f"client.exchange transport.{transport} server"
    assert {
        f"binding.read {to_server}.read ssd.read",
        f"binding.read {to_server}.read index.gather",
        f"binding.write {to_server}.write ssd.evict",
        f"binding.update {to_server}.update index.apply",
        "ssd.checkpoint",
    } <= set(ancestry(spans))
    served = [span for span in spans if (span["layer"], span["name"]) == ("server", "read")]
    assert all("parent" in span for span in served) and sum(span["keys"] for span in served) == 20_000
    sent = [span.get("keys", 0) for span in spans if span["layer"] == "transport"]
    assert sum(sent) == 100_000 + 20_000 + 1
    assert {(span["shard"], span["address"]) for span in served} == set(enumerate(addresses))
    memory = [line for line in lines(path, "memory") if line["tables"].get("t", {}).get("cold_bytes")]
    assert len({line["process"] for line in memory}) == 3 and len({line["store"] for line in memory}) == 2


def test_a_copiers_batch_is_a_root(path):
    with recore.trace(path, EVERY_CALL):
        recore.transfer.Copier().gather(
            np.ones((9, 2), np.float32), [1, 2], np.empty((2, 2), np.float32)
        ).result()
    assert [(span["layer"], span["bytes"]) for span in lines(path)] == [("copy", 16)]


def test_weights_add_up_to_about_the_calls_of_a_burst(path):
    """A sum's standard deviation is 10% at most, which puts both limits six sigmas from chance."""
    table, calls, errors = recore.open().create_table("t", 1), 30_000, []
    for _ in range(30):
        with recore.trace(path, 5000):
            for _ in range(calls):
                table.contains([1])
        weights = [span["weight"] for span in lines(path)]
        assert len(weights) < calls / 2
        errors.append(sum(weights) / calls - 1)
    assert abs(np.mean(errors)) < 0.12 and np.std(errors) < 0.2


def test_a_slow_call_is_always_kept_and_stands_only_for_itself(path):
    table, keys = recore.open().create_table("t", 64), np.arange(300_000)
    with recore.trace(path, 1000):
        for _ in range(10):
            for _ in range(10_000):
                table.contains([1])
            table.read(keys)
    spans = lines(path)
    assert max(span["weight"] for span in spans) > 1
    reads = [
        (it["weight"], it["tables"][0]["keys"])
        for it in spans
        if (it["layer"], it["name"]) == ("binding", "read")
    ]
    assert reads == [(1, len(keys))] * 10


def test_a_writer_that_lags_drops_and_counts_and_holds_no_call(path):
    os.mkfifo(path)
    table, reader = recore.open().create_table("t", 1), os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with recore.trace(path, EVERY_CALL):
        for _ in range(40_000):
            table.contains([1])
        os.set_blocking(reader, True)
        copier = subprocess.Popen(["cat"], stdin=reader, stdout=(copy := path.with_name("copy")).open("w"))
        while '"span"' not in copy.read_text():
            time.sleep(0.1)
        time.sleep(0.5)
    copier.wait()
    os.close(reader)
    dropped = lines(copy, "usage")[-1]["dropped"]
    assert dropped > 20_000 and len(lines(copy)) + dropped >= 40_000


def test_the_variable_traces_a_process_and_its_children_and_replaces_an_old_trace(python, path):
    code = """
import os, sys, recore
recore.open().create_table("parent", 1).read([1])
if not os.fork():
    recore.open().create_table("child", 1).read([1])
    sys.exit()
os.wait()
"""
    for _ in range(2):
        assert python(code, RECORE_TRACE=str(path)).returncode == 0
        roots = [span for span in lines(path) if "parent" not in span]
        assert Counter(span["tables"][0]["table"] for span in roots) == {"parent": 1, "child": 1}
        assert len({span["process"] for span in roots}) == 2


def test_polling_takes_no_calls_connection_and_outlasts_a_lost_server(path):
    with recore.serve(max_connections=1) as full, recore.serve() as lost, recore.serve() as other:
        table = recore.connect(full.address).create_table("t", 1)
        halved = recore.connect([lost.address, other.address])
        lost.close()
        with recore.trace(path):
            end = time.monotonic() + 0.5
            while time.monotonic() < end:
                table.read([1])
            halved.close()
    polled = Counter(line.get("address") for line in lines(path, "memory"))
    assert polled[other.address] > polled[full.address] > 0


def test_a_call_takes_over_from_the_variable(python, path):
    code = f"""
import recore
table = recore.open().create_table("t", 1)
with recore.trace({str(path)!r}):
    table.read([1])
"""
    assert python(code, RECORE_TRACE=f"{path}.first").returncode == 0 and lines(path)


def test_bad_settings_are_errors_and_no_other_file_is_lost(python, path):
    path.write_text(text := 'print({"kind":"process"})')
    os.mkfifo(unread := path.with_name("pipe"))
    for target, rate, words in [
        (path, None, "is not a trace"),
        (path / "x", None, "Not a dir"),
        ("/dev/full", None, "No space"),
        (unread, None, "No such device"),
        (path, 0, "rate"),
    ]:
        with pytest.raises(recore.Error, match=words), recore.trace(target, rate):
            pass
    assert (
        "RECORE_TRACE: cannot write" in python("import recore; recore.open()", RECORE_TRACE=str(path)).stderr
    )
    assert path.read_text() == text
