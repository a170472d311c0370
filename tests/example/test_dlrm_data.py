"""The example's readers and settings."""

import gzip
import io
import math
import tarfile

import numpy as np
import pytest
import torch
from dlrm.batches import DataError, batches
from dlrm.header import COLUMNS
from dlrm.logs import open_log
from dlrm.metrics import Metrics
from dlrm.settings import parse
from numpy.testing import assert_allclose, assert_array_equal

RECORDS = [
    ["1", "5", "", "-2", *["0"] * 10, "68fd1e64", "", "00001e10", *["ffffffff"] * 23],
    ["0", *["7"] * 13, *["0000000a"] * 25, ""],
]
HEADER = COLUMNS
TORCHREC = ["label", *(f"int_{n}" for n in range(13)), *(f"cat_{n}" for n in range(26))]


def lines(records, separator=",", end="\n"):
    return "".join(separator.join(record) + end for record in records)


def read(path):
    return [np.concatenate(column) for column in zip(*(run for run, _ in open_log(str(path))()), strict=True)]


def numbered(stem, first=0):
    return [f"{stem}{first + n}" for n in range(40)]


def filled(count, key):
    return lines([f or count for f in record[:14]] + [f or key for f in record[14:]] for record in RECORDS)


def tar(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


LOG = lines(RECORDS, "\t").encode()
FORMS = {
    "criteo": lines(RECORDS, "\t").encode(),
    "gzip": gzip.compress(lines(RECORDS, "\t").encode()),
    "no last newline": lines(RECORDS, "\t").rstrip("\n").encode(),
    "kaggle": lines([["Id", *HEADER], *(["99", *record] for record in RECORDS)], end="\r\n").encode(),
    "floats": lines(
        [[n.lower() for n in HEADER], *([f and f + ".0" for f in r[:14]] + r[14:] for r in RECORDS)]
    ).encode(),
    "reordered": lines(record[::-1] for record in [HEADER, *RECORDS]).encode(),
    "bom and semicolons": lines([HEADER, *RECORDS], ";").encode("utf-8-sig"),
    "utf-16": lines([HEADER, *RECORDS], "\t", "\r\n").encode("utf-16"),
    "quoted": lines([f'"{field}"' for field in record] for record in [HEADER, *RECORDS]).encode(),
    "blank lines": lines(
        [[], HEADER, [""] * 40, RECORDS[0], [" "], HEADER, RECORDS[1], []], ", ", "\r"
    ).encode(),
    "commented": ("# Exported\n# " + lines([HEADER, RECORDS[0], ["# More"], RECORDS[1]])).encode(),
    "titled": lines([["Clicks, March"], HEADER, *RECORDS]).encode(),
    "pandas": lines([numbered(""), *RECORDS]).encode(),
    "pandas with its index": lines([["", *numbered("")], *(["7", *record] for record in RECORDS)]).encode(),
    "spark": lines([numbered("_c"), *RECORDS]).encode(),
    "r": lines([numbered("V", 1), *RECORDS]).encode(),
    "names like ids": lines([["label", *numbered("f")[1:]], *RECORDS]).encode(),
    "click": lines([["click", *HEADER[1:]], *RECORDS]).encode(),
    "torchrec": lines([TORCHREC, *RECORDS]).encode(),
    "sorted names": lines(zip(*sorted(zip(TORCHREC, *RECORDS, strict=True)), strict=True)).encode(),
    **{f"missing as {it}": filled(it, it).encode() for it in ("NA", "null", "\\N", "NaN", "None", "#N/A")},
    "missing ids as -1": filled("", "-1").encode(),
    **{
        f"numbers as {form}": lines(
            [f and format(int(f), form) for f in record[:14]] + record[14:] for record in RECORDS
        ).encode()
        for form in (".1E", ".18e", "f")
    },
    "tar": tar({"._day_0": b"x", "day_0": LOG, "LICENSE": b"x"}),
    "tar.gz": gzip.compress(tar({"dac/readme.txt": b"x", "dac/test.txt": b"x", "dac/train.txt": LOG})),
    "gzip in tar.gz": gzip.compress(tar({"day_0.gz": gzip.compress(LOG)})),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(tmp_path, form):
    (tmp_path / "log").write_bytes(FORMS[form])
    labels, dense, ids = read(tmp_path / "log")
    assert labels.tolist() == [1, 0]
    assert_allclose(np.exp(dense), [[8, 3, 1] + [3] * 10, [10] * 13], rtol=1e-6)
    assert ids.tolist() == [[0x68FD1E64, -1, 0x1E10] + [2**32 - 1] * 23, [10] * 25 + [-1]]


def spoilt(column, value):
    return lines([RECORDS[0], [], [*RECORDS[1][:column], value, *RECORDS[1][column + 1 :]]], "\t").encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (spoilt(0, "2"), "3: the label is '2'"),
        (spoilt(0, ""), "3: the label is ''"),
        (spoilt(3, "1,5"), "3: I3 is '1,5'"),
        (spoilt(3, "1.382"), "3: I3 is '1.382'"),
        (spoilt(3, "1.000"), "3: I3 is '1.000'"),
        (spoilt(0, "#DIV/0!"), "3: Label is '#DIV/0!'"),
        (spoilt(0, "NA"), "3: the label is 'NA'"),
        (spoilt(3, "inf"), "3: I3 is 'inf'"),
        (spoilt(3, "1.5E+00"), "3: I3 is '1.5E"),
        (spoilt(3, "68e10123"), "3: I3 is '68e10123'"),
        (lines([["?", *RECORDS[0][1:]], RECORDS[1]]).encode(), "1: Label is"),
        (lines([[*TORCHREC[:-1], "day"], *RECORDS]).encode(), "1: the header does not show"),
        (tar({"day_0": LOG, "day_1": LOG}), "1: the archive needs one log.*day_1"),
        (tar({"train": LOG})[:600], "1: the tar archive is damaged"),
        (
            gzip.compress(tar({"train": LOG, "z": bytes(1 << 20)}))[:-8] + bytes(8),
            ". the gzip data is damaged",
        ),
        (spoilt(15, "1E+10"), "3: C2 is '1E\\+10'"),
        (spoilt(15, "a" * 17), "3: C2 is"),
        (spoilt(5, "1\t2\t3"), "3: found 42 fields"),
        (spoilt(39, "1\t"), "3: found 41 fields"),
        (spoilt(5, "1" * 100_000), "3: the line is over"),
        (lines([record[1:] for record in RECORDS]).encode(), "1: found 39 fields"),
        (lines([HEADER[:-1], *RECORDS]).encode(), "1: the header has 0 columns named C26"),
        (FORMS["gzip"][:-9], ". the gzip data is damaged"),
        (b"PK\x03\x04....", "1: this is a zip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_line_is_named(tmp_path, content, message):
    (tmp_path / "day_0").write_bytes(content)
    with pytest.raises(DataError, match="day_0:.?" + message):
        read(tmp_path / "day_0")


@pytest.fixture
def arrays(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {
        "labels": rng.integers(2, size=(20_003, 1), dtype=np.int32),
        "dense": rng.random((20_003, 13), np.float32),
        "sparse": np.arange(20_003 * 26).reshape(-1, 26),
    }
    for part, array in arrays.items():
        np.save(tmp_path / f"day_0_{part}.npy", array)
    return arrays


def test_arrays_are_split_into_batches(tmp_path, arrays):
    assert_array_equal(read(tmp_path / "day_0_dense.npy")[1], arrays["dense"])
    train, held = (
        [batch for batch, _ in batches(open_log(str(tmp_path)), 1000, held)] for held in (False, True)
    )
    assert [batch.size for batch in train] == [1000] * 16 + [3]
    assert_array_equal(np.concatenate([batch.ids for batch in held]), arrays["sparse"][4::5])
    assert_array_equal(
        np.concatenate([batch.labels for batch in train]), np.delete(arrays["labels"], slice(4, None, 5))
    )


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("not a whole", lambda file: file.write_bytes(file.read_bytes()[:-1])),
        ("not a whole", lambda file: file.unlink()),
        ("expected 13", lambda file: np.save(file, np.ones((20_003, 12)))),
        ("20003, 5 and 20003 rows", lambda file: np.save(file, np.ones((5, 13)))),
        ("row 0: a value is NaN", lambda file: np.save(file, np.full((20_003, 13), np.nan))),
        ("2 sets", lambda file: file.rename(file.with_name("day_1_dense.npy"))),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message, damage):
    damage(tmp_path / "day_0_dense.npy")
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_flags_beat_bindings_which_beat_the_file(tmp_path):
    file = tmp_path / "run.gin"
    file.write_text(
        "Settings.epochs = 2\r\nSettings.seed = 2\r\nSettings.batch_size = 2\r\nSettings.allow_tf32 = True",
        "utf-8-sig",
    )
    flags = [
        "--gin-config",
        str(file),
        "--gin-binding",
        "Settings.seed=3",
        "--gin-binding",
        "Settings.epochs=3",
    ]
    settings = parse([*flags, "--epochs", "1", "--no-allow-tf32"])
    assert (settings.batch_size, settings.seed, settings.epochs, settings.allow_tf32) == (2, 3, 1, False)
    for line, message in [
        ("Settings.epoch = 2", "epoch"),
        ("Settings.epochs = '2'", "must be int"),
        ("(", "run.gin"),
    ]:
        file.write_text(line)
        with pytest.raises(DataError, match=message):
            parse(flags[:2])


def test_auc_counts_ordered_pairs():
    metrics = Metrics()
    metrics.add(torch.tensor([-1.0, 0.5]), torch.zeros(2), 1, 1)
    assert math.isnan(metrics.auc)
    metrics.add(torch.tensor([0.5, 99.0]), torch.ones(2), 3, 1)
    assert (metrics.auc, metrics.loss) == (3.5 / 4, 2)
