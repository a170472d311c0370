"""Imports and exports, against the files that PyArrow, pandas, Polars, DuckDB and NumPy write and read."""

import os
import random
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import recore
from numpy.testing import assert_array_equal

WORDS = ["the", "é", "1.5", "a\xa0b", "#", ","]
ROWS = np.arange(24, dtype=np.float32).reshape(6, 4) / 4 - 1
ARROW = pa.table(
    {"id": WORDS, "vector": pa.array(ROWS.tolist(), pa.list_(pa.float32())), "score": ROWS[:, 0]}
)
TEXT = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, ROWS, strict=True))


def read(keys, table="t", **options):
    with recore.open("s", read_only=True) as store:
        assert len(store.table(table)) == len(keys)
        return store.table(table).read(keys, **options)


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 4)


def write_dataset(path):
    pq.write_to_dataset(ARROW.append_column("day", [[0, 0, 1, 1, 2, 2]]), path, ["day"])
    pq.write_table(ARROW[:0], f"{path}/a-part-with-no-rows.parquet")
    for stray in ("_SUCCESS", ".part.parquet.crc", "README.md", "_temporary/0.parquet"):
        Path(path, stray).parent.mkdir(exist_ok=True)
        Path(path, stray).write_text("x")


def write_npz(save):
    def write(path):
        with open(path, "wb") as file:
            save(file, words=np.array(WORDS, ">U7"), vectors=ROWS, note=np.array({}))

    return write


def typed(kind):
    return lambda path: pq.write_table(ARROW.set_column(1, "vector", ARROW["vector"].cast(kind)), path)


def text(change):
    return lambda path: Path(path).write_bytes(change(TEXT).encode())


WRITERS = {
    **{
        f"parquet {codec}": lambda path, codec=codec: pq.write_table(ARROW, path, 4, compression=codec)
        for codec in ("none", "snappy", "gzip", "zstd", "lz4", "brotli")
    },
    **{
        f"feather {codec}": lambda path, codec=codec: pa.feather.write_feather(
            ARROW, path, codec, chunksize=4
        )
        for codec in ("uncompressed", "lz4", "zstd")
    },
    "float64": typed(pa.large_list(pa.float64())),
    "float16": typed(pa.list_(pa.float16(), 4)),
    "tensors": lambda path: pq.write_table(
        pa.table({"w": WORDS, "v": pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)}), path
    ),
    "stream": lambda path: write_stream(ARROW, path),
    "dataset": write_dataset,
    "pandas index": lambda path: ARROW.to_pandas().set_index("id").to_parquet(path),
    "pandas categories": lambda path: ARROW.to_pandas().astype({"id": "category"}).to_parquet(path),
    "polars": lambda path: pl.DataFrame(ARROW).write_parquet(path),
    "polars ipc": lambda path: pl.DataFrame(ARROW).write_ipc(path),
    "duckdb": lambda path: duckdb.from_arrow(ARROW).write_parquet(path),
    "npz": write_npz(np.savez),
    "compressed npz": write_npz(np.savez_compressed),
    "glove": text(str),
    "word2vec": text(lambda it: "6 4\n" + it.replace("\n", " \n")),
    "windows": text(lambda it: "\ufeff6 4\r\n\r\n" + it.replace("\n", "\r\n") + "\r\n"),
    "tabs": text(lambda it: it.replace(" ", "\t")),
    "aligned": text(lambda it: it.replace(" ", "   ").replace("\n", "\n  ").rstrip()),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_strings_and_their_rows_are_read(writer, command):
    WRITERS[writer]("in")
    assert "Imported 6 rows" in command("import s t in")
    assert_array_equal(read(WORDS), ROWS)


def test_a_table_format_that_keeps_old_parts_is_refused(command):
    write_dataset("in")
    Path("in/_delta_log").mkdir()
    assert "Delta Lake" in command("import s t in", status=1)


@pytest.mark.parametrize("ids", [range(6), range(101, 107), range(9, -9, -3)])
@pytest.mark.parametrize("write", [pq.write_table, pa.feather.write_feather])
def test_an_evenly_spaced_pandas_index_gives_the_keys(ids, write, command):
    frame = pd.DataFrame({"v": list(ROWS)}, pd.RangeIndex(ids, name="item"))
    write(table := pa.Table.from_pandas(frame), "in")
    assert table.column_names == ["v"]
    command("import s t in")
    assert_array_equal(read(ids), ROWS)
    write(table[2:], "in")
    assert "does not fit its 4 rows" in command("import s u in", status=1)
    write(pa.Table.from_pandas(frame.assign(clicks=7)), "in")
    assert "--key-column" in command("import s u in", status=1)


def test_no_other_column_stands_in_for_ids_that_cannot_be_keys(command):
    table = pa.table({"id": np.arange(6.0), "shop_id": [5] * 6, "v": ROWS.tolist()})
    pq.write_table(table, "floats")
    pq.write_to_dataset(table.rename_columns(["item", "count", "v"]), "partitioned", ["item"])
    np.savez("arrays.npz", item_id=np.arange(6.0), v=ROWS)
    for arguments in ("floats", "partitioned", "arrays.npz --tensor v"):
        assert "--dense" in command(f"import s t {arguments}", status=1)
    assert "names of its directories" in command("import s t partitioned --key-column item", status=1)
    pq.write_table(pa.table({"id": [1], "d0": [1.0], "d1": [0]}), "mixed")
    assert '"d1" is Int64' in command("import s t mixed --row-column d* --key-column id", status=1)
    pq.write_table(pa.table({"id": [1], "v": [[1]]}), "integers")
    assert "cast the rows" in command("import s t integers", status=1)


@pytest.mark.parametrize(
    "other", [{"n": [3], "v": [[1.0]]}, {"id": ["7"], "v": [[1.0]]}, {"id": [3], "w": [[1.0]]}]
)
def test_parts_must_agree_on_their_columns(other, command):
    pq.write_table(pa.table({"id": [7], "v": [[1.0]]}), "a")
    pq.write_table(pa.table(other), "b")
    assert 'the first file has integers in "id" and rows in ["v"]' in command("import s t a b", status=1)


def test_ambiguous_columns_are_chosen_with_flags(command):
    frame = pd.DataFrame(ROWS, columns=[f"d{at}" for at in range(4)]).assign(
        n=np.int8([-1, 0, 1, 2, 3, 4]), id=WORDS
    )
    frame.assign(a=list(ROWS), b=list(-ROWS)).to_parquet("in")
    assert "--row-column" in command("import s t in", status=1)
    assert "--key-column" in command("import s t in --row-column a", status=1)
    assert 'no column "m"; it has "d0" Float32' in command(
        "import s t in --row-column a --key-column m", status=1
    )
    assert "must be integers or strings" in command("import s t in --row-column a --key-column d0", status=1)
    assert not Path("s").exists()
    command("import s t in --row-column b --key-column n")
    command("import s wide in --row-column d* --key-column id")
    command("import s dense in --row-column a --dense")
    np.testing.assert_equal([-read(range(-1, 5)), read(WORDS, "wide"), read(range(6), "dense")], [ROWS] * 3)


@pytest.mark.parametrize(
    ("key", "row", "words"),
    [
        (None, [1.0, 2.0], 'column "id": the id of row 70000 is null'),
        (1, None, 'column "v": row 70000 is null'),
        (1, [1.0, None], "row 70000 has a null among its values"),
        (1, [1.0], "row 70000 has 1 values, and row 0 has 2"),
        (1, [1.0, 1e300], "row 70000 has 1e300"),
    ],
)
def test_nulls_and_uneven_rows_are_named(key, row, words, command):
    table = pa.table({"id": [*range(70_000), key], "v": [[1.0, 2.0]] * 70_000 + [row]})
    for write in (pq.write_table, pa.feather.write_feather):
        write(table, "in")
        assert words in command("import s t in --memory 4MiB", status=1)
    assert recore.open("s").tables() == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT + "short 1 2 3\n", "line 7 has 3 values"),
        (TEXT + "long 1 2 3 4 5\n", "line 7 has 5 values"),
        (TEXT + "bad 1 2 x 4\n", "line 7 has `x`"),
        (TEXT + "comma 0,5 1 2 3 4\n", "line 7 has `0,5`"),
        (TEXT + "huge 1 2 3 1e39\n", "too large for float32"),
        ("7 4\n" + TEXT, "6 words, but its first line says 7"),
        ("6 5\n" + TEXT, "line 2 has 4 values"),
        ("My vectors\n" + TEXT, "remove any title or header"),
        ("word 0 1 2 3\n" + TEXT, "remove any title or header"),
        (TEXT.replace(" ", ";"), "commas or semicolons"),
        (TEXT.replace("\n", "\r"), "CR alone"),
        (TEXT.encode("latin-1"), "line 2 is not UTF-8"),
        (TEXT.encode("utf-16"), "line 1 is not UTF-8"),
        (b"1 2\nw " + np.float32([1, 2]).tobytes(), "binary=False"),
        ("0.1 0.2\n0.3 0.4\n", "save a matrix that has no words"),
        ("a 0.1\t0.2\nb 0.3\t0.4\n", "end in one"),
        ("12 0.5\n-3 0.25\n", "--key-type"),
        ("w " * 3_000_000, "line 1 has over"),
    ],
    ids=lambda it: it if len(it) < 50 and isinstance(it, str) else "",
)
def test_bad_text_is_named(content, words, command):
    Path("in").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in command("import s t in", status=1)


def test_words_may_have_spaces_or_be_integers(command):
    Path("in").write_text("a 1 2\n. . . 3 4\nroute 66\t5 6\n")
    Path("ids").write_text(f"-1 1.0\n{2**63} 2.0\n")
    for line in ("t in", "ids ids --key-type integer", "words ids --key-type text"):
        command(f"import s {line}")
    assert read(["a", ". . .", "route 66"]).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert read([-1, 2**63], "ids").tolist() == read(["-1", str(2**63)], "words").tolist() == [[1], [2]]
    assert "line 1 is no 64-bit integer" in command("import s u in --key-type integer", status=1)


@pytest.fixture
def trained():
    with recore.open("s") as store:
        table = store.create_table("t", 4, recore.Adam(0.1), recore.Normal())
        table.update(WORDS, ROWS)
        table.write(WORDS[:1], [[1e-40, -0.0, 3.4e38, 1 / 3]])
        return table.read(WORDS, state=True)


@pytest.mark.parametrize(("name", "load"), [("t.parquet", pq.read_table), ("t.arrow", pa.feather.read_table)])
def test_columns_make_the_round_trip(trained, name, load, command):
    command(f"export s t {name} --state")
    columns = load(name).to_pydict()
    np.testing.assert_equal((columns["row"], columns["optimizer_state"]), read(columns["key"], state=True))
    command(f"import s again {name}")
    np.testing.assert_equal(read(WORDS, "again", state=True), trained)
    store = recore.open("s")
    assert [store.table("again").optimizer, store.table("again").steps] == [recore.Adam(0.1), 1]


@pytest.mark.parametrize(("name", "header"), [("t.vec", ["6 4"]), ("t.txt", [])])
def test_text_makes_the_round_trip(trained, name, header, command):
    Path("words").write_text("\r\n".join([*WORDS, "unused"]))
    command(f"export s t {name} --words words")
    lines = Path(name).read_text().split("\n")[:-1]
    assert lines[:-6] == header and sorted(line.split(" ")[0] for line in lines[-6:]) == sorted(WORDS)
    command(f"import s words {name}")
    command(f"export s t {name} --force")
    command(f"import s keys {name} --key-type integer")
    assert read(WORDS, "words").tobytes() == read(WORDS, "keys").tobytes() == trained[0].tobytes()
    Path("words").write_text("the\n")
    assert "no word for key" in command("export s t u.txt --words words", status=1)


def test_a_frozen_file_is_exported(trained, command):
    command("freeze s f")
    command("export f t t.parquet")
    assert duckdb.sql("select count(*), sum(len(row)) from 't.parquet'").fetchall() == [(6, 24)]


@pytest.mark.parametrize(
    "writer",
    ["parquet none", "parquet zstd", "feather uncompressed", "feather lz4", "stream", "compressed npz"],
)
def test_spoiled_bytes_never_crash_an_import(writer):
    WRITERS[writer]("whole")
    whole, rng, statuses = Path("whole").read_bytes(), random.Random(writer), []
    line = [Path(sys.executable).with_name("recore"), "import", "s", "t", "in", "--replace"]
    for _ in range(20 + 5 * int(os.environ.get("RECORE_FUZZ_SECONDS", 0))):
        spoiled, at = bytearray(whole), rng.randrange(len(whole))
        spoiled[at : at + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\0\0\0\x40", rng.randbytes(4), b""])
        Path("in").write_bytes(spoiled)
        done = subprocess.run(line, capture_output=True, timeout=30)
        assert done.returncode in (0, 1) and b"panicked" not in done.stderr, (at, done)
        statuses.append(done.returncode)
    assert 1 in statuses


@pytest.mark.parametrize("writer", ["parquet none", "feather lz4", "stream", "npz"])
def test_a_file_that_is_cut_short_is_refused(writer, command):
    WRITERS[writer]("in")
    os.truncate("in", os.path.getsize("in") - 8)
    assert "cut short" in command("import s t in", status=1)


def test_an_npz_members_checksum_is_checked(command):
    WRITERS["npz"]("in")
    Path("in").write_bytes(Path("in").read_bytes().replace(ROWS[5].tobytes(), ROWS[4].tobytes()))
    assert "checksum" in command("import s t in", status=1)
