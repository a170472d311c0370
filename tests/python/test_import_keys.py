"""`recore import` puts rows under the keys that their file has, or stops."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import recore
from safetensors.numpy import save_file

KEYS, OTHERS = np.array([100, 200]), np.array([7, 8])
ROWS = np.float32([[1, 2], [3, 4]])


def run(directory, *flags):
    command = [Path(sys.executable).with_name("recore"), "import", "s", "t", "file", *flags]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("name", "beside", "flags", "keys"),
    [
        ("values", {"keys": KEYS}, [], KEYS),
        ("embeddings", {"IDs": KEYS.astype(np.int32)[:, None]}, [], KEYS),
        ("item.weight", {"item.keys": KEYS, "user.keys": OTHERS}, [], KEYS),
        ("item_values", {"item_keys": KEYS, "keys": OTHERS}, [], KEYS),
        ("item/values", {"item/keys": KEYS}, [], KEYS),
        ("values", {"hashes": KEYS}, ["--key-tensor", "hashes"], KEYS),
        ("values", {"keys": OTHERS[:1]}, ["--keys", "keys.npy"], KEYS),
        ("values", {"keys": KEYS}, ["--dense"], [0, 1]),
        ("dense.weight", {"item.keys": np.arange(5), "steps": np.array(2)}, [], [0, 1]),
    ],
)
def test_rows_go_under_their_keys(tmp_path, name, beside, flags, keys):
    save_file({name: ROWS, **beside}, tmp_path / "file")
    np.save(tmp_path / "keys.npy", KEYS)
    done = run(tmp_path, "--tensor", name, *flags)
    assert done.returncode == 0, done.stderr
    with recore.open(tmp_path / "s", read_only=True) as store:
        assert len(store.table("t")) == 2 and (store.table("t").read(keys) == ROWS).all()


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        ({"hashes": KEYS}, '"hashes" may be the keys'),
        ({"keys": KEYS[:1]}, "there are 2 rows"),
        ({"keys": KEYS.astype(np.float32)}, "must be integers"),
    ],
)
def test_doubtful_keys_stop_the_import(tmp_path, beside, message):
    save_file({"values": ROWS, **beside}, tmp_path / "file")
    done = run(tmp_path, "--tensor", "values")
    assert done.returncode == 1 and message in done.stderr and "--key-tensor" in done.stderr
    assert not (tmp_path / "s").exists()


def test_a_gzipped_file_is_named_as_one(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(b"rows"))
    assert "it is gzipped" in run(tmp_path).stderr
