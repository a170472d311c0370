"""Runs the races, and prints their results as Markdown."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import recore

from .common import BEGIN, heading, line

ROOT = Path(__file__).parents[2]
TFRA_PYTHON = ROOT / ".venv-tfra/bin/python"
SECTIONS = ["lookups", "collection", "tfra", "memory"]


def _output(python: Path | str, module: str, *arguments: object) -> str:
    environment = {
        **os.environ,
        "PYTHONPATH": f"{ROOT}/benches:{ROOT}/bindings/python",
        "TF_USE_LEGACY_KERAS": "1",
    }
    command = [python, "-m", f"race.{module}", *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"race.{module} failed:\n{result.stderr}")
    return result.stdout.partition(BEGIN)[2].rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 16, 128])
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--peer-huge-pages", action="store_true", help="set PyTorch's THP_MEM_ALLOC_ENABLE")
    options = parser.parse_args()
    if options.peer_huge_pages:
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    from . import collection, lookups  # After the variable is set, since they load PyTorch.

    print(f"recore {recore.__version__}, {recore.open().stats()['kernels']} kernels, {os.cpu_count()} cores")
    if "lookups" in options.only:
        lookups.run(options.rows, options.widths, options.rounds)
    if "collection" in options.only:
        collection.run(options.rows, options.rounds)
    has_tfra = TFRA_PYTHON.exists()
    if "tfra" in options.only:
        print(
            _output(TFRA_PYTHON, "tfra", options.rows, options.rounds)
            if has_tfra
            else "\n`make bench-tfra` adds TFRA."
        )
    if "memory" in options.only:
        heading("Resident bytes a row beyond its values and state, at width 64", "Rows", "recore", "TFRA")
        for rows in (options.rows // 10, options.rows):
            peer = _output(TFRA_PYTHON, "memory", "tfra", rows) if has_tfra else "not installed"
            line(f"{rows:,}", _output(sys.executable, "memory", "recore", rows), peer)


main()
