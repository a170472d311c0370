"""The frameworks' operator libraries: those that the wheel brought, or else compiled on first use."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Literal

Operators = Literal["torch", "tensorflow", "recstore", "report"]

_PACKAGE = Path(__file__).parent
_FLAGS = ["-O2", "-fPIC", "-shared", "-std=c++17", "-fvisibility=hidden"]
_OWN_FLAGS = {"torch": ["-DTORCH_TARGET_VERSION=0x020a000000000000"], "tensorflow": [], "": []}
_SONAMES = {"torch": "libtorch_cpu.so", "tensorflow": "libtensorflow_framework.so.2"}

#: Each library's framework, if it has one, and its place in the wheel, which is beside its sources.
LIBRARIES = {
    "torch": ("torch", "recore/torch/ops.so"),
    "tensorflow": ("tensorflow", "recore/tensorflow/ops.so"),
    "recstore": ("torch", "recstore/lib_recstore_ops.so"),
    "report": ("", "recstore/report/libreport.so"),
}


def _prebuilt(operators: Operators) -> Path:
    return _PACKAGE.parent / LIBRARIES[operators][1]


def _sources(operators: Operators) -> list[Path]:
    return sorted(_prebuilt(operators).parent.glob("*.[ch]pp"))


def build(operators: Operators, root: Path, library: Path, core: str | None = None) -> None:
    """Compiles operators with the headers of the framework at `root`, which find librecore in `core`."""
    framework, core = LIBRARIES[operators][0], core or f"$ORIGIN/{os.path.relpath(_PACKAGE, library.parent)}"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        # An empty library records the dependency without symbol versions, which differ between releases.
        stub, partial = Path(scratch, "stub.so"), Path(scratch, library.name)
        sources = [source for source in _sources(operators) if source.suffix == ".cpp"]
        includes = ["-isystem", root / "include", "-I", _PACKAGE / "include"]
        # Errors name their source file, which should not depend on where it was compiled.
        names = [f"-ffile-prefix-map={package.parent}/=" for package in (root, _PACKAGE)]
        libraries = [_PACKAGE / "librecore.so.0", "-Xlinker", f"-rpath={core}"]

        def run(*arguments: object) -> None:
            subprocess.run([*compiler, *map(str, arguments)], check=True, capture_output=True, text=True)

        if framework:
            run("-shared", "-x", "c", os.devnull, f"-Wl,-soname,{_SONAMES[framework]}", "-o", stub)
            libraries = ["-Wl,--no-as-needed", stub, *libraries]
        run(*_FLAGS, *_OWN_FLAGS[framework], *includes, *names, *sources, *libraries, "-o", partial)
        partial.replace(library)  # Ranks that start together never load half a file.


def library(operators: Operators, root: Path = _PACKAGE, version: str = "") -> Path:
    """The file to load, once the framework, of that version at `root`, is imported."""
    if (prebuilt := _prebuilt(operators)).exists():
        return prebuilt
    inputs = [*_sources(operators), *sorted((_PACKAGE / "include").rglob("*.h*")), Path(__file__)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs))
    digest.update(repr((version, _PACKAGE, platform.machine(), platform.libc_ver())).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "recore")
    compiled = cache / f"{operators}-{digest.hexdigest()[:16]}" / prebuilt.name
    try:
        if not compiled.exists():
            build(operators, root, compiled, str(_PACKAGE))
    except (OSError, subprocess.CalledProcessError) as cause:
        raise ImportError(
            f"recore could not compile its operators for {operators} into {cache}. "
            "It needs a C++17 compiler (set CXX) and "
            f"a writable cache (set XDG_CACHE_HOME).\n{getattr(cause, 'stderr', None) or cause}"
        ) from None
    return compiled
