"""Compiles `ops.cpp` on first use, and loads it."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("ops.cpp")
_PACKAGE = _SOURCE.parent.parent
_FLAGS = [
    "-O2",
    "-fPIC",
    "-shared",
    "-std=c++17",
    "-fvisibility=hidden",
    "-DTORCH_TARGET_VERSION=0x020a000000000000",
]


def _compile(library: Path) -> None:
    torch_root = Path(torch.__file__).parent
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    # No rpath: both libraries are loaded by now, and the loader matches them by SONAME.
    inputs = [f"-I{torch_root}/include", f"-I{_PACKAGE}/include", str(_SOURCE), f"{_PACKAGE}/librecore.so.0"]
    inputs += [f"-L{torch_root}/lib", "-ltorch_cpu"]
    library.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that ranks which start together never load half a file.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        partial = Path(scratch, library.name)
        subprocess.run(
            [*compiler, *_FLAGS, *inputs, "-o", str(partial)], check=True, capture_output=True, text=True
        )
        partial.replace(library)


def load() -> None:
    if torch.__version__ < "2.10":
        raise ImportError(f"recore.torch needs PyTorch 2.10 or later; this is {torch.__version__}")
    build = (
        _SOURCE.read_bytes()
        + repr((_FLAGS, torch.__version__, platform.machine(), platform.libc_ver())).encode()
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recore")
    library = cache / f"torch-ops-{hashlib.sha256(build).hexdigest()[:16]}.so"
    try:
        if not library.exists():
            _compile(library)
    except (OSError, subprocess.CalledProcessError) as cause:
        raise ImportError(
            f"recore.torch could not compile its operators into {cache}. "
            "It needs a C++17 compiler (set CXX) and "
            f"a writable cache (set XDG_CACHE_HOME).\n{getattr(cause, 'stderr', None) or cause}"
        ) from None
    torch.ops.load_library(str(library))
