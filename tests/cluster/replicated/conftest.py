import itertools
import uuid
from contextlib import ExitStack

import pytest
import recore
from local_cluster.cluster import LocalCluster
from local_cluster.etcd import Etcd
from shards import LONG

pytest.register_assert_rewrite("mirror")


class Cluster(LocalCluster):
    def connect(self, timeout=LONG, **options):
        store = recore.connect(self.url, timeout=timeout, **options)
        self.callback(store.close, save=False)
        return store

    def members(self):
        """The leader is first."""
        by_address = {server.address: server for server in self.servers}
        shards = self.status()["shards"]
        return [by_address[it["address"]] for it in shards if it["member"]["state"] == "member"]

    def partitions(self):
        held = {it["address"]: it["member"]["partitions"] for it in self.status()["shards"]}
        return {address: count for address, count in held.items() if count}


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def start(etcd, tmp_path):
    """Makes a cluster, which ends with the test. A test that fails shows its servers' logs."""
    numbers = itertools.count()

    def start(servers=3, replicas=2, *flags, etcd=etcd, access=()):
        url, directory = f"etcd://{etcd.address}/{uuid.uuid4()}", tmp_path / f"cluster-{next(numbers)}"
        cluster = stack.enter_context(Cluster(url, directory, replicas, flags, access))
        stack.callback(lambda: print(*(it.log.read_text() for it in cluster.servers), sep="\n---\n"))
        for _ in range(servers):
            cluster.add()
        if servers >= replicas:
            cluster.settle()
        return cluster

    with ExitStack() as stack:
        yield start
