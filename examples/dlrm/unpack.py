"""The text of a log that may be gzipped, in a tar archive, or both."""

import codecs
import gzip
import io
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, cast

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"BZh": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PAR1": "Parquet",
}
_NO_LOG = re.compile(r"\.|readme|licen[cs]e", re.IGNORECASE)
#: As in a gzipped archive of gzipped files.
_MAX_LAYERS = 3


def _log_in(archive: tarfile.TarFile) -> tarfile.TarInfo:
    """Criteo's own archive has `train.txt`, a `test.txt` with no labels, and a readme."""
    logs = []
    for member in archive:
        name = PurePosixPath(member.name).name
        if member.isfile() and not _NO_LOG.match(name):
            if name.lower().partition(".")[0] == "train":
                return member
            logs.append(member)
    if len(logs) != 1:
        names = [member.name for member in logs[:10]]
        raise ValueError(f"the archive needs one log, or one named train, and has {names}; unpack it")
    return logs[0]


@contextmanager
def text_of(data: IO[bytes], layers: int = 0) -> Iterator[IO[str]]:
    """The first bytes tell the format, whatever the file's name."""
    start = data.read(512)
    data.seek(0)
    for magic, name in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise ValueError(f"this is {name}; give a text file, plain, gzipped or in a tar archive")
    if layers > _MAX_LAYERS:
        raise ValueError("this is packed many times over; unpack it")
    if start.startswith(b"\x1f\x8b"):
        with gzip.GzipFile(fileobj=data) as inner, text_of(cast(IO[bytes], inner), layers + 1) as text:
            yield text
            while inner.read(1 << 20):  # The checksum is at the end, after an archive's other files.
                pass
    elif start[257:262] == b"ustar" and b"\0" in start:
        with tarfile.open(fileobj=data, mode="r:") as archive:
            log = cast(IO[bytes], archive.extractfile(_log_in(archive)))
            with text_of(log, layers + 1) as text:
                yield text
    else:
        is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # The fields that matter are ASCII, so a stray byte is an error only if it falls in one of them.
        text = io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8-sig", errors="replace")
        yield text
        text.detach()  # Dropping it would close the layer below, which is still read.
