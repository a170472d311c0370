"""String ids against `xxhash`, and a table as Arrow's stream."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import recore
import xxhash
from numpy.testing import assert_array_equal

WORDS = ["", "a", "é", "a\0b", "日本語のテキスト", "🙂" * 5, "x" * 129, "y" * 3000, "a"]
KEYS = np.array([xxhash.xxh3_64_intdigest(it.encode()) for it in WORDS], np.uint64).view(np.int64)

COLUMNS = {
    "list": list,
    "tuple": tuple,
    "bytes": lambda words: [it.encode() for it in words],
    "numpy": np.array,
    "numpy objects": lambda words: np.array(words, object),
    "numpy bytes": lambda words: np.array([it.encode() for it in words]),
    "numpy StringDType": lambda words: np.array(words, np.dtypes.StringDType()),
    "arrow": pa.array,
    "arrow slice": lambda words: pa.array([None, *words, None])[1:-1],
    "arrow large": lambda words: pa.array(words, pa.large_string()),
    "arrow view": lambda words: pa.array(words, pa.string_view()),
    "arrow binary": lambda words: pa.array([it.encode() for it in words]),
    "arrow chunks": lambda words: pa.chunked_array([words[:2], [], words[2:]], pa.string()),
    "arrow dictionary": lambda words: pa.array(words).dictionary_encode(),
    "arrow large dictionary": lambda words: pa.array([*map(str, range(999)), *words]).dictionary_encode()[
        999:
    ],
    "pandas": lambda words: pd.Series(words, index=range(50, 50 - len(words), -1)),
    "pandas objects": lambda words: pd.Series(words, dtype=object),
    "pandas categories": lambda words: pd.Series(words, dtype="category"),
    "pandas index": pd.Index,
    "polars": pl.Series,
    "polars categories": lambda words: pl.Series(words, dtype=pl.Categorical),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_every_kind_of_column_has_xxh3s_keys(kind, store):
    column, table = COLUMNS[kind](WORDS), store.create_table("t", 1)
    keys = recore.hash(column)
    assert keys.dtype == np.int64 and keys.tolist() == KEYS.tolist()
    table.write(column, np.arange(len(WORDS))[:, None])
    assert table.read(KEYS).ravel().tolist() == [0, 8, 2, 3, 4, 5, 6, 7, 8]


def test_shapes_are_kept():
    assert recore.hash("abc") == 0x78AF5F94892F3950 and recore.hash([]).shape == (0,)
    for nested in (
        [WORDS[:2], WORDS[2:4]],
        np.array(WORDS[:4]).reshape(2, 2),
        pd.DataFrame([WORDS[:2], WORDS[2:4]]),
    ):
        assert_array_equal(recore.hash(nested), KEYS[:4].reshape(2, 2))
    many = np.arange(70_000).astype(str)
    assert_array_equal(recore.hash(many), recore.hash(pa.array(many)))


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (["a", None], "id 1 .* None"),
        (["a", 1], "id 1 .* 1"),
        ([1, "a"], "id 0 .* 1"),
        (["a", "\ud800"], "id 1 must be Unicode"),
        (pa.chunked_array([["a"], ["b", None]]), "row 2 is null"),
        (pa.array(["a", None]).dictionary_encode(), "row 1 is null"),
        (pd.Series(["a", None]), "row 1 is null"),
        (pl.Series(["a", None]), "row 1 is null"),
        (np.ma.array(["a", "b"], mask=[0, 1]), "masked"),
    ],
)
def test_what_is_no_string_is_refused(ids, words, store):
    for call in (recore.hash, store.create_table("t", 1).read):
        with pytest.raises(recore.InvalidArgumentError, match=words):
            call(ids)


def test_a_container_that_is_no_sequence_is_named():
    with pytest.raises(recore.InvalidArgumentError, match="a set; make a list"):
        recore.hash({"a"})


def test_integers_are_never_hashed(store):
    table = store.create_table("t", 1)
    for ids in (pa.array([5]), pl.Series([5]), pd.Series([5]), np.array([5])):
        table.update(ids, [[-1]])
        with pytest.raises(recore.InvalidArgumentError, match=r"strings|text"):
            recore.hash(ids)
    assert len(table) == 1 and 5 in table and "5" not in table


def test_every_call_takes_strings(store):
    table = store.create_table("t", 1, recore.SGD(1))
    table.update(["a", "", "b"], [[-1], [-2]], [0, 2, 3], padding="")
    assert table.pool(["a", "b", "c"], [0, 3]).tolist() == [[3]] and "" not in table
    assert table.delete(["a", "c"]) == 1 and table.contains(["a", "b"]).tolist() == [False, True]
    with pytest.raises(recore.InvalidArgumentError, match="one dimension"):
        table.read("ab")


@pytest.mark.everywhere
def test_a_table_is_an_arrow_stream(store, rows_of):
    table, keys = store.create_table("t", 300), np.arange(-5, 5000)
    table.write(keys, rows_of(keys, 300))
    read = pa.table(table).sort_by("key")
    assert read["key"].num_chunks and read["key"].to_pylist() == keys.tolist()
    assert_array_equal(read["row"].combine_chunks().flatten(), rows_of(keys, 300).ravel())


def test_pandas_polars_and_duckdb_read_it(store):
    table = store.create_table("t", 2)
    table.write([-1, 3], [[1, 2], [3, 4]])
    assert sorted(pd.DataFrame.from_arrow(table).row.map(tuple)) == [(1, 2), (3, 4)]
    assert pl.DataFrame(table).sort("key").rows() == [(-1, [1, 2]), (3, [3, 4])]
    items = table  # noqa: F841
    assert duckdb.sql("select sum(key), sum(row[2]) from items").fetchall() == [(2, 6)]
    stream = pa.RecordBatchReader.from_stream(table)
    store.drop_table("t")
    with pytest.raises(pa.ArrowException, match="was dropped"):
        stream.read_all()
