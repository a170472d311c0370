"""The stand-in's own functions, for a process that finds it as the driver."""

import ctypes
from ctypes import c_bool, c_int, c_size_t, c_void_p

import numpy as np

standin = ctypes.CDLL("libcuda.so")
standin.standin_allocate.argtypes, standin.standin_allocate.restype = [c_int, c_size_t], c_void_p
standin.standin_new_stream.restype = c_void_p
standin.standin_queue.argtypes = [c_void_p, c_void_p, c_size_t, c_void_p]
standin.standin_run.argtypes = standin.standin_free.argtypes = [c_void_p]
standin.standin_hold.argtypes = [c_void_p, c_bool]

FIELDS = """copies bytes pinned_bytes events launches overlaps failing_copy device_bytes device_limit
eagerness ignores_waits loses_downloads"""


class Counts(ctypes.Structure):
    _fields_ = tuple((name, c_size_t) for name in FIELDS.split())


counts = Counts.in_dll(standin, "standin_counts")
stream = standin.standin_new_stream()
#: What queued kernels read and write, which must last until they run.
sources = []
new_stream, run = standin.standin_new_stream, standin.standin_run


def shuffle(seed, eagerness):
    standin.standin_seed(seed)
    counts.eagerness = eagerness


class OnGpu:
    """Device memory that a kernel on the stream has yet to fill."""

    def __init__(self, values, owner=0, on=stream):
        self.like, self.address = values, standin.standin_allocate(owner, max(values.nbytes, 1))
        self.__cuda_array_interface__ = {**values.__array_interface__, "data": (self.address, False)}
        self.fill(values, on)

    def fill(self, values, on=stream):
        sources.append(copy := values.copy())
        standin.standin_queue(self.address, copy.ctypes.data, values.nbytes, on)

    def will_see(self, on=stream):
        """What a kernel that is queued now will see, once the stream has run."""
        sources.append(values := np.empty_like(self.like))
        standin.standin_queue(values.ctypes.data, self.address, self.like.nbytes, on)
        return values

    def free(self):
        standin.standin_free(self.address)

    def seen(self, on=stream):
        values = self.will_see(on)
        standin.standin_run(on)
        return values
