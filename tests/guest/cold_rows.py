"""A table whose rows are nearly all cold, and where they lie on their device."""

import fcntl
import struct

import numpy as np
import recore

WIDTH, RECORD_BYTES, MEMORY = 250, 8 + 4 * 250 + 4, "1MiB"
KEYS = np.arange(8000) * 7919
ROWS = np.random.default_rng(0).random((len(KEYS), WIDTH), np.float32)
FS_IOC_FIEMAP = 0xC020660B


def filled(store):
    table = store.create_table("t", WIDTH, recore.SGD(1))
    for part in np.array_split(np.arange(len(KEYS)), 20):
        table.write(KEYS[part], ROWS[part])
    return table


def check(table, rows=ROWS):
    assert np.array_equal(table.read(KEYS), rows)


def train_and_reopen(path, **options):
    """Reads from segments that are growing, sealed and compacted, as a writer and as a reader."""
    rows, rng = ROWS.copy(), np.random.default_rng(1)
    with recore.open(path, memory=MEMORY, **options) as store:
        table = filled(store)
        for step in range(30):
            part = rng.choice(len(KEYS), 300, replace=False)
            table.update(KEYS[part], np.ones((300, WIDTH)))
            rows[part] -= 1
            if step % 10 == 9:
                check(table, rows)
                store.checkpoint()
                store.compact()
        check(table, rows)
    with recore.open(path, memory=MEMORY, read_only=True, **options) as store:
        check(store.table("t"), rows)
        assert store.stats()["misses"] >= len(KEYS) and store.stats()["fallbacks"] == []
        return store.stats()["io"]


def extents(file):
    """Each one's offset in the file, offset on the device, and length."""
    query = bytearray(struct.pack("QQIIII", 0, 2**62, 0, 0, 100, 0) + bytes(100 * 56))
    with open(file, "rb") as opened:
        fcntl.ioctl(opened, FS_IOC_FIEMAP, query)
    return [struct.unpack_from("QQQ", query, 32 + 56 * at) for at in range(query[20])]


def unreadable(table, cause):
    """The positions of the keys that raise `DiskError`. All others must read as they were written."""

    def search(part):
        try:
            assert np.array_equal(table.read(KEYS[part]), ROWS[part])
            return []
        except recore.DiskError as error:
            assert f".segment: {cause}" in str(error)
        return (
            list(part) if len(part) == 1 else [at for half in np.array_split(part, 2) for at in search(half)]
        )

    return [at for part in np.array_split(np.arange(len(KEYS)), 40) for at in search(part)]
