import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = Path(sys.executable).with_name("recore")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    """Starts the command. It ends with the test."""
    started = []

    def start(line, *more, **options):
        arguments = [COMMAND, *line.split(), *more]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(arguments, text=True, **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run(start):
    """Gives the command's output and errors."""

    def run(line, *more, status=0, **options):
        process = start(line, *more, **options)
        output, errors = process.communicate(timeout=60)
        assert process.returncode == status, output + errors
        return output, errors

    return run
