"""Runs docs/guides/shipping.md, block by block."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs/guides/shipping.md"


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_guide_goes_from_parquet_to_cpp_and_onnx_runtime(s3, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", GUIDE.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            Path(code.split()[1]).write_text(code)
    assert "libpython" not in subprocess.check_output(["ldd", "serve"], text=True)
    assert names["scores"][0] > 0.5 > names["scores"][1]
