"""Writing frozen files."""

import json
import os
from collections.abc import Iterable
from typing import Literal

from . import _arguments as arguments
from . import _native
from ._checkpoint import Which, which
from ._settings import to_json
from ._store import Store, Table


def freeze(
    source: Store | Table | str | os.PathLike[str] | Iterable[str],
    path: str | os.PathLike[str],
    dtype: Literal["f32", "f16", "bf16", "int8"] | None = None,
    *,
    tables: Iterable[str] | None = None,
    checkpoint: Which | None = None,
) -> int:
    """Writes one read-only file for `recore.open` to map, without optimizer state. Returns its rows.

    Args:
        source: An open store or table, or servers' addresses: their rows as they are now. Or a directory or
            an `s3://` URL: its head checkpoint, which is read without loading it.
        path: The file, or an `s3://` URL. It replaces any other, once it is whole.
        dtype: What rows are held as; as in the source unless given.
        tables: The names of those to take; all unless given.
        checkpoint: One of the source's, whose rows to take instead.
    """
    if isinstance(source, Table):
        source, tables = source.store, [source.name] if tables is None else tables
    options = {
        "path": arguments.path(path),
        "tables": arguments.table_names(tables),
        "dtype": arguments.row_dtype(dtype),
        "checkpoint": None if checkpoint is None else which(checkpoint),
    }
    if isinstance(source, Store):
        written = source._native.freeze(to_json("options", options))
    else:
        written = _native.freeze(to_json("options", {"source": arguments.source(source), **options}))
    return int(json.loads(written)["rows"])
