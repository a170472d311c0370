"""Puts conda-forge's MinIO server at the given path. Debian has no package of it."""

import asyncio
import os
import shutil
import sys
import tempfile
from pathlib import Path

import rattler


async def fetch(target: Path) -> None:
    packages = await rattler.solve(
        ["conda-forge"], ["minio-server"], virtual_packages=rattler.VirtualPackage.detect()
    )
    with tempfile.TemporaryDirectory() as prefix:
        await rattler.install(packages, prefix, show_progress=False)
        shutil.copy(Path(prefix, "bin/minio"), target)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1])))
    os._exit(0)  # Rattler's threads can crash an interpreter that is shutting down.
