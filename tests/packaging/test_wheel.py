"""The wheel works in a new environment, with no compiler."""

import shlex
import stat
import zipfile
from pathlib import Path

import pytest
import recore

USER = Path(__file__).with_name("user")


def check_training(environment, script):
    losses, error = environment.run("python", USER / script).split("\n", 1)
    first, last = map(float, losses.split())
    assert first == 1 and last < 1e-3
    assert '"absent"' in error
    assert not environment.cache.exists()


def test_it_trains_a_pytorch_model_whose_store_its_command_reads(from_wheel):
    check_training(from_wheel, "train_torch.py")
    assert "item" in from_wheel.run("recore", "inspect", "trained")


def test_it_trains_a_keras_model(from_wheel):
    check_training(from_wheel, "train_keras.py")


def test_it_has_recstores_modules_and_operators(from_wheel):
    code = """
import torch
from python.pytorch.recstore import DistTensor
print(DistTensor((3, 2), torch.float32, "t", lambda shape, dtype: torch.ones(shape))[[2]].tolist())
"""
    assert from_wheel.run("python", "-c", code) == "[[1.0, 1.0]]\n"
    assert not from_wheel.cache.exists()


def test_it_holds_each_binary_once_and_no_links(wheel):
    assert wheel.name.startswith(f"recore-{recore.__version__}-cp310-abi3-")
    with zipfile.ZipFile(wheel) as archive:
        files = archive.infolist()
        binaries = [file.filename for file in files if archive.read(file).startswith(b"\x7fELF")]
    assert not any(stat.S_ISLNK(file.external_attr >> 16) for file in files)
    assert sorted(binaries) == [
        f"recore-{recore.__version__}.data/scripts/recore",
        "recore/_native.abi3.so",
        "recore/librecore.so.0",
        "recore/tensorflow/ops.so",
        "recore/torch/ops.so",
        "recstore/lib_recstore_ops.so",
        "recstore/report/libreport.so",
    ]


@pytest.fixture(scope="module")
def flags(from_wheel):
    return shlex.split(from_wheel.run("python", "-m", "recore", "--cflags", "--libs"))


def test_its_flags_build_a_program(from_wheel, flags):
    from_wheel.run("cc", USER / "version.c", *flags, "-o", "version", compiler=True)
    assert from_wheel.run("./version") == f"{recore.__version__}\n"


def test_its_flags_build_a_library_that_sees_pythons_stores(from_wheel, flags):
    source = USER / "plugin.cpp"
    from_wheel.run("c++", "-std=c++17", "-shared", "-fPIC", source, *flags, "-o", "plugin.so", compiler=True)
    host = """
import ctypes
first_value = ctypes.CDLL("./plugin.so").first_value  # Before recore, so it finds the library by itself.
first_value.argtypes, first_value.restype = [ctypes.c_char_p, ctypes.c_uint64], ctypes.c_float

import recore
with recore.open(name="shared") as store:
    store.create_table("item", 2).write([7], [[2.5, 0]])
    print(first_value(b"shared", 7))
"""
    assert from_wheel.run("python", "-c", host) == "2.5\n"


def test_each_flag_can_be_had_alone(from_wheel, flags):
    cflags, libs = (from_wheel.run("python", "-m", "recore", option) for option in ("--cflags", "--libs"))
    assert shlex.split(cflags) == [f"-I{from_wheel.package}/include"]
    assert shlex.split(cflags + libs) == flags
    assert "give --cflags, --libs or both" in from_wheel.attempt("python", "-m", "recore").stderr
