"""Several replicas train one table as one process does on the whole batch."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import recore

SCRIPT = Path(__file__).with_name("replicas_script.py")


def run(arguments, environments):
    workers = [
        subprocess.Popen(
            [sys.executable, SCRIPT, *arguments],
            env={**os.environ, **it},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for it in environments
    ]
    try:
        for worker in workers:
            output = worker.communicate(timeout=200)[0]
            assert worker.returncode == 0 and "equal\n" in output, output[-5000:]
    finally:
        for worker in workers:
            worker.kill()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def test_mirrored_on_two_devices(tmp_path):
    run([tmp_path], [{}])


@pytest.mark.slow
def test_two_workers_on_two_servers(tmp_path):
    cluster = {"worker": [free_address(), free_address()]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": it}} for it in (0, 1)]
    with recore.serve(path=tmp_path / "0") as one, recore.serve(path=tmp_path / "1") as two:
        run([tmp_path, one.address, two.address], [{"TF_CONFIG": json.dumps(it)} for it in configs])
