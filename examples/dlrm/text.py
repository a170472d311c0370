"""Criteo's text forms: its tab-separated files and Kaggle's CSVs, gzipped or not.

A sample is a label, 13 counts and 26 hexadecimal ids. A header, if there is one, names the columns
Label, I1 to I13 and C1 to C26, in any order and among others.
"""

import codecs
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np

from .batches import COUNTS, IDS, DataError, Samples, log_scale

COLUMNS = ["Label", *(f"I{n + 1}" for n in range(COUNTS)), *(f"C{n + 1}" for n in range(IDS))]

#: The key of an empty id. No 32-bit id has it.
BLANK = 2**64 - 1

_SEPARATORS = "\t,;|"
_FIELD_END = re.compile(f"[{_SEPARATORS}]")
_MAX_TITLES = 10
_MAX_LINE = 1 << 16
_RUN = 2048
# No more than two zeros after a point, since 1.000 may be a thousand.
_WHOLE = re.compile(r"([+-]?[0-9]{1,19}(\.0{1,2})?)?")
_HEX = re.compile("[0-9a-fA-F]{0,16}")
_ALL_HEX = re.compile(",".join([_HEX.pattern] * IDS))
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PAR1": "Parquet",
}


def _decoded(raw: io.BufferedReader) -> IO[str]:
    data: io.BufferedReader | gzip.GzipFile = (
        gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    )
    start = data.peek(8)
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"this is {name}; give a text file, plain or gzipped")
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # The fields that matter are ASCII, so a stray byte is an error only if it falls in one of them.
    return io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def _is_header(line: str) -> bool:
    return "i1" in (name.strip(' "\n') for name in _FIELD_END.split(line.lower()))


def _is_title(line: str) -> bool:
    fields = [field.strip(' "\n') for field in _FIELD_END.split(line)]
    return sum(map(bool, fields)) < COUNTS and not fields[0][:1].isdigit()


def _places(header: list[str]) -> list[int]:
    names = [name.strip("# ").lower() for name in header]
    for column in COLUMNS:
        if (count := names.count(column.lower())) != 1:
            raise ValueError(
                f"the header has {count} columns named {column}; it needs Label, I1-I13 and C1-C26"
            )
    return [names.index(column.lower()) for column in COLUMNS]


def _count(column: str, field: str) -> float:
    if not _WHOLE.fullmatch(field):
        raise ValueError(f"{column} is {field[:40]!r}, not a whole number like 1200 or 1200.0, nor empty")
    return float(field or 0)


def _sample(fields: list[str]) -> tuple[list[float], list[int]]:
    """The label with the counts, and the keys."""
    numbers, ids = list(map(_count, COLUMNS, fields[: 1 + COUNTS])), fields[1 + COUNTS :]
    if not fields[0] or numbers[0] not in (0, 1):
        raise ValueError(f"the label is {fields[0][:40]!r}, not 0 or 1")
    if not _ALL_HEX.fullmatch(",".join(ids)):
        column, field = next(
            pair for pair in zip(COLUMNS[1 + COUNTS :], ids, strict=True) if not _HEX.fullmatch(pair[1])
        )
        raise ValueError(f"{column} is {field[:40]!r}, not an id of up to 16 hexadecimal digits")
    return numbers, [int(field, 16) if field else BLANK for field in ids]


class _Parser:
    def __init__(self) -> None:
        self.line = 0

    def _lines(self, text: IO[str]) -> Iterator[str]:
        while True:
            self.line += 1
            if not (line := text.readline(_MAX_LINE)):
                return
            if len(line) == _MAX_LINE:
                raise ValueError(f"the line is over {_MAX_LINE} characters long")
            is_comment = line.startswith(("#", "sep=")) and len(_FIELD_END.findall(line)) < COUNTS
            if line.strip(_SEPARATORS + ' "\n\x1a') and not is_comment:
                yield line

    def _first_record(self, lines: Iterator[str]) -> str | None:
        """Passes over titles: a few lines of a few fields each, which a header then follows."""
        start = None
        for line in itertools.islice(lines, _MAX_TITLES):
            start = start or self.line
            if _is_header(line):
                return line
            if _is_title(line):
                continue
            if self.line == start:
                return line
            break
        if start is None:
            return None
        self.line = start
        raise ValueError(
            f"expected a header, or a label, 13 counts and 26 ids, separated by one of {_SEPARATORS!r}"
        )

    def samples(self, text: IO[str]) -> Iterator[tuple[list[float], list[int]]]:
        lines = self._lines(text)
        if (first := self._first_record(lines)) is None:
            return
        separator, has_header = max(_SEPARATORS, key=first.count), _is_header(first)
        records = csv.reader(
            itertools.chain([first], lines), delimiter=separator, skipinitialspace=True, strict=True
        )
        head = next(records)
        if not has_header and (len(head) < len(COLUMNS) or any(map(str.strip, head[len(COLUMNS) :]))):
            raise ValueError(
                f"found {len(head)} fields separated by {separator!r}, but a sample has {len(COLUMNS)}: "
                "a label, 13 counts and 26 ids. Other layouts need a header of Label, I1-I13 and C1-C26"
            )
        pick = itemgetter(*(_places(head) if has_header else range(len(COLUMNS))))
        for record in records if has_header else itertools.chain([head], records):
            if has_header and record == head:  # Files joined end to end.
                continue
            if len(record) != len(head):
                raise ValueError(f"found {len(record)} fields, where the first line has {len(head)}")
            yield _sample([field.strip() for field in pick(record)])


def read(path: Path) -> Iterator[tuple[Samples, float]]:
    parser = _Parser()
    with path.open("rb") as raw:
        size = path.stat().st_size
        try:
            text = _decoded(raw)  # Held, since dropping it would close the file.
            samples = parser.samples(text)
            while run := list(itertools.islice(samples, _RUN)):
                numbers, ids = (
                    np.array([sample[0] for sample in run]),
                    np.array([sample[1] for sample in run], np.uint64),
                )
                labels = numbers[:, 0].astype(np.float32)
                yield Samples(labels, log_scale(numbers[:, 1:]), ids.view(np.int64)), raw.tell() / size
        except (ValueError, csv.Error) as cause:
            raise DataError(f"{path}:{max(parser.line, 1)}: {cause}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as cause:
            raise DataError(
                f"{path}:{max(parser.line, 1)}: the gzip data is damaged or cut short ({cause})"
            ) from None
