"""Cold rows on persistent memory, which is a reserved part of the guest's own."""

from pathlib import Path

import pytest
import recore
from cold_rows import KEYS, MEMORY, RECORD_BYTES, check, extents, filled, train_and_reopen, unreadable

DEVICE = "/dev/pmem0"


def mapped_segments():
    return Path("/proc/self/maps").read_text().count(".segment")


@pytest.mark.parametrize(("dax", "io"), [("always", "dax"), ("never", "file")])
def test_rows_are_read_in_place_on_a_dax_mount(mount, dax, io):
    path = mount(DEVICE, options=f"dax={dax}") / "store"
    assert train_and_reopen(path) == io
    with recore.open(path, memory=MEMORY) as store:
        store.table("t").read(KEYS)
        assert mapped_segments() == (len(list(path.glob("*.segment"))) if io == "dax" else 0)
    assert mapped_segments() == 0


def test_a_segment_that_is_cut_short_is_an_error(mount):
    path = mount(DEVICE, options="dax=always") / "store"
    store = recore.open(path, memory=MEMORY)
    check(table := filled(store))
    min(path.glob("*.segment")).write_bytes(b"")
    with pytest.raises(recore.DamagedError, match="is cut short"):
        table.read(KEYS)
    store.close(save=False)


def test_a_media_error_fails_only_the_rows_on_that_page(mount):
    """It comes last, since the page stays bad."""
    path = mount(DEVICE, options="dax=always") / "store"
    store = recore.open(path, memory=MEMORY)
    table = filled(store)
    store.checkpoint()
    (_, start, _), *_ = extents(min(path.glob("*.segment")))
    Path("/sys/block/pmem0/badblocks").write_text(f"{start // 512 + 17} 1\n")
    assert 0 < len(unreadable(table, "Input/output error")) <= 4096 // RECORD_BYTES + 2
    store.close(save=False)
