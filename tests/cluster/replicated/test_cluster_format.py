"""What a cluster of each format version stored, in its directories and in etcd, still opens whole.

For a new version, run this file to write its fixture. An old fixture is never written again.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import recore
from local_cluster.cluster import LocalCluster
from local_cluster.etcd import Etcd
from local_cluster.process import program, wait_until
from shards import KEYS, ONES, count, counted, counter

FIXTURES = Path(__file__).with_name("formats")


def etcdctl(etcd, *words):
    return subprocess.check_output([program("etcdctl"), "--endpoints", etcd.address, *words], text=True)


def write_fixture(path, scratch):
    """The second server has taken half of the partitions, and was killed before it applied the last step."""
    with Etcd(scratch) as etcd, LocalCluster(f"etcd://{etcd.address}/fixture", scratch, 1) as cluster:
        first = cluster.add()
        store = recore.connect(cluster.url)
        count(table := counter(store))
        counter(store, "admitting", admit_after=2).update(KEYS, -ONES)
        store.checkpoint(name="early")
        second = cluster.add()
        cluster.settle()
        count(table)
        lsn, intent = store.stats()["shards"][0]["cluster"]["lsn"] + 1, second.path / "0.intent"
        first.freeze()
        with ThreadPoolExecutor() as pool:
            pool.submit(count, table)
            wait_until(lambda: any(intent.read_bytes()[:24]))
            shutil.copytree(second.path, path / "1")
            first.thaw()
        (path / "1/0.intent").write_bytes(lsn.to_bytes(8, "little") + (path / "1/0.intent").read_bytes()[8:])
        keys = {
            it: etcdctl(etcd, "get", "--print-value-only", f"/recore/fixture/{it}")
            for it in ("settings", "map")
        }
    shutil.copytree(first.path, path / "0")
    (path / "etcd.json").write_text(json.dumps(keys) + "\n")
    for reserve in path.glob("*/reserve"):
        reserve.unlink()
    for log in path.glob("*/*.log"):
        log.write_bytes(log.read_bytes().rstrip(b"\0") + bytes(64))


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("v*")), ids=lambda path: path.name)
def test_a_fixture_of_a_cluster_is_served_whole(start, etcd, tmp_path, fixture):
    copy, cluster = shutil.copytree(fixture, tmp_path / "copy"), start(0, 1)
    for key, value in json.loads((copy / "etcd.json").read_text()).items():
        etcdctl(etcd, "put", f"/recore/{cluster.url.rpartition('/')[2]}/{key}", value)
    for name in "01":
        cluster.add(path=copy / name)
    cluster.settle()
    store = cluster.connect()
    assert counted(store.table("t")) == 3
    store.rollback("early")
    assert counted(store.table("t")) == 1
    store.table("admitting").update(KEYS, -ONES)
    assert len(store.table("admitting")) == len(KEYS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_fixture(FIXTURES / sys.argv[1], Path(scratch))
