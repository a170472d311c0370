"""What each format version stored still opens whole, and trains on to the same bits.

For a new version, run this file to write its fixtures. An old fixture is never written again.
"""

import json
import shutil
import struct
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
import recore
import trainee

FIXTURES = Path(__file__).parent / "formats"
SIZE = 12


def make_other_tables(store):
    store.create_table("serving", 3, dtype="int8").write([-1, 0], [[1, 2, 4], [-1, 0.3, 0]])
    configured = store.create_table("configured", 2)
    for optimizer in (recore.SGD(0.5, momentum=0.5), recore.RMSprop(momentum=0.5, centered=True)):
        configured.configure(optimizer=optimizer)
        configured.update([-1, 0], [[1, 2], [3, 4]])


def digest(store):
    others = [store.table(name) for name in store.tables() if name not in trainee.TABLES]
    return trainee.digest([*trainee.tables_of(store), *others])


def record(store):
    """The digests of each checkpoint, and of a few more steps from it."""
    digests = {}
    for checkpoint in store.checkpoints():
        store.rollback(checkpoint)
        tables = trainee.tables_of(store)
        before = digest(store)
        for number in range(100, 112):
            trainee.step(tables, number, SIZE)
        digests[str(checkpoint.id)] = [checkpoint.name, checkpoint.metadata, before, trainee.digest(tables)]
    return digests


def write_fixture(path):
    with recore.open(path) as store:
        tables = trainee.tables_of(store)
        make_other_tables(store)
        for number in range(12):
            trainee.step(tables, number, SIZE)
            if number % 4 == 3:
                store.checkpoint(name="early" if number == 3 else None, metadata={"step": number})
        (path / "digests.json").write_text(json.dumps(record(store), indent=1) + "\n")
        store.rollback(store.checkpoints()[-1])
    (path / "reserve").unlink()


@pytest.mark.parametrize("options", [{}, {"memory": 2000}, {"memory": 2000, "index": "ssd"}])
@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("v*")), ids=lambda path: path.name)
def test_a_fixture_opens_whole(tmp_path, fixture, options):
    with recore.open(shutil.copytree(fixture, tmp_path / "store"), create=False, **options) as store:
        assert record(store) == json.loads((fixture / "digests.json").read_text())


@contextmanager
def served(paths):
    with ExitStack() as stack:
        servers = [stack.enter_context(recore.serve(path=path)) for path in paths]
        yield stack.enter_context(recore.connect([server.address for server in servers]))


def record_shards(store):
    """As `record`, after the digest of the store as it opens."""
    return {"opened": digest(store), **record(store)}


def write_shards_fixture(path):
    """Two shards, with a named checkpoint and then what each saved as it stopped."""
    with served([path / "0", path / "1"]) as store:
        tables = trainee.tables_of(store)
        make_other_tables(store)
        for number in range(8):
            trainee.step(tables, number, SIZE)
            if number == 3:
                store.checkpoint(name="early", metadata={"step": number})
    for reserve in path.glob("*/reserve"):
        reserve.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(path, Path(scratch) / "copy")
        with served([copy / "0", copy / "1"]) as store:
            (path / "digests.json").write_text(json.dumps(record_shards(store), indent=1) + "\n")


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("shards-*")), ids=lambda path: path.name)
def test_a_fixture_of_shards_is_served_and_dealt_whole(tmp_path, fixture):
    copy = shutil.copytree(fixture, tmp_path / "store")
    sources, wanted = [copy / "0", copy / "1"], json.loads((fixture / "digests.json").read_text())
    recore.reshard(sources, tmp_path / "one")
    with recore.open(tmp_path / "one") as store:
        assert record_shards(store)["opened"] == wanted["opened"]
    recore.reshard(sources, three := [tmp_path / name for name in "abc"], "early")
    with served(three) as store:
        assert store.current_checkpoint().name == "early"
        assert record(store).items() >= {it: wanted[it] for it in wanted if it.isdigit()}.items()
    with served(sources) as store:
        assert record_shards(store) == wanted


def write_logs_fixture(path):
    """Two shards that stopped without saving: a checkpoint, and then logs with each kind of mutation."""
    servers = [recore.serve(path=path / shard) for shard in "01"]
    with recore.connect([server.address for server in servers]) as store:
        tables = trainee.tables_of(store)
        trainee.step(tables, 0, SIZE)
        store.checkpoint()
        make_other_tables(store)
        for number in range(1, 4):
            trainee.step(tables, number, SIZE)
        tables[0].update([1, 2, 3], np.ones((2, 64)), [0, 2, 3], [0.5, 2, 1])
        tables[1].steps += 2
        skipping = store.create_table("skipping", 1, nonfinite="skip")
        skipping.update([1], [[np.nan]])
        skipping.clear()
        store.create_table("dropped", 1)
        store.drop_table("dropped")
        (path / "digests.json").write_text(json.dumps({"opened": digest(store)}, indent=1) + "\n")
    for server in servers:
        server.close(save=False)
    for reserve in path.glob("*/reserve"):
        reserve.unlink()
    for log in path.glob("*/*.log"):
        log.write_bytes(log.read_bytes().rstrip(b"\0") + bytes(64))


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("logs-*")), ids=lambda path: path.name)
def test_a_fixture_of_logs_is_replayed_whole(tmp_path, fixture):
    copy = shutil.copytree(fixture, tmp_path / "store")
    with served([copy / "0", copy / "1"]) as store:
        assert all(shard["log"]["mutations"] > 15 for shard in store.stats()["shards"])
        assert {"opened": digest(store)} == json.loads((fixture / "digests.json").read_text())


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def unwrap(path):
    data = path.read_bytes()
    mark, version, checksum, length, attached = struct.unpack_from("<8sIIQQ", data)
    assert (mark, checksum, len(data)) == (
        b"\x89recore\n",
        crc32c(data[:12] + bytes(4) + data[16:]),
        32 + length + attached,
    )
    assert (FIXTURES / f"v{version}").is_dir(), "each format version needs a fixture"
    return json.loads(data[32 : 32 + length])


def test_the_bytes_are_as_the_manual_says(tmp_path):
    with recore.open(tmp_path) as store:
        table = store.create_table("t", 2, recore.RowWiseAdagrad(), dtype="f16", ttl_steps=5, max_rows=5)
        table.steps = 3
        table.write([-2], [[1, 2]], state=[[7]])
    [checkpoint] = unwrap(tmp_path / "catalog")["checkpoints"]
    [segment] = unwrap(tmp_path / f"{checkpoint['manifest']:08}.manifest")["tables"][0]["rows"]
    content = struct.pack("<qQQ", -2, 3, 1) + np.float16([1, 2]).tobytes() + struct.pack("<f", 7)
    wanted = content + struct.pack("<I", crc32c(content) ^ segment["salt"])
    assert (tmp_path / f"{segment['file']:08}.segment").read_bytes() == wanted


if __name__ == "__main__":
    for prefix, write in {
        "": write_fixture,
        "shards-": write_shards_fixture,
        "logs-": write_logs_fixture,
    }.items():
        if not (FIXTURES / (name := prefix + sys.argv[1])).exists():
            write(FIXTURES / name)
