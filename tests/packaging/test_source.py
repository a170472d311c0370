"""An install from the source needs neither framework, and compiles a framework's operators once."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_first_import_compiles_the_operators_for_all_later_ones(from_source):
    assert not list(from_source.package.rglob("ops.so"))
    assert "It needs a C++17 compiler" in from_source.attempt("python", "-c", "import recore.torch").stderr
    from_source.run("python", "-c", "import recore.torch", compiler=True)
    assert len(list(from_source.cache.iterdir())) == 1
    from_source.run("python", Path(__file__).with_name("user") / "train_torch.py", compiler=False)


def test_it_brings_the_sources_of_tensorflows_operators(from_source):
    sources = {path.name for path in ROOT.glob("bindings/tensorflow/*.[ch]pp")}
    assert sources and sources == {path.name for path in from_source.package.glob("tensorflow/*.[ch]pp")}


def test_it_requires_only_numpy(from_source):
    code = (
        "from importlib.metadata import requires; print(*(r for r in requires('recore') if 'extra' not in r))"
    )
    assert from_source.run("python", "-c", code) == "numpy>=1.23\n"


def test_the_sdist_has_all_that_the_build_reads_and_nothing_built(tmp_path):
    subprocess.run([sys.executable, "-m", "uv", "build", "--sdist", "--out-dir", tmp_path, ROOT], check=True)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as archive:
        names = {member.name.split("/", 1)[1] for member in archive if member.isfile()}
        assert len(names) == len(archive.getmembers())
    needed = [
        ".cargo/*",
        "Cargo.*",
        "include/*",
        "librecore/**/*.rs",
        "bindings/cpp/**/*.hpp",
        "bindings/tensorflow/*",
    ]
    assert {str(path.relative_to(ROOT)) for pattern in needed for path in ROOT.glob(pattern)} <= names
    assert not [name for name in names if ".so" in Path(name).suffixes]
