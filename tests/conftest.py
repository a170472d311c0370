import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import recore


def pytest_configure(config):
    config.addinivalue_line("markers", "everywhere: runs with `store` on servers too, over each transport")
    config.addinivalue_line("markers", "slow: takes too long for `make test`, and runs in `make test-slow`")
    config.addinivalue_line("markers", "benches: runs a benchmark on a few rows, in `make test-benches`")


def pytest_generate_tests(metafunc):
    """RECORE_TEST_TRANSPORT leaves only the stores on servers, over that transport."""
    test = metafunc.definition
    if "store" in metafunc.fixturenames and (
        test.path.name == "test_table.py" or test.get_closest_marker("everywhere")
    ):
        only = os.environ.get("RECORE_TEST_TRANSPORT")
        places = [f"{over}-{shards}" for over in ([only] if only else ["tcp", "shm"]) for shards in (1, 3)]
        metafunc.parametrize("store", places if only else ["embedded", *places], indirect=True)


@pytest.fixture
def store(request):
    if (place := getattr(request, "param", "embedded")) == "embedded":
        with recore.open() as store:
            yield store
        return
    transport, shards = place.split("-")
    with ExitStack() as stack:
        servers = [stack.enter_context(recore.serve(transport=transport)) for _ in range(int(shards))]
        store = stack.enter_context(recore.connect([server.address for server in servers], transport))
        assert {shard["transport"] for shard in store.stats()["shards"]} == {transport}
        yield store


@pytest.fixture
def python():
    """Runs code in a new process."""

    def python(code, **environment):
        command, environment = [sys.executable, "-c", code], {**os.environ, **environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return python


@pytest.fixture
def spawn():
    """Starts code in a new process, which ends with the test."""
    started = []

    def spawn(code):
        started.append(subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def build_standin(tmp_path_factory):
    """Gives a folder for LD_LIBRARY_PATH, with the stand-in for a GPU under each vendor's name."""

    def build(*vendors, flags=()):
        folder, here = tmp_path_factory.mktemp("standin"), Path(__file__).with_name("standin")
        warnings = ["-Wall", "-Werror", "-Wno-unknown-pragmas"]
        flags = ["-O1", "-fno-exceptions", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", *flags]
        sources = [here / name for name in ("standin.c", "kernels.cpp", *vendors)]
        subprocess.run(["cc", *warnings, *flags, *sources, "-lm", "-o", folder / "libcuda.so"], check=True)
        for name in (
            "libcuda.so.1",
            "libamdhip64.so",
            *(("libcublas.so.13", "librocblas.so") if "blas.c" in vendors else ()),
        ):
            (folder / name).symlink_to("libcuda.so")
        return str(folder)

    return build


@pytest.fixture(scope="session")
def standin(build_standin):
    return build_standin("cuda.c", "hip.c", "blas.c")


@pytest.fixture
def rows_of():
    """Rows that depend on all 64 bits of each key, so that mix-ups show."""

    def rows_of(keys, width):
        keys = np.array([int(key) % 2**64 for key in keys], np.uint64)[:, None]
        mixed = (keys + np.arange(1, width + 1, dtype=np.uint64) * np.uint64(0xD1342543DE82EF95)) * np.uint64(
            0x2545F4914F6CDD1D
        )
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
        return ((mixed >> np.uint64(48)) / 256).astype(np.float32)

    return rows_of


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """No skip is expected: `make test` installs all that the tests need."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return (yield from pytest_runtest_makereport())
