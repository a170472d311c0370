"""Stores on servers, and followers."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from . import _arguments as arguments
from . import _exit, _native
from ._checkpoint import Checkpoint, Which, which
from ._errors import InvalidArgumentError
from ._open import log_options
from ._settings import to_json, with_tokens
from ._store import Store

Path = str | os.PathLike[str]
Transport = Literal["auto", "shm", "rdma", "tcp"]


@dataclass(frozen=True)
class Ranks:
    """A client's rank in a group that trains synchronously.

    Attributes:
        group: A name that they share, and that no other run on these servers has.
        rank: From 0.
        size: How many there are.
    """

    group: str
    rank: int
    size: int


def connect(
    servers: str | Iterable[str],
    transport: Transport | Literal["grpc", "brpc"] = "auto",
    timeout: float = 30.0,
    token: str | None = None,
    *,
    token_file: Path | None = None,
    name: str | None = None,
    wire: Literal["f32", "f16", "bf16"] = "f32",
    recover: bool = False,
    ranks: Ranks | None = None,
    gradient_scale: float = 1.0,
    tls: Mapping[str, Path] | None = None,
    rdma: Mapping[str, Any] | None = None,
    hash: Literal["city_hash", "simple_mod"] | None = None,
) -> Store:
    """The store on these servers. Closing it only disconnects.

    Args:
        servers: Each shard's "HOST:PORT", as a list or with commas. Their first client makes them a
            store, in its order. Any other list is refused from then on. Or a cluster's
            "etcd://HOST:PORT/NAME".
        transport: "auto" takes the first of "shm", "rdma" and "tcp" that works with each server. "grpc" and
            "brpc" are RecStore's protocols, which give one table and no checkpoints.
        timeout: The seconds that a call may take, reconnecting included.
        token: The servers' read-write or read-only token; `RECORE_TOKEN` unless given.
        token_file: Holds it, and is read again for each connection; `RECORE_TOKEN_FILE` unless given.
        name: For `find`; a fresh one unless given.
        wire: What the rows that are read are rounded to on their way. With either, gradients go as bf16.
        recover: If a server has lost updates, put the store at what was last saved, and raise no error.
        ranks: Makes `update`, `step` and `gradient_norm` wait for all ranks, and act on their gradients.
        gradient_scale: What this client's gradients are multiplied by.
        tls: PEM files: "ca" signed the servers' certificates; "certificate" and "key" are for mutual TLS.
            "name" is what the servers' certificates must say, if not their hosts.
        rdma: RDMA's settings, such as `{"device": "mlx5_0"}`.
        hash: With those two, how keys are assigned to servers: "city_hash" unless given.
    """
    listed = (
        [part.strip() for part in servers.split(",")]
        if isinstance(servers, str)
        else arguments.listed("servers", servers)
    )
    if not (ranks is None or isinstance(ranks, Ranks)):
        raise InvalidArgumentError(f"ranks must be a recore.Ranks; got {ranks!r}")
    options = {
        "servers": [arguments.address(server) for server in listed],
        "name": None if name is None else arguments.name(name),
        "wire": arguments.choice("wire", wire, "f32", "f16", "bf16"),
        "recover": bool(recover),
        "ranks": None if ranks is None else vars(ranks),
        "gradient_scale": arguments.number("gradient_scale", gradient_scale),
        "hash": hash,
        "token_file": _file(token_file),
        **_endpoint(transport, timeout, tls, rdma, "grpc", "brpc"),
    }
    return Store(_native.Store.connect(with_tokens(options, token=token)))


def follow(
    source: Path | Iterable[str],
    tables: Iterable[str] | None = None,
    memory: int | str | None = None,
    *,
    dtype: Literal["f32", "f16", "bf16", "int8"] | None = None,
    spill: Path | None = None,
    index: Literal["memory", "ssd"] = "memory",
    threads: int | None = None,
    name: str | None = None,
    transport: Transport = "auto",
    timeout: float = 30.0,
    token: str | None = None,
    token_file: Path | None = None,
    tls: Mapping[str, Path] | None = None,
    rdma: Mapping[str, Any] | None = None,
) -> Store:
    """A read-only copy of a store, in this process, which a thread keeps up to date.

    It has no optimizer state, and returns once it is whole. `Store.lag` says how far behind it is.

    Args:
        source: A directory, an `s3://` or `etcd://` URL, or servers as for `connect`.
        tables: The names of those to follow; all unless given.
        memory: A budget. Rows beyond it go to a temporary directory, within `spill` if that is given.
        dtype: What rows are held as; as at the source unless given.
        index, threads, name: As for `open`.
        transport, timeout, token, token_file, tls, rdma: For servers, as for `connect`.
    """
    given, defaults = _endpoint(transport, timeout, tls, rdma), _endpoint("auto", 30.0, None, None)
    options = {
        "source": arguments.source(source),
        "tables": arguments.table_names(tables),
        "memory": memory,
        "dtype": arguments.row_dtype(dtype),
        "spill": _file(spill),
        "index": arguments.choice("index", index, "memory", "ssd"),
        "threads": threads,
        "name": None if name is None else arguments.name(name),
        "token_file": _file(token_file),
        **{option: value for option, value in given.items() if value != defaults[option]},
    }
    return Store(_native.Store.follow(with_tokens(options, token=token)))


class Server:
    """One shard, served by threads of this process. Get one from `recore.serve`.

    Leaving a `with` block closes it. So does an exit, or nothing referring to it.

    Attributes:
        address: Its "HOST:PORT", with the port that it got.
    """

    def __init__(self, native: _native.Server) -> None:
        self._native = native
        self.address = native.address()
        _exit.watch_child()

    def __repr__(self) -> str:
        return f"Server({self.address!r})"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a server cannot be pickled or copied; pass on its address")

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self, *, save: bool = True) -> None:
        """Finishes the changes under way and stops. With `save` or a log, it will start again as it was."""
        self._native.close(bool(save))


def serve(
    listen: str = ":0",
    path: Path | None = None,
    memory: int | str | None = None,
    *,
    threads: int | None = None,
    keep: int | None = None,
    index: Literal["memory", "ssd"] = "memory",
    io: Literal["auto", "nvme"] = "auto",
    log: bool | None = None,
    sync: Literal["second", "always"] | None = None,
    max_log: int | str | None = None,
    transport: Transport = "auto",
    timeout: float = 30.0,
    token: str | None = None,
    read_token: str | None = None,
    token_file: Path | None = None,
    read_token_file: Path | None = None,
    overlap: float = 3600.0,
    insecure: bool = False,
    tls: Mapping[str, Path] | None = None,
    rdma: Mapping[str, Any] | None = None,
    max_call: int | str = "1GiB",
    max_connections: int = 4096,
    cluster: str | None = None,
    advertise: str | None = None,
    host: str | None = None,
    zone: str | None = None,
    peer_ca: Path | None = None,
) -> Server:
    """Starts a server in this process, as `recore serve` does in its own.

    Args:
        listen: "HOST:PORT", or ":PORT" for loopback. Port 0 takes any that is free.
        path, memory, threads, keep, index, io: As for `open`, for this shard.
        log, sync, max_log: Likewise, but with a path the log is on unless `log` is false.
        timeout: The seconds that a client may stall within a call.
        token: Lets a client read and write; `RECORE_TOKEN` unless given.
        read_token: Lets it only read; `RECORE_READ_TOKEN` unless given.
        token_file, read_token_file: Hold those tokens. Like the files of `tls`, they may change meanwhile.
        overlap: The seconds that a token or a "ca" is still taken, once its file has changed.
        insecure: Whether other hosts and users may connect with no token or client certificate.
        tls: PEM files: its "certificate" and "key". With "ca", clients need a certificate that it signed.
        max_call: The most bytes that one write or step may bring.
        cluster: The "etcd://HOST:PORT/NAME" of a cluster to join. It needs a path.
        advertise: The "HOST:PORT" at which the cluster's servers and clients reach it, if not `listen`.
        host, zone: Its machine, by default its hostname, and its zone. Copies go to different ones.
        peer_ca: Signed the other servers' certificates, if the "ca" of `tls` did not.
    """
    options = {
        "listen": arguments.address(listen),
        "path": _file(path),
        "memory": memory,
        "threads": threads,
        "keep": keep,
        "index": index,
        "io": io,
        **log_options(log, sync, max_log),
        "token_file": _file(token_file),
        "read_token_file": _file(read_token_file),
        "overlap": arguments.number("overlap", overlap),
        "insecure": insecure,
        "max_call": max_call,
        "max_connections": max_connections,
        "cluster": cluster,
        "advertise": advertise,
        "host": host,
        "zone": zone,
        "peer_ca": _file(peer_ca),
        **_endpoint(transport, timeout, tls, rdma),
    }
    return Server(_native.Server(with_tokens(options, token=token, read_token=read_token)))


def reshard(
    sources: Path | Iterable[Path], targets: Path | Iterable[Path], /, checkpoint: Which | None = None
) -> Checkpoint:
    """Makes a new store in `targets`, a directory for each shard, from all the directories of another.

    One target is a store for `open`. The sources, which may be one `s3://` URL, stay as they are. The new
    store has all their checkpoints. Its head is returned: the one given, or else what the servers saved as
    they stopped, or if any did not, the old head.
    """

    def paths(what: str, given: Path | Iterable[Path]) -> list[str]:
        return list(
            map(
                arguments.path,
                [given] if isinstance(given, str | os.PathLike) else arguments.listed(what, given),
            )
        )

    options = {
        "from": paths("sources", sources),
        "to": paths("targets", targets),
        "checkpoint": None if checkpoint is None else which(checkpoint),
    }
    return Checkpoint(**json.loads(_native.reshard(to_json("options", options))))


def _file(path: Path | None) -> str | None:
    return None if path is None else arguments.path(path)


def _endpoint(
    transport: str, timeout: float, tls: Mapping[str, Path] | None, rdma: Any, *others: str
) -> dict[str, Any]:
    if not (tls is None or isinstance(tls, Mapping)):
        raise InvalidArgumentError(f'tls must be a dict of files, such as {{"ca": "ca.pem"}}; got {tls!r}')
    return {
        "transport": arguments.choice("transport", transport, "auto", "shm", "rdma", "tcp", *others),
        "timeout": arguments.number("timeout", timeout),
        "tls": None if tls is None else {what: arguments.path(file) for what, file in tls.items()},
        "rdma": rdma,
    }
