"""Histories of real processes under faults. `make faults` records many more."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from faults import CHECKER

#: RECORE_FAULTS are shared out among runs of this many.
PER_RUN = 20
RUNS = [(seed, PER_RUN) for seed in range(int(os.environ.get("RECORE_FAULTS", 0)) // PER_RUN)]
#: This seed has a kill, a freeze, both kinds of cut, and a drain.
SHORT_RUN = (1, 6)


def run(*arguments):
    command = ["unshare", "-Urn", sys.executable, Path(__file__).with_name("faults.py"), *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("seed", "faults"), RUNS or [SHORT_RUN])
def test_a_history_under_faults_is_linearizable(seed, faults):
    done = run(seed, faults)
    assert done.returncode == 0 and "calls are linearizable" in done.stdout, done.stdout + done.stderr
    print(done.stdout)


@pytest.mark.parametrize(
    ("began", "seen", "is_linearizable"),
    [(5, 7, True), (3, 5, True), (5, 5, False), (5, 9, False), (5, None, False)],
    ids=["fresh", "concurrent", "stale", "applied twice", "lost"],
)
def test_the_checker(began, seen, is_linearizable):
    calls = [(0, 1, "write", 5), (2, 4, "add", 2), (began, 6, "read", seen)]
    lines = [
        json.dumps({"key": 1, "began": began, "ended": ended, kind: it}) for began, ended, kind, it in calls
    ]
    done = subprocess.run([CHECKER], input="\n".join(lines), capture_output=True, text=True)
    assert ("not linearizable" not in done.stdout, done.returncode == 0) == (is_linearizable, is_linearizable)
