"""A MinIO server on loopback, with dummy keys. The tests use it too."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

BUCKET, KEY, SECRET = "models", "dummykey", "dummysecret"


def variables(endpoint: str) -> dict[str, str]:
    """With these, no client looks for a cloud or its metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


@contextmanager
def running(directory: Path) -> Iterator[Any]:
    """Gives a client of it, once it has an empty `BUCKET`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    settings = {
        "ROOT_USER": KEY,
        "ROOT_PASSWORD": SECRET,
        "UPDATE": "off",
        "BROWSER": "off",
        "CALLHOME_ENABLE": "off",
    }
    environment = {
        "PATH": os.defpath,
        "HOME": str(directory),
        **{f"MINIO_{name}": it for name, it in settings.items()},
    }
    command = [
        str(Path(sys.executable).with_name("minio")),
        "server",
        str(directory / "data"),
        "--address",
        address,
        "--quiet",
    ]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://{address}",
        region_name="us-east-1",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(
            retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"
        ),
    )
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(botocore.exceptions.ConnectionError, botocore.exceptions.ClientError):
                    client.create_bucket(Bucket=BUCKET)
                    break
                time.sleep(0.05)
            yield client
        finally:
            server.kill()
