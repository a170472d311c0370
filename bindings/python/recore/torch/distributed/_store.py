"""Opening and closing a store on all ranks together."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

import recore
from recore import _arguments as arguments
from recore import _exit
from recore._checkpoint import Which
from recore._cluster import Transport

from ._hosts import Host
from ._rank_group import RankGroup, run_once
from ._shard_directory import ShardDirectory

#: NCCL's. A step waits for the slowest rank, which may be starting its loader or compiling.
_TIMEOUT = 600.0

_File = str | os.PathLike[str]


@dataclass(frozen=True)
class _AsyncRanks(recore.Ranks):
    """Ranks that step independently. One's rollback is not reported to the others as lost updates."""

    apart: bool = True


class _SharedStore(recore.Store):
    """Every rank closes it, or none does: then each saves its own shard as it exits."""

    def __init__(self, client: recore.Store, ranks: RankGroup, cleanup: ExitStack, saves: bool) -> None:
        vars(self).update(vars(client))
        self._rank_group, self._cleanup, self._saves, self._is_closed = ranks, cleanup, saves, False
        ranks.register(self)
        _exit.abandon_on_failure(self, _SharedStore._release)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if _exit.is_success(error):
                self.close()
        finally:
            self._release()

    def close(self, *, save: bool = True) -> None:
        """Waits for all ranks. If they host it with a path, and with `save`, it then checkpoints any changes.

        If that fails, the store stays open.
        """
        if self._is_closed:
            return
        if save:
            run_once(self, "close()", self._save)
        else:
            self._rank_group.all_gather("close(save=False)", None)
        self._release()

    def _save(self) -> None:
        if self._saves and self.stats()["changed"]:
            self.checkpoint()

    def _release(self) -> None:
        self._is_closed = True
        self._cleanup.close()


def _make_group(cleanup: ExitStack, group: dist.ProcessGroup | None, mode: str, timeout: float) -> RankGroup:
    is_sync = arguments.choice("mode", mode, "sync", "async") == "sync"
    if not 0 < arguments.number("timeout", timeout) < 1e9:
        raise recore.InvalidArgumentError(f"timeout must be a positive number of seconds; got {timeout}")
    ranks = RankGroup(group, is_sync, timeout)
    cleanup.callback(ranks.close)
    return ranks


def _connect_all(
    cleanup: ExitStack, ranks: RankGroup, servers: str | Iterable[str], **options: Any
) -> recore.Store:
    if ranks.is_sync:
        options.update(ranks=recore.Ranks(ranks.name, ranks.rank, ranks.size), gradient_scale=1 / ranks.size)
    elif options.get("transport") not in ("grpc", "brpc"):  # RecStore's have no ranks, and no rollbacks.
        options.update(ranks=_AsyncRanks(ranks.name, ranks.rank, ranks.size))
    clients: list[recore.Store] = []

    def connect() -> None:
        if not clients:
            clients.append(recore.connect(servers, **options))
            cleanup.callback(_disconnect, clients[0])

    ranks.run_on_first("connect", connect)  # Only one client may initialize or recover a store.
    ranks.run_on_all("connect", connect)
    return clients[0]


def _disconnect(client: recore.Store) -> None:
    with suppress(recore.Error):  # Either it has been flushed, or another error is on its way.
        client.close(save=False)


def connect(
    servers: str | Iterable[str],
    *,
    mode: Literal["sync", "async"] = "sync",
    group: dist.ProcessGroup | None = None,
    timeout: float = _TIMEOUT,
    **options: Any,
) -> recore.Store:
    """The store on separate servers. Every rank must call this, and `close`, which only disconnects.

    Args:
        mode, group, timeout: As for `open`.
        options: Those of `recore.connect`, but for `ranks` and `gradient_scale`, which `mode` decides.
    """
    if taken := {"ranks", "gradient_scale"} & options.keys():
        raise recore.InvalidArgumentError(f"mode decides {min(taken)}; recore.connect takes your own")
    with ExitStack() as cleanup:
        ranks = _make_group(cleanup, group, mode, timeout)
        ranks.all_gather(f"connect(mode={mode!r})", None)
        client = _connect_all(cleanup, ranks, servers, timeout=timeout, **options)
        return _SharedStore(client, ranks, cleanup.pop_all(), saves=False)


def open(
    path: _File | None = None,
    *,
    mode: Literal["sync", "async"] = "sync",
    group: dist.ProcessGroup | None = None,
    timeout: float = _TIMEOUT,
    checkpoint: Which | None = None,
    host: str | None = None,
    memory: int | str | None = None,
    threads: int | None = None,
    keep: int | None = None,
    index: Literal["memory", "ssd"] = "memory",
    io: Literal["auto", "nvme"] = "auto",
    name: str | None = None,
    transport: Transport = "auto",
    wire: Literal["f32", "f16", "bf16"] = "f32",
    token: str | None = None,
    tls: Mapping[str, _File] | None = None,
    rdma: Mapping[str, Any] | None = None,
    max_call: int | str = "1GiB",
) -> recore.Store:
    """A store with a shard in each rank. Every rank must call this, and `close`.

    Args:
        path: Holds a directory for each shard. The store resumes at its head, and is resharded if the number
            of ranks has changed. Without one, it is new, and in memory only.
        mode: With "sync", a step waits for all ranks and takes the mean of their gradients, as DDP does.
            With "async", each rank's step is applied as it comes, unscaled.
        group: The ranks; all of them unless given. If there is no default group yet, this makes it.
        timeout: The seconds that a call may take, its wait for the other ranks included.
        checkpoint: Where to resume, in place of the head. Rank 0's is used.
        host: This rank's address. Unless given, it is loopback if all ranks are on one host, and otherwise
            the one that reaches `MASTER_ADDR`.
        memory, keep, index, io, max_call: As for `recore.serve`, for this rank's shard.
        threads: For that shard; the rank's share of its host's cores unless given.
        name, transport, wire, rdma: As for `recore.connect`.
        token: Rank 0's is used. Unless given it is the environment's, or beyond loopback a random one.
        tls: For mutual TLS: this rank's "certificate" and "key", the "ca", and perhaps the "name" in them.
    """
    with ExitStack() as cleanup:
        ranks = _make_group(cleanup, group, mode, timeout)
        hosts = ranks.all_gather(f"open({'a path' if path else None}, mode={mode!r})", Host.local())
        addresses = ranks.run_on_all("open", lambda: host or hosts[ranks.rank].reachable_at(hosts))
        generated = secrets.token_hex(32) if any(addresses) else None
        token = ranks.run_on_all("open", lambda: token or _inherited_token() or generated)[0]

        shards = directory = None
        if path is not None:
            shards = ShardDirectory(Path(arguments.path(path)).absolute(), ranks)
            cleanup.callback(shards.unlock)
            directory = shards.prepare(checkpoint)
        shared: dict[str, Any] = {"transport": transport, "timeout": timeout, "token": token, "rdma": rdma}

        def serve() -> str:
            own = addresses[ranks.rank]
            server = recore.serve(
                f"[{own}]:0" if ":" in own else f"{own}:0",
                directory,
                memory,
                threads=hosts[ranks.rank].threads(hosts) if threads is None else threads,
                keep=keep,
                index=index,
                io=io,
                # The rows must go back with the dense weights, so only a checkpoint may last.
                log=False,
                tls=tls and {what: file for what, file in tls.items() if what != "name"},
                max_call=max_call,
                **shared,
            )
            # A checkpoint that one shard took by itself would not be consistent with the others.
            cleanup.callback(server.close, save=False)
            return server.address

        servers = ranks.run_on_all("open", serve)
        client = _connect_all(cleanup, ranks, servers, name=name, wire=wire, tls=tls, recover=True, **shared)
        ranks.run_on_first("open", lambda: None if checkpoint is None else client.rollback(checkpoint))
        if shards:
            shards.commit()
        return _SharedStore(client, ranks, cleanup.pop_all(), saves=shards is not None)


def _inherited_token() -> str | None:
    """A job's ranks agree on a token once, so its file is not read again."""
    file = os.environ.get("RECORE_TOKEN_FILE")
    return os.environ.get("RECORE_TOKEN") or (Path(file).read_text("utf-8-sig") if file else None)
