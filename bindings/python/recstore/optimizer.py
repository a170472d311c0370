"""Trains the modules that record their gradients."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import recore
import torch

from ._clients import adapt
from ._store import runtime_errors, view
from ._tracing import QueuedSteps, recorded
from .DistEmb import DistEmbedding
from .KVClient import get_kv_client


class SparseOptimizer:
    """The base of optimizers whose `params` are modules. A subclass defines `step`."""

    def __init__(self, params: Iterable[torch.nn.Module], lr: float) -> None:
        modules = list(params)
        if not all(isinstance(module, torch.nn.Module) for module in modules):
            raise TypeError(f"{type(self).__name__} takes a list of modules, not their parameters")
        if not 0 <= lr < float("inf"):
            raise ValueError(f"Invalid learning rate: {lr}")
        self.param_groups: list[dict[str, Any]] = [{"params": modules, "lr": lr}]
        self.kv_client = get_kv_client()
        if not self._modules():
            raise ValueError(
                f"{type(self).__name__} has nothing to train: give it a DistEmbedding or a "
                "RecStoreEmbeddingBagCollection, or a model that has one"
            )

    def _modules(self) -> list[tuple[Any, QueuedSteps, float]]:
        """Those that record gradients, as RecStore's own and a user's may too."""
        everything = [
            (it, group["lr"])
            for group in self.param_groups
            for top in group["params"]
            for it in top.modules()
        ]
        return [
            (it, QueuedSteps.of(it), lr)
            for it, lr in everything
            if isinstance(it, DistEmbedding) or (hasattr(it, "_config_names") and hasattr(it, "_trace"))
        ]

    def step(self) -> None:
        raise NotImplementedError("a subclass of SparseOptimizer must define step")

    def flush(self) -> None:
        """Sends the steps that are queued, each at the rate that it was taken with."""
        for _, queued, _ in self._modules():
            queued.send()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the recorded gradients. Steps that are queued stay, until the next forward pass."""
        for module, queued, _ in self._modules():
            _reset(module)
            queued.is_due = True


class SparseSGD(SparseOptimizer):
    """A `DistEmbedding` moves at `step`, and a collection at `flush`.

    Without `flush`, a collection's step is sent as the loop moves on: at its first forward pass after
    `zero_grad` or in eval mode, at the next `step`, or at exit.
    """

    def step(self) -> None:
        """Sums the recorded gradients of each key, and clears the record."""
        for module, queued, lr in self._modules():
            if not module._trace:
                continue
            queued.send()
            by_name = defaultdict(list)
            for name, ids, grads in map(recorded, module._trace):
                by_name[name].append((ids.cpu(), grads.cpu()))
            _reset(module)
            for name, parts in by_name.items():
                ids, grads = map(torch.cat, zip(*parts, strict=True))
                if isinstance(module, DistEmbedding):
                    self._descend(name, ids, grads, lr)
                else:
                    client = adapt(getattr(module, "kv_client", None) or self.kv_client)
                    queued.sends.append(client.queue(name, ids, grads, lr))

    @runtime_errors()
    def _descend(self, name: str, ids: torch.Tensor, grads: torch.Tensor, lr: float) -> None:
        """By plain SGD, whatever the servers have.

        Their own is better, since it loses no other rank's step.
        """
        servers = view(grads.shape[1]).optimizer
        if servers == recore.SGD(lr=servers.lr):
            return self.kv_client.update(name, ids, grads, lr=lr)
        if not grads.isfinite().all():
            raise RuntimeError(f"a gradient for {name!r} is NaN or infinite, so nothing was changed")
        ids, inverse = ids.unique(return_inverse=True)
        self.kv_client.push(
            name, ids, self.kv_client.pull(name, ids).index_add_(0, inverse, grads, alpha=-lr)
        )


def _reset(module: Any) -> None:
    getattr(module, "reset_trace", module._trace.clear)()
