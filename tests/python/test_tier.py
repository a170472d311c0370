"""Rows beyond the memory budget: equal results, which rows stay, disk use, and refusals by the system."""

import ctypes
import os
import platform
import tempfile
import time

import numpy as np
import pytest
import recore

WIDTH = 64
#: What the budget is charged for a row in memory that has no optimizer state.
ROW_BYTES = 4 * WIDTH + 45


@pytest.fixture(params=["memory", "ssd"])
def index(request):
    return request.param


def fill(table, count):
    for keys in np.array_split(np.arange(count), count // 2000 + 1):
        table.write(keys, np.repeat(keys[:, None] % 1000, table.width, axis=1))
    return table


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def misses(store, work):
    before = store.stats()["misses"]
    work()
    return store.stats()["misses"] - before


def test_one_call_may_name_more_rows_than_there_is_room_for(tmp_path, index, rows_of):
    keys = np.arange(1000) * 2**40
    with recore.open(tmp_path, memory=128 * ROW_BYTES, index=index) as store:
        table = store.create_table("t", WIDTH, recore.SGD(lr=1))
        table.write(keys, rows_of(keys, WIDTH))
        table.update(keys, np.ones((1000, WIDTH)))
        assert (table.read(keys) == rows_of(keys, WIDTH) - 1).all()
        assert len(table) == 1000 and 100 < table.stats()["rows_in_memory"] <= 128


def test_a_prefetch_between_a_read_and_its_step_misplaces_no_gradient(tmp_path, index, store, rows_of):
    with recore.open(tmp_path, memory=64 * ROW_BYTES, index=index) as small:
        tables = [where.create_table("t", WIDTH, recore.SGD(lr=1)) for where in (small, store)]
        for table in tables:
            table.write(range(128), rows_of(range(128), WIDTH))
            for _ in range(20):
                rows = table.read(range(64))
                table.prefetch(range(64, 128))
                table.update(range(64), rows / 8)
        assert np.array_equal(*(table.read(range(128)) for table in tables))


@pytest.mark.parametrize("optimizer", [recore.RowWiseAdagrad(), recore.Adam(), recore.Ftrl()])
def test_training_several_tables_is_bit_equal_to_memory(tmp_path, index, store, optimizer):
    def train(store):
        rng, pooled = np.random.default_rng(0), []
        tables = [
            store.create_table(str(width), width, optimizer, recore.Normal()) for width in (3, 40, 1500)
        ]
        for _ in range(15):
            keys, offsets, weights = rng.zipf(1.2, 600) % 900, np.arange(0, 601, 6), rng.random(600)
            forward, backward = recore.Call(), recore.Call()
            rows = [forward.pool(table, keys, offsets, weights, "mean") for table in tables]
            forward.run()
            for table, grads in zip(tables, rows, strict=True):
                backward.update(table, keys, grads, offsets, weights, "mean")
            backward.run()
            pooled += rows
        return pooled + [part for table in tables for part in table.read(range(900), state=True, found=True)]

    with recore.open(tmp_path, memory="300KB", index=index) as small:
        assert all(map(np.array_equal, train(small), train(store)))
        assert small.stats()["misses"] > 3000


def test_the_widest_row_goes_to_disk_and_back(tmp_path):
    rows = np.random.default_rng(0).random((5, 65536), np.float32)
    with recore.open(tmp_path, memory=1) as store:
        table = store.create_table("t", 65536, recore.Adam(), ttl_steps=5, max_rows=5)
        table.write(range(5), rows)
        assert table.stats()["rows_in_memory"] == 0 and (table.read(range(5)) == rows).all()


def test_a_scan_does_not_flush_the_rows_in_use(tmp_path, index):
    with recore.open(tmp_path, memory=10_000 * ROW_BYTES, index=index) as store:
        table, hot = fill(store.create_table("t", WIDTH), 30_000), np.arange(0, 30_000, 10)
        for _ in range(5):
            table.read(hot)
        for keys in np.split(np.arange(30_000), 100):
            table.read(keys)
        assert sum(len(keys) for keys, _ in table.scan()) == 30_000
        assert misses(store, lambda: table.read(hot)) == 0


def test_memory_goes_to_the_table_in_use(tmp_path):
    with recore.open(tmp_path, memory=5000 * ROW_BYTES) as store:
        old, new = (fill(store.create_table(name, WIDTH), 4000) for name in ("old", "new"))
        for table, rounds in ((old, 70), (new, 150)):
            for keys in np.tile(np.arange(4000), rounds).reshape(-1, 500):
                table.read(keys)
            assert table.stats()["rows_in_memory"] > 3900


def test_a_prefetch_spares_the_read_its_misses(tmp_path, index):
    with recore.open(tmp_path) as store:
        fill(store.create_table("t", WIDTH), 20_000)
    with recore.open(tmp_path, memory=10_000 * ROW_BYTES, index=index) as store:
        table, keys = store.table("t"), np.arange(500)
        table.prefetch(keys)
        wait_until(lambda: table.stats()["rows_in_memory"] == 500)
        assert misses(store, lambda: table.read(keys)) == 0
        assert misses(store, lambda: table.read(keys + 500)) == 500


def test_a_prefetch_keeps_more_rows_than_one_read_may(tmp_path):
    with recore.open(tmp_path) as store:
        fill(store.create_table("t", WIDTH), 30_000)
    with recore.open(tmp_path, memory=20_000 * ROW_BYTES) as store:
        store.table("t").prefetch(np.arange(8000))
        wait_until(lambda: store.table("t").stats()["rows_in_memory"] == 8000)


def test_a_read_waits_for_its_prefetch_and_does_not_repeat_it(tmp_path):
    with recore.open(tmp_path) as store:
        fill(store.create_table("t", WIDTH), 400_000)
    with recore.open(tmp_path, memory=200_000 * ROW_BYTES) as store:
        table, keys = store.table("t"), np.arange(80_000)
        table.prefetch(keys)
        wait_until(lambda: table.stats()["rows_in_memory"])
        assert misses(store, lambda: table.read(keys)) == 0


def test_an_index_that_outgrows_the_budget_names_the_option(tmp_path):
    store = recore.open(tmp_path, memory="500KB")
    table = store.create_table("t", 1)
    with pytest.raises(MemoryError, match='index="ssd"'):
        fill(table, 100_000)
    rows = len(table)
    store.close()
    with pytest.raises(MemoryError, match='index="ssd"'):
        recore.open(tmp_path, memory="200KB")
    with recore.open(tmp_path, memory="200KB", index="ssd") as store:
        assert len(store.table("t")) == rows > 15_000
        assert (
            fill(store.table("t"), 100_000).read(range(0, 100_000, 7))[:, 0] == np.r_[:100_000:7] % 1000
        ).all()


def test_a_damaged_cold_row_is_an_error_that_names_its_file(tmp_path):
    with recore.open(tmp_path) as store:
        fill(store.create_table("t", WIDTH), 1)
    with recore.open(tmp_path, memory=1) as store:
        [segment], table = tmp_path.glob("*.segment"), store.table("t")
        with segment.open("r+b") as file:
            file.seek(100)
            file.write(b"\1")
        for call in (lambda: table.read([0]), lambda: table.update([0, 1], np.ones((2, WIDTH)))):
            with pytest.raises(recore.DamagedError, match=segment.name):
                call()
        assert (len(table), table.steps) == (1, 0)
        table.write([0], np.ones((1, WIDTH)))
        assert table.read([0]).min() == 1


def test_compaction_bounds_the_disk(tmp_path, index):
    rng, count = np.random.default_rng(0), 40_000
    with recore.open(tmp_path, memory=count * 60, index=index, keep=1) as store:
        table, live = fill(store.create_table("t", WIDTH), count), count * (4 * WIDTH + 12)
        for _ in range(60):
            table.write(rng.integers(count, size=2000), np.ones((2000, WIDTH)))
        wait_until(lambda: store.stats()["disk_bytes"] < 1.8 * live)
        before = table.read(range(count))
        store.compact()
        assert live < store.stats()["disk_bytes"] < 1.01 * live
        assert (table.read(range(count)) == before).all()


def test_more_segments_than_file_descriptors(tmp_path, python):
    result = python(f"""
import resource, recore
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with recore.open({str(tmp_path)!r}) as store:
    for number in range(200):
        store.create_table(str(number), 1).write([1], [[number]])
with recore.open({str(tmp_path)!r}, memory=1) as store:
    call = recore.Call()
    rows = [call.read(store.table(str(number)), [1]) for number in range(200)]
    call.run()
    for number in range(200):
        store.table(str(number)).update([1], [[0]])
    print(sum(rows).item())
""")
    assert result.stdout.strip() == "19900.0", result.stderr


OPENAT = {"x86_64": 257, "aarch64": 56}[platform.machine()]
#: A system call, the argument and bits that must be set if any, its error, and the words of the warning.
REFUSALS = {
    "io_uring": (425, None, "EPERM", "refuses io_uring"),
    "entering a ring": (426, None, "EPERM", "refuses io_uring"),
    "locked memory": (427, None, "ENOMEM", "ulimit -l"),
    "O_DIRECT": (OPENAT, (2, "os.O_DIRECT"), "EINVAL", "refuses O_DIRECT"),
}


def allows_io_uring():
    """Asked of the kernel, so that a store which wrongly gives up on its ring cannot excuse itself."""
    ring = ctypes.CDLL(None).syscall(ctypes.c_long(425), ctypes.c_long(1), ctypes.create_string_buffer(120))
    if ring >= 0:
        os.close(ring)
    return ring >= 0


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_container_that_refuses_the_fast_way_gets_the_slow_one_and_is_told(tmp_path, python, refusal):
    """The process gives itself a seccomp filter, as a container's runtime would."""
    number, flag, error, words = REFUSALS[refusal]
    if refusal == "locked memory" and not allows_io_uring():
        words = "refuses io_uring"  # As in Docker by default: there is no ring to lock buffers for.
    check = f"[(0x20, 0, 0, {16 + 8 * flag[0]}), (0x45, 0, 1, {flag[1]})]" if flag else "[]"
    result = python(f"""
import ctypes, errno, os, struct, numpy as np, recore
check = {check}
program = [(0x20, 0, 0, 0), (0x15, 0, 1 + len(check), {number}), *check]
program += [(6, 0, 0, 0x50000 | errno.{error}), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(program), ctypes.addressof(code)), word(0), word(0)) == 0

rows = np.random.default_rng(0).random((5000, 20), np.float32)
for _ in range(2):
    with recore.open({str(tmp_path)!r}, memory="50KB", index="ssd") as store:
        if not store.tables():
            store.create_table("t", 20).write(range(5000), rows)
        assert (store.table("t").read(range(5000)) == rows).all()
        print(store.stats()["misses"] > 4000, store.stats()["fallbacks"])
""")
    assert result.stdout.count("True") == result.stdout.count(words) == 2, result.stdout + result.stderr
    assert words in result.stderr


def test_reads_stay_within_the_budget_on_a_full_disk(tmp_path, python):
    result = python(f"""
import resource, numpy as np, recore
store = recore.open({str(tmp_path)!r}, memory="2MB")
table = store.create_table("t", 64)
for keys in np.arange(30_000).reshape(-1, 1000):
    table.write(keys, np.ones((1000, 64)))
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(min(table.read(keys).min() for keys in np.arange(30_000).reshape(-1, 1000)))
print(store.stats()["bytes"] < 3e6)
try:
    table.write([-1], np.ones((1, 64)))
except recore.DiskError:
    print(len(table))
""")
    assert result.stdout.split() == ["1.0", "True", "30000"], result.stderr


def test_deleting_keys_or_tables_gives_their_room_back(tmp_path):
    with recore.open(tmp_path, memory="500KB") as store:
        table = store.create_table("t", 1)
        with pytest.raises(MemoryError):
            fill(table, 100_000)
        table.delete(range(1000, 100_000))
        assert (fill(table, 10_000).read(range(1000))[:, 0] == range(1000)).all()
        store.drop_table("t")
        wait_until(lambda: store.stats()["disk_bytes"] == 0)


def test_admission_counters_that_outgrow_the_budget_name_their_setting(tmp_path):
    with recore.open(tmp_path, memory="500KB") as store, pytest.raises(MemoryError, match="admit_keys"):
        table = store.create_table("t", 1, admit_after=2)
        for keys in np.arange(100_000).reshape(-1, 1000):
            table.update(keys, np.ones((1000, 1)))


@pytest.mark.parametrize("memory", [None, 1])
def test_compaction_saves_what_it_can_of_a_damaged_segment(tmp_path, memory):
    with recore.open(tmp_path, memory=memory, keep=1) as store:
        table = fill(store.create_table("t", WIDTH), 10)
        store.checkpoint()
        [segment] = tmp_path.glob("*.segment")
        data = bytearray(segment.read_bytes())
        damaged, data[100] = int.from_bytes(data[:8], "little"), data[100] ^ 1
        segment.write_bytes(data)
        if memory:
            for call in (store.compact, store.checkpoint):
                with pytest.raises(recore.DamagedError, match=rf"{segment.name} .* \[{damaged}\]"):
                    call()
            table.write([damaged], np.full((1, WIDTH), damaged))
        store.compact()
    with recore.open(tmp_path) as store:
        assert (store.table("t").read(range(10))[:, 0] == range(10)).all()


def test_nvme_passthrough_is_refused_without_leaving_a_store(tmp_path):
    with pytest.raises(ValueError, match="io is for a store with a path"):
        recore.open(io="nvme")
    with pytest.raises(ValueError, match="needs a `memory` budget"):
        recore.open(tmp_path, io="nvme")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        with pytest.raises(recore.UnavailableError, match="not on ext4 or XFS"):
            recore.open(folder, memory="1MiB", io="nvme")
        assert os.listdir(folder) == ["lock"]
