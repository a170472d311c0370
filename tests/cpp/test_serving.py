"""The serving example, beside real trainers."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import recore
from installed import ROOT, output, run

FEATURES = [f"C{n + 1}" for n in range(26)]
BAG = 3
RATES = r"(\d+) requests/s  \d+ samples/s  [\d.]+M keys/s  p50 (\d+) us  p99 (\d+) us"


@pytest.fixture(scope="module")
def program(tree, tmp_path_factory):
    source, directory = ROOT / "examples/serving/main.cpp", tmp_path_factory.mktemp("serving")
    return tree.compile(source, directory, f"-Wl,-rpath,{tree.lib}")


@pytest.fixture
def serve(program):
    started = []

    def serve(place, flag="--store"):
        # It would otherwise take the cores from the trainer.
        command = ["nice", program, flag, place, "--threads=2", "--bag", str(BAG)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return started[-1]

    yield serve
    for server in started:
        server.kill()
        server.communicate()


def next_line(server, pattern):
    seen = ""
    for line in server.stdout:
        if found := re.match(pattern, line):
            return found
        seen += line
    pytest.fail(f"the server ended without {pattern!r}:\n{seen}")


def probe_keys(feature):
    return [(rank * 26 + feature) * 0xD1342543DE82EF95 % 2**64 for rank in range(1, BAG + 1)]


def check_it_serves(server, store):
    """Waits for the server to reach the store's checkpoint, and returns its score."""
    served = next_line(server, rf"Serving checkpoint {store.current_checkpoint().id}: the probe scores (\S+)")
    pooled = np.vstack([store.table(name).pool(probe_keys(n), [0, BAG]) for n, name in enumerate(FEATURES)])
    pairs = np.triu_indices(26, 1)
    products = pooled[pairs[0]].astype(float) * pooled[pairs[1]]
    assert float(served[1]) == pytest.approx(products.sum(), abs=1e-5 * abs(products).sum())
    return float(served[1])


def write(store, value):
    for n, name in enumerate(FEATURES):
        table = store.table(name) if name in store.tables() else store.create_table(name, 4)
        table.write(probe_keys(n), np.full((BAG, table.width), value))


def fill(store, value):
    write(store, value)
    store.checkpoint()


def test_it_waits_for_the_dlrm_example_and_follows_its_checkpoints(serve, tmp_path):
    path = tmp_path / 'a "run" \\ ü'
    server = serve(path)
    next_line(server, "Waiting")
    flags = ["--backend=recore", "--generated-samples=1000", "--checkpoint-every=2", "--store", path]
    environment = {**os.environ, "PYTHONPATH": "examples", "OMP_NUM_THREADS": "1"}
    output(sys.executable, "-m", "dlrm", *flags, **environment)

    with recore.open(path) as store:
        assert all(store.table(name).contains(probe_keys(n)).any() for n, name in enumerate(FEATURES))
        check_it_serves(server, store)
        fill(store, 1)
        assert check_it_serves(server, store) == 26 * 25 / 2 * 16 * BAG**2

    next_line(server, r"  [1-9]\d* requests/s")
    server.send_signal(signal.SIGINT)
    _, p50, p99 = map(int, next_line(server, "Overall: " + RATES).groups())
    assert 0 < p50 <= p99 and server.wait() == 0


def test_it_outlasts_a_damaged_checkpoint_but_not_a_dropped_table(serve, tmp_path):
    with recore.open(tmp_path) as store:
        server = serve(tmp_path)
        next_line(server, "Waiting")
        fill(store, 1)
        check_it_serves(server, store)

        catalog = tmp_path / "catalog"
        catalog.rename(tmp_path / "saved")
        catalog.write_text("damaged")
        next_line(server, r"serving: \d+ s behind: .*catalog")
        (tmp_path / "saved").rename(catalog)
        fill(store, 2)
        check_it_serves(server, store)

        store.drop_table("C7")
        store.checkpoint()
        next_line(server, "serving: .*C7")
        assert server.wait() == 1


def test_it_waits_for_tables_on_servers_and_scores_their_live_rows(serve, monkeypatch):
    with recore.serve(token="w", read_token="r") as one, recore.serve(token="w", read_token="r") as other:
        monkeypatch.setenv("RECORE_TOKEN", "r")
        server = serve(f"{one.address},{other.address}", "--servers")
        next_line(server, "Waiting")
        with recore.connect([one.address, other.address], token="w") as store:
            for value in (1, 2):
                write(store, value)
                score = 26 * 25 // 2 * 4 * (BAG * value) ** 2
                next_line(server, f"Serving live rows: the probe scores {score}$")
        next_line(server, r"  [1-9]\d* requests/s")
        server.terminate()
        assert server.wait() == 0


def test_it_stops_by_itself_and_takes_a_budget(program, tmp_path):
    with recore.open(tmp_path) as store:
        fill(store, 1)
    assert re.search(
        "Overall: " + RATES,
        output(program, "--store", tmp_path, "--memory=64MiB", "--dtype=f16", "--seconds=1"),
    )


def test_it_can_be_stopped_while_it_waits(serve, tmp_path):
    server = serve(tmp_path)
    next_line(server, "Waiting")
    server.terminate()
    assert server.wait() == 0


def test_it_lists_its_flags(program):
    assert "--store DIR" in output(program, "--help")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 2, "--store needs the trainer's directory"),
        ("--store", 2, "--store needs a value"),
        ("--store --bag 2", 2, "--store needs a value"),
        ("--store other --speed 2", 2, 'there is no flag "--speed"'),
        ("--store other --threads 0", 2, '--threads takes a whole number from 1 to 1024, not "0"'),
        ("--store other --batch 8193", 2, 'not "8193"'),
        ("--store other --bag=2x", 2, 'not "2x"'),
        ("--store other --wait -1", 2, 'not "-1"'),
        ("--store other --servers :1", 2, "not both"),
        ("--servers nowhere", 1, "HOST:PORT"),
        ("--store other --memory lots", 1, "lots"),
        ("--store other --dtype f8", 1, "f8"),
        ("--store other", 1, 'no table named "C1"'),
        ("--store other/catalog", 1, "is a file"),
        ("--store nowhere --wait 0", 1, "there is no checkpoint in nowhere"),
    ],
)
def test_it_explains_bad_flags_and_paths(program, tmp_path, flags, status, message):
    with recore.open(tmp_path / "other") as store:
        store.create_table("item", 1)
    done = run(program, *flags.split(), cwd=tmp_path)
    assert done.returncode == status and done.stderr.startswith("serving: ") and message in done.stderr
