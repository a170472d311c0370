import json
import subprocess
import sys
import tarfile

import recore
from local_cluster.process import program

#: In a network of its own, it is the name server, and prints the first question that the command asks.
NAME_SERVER = """
import socket, subprocess, sys
subprocess.run("ip link set lo up".split(), check=True)
with socket.socket(type=socket.SOCK_DGRAM) as server:
    server.bind(("127.0.0.1", 53))
    server.settimeout(30)
    command = subprocess.Popen(sys.argv[1:])
    print(server.recv(512))
    command.kill()
"""


def test_it_is_valid_and_named_for_this_release(image):
    subprocess.run([program("crane"), "validate", "--tarball", image], check=True)
    with tarfile.open(image) as archive:
        [entry] = json.load(archive.extractfile("manifest.json"))
        assert entry["RepoTags"] == [f"recore:{recore.__version__}"]


def test_it_has_one_program_public_authorities_and_no_root(image_root, image_config):
    assert image_config["User"] == "65532:65532"
    assert [it.name for it in image_root.glob("**/*bin/*")] == ["recore"]
    assert (image_root / "etc/ssl/certs/ca-certificates.crt").read_text().count("BEGIN CERTIFICATE") > 50


def test_it_looks_up_hosts_in_dns(image_root):
    """With no resolv.conf, glibc asks the loopback address."""
    server = ["unshare", "--map-root-user", "--net", sys.executable, "-c", NAME_SERVER]
    command = ["unshare", f"--root={image_root}", "/usr/bin/recore", "status", "etcd://wanted.test:2379/a"]
    assert "wanted" in subprocess.run(server + command, stdout=subprocess.PIPE, text=True, check=True).stdout
