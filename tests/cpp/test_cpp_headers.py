"""The installed C++ headers, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
import sys
from pathlib import Path

import pytest
import recore
from installed import FUNCTIONS, ROOT, WARNINGS, output, symbols

HERE = ROOT / "tests/cpp"
SOURCES = sorted(HERE.glob("*_test.cpp"))
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module")
def programs(tree, tmp_path_factory):
    return {
        source.stem: tree.compile(source, tmp_path_factory.mktemp(source.stem), *SANITIZERS)
        for source in SOURCES
    }


@pytest.mark.parametrize("name", [source.stem for source in SOURCES if source.stem != "hugectr_test"])
def test_the_wrappers_work(tree, programs, standin, name):
    assert "__asan_init" in symbols(programs[name])
    printed = tree.output(programs[name], *[standin] * (name == "cache_test"))
    assert name != "binding_test" or printed == recore.__version__ + "\n"


def test_every_c_function_has_a_wrapper_that_is_tested(programs):
    assert {
        name for program in programs.values() for name in symbols(program, "-u") if name.startswith("recore_")
    } == FUNCTIONS


def test_the_hugectr_adapter_trains_the_default_store(tree, programs):
    tree.output(programs["hugectr_test"], RECORE_STORE="./store")
    with recore.open(programs["hugectr_test"].parent / "store", read_only=True) as store:
        assert store.table("default").read([-1, 5]).tolist() == [[-2, -1], [-4, -8]]


def test_the_hugectr_adapter_trains_a_default_store_on_servers(tree, programs):
    with recore.serve() as one, recore.serve() as other:
        addresses = [one.address, other.address]
        tree.output(programs["hugectr_test"], RECORE_STORE=",".join(addresses))
        with recore.connect(addresses) as store:
            assert store.table("default").read([-1, 5]).tolist() == [[-2, -1], [-4, -8]]


def test_the_hugectr_adapter_trains_over_recstores_protocol(tree, programs):
    command = [Path(sys.executable).with_name("recore"), "serve", "--listen", ":0", "--recstore", ":0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            own, theirs = (server.stdout.readline().split()[-1] for _ in range(2))
            tree.output(programs["hugectr_test"], RECSTORE_PORT=theirs.split(":")[1])
            assert recore.connect(own).table("recstore/2").read([-1, 5]).tolist() == [[-2, -1], [-4, -8]]
        finally:
            server.kill()


def test_they_compile_as_cpp20(tree):
    flags = ["-std=c++20", "-fsyntax-only", *WARNINGS, *tree.pkg_config("--cflags")]
    headers = [f"--include=recore/{header.name}" for header in (tree.prefix / "include/recore").iterdir()]
    assert output("c++", *flags, *headers, HERE / "binding_test.cpp") == ""
