"""Runs the races, and prints their results as Markdown."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import recore

from .common import ROOT, heading, line, output_of

TFRA_PYTHON = ROOT / ".venv-tfra/bin/python"
SECTIONS = [
    "tuned",
    "machine",
    "disk",
    "lookups",
    "scaling",
    "collection",
    "bindings",
    "tfra",
    "keras",
    "memory",
    "ssd",
    "placements",
    "checkpoints",
    "log",
    "cluster",
    "followers",
    "frozen",
    "s3",
    "strings",
    "dtypes",
    "copies",
    "transports",
    "servers",
    "tracing",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 16, 128])
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument(
        "--disk", type=Path, default=ROOT / "build", help="a directory on the disk to measure"
    )
    options = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for PyTorch, as an expert would set.
    from . import (
        checkpoints,
        cluster,
        collection,
        copies,
        disk,
        dtypes,
        followers,
        frozen,
        log,
        lookups,
        machine,
        placements,
        s3,
        scaling,
        servers,
        ssd,
        strings,
        tracing,
        transports,
        tuned,
    )  # After the variable is set, since they load PyTorch.

    print(f"recore {recore.__version__}, {recore.open().stats()['kernels']} kernels, {os.cpu_count()} cores")
    if "tuned" in options.only:
        tuned.run(options.rows, options.rounds)
    if "machine" in options.only:
        machine.run(options.rows)
    if "lookups" in options.only:
        lookups.run(options.rows, options.widths, options.rounds)
    if "scaling" in options.only:
        scaling.run(options.rows, options.rounds)
    if "collection" in options.only:
        collection.run(options.rows, options.rounds)
    if "bindings" in options.only:
        print(output_of(sys.executable, "bindings", options.rows, options.rounds))
    has_tfra = TFRA_PYTHON.exists()
    if "tfra" in options.only and has_tfra:
        for module in ("tfra", "tfra_training"):
            print(output_of(TFRA_PYTHON, module, options.rows, options.rounds))
    elif "tfra" in options.only:
        print("\nThere is no TFRA to race: `make bench` installs it.")
    if "keras" in options.only:
        print(output_of(sys.executable, "keras_fit", options.rows, min(options.rounds, 5)))
    if "memory" in options.only:
        heading("Resident bytes a row beyond its values and state, at width 64", "Rows", "recore", "TFRA")
        for rows in (options.rows // 10, options.rows):
            peer = output_of(TFRA_PYTHON, "memory", "tfra", rows) if has_tfra else "not installed"
            line(f"{rows:,}", output_of(sys.executable, "memory", "recore", rows), peer)
    if "dtypes" in options.only:
        dtypes.run(options.rows, options.rounds)
    if "strings" in options.only:
        strings.run(options.rows, options.rounds)
    if "copies" in options.only:
        copies.run(options.rounds)
    if "transports" in options.only:
        transports.run(options.rows, options.rounds)
    if "servers" in options.only:
        servers.run(options.rows, options.rounds)
    if "tracing" in options.only:
        tracing.run(options.rows, options.rounds)
    for section in (disk, ssd, placements, checkpoints, log, cluster, followers, frozen, s3):
        if section.__name__.removeprefix("race.") in options.only:
            options.disk.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=options.disk) as folder:
                section.run(Path(folder), options.rows, options.rounds)


if __name__ == "__main__":
    main()
