"""`recore serve --metrics`, its log, and the dashboard."""

import fcntl
import http.client
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import recore
from local_cluster.cluster import LocalCluster
from local_cluster.etcd import Etcd
from local_cluster.process import wait_until

DASHBOARD = Path(__file__).parents[2] / "monitoring/grafana.json"
PROMTOOL = Path(sys.executable).with_name("promtool")
NAME = 'a "b"\n\\'


def fetch(address, path, token=None, method="GET", tls=None, scheme="Bearer"):
    connection = (
        http.client.HTTPSConnection(address, context=tls) if tls else http.client.HTTPConnection(address)
    )
    connection.request(method, path, headers={"Authorization": f"{scheme} {token}"} if token else {})
    return (response := connection.getresponse()).status, response.read().decode()


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(address.split(":")[1]))) == 0


@pytest.fixture
def serve():
    processes = []

    def serve(*options, **environment):
        command = [
            Path(sys.executable).with_name("recore"),
            "serve",
            "--listen",
            ":0",
            "--metrics",
            ":0",
            *options,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(process := subprocess.Popen(command, env=os.environ | environment, **pipes))
        address, port = (process.stdout.readline().split()[-1] for _ in range(2))

        get = partial(fetch, port)
        return SimpleNamespace(process=process, address=address, port=int(port.split(":")[1]), get=get)

    yield serve
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def used(serve, tmp_path):
    server = serve("--path", tmp_path, "--memory", "4MiB", RECORE_LOG="info")
    server.table = table = recore.connect(server.address).create_table(NAME, 64)
    table.write(np.arange(50_000), np.ones((50_000, 64)))
    table.read(np.arange(100))
    table.update([1], np.ones((1, 64)))
    table.store.checkpoint()
    gone = table.store.create_table("gone", 1)
    recore.connect(server.address).drop_table("gone")
    with pytest.raises(recore.NotFoundError):
        gone.read([1])
    return server


def test_the_metrics_pass_promtool_and_say_what_happened(used):
    status, text = used.get("/metrics")
    checked = subprocess.run([PROMTOOL, "check", "metrics"], input=text, capture_output=True, text=True)
    assert (status, checked.returncode, checked.stderr) == (200, 0, "")

    def total(name, *labels):
        found = [line for line in text.splitlines() if line.startswith(f"recore_{name}{{")]
        return sum(float(line.split()[-1]) for line in found if all(label in line for label in labels))

    assert total("rows", f"table={json.dumps(NAME)}") == 50_000 > total("rows", "ssd") > 30_000
    assert total("table_bytes", "ssd") >= 256 * total("rows", "ssd") and total("budget_bytes") == 4 << 20
    assert total("keys_total", "write") == 50_000 and total("found_keys_total") == 101
    assert total("request_duration_seconds_count", "update") == total("steps_total") == 1
    assert total("errors_total", "read", "not_found") == 1 and 0 < total("checkpoint_age_seconds") < 60
    assert "gone" not in text and used.get("/health") == (200, "ok\n")
    used.process.terminate()
    log = used.process.communicate()[1]
    assert re.search(r"INFO .*started.*\n.*took a checkpoint.*\n.*dropped a table.*\n.*stopping", log)


def test_the_dashboards_queries_are_valid_and_cover_the_metrics(used, serve, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("cluster")
    with Etcd(tmp_path) as etcd, LocalCluster(f"etcd://{etcd.address}/ads", tmp_path, 1) as cluster:
        member = serve("--cluster", cluster.url, "--path", tmp_path / "member")
        wait_until(lambda: member.get("/ready")[0] == 200)
        metrics = used.get("/metrics")[1] + member.get("/metrics")[1]
    queries = [
        target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]
    ]
    rules = [
        {"record": f"q{at}", "expr": query.replace("$__rate_interval", "1m")}
        for at, query in enumerate(queries)
    ]
    (path := tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    subprocess.run([PROMTOOL, "check", "rules", path], check=True)
    asked = {
        name.removesuffix("_bucket").removesuffix("_count")
        for name in re.findall(r"recore_\w+", str(queries))
    }
    assert asked == set(re.findall(r"# TYPE (\w+)", metrics))
    assert asked > set(re.findall(r"recore_\w+", DASHBOARD.with_name("alerts.yml").read_text()))


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_profile_is_a_flame_graph_and_fails_no_call(used, transport):
    table = recore.connect(used.address, transport).table(NAME)
    with ThreadPoolExecutor() as pool:
        profile = pool.submit(used.get, "/profile?seconds=1")
        while not profile.done():
            assert table.read(np.random.randint(2, 50_000, 5000)).all()
    status, picture = profile.result()
    titles = [title.text for title in ElementTree.fromstring(picture).iterfind(".//{*}title")]
    assert status == 200 and any("recore_engine::ops::read" in title for title in titles)


def test_a_server_that_lost_updates_is_unhealthy(serve, tmp_path):
    with recore.serve(path=tmp_path, log=False) as unlogged, recore.connect(unlogged.address) as store:
        store.create_table("t", 1)
        unlogged.close(save=False)
        store.close(save=False)
    status, why = (server := serve("--path", tmp_path)).get("/health")
    assert status == 503 and "lost" in why and server.get("/live") == (200, "ok\n")


def test_a_server_is_alive_but_not_ready_while_it_loads(tmp_path):
    """Opening the catalog waits, while this process has a lease on it."""
    with recore.open(tmp_path) as store:
        store.checkpoint()
    with socket.socket() as port, (tmp_path / "catalog").open() as catalog:
        fcntl.fcntl(catalog, fcntl.F_SETSIG, signal.SIGURG)  # Ignored, where SIGIO would end the process.
        fcntl.fcntl(catalog, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        address, deadline = "{}:{}".format(*port.getsockname()), time.monotonic() + 60
        options = ["serve", "--listen", ":0", "--path", tmp_path, "--metrics", address]
        with subprocess.Popen(
            [Path(sys.executable).with_name("recore"), *options], stdout=subprocess.PIPE
        ) as process:
            try:
                while not listens(address):
                    assert time.monotonic() < deadline and process.poll() is None
                    time.sleep(0.01)
                assert fetch(address, "/live") == (200, "ok\n")
                assert fetch(address, "/health") == (503, "loading the store\n")
                catalog.close()
                assert process.stdout.readline() and fetch(address, "/health") == (200, "ok\n")
            finally:
                process.kill()


def test_tokens_hold_here_too(serve):
    server = serve(RECORE_TOKEN="w" * 20, RECORE_READ_TOKEN="r" * 20)
    tokens, paths = [None, "wrong", "r" * 20, "w" * 20], ["/health", "/metrics", "/profile?seconds=0.01"]
    assert [[server.get(path, token)[0] for token in tokens] for path in paths] == [
        [200, 200, 200, 200],
        [401, 401, 200, 200],
        [401, 401, 403, 200],
    ]
    assert re.search(
        r"recore_refused_logins_total\S+ 4\n", server.get("/metrics", "r" * 20, scheme="bEARER")[1]
    )


def test_so_does_tls(serve, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    server = serve("--tls-certificate", certificate, "--tls-key", key)
    assert "recore_healthy" in server.get("/metrics", tls=ssl.create_default_context(cafile=certificate))[1]
    with pytest.raises((http.client.HTTPException, OSError)):
        server.get("/metrics")
    assert "refused a log-in" in server.process.stderr.readline()


def test_bad_requests_get_errors_and_it_lives(serve):
    server = serve()
    paths = ["/", "/profile?seconds=nan", "/profile?seconds=1e9", "/profile?other"]
    assert [server.get(path)[0] for path in paths] == [404, 400, 400, 400]
    assert server.get("/metrics", method="POST")[0] == 405
    with (
        socket.create_connection(("127.0.0.1", server.port)) as idle,
        socket.create_connection(("127.0.0.1", server.port)) as odd,
    ):
        odd.sendall(b"\0\xff\r\n\r\n")
        assert odd.recv(12) == b"HTTP/1.1 400" and server.get("/health")[0] == 200
        idle.sendall(b"GET /met")
        time.sleep(0.1)
        assert server.get("/health")[0] == 200
