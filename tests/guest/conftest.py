import os
import subprocess
from contextlib import ExitStack

import pytest


def pytest_collection_modifyitems():
    if "RXE_GUEST" not in os.environ:
        pytest.exit("these tests format disks, so run them through `make test-devices`")


@pytest.fixture
def mount(tmp_path):
    """Gives the folder of a new file system on the device."""

    def run(*command):
        subprocess.run(command, check=True, env={"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"})

    def mount(device, kind="ext4", options="defaults", journal=False):
        features = "has_journal" if journal else "^has_journal"
        run(f"mkfs.{kind}", "-q", *(["-F", "-b4096", "-O", features] if kind == "ext4" else ["-f"]), device)
        (folder := tmp_path / os.path.basename(device)).mkdir()
        run("mount", "-o", options, device, folder)
        stack.callback(run, "umount", "--lazy", folder)
        return folder

    with ExitStack() as stack:
        yield mount
