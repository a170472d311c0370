"""`recore bench` on the cuBLAS that comes with PyTorch. The command checks the product itself."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path


def test_matrices_are_multiplied(capsys):
    folders = [it.parent for it in Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcublas.so.*")]
    search = os.pathsep.join(map(str, [*folders, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]))
    command = [Path(sys.executable).with_name("recore"), "bench", "compute/cuda:0", "--json"]
    printed = subprocess.check_output(command, env={**os.environ, "LD_LIBRARY_PATH": search})
    metric = json.loads(printed)["metrics"]["compute/cuda:0/matmul"]
    assert metric["value"], metric
    with capsys.disabled():
        print(f"\nmatmul {metric['value']:,.0f} GFLOP/s")
