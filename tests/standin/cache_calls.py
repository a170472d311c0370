"""Caches, and calls on a GPU, through the C ABI. tests/gpu has another `device_memory`, for a real one."""

import ctypes
import json
import os
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import recore
from device_memory import OnGpu, run, stream
from recore._errors import from_status

DEVICE = os.environ.get("STANDIN_DEVICE", "cuda:0")
library = ctypes.CDLL(str(Path(recore.__file__).with_name("librecore.so.0")))
library.recore_last_error.restype = c_char_p


def c(name, *arguments):
    if status := getattr(library, "recore_" + name)(*arguments):
        raise from_status(status, library.recore_last_error().decode())


def made(name, *arguments):
    c(name, *arguments, byref(handle := c_void_p()))
    return handle


def handle_of(table):
    store = made("store_find", table.store.name.encode())
    try:
        return made("store_table", store, table.name.encode())
    finally:
        library.recore_store_free(store)


class Cache:
    def __init__(self, tables, size, **options):
        handles, text = (
            [handle_of(table) for table in tables],
            json.dumps({"device": DEVICE, "size": size, **options}),
        )
        try:
            self.handle = made(
                "cache_new", (c_void_p * len(handles))(*handles), c_size_t(len(handles)), text.encode()
            )
        finally:
            for handle in handles:
                library.recore_table_free(handle)

    def stats(self):
        return json.loads(ctypes.string_at(made("cache_stats", self.handle)))

    def close(self):
        c("cache_close", self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        library.recore_cache_free(self.handle)


@dataclass
class Part:
    """The keys of one table, as both `recore.Table` and the C ABI take them."""

    name: str
    keys: np.ndarray
    offsets: np.ndarray | None = None
    weights: np.ndarray | None = None
    mode: str = "sum"
    padding: int | None = None
    missing: str = "initial"
    #: Those of "keys", "offsets" and "weights" that are on the GPU.
    on_gpu: set = field(default_factory=set)

    @property
    def rows(self):
        return len(self.keys) if self.offsets is None else len(self.offsets) - 1

    def read(self, store):
        table, options = store.table(self.name), {"padding": self.padding, "missing": self.missing}
        if self.offsets is None:
            return table.read(self.keys, **options)
        return table.pool(self.keys, self.offsets, self.weights, self.mode, **options)

    def add_to(self, call, kind, store, grads):
        getattr(call, kind)(
            store.table(self.name),
            self.keys,
            grads,
            self.offsets,
            self.weights,
            self.mode,
            padding=self.padding,
        )


class Gpu:
    """Runs calls. It frees its memory only as it closes, since that waits for all streams."""

    def __init__(self, store):
        self.store, self.allocations = store, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for allocation in self.allocations:
            allocation.free()

    def _placed(self, values, on):
        self.allocations.append(OnGpu(values, int(DEVICE[-1]), on))
        return self.allocations[-1]

    def call(self, kind, parts, grads=None, on=stream, gap=0):
        """A read gives arrays that the stream will fill. `gap` is the floats between rows."""
        call, handles, inputs, outputs = made("call_new"), [], [], []

        def array(part, name, dtype):
            values = np.array(getattr(part, name), dtype)
            inputs.append(self._placed(values, on) if name in part.on_gpu else values)
            return c_void_p(inputs[-1].address if name in part.on_gpu else values.ctypes.data), c_size_t(
                len(values)
            )

        c("call_set_device", call, DEVICE.encode(), c_void_p(on))
        for at, part in enumerate(parts):
            table, rows = self.store.table(part.name), (None, c_size_t(0))
            if kind != "prefetch":
                wide = np.full((part.rows, table.width + gap), 7, np.float32)
                wide[:, gap:] = 9 if grads is None else grads[at]
                (outputs if kind == "read" else inputs).append(placed := self._placed(wide, on))
                rows = c_void_p(placed.address + 4 * gap), c_size_t(max(wide.size - gap, 0))
            handles.append(handle_of(table))
            c(
                "call_add_" + kind.replace("prefetch", "read"),
                call,
                handles[-1],
                *array(part, "keys", np.int64),
                *rows,
            )
            c("call_set_stride", call, c_size_t(table.width + gap))
            if part.offsets is not None:
                c("call_set_bags", call, *array(part, "offsets", np.int64), ["sum", "mean"].index(part.mode))
            if part.weights is not None:
                c("call_set_weights", call, *array(part, "weights", np.float32))
            if part.padding is not None:
                c("call_set_padding", call, c_uint64(part.padding))
            if kind == "read" and part.missing == "zeros":
                c("call_set_missing_zeros", call)
        try:
            c("call_prefetch" if kind == "prefetch" else "call_run", call)
        finally:
            library.recore_call_free(call)
            for handle in handles:
                library.recore_table_free(handle)
            for it in inputs:  # The caller may reuse them now: those on the GPU, in the stream's order.
                it.fill(np.full_like(it.like, 13), on) if isinstance(it, OnGpu) else it.fill(13)
        return [out.will_see(on)[:, gap:] for out in outputs]

    def read(self, *parts):
        results = self.call("read", parts)
        run(stream)
        return results
