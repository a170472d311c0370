"""PACKAGE PATH...: puts programs of a conda-forge package at those paths. They must need no library of it."""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

import rattler


async def fetch(package: str, targets: list[Path]) -> None:
    packages = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    with tempfile.TemporaryDirectory() as prefix:
        await rattler.install(packages, prefix, show_progress=False)
        for target in targets:
            shutil.copy(Path(prefix, "bin", target.name), target)


if __name__ == "__main__":
    asyncio.run(fetch(sys.argv[1], [Path(it) for it in sys.argv[2:]]))
    os._exit(0)  # Rattler's threads can crash an interpreter that is shutting down.
