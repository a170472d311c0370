"""Draws a loader's batches on a thread. Leaving a loop early neither waits for it nor loses a batch."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch

#: Loaders that go on where they stopped, and so are owed what was drawn from them early. Many kinds of
#: iterator take no weak reference, so an entry goes once nothing else refers to its iterator.
_paused: dict[int, Lookahead] = {}


class Lookahead:
    def __init__(self, source: Iterator[Any], resumes: bool) -> None:
        self._source, self._resumes = source, resumes
        self._changed = threading.Condition()
        #: Each batch with what was prepared for it, and at the end, the loader's exception.
        self._drawn: deque[tuple[Any, Any] | BaseException] = deque()
        self._depth = 0
        self._prepare: Callable[[Any], Any] | None = None
        self._is_drawing = False
        self._thread: threading.Thread | None = None

    @classmethod
    def of(cls, loader: Iterable[Any]) -> Lookahead:
        for key, paused in list(_paused.items()):
            if sys.getrefcount(paused._source) <= 2:  # The attribute, and the argument.
                del _paused[key]
        source = iter(loader)
        return _paused.pop(id(source), None) or cls(source, resumes=source is loader)

    def batches(self, depth: int, prepare: Callable[[Any], Any]) -> Iterator[tuple[Any, Any]]:
        """What was prepared for an earlier loop comes as None."""
        self._depth, self._prepare = depth, prepare
        while True:
            with self._changed:
                self._keep_drawing()
                self._changed.wait_for(lambda: self._drawn)
                drawn = self._drawn.popleft()
                if isinstance(drawn, BaseException):
                    self._resumes = False
                    if isinstance(drawn, StopIteration):
                        return
                    raise drawn
                self._changed.notify_all()
            yield drawn

    def pause(self) -> None:
        with self._changed:
            self._depth, self._prepare = 0, None
            self._drawn = deque(it if isinstance(it, BaseException) else (it[0], None) for it in self._drawn)
            self._changed.notify_all()
        if self._thread is not None:  # Only a thread that waits for the loader takes longer.
            self._thread.join(0.05)
        if self._resumes:
            _paused[id(self._source)] = self

    def _keep_drawing(self) -> None:
        if not (self._is_drawing or (self._drawn and isinstance(self._drawn[-1], BaseException))):
            self._is_drawing = True
            # A thread's current GPU is its own, and starts as the first.
            device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            self._thread = threading.Thread(
                target=self._draw, args=(device,), name="recore-prefetch", daemon=True
            )
            self._thread.start()

    def _draw(self, device: int | None) -> None:
        with nullcontext() if device is None else torch.cuda.device(device):
            while self._wait_for_room():
                drawn: tuple[Any, Any] | BaseException
                try:
                    with torch.no_grad():
                        batch = next(self._source)
                    prepare = self._prepare
                    drawn = (batch, prepare and prepare(batch))
                except BaseException as error:
                    drawn, prepare = error, None
                with self._changed:
                    is_for_this_loop = isinstance(drawn, BaseException) or prepare is self._prepare
                    self._drawn.append(drawn if is_for_this_loop else (batch, None))
                    self._changed.notify_all()
                    if isinstance(drawn, BaseException):
                        self._is_drawing = False
                        return

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._drawn) < self._depth or not self._depth)
            self._is_drawing = self._depth > 0
            return self._is_drawing
