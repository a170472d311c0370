"""Tells a log's header from a sample, and finds the columns that it names."""

import re
from collections import defaultdict

from .batches import COUNTS, IDS

COLUMNS = ["Label", *(f"I{n + 1}" for n in range(COUNTS)), *(f"C{n + 1}" for n in range(IDS))]

_LABELS = ("label", "labels", "click", "clicked", "target", "y")
#: What pandas, R and Kaggle call a column that numbers the rows.
_INDEX = re.compile(r"|id|index|unnamed: \d+")
_NUMBER = re.compile(r"[+-]?[0-9][0-9.]*")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,4})")


def _names(fields: list[str]) -> list[str]:
    return [field.strip('# "\n').lower() for field in fields]


def is_header(fields: list[str]) -> bool:
    """A sample has a number for its label. It is never 0, 1, 2 and so on to 39, which pandas writes."""
    names = [name for name in _names(fields) if not _INDEX.fullmatch(name)]
    if any(names == [str(first + n) for n in range(len(COLUMNS))] for first in (0, 1)):
        return True
    return "i1" in names or (len(set(names)) >= len(COLUMNS) and not any(map(_NUMBER.fullmatch, names)))


def _series(names: list[str], length: int) -> list[int]:
    """The places of the only run of that length, such as `int_0` to `int_12`, in the order of its numbers."""
    by_stem = defaultdict(list)
    for place, name in enumerate(names):
        if numbered := _NUMBERED.fullmatch(name):
            by_stem[numbered[1]].append((int(numbered[2]), place))
    runs = [sorted(run) for run in by_stem.values() if len(run) == len(dict(run)) == length]
    return [place for _, place in runs[0]] if len(runs) == 1 else []


def places(header: list[str]) -> list[int]:
    """Of each of COLUMNS. Names that do not tell counts from ids are taken to be in that order."""
    names = _names(header)
    named = [place for place, name in enumerate(names) if not _INDEX.fullmatch(name)]
    counts, ids = _series(names, COUNTS), _series(names, IDS)
    others = [place for place in named if place not in counts + ids]
    labels = [place for place in others if names[place] in _LABELS]
    if not labels and others == named[:1]:
        labels = others
    if counts and ids and len(labels) == 1:
        return labels + counts + ids
    if "i1" in names:
        for column in COLUMNS:
            if (count := names.count(column.lower())) != 1:
                raise ValueError(
                    f"the header has {count} columns named {column}; it needs Label, I1-I13 and C1-C26"
                )
        return [names.index(column.lower()) for column in COLUMNS]
    if len(named) == len(COLUMNS) and not (counts or ids):
        label = labels[0] if len(labels) == 1 else named[0]
        return [label] + [place for place in named if place != label]
    raise ValueError(
        "the header does not show which columns are the label, the 13 counts and the 26 ids; name them "
        "Label, I1-I13 and C1-C26"
    )
