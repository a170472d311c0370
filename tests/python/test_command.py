"""The installed `recore` command, against files that NumPy and safetensors write and read."""

import json
import os
import pickle
import pty
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import recore
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

COMMAND = str(Path(sys.executable).with_name("recore"))
KEYS = np.array([5, -1, 0, 2**40, -(2**63), 7])
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4) / 4


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, *more, status=0, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    done = subprocess.run([COMMAND, *line.split(), *more], text=True, timeout=60, **options)
    assert done.returncode == status, done
    return done


def refusal(line, *more, **options):
    return run(line, *more, status=1, **options).stderr


def inspect(line="s"):
    return json.loads(run(f"inspect {line} --json").stdout)


def read(keys, table="t", path="s", **options):
    with recore.open(path, read_only=True) as store:
        return store.table(table).read(keys, **options)


def files(path="s"):
    return {file.name: file.stat().st_size for file in Path(path).iterdir()}


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.fixture
def trained():
    """A store `s`: checkpoint 1, "first", has ROWS, and checkpoint 2 has them after three steps."""
    with recore.open("s") as store:
        table = store.create_table("t", 4, recore.Adam(lr=0.1), recore.Normal(), ttl_steps=3)
        table.write(KEYS, ROWS)
        store.checkpoint(name="first")
        for _ in range(3):
            table.update(KEYS, ROWS + 1)
        table.lr = 0.025
        store.checkpoint(metadata={"batch": 2**70})


def test_inspect_lists_checkpoints_and_tables(trained):
    report = inspect()
    listed = [(it["id"], it["name"], it["metadata"]) for it in report["checkpoints"]]
    assert (report["head"], listed) == (2, [(1, "first", None), (2, None, {"batch": 2**70})])
    (table,) = report["tables"]
    assert [table[field] for field in ("name", "width", "rows", "steps", "lr")] == ["t", 4, 6, 3, 0.025]
    assert inspect("s --checkpoint first")["tables"][0]["steps"] == 0
    text = run("inspect s").stdout
    assert "2 (head)" in text
    assert text.splitlines()[-1].split() == ["t", "4", "f32", "adam", "6", "3", str(table["live_bytes"])]
    assert '"first"' in refusal("inspect s --checkpoint other")


def test_a_store_without_a_checkpoint_is_read_beside_its_writer():
    with recore.open("s") as store:
        store.create_table("t", 4)
        assert inspect() == {"keep": 2, "head": None, "checkpoints": [], "checkpoint": None, "tables": []}
        for said in run("inspect s").stdout, run("verify s").stdout, refusal("export s t t.safetensors"):
            assert "no checkpoint yet" in said
        assert "another writer" in refusal("compact s")


def test_control_characters_never_reach_the_terminal():
    name = "é\x1b[2J\x9b\x7f\n\u202e"
    with recore.open("s") as store:
        store.create_table(name, 4)
        store.checkpoint(name=name, metadata=name)
    save_file({name: ROWS, "other": ROWS}, "two.safetensors")
    said = [run("inspect s").stdout, run("inspect s --json").stdout, refusal("export s t t.safetensors")]
    for text in [*said, refusal("import s t two.safetensors"), refusal("inspect", name)]:
        assert "é" in text and text.replace("\n", "").isprintable()
    report = inspect()
    assert report["tables"][0]["name"] == report["checkpoints"][0]["metadata"] == name


def test_verify_names_each_damaged_file_once():
    with recore.open("s", keep=3) as store:
        for name in "abc":
            store.create_table(name, 4).write(KEYS, ROWS)
            store.checkpoint()
    assert "3 checkpoints and 3 segments" in run("verify s").stdout
    _, second, third = sorted(Path("s").glob("*.segment"))
    flip(second)
    flip(third)
    assert "1 checkpoint and" in run("verify s --checkpoint 1").stdout
    manifest = min(Path("s").glob("*.manifest"))
    flip(manifest)
    said = run("verify s", status=1).stdout
    assert [said.count(file.name) for file in (manifest, second, third)] == [1, 1, 1]
    assert third.name in refusal("export s c c.safetensors")
    assert os.listdir() == ["s"]
    third.unlink()
    assert f"{third.name} is missing" in run("verify s", status=1).stdout
    assert "3 (head)" in run("inspect s").stdout
    flip(Path("s/catalog"))
    assert "catalog has a flipped bit" in run("verify s", status=1).stdout
    Path("s/catalog").write_bytes(b"")
    assert "catalog" in refusal("verify s")


def test_readers_work_while_a_writer_ages_checkpoints_out():
    with recore.open("s", keep=3) as store:
        table, keys, stop = store.create_table("t", 16), np.arange(20_000), threading.Event()

        def save(value):
            table.write(keys, np.full((len(keys), 16), value, np.float32))
            return store.checkpoint().id

        def churn():
            value = 1
            while not stop.is_set():
                value = save(value)

        save(0)
        writer = threading.Thread(target=churn)
        writer.start()
        try:
            rounds = 0
            while rounds < 10 or store.checkpoints()[0].id == 1:  # However slow the disk, one must age out.
                assert writer.is_alive()
                rounds += 1
                assert "No damage" in run("verify s").stdout
                assert inspect()["tables"][0]["rows"] == len(keys)
                run("export s t t.npy --dense --force")
                assert len(np.unique(np.load("t.npy"))) == 1
        finally:
            stop.set()
            writer.join()


def test_compact_frees_space_and_keeps_the_head(rows_of):
    keys = np.arange(5000)
    with recore.open("s") as store:
        table = store.create_table("t", 16)
        table.write(keys, rows_of(keys, 16))
        store.checkpoint()
        table.delete(keys[4000:])
    before, said = sum(files().values()), run("compact s --keep 1 --memory 16MiB --index ssd").stdout
    assert f"from {before} bytes to {sum(files().values())} bytes" in said
    record = 8 + 16 * 4 + 4  # Key, row and checksum.
    assert sum(size for name, size in files().items() if name.endswith(".segment")) == 4000 * record
    assert [it["id"] for it in inspect()["checkpoints"]] == [2]
    np.testing.assert_array_equal(read(keys[:4000]), rows_of(keys[:4000], 16))


def test_copy_makes_a_store_of_one_checkpoint(trained):
    run("copy s new --checkpoint first")
    assert [it["name"] for it in inspect("new")["checkpoints"]] == ["first"]
    np.testing.assert_array_equal(read(KEYS, path="new"), ROWS)
    assert "already holds a store" in refusal("copy s new")


def test_an_exported_table_trains_on_as_the_original_does(trained):
    run("export s t t.safetensors --state")
    saved = load_file("t.safetensors")
    assert saved["keys"].dtype == np.int64 and sorted(saved["keys"]) == sorted(KEYS)
    np.testing.assert_equal((saved["rows"], saved["optimizer_state"]), read(saved["keys"], state=True))
    with safe_open("t.safetensors", "np") as file:
        assert file.metadata()["recore.steps"] == "3"
    run("import s again t.safetensors")
    assert inspect()["checkpoints"][-1]["metadata"] == {"batch": 2**70}
    with recore.open("s") as store:
        tables = store.table("t"), store.table("again")
        for table in tables:
            table.update([5, 99], ROWS[:2])
        np.testing.assert_equal(*(table.read([*KEYS, 99, 100], state=True) for table in tables))


def test_flags_override_the_settings_in_a_file(trained):
    run("export s t t.safetensors --state")
    run("import s small t.safetensors --dtype int8")
    said = run("import s other t.safetensors --dtype f16 --settings", '{"optimizer": {"kind": "ftrl"}}')
    assert "state is left out" in said.stderr
    other, small, _ = (table["settings"] for table in inspect()["tables"])
    assert (small["dtype"], small["optimizer"]["kind"], small["ttl_steps"]) == ("int8", "sgd", 3)
    assert (other["dtype"], other["optimizer"]["kind"]) == ("f16", "ftrl")
    np.testing.assert_allclose(read(KEYS, "small"), read(KEYS), atol=0.01)
    np.testing.assert_allclose(read(KEYS, "other", state=True)[1], [[0.1] * 4 + [0] * 4] * 6)


def test_state_without_settings_needs_its_optimizer_named():
    save_file({"item.keys": KEYS, "item.rows": ROWS, "item.optimizer_state": ROWS + 1}, "m.safetensors")
    assert "--settings" in refusal("import s t m.safetensors --tensor item.rows")
    run("import s t m.safetensors --tensor item.rows --settings", '{"optimizer": {"kind": "adagrad"}}')
    np.testing.assert_equal(read(KEYS, state=True), (ROWS, ROWS + 1))


def test_npy_round_trip_in_many_chunks(rows_of):
    keys = np.random.default_rng(0).permutation(40_000) - 100
    np.save("keys.npy", keys)
    np.save("rows.npy", np.asfortranarray(rows_of(keys, 33)))
    run("import s t rows.npy --keys keys.npy --memory 4MiB")
    run("export s t out.npy --keys out_keys.npy")
    out = np.load("out_keys.npy")
    np.testing.assert_array_equal(np.sort(out), np.sort(keys))
    np.testing.assert_array_equal(np.load("out.npy"), rows_of(out, 33))


@pytest.mark.parametrize(
    ("dtype", "order", "version"), [("<f2", "C", 1), (">f2", "F", 2), (">f4", "C", 3), (">f8", "F", 1)]
)
def test_npy_layouts(dtype, order, version):
    with open("rows.npy", "wb") as file:
        np.lib.format.write_array(file, ROWS.astype(dtype, order=order), (version, 0))
    run("import s t rows.npy")
    np.testing.assert_array_equal(read(np.arange(6)), ROWS)


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "<u2", "<i4", ">u4", ">i8", "<u8"])
def test_keys_of_any_integer_type(dtype):
    keys = np.array([-1, 0, 1, 100, -128, 127]).astype(dtype)
    np.save("keys.npy", keys)
    np.save("rows.npy", ROWS)
    save_file({"keys": keys.astype(keys.dtype.newbyteorder("<")), "rows": ROWS.astype("f8")}, "t.safetensors")
    run("import s t rows.npy --keys keys.npy")
    run("import s u t.safetensors")
    for table in "tu":
        np.testing.assert_array_equal(read(np.array([int(key) % 2**64 for key in keys], "u8"), table), ROWS)


def test_row_numbers_are_imported_as_dense_keys_and_stay_so():
    np.save("t.npy", np.ones((300, 4), "f"))
    for line in ("import s t t.npy", "export s t t.safetensors", "import s u t.safetensors"):
        run(line)
    with recore.open("s") as store:
        assert [store.table(name).dense_keys for name in "tu"] == [300, 300]


def test_an_empty_table_makes_the_round_trip():
    np.save("rows.npy", ROWS[:0])
    run("import s t rows.npy")
    run("export s t t.safetensors --state")
    run("export s t dense.npy --dense")
    assert load_file("t.safetensors")["rows"].shape == np.load("dense.npy").shape == (0, 4)
    assert "0 rows" in run("import s u t.safetensors").stdout


def test_shards_append_and_replace():
    for at, name in enumerate("abc"):
        save_file({"keys": KEYS[2 * at : 2 * at + 2], "rows": ROWS[2 * at : 2 * at + 2]}, name)
    run("import s t a b --dtype bf16")
    assert "--append or --replace" in refusal("import s t c")
    assert "bf16" in refusal("import s t c --append --dtype f32")
    run("import s t c --append")
    np.testing.assert_array_equal(read(KEYS), ROWS)
    np.save("wide.npy", np.ones((1, 5)))
    assert "width 4, not 5" in refusal("import s t wide.npy --append")
    assert "no keys" in refusal("import s u wide.npy wide.npy")
    run("import s t wide.npy --replace")
    assert [(it["rows"], it["width"]) for it in inspect()["tables"]] == [(1, 5)]


def test_an_import_that_fails_late_changes_nothing(trained):
    rows = np.ones((50_000, 32))
    rows[-1, -1] = 1e300
    np.save("rows.npy", rows)
    before = inspect(), files()
    assert "rows.npy: it holds 1e300" in refusal("import s t rows.npy --replace --memory 4MiB")
    assert (inspect(), files()) == before


def test_dense_export_gives_missing_keys_their_initial_rows():
    with recore.open("s") as store:
        store.create_table("t", 4, init=recore.Uniform()).write([9, 2, 3, 0, 7, 4], ROWS)
    run("export s t t.npy --dense")
    np.testing.assert_array_equal(np.load("t.npy"), read(np.arange(10)))
    run("export s t t.safetensors --dense --rows 200000")
    np.testing.assert_equal(load_file("t.safetensors"), {"weight": read(np.arange(200_000))})


@pytest.mark.parametrize(
    ("key", "flags", "reason"),
    [
        (9, "--rows 9", "key 9, which is out of range"),
        (-1, "", "-1 as int64"),
        (2**40, "", "nearly empty"),
        (9, f"--rows {2**55}", "its disk has"),
        (9, f"--rows {2**64 - 1}", "its disk has"),
    ],
)
def test_dense_export_refuses(key, flags, reason):
    with recore.open("s") as store:
        store.create_table("t", 4).write([key], ROWS[:1])
    assert reason in refusal(f"export s t t.npy --dense {flags}")
    assert os.listdir() == ["s"]


def test_export_overwrites_only_when_forced_and_only_when_whole(trained):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (150, 150))

    Path("keys.npy").write_text("old")
    line = "export s t rows.npy --keys keys.npy --checkpoint 1"
    assert "--force" in refusal(line)
    assert "cannot write" in refusal(line, "--force", preexec_fn=limit_file_size)
    assert sorted(os.listdir()) == ["keys.npy", "s"] and Path("keys.npy").read_text() == "old"
    run(line, "--force")
    assert dict(zip(np.load("keys.npy"), np.load("rows.npy").tolist(), strict=True))[-1] == list(ROWS[1])
    os.mkfifo("pipe.npy")
    assert "not a regular file" in refusal("export s t pipe.npy --keys k.npy --force")


def resized(save, change):
    def make(path):
        save(path)
        os.truncate(path, path.stat().st_size + change)

    return make


def huge_shape(path):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (2**62, 8)}
        )


BAD_FILES = {
    "No such file": lambda path: None,
    "a directory": Path.mkdir,
    "not a regular file": os.mkfifo,
    "it is empty": Path.touch,
    "neither": lambda path: path.write_text("1,2,3\n"),
    "zip archive": lambda path: path.write_bytes(b"PK\3\4" + bytes(40)),
    "a pickle": lambda path: path.write_bytes(pickle.dumps(ROWS)),
    "Python objects": lambda path: np.save(path, ROWS.astype(object)),
    "records": lambda path: np.save(path, np.zeros(3, [("key", "i8"), ("row", "f4", 4)])),
    "<c8": lambda path: np.save(path, ROWS.astype("c8")),
    "not integers": lambda path: np.save(path, ROWS.astype(int)),
    "must be a matrix": lambda path: np.save(path, ROWS[0]),
    "width 0": lambda path: np.save(path, ROWS[:, :0]),
    "impossibly large": huge_shape,
    "cut short": resized(lambda path: np.save(path, ROWS), -1),
    "accounts for only": resized(lambda path: save_file({"w": ROWS}, path), 1),
    "header claims": lambda path: path.write_bytes(b"\xff\xff\xff\xff\0\0\0\0{}"),
    '"a" [6, 4], "b" [6]': lambda path: save_file({"a": ROWS, "b": KEYS}, path),
    "there are 6 rows": lambda path: save_file({"keys": KEYS[:5], "rows": ROWS}, path),
    "keys must be integers": lambda path: save_file({"keys": KEYS.astype("f8"), "rows": ROWS}, path),
    "later release": lambda path: save_file({"w": ROWS}, path, {"recore.settings": '{"new": 1}'}),
}


@pytest.mark.parametrize("reason", BAD_FILES)
def test_bad_files_are_refused_before_a_store_is_made(reason):
    BAD_FILES[reason](Path("bad.npy"))
    said = refusal("import s t bad.npy")
    assert "bad.npy" in said and reason in said and not Path("s").exists()


@pytest.mark.parametrize(
    "line",
    [
        "",
        "compact s --keep 0",
        "compact s --memory lots",
        "import s t a --append --replace",
        "import s t a b --keys k",
        'import s t a --settings {"typo":1}',
        "export s t t.csv",
        "export s t t.npy",
        "export s t t.npy --keys ./t.npy",
        "export s t t.npy --keys k.npy --state",
        "export s t t.npy --keys k.npy --rows 3",
        "export s t t.safetensors --keys k.npy",
    ],
)
def test_bad_usage_exits_with_2(trained, line):
    assert run(line, status=2).stderr and os.listdir() == ["s"]


@pytest.mark.parametrize(
    "line", ["inspect s", "verify s", "compact s", "copy s new", "export s t t.npy --dense"]
)
def test_only_import_makes_a_store(line):
    assert "no store" in refusal(line) and os.listdir() == []


def test_a_closed_pipe_leaves_the_exit_status_alone(trained):
    reader, writer = os.pipe()
    os.close(reader)
    assert run("inspect s", stdout=writer).stderr == ""
    flip(min(Path("s").glob("*.segment")))
    run("verify s", status=1, stdout=writer, stderr=writer)
    os.close(writer)


def test_progress_shows_only_on_a_terminal(trained):
    assert run("verify s").stderr == ""
    screen, terminal = pty.openpty()
    run("verify s", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # How a terminal says that it has closed.
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    assert b"verifying" in shown


def peak_mib(line):
    """A child starts with its parent's peak, so a small process stands between."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    said = subprocess.check_output([sys.executable, "-c", script, COMMAND, *line.split()])
    return int(said.split()[-1]) / 1024


def test_memory_stays_bounded():
    count = 2**19
    rows = np.lib.format.open_memmap("rows.npy", "w+", np.float32, (count, 128))  # 256 MiB.
    rows[:] = np.arange(count, dtype=np.float32)[:, None]
    assert peak_mib("import s t rows.npy --memory 32MiB") < 100
    assert peak_mib("export s t out.npy --dense") < 50
    assert peak_mib("verify s") < 50
    assert np.array_equal(np.load("out.npy", mmap_mode="r"), rows)
    for file in [*Path().glob("*.npy"), *Path("s").iterdir()]:
        file.unlink()  # pytest keeps the last few runs' directories.


def test_keys_beyond_the_budget_need_the_index_on_disk():
    np.save("rows.npy", np.ones((500_000, 1), np.float32))
    assert "ssd" in refusal("import s t rows.npy --memory 4MiB")
    run("import s t rows.npy --memory 4MiB --index ssd")
    assert inspect()["tables"][0]["rows"] == 500_000
