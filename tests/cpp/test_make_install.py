"""`make install`, and programs that are built against it outside the checkout."""

import os
import re
import shutil
from pathlib import Path

import pytest
import recore
from installed import BUILT, FUNCTIONS, ROOT, Tree, install, output, run, symbols

MINIMAL = ROOT / "examples/minimal"
VERSION = recore.__version__


def is_static(program):
    return "librecore" not in output("readelf", "-d", program)


def sample(directory, page, language):
    source = directory / f"sample.{language}"
    source.write_text(re.search(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1])
    return source


def configure(tree, source, build):
    return run("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={tree.prefix}", cwd=build.parent)


def cmake_build(tree, source, build):
    configured = configure(tree, source, build)
    assert configured.returncode == 0, configured.stderr
    output("cmake", "--build", build, "--parallel", "2")


def test_the_tree_has_these_files(tree):
    files = {str(it.relative_to(tree.prefix)): it for it in tree.prefix.rglob("*") if not it.is_dir()}
    assert {
        name: os.readlink(it) if it.is_symlink() else it.stat().st_mode & 0o777 for name, it in files.items()
    } == {
        "bin/recore": 0o755,
        "include/recore.h": 0o644,
        "include/recore.hpp": 0o644,
        "include/recore/cache.hpp": 0o644,
        "include/recore/copy.hpp": 0o644,
        "include/recore/endpoint.hpp": 0o644,
        "include/recore/hugectr.hpp": 0o644,
        "include/recore/outputs.hpp": 0o644,
        "include/recore/recstore.hpp": 0o644,
        "include/recore/server.hpp": 0o644,
        "lib/cmake/recore/recore-config.cmake": 0o644,
        "lib/cmake/recore/recore-config-version.cmake": 0o644,
        "lib/librecore.a": 0o644,
        "lib/librecore.so": "librecore.so.0",
        "lib/librecore.so.0": f"librecore.so.{VERSION}",
        f"lib/librecore.so.{VERSION}": 0o755,
        "lib/pkgconfig/recore.pc": 0o644,
    }
    assert "soname: [librecore.so.0]" in output("readelf", "-d", tree.lib / "librecore.so")
    assert output(tree.prefix / "bin/recore", "--version").split() == ["recore", VERSION]
    assert tree.pkg_config("--modversion") == [VERSION]


def test_c_links_to_the_shared_library_through_pkg_config(tree, tmp_path):
    program = tree.compile(MINIMAL / "main.c", tmp_path)
    assert tree.output(program) == "-1 -1\n" and not is_static(program)


def test_c_and_cpp_link_statically_through_pkg_config(tree, tmp_path):
    flags = tree.pkg_config("--static", "--cflags", "--libs")
    output("cc", "-static", MINIMAL / "main.c", *flags, "-o", "c", cwd=tmp_path)
    assert output(tmp_path / "c") == "-1 -1\n"

    flags[flags.index("-lrecore")] = "-l:librecore.a"
    source = sample(tmp_path, "docs/reference/cpp.md", "cpp")
    output("c++", "-std=c++17", source, *flags, "-o", "cpp", cwd=tmp_path)
    assert output(tmp_path / "cpp") == "-1 -1\n" and is_static(tmp_path / "cpp")


def test_the_static_library_links_beside_another_from_rust(tree, tmp_path):
    assert symbols(tree.lib / "librecore.a", "--extern-only", "--defined-only") == FUNCTIONS
    (tmp_path / "other.rs").write_text("""
        #[unsafe(no_mangle)]
        extern "C" fn unwinds() -> bool { std::panic::catch_unwind(|| panic!()).is_err() }
    """)
    (tmp_path / "main.c").write_text("""
        #include <recore.h>
        bool unwinds(void);
        int main(void) { return !unwinds() || recore_store_flush(NULL) != RECORE_INVALID_ARGUMENT; }
    """)
    output("rustc", "--crate-type=staticlib", tmp_path / "other.rs", "--out-dir", tmp_path, **os.environ)
    flags = [it for it in tree.pkg_config("--static", "--cflags", "--libs") if it != "-lrecore"]
    for libraries in (["libother.a", "-l:librecore.a"], ["-l:librecore.a", "libother.a"]):
        output("cc", "main.c", *libraries, *flags, cwd=tmp_path)
        assert run(tmp_path / "a.out").returncode == 0


def test_c_builds_through_cmake(tree, tmp_path):
    cmake_build(tree, shutil.copytree(MINIMAL, tmp_path / "minimal"), tmp_path / "build")
    assert output(tmp_path / "build/minimal") == "-1 -1\n"


def test_cpp_builds_through_cmake_with_either_library(tree, tmp_path):
    sample(tmp_path, "docs/reference/cpp.md", "cpp")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(sample CXX)
        set(CMAKE_CXX_STANDARD 11)  # The package raises it.
        find_package(recore REQUIRED)
        find_package(recore REQUIRED)
        foreach(library recore static)
          add_executable(with_${library} sample.cpp)
          target_link_libraries(with_${library} PRIVATE recore::${library})
        endforeach()
    """)
    cmake_build(tree, tmp_path, tmp_path / "build")
    programs = [tmp_path / "build/with_recore", tmp_path / "build/with_static"]
    assert [(output(it), is_static(it)) for it in programs] == [("-1 -1\n", False), ("-1 -1\n", True)]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("0.0.1", True),
        (f"{VERSION} EXACT", True),
        (f"0.0.1...{VERSION}", True),
        (f"0.0.1...<{VERSION}", False),
        ("0.0.1 EXACT", False),
        ("0.999", False),
        ("1", False),
    ],
)
def test_cmake_checks_the_version(tree, tmp_path, wanted, found):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.19)
        project(versions NONE)
        find_package(recore {wanted} REQUIRED NO_DEFAULT_PATH PATHS "{tree.prefix}")
    """)
    assert (configure(tree, tmp_path, tmp_path / "build").returncode == 0) == found


@pytest.mark.parametrize("libdir", ["lib/deeper", "{prefix}/lib/deeper/"])
def test_libdir_moves_the_libraries_and_a_second_install_replaces_the_first(tmp_path, libdir):
    prefix = tmp_path / "recore's & co"
    for _ in range(2):
        assert install(PREFIX=prefix, LIBDIR=libdir.format(prefix=prefix)).returncode == 0
    tree = Tree(prefix.rename(tmp_path / "plain"), "lib/deeper")
    assert tree.output(tree.compile(MINIMAL / "main.c", tmp_path)) == "-1 -1\n"


@pytest.fixture
def path_without_cargo(tmp_path):
    """Has no Python either."""
    path = tmp_path / "path"
    path.mkdir()
    programs = {it.name: it for place in os.get_exec_path()[::-1] for it in Path(place).absolute().glob("*")}
    for name, program in programs.items():
        if not name.startswith(("cargo", "rust", "python")):
            (path / name).symlink_to(program)
    return path


def test_it_runs_cargo_if_there_is_one_and_built_is_not_given(tmp_path, path_without_cargo):
    target, cargo = tmp_path / "target", path_without_cargo / "cargo"

    def make(*variables):
        prefix = f"PREFIX={tmp_path}/prefix"
        return run(
            "make", "install", prefix, *variables, PATH=str(path_without_cargo), CARGO_TARGET_DIR=target
        )

    assert f"{target}/release/librecore.so is missing" in make().stderr
    cargo.write_text(f"#!/bin/sh\nmkdir '{target}' && ln -s '{BUILT}' '{target}/release'\n")
    cargo.chmod(0o755)
    assert make(f"BUILT={BUILT}").returncode == 0 and not target.exists()
    assert make().returncode == 0 and target.exists()
    assert make().returncode != 0, "this cargo fails a second time"
    cargo.unlink()
    assert "cargo is not on PATH" in (done := make()).stdout and done.returncode == 0


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PREFIX": "~/recore"}, "a ~ at the start of PREFIX"),
        ({"PREFIX": "/a b", "LIBDIR": "/lib"}, "put LIBDIR inside PREFIX"),
        ({"BUILT": "nowhere"}, "nowhere/librecore.so is missing"),
        ({"CC": "false"}, "for another architecture, set CC"),
    ],
)
def test_it_refuses_before_installing_anything(tmp_path, variables, message):
    done = install(DESTDIR=tmp_path, **variables)
    assert done.returncode != 0 and message in done.stderr and not any(tmp_path.iterdir())
