"""etcd's outages, certificates and passwords."""

import subprocess
import time
from functools import partial

import pytest
import recore
from local_cluster.etcd import Etcd
from local_cluster.process import program
from mirror import Mirror
from shards import SHORT, count, counted, counter

# Longer than the servers' leases in etcd.
OUTAGE = partial(time.sleep, 3)


def etcdctl(etcd, *words):
    subprocess.run([program("etcdctl"), "--endpoints", etcd.address, *map(str, words)], check=True)


@pytest.mark.parametrize(
    ("fault", "remedy"), [("kill", "start"), pytest.param("freeze", "thaw", marks=pytest.mark.slow)]
)
def test_a_healthy_cluster_serves_without_etcd_and_a_failover_waits_for_it(start, tmp_path, fault, remedy):
    with Etcd(tmp_path / "etcd") as etcd:
        cluster, (member,) = start(etcd=etcd), etcd.members
        mirror = Mirror(store := cluster.connect())
        mirror.play_during(getattr(member, fault), OUTAGE)
        store.checkpoint()
        with pytest.raises(recore.Error, match="etcd"):
            cluster.connect(timeout=SHORT)
        mirror.play_during(lambda: [cluster.servers[0].kill(), OUTAGE(), getattr(member, remedy)()])


@pytest.mark.parametrize("fault", ["freeze", pytest.param("kill", marks=pytest.mark.slow)])
def test_a_failover_needs_only_most_of_etcd(start, tmp_path, fault):
    with Etcd(tmp_path / "etcd", 3) as etcd:
        cluster = start(etcd=etcd)
        mirror = Mirror(cluster.connect())
        mirror.play_during(getattr(etcd.members[0], fault), cluster.servers[0].kill, cluster.settle)
        mirror.check(cluster.connect())


def test_a_cluster_forms_again_from_its_servers_if_etcd_has_lost_its_keys(start, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        cluster = start(etcd=etcd)
        mirror = Mirror(cluster.connect())
        etcdctl(etcd, "del", "--prefix", "/recore")
        assert cluster.run("cluster", "create", cluster.url).returncode == 0
        cluster.settle()
        mirror.check(cluster.connect())


def test_mutual_tls(start, pem, tmp_path, monkeypatch):
    own, client, ca = pem("server"), pem("client"), pem("ca")["certificate"]
    flags = [f"--cert-file={own['certificate']}", f"--key-file={own['key']}", f"--trusted-ca-file={ca}"]
    with Etcd(tmp_path / "etcd", flags=[*flags, "--client-cert-auth"]) as etcd:
        for variable, value in {"CA": ca, **client}.items():
            with pytest.raises(recore.Error, match=f"RECORE_ETCD_{variable.upper()}"):
                recore.connect(f"etcd://{etcd.address}/ads", timeout=0.3)
            monkeypatch.setenv(f"RECORE_ETCD_{variable.upper()}", str(value))
        count(table := counter(start(2, etcd=etcd).connect()))
        assert counted(table) == 1
        monkeypatch.setenv("RECORE_ETCD_CA", str(pem("other")["certificate"]))
        with pytest.raises(recore.Error, match="certificate"):
            recore.connect(f"etcd://{etcd.address}/ads", timeout=0.3)


def test_passwords(start, tmp_path, monkeypatch):
    with Etcd(tmp_path / "etcd", flags=["--bcrypt-cost=4"]) as etcd:
        for words in (
            "user add root:unused",
            "user add ads:right-password",
            "role add ads",
            "role grant-permission ads --prefix readwrite /recore/",
            "user grant-role ads ads",
            "auth enable",
        ):
            etcdctl(etcd, *words.split())
        url = f"etcd://{etcd.address}/ads"
        with pytest.raises(recore.DeniedError, match="set RECORE_ETCD_USER"):
            recore.connect(url)
        monkeypatch.setenv("RECORE_ETCD_USER", "ads")
        monkeypatch.setenv("RECORE_ETCD_PASSWORD_FILE", str(file := tmp_path / "password"))
        file.write_text("wrong-password")
        with pytest.raises(recore.DeniedError, match="its password") as raised:
            recore.connect(url)
        assert "wrong-password" not in str(raised.value)
        file.write_bytes(b"\xef\xbb\xbfright-password\r\n")
        cluster = start(2, etcd=etcd)
        count(table := counter(cluster.connect()))
        # That ends the tokens that etcd has given out.
        etcd.members[0].kill()
        etcd.members[0].start()
        cluster.servers[0].kill()
        count(table)
        assert counted(table) == 2
