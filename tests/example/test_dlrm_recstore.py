"""The example with RecStore's files: writing its arrays, and taking its gin fields."""

import gzip
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import dlrm
import numpy as np
import pytest
from dlrm.batches import DataError
from dlrm.logs import open_log
from dlrm.preprocess import piles, staging
from dlrm.preprocess.convert import convert
from dlrm.settings import Settings, parse
from numpy.testing import assert_array_equal

PARTS = ("dense", "sparse", "labels")
ROW = "\t".join(["1", *["4"] * 13, *["0000000a"] * 26]) + "\n"


def generate(rows):
    rng = random.Random(1)
    edges = ["", "00000000", "0000003f", "00000040", "7fffffff", "80000000", "ffffffc0", "ffffffff"]

    def an_id():
        spread = f"{rng.choice([0, 0x12, 0x7F, 0x80, 0xFF]):02x}{rng.getrandbits(rng.choice([9, 24])):06x}"
        return rng.choice([spread, rng.choice(edges)])

    def row():
        counts = [rng.choice(["", "-2", str(rng.getrandbits(rng.randrange(1, 31)))]) for _ in range(13)]
        return "\t".join([rng.choice("01"), *counts, *(an_id() for _ in range(26))]) + "\n"

    return "".join(row() for _ in range(rows))


def naive(log):
    rows = [[field or "0" for field in line.split("\t")] for line in log.splitlines()]
    keys = np.random.PCG64(0).random_raw(len(rows)).tolist()
    rows = [rows[n] for n in sorted(range(len(rows)), key=keys.__getitem__)]
    ids = [[(int(field, 16) + 2**31) % 2**32 - 2**31 for field in row[14:]] for row in rows]
    ranks = {value: rank for rank, value in enumerate(sorted({value for row in ids for value in row}))}
    return (
        np.array([[math.log(int(field) + 3) for field in row[1:14]] for row in rows], np.float32),
        np.array([[ranks[value] for value in row] for row in ids], np.int64),
        np.array([[int(row[0])] for row in rows], np.int32),
    )


def check(directory, name, log):
    assert sorted(os.listdir(directory)) == sorted(f"{name}_{part}.npy" for part in PARTS)
    for part, expected in zip(PARTS, naive(log), strict=True):
        assert_array_equal(np.load(directory / f"{name}_{part}.npy"), expected, strict=True)


def test_the_command_writes_what_a_naive_computation_gives(tmp_path):
    log = generate(2500)
    (tmp_path / "day_7.gz").write_bytes(gzip.compress(log.encode(), 1))

    def run(name):
        command = [sys.executable, "-m", "dlrm.preprocess", tmp_path / name, tmp_path / "new" / "out"]
        examples = Path(dlrm.__file__).parents[1]
        return subprocess.run(command, cwd=examples, capture_output=True, text=True, timeout=120)

    done = run("day_7.gz")
    assert done.returncode == 0, done.stderr
    assert f"2,500 samples, {naive(log)[1].max() + 1:,} distinct ids" in done.stdout
    check(tmp_path / "new" / "out", "day_7", log)
    assert sum(samples.size for samples, _ in open_log(str(tmp_path / "new" / "out"))()) == 2500
    failed = run("day_8")
    assert failed.returncode == 1
    assert failed.stderr == f"dlrm.preprocess: {tmp_path / 'day_8'}: no such file or directory\n"


def test_piles_that_do_not_fit_are_dealt_again(tmp_path, monkeypatch):
    for name, value in {"_BITS": 2, "_FITS": 20, "_RUN": 7}.items():
        monkeypatch.setattr(piles, name, value)
    loaded, load = [], np.fromfile
    monkeypatch.setattr(np, "fromfile", lambda *given: loaded.append(load(*given)) or loaded[-1])
    (tmp_path / "day_0").write_text(log := generate(500))
    convert(tmp_path, tmp_path / "out")
    assert sum(map(len, loaded)) == 500 and max(map(len, loaded)) <= 20
    monkeypatch.undo()
    check(tmp_path / "out", "day_0", log)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("", "no samples"),
        (ROW * 2100 + ROW[:20], "day_0:2101: found"),
        (ROW * 2100 + ROW[:-1] + "0" * 8, "sample 2101: C26 is a00000000, but .* 32 bits"),
    ],
    ids=["empty", "cut short", "wide id"],
)
def test_a_failed_run_changes_nothing(tmp_path, log, message):
    (tmp_path / "day_0").write_text(log)
    for part in PARTS:
        (tmp_path / f"day_0_{part}.npy").write_text("old")
    with pytest.raises(DataError, match=message):
        convert(tmp_path, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir() if file.name != "day_0"] == ["old"] * 3


def test_a_full_set_is_never_of_two_runs(tmp_path, monkeypatch):
    (tmp_path / "new").mkdir()
    for part in PARTS:
        (tmp_path / part).write_text("old")
        (tmp_path / "new" / part).write_text("new")
    states, replace = [], Path.replace

    def watched(source, target):
        replace(source, target)
        states.append([(tmp_path / part).read_text() for part in PARTS if (tmp_path / part).exists()])

    monkeypatch.setattr(Path, "replace", watched)
    staging.publish([tmp_path / "new" / part for part in PARTS], tmp_path)
    assert [state for state in states if len(state) == 3] == [["new"] * 3]


def test_a_killed_run_is_cleared_and_a_live_one_is_left_alone(tmp_path):
    (tmp_path / "day_0").write_text(ROW)
    work = tmp_path / "out" / ".day_0.partial"
    work.mkdir(parents=True)
    (work / "pile-0-0").touch()
    with staging.scratch(work):
        assert not os.listdir(work)
        (work / "pile-0").touch()
        with pytest.raises(DataError, match="another run"):
            convert(tmp_path, work.parent)
        assert os.listdir(work) == ["pile-0"]


def settings(tmp_path, lines, bindings=(), flags=()):
    def spelt(line):
        return line.replace("Launch.", "SingleDayLaunchConfig.")

    (tmp_path / "run.gin").write_text(spelt("\n".join(lines)))
    bindings = [f"--gin-binding={spelt(binding)}" for binding in bindings]
    return parse(["--gin-config", str(tmp_path / "run.gin"), *bindings, *flags])


def test_every_gin_field_is_mapped_or_explained(tmp_path, capsys):
    same = dict(batch_size=64, learning_rate=0.5, epochs=3, prefetch_depth=5, trace_file="t", allow_tf32=True)
    unused = dict(fuse_emb_tables=False, fuse_k=20, embedding_storage="uvm")
    fields = dict(use_torchrec=True, processed_dataset_path="days", enable_prefetch=True, **same, **unused)
    got = settings(tmp_path, [f"Launch.{name} = {value!r}" for name, value in fields.items()])
    assert got == Settings(backend="torchrec", data="days", **same)
    notes = [line.split(" is not used: ")[0] for line in capsys.readouterr().out.splitlines()]
    assert notes == [f"SingleDayLaunchConfig.{name}" for name in unused]


@pytest.mark.parametrize(
    ("is_random", "expected"), [(True, Settings(generated_samples=65536)), (False, Settings(data="days"))]
)
def test_a_random_dataset_takes_the_place_of_the_files(tmp_path, is_random, expected):
    fields = dict(use_random_dataset=is_random, dataset_size=65536, processed_dataset_path="days")
    assert settings(tmp_path, [f"Launch.{name} = {value!r}" for name, value in fields.items()]) == expected


@pytest.mark.parametrize(
    ("lines", "bindings", "flags", "changes"),
    [
        (["Launch.epochs = 2"], ["Launch.epochs = 3"], [], {"epochs": 3}),
        (["Settings.epochs = 2"], ["Launch.epochs = 3"], [], {"epochs": 3}),
        (["Launch.epochs = 2"], ["Settings.epochs = 3"], [], {"epochs": 3}),
        (["Settings.epochs = 2", "Launch.epochs = 3"], [], [], {"epochs": 2}),
        (["Launch.epochs = 2"], ["Launch.epochs = 3"], ["--epochs=1"], {}),
        (["Launch.epochs = %N", "Settings.seed = %N"], ["N = 4"], [], {"epochs": 4, "seed": 4}),
        (["Launch.epochs = 2"], [], ["--allow-tf32"], {"epochs": 2, "allow_tf32": True}),
        (["Launch.allow_tf32 = True"], [], ["--no-allow-tf32"], {}),
        (["Settings.backend = 'both'"], ["Launch.use_torchrec = False"], [], {}),
        (["Launch.enable_prefetch = True"], [], [], {"prefetch_depth": 2}),
        (["Launch.enable_prefetch = True"], [], ["--prefetch-depth=0"], {}),
        (["Launch.enable_prefetch = False", "Launch.prefetch_depth = 4"], [], [], {}),
        (["Launch.prefetch_depth = 4"], ["Launch.enable_prefetch = False"], [], {}),
        (["Settings.prefetch_depth = 4"], ["Launch.enable_prefetch = True"], [], {"prefetch_depth": 4}),
    ],
)
def test_flags_beat_bindings_which_beat_the_file_by_either_name(tmp_path, lines, bindings, flags, changes):
    assert settings(tmp_path, lines, bindings, flags) == Settings(**changes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Launch.use_torchrec = 'False'", "use_torchrec must be bool"),
        ("Launch.embedding_storage = 'tape'", "hbm, uvm or ssd"),
        ("Launch.batch_size = 0", "batch_size must be 1 or more"),
        ("Launch.epoch = 2", "(?s)run.gin.*epoch"),
        ("Launch.epochs = %N", "undefined"),
    ],
)
def test_a_bad_gin_field_is_named(tmp_path, line, message):
    with pytest.raises(DataError, match=message):
        settings(tmp_path, [line])
