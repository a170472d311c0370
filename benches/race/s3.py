"""Copying a checkpoint to MinIO, against plain multipart uploads of the same bytes."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import obstore
import recore
from boto3.s3.transfer import TransferConfig

from . import minio
from .common import fill, heading, line, medians, versus

PART_BYTES, PARTS = 16 << 20, 8


def run(folder: Path, rows: int, rounds: int) -> None:
    rows //= 4
    with minio.running(folder) as client, recore.open(folder / "store") as store:
        os.environ.update(minio.variables(client.meta.endpoint_url))
        fill(store.create_table("t", 64), rows)
        store.checkpoint()
        with (whole := folder / "whole").open("wb") as file:
            for segment in (folder / "store").glob("*.segment"):
                with segment.open("rb") as part:
                    shutil.copyfileobj(part, file)
        plain = obstore.store.S3Store(minio.BUCKET, client_options={"allow_http": True})
        parts = TransferConfig(multipart_chunksize=PART_BYTES, max_concurrency=PARTS)

        def timed(upload: Callable[[], object]) -> Callable[[], float]:
            def rate() -> float:
                os.sync()
                start = time.perf_counter()
                upload()
                seconds = time.perf_counter() - start
                obstore.delete(plain, [it["path"] for it in obstore.list(plain).collect()])
                return whole.stat().st_size / seconds / 1e6

            return rate

        uploads = [
            lambda: store.copy_checkpoint(f"s3://{minio.BUCKET}/copy"),
            lambda: obstore.put(plain, "obstore", whole, chunk_size=PART_BYTES, max_concurrency=PARTS),
            lambda: client.upload_file(whole, minio.BUCKET, "boto3", Config=parts),
        ]
        ours, *theirs = medians(list(map(timed, uploads)), (rounds + 4) // 5)
        heading(
            f"Copying {whole.stat().st_size / 1e6:.0f} MB to MinIO on loopback", "Peer", "MB/s, recore / peer"
        )
        for name, rate in zip(("obstore", "boto3"), theirs, strict=True):
            line(name, versus(ours, rate))
