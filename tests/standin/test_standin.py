"""All of recore above the vendors' libraries, on a stand-in for them; and what it says with no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import recore

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PACKAGE = Path(recore.__file__).parent
VENDORS = {"cuda": ("cuda", ""), "hip5": ("hip", "5"), "hip6": ("hip", "6")}
KERNELS = ["librecore/copy/src/gpu", "librecore/cache/src/kernels"]

HIPRTC = """
import ctypes.util, pathlib, sys
from compile_kernels import compile_with, source_of
library = ctypes.CDLL(ctypes.util.find_library("hiprtc") or ctypes.util.find_library("amdhip64"))
options = ["--gpu-architecture=" + sys.argv[2], "-ffp-contract=off", "-std=c++17"]
code = compile_with(library, "hiprtc", source_of(pathlib.Path(sys.argv[1])), options, "Code")
assert b"update_rows" in code and sys.argv[2].encode() in code
"""

OVERRUN = """
from device_memory import standin
start = standin.standin_allocate(0, 16)
standin.standin_queue(start + 16, start, 4, None)
standin.standin_run(None)
"""

OPEN = """
import recore.transfer
try:
    recore.transfer.Copier({!r})
except recore.UnavailableError as error:
    print(error)
"""


def run(*command, **environment):
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pytest_on(*arguments, **environment):
    run(sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", *arguments, **environment)


@pytest.fixture(scope="module")
def calls_test(standin):
    program, includes = (
        Path(standin, "calls_test"),
        ["-I", ROOT / "include", "-I", ROOT / "bindings/cpp/include"],
    )
    libraries = [PACKAGE / "librecore.so.0", "-L", standin, "-lcuda", "-pthread"]
    run(
        "c++", "-std=c++17", "-Wall", "-Werror", *includes, HERE / "calls_test.cpp", *libraries, "-o", program
    )
    return program


@pytest.mark.parametrize(("vendor", "release"), VENDORS.values(), ids=VENDORS)
def test_table_calls(standin, calls_test, vendor, release):
    run(calls_test, vendor, LD_LIBRARY_PATH=f"{standin}:{PACKAGE}", STANDIN_HIP=release)


@pytest.mark.parametrize(("device", "chosen"), [("cuda:0", ""), ("hip:0", "not numpy")])
def test_copiers(standin, device, chosen):
    pytest_on(
        HERE / "copier_cases.py",
        "-k",
        chosen,
        LD_LIBRARY_PATH=standin,
        STANDIN_DEVICE=device,
    )


def test_caches(standin):
    pytest_on(HERE / "cache_cases.py", LD_LIBRARY_PATH=standin)


def test_the_caches_histories_as_hip_under_address_sanitizer(build_standin):
    flags = ["-g", "-fsanitize=address,alignment", "-fno-sanitize-recover=all"]
    directory = build_standin("cuda.c", "hip.c", flags=flags)
    runtime = run("cc", "-print-file-name=libasan.so").strip()
    sanitized = {"LD_LIBRARY_PATH": directory, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    options = {"STANDIN_DEVICE": "hip:1", "RECORE_HISTORIES": "1000..1012"}
    pytest_on(HERE / "cache_cases.py", "-k", "history or thousands", **sanitized, **options)
    with pytest.raises(AssertionError, match="AddressSanitizer: use-after-poison"):
        run(sys.executable, "-c", OVERRUN, PYTHONPATH=str(HERE), **sanitized)


@pytest.mark.slow
def test_pytorchs_cuda_tensors(build_standin):
    """Runs the hardware tests and benchmarks that need no kernel."""
    directory = build_standin("cuda.c", "cudart.c")
    files = [ROOT / "tests/gpu" / name for name in ("test_gpu_tensors.py", "test_gpu_speed.py")]
    pytest_on(*files, LD_LIBRARY_PATH=directory, LD_PRELOAD="libcuda.so", RECORE_GPU_ROWS="4096")


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_a_driver_with_no_gpu_is_named(standin, vendor):
    said = run(sys.executable, "-c", OPEN.format(vendor), LD_LIBRARY_PATH=standin, STANDIN_GPUS="0")
    assert said.startswith(f"{vendor.upper()} found no GPU")


@pytest.mark.parametrize("folder", KERNELS)
def test_the_committed_ptx_is_current(folder):
    compiled = run(sys.executable, ROOT / "scripts/compile_kernels.py", ROOT / folder / "kernels.cu")
    assert compiled == (ROOT / folder / "kernels.ptx").read_text(), "run `make kernels`"


@pytest.mark.parametrize("gpu", ["gfx90a", "gfx1030"], ids=["64 lanes", "32 lanes"])
def test_the_real_hiprtc_compiles_the_caches_kernels(gpu):
    run(sys.executable, "-c", HIPRTC, ROOT / KERNELS[1] / "kernels.cu", gpu, PYTHONPATH=str(ROOT / "scripts"))


def test_a_missing_function_is_named(build_standin):
    empty = build_standin()
    assert "lacks cuInit" in run(sys.executable, "-c", OPEN.format("cuda:0"), LD_LIBRARY_PATH=empty)
    assert "lacks hipEvent" in run(sys.executable, "-c", OPEN.format("hip:0"), LD_LIBRARY_PATH=empty)


def test_this_machines_cuda_is_missing_or_has_no_gpu():
    said = run(sys.executable, "-c", OPEN.format("cuda:0"), CUDA_VISIBLE_DEVICES="")
    assert "libcuda.so.1, was not found" in said or "CUDA found no GPU" in said


def test_the_real_hip_runtime_has_every_function_and_is_loaded_only_when_asked_for():
    loaded = "print('libamdhip64' in open('/proc/self/maps').read())"
    code = "import recore.transfer; recore.transfer.Copier(); " + loaded + OPEN.format("hip:0") + loaded
    said = run(sys.executable, "-c", code, HIP_VISIBLE_DEVICES="-1")
    assert said.splitlines() == ["False", "HIP found no GPU, or no amdgpu driver", "True"]
