"""Damage costs only the damaged rows: a live writer heals it, and `recore repair` recovers the rest."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import recore

WIDTH, RECORD = 16, 8 + 4 * 16 + 4
KEYS = np.arange(1000, 1300)


def command(*arguments, status=0):
    done = subprocess.run(
        [Path(sys.executable).with_name("recore"), *arguments], capture_output=True, text=True
    )
    assert done.returncode == status, done
    return done.stdout + done.stderr


def files(path):
    return {it.name: it.read_bytes() for it in path.iterdir()}


def repair(path, *flags):
    before = files(path)
    found = json.loads(command("repair", path, "--to", path.with_name("new"), "--json", *flags))
    assert files(path) == before and json.loads((path.with_name("new") / "repair.json").read_text()) == found
    command("verify", path.with_name("new"))
    return found


def change(file, at, *masks):
    data = bytearray(file.read_bytes())
    for offset, mask in enumerate(masks):
        data[at + offset] ^= mask
    file.write_bytes(data)


def record_of(path, key):
    """The newest segment with a record of the key, and that record's offset."""
    for file in sorted(path.glob("*.segment"), reverse=True):
        keys = np.frombuffer(file.read_bytes(), [("key", "<i8"), ("rest", f"V{RECORD - 8}")])["key"]
        if key in keys:
            return file, RECORD * list(keys).index(key)


def write(table, keys, version):
    table.write(keys, np.add.outer(np.asarray(keys) + version / 4, np.zeros(WIDTH)))


def versions(path, checkpoint=None):
    with recore.open(path, read_only=True, checkpoint=checkpoint) as store:
        batches = list(store.table("t").scan())
    return {
        int(key): int((row[0] - key) * 4)
        for keys, rows in batches
        for key, row in zip(keys, rows, strict=True)
    }


FIRST = dict.fromkeys(KEYS.tolist(), 1)
#: The first hundred were written again, and the last ten deleted.
HEAD = {key: 2 if key < 1100 else 1 for key in KEYS[:-10].tolist()}


@pytest.fixture
def path(tmp_path):
    with recore.open(tmp_path / "old") as store:
        write(store.create_table("t", WIDTH), KEYS, 1)
        store.checkpoint(name="first", metadata={"step": 1})
        write(store.table("t"), KEYS[:100], 2)
        store.table("t").delete(KEYS[-10:])
    return tmp_path / "old"


@pytest.mark.parametrize("offset", [0, 7, 30, RECORD - 1])
def test_one_flipped_bit_in_a_record_loses_nothing(path, offset):
    file, start = record_of(path, 1200)
    change(file, start + offset, 0x10)
    with pytest.raises(recore.DamagedError, match="recore repair"):
        recore.open(path)
    assert [(it["checkpoint"], it["corrected"]) for it in repair(path)["tables"]] == [
        (1, [1200]),
        (2, [1200]),
    ]
    new = path.with_name("new")
    assert (versions(new), versions(new, "first")) == (HEAD, FIRST)
    assert recore.open(new, read_only=True).checkpoints()[0].metadata == {"step": 1}


def test_lost_rows_and_older_ones_are_listed(path):
    for key in (1050, 1200):
        file, start = record_of(path, key)
        change(file, start + 20, 0xFF, 0xFF)
    head = repair(path)["tables"][-1]
    assert (head["older"], head["lost"], head["unknown"]) == ({"1050": 1}, [1200], 0)
    assert versions(path.with_name("new")) == {key: v for key, v in (HEAD | {1050: 1}).items() if key != 1200}
    told = command("repair", path, "--to", path.with_name("again"))
    assert "1 row taken from an older checkpoint: 1050 (checkpoint 1)" in told and "1 row lost: 1200" in told


def test_a_key_that_damage_has_made_a_deleted_one_is_not_believed(path):
    file, start = record_of(path, 1050)
    change(file, start, *int(1050 ^ KEYS[-1]).to_bytes(2, "little"))
    [head] = repair(path)["tables"]
    assert (head["older"], head["unknown"], head["missing"]) == ({}, 1, [1050, *KEYS[-10:]])


def test_no_row_is_taken_from_a_checkpoint_that_the_store_went_back_from(path):
    with recore.open(path, checkpoint="first", keep=5) as store:
        write(store.table("t"), [1050], 3)
    file, start = record_of(path, 1050)
    change(file, start + 20, 0xFF, 0xFF)
    assert repair(path)["tables"][0]["older"] == {"1050": 1}


@pytest.mark.parametrize("harm", ["removed", "zeroed", "emptied"])
def test_rows_whose_keys_are_gone_are_not_guessed(path, harm):
    file = record_of(path, 1000)[0]
    file.unlink() if harm == "removed" else file.write_bytes(bytes(100 * RECORD * (harm == "zeroed")))
    [head] = repair(path)["tables"]
    assert (head["unknown"], head["missing"]) == (100, [*KEYS[:100], *KEYS[-10:]])
    assert versions(path.with_name("new")) == dict.fromkeys(KEYS[100:-10].tolist(), 1)
    shutil.rmtree(path.with_name("new"))
    assert len(repair(path, "--restore-missing")["tables"][0]["older"]) == 110
    assert versions(path.with_name("new")) == FIRST


@pytest.mark.parametrize("name", ["catalog", "*.manifest"])
@pytest.mark.parametrize("offset", [0, 8, 13, 16, 100, -1])
def test_one_flipped_bit_in_a_catalog_or_manifest_loses_nothing(path, name, offset):
    for file in path.glob(name):
        change(file, offset, 1)
    assert (versions(path), versions(path, "first")) == (HEAD, FIRST)
    assert "flipped bit" in command("verify", path, status=1)
    recore.open(path).close()
    command("verify", path)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"?" * 500)])
def test_a_lost_catalog_loses_nothing(path, harm):
    harm(path / "catalog")
    with pytest.raises(recore.DamagedError, match="recore repair"):
        recore.open(path)
    assert repair(path)["catalog_is_lost"]
    assert (versions(path.with_name("new")), versions(path.with_name("new"), "first")) == (HEAD, FIRST)


@pytest.mark.parametrize("has_catalog", [True, False])
def test_a_lost_head_is_not_passed_off_as_current(path, has_catalog):
    max(path.glob("*.manifest")).write_bytes(b"")
    has_catalog or (path / "catalog").unlink()
    assert "ALL its rows" in command("repair", path, "--to", path.with_name("new"))
    assert versions(path.with_name("new")) == FIRST
    min(path.glob("*.manifest")).write_bytes(b"")
    assert "no manifest" in command("repair", path, "--to", path.with_name("none"), status=1)


def test_bytes_after_a_manifest_cost_nothing(path):
    with max(path.glob("*.manifest")).open("ab") as file:
        file.write(bytes(100))
    assert repair(path)["head"] == 2 and versions(path.with_name("new")) == HEAD


def test_repair_overwrites_no_store(path):
    (path / "catalog").unlink()
    before = files(path)
    assert "already holds a store" in command("repair", path, "--to", path, status=1)
    assert files(path) == before


@pytest.mark.parametrize("then", ["checkpoint", "compact", "close"])
@pytest.mark.parametrize("meet", ["copy", "rollback", "verify", "copy, and roll back to the head"])
def test_a_writer_saves_anew_a_row_whose_record_it_has_found_damaged(path, tmp_path, meet, then):
    with recore.open(path) as store:
        if meet == "rollback":
            store.table("t").delete(KEYS[110:-10])
            write(store.table("t"), KEYS[110:-10], 1)
            store.table("t").delete([1105])
            write(store.table("t"), [1105], 1)
        file, start = record_of(path, 1200)
        change(file, start + 20, 0xFF)
        if meet == "verify":
            command("verify", path, status=1)
        else:
            with pytest.raises(recore.DamagedError):
                store.rollback("first") if meet == "rollback" else store.copy_checkpoint(tmp_path / "copy")
        if "head" in meet:
            store.rollback(store.current_checkpoint())
        getattr(store, then)()
        assert then == "close" or versions(path) == HEAD
    assert versions(path) == HEAD


@pytest.mark.parametrize("name", ["catalog", "*.manifest", "*.segment"])
def test_closing_puts_back_files_that_have_gone(path, name):
    with recore.open(path) as store:
        head = store.current_checkpoint()
        for file in path.glob(name):
            file.unlink()
    assert versions(path) == HEAD and recore.open(path, read_only=True).current_checkpoint() == head


@pytest.mark.parametrize("harm", ["record", "catalog"])
def test_a_repaired_shard_takes_the_damaged_ones_place(tmp_path, harm):
    paths = [tmp_path / "a", tmp_path / "b", tmp_path / "c"]
    servers = [recore.serve(path=it) for it in paths]
    with recore.connect([it.address for it in servers]) as store:
        write(store.create_table("t", WIDTH), KEYS, 1)
        store.checkpoint()
        write(store.table("t"), KEYS[:100], 2)
    for server in servers:
        server.close()
    if harm == "record":
        change(min(paths[1].glob("*.segment")), 20, 4)
        repair(paths[1])
    else:
        (paths[1] / "catalog").unlink()
        assert "--shard-of" in command("repair", paths[1], "--to", tmp_path / "new", status=1)
        repair(paths[1], "--shard-of", paths[2])
    servers = [recore.serve(path=it) for it in (paths[0], tmp_path / "new", paths[2])]
    with recore.connect([it.address for it in servers], recover=harm == "catalog") as store:
        assert ((store.table("t").read(KEYS)[:, 0] - KEYS) * 4).tolist() == [2] * 100 + [1] * 200
