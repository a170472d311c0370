"""Modules whose backward pass only records gradients, for `SparseSGD`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

#: A tensor's name, ids, and a gradient for each.
Record = tuple[str, torch.Tensor, torch.Tensor]

#: A module that no optimizer has may gather the gradients of this many backward passes.
_MOST_PASSES = 100


def recorded(entry: Record | Mapping[str, Any]) -> Record:
    """RecStore's modules may also record a dict, with a gradient for each id, or one for all."""
    if not isinstance(entry, Mapping):
        return entry
    grads = entry["grads"] if "grads" in entry else entry["grad"].expand(int(entry["count"]), -1)
    return entry["name"], entry["ids"], grads


class QueuedSteps:
    """A module's steps that have not been sent. RecStore's DLRM never asks for that, so the module does."""

    def __init__(self) -> None:
        self.sends: list[Callable[[], None]] = []
        #: Whether `zero_grad` has come since the last forward pass, so that the next begins a new round.
        self.is_due = False

    @staticmethod
    def of(module: Any) -> QueuedSteps:
        if not isinstance(queued := getattr(module, "_queued_steps", None), QueuedSteps):
            module._queued_steps = queued = QueuedSteps()
            module.register_forward_pre_hook(queued._before_forward)
        return queued

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if self.is_due or not module.training:
            self.is_due = False
            self.send()

    def send(self) -> None:
        while self.sends:
            self.sends.pop(0)()


class Tracing(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._trace: list[Record] = []
        #: The length of the record at each forward pass that found it longer.
        self._lengths: set[int] = set()

    def reset_trace(self) -> None:
        """Drops the recorded gradients."""
        self._trace, self._lengths = [], set()

    def _traced(self, name: str, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return rows
        self._lengths = self._lengths | {len(self._trace)} if self._trace else set()
        if len(self._lengths) > _MOST_PASSES and not hasattr(self, "_queued_steps"):
            raise RuntimeError(
                f"no optimizer takes the gradients of {name!r}, so its rows do not train, and they pile up; "
                "give the module to SparseSGD, or to keep its rows as they are, call it under torch.no_grad()"
            )
        ids = ids.clone()
        rows.requires_grad_().register_hook(
            lambda grad: self._trace.append((name, ids, grad.detach().clone()))
        )
        # The caller may change the result in place, which a leaf does not allow.
        return rows.clone()
