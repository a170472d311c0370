"""The chart's pods, running the image's command against a real etcd."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from control_plane import make_certificate
from kubelet import IS_ROOT, NODES
from local_cluster.etcd import Etcd
from local_cluster.process import program

MUTUAL = {"secret": "tls", "mutual": True}

#: It takes steps until its input ends, and then checks that each counted once.
TRAINER = """
import json, select, sys
import numpy as np
import recore

keys, steps = np.arange(2000), 0
with recore.connect(sys.argv[1], tls=json.loads(sys.argv[2])) as store:
    table = store.create_table("item", 4, recore.SGD(lr=1.0))
    table.write(keys, np.zeros((2000, 4), np.float32))
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        table.update(keys, -np.ones((2000, 4), np.float32))
        steps += 1
        print(steps, flush=True)
    assert (table.read(keys) == steps).all()
"""


@pytest.fixture
def url(tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        yield f"etcd://{etcd.address}/store"


def status_command(notes):
    [line] = [it for it in notes.splitlines() if " exec " in it]
    return shlex.split(line.split(" -- ")[1])


def status_without_token(pod, command):
    return pod.finish(pod.container | {"env": []}, command)


def settle(kubelet, command, servers):
    """Returns the status, once that many servers are members and no partition is to move."""
    seen = {}

    def is_settled():
        seen.update(json.loads(kubelet.pods["recore-0"].execute(*command, "--json").stdout))
        members = [it for it in seen["shards"] if it["member"]["state"] == "member"]
        return seen["healthy"] and seen["cluster"]["settled"] and len(members) == servers

    kubelet.roll_out()
    kubelet.run_until(is_settled)
    return seen


def places(status):
    return {it["member"]["host"]: it["member"]["zone"] for it in status["shards"]}


@contextmanager
def training(kubelet, url, tls=None):
    environment = {**os.environ, "RECORE_TOKEN": kubelet.namespace.secret("recore-tokens")["token"]}
    command = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--ro-bind", kubelet.hosts, "/etc/hosts"]
    command += [sys.executable, "-c", TRAINER, url, json.dumps(tls, default=str)]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"1\n"
        yield
        trainer.communicate()
    assert trainer.returncode == 0


def create_tls_secret(namespace, folder):
    make_certificate(folder, "ca")
    hosts = f"DNS:*.recore.{namespace.name}.svc.cluster.local"
    namespace.create_secret("tls", make_certificate(folder, "servers", signer="ca", hosts=hosts))


@pytest.mark.parametrize("tls", [{}, {"secret": "tls"}, MUTUAL], ids=["plain", "tls", "mutual"])
def test_probes_answer_and_only_a_token_lets_clients_in(namespace, kubelet, url, tmp_path, tls):
    create_tls_secret(namespace, tmp_path)
    status = status_command(namespace.install(cluster={"url": url}, tls=tls))
    kubelet.run_until(lambda: kubelet.pods, most=1)
    [first] = kubelet.pods.values()
    assert first.passes("liveness") and not first.passes("readiness")

    assert places(settle(kubelet, status, 3)) == dict(list(NODES.items())[:3])
    assert all(pod.passes("liveness") and pod.passes("readiness") for pod in kubelet.pods.values())
    assert "refused" not in first.log()
    assert Path(f"/proc/{first.pid()}").stat().st_uid == (65532 if IS_ROOT else os.geteuid())

    refused = status_without_token(first, status)
    assert refused.returncode != 0 and "the token is wrong" in refused.stdout

    certificate = (tmp_path / "servers.crt", tmp_path / "servers.key") if "mutual" in tls else None
    page = {"port": "metrics", "path": "/metrics", "scheme": "https" if tls else "http"}
    token = namespace.secret("recore-tokens")["read-token"]
    assert [first.get(**page, token=it, certificate=certificate) for it in (None, token)] == [401, 200]
    if certificate:
        with pytest.raises(OSError):
            first.get(**page, token=token)


def test_it_runs_with_no_tokens_and_no_zones(namespace, kubelet, url):
    values = {"tokens": {"enabled": False}, "zoneLabel": "example.test/rack", "servers": 2}
    notes = namespace.install(cluster={"url": url}, **values)
    assert "WARNING" in notes
    assert places(settle(kubelet, status_command(notes), 2)) == {"node-0": "", "node-1": ""}


def test_it_logs_in_to_etcd_over_tls(namespace, kubelet, tmp_path):
    make_certificate(tmp_path, "ca")
    make_certificate(tmp_path, "etcd", signer="ca")
    namespace.create_secret("etcd-tls", make_certificate(tmp_path, "client", signer="ca"))
    namespace.create_secret("etcd-user", {"username": "root", "password": "a $(secret)"})
    namespace.create_secret("own", {"token": "to write", "read-token": "to read"})
    files = {"cert-file": "etcd.crt", "key-file": "etcd.key", "trusted-ca-file": "ca.crt"}
    flags = ["--client-cert-auth", *(f"--{flag}={tmp_path / file}" for flag, file in files.items())]
    with Etcd(tmp_path / "etcd", flags=flags) as etcd:
        control = [program("etcdctl"), f"--endpoints=https://{etcd.address}"]
        control += ["--cacert=ca.crt", "--cert=client.crt", "--key=client.key"]
        for words in ["user add 'root:a $(secret)'", "user grant-role root root", "auth enable"]:
            subprocess.run(control + shlex.split(words), cwd=tmp_path, env={}, check=True)
        namespace.install(
            cluster={"url": f"etcd://{etcd.address}/store"},
            etcd={"caSecret": "etcd-tls", "certificateSecret": "etcd-tls", "passwordSecret": "etcd-user"},
            tokens={"secret": "own"},
            servers=2,
        )
        kubelet.roll_out()


def test_an_eviction_waits_until_the_last_one_is_made_good(namespace, kubelet, url):
    def can_evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            return bool(namespace.call("POST", f"pods/{name}/eviction?dryRun=All", eviction))
        except RuntimeError as error:
            assert "disruption budget" in str(error)
            return False

    namespace.install(cluster={"url": url}, servers=2)
    kubelet.roll_out()
    kubelet.run_until(lambda: can_evict("recore-0"))

    namespace.call("DELETE", "pods/recore-1")
    left = kubelet.pods["recore-0"]

    def serves_alone():
        status = json.loads(left.execute("recore", "status", url, "--json").stdout)
        return status["cluster"]["under_replicated_partitions"] and left.get("metrics", "/health") == 200

    kubelet.run_until(serves_alone, most=1)
    kubelet.step(most=1)
    assert left.passes("liveness") and not left.passes("readiness") and not can_evict("recore-0")
    kubelet.run_until(lambda: can_evict("recore-0"))


@pytest.mark.parametrize("servers, tls", [(2, {}), (3, {}), (3, MUTUAL)], ids=["2", "3", "3-mutual"])
def test_training_goes_on_through_an_upgrade_and_scaling(namespace, kubelet, url, tmp_path, servers, tls):
    create_tls_secret(namespace, tmp_path)
    files = {"ca": "ca.crt", "certificate": "servers.crt", "key": "servers.key"}
    values = {"cluster": {"url": url}, "servers": servers, "tls": tls}
    status = status_command(namespace.install(**values))
    settle(kubelet, status, servers)
    with training(kubelet, url, {key: tmp_path / it for key, it in files.items()} if tls else None):
        values["budgetPercent"] = 50
        namespace.install(**values)
        settle(kubelet, status, servers)
        assert kubelet.stopped == [f"recore-{number}" for number in reversed(range(servers))]

        namespace.install(**values | {"servers": servers + 1})
        settle(kubelet, status, servers + 1)

        address = f"recore-{servers}.recore.{namespace.name}.svc.cluster.local:7411"
        removed = kubelet.pods["recore-0"].execute("recore", "cluster", "remove", url, address, *status[3:])
        assert removed.returncode == 0, removed.stderr
        namespace.install(**values)
        settle(kubelet, status, servers)


def test_rows_outlast_a_full_stop_that_turns_tls_on(namespace, kubelet, url, tmp_path):
    create_tls_secret(namespace, tmp_path)
    settle(kubelet, status_command(namespace.install(cluster={"url": url})), 3)
    with training(kubelet, url):
        pass
    namespace.install(cluster={"url": url}, servers=0)
    kubelet.roll_out()
    status = status_command(namespace.install(cluster={"url": url}, tls={"secret": "tls"}))
    settle(kubelet, status, 3)
    pod = kubelet.pods["recore-0"]
    assert pod.execute("recore", "checkpoint", url, *status[3:]).returncode == 0
    exported = pod.execute("recore", "export", url, "item", "/tmp/item.npy", "--dense", *status[3:])
    assert exported.returncode == 0, exported.stderr
    rows = np.load(pod.volumes["tmp"] / "item.npy")
    assert rows.shape == (2000, 4) and rows.min() == rows.max() > 0
