"""The ranks that opened a store together, and their collective calls."""

from __future__ import annotations

import hashlib
import itertools
import os
import pickle
import secrets
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

import recore

T = TypeVar("T")

#: Its stubs leave out the key-value stores.
_c10d: Any = dist

#: For work that all ranks are known to have begun, such as a large checkpoint. A death still ends the wait.
_LONG_TIMEOUT = timedelta(days=7)

_JOINED = "the end of its inputs"


class RankGroup:
    """Has its own gloo group, so that it needs no GPU, and never interleaves with the user's collectives.

    Attributes:
        name: Shared by the ranks, and by no other group.
        is_sync: Whether they train synchronously.
        leader: The first rank that took part in the last `all_gather`.
    """

    _by_store: ClassVar[weakref.WeakValueDictionary[str, RankGroup]] = weakref.WeakValueDictionary()

    def __init__(self, group: dist.ProcessGroup | None, is_sync: bool, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        if not dist.is_initialized():
            _init_default_group(self._timeout)
        self.rank, self.size, self.is_sync = dist.get_rank(group), dist.get_world_size(group), is_sync
        self.leader = 0
        #: Numbers the tables of layers that were given no name, alike on every rank.
        self.numbers = itertools.count()
        if self.rank < 0:
            raise recore.InvalidArgumentError("this process is not in the group")
        keys = _c10d.distributed_c10d._get_process_group_store(group or dist.group.WORLD)
        self.name = _fresh_name(keys, self.rank, self.size, self._timeout)
        self._gloo: Any = dist.ProcessGroupGloo(
            _c10d.PrefixStore(self.name, keys), self.rank, self.size, self._timeout
        )

    @classmethod
    def of(cls, store: recore.Store) -> RankGroup | None:
        return cls._by_store.get(store.name)

    def register(self, store: recore.Store) -> None:
        self._by_store[store.name] = self

    def close(self) -> None:
        """Closes the connections, which ends at once any other rank's wait for this one."""
        self._gloo = None
        for name in [name for name, ranks in self._by_store.items() if ranks is self]:
            del self._by_store[name]

    def all_gather(
        self, what: str, value: T, long_wait: bool = False, may_be_joined: bool = False
    ) -> list[T]:
        """Each rank's value. `what` names the call, and must be the same on all.

        If it `may_be_joined`, ranks that only call `next_calls` are left out.
        """
        calls = dict(enumerate(self._exchange(what, value, long_wait)))
        if may_be_joined:
            calls = {rank: call for rank, call in calls.items() if call[0] != _JOINED}
        self.leader = min(calls)
        for rank, (other, _) in calls.items():
            if other != calls[self.leader][0]:
                raise recore.InvalidArgumentError(
                    f"the ranks must make the same calls, but rank {self.leader} is at "
                    f"{calls[self.leader][0]} and rank {rank} at {other}"
                )
        return [value for _, value in calls.values()]

    def next_calls(self) -> list[tuple[str, Any]]:
        """For a rank that has run out of inputs: the next call of each rank that has not."""
        return [call for call in self._exchange(_JOINED, None, long_wait=True) if call[0] != _JOINED]

    def _exchange(self, what: str, value: Any, long_wait: bool) -> list[tuple[str, Any]]:
        payload = pickle.dumps((what, value))
        digest = int.from_bytes(hashlib.blake2b(payload, digest_size=8).digest(), "little", signed=True)
        # Every call begins with one size of message, since gloo aborts the process if the ranks' differ.
        heads = [
            it.tolist()
            for it in self._all_gather_tensor(
                what, torch.tensor([len(payload), digest], device="cpu"), long_wait
            )
        ]
        if heads == heads[:1] * self.size:
            return [(what, value)] * self.size
        padded = bytearray(payload.ljust(max(length for length, _ in heads), b"\0"))
        bodies = self._all_gather_tensor(what, torch.frombuffer(padded, dtype=torch.uint8), long_wait)
        return [pickle.loads(body.numpy().tobytes()) for body in bodies]

    def _all_gather_tensor(self, what: str, own: torch.Tensor, long_wait: bool) -> list[torch.Tensor]:
        if self._gloo is None:
            raise recore.DisconnectedError(f"{what} needs all ranks, and their group is closed")
        options = _c10d.distributed_c10d.AllgatherOptions()
        options.timeout = _LONG_TIMEOUT if long_wait else self._timeout
        theirs = [torch.empty_like(own) for _ in range(self.size)]
        try:
            self._gloo.allgather([theirs], [own], options).wait()
        except RuntimeError as cause:
            self._gloo = None  # So that the failure reaches the ranks that wait for this one.
            if "timed out" in str(cause).lower():
                raise recore.DeadlineError(
                    f"every rank must come to {what}, but some did not "
                    f"within {self._timeout.total_seconds():g} s"
                ) from cause
            raise recore.DisconnectedError(f"{what} needs all ranks, but one has failed or left") from cause
        return theirs

    def run_on_all(self, what: str, body: Callable[[], T]) -> list[T]:
        """After a barrier, each rank runs `body`. All get all the results, or all get an error."""
        self.all_gather(what, None)
        try:
            result = body()
        except Exception as error:
            plain = isinstance(error, recore.Error | OSError)  # Others may not pickle.
            self.all_gather(what, (None, error if plain else RuntimeError(repr(error))), long_wait=True)
            raise
        outcomes: list[tuple[T, Exception | None]] = self.all_gather(what, (result, None), long_wait=True)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise type(failure)(f"rank {rank}: {failure}")
        return [result for result, _ in outcomes]

    def run_on_first(self, what: str, body: Callable[[], T]) -> T:
        """As `run_on_all`, but only rank 0 runs `body`."""
        nothing: Callable[[], Any] = lambda: None  # noqa: E731
        return self.run_on_all(what, nothing if self.rank else body)[0]


def run_once(store: recore.Store, what: str, body: Callable[[], T]) -> T:
    """Runs `body`. If ranks share the store, only the first does, while the others wait."""
    if (ranks := RankGroup.of(store)) is None:
        return body()
    ranks.run_on_all(what, store.flush)
    return ranks.run_on_first(what, body)


def _init_default_group(timeout: timedelta) -> None:
    """From torchrun's variables. Without them, the process is the only rank."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    keys, rank, size = (
        next(_c10d.rendezvous("env://", timeout=timeout))
        if "RANK" in os.environ
        else (_c10d.HashStore(), 0, 1)
    )
    keys = _c10d.PrefixStore(_fresh_name(keys, rank, size, timeout), keys)
    dist.init_process_group(backend, store=keys, rank=rank, world_size=size, timeout=timeout)


def _fresh_name(keys: Any, rank: int, size: int, timeout: timedelta) -> str:
    """torchrun's key-value store may outlive a restart, and so hold keys from ranks that have died."""
    key, deadline = f"recore/{size}", time.monotonic() + timeout.total_seconds()
    if rank == 0:
        keys.set(key, f"recore-{secrets.token_hex(16)}")
    name, is_new = "", False
    while time.monotonic() < deadline:
        if keys.check([key]) and name != (latest := keys.get(key).decode()):
            name, is_new = latest, keys.add(f"{latest}/{rank}", 1) == 1
        if rank == 0 and keys.check([f"{name}/{other}" for other in range(size)]):
            keys.set(f"{name}/agreed", "")
        if is_new and keys.check([f"{name}/agreed"]):
            return name
        time.sleep(0.01)
    raise recore.DeadlineError(
        f"every rank must open the store, but some did not within {timeout.total_seconds():g} s"
    )
