import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from control_plane import ROOT, ControlPlane, Namespace
from kubelet import NODES, ZONE_LABEL, Kubelet
from local_cluster.process import program


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with ControlPlane() as control_plane:
        control_plane.start(tmp_path_factory.mktemp("control-plane"))
        for name, zone in NODES.items():
            labels = {ZONE_LABEL: zone}
            control_plane.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
        yield control_plane


@pytest.fixture
def namespace(control_plane):
    return Namespace(control_plane)


@pytest.fixture(scope="session")
def public_folder():
    """Unlike pytest's own, the image's user can enter it."""
    mask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(mask)


@pytest.fixture(scope="session")
def image(public_folder):
    command = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/recore"
    archive = public_folder / "image.tar"
    subprocess.run([sys.executable, ROOT / "scripts/build_image.py", command, archive], check=True)
    return archive


@pytest.fixture(scope="session")
def image_config(image):
    with tarfile.open(image) as archive:
        [entry] = json.load(archive.extractfile("manifest.json"))
        return json.load(archive.extractfile(entry["Config"]))["config"]


@pytest.fixture(scope="session")
def image_root(image, public_folder):
    """As crane unpacks it, and with the places at which a runtime mounts its own files."""
    root, files = public_folder / "root", public_folder / "root.tar"
    with image.open("rb") as archive:
        subprocess.run([program("crane"), "export", "-", files], stdin=archive, check=True)
    for folder in ("proc", "dev"):
        (root / folder).mkdir(parents=True)
    subprocess.run(["tar", "-xpf", files, "--numeric-owner", "-C", root], check=True)
    (root / "etc/hosts").touch()
    return root


@pytest.fixture
def kubelet(namespace, public_folder, image_root, image_config):
    (public_folder / namespace.name).mkdir()
    with Kubelet(namespace, public_folder / namespace.name, image_root, image_config) as kubelet:
        yield kubelet
