"""The store that `RECORE_STORE` describes."""

import json
from pathlib import Path

import pytest
import recore

WRITE = "import recore; recore.find().create_table('t', 2).write([7], [[1, 2]])\n"


def row(path):
    with recore.open(path, read_only=True) as store:
        return store.table("t").read([7]).tolist()


@pytest.mark.parametrize("value", ["", " "])
def test_it_is_in_memory_and_outlives_its_handles(python, value):
    done = python(WRITE + "print(recore.find().path, len(recore.find().table('t')))", RECORE_STORE=value)
    assert (done.stdout, done.stderr) == ("None 1\n", "")


def test_a_directory_is_checkpointed_at_exit(python, tmp_path):
    path = tmp_path / "at 10:30 {ü}"
    assert python(WRITE, RECORE_STORE=str(path)).stderr == ""
    assert row(path) == [[1, 2]]


@pytest.mark.parametrize("form", ["{0},{1}", " {0} , {1} ", '{{"servers": ["{0}", "{1}"], "wire": "f16"}}'])
def test_addresses_are_connected_to_and_left_unsaved_at_exit(python, tmp_path, form):
    with recore.serve(path=tmp_path / "0") as first, recore.serve(path=tmp_path / "1") as second:
        servers = [first.address, second.address]
        done = python(WRITE + "print(recore.find().servers)", RECORE_STORE=form.format(*servers))
        assert (done.stdout, done.stderr) == (f"{servers}\n", "")
        with recore.connect(servers) as store:
            assert (store.table("t").read([7]).tolist(), store.checkpoints()) == ([[1, 2]], [])


def test_json_gives_any_option(python, tmp_path):
    python(WRITE, RECORE_STORE=str(tmp_path))
    options = json.dumps({"path": str(tmp_path), "read_only": True, "threads": 1})
    done = python(
        "import recore; s = recore.find().stats(); print(s['rows'], s['threads'])", RECORE_STORE=options
    )
    assert (done.stdout, done.stderr) == ("1 1\n", "")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ('{"path": ', "EOF"),
        ('{"memroy": 1}', "unknown field `memroy`"),
        ('{"name": "a"}', "cannot give a name"),
        ("127.0.0.1:port", "HOST:PORT"),
        ('{"servers": []}', "servers, not 0"),
        ("\udcff", "not UTF-8"),
    ],
)
def test_a_bad_value_is_named(python, value, cause):
    error = python(WRITE, RECORE_STORE=value).stderr
    assert "InvalidArgumentError: RECORE_STORE: " in error and cause in error


def test_a_store_opened_under_the_name_comes_first(python, tmp_path):
    code = "import recore; mine = recore.open(name='default')\n" + WRITE + "print(mine.tables())"
    assert python(code, RECORE_STORE=str(tmp_path / "unused")).stdout == "['t']\n"
    assert not (tmp_path / "unused").exists()


@pytest.mark.parametrize("first", ["recore.open(name='default')", "recore.find().close()"])
def test_one_that_has_gone_is_not_replaced(python, first):
    assert "ClosedError: the store named" in python(f"import recore; {first}\n{WRITE}").stderr


def test_unloading_the_library_leaves_it_open(python, tmp_path):
    code = f"""
import ctypes, _ctypes
library = ctypes.CDLL({str(Path(recore.__file__).with_name("librecore.so.0"))!r})
assert library.recore_store_find(b"default", ctypes.byref(ctypes.c_void_p())) == 0
_ctypes.dlclose(library._handle)
assert "librecore" in open("/proc/self/maps").read()
"""
    assert python(code, RECORE_STORE=str(tmp_path)).returncode == 0


def test_threads_share_one_opening_and_a_child_leaves_it_alone(python, tmp_path):
    code = f"""
import os, sys, recore
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    assert len(set(pool.map(lambda _: recore.find().path, range(8)))) == 1
{WRITE}
if not os.fork():
    sys.exit()
assert os.wait()[1] == 0 and recore.find().checkpoints() == []
"""
    assert python(code, RECORE_STORE=str(tmp_path)).returncode == 0
    assert row(tmp_path) == [[1, 2]]


def test_a_failed_checkpoint_at_exit_is_reported(python, tmp_path):
    code = WRITE + "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))"
    assert "could not be saved" in python(code, RECORE_STORE=str(tmp_path)).stderr
