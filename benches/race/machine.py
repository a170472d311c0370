"""`recore bench`, which measures recore's side wherever the machine itself is the subject."""

import json
import subprocess
import sys
from pathlib import Path

COMMAND = Path(sys.executable).with_name("recore")


def _output(*arguments: object) -> str:
    return subprocess.check_output([COMMAND, "bench", *map(str, arguments)], text=True)


def bench(case: str, **flags: object) -> dict[str, float]:
    """One case's figures, by column. The caller has rounds of its own."""
    report = json.loads(
        _output(case, "--json", "--rounds=1", *(f"--{name}={value}" for name, value in flags.items()))
    )
    for name, metric in report["metrics"].items():
        if metric["value"] is None:
            sys.exit(f"{name} is not available: {metric['reason']}")
    return {name.removeprefix(f"{case}/"): metric["value"] for name, metric in report["metrics"].items()}


def run(rows: int) -> None:
    print(f"\n### Memory, and a table of {rows:,} rows as shares of it\n")
    print(f"```text\n{_output('memory', 'store', '--rows', rows)}```", flush=True)
