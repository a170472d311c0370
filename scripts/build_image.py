"""COMMAND ARCHIVE: packs the recore command and this machine's libraries for it into a container image.

It needs no daemon, no base image and no privileges. The archive is in the format of `docker save`, and the
same files always give the same bytes.
"""

import gzip
import hashlib
import io
import json
import platform
import re
import subprocess
import sys
import tarfile
from pathlib import Path

USER = 65532
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

#: Before 2.34, glibc loads these to look up a host, and ldd does not list them.
RESOLVERS = ["libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"]

#: Debian's public authorities. The bundle in /etc/ssl may also have this machine's private ones.
AUTHORITIES = Path("/usr/share/ca-certificates/mozilla")

#: The mode and owner of the folders that a server writes to.
WRITABLE = {"data": (0o755, USER), "tmp": (0o1777, 0)}


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def libraries(command: Path) -> list[Path]:
    listing = output("ldd", command)
    if "not found" in listing:
        sys.exit(f"{command} needs a library that this machine lacks:\n{listing}")
    linked = [Path(it) for it in re.findall(r"(/\S+) \(0x", listing)]
    resolvers = [it.with_name(name) for it in linked if it.name == "libc.so.6" for name in RESOLVERS]
    return linked + [it for it in resolvers if it.exists()]


def root_files(command: Path) -> dict[str, bytes]:
    authorities = sorted(AUTHORITIES.glob("*.crt"))
    if not authorities:
        sys.exit(f"S3 over HTTPS needs the authorities in {AUTHORITIES}; install ca-certificates")
    return {
        **{str(it.relative_to("/")): it.read_bytes() for it in libraries(command)},
        "usr/bin/recore": command.read_bytes(),
        "usr/share/doc/recore/LICENSE": (Path(__file__).parents[1] / "LICENSE").read_bytes(),
        "etc/ssl/certs/ca-certificates.crt": b"\n".join(it.read_bytes() for it in authorities),
        "etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
        "etc/passwd": f"recore:x:{USER}:{USER}::/data:/sbin/nologin\n".encode(),
        "etc/group": f"recore:x:{USER}:\n".encode(),
    }


def tar(files: dict[str, bytes], writable: dict[str, tuple[int, int]]) -> bytes:
    folders = {str(folder): (0o755, 0) for name in files for folder in Path(name).parents[:-1]} | writable
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, (mode, owner) in sorted(folders.items()):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.uid, entry.gid = tarfile.DIRTYPE, mode, owner, owner
            archive.addfile(entry)
        for name, data in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755 if data.startswith(b"\x7fELF") else 0o644
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def image(command: Path, version: str) -> bytes:
    root = tar(root_files(command), WRITABLE)
    layer = gzip.compress(root, compresslevel=6, mtime=0)
    description = {
        "os": "linux",
        "architecture": ARCHITECTURES[platform.machine()],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{sha256(root)}"]},
        "config": {
            "User": f"{USER}:{USER}",
            "Entrypoint": ["/usr/bin/recore"],
            "Env": ["PATH=/usr/bin"],
            "WorkingDir": "/data",
            "Labels": {"org.opencontainers.image.version": version},
        },
    }
    config = json.dumps(description).encode()
    config_name, layer_name = f"{sha256(config)}.json", f"{sha256(layer)}.tar.gz"
    manifest = [{"Config": config_name, "RepoTags": [f"recore:{version}"], "Layers": [layer_name]}]
    return tar({"manifest.json": json.dumps(manifest).encode(), config_name: config, layer_name: layer}, {})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    command, archive = Path(sys.argv[1]).absolute(), Path(sys.argv[2])
    version = output(command, "--version").split()[1]
    archive.parent.mkdir(parents=True, exist_ok=True)
    archive.write_bytes(image(command, version))
    print(f"Wrote recore:{version} to {archive}")
