"""The commands that work on live servers."""

import json
import shutil
import threading

import numpy as np
import pytest
import recore
from safetensors.numpy import load_file
from shards import KEYS, SHORT, command, contents, count, counted, counter


def reply(*arguments, status=0):
    done = command(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def problems(*arguments):
    health = reply("status", *arguments, status=1)
    assert not health["healthy"] and all(it["healthy"] == (not it["problem"]) for it in health["shards"])
    return [it["problem"] or "" for it in [*health["shards"], health]]


def test_status_shows_each_shard(serve):
    cluster = serve(2, "--memory", "64MiB", saves=True)
    count(table := counter(store := cluster.connect()))
    store.checkpoint()
    count(table)
    health = reply("status", ",".join(cluster.addresses))
    assert health["healthy"] and [it["address"] for it in health["shards"]] == cluster.addresses
    stats = [it["stats"] for it in health["shards"]]
    assert sum(it["rows"] for it in stats) == len(KEYS) and stats[1]["version"] == recore.__version__
    assert stats[0]["disk_free_bytes"] == pytest.approx(shutil.disk_usage(cluster.paths[0]).free, rel=0.2)
    row = command("status", *cluster.addresses).stdout.splitlines()[2]
    assert row.split()[:4] == ["1", cluster.addresses[1], "ok", str(stats[1]["rows"])]
    assert "64.00 MiB" in row and row.endswith("with logged changes")


def test_status_names_every_shard_that_is_unwell(serve):
    cluster = serve(4, "--no-log", saves=True)
    count(counter(cluster.connect()))
    cluster[0].crash()
    cluster[1].kill()
    cluster[2].freeze()
    lost, killed, frozen, well, _ = problems(*cluster.addresses, "--timeout", 2 * SHORT)
    assert "lost updates" in lost and "refused" in killed and frozen and not well
    done = command("status", cluster.addresses[0], cluster.addresses[1])
    assert done.returncode == 1 and "unreachable" in done.stdout and "2 of 2" in done.stderr


def test_status_finds_servers_that_are_not_one_store(serve, tmp_path):
    cluster = serve(2, saves=True)
    count(table := counter(cluster.connect()))
    assert "shard 1 of 2" in problems(*cluster.addresses[::-1])[-1]
    assert "come back empty" in problems(cluster.addresses[0], *serve(1).addresses)[-1]
    cluster[1].stop()
    shutil.copytree(cluster.paths[1], tmp_path / "old")
    cluster[1].start()
    count(table)
    count(table)
    cluster[1].stop()
    cluster[1].path = tmp_path / "old"
    cluster[1].start()
    assert "old copy" in problems(*cluster.addresses)[-1]


def test_no_command_makes_a_store_of_new_servers(serve, tmp_path):
    cluster = serve(2, saves=True)
    backwards = ",".join(cluster.addresses[::-1])
    assert reply("status", backwards)["healthy"]
    assert "the same server" in problems(*cluster.addresses[:1] * 2)[-1]
    for name, *rest in (["checkpoint"], ["checkpoints"], ["rollback", "--to=1"], ["copy", tmp_path / "copy"]):
        done = command(name, backwards, *rest)
        assert done.returncode == 1 and "no store yet" in done.stderr
    count(counter(cluster.connect()))


def test_checkpoints_are_taken_during_training_and_rolled_back_to(serve):
    cluster, is_done = serve(2, saves=True), threading.Event()
    count(table := counter(store := cluster.connect()))
    assert command("checkpoints", *cluster.addresses).stdout == "The store has no checkpoint yet.\n"
    (trainer := threading.Thread(target=lambda: [count(table) for _ in iter(is_done.is_set, True)])).start()
    try:
        taken = reply("checkpoint", *cluster.addresses, "--name", "a\x1b", "--metadata", '{"step":\n7}')
    finally:
        is_done.set()
        trainer.join()
    count(table)
    steps = counted(table)
    assert (taken["name"], taken["metadata"]) == ("a\x1b", {"step": 7})
    assert command("checkpoint", *cluster.addresses).stdout == f"Took checkpoint {taken['id'] + 1}.\n"
    listing = reply("checkpoints", *cluster.addresses)
    assert listing["checkpoints"][0] == taken and listing["head"] == store.checkpoints()[-1].id
    assert "a\\u001b" in command("checkpoints", *cluster.addresses).stdout
    assert reply("rollback", *cluster.addresses, "--to", "a\x1b") == taken
    with pytest.raises(recore.LostUpdatesError):
        count(table)
    assert 0 < counted(table) < steps


def test_a_rollback_brings_back_a_store_that_lost_updates(serve):
    cluster = serve(2, "--no-log", saves=True)
    count(table := counter(cluster.connect()))
    reply("checkpoint", *cluster.addresses)
    count(table)
    cluster[1].crash()
    assert "lost updates" in command("checkpoint", *cluster.addresses).stderr
    assert command("rollback", *cluster.addresses, "--to", "nothing").returncode == 1
    reply("rollback", *cluster.addresses, "--to", reply("checkpoints", *cluster.addresses)["head"])
    assert reply("status", *cluster.addresses)["healthy"] and counted(cluster.connect().table("t")) == 1


def test_export_and_copy_download_a_checkpoint(serve, tmp_path):
    cluster, out = serve(2, saves=True), tmp_path / "out"
    servers, store = ",".join(cluster.addresses), cluster.connect()
    table = store.create_table("t", 8, recore.Adagrad(0.1))
    count(counter(store, "other"))
    table.update(KEYS, np.random.default_rng(0).random((len(KEYS), 8)))
    out.mkdir()
    assert "no checkpoint yet" in command("export", servers, "t", out / "t.safetensors").stderr
    first, (rows, state), saved = store.checkpoint(), table.read(KEYS, state=True), contents(store)
    table.clear()
    store.checkpoint()
    assert '["other", "t"]' in command("export", servers, "none", out / "t.safetensors").stderr
    done = reply("export", servers, "t", out / "t.safetensors", "--state", "--checkpoint", first.id)
    assert done == {"checkpoint": first.id, "table": "t", "rows": len(KEYS)}
    file = load_file(out / "t.safetensors")
    assert (file["rows"] == rows[file["keys"]]).all() and (
        file["optimizer_state"] == state[file["keys"]]
    ).all()
    assert [it.name for it in out.iterdir()] == ["t.safetensors"]
    assert command("copy", servers, out / "copy", "--checkpoint", first.id).returncode == 0
    with recore.open(out / "copy") as copy:
        assert contents(copy) == saved


def test_a_directory_with_a_colon_in_its_name_is_still_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with recore.open("./12:30") as store:
        count(counter(store))
    assert reply("export", "12:30", "t", "t.safetensors")["rows"] == len(KEYS)
    done = command("checkpoints", tmp_path)
    assert done.returncode == 2 and "recore inspect" in done.stderr
    assert "recore checkpoints" in command("inspect", "127.0.0.1:7411").stderr


def test_commands_need_the_right_token(serve, tmp_path):
    cluster = serve(1, saves=True, environment={"RECORE_TOKEN": "w", "RECORE_READ_TOKEN": "r"})
    saved = cluster.connect(token="w").checkpoint()
    (tmp_path / "r").write_text("r\n")
    reader = [*cluster.addresses, "--token-file", tmp_path / "r"]
    assert "token" in problems(*cluster.addresses)[0] and reply("status", *reader)["healthy"]
    assert " refused " in command("status", *cluster.addresses).stdout
    assert reply("checkpoints", *reader)["head"] == saved.id
    for change in (["checkpoint"], ["rollback", "--to", saved.id]):
        assert "only reading" in command(*change, *reader).stderr
