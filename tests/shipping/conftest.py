import os
import subprocess
import sys
from pathlib import Path

import pytest
from race import minio


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def minio_client(tmp_path_factory):
    with minio.running(tmp_path_factory.mktemp("minio")) as client:
        yield client


@pytest.fixture
def s3(minio_client, monkeypatch):
    """A client of an empty bucket, `models`, at which the environment points."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.variables(minio_client.meta.endpoint_url).items():
        monkeypatch.setenv(name, value)
    for found in minio_client.list_objects_v2(Bucket="models").get("Contents", []):
        minio_client.delete_object(Bucket="models", Key=found["Key"])
    return minio_client


@pytest.fixture
def command():
    """Runs `recore`, and gives what it printed: on standard error, if it was to fail."""

    def command(line, *more, status=0):
        program = Path(sys.executable).with_name("recore")
        done = subprocess.run([program, *line.split(), *more], capture_output=True, text=True, timeout=120)
        assert done.returncode == status and "panicked" not in done.stderr, done
        return done.stderr if status else done.stdout

    return command
