"""Frozen files, from every kind of source, and under every kind of harm."""

import json
import os
import shutil
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import recore
from numpy.testing import assert_allclose, assert_array_equal

FIXTURE = Path(__file__).with_name("formats") / "v1.recore"
KEYS = np.concatenate([np.arange(0, 3000, 2), np.arange(1, 3001) * 0x123456789ABCD, [-1]])


def train(store, rows_of):
    table = store.create_table("t", 8, recore.Adagrad(0.5), recore.Normal(seed=1), dense_keys=3000)
    table.update(KEYS, rows_of(KEYS, 8))
    store.create_table("other", 2, dtype="f16").write([7], [[1, 2]])
    return table


def assert_same(frozen, table):
    probes = np.concatenate([KEYS, KEYS + 1])
    assert len(frozen) == len(table) and frozen.state_width == 0
    np.testing.assert_equal(frozen.read(probes, found=True), table.read(probes, found=True))


@pytest.fixture
def table(rows_of):
    with recore.open("s") as store:
        yield train(store, rows_of)


@pytest.mark.everywhere
def test_an_open_store_gives_its_rows_as_they_are(store, rows_of):
    table = train(store, rows_of)
    assert recore.freeze(store, "f") == len(KEYS) + 1
    with recore.open("f") as frozen:
        assert frozen.tables() == ["other", "t"] and frozen.table("other").dtype == "f16"
        assert_same(frozen.table("t"), table)
        assert_array_equal(
            np.sort(np.concatenate([keys for keys, _ in frozen.table("t").scan()])), np.sort(KEYS)
        )


def test_a_directory_gives_a_checkpoint(table, command):
    first, before = table.store.checkpoint(name="first", metadata={"step": 1}), table.read(KEYS)
    table.delete(KEYS[:5])
    table.store.checkpoint()
    assert f"Froze {len(KEYS) - 5} rows of checkpoint 2" in command("freeze s head --table t")
    assert "--force" in command("freeze s head", status=1)
    assert_same(recore.open("head").table("t"), table)
    for source in ("s", table.store):
        recore.freeze(source, "early", checkpoint=first)
        assert_array_equal(recore.open("early").table("t").read(KEYS), before)
    assert recore.open("early").stats()["frozen"]["checkpoint"]["metadata"] == {"step": 1}
    assert [it["rows"] for it in json.loads(command("inspect early --json"))["tables"]] == [1, len(KEYS)]
    assert command("inspect early").splitlines()[-1].split()[3] == "none"


def test_a_checkpoint_that_is_being_written_is_awaited(table):
    table.store.checkpoint(name="best")
    table.write(np.arange(200_000), np.ones((200_000, 8), np.float32))
    table.store.checkpoint(wait=False, name="best")
    assert recore.freeze(table, "f", checkpoint="best") == len(table)


def test_servers_give_their_rows_or_a_checkpoint(rows_of, command):
    with ExitStack() as stack:
        addresses = [stack.enter_context(recore.serve(path=f"shard{at}")).address for at in range(3)]
        table = train(stack.enter_context(recore.connect(addresses)), rows_of)
        table.store.checkpoint()
        before = table.read(KEYS)
        table.update(KEYS, rows_of(KEYS, 8))
        command("freeze", ",".join(addresses), "now")
        assert_same(recore.open("now").table("t"), table)
        recore.freeze(addresses, "then", checkpoint=1)
        assert_array_equal(recore.open("then").table("t").read(KEYS), before)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "int8"])
def test_rows_are_rounded_as_a_table_of_that_type_would(table, dtype):
    recore.freeze(table, "f", dtype)
    recore.freeze("f", "again")
    wanted = recore.open().create_table("t", 8, init=table.init, dtype=dtype)
    wanted.write(KEYS, table.read(KEYS))
    for name in ("f", "again"):
        assert_same(recore.open(name).table("t"), wanted)


@pytest.mark.parametrize("width", [1, 1024])
def test_a_row_takes_at_most_14_bytes_more_than_its_values(width):
    table, count = recore.open().create_table("t", width), 30_000
    table.write(np.arange(count) << 20, np.ones((count, width), np.float32))
    recore.freeze(table, "f")
    assert 0 < os.path.getsize("f") - count * width * 4 <= 14 * count


def test_the_rows_that_were_trained_most_come_first():
    table = recore.open().create_table("t", 1, recore.RowWiseAdagrad(1e-9))
    table.write(KEYS, np.arange(len(KEYS))[:, None] + 1)
    for hot in ([40], [40, 4000], [40, 4000, 9]):
        table.update(KEYS[hot], np.ones((len(hot), 1)))
    recore.freeze(table, "f")
    assert_allclose(np.fromfile("f", np.float32, 3, offset=4096), [41, 4001, 10])


def test_refusals_leave_the_old_file(table):
    recore.freeze(table, "f")
    before = Path("f").read_bytes()
    table.write([1], np.full((1, 8), np.nan))
    for options, words in [
        ({"dtype": "int8"}, "NaN"),
        ({"tables": ["u"]}, "no table"),
        ({"tables": []}, "no table"),
    ]:
        with pytest.raises(recore.Error, match=words):
            recore.freeze(table.store, "f", **options)
    with pytest.raises(recore.Error, match="not a regular file"):
        recore.freeze(table, "s")
    with pytest.raises(recore.InvalidArgumentError, match='no option "memory"'):
        recore.open("f", memory="1GiB")
    frozen = recore.open("f")
    for change in (
        lambda: frozen.table("t").delete([0]),
        lambda: frozen.drop_table("t"),
        frozen.table("t").clear,
    ):
        with pytest.raises(recore.ReadOnlyError, match="frozen file"):
            change()
    assert sorted(os.listdir()) == ["f", "s"] and Path("f").read_bytes() == before
    Path("text").write_text("hello")
    with pytest.raises(recore.DamagedError, match="is no frozen file"):
        recore.open("text")


def test_only_the_damaged_block_is_lost_and_opening_reads_none(table, command):
    recore.freeze(table, "f", tables=["t"])
    assert "No damage" in command("verify f")
    damaged = bytearray(Path("f").read_bytes())
    damaged[4096] ^= 1
    Path("g").write_bytes(damaged)
    frozen = recore.open("g").table("t")
    assert_array_equal(frozen.read(KEYS[128:]), table.read(KEYS[128:]))
    with pytest.raises(recore.DamagedError, match="g is damaged: the block at byte 4096"):
        frozen.read(KEYS[:1])
    for line in ("verify g", "copy g h", "export g t t.parquet", "freeze g h"):
        assert "byte 4096" in command(line, status=1)


@pytest.fixture
def served(table):
    """A file that may be written to, all of whose blocks have been checked."""
    recore.freeze(table, "f")
    os.chmod("f", 0o644)
    os.utime("f", (1, 1))
    frozen = recore.open("f").table("t")
    assert_same(frozen, table)
    return frozen


def test_renaming_or_replacing_an_open_file_changes_nothing(table, served):
    os.rename("f", "g")
    assert_same(served, table)
    before = table.read(KEYS)
    table.clear()
    recore.freeze(table, "g")
    assert_array_equal(served.read(KEYS), before)


@pytest.mark.parametrize("harm", ["truncate", "scribble", "copy"])
def test_a_file_that_is_overwritten_while_open_is_an_error(table, served, harm):
    if harm == "truncate":
        os.truncate("f", 0)
    elif harm == "copy":
        recore.freeze(table, "g")
        shutil.copyfile("g", "f")
    else:
        with open("f", "r+b") as file:
            file.seek(5000)
            file.write(b"harm")
    for _ in range(2):
        with pytest.raises(recore.DamagedError, match="overwritten"):
            served.read(KEYS)


def test_reads_that_overlap_an_overwrite_are_right_or_fail(table, served):
    wanted, whole, wrong, done = table.read(KEYS), Path("f").read_bytes(), [], threading.Event()

    def read():
        frozen = served
        while not done.is_set():
            try:
                wrong.append(not np.array_equal(frozen.read(KEYS), wanted))
            except (recore.DamagedError, recore.DiskError):
                try:
                    frozen = recore.open("f").table("t")
                except (recore.DamagedError, recore.DiskError):
                    continue

    (reader := threading.Thread(target=read)).start()
    for _ in range(100):
        Path("f").write_bytes(whole)
        done.wait(0.003)
    done.set()
    reader.join()
    assert wrong and not any(wrong)


def test_another_mappings_bus_error_still_ends_the_process(served, python):
    Path("other").write_bytes(bytes(8192))
    script = "import mmap, os, recore; store = recore.open('f'); file = open('other', 'r+b')\n"
    script += "other = mmap.mmap(file.fileno(), 0); file.truncate(0); other[5000]"
    assert python(script).returncode == -signal.SIGBUS


def test_its_pages_are_the_files_own(table, served):
    lines = Path("/proc/self/maps").read_text().splitlines()
    assert [line.split()[1] for line in lines if line.endswith(os.path.abspath("f"))] == ["r--s"]
    served.store.close()
    assert os.path.abspath("f") not in Path("/proc/self/maps").read_text()


def fixture_store():
    store, keys = recore.open(), np.concatenate([np.arange(0, 90, 3), -np.arange(1, 300) * 0x1234567890ABC])
    for dtype in ("f32", "f16", "bf16", "int8"):
        table = store.create_table(
            dtype, 3, init=recore.Uniform(), dtype=dtype, dense_keys=100 * (dtype != "f16")
        )
        table.write(keys, (keys[:, None] % [251, 13, 7]) / 8)
    return store, np.concatenate([keys, keys + 1])


def test_a_file_of_each_format_reads_as_it_did():
    (store, keys), frozen = fixture_store(), recore.open(FIXTURE)
    assert frozen.tables() == store.tables()
    for name in store.tables():
        assert_array_equal(frozen.table(name).read(keys), store.table(name).read(keys))
    recore.freeze(store, "f")
    assert Path("f").read_bytes()[:12] == FIXTURE.read_bytes()[:12], "each format version needs a fixture"


if __name__ == "__main__" and not FIXTURE.exists():
    recore.freeze(fixture_store()[0], FIXTURE)
