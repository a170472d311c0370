"""Installs recore, and builds programs against the result as its users do."""

import os
import re
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
FUNCTIONS = set(re.findall(r"^\w.*\b(recore_\w+)\(", (ROOT / "include/recore.h").read_text(), re.MULTILINE))
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wsign-conversion", "-Wshadow", "-Werror"]


def run(*command, cwd=ROOT, **environment):
    """Nothing but PATH is inherited, so that no setting of the caller's helps or hinders."""
    environment = {"PATH": os.environ["PATH"], **environment}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def output(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(**variables):
    return run(
        "make", "install", *(f"{name}={value}" for name, value in {"BUILT": BUILT, **variables}.items())
    )


def symbols(file, *flags):
    return set(output("nm", "--format=just-symbols", *flags, file).split())


class Tree:
    def __init__(self, prefix, lib="lib"):
        self.prefix, self.lib = prefix, prefix / lib

    def pkg_config(self, *flags):
        return shlex.split(output("pkg-config", *flags, "recore", PKG_CONFIG_LIBDIR=self.lib / "pkgconfig"))

    def compile(self, source, directory, *flags):
        """Gives a program that is linked to the shared library."""
        compiler = ["cc", "-std=c11"] if source.suffix == ".c" else ["c++", "-std=c++17"]
        package = self.pkg_config("--cflags", "--libs")
        output(*compiler, *WARNINGS, *flags, source, *package, "-o", source.stem, cwd=directory)
        return directory / source.stem

    def output(self, program, *libraries, **environment):
        path = ":".join([str(self.lib), *libraries])
        return output(program, cwd=program.parent, LD_LIBRARY_PATH=path, **environment)
