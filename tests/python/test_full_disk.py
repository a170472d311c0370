"""A full disk is never a dead end."""

import subprocess
import sys
from pathlib import Path

import pytest

CALLS = [
    "compaction_works_in_the_space_that_it_has(disk, 0.6, 0.02, keep=1)",
    "compaction_works_in_the_space_that_it_has(disk, 0.9, 0.4)",
    "compaction_works_in_the_space_that_it_has(disk, 0.8, 0.4, memory='4MiB', index='ssd')",
    "deleting_gives_space_back(disk, 'evenly')",
    "deleting_gives_space_back(disk, 'oldest', memory='6MiB')",
    "deleting_gives_space_back(disk, 'table', memory='6MiB', index='ssd')",
    "writes_go_on_once_cold_rows_are_deleted(disk)",
    "writes_go_on_once_cold_rows_are_deleted(disk, index='ssd')",
    "the_head_makes_way_when_asked(disk)",
    "a_reader_neither_blocks_compaction_nor_makes_it_take_space(disk, follow=0)",
    "a_reader_neither_blocks_compaction_nor_makes_it_take_space(disk, follow=0.05)",
    "the_command_frees_a_closed_store(disk)",
    "servers_give_space_back(disk)",
    "expired_rows_go_while_the_index_cannot_be_written(disk)",
]


@pytest.mark.parametrize("call", CALLS)
def test_on_a_small_disk(tmp_path, call):
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=32m none "$0" && exec "$@"', tmp_path]
    code = f"from small_disk import *; disk = Path(sys.argv[1]); {call}"
    done = subprocess.run(
        [*mount, sys.executable, "-c", code, tmp_path],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_a_file_size_limit_is_an_error_and_no_signal(tmp_path, python):
    code = f"""
import resource, signal, numpy as np, pytest, recore
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
server = recore.serve(path={str(tmp_path)!r}, log=False)
store = recore.connect(server.address)
store.create_table("t", 64).write(range(5000), np.ones((5000, 64)))
with pytest.raises(recore.DiskError, match="File too large"):
    store.checkpoint()
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
store.checkpoint()
embedded = recore.open({str(tmp_path / "embedded")!r})
table, head = embedded.create_table("t", 64), embedded.checkpoint()
table.write(range(5000), np.ones((5000, 64)))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))
with pytest.raises(recore.DiskError, match="ulimit -f"):
    embedded.checkpoint()
with pytest.raises(recore.InvalidArgumentError, match="take another first"):
    embedded.drop_checkpoint(head)
embedded.close(save=False)
"""
    done = python(code)
    assert (done.returncode, done.stderr) == (0, "")
