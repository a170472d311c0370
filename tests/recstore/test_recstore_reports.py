"""RecStore's report variables and events."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

CODE = """
import recore
table = recore.connect({!r}, "grpc").create_table("t", 1)
table.write([1], [[1]])
table.update([1], [[1]])
table.read([1, 2, 3])
"""


@pytest.fixture
def collector(tmp_path):
    """Gives the events that were posted to the address in a configuration, and that file."""
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        (config := tmp_path / "config").write_text(
            json.dumps({"report_API": f"http://127.0.0.1:{server.server_port}/in"})
        )
        yield posted, str(config)
        server.shutdown()


def test_a_client_and_a_server_add_to_one_file_and_post_nothing(python, serve, tmp_path, collector):
    (posted, config), path = collector, tmp_path / "events"
    variables = {
        "RECSTORE_REPORT_LOCAL_SINK": "jsonl",
        "RECSTORE_REPORT_JSONL_PATH": str(path),
        "RECSTORE_CONFIG": config,
    }
    server = serve(env=os.environ | variables)
    assert python(CODE.format(server.address), **variables).stderr == server.stop() == ""
    events = list(map(json.loads, path.read_text().splitlines()))
    seen = {
        (it["table_name"], it["unique_id"].split("|")[0], it["metric_name"]): it["metric_value"]
        for it in events
    }
    for stage in ("EmbRead", "EmbWrite", "EmbUpdate", "InitEmbeddingTable"):
        assert seen["op_latency", stage, "recstore_us"] > seen["op_latency", stage, "recserver_us"] > 0
    for stage in ("op::EmbRead", "grpc_server::GetParameter"):
        assert seen["embread_stages", stage, "request_size"] == 3
    assert all(
        it["source"] == "report" and it["timestamp_us"] >= int(it["unique_id"].split("|")[1]) for it in events
    )
    assert not posted


@pytest.mark.parametrize(
    ("mode", "logs", "posts"), [("", False, False), ("off", True, False), ("Remote", True, True)]
)
def test_events_go_only_where_the_user_said(python, serve, collector, mode, logs, posts):
    posted, config = collector
    said = python(CODE.format(serve().address), RECSTORE_REPORT_MODE=mode, RECSTORE_CONFIG=config).stderr
    logged = [json.loads(line.removeprefix("REPORT_LOCAL_EVENT ")) for line in said.splitlines()]
    assert bool(logged) == logs and posted == [("/in", event) for event in logged if posts]


def test_an_unknown_mode_is_an_error(python, serve):
    assert (
        "must be local, off or remote"
        in python(CODE.format(serve().address), RECSTORE_REPORT_MODE="loud").stderr
    )


def test_a_programs_own_events_go_through_libreport(python):
    code = """
from recstore.KVClient import get_reporter, report_metric
print(report_metric("mine", "step|1", "loss", 0.5), get_reporter()._name.endswith("/libreport.so"))
"""
    done = python(code, RECSTORE_REPORT_MODE="local")
    event = json.loads(done.stderr.splitlines()[-1].removeprefix("REPORT_LOCAL_EVENT "))
    assert done.stdout == "True True\n"
    assert [event[it] for it in ("table_name", "metric_name", "metric_value")] == ["mine", "loss", 0.5]
