"""A GPU's copier on the stand-in. test_standin.py runs these in a process that finds it as the driver."""

import ctypes
import os

import numpy as np
import pytest
import recore
from device_memory import Counts, OnGpu, counts, sources, standin, stream
from recore.transfer import Copier

MIB = 1 << 20
PINNED = -1


def pinned(values):
    memory = (ctypes.c_char * values.nbytes).from_address(standin.standin_allocate(PINNED, values.nbytes))
    array = np.frombuffer(memory, values.dtype).reshape(values.shape)
    array[:] = values
    return array


def seen(array):
    return array.seen() if isinstance(array, OnGpu) else array


def noise(*shape):
    return np.random.default_rng([len(sources), *shape]).integers(0, 256, shape, np.uint8)


PLACES = {"host": np.copy, "pinned": pinned, "gpu": OnGpu}
ROUTES = [(one, other) for one in PLACES for other in PLACES if "gpu" in (one, other)]


@pytest.fixture
def copier():
    copier = Copier(os.environ["STANDIN_DEVICE"])
    yield copier
    standin.standin_hold(stream, False)
    standin.standin_run(stream)
    sources.clear()


@pytest.mark.parametrize(("to", "origin"), ROUTES)
def test_a_batch_has_its_place_on_the_stream(copier, to, origin):
    values = [noise(size) for size in (1, 512, 512, 33 * MIB + 3, 77, 65536)]
    given = [PLACES[origin](array) for array in values]
    outs = [PLACES[to](np.zeros_like(array)) for array in values]
    future = copier.copy(outs, given, stream=stream)
    for array in given:
        if isinstance(array, OnGpu):
            array.fill(np.zeros_like(array.like))
    if to != "gpu":
        future.result()
    assert all(np.array_equal(seen(out), array) for out, array in zip(outs, values, strict=True))


@pytest.mark.parametrize(("table_place", "rows_place"), ROUTES)
@pytest.mark.parametrize(("count", "width"), [(3000, 3), (3000, 3001), (5, 16 * MIB + 1)])
def test_gathers_and_scatters_match_numpy(copier, table_place, rows_place, count, width):
    values, rows = noise(count // 2, width), noise(count, width)
    indices = np.random.default_rng(0).integers(0, len(values), count)
    indices[:2] = 0, 1
    table, packed = PLACES[table_place](values), PLACES[rows_place](rows)
    copier.scatter(table, indices, packed, stream=stream)
    values[indices] = rows
    copier.gather(table, indices, packed, stream=stream).result()
    assert np.array_equal(seen(table), values) and np.array_equal(seen(packed), values[indices])


@pytest.mark.parametrize("uploads", [True, False])
def test_large_batches_take_turns_in_two_buffers(copier, uploads):
    table, indices = noise(1024, 1024), np.arange(128 * 1024) % 1024
    packed = OnGpu(table[indices])
    standin.standin_run(stream)
    before = Counts.from_buffer_copy(counts)
    (copier.gather if uploads else copier.scatter)(table, indices, packed, stream=stream).result()
    assert counts.copies - before.copies == 8 and counts.pinned_bytes - before.pinned_bytes <= 32 * MIB
    assert counts.overlaps - before.overlaps >= 6


@pytest.mark.parametrize(("owner", "rows_place"), [(0, "gpu"), (0, "host"), (1, "gpu"), (1, "host")])
@pytest.mark.parametrize(("count", "width"), [(70_000, 16), (100, 12), (100, 3), (20, 20_000)])
def test_rows_of_this_gpus_table_move_in_few_kernels(copier, owner, rows_place, count, width):
    values, rows = noise(2 * count, width), noise(count, width)
    indices = np.random.default_rng(0).integers(0, len(values), count)
    table, packed, before = OnGpu(values, owner), PLACES[rows_place](rows), Counts.from_buffer_copy(counts)
    copier.scatter(table, indices, packed, stream=stream)
    values[indices] = rows
    copier.gather(table, indices[::-1].copy(), packed, stream=stream).result()
    assert np.array_equal(seen(table), values) and np.array_equal(seen(packed), values[indices[::-1]])
    launches, copies = counts.launches - before.launches, counts.copies - before.copies
    has_kernel = owner == 0 and copier.info()["device"] == "cuda:0"
    assert 2 <= launches <= 4 and not copies if has_kernel else not launches


def test_small_batches_do_not_wait_for_the_stream(copier):
    values, back = noise(1000), np.zeros(1000, np.uint8)
    first, second = OnGpu(back), OnGpu(back, owner=1)
    standin.standin_hold(stream, True)
    futures = [
        copier.copy(*sides, stream=stream) for sides in [(first, values), (second, first), (back, second)]
    ]
    done = [future.done() for future in futures]
    standin.standin_hold(stream, False)
    assert not any(done) and np.array_equal(futures[-1].result(), values)


def test_an_ended_upload_is_there_for_any_stream(copier):
    values = noise(1000)
    out = copier.copy(OnGpu(np.zeros_like(values)), values, stream=stream).result()
    assert np.array_equal(out.seen(on=standin.standin_new_stream()), values)


def test_a_batch_sees_the_host_memory_that_the_one_before_wrote(copier):
    values = noise(28 * MIB)
    between, out = np.zeros_like(values), OnGpu(np.zeros_like(values))
    futures = [copier.copy(*sides, stream=stream) for sides in [(between, OnGpu(values)), (out, between)]]
    assert np.array_equal(futures[-1].result().seen(), values)


def test_a_failed_batch_ends_only_after_its_copies(copier):
    values = noise(MIB)
    outs = [pinned(np.zeros_like(values)) for _ in range(2)]
    counts.failing_copy = counts.copies + 2
    with pytest.raises(recore.DeviceError, match="STANDIN_ERROR"):
        copier.copy(outs, [OnGpu(values), OnGpu(values)], stream=stream).result()
    assert np.array_equal(outs[0], values)
    assert np.array_equal(copier.copy(outs[1], OnGpu(values), stream=stream).result(), values)


def test_bad_batches_are_refused_whole(copier):
    values = noise(8)
    out, short = OnGpu(values), OnGpu(values)
    short.__cuda_array_interface__["shape"] = (16,)
    before = counts.copies
    with pytest.raises(ValueError, match="both sides of a copy are in host memory"):
        copier.copy([out, noise(8)], [noise(8), noise(8)], stream=stream)
    with pytest.raises(ValueError, match="the source of copy 1 runs past the end"):
        copier.copy([out, noise(16)], [noise(8), short], stream=stream)
    assert counts.copies == before
    copier.copy([], [], stream=stream).result()
    assert copier.gather(out, [], stream=stream).result().shape == (0,)
