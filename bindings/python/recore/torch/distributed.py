"""One store for all the ranks of a torchrun job: hosted by them, or on standing servers."""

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

from .. import _arguments as arguments
from .. import _exit
from .._checkpoint import Which
from .._cluster import Transport
from ._hosts import Host
from ._layout import Layout
from ._team import Team, once

__all__ = ["connect", "open"]

#: NCCL's. A step waits for the slowest rank, which may be starting its loader or compiling.
_TIMEOUT = 600.0

_File = str | os.PathLike[str]


@dataclass(frozen=True)
class _Apart(recore.Ranks):
    """Ranks that each take steps of their own. A rollback by one is still no news to the others."""

    apart: bool = True


class _SharedStore(recore.Store):
    """Every rank closes it, or none does: then each saves its own shard as it exits."""

    def __init__(self, client: recore.Store, team: Team, parting: ExitStack, saves: bool) -> None:
        vars(self).update(vars(client))
        self._team, self._parting, self._saves, self._is_closed = team, parting, saves, False
        team.adopt(self)
        _exit.abandon_on_failure(self, _SharedStore._leave)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if _exit.is_success(error):
                self.close()
        finally:
            self._leave()

    def close(self, *, save: bool = True) -> None:
        """Waits for all ranks. If they host it with a path, and with `save`, it then checkpoints any changes.

        If that fails, the store stays open.
        """
        if self._is_closed:
            return
        if save:
            once(self, "close()", self._save)
        else:
            self._team.gather("close(save=False)", None)
        self._leave()

    def _save(self) -> None:
        if self._saves and self.stats()["changed"]:
            self.checkpoint()

    def _leave(self) -> None:
        self._is_closed = True
        self._parting.close()


def _meet(parting: ExitStack, group: dist.ProcessGroup | None, mode: str, timeout: float) -> Team:
    is_sync = arguments.choice("mode", mode, "sync", "async") == "sync"
    if not 0 < arguments.number("timeout", timeout) < 1e9:
        raise recore.InvalidArgumentError(f"timeout must be a positive number of seconds; got {timeout}")
    team = Team(group, is_sync, timeout)
    parting.callback(team.leave)
    return team


def _join(parting: ExitStack, team: Team, servers: str | Iterable[str], **options: Any) -> recore.Store:
    if team.is_sync:
        options.update(ranks=recore.Ranks(team.name, team.rank, team.size), gradient_scale=1 / team.size)
    elif options.get("transport") != "grpc":  # RecStore's protocol has no ranks, and no rollbacks.
        options.update(ranks=_Apart(team.name, team.rank, team.size))
    clients: list[recore.Store] = []

    def connect() -> None:
        if not clients:
            clients.append(recore.connect(servers, **options))
            parting.callback(_disconnect, clients[0])

    team.first("connect", connect)  # It alone makes blank servers a store, or recovers one.
    team.each("connect", connect)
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
    """The store on standing servers. Every rank must call this, and `close`, which only disconnects.

    Args:
        mode, group, timeout: As for `open`.
        options: Those of `recore.connect`, but for `ranks` and `gradient_scale`, which `mode` decides.
    """
    if taken := {"ranks", "gradient_scale"} & options.keys():
        raise recore.InvalidArgumentError(f"mode decides {min(taken)}; recore.connect takes your own")
    with ExitStack() as parting:
        team = _meet(parting, group, mode, timeout)
        team.gather(f"connect(mode={mode!r})", None)
        client = _join(parting, team, servers, timeout=timeout, **options)
        return _SharedStore(client, team, parting.pop_all(), saves=False)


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
        checkpoint: Where to resume, in place of the head. Rank 0's counts.
        host: This rank's address. Unless given, it is loopback if all ranks are on one host, and otherwise
            the one that reaches `MASTER_ADDR`.
        memory, keep, index, max_call: As for `recore.serve`, for this rank's shard.
        threads: For that shard; the rank's share of its host's cores unless given.
        name, transport, wire, rdma: As for `recore.connect`.
        token: Rank 0's counts. Unless given it is `RECORE_TOKEN`, or beyond loopback a random one.
        tls: For mutual TLS: this rank's "certificate" and "key", the "ca", and perhaps the "name" in them.
    """
    with ExitStack() as parting:
        team = _meet(parting, group, mode, timeout)
        hosts = team.gather(f"open({'a path' if path else None}, mode={mode!r})", Host.here())
        addresses = team.each("open", lambda: host or hosts[team.rank].reachable_at(hosts))
        made_up = secrets.token_hex(32) if any(addresses) else None
        token = team.gather("open", token or os.environ.get("RECORE_TOKEN") or made_up)[0]

        layout = directory = None
        if path is not None:
            layout = Layout(Path(arguments.path(path)).absolute(), team)
            parting.callback(layout.unlock)
            directory = layout.prepare(checkpoint)
        shared: dict[str, Any] = {"transport": transport, "timeout": timeout, "token": token, "rdma": rdma}

        def serve() -> str:
            own = addresses[team.rank]
            server = recore.serve(
                f"[{own}]:0" if ":" in own else f"{own}:0",
                directory,
                memory,
                threads=hosts[team.rank].threads(hosts) if threads is None else threads,
                keep=keep,
                index=index,
                tls=tls and {what: file for what, file in tls.items() if what != "name"},
                max_call=max_call,
                **shared,
            )
            # What one shard saved by itself would be no cut through all of them.
            parting.callback(server.close, save=False)
            return server.address

        servers = team.each("open", serve)
        client = _join(parting, team, servers, name=name, wire=wire, tls=tls, recover=True, **shared)
        team.first("open", lambda: None if checkpoint is None else client.rollback(checkpoint))
        if layout:
            layout.commit()
        return _SharedStore(client, team, parting.pop_all(), saves=layout is not None)
