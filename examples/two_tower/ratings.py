"""Who picked which item, from a file or made up. Every rating counts as a pick, whatever its value."""

import csv
import itertools
import re
from array import array
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

#: In the order that they are tried. MovieLens has the first.
_SEPARATORS = ("::", "\t", ";", "|", ",", " ")
_NAMES = {
    "user": "(user|customer|member|reviewer|visitor)(id)?|uid",
    "item": "(item|movie|product|book|song|track|video|article)(id)?|iid|(parent)?asin|isbn",
    "rating": "rating|score|stars",
    "time": "(unix|event|review|created)*(date|time|timestamp|datetime)|ts|createdat",
}
#: A header is among this many lines, and what comes before it is a title.
_HEAD = 10


class Split(NamedTuple):
    users: int
    items: int
    #: Pairs of a user's number and an item's. `test` has each user's last, in order of user.
    train: Tensor
    test: Tensor


def generate(users: int = 2000, items: int = 1000, picks: int = 30) -> Tensor:
    """Users and items have hidden tastes, and some items are popular."""
    generator = torch.Generator().manual_seed(0)
    tastes, traits, popularity = (
        torch.randn(shape, generator=generator) for shape in ((users, 8), (8, items), (items,))
    )
    picked = (tastes @ traits + popularity).softmax(1).multinomial(picks, generator=generator)
    order = torch.rand(users, picks, generator=generator).argsort(1)
    return torch.stack([torch.arange(users).repeat_interleave(picks), picked.gather(1, order).flatten()], 1)


def split(pairs: Tensor) -> Split:
    """Holds out the last pair of each user who has several."""
    user, counts = pairs[:, 0], pairs[:, 0].bincount()
    last = user.argsort(stable=True)[counts.cumsum(0) - 1][counts > 1]
    if not len(last):
        raise ValueError("no user has two ratings, so there is none to hold out")
    kept = torch.ones(len(pairs), dtype=torch.bool).index_fill(0, last, False)
    return Split(len(counts), int(pairs[:, 1].max()) + 1, pairs[kept], pairs[last])


def read(path: Path) -> Tensor:
    """Pairs of a user's number and an item's, in order of time. Ids are text, numbered as they first come."""
    numbers: tuple[dict[str, int], ...] = ({}, {})
    pairs, times = array("q"), array("d")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = _Lines(file)
        try:
            for *ids, time in _records(lines):
                pairs.extend(seen.setdefault(it, len(seen)) for seen, it in zip(numbers, ids, strict=True))
                times.append(_time(time))
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}:{lines.number}: {error}") from None
    if not times:
        raise ValueError(f"{path} has no ratings")
    order = torch.frombuffer(times, dtype=torch.float64).argsort(stable=True)
    return torch.frombuffer(pairs, dtype=torch.int64).view(-1, 2)[order]


class _Lines:
    """Those that are neither blank nor comments, with the first few read ahead."""

    def __init__(self, file: Iterator[str]) -> None:
        self._rest = (it for it in enumerate(file, 1) if it[1].strip(' \t\n\x1a,;|"') and it[1][:2] != "# ")
        self._head = list(itertools.islice(self._rest, _HEAD))
        self.head, self.number = [line for _, line in self._head], 1

    def __iter__(self) -> Iterator[str]:
        for self.number, line in itertools.chain(self._head, self._rest):  # noqa: B020
            yield line


def _fields(line: str, separator: str) -> list[str]:
    if separator == "::":
        return [field.strip() for field in line.split(separator)]
    line = line.strip() if separator == " " else line
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _records(lines: _Lines) -> Iterator[tuple[str, str, str]]:
    """Each one's user, item and time."""
    if not lines.head:
        return
    if any("\0" in line for line in lines.head):
        raise ValueError("this is not UTF-8 text; unpack it, or save it as CSV")
    separator = next((it for it in _SEPARATORS if it in re.sub('".*?"', "", lines.head[-1])), ",")
    skipped, places, count = _layout([_fields(line, separator) for line in lines.head])
    for line in itertools.islice(lines, skipped, None):
        fields = _fields(line, separator)
        if len(fields) < count or any(fields[count:]):
            raise ValueError(f"found {len(fields)} fields, but the file's first row has {count}")
        user, item, rating, time = (fields[places[name]] if name in places else "0" for name in _NAMES)
        if not (user and item):
            raise ValueError("the user or the item is empty")
        if not re.fullmatch(r"[-+]?\d*[.,]?\d*([eE][-+]?\d+)?", rating):
            raise ValueError(f"the rating is {rating[:40]!r}, not a number")
        yield user, item, time


def _layout(head: list[list[str]]) -> tuple[int, dict[str, int], int]:
    """How many lines come before the ratings, which column holds what, and how many there are."""
    for number, fields in enumerate(head, 1):
        words = [re.sub(r"[\W_]", "", field.lower()) for field in fields]
        places = {
            name: place
            for name, pattern in _NAMES.items()
            for place, word in enumerate(words)
            if re.fullmatch(pattern, word)
        }
        if {"user", "item"} <= places.keys():
            return number, places, len(fields)
        if len(places) > 1 and min(places.get(name, 2) for name in ("rating", "time")) < 2:
            raise ValueError(
                "the header must name a user's column and an item's, such as user_id and item_id"
            )
    # Any other header has no digit, though the ratings do. A title has one field.
    has_digits = [any(map(str.isdigit, "".join(fields))) for fields in head]
    is_data = [
        sum(map(bool, it)) > 1 and has >= has_digits[-1] for it, has in zip(head, has_digits, strict=True)
    ]
    skipped = is_data.index(True) if any(is_data) else 0
    first = list(itertools.dropwhile(lambda field: not field, reversed(head[skipped])))[::-1]
    if not 2 <= len(first) <= len(_NAMES):
        raise ValueError(
            f"found {len(first)} fields; give user, item, rating and time, of which the last two may be left "
            "out, or a header that names them"
        )
    names = [*_NAMES][: len(first)]
    if len(first) == 3 and len(first[2]) >= len("20240131"):
        names[2] = "time"
    return skipped, {name: place for place, name in enumerate(names)}, len(first)


def _time(text: str) -> float:
    if re.fullmatch(r"-?\d+(\.\d*)?", text):
        return float(text)
    try:
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        raise ValueError(f"the time is {text[:40]!r}; write a number, or as in 2024-01-31 09:30:00") from None
    return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()
