"""RecStore's performance events."""

import ctypes
import functools

from recore import _ops


def library() -> str:
    """The path of `libreport.so`."""
    return str(_ops.library("report"))


@functools.cache
def get_reporter() -> ctypes.CDLL:
    reporter = ctypes.CDLL(library())
    reporter.report.argtypes = [*[ctypes.c_char_p] * 3, ctypes.c_double]
    reporter.report.restype = ctypes.c_bool
    return reporter


def report_metric(table: str, uid: str, metric: str, value: float) -> bool:
    """Says whether the event was taken."""
    return bool(get_reporter().report(table.encode(), uid.encode(), metric.encode(), float(value)))
