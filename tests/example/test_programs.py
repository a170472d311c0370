"""The example, the benchmark and the docs' samples, run as users run them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from race import chart
from safetensors.numpy import save_file

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)")


def run(*arguments):
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}/examples:{ROOT}/benches"}
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], env=environment, capture_output=True, text=True
    )


def test_the_example_learns_and_follows_torchrec(tmp_path):
    trace = tmp_path / "trace.json"
    result = run(
        "dlrm", "--backend=both", "--generated-samples=25000", "--torchrec-rows=20000", "--trace-file", trace
    )
    assert result.returncode == 0, result.stderr
    assert "generated" in result.stdout and re.search(r"\w+ kernels", result.stdout)
    ours, theirs = map(float, re.findall(r"eval .* AUC (\S+)", result.stdout))
    assert ours > 0.75 and ours == pytest.approx(theirs, abs=0.003)
    assert float(re.search(r"more than (\S+)", result.stdout)[1]) < 0.01
    assert "recore::pool" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


def test_the_example_names_a_bad_line_without_a_traceback(tmp_path):
    (tmp_path / "log").write_text(("1" + "\t" * 39 + "\n") * 3000 + "1\t2\n")
    result = run("dlrm", "--data", tmp_path / "log")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"dlrm: {tmp_path}/log:3001: found 2 fields" in result.stderr


def test_the_example_says_that_a_gpu_is_missing():
    assert "add --device cuda" in run("dlrm", "--cache=1GiB").stderr
    result = run("dlrm", "--device=cuda:99", "--cache=1GiB")
    assert result.returncode == 1 and "dlrm: there is no cuda:99: PyTorch finds" in result.stderr


def test_the_keras_example_learns_and_follows_variables(tmp_path):
    result = run("keras_clicks", "--samples=30000", "--export", tmp_path)
    assert result.returncode == 0, result.stderr
    ours, theirs = map(float, re.findall(r"AUC (\S+)", result.stdout))
    assert ours > 0.7 and ours == pytest.approx(theirs, abs=0.001)
    assert float(re.search(r"more than (\S+)", result.stdout)[1]) < 1e-5
    assert (tmp_path / "saved_model.pb").exists()


@pytest.mark.benches
def test_the_keras_benchmark_runs():
    result = run("race.keras_fit", 10_000, 1, 2)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 8


@pytest.mark.benches
def test_the_servers_benchmark_runs():
    result = run("race.servers", 100_000, 1)
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 8


@pytest.mark.benches
def test_the_disk_benchmark_runs(tmp_path):
    result = run(
        "race", "--rows=50000", "--rounds=1", "--disk", tmp_path, "--only", "ssd", "checkpoints", "dtypes"
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 22


@pytest.mark.benches
def test_the_benchmark_of_servers_and_spilled_training_runs(tmp_path):
    result = run("race", "--rows=100000", "--rounds=1", "--disk", tmp_path, "--only", "placements")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 10


@pytest.mark.benches
def test_the_benchmarks_of_frozen_files_s3_and_strings_run(tmp_path):
    result = run(
        "race", "--rows=50000", "--rounds=1", "--disk", tmp_path, "--only", "frozen", "s3", "strings"
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 32 + 1 + 2 + 4


@pytest.mark.benches
def test_the_benchmark_of_tuned_peers_runs():
    result = run("race", "--rows=2600", "--rounds=1", "--only", "tuned")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 40


@pytest.mark.benches
def test_the_benchmark_of_clusters_runs(tmp_path):
    result = run("race", "--rows=100000", "--rounds=1", "--disk", tmp_path, "--only", "cluster")
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 4 + 2 + 3


@pytest.mark.slow
def test_the_demo_of_a_cluster_ends_with_the_losses_of_an_embedded_run():
    result = run("local_cluster", "--samples=40000")
    assert result.returncode == 0 and "Killing" in result.stdout and "to the last bit" in result.stdout, (
        result
    )


@pytest.mark.benches
def test_the_benchmark_runs():
    result = run(
        "race", "--rows=26000", "--widths=16", "--rounds=1", "--only", "lookups", "collection", "bindings"
    )
    assert result.returncode == 0, result.stderr
    assert len(re.findall(r"\*\*[\d.]+x\*\*", result.stdout)) == 26 + 30


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_docs_samples_run_and_their_links_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    if page.name != "shipping.md":  # tests/shipping runs that one, with an object store.
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for link, anchor in LINK.findall(re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        target = page.parent / link if link else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], link
    for image in re.findall(r'<img src="([^"]*)"', text):
        assert (page.parent / image).exists(), image


def test_the_docs_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {(index.parent / link).resolve() for link, _ in LINK.findall(index.read_text())}
    assert [page for page in MANUAL if page != index and page.resolve() not in linked] == []


def test_the_commands_samples_run(tmp_path):
    rows = np.ones((5, 4), np.float32)
    save_file({"items.weight": rows}, tmp_path / "model.safetensors")
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "keys.npy", np.arange(5))
    pages = "".join((ROOT / f"docs/reference/{name}.md").read_text() for name in ("command", "files"))
    samples = "".join(re.findall(r"```sh\n(.*?)```", pages, re.DOTALL))
    script = re.sub("recore serve.*", "", samples) + "recore inspect store"
    path = {"PATH": str(Path(sys.executable).parent)}
    said = subprocess.check_output(["/bin/sh", "-ec", script], cwd=tmp_path, env=path, text=True)
    assert "users" in said and (tmp_path / "items.safetensors").exists()


def test_the_chart_is_of_the_pages_figures():
    page = ROOT / "docs/reference/performance.md"
    assert chart.draw(page.read_text()) == page.with_suffix(".svg").read_text(), "run `make chart`"


def test_the_docs_c_sample_runs(tmp_path):
    (tmp_path / "example.c").write_text(
        re.search(r"```c\n(.*?)```", (ROOT / "docs/reference/c.md").read_text(), re.DOTALL)[1]
    )
    library = ROOT / "bindings/python/recore"
    flags = [f"-I{ROOT}/include", library / "librecore.so.0", f"-Wl,-rpath,{library}"]
    subprocess.run(["cc", "-Wall", "-Werror", "example.c", *flags], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "-1 -1\n"


def test_the_docs_cpp_fragment_runs(tmp_path):
    fragment = re.search(r"```cpp\n(.*?)```", (ROOT / "docs/guides/copy.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.cpp").write_text(f"#include <recore/copy.hpp>\nint main() {{ {fragment} }}")
    library = ROOT / "bindings/python/recore"
    flags = [f"-I{library}/include", library / "librecore.so.0", f"-Wl,-rpath,{library}"]
    subprocess.run(["c++", "-std=c++17", "example.cpp", *flags], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)
