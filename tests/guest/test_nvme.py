"""NVMe passthrough, on QEMU's drive."""

import fcntl
import os
import struct
import subprocess
from pathlib import Path

import pytest
import recore
from cold_rows import KEYS, MEMORY, RECORD_BYTES, check, extents, filled, train_and_reopen, unreadable

BLKRRPART, EXT4_IOC_MOVE_EXT = 0x125F, 0xC028660F


def namespace(number):
    return next(
        f"/dev/{it.parent.name}"
        for it in Path("/sys/block").glob("nvme*/nsid")
        if int(it.read_text()) == number
    )


@pytest.fixture
def partition():
    """It starts 3 MiB into its namespace."""
    with open(namespace(1), "r+b", buffering=0) as disk:
        disk.write(bytes(446) + struct.pack("<4xB3xII", 0x83, 3 * 2048, 250 * 2048) + bytes(48) + b"\x55\xaa")
        os.fsync(disk.fileno())
        fcntl.ioctl(disk, BLKRRPART)
    return namespace(1) + "p1"


def ordinary_reads():
    """The bytes that file systems have read from disks for this process. Commands are not counted."""
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_rows_are_read_by_commands(mount, partition, kind):
    path = mount(partition if kind == "ext4" else namespace(2), kind) / "store"
    assert train_and_reopen(path, io="nvme") == "nvme"
    read = {}
    for io in ("auto", "nvme"):
        with recore.open(path, memory=MEMORY, io=io) as store:
            before = ordinary_reads()
            store.table("t").read(KEYS)
            read[io] = ordinary_reads() - before
    assert read["auto"] >= len(KEYS) * RECORD_BYTES > 50 * read["nvme"]


@pytest.mark.parametrize("reflink", ["always", "never"])
def test_a_store_that_has_just_been_copied_is_read_by_commands(mount, reflink):
    folder = mount(namespace(2), "xfs")
    with recore.open(folder / "store") as store:
        filled(store)
    subprocess.run(["cp", "-r", f"--reflink={reflink}", folder / "store", folder / "copy"], check=True)
    with recore.open(folder / "copy", memory=MEMORY, io="nvme") as store:
        before = ordinary_reads()
        check(store.table("t"))
        assert ordinary_reads() - before < len(KEYS) * RECORD_BYTES / 50


def test_a_server_reads_by_commands(mount, partition):
    with recore.serve(path=mount(partition) / "shard", memory=MEMORY, io="nvme") as server:
        check(filled(store := recore.connect(server.address)))
        assert store.stats()["io"] == "nvme"


def test_blocks_that_move_and_are_overwritten_give_no_wrong_row(mount, partition):
    folder = mount(partition)
    with recore.open(folder / "store", memory=MEMORY, io="nvme") as store:
        table = filled(store)
        store.checkpoint()
        check(table)
        for file in folder.glob("store/*.segment"):
            before, blocks = extents(file), -(-file.stat().st_size // 4096)
            # As e4defrag does: the donor gets the old blocks.
            with open(file, "r+b") as moved, open(folder / file.name, "w+b", buffering=0) as donor:
                os.posix_fallocate(donor.fileno(), 0, blocks * 4096)
                fcntl.ioctl(
                    moved, EXT4_IOC_MOVE_EXT, struct.pack("IIQQQQ", 0, donor.fileno(), 0, 0, blocks, 0)
                )
                donor.write(b"\x3f" * blocks * 4096)
                os.sync()
            assert extents(file)[0][1] != before[0][1] == extents(folder / file.name)[0][1]
        check(table)
        before = ordinary_reads()
        check(table)
        assert ordinary_reads() - before < len(KEYS) * RECORD_BYTES / 50
        store.checkpoint()


def test_a_media_error_fails_only_the_rows_on_that_sector(mount):
    folder = mount(namespace(3))
    store = recore.open(folder / "store", memory=MEMORY, io="nvme")
    table = filled(store)
    store.checkpoint()
    bad = [(mebibyte * 2048 + 777) * 512 for mebibyte in range(9, 62, 2)]
    held = [it for file in folder.glob("store/*.segment") for it in extents(file)]
    covered = sum(start <= offset < start + length for offset in bad for _, start, length in held)
    assert 0 < len(unreadable(table, "the disk reports a media error")) <= 2 * covered
    assert "NVMe status 0x281" in store.stats()["fallbacks"][0]
    store.close(save=False)


def test_it_is_refused_where_the_blocks_cannot_be_located(mount, partition, tmp_path):
    for folder, words in [
        (tmp_path, "on vda, which is no NVMe namespace"),
        (Path("/dev/shm"), "not on ext4 or XFS"),
        (mount(namespace(4)), "metadata in each block"),
        (mount(partition, options="data=journal", journal=True), "refuses O_DIRECT"),
    ]:
        with pytest.raises(recore.UnavailableError, match=words):
            recore.open(folder / "store", memory=MEMORY, io="nvme")


@pytest.mark.parametrize(("other", "words"), [(None, "cannot open /dev/ng"), (2, "is not the device of")])
def test_it_is_refused_without_the_namespaces_own_device(mount, partition, other, words):
    device, folder = Path(namespace(1).replace("nvme", "ng")), mount(partition)
    kept = device.rename("/dev/kept")
    try:
        if other:
            device.symlink_to(namespace(other).replace("nvme", "ng"))
        with pytest.raises(recore.UnavailableError, match=words):
            recore.open(folder / "store", memory=MEMORY, io="nvme")
    finally:
        kept.rename(device)
