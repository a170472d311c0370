"""Prints the path of `lib_recstore_ops.so`, or of `libreport.so`."""

import argparse

from . import LIBRARY, _reports

parser = argparse.ArgumentParser("python -m recstore", description=__doc__)
parser.add_argument("--report", action="store_true", help="that of libreport.so")
print(_reports.library() if parser.parse_args().report else LIBRARY)
