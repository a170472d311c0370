"""Criteo's text forms: its tab-separated files, and the CSVs that other tools make of them.

A sample is a label, 13 counts and 26 hexadecimal ids.
"""

import csv
import gzip
import itertools
import re
import tarfile
import zlib
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import IO

import numpy as np

from .batches import COUNTS, IDS, DataError, Samples, log_scale
from .header import COLUMNS, is_header, places
from .unpack import text_of

#: The key of an empty id. No 32-bit id has it.
BLANK = 2**64 - 1

_SEPARATORS = "\t,;|"
_FIELD_END = re.compile(f"[{_SEPARATORS}]")
_MAX_TITLES = 10
_MAX_LINE = 1 << 16
_RUN = 2048
# Not three zeros after a point, since 1.000 may be a thousand.
_WHOLE = re.compile(r"([+-]?[0-9]{1,19}(\.(0{1,2}|0{4,20}))?)?")
_EXPONENT = re.compile(r"[+-]?[0-9]+(\.[0-9]*)?[eE]([+-][0-9]{1,3}|[0-9]{1,2})")
_HEX = re.compile("[0-9a-fA-F]{0,16}")
_ALL_HEX = re.compile(",".join([_HEX.pattern] * IDS))
#: How R, pandas, SQL and spreadsheets write an empty field, in lower case. None is a number or an id.
_MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])
#: A count can be -1, but an id cannot.
_MISSING_IDS = _MISSING | {"-1", "-1.0"}


def _is_header(line: str) -> bool:
    return is_header(_FIELD_END.split(line))


def _is_title(line: str) -> bool:
    fields = [field.strip(' "\n') for field in _FIELD_END.split(line)]
    return sum(map(bool, fields)) < COUNTS and not fields[0][:1].isdigit()


def _count(column: str, field: str) -> float:
    if _WHOLE.fullmatch(field):
        return float(field or 0)
    if field.lower() in _MISSING:
        return 0.0
    if _EXPONENT.fullmatch(field) and (count := float(field)).is_integer() and abs(count) < 1e19:
        return count
    raise ValueError(
        f"{column} is {field[:40]!r}, not a whole number like 1200, 1200.0 or 1.2E+03, nor empty"
    )


def _id(column: str, field: str) -> str:
    if _HEX.fullmatch(field):
        return field
    if field.lower() in _MISSING_IDS:
        return ""
    raise ValueError(f"{column} is {field[:40]!r}, not an id of up to 16 hexadecimal digits")


def _sample(fields: list[str]) -> tuple[list[float], list[int]]:
    """The label with the counts, and the keys."""
    numbers, ids = list(map(_count, COLUMNS, fields[: 1 + COUNTS])), fields[1 + COUNTS :]
    if fields[0].lower() in _MISSING or numbers[0] not in (0, 1):
        raise ValueError(f"the label is {fields[0][:40]!r}, not 0 or 1")
    if not _ALL_HEX.fullmatch(",".join(ids)):
        ids = list(map(_id, COLUMNS[1 + COUNTS :], ids))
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
        pick = itemgetter(*(places(head) if has_header else range(len(COLUMNS))))
        for record in records if has_header else itertools.chain([head], records):
            if has_header and record == head:  # Files joined end to end.
                continue
            if len(record) != len(head):
                raise ValueError(f"found {len(record)} fields, where the first line has {len(head)}")
            yield _sample([field.strip() for field in pick(record)])


def _joined(run: list[tuple[list[float], list[int]]]) -> Samples:
    numbers, ids = np.array([sample[0] for sample in run]), np.array([sample[1] for sample in run], np.uint64)
    return Samples(numbers[:, 0].astype(np.float32), log_scale(numbers[:, 1:]), ids.view(np.int64))


def read(path: Path) -> Iterator[tuple[Samples, float]]:
    parser, size = _Parser(), path.stat().st_size
    try:
        with path.open("rb") as raw, text_of(raw) as text:
            samples = parser.samples(text)
            while run := list(itertools.islice(samples, _RUN)):
                yield _joined(run), raw.tell() / size
    except (ValueError, csv.Error) as cause:
        raise DataError(f"{path}:{max(parser.line, 1)}: {cause}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError) as cause:
        packing = "tar archive" if isinstance(cause, tarfile.TarError) else "gzip data"
        raise DataError(
            f"{path}:{max(parser.line, 1)}: the {packing} is damaged or cut short ({cause})"
        ) from None
