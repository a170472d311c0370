import itertools
import subprocess
from contextlib import ExitStack, closing
from functools import partial

import pytest

pytest.register_assert_rewrite("shards")

from proxy import Proxy  # noqa: E402
from shards import Cluster, Server  # noqa: E402


@pytest.fixture
def serve(tmp_path):
    """Starts servers, which end with the test: so many blank ones, or one for each of these directories."""
    numbers = itertools.count()

    def serve(shards, *options, saves=False, **details):
        if isinstance(shards, int):
            shards = [tmp_path / f"shard-{next(numbers)}" if saves else None for _ in range(shards)]
        cluster = Cluster([], stack)
        for path in shards:
            cluster.append(server := Server(path, options, **details))
            stack.callback(server.port.close)
            stack.callback(server.kill)
        return cluster

    with ExitStack() as stack:
        yield serve


@pytest.fixture(params=["tcp", "shm"])
def transport(request):
    return request.param


@pytest.fixture
def proxied():
    """Gives the addresses of a `Proxy` for each server. `watch` gets the shard as its first argument."""

    def proxied(cluster, watch):
        proxies = [Proxy(server.address, partial(watch, shard)) for shard, server in enumerate(cluster)]
        return [cluster.stack.enter_context(closing(proxy)).address for proxy in proxies]

    return proxied


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Gives the options for a certificate and its key. Only "stranger" is signed by "other", not "ca"."""
    folder = tmp_path_factory.mktemp("pem")
    for name, signer in {
        "ca": None,
        "other": None,
        "server": "ca",
        "client": "ca",
        "stranger": "other",
    }.items():
        words = (
            f"openssl req -x509 -nodes -newkey ed25519 -subj /CN={name} -keyout {name}.key -out {name}.pem"
        )
        if signer:
            words += f" -CA {signer}.pem -CAkey {signer}.key -addext basicConstraints=CA:FALSE"
            words += " -addext subjectAltName=IP:127.0.0.1,DNS:shards.test"
        subprocess.run(words.split(), cwd=folder, check=True, capture_output=True)
    return lambda name: {"certificate": folder / f"{name}.pem", "key": folder / f"{name}.key"}
