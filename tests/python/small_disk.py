"""Stores on a real disk of 32 MiB. `test_full_disk.py` mounts one, and runs each function here on it."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import recore

WIDTH, RECORD = 64, 8 + 4 * 64 + 4
SIZE = 32 << 20


def rows(keys, version=0):
    return np.add.outer(np.asarray(keys) + version / 4, np.zeros(WIDTH)).astype(np.float32)


def write(table, keys, version=0):
    for part in np.array_split(keys, 1 + len(keys) // 2000):
        table.write(part, rows(part, version))


def free(disk):
    found = os.statvfs(disk)
    return found.f_bavail * found.f_frsize


def take_the_rest(disk):
    with contextlib.suppress(OSError), open(disk / "foreign", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def assert_holds(path, keys, version=0, checkpoint=None):
    with recore.open(path, read_only=True, checkpoint=checkpoint) as store:
        table = store.table("t")
        assert len(table) == len(keys) and np.array_equal(table.read(keys), rows(keys, version))


def fill(store):
    """Gives the table, and the keys that it took before the disk refused."""
    table = store.create_table("t", WIDTH)
    with pytest.raises(recore.DiskError):
        for start in range(0, SIZE, 3000):
            write(table, np.arange(start, start + 3000))
            store.checkpoint()
    return table, np.arange(len(table))


def compaction_works_in_the_space_that_it_has(disk, share, deleted, **options):
    keys = np.arange(int(share * SIZE / RECORD))
    goes = np.random.default_rng(0).random(len(keys)) < deleted
    with recore.open(disk / "s", **options) as store:
        write(store.create_table("t", WIDTH), keys)
        first = store.checkpoint()
        store.table("t").delete(keys[goes])
        store.compact()
        if first in store.checkpoints():
            assert_holds(disk / "s", keys, checkpoint=first)
        store.checkpoint()
        take_the_rest(disk)
        store.compact()
        assert store.stats()["disk_bytes"] < (~goes).sum() * RECORD + 50_000
        (disk / "foreign").unlink()
        write(store.table("t"), keys[goes][:500])
    assert_holds(disk / "s", np.concatenate([keys[~goes], keys[goes][:500]]))


def deleting_gives_space_back(disk, how, **options):
    with recore.open(disk / "s", **options) as store:
        table, keys = fill(store)
        take_the_rest(disk)
        stays = {"evenly": keys % 4 == 0, "oldest": keys >= len(keys) * 3 // 4, "table": keys < 0}[how]
        store.drop_table("t") if how == "table" else table.delete(keys[~stays])
        store.checkpoint()
        store.checkpoint()
        store.compact()
        assert free(disk) > SIZE // 2
        new = np.arange(10**6, 10**6 + 50_000)
        write(store.create_table("t", WIDTH, exist_ok=True), new)
    assert_holds(disk / "s", np.concatenate([keys[stays], new]))


def writes_go_on_once_cold_rows_are_deleted(disk, **options):
    with recore.open(disk / "s", memory="6MiB", **options) as store:
        table = store.create_table("t", WIDTH)
        with pytest.raises(recore.DiskError):
            write(table, np.arange(SIZE // RECORD * 2))
        keys = np.arange(len(table))
        table.delete(keys[keys % 4 > 0])
        new = np.arange(10**6, 10**6 + 50_000)
        write(table, new)
    assert_holds(disk / "s", np.concatenate([keys[::4], new]))


def the_head_makes_way_when_asked(disk):
    keys = np.arange(int(0.7 * SIZE / RECORD))
    with recore.open(disk / "s") as store:
        write(store.create_table("t", WIDTH), keys)
        head = store.checkpoint()
        with pytest.raises(recore.InvalidArgumentError, match="take another first"):
            store.drop_checkpoint(head)
        write(store.table("t"), keys, version=1)
        with pytest.raises(recore.DiskError, match="drop the head"):
            store.checkpoint()
        assert_holds(disk / "s", keys)
        with recore.open(disk / "s", read_only=True), pytest.raises(recore.DiskError, match="readers"):
            store.drop_checkpoint(head)
        store.drop_checkpoint(head)
        assert len(store.checkpoints()) == 1 and not store.stats()["changed"]
    assert_holds(disk / "s", keys, version=1)


def a_reader_neither_blocks_compaction_nor_makes_it_take_space(disk, follow):
    keys = np.arange(int(0.85 * SIZE / RECORD))
    with recore.open(disk / "s", keep=1) as store:
        write(store.create_table("t", WIDTH), keys)
        store.checkpoint()
        store.table("t").delete(keys[::2])
        store.checkpoint()
        with recore.open(disk / "s", read_only=True, memory="4MiB", follow=follow) as reader:
            before = free(disk)
            store.compact()
            assert free(disk) > (before + SIZE // 4 if follow else before - (2 << 20))
            assert np.array_equal(reader.table("t").read(keys[1::2]), rows(keys[1::2]))


def the_command_frees_a_closed_store(disk):
    store = recore.open(disk / "s", keep=100)
    table, keys = fill(store)
    table.delete(keys[keys % 4 > 0])
    store.close()
    take_the_rest(disk)
    command = [Path(sys.executable).with_name("recore"), "compact", disk / "s", "--keep", "1"]
    subprocess.run(command, check=True)
    assert free(disk) > SIZE // 2
    assert_holds(disk / "s", keys[::4])


def servers_give_space_back(disk):
    """Each has a disk of its own, or one could take the space that the other frees."""
    disks = [disk / "a", disk / "b"]
    for own in disks:
        own.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={SIZE // 2}", "none", own], check=True)
    with recore.serve(path=disks[0] / "s") as a, recore.serve(path=disks[1] / "s") as b:
        store = recore.connect([a.address, b.address])
        table, keys = fill(store)
        for own in disks:
            take_the_rest(own)
        table.delete(keys[keys % 4 > 0])
        store.checkpoint()
        store.checkpoint()
        store.compact()
        assert sum(map(free, disks)) > SIZE // 2 and np.array_equal(table.read(keys[::4]), rows(keys[::4]))


def expired_rows_go_while_the_index_cannot_be_written(disk):
    with recore.open(disk / "s", memory="1MiB", index="ssd") as store:
        table = store.create_table("t", WIDTH, ttl_steps=2)
        write(table, np.arange(20_000))
        table.update([0], rows([0]))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, -1))
        table.update([0], rows([0]))
        assert len(table) == 1 and not table.contains(np.arange(1, 20_000)).any()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
