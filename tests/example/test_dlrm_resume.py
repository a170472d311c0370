"""The example with a store, alone and as ranks: killed, resumed and refused, in real processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import recore
import torch
from dlrm.batches import DataError
from dlrm.settings import parse
from local_cluster.cluster import LocalCluster
from local_cluster.etcd import Etcd

HERE = Path(__file__).parent

#: Seven steps an epoch.
RUN = ("--generated-samples=2000", "--epochs=2")


@pytest.fixture(scope="module")
def dlrm():
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[1] / "examples")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    keys = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    agent = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(keys.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    with subprocess.Popen(
        [sys.executable, HERE / "forked_runs.py"], env=environment, text=True, **pipes
    ) as runs:

        def run(*arguments, kill=None, status=0, ranks=0):
            """With `ranks`, each gets the variables that torchrun would give it."""
            places = [{**agent, "RANK": str(rank), "WORLD_SIZE": str(ranks)} for rank in range(ranks)]
            print(json.dumps([list(map(str, arguments)), kill, places or [{}]]), file=runs.stdin, flush=True)
            ended, output = json.loads(runs.stdout.readline())
            assert ended == (-signal.SIGKILL if kill else status), output
            return output

        yield run


@pytest.fixture(scope="module")
def unbroken(dlrm, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    return path, dlrm(*RUN, "--store", path)


def scores(output):
    found = re.findall(r"(epoch 2 .* AUC \S+).*(\(.*\))", output)
    assert len(found) == 2, output
    return found


def contents(path):
    """The bytes of every weight, row and optimizer state."""
    saved = torch.load(path / "model.pt", weights_only=True)
    dense = {name: value for name, value in saved["model"].items() if not name.endswith(".checkpoint")}
    dense.update({number: state["sum"] for number, state in saved["optimizers"][0]["state"].items()})
    result = {name: value.numpy().tobytes() for name, value in dense.items()}
    with recore.open(path, read_only=True) as store:
        assert len(store.checkpoints()) == 1
        for name in store.tables():
            for keys, rows, states in store.table(name).scan(state=True):
                for key, row, state in zip(keys, rows, states, strict=True):
                    result[name, key] = row.tobytes() + state.tobytes()
    return result


def test_a_run_killed_at_each_stage_of_a_save_ends_as_an_unbroken_one(dlrm, unbroken, tmp_path):
    arguments = (*RUN, "--store", tmp_path, "--checkpoint-every=3", "--memory=1MiB", "--prefetch-depth=2")
    for kill, resumed_at in [
        (("recore.Store.checkpoint", 1), None),
        (("torch.save", 1), None),  # The store has its first checkpoint, and there is no model.pt.
        (("pathlib.Path.replace", 2), None),  # The store is a checkpoint ahead of model.pt.
        (("recore.Store.drop_checkpoint", 2), "3 of epoch 1"),  # The first drops the one that was ahead.
        (("dlrm.metrics.Metrics.add", 2), "6 of epoch 1"),  # In evaluation.
        (("recore.torch._optim.optimizer.take_steps", 4), "7 of epoch 1"),
    ]:
        output = dlrm(*arguments, kill=kill)
        assert re.findall("Resuming after batch (.*)", output) == ([resumed_at] if resumed_at else [])
    output = dlrm(*arguments, "--ssd-index")
    assert "Resuming after batch 2 of epoch 2" in output
    assert 0 < float(re.search(r"hit rate (\S+)%", output)[1]) < 100 and "hit rate" not in unbroken[1]
    assert scores(output) == scores(unbroken[1])
    assert contents(tmp_path) == contents(unbroken[0])


def test_a_store_changes_no_result_and_a_finished_run_can_be_repeated_or_extended(dlrm, unbroken, tmp_path):
    assert scores(dlrm(*RUN)) == scores(unbroken[1])
    dlrm(*RUN, "--store", tmp_path / "first", "--epochs=1")
    (tmp_path / "first").rename(tmp_path / "moved")
    for _ in range(2):
        assert scores(dlrm(*RUN, "--store", tmp_path / "moved")) == scores(unbroken[1])
    assert contents(tmp_path / "moved") == contents(unbroken[0])


#: Three steps an epoch. The last has one sample, so that a rank gets none.
SHORT = ("--generated-samples=641", "--epochs=2")


def figures(output):
    found = re.findall(r"epoch 2 .* loss (\S+)  AUC (\S+).*\((\d+) samples", output)
    assert len(found) == 2, output
    return [float(figure) for line in found for figure in line]


@pytest.fixture(scope="module")
def one_process(dlrm):
    return pytest.approx(figures(dlrm(*SHORT)), abs=2e-3)


def test_ranks_that_host_the_shards_resume_at_any_count(dlrm, one_process, tmp_path):
    arguments = (*SHORT, "--store", tmp_path, "--checkpoint-every=2", "--prefetch-depth=1")
    assert "Ranks: 2 (sync)" in dlrm(
        *arguments, ranks=2, kill=("recore.torch._optim.optimizer.take_steps", 3)
    )
    # This leaves the store a checkpoint ahead of model.pt.
    assert "after batch 2 of epoch 1" in dlrm(*arguments, kill=("pathlib.Path.replace", 2))
    output = dlrm(*arguments, ranks=2)
    assert "after batch 2 of epoch 1" in output and figures(output) == one_process


def test_ranks_or_one_process_use_standing_servers(dlrm, one_process, tmp_path):
    with recore.serve(path=tmp_path / "0") as first, recore.serve(path=tmp_path / "1") as second:
        servers = (*SHORT, f"--servers={first.address},{second.address}")
        arguments = (*servers, "--store", tmp_path / "run")
        dlrm(*arguments, kill=("recore.torch._optim.optimizer.take_steps", 2))
        assert "Resuming" not in dlrm(
            *arguments, ranks=2, kill=("recore.torch._optim.optimizer.take_steps", 5)
        )
        output = dlrm(*arguments, ranks=2)
        assert "after batch 3 of epoch 1" in output and figures(output) == one_process
        assert "hold tables already" in dlrm(*servers, status=1)


def test_ranks_resume_on_a_cluster_that_has_lost_a_server(dlrm, one_process, tmp_path):
    with Etcd(tmp_path) as etcd, LocalCluster(f"etcd://{etcd.address}/dlrm", tmp_path) as cluster:
        victim, *_ = [cluster.add() for _ in range(3)]
        cluster.settle()
        arguments = (*SHORT, "--servers", cluster.url, "--store", tmp_path / "run")
        dlrm(*arguments, ranks=2, kill=("recore.torch._optim.optimizer.take_steps", 5))
        victim.kill()
        output = dlrm(*arguments, ranks=2)
        assert "after batch 3 of epoch 1" in output and figures(output) == one_process


def test_async_ranks_take_a_step_each(dlrm):
    with recore.serve() as server:
        assert figures(dlrm(*SHORT, "--servers", server.address, "--mode=async", ranks=2))[2] == 513
        with recore.connect(server.address) as store:
            assert store.table("C1").steps == 2 * 6


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--batch-size=64", "batch_size was 256, and is now 64"),
        ("--generated-samples=9", "data was 2000 generated samples"),
        ("--seed=1", "seed was 0"),
        ("--epochs=1", "has reached epoch 2"),
        ("--memory=lots", "memory must be"),
    ],
)
def test_a_resume_with_other_settings_is_refused(dlrm, unbroken, flag, words):
    before = (unbroken[0] / "catalog").read_bytes()
    assert words in dlrm(*RUN, "--store", unbroken[0], flag, status=1)
    assert (unbroken[0] / "catalog").read_bytes() == before


def test_data_is_known_by_its_contents(dlrm, tmp_path):
    line, store = "\t" * 39 + "\n", ("--store", tmp_path / "store")
    (tmp_path / "log").write_text(("1" + line) * 10)
    dlrm("--data", tmp_path / "log", *store)
    shutil.copy(tmp_path / "log", tmp_path / "same")
    assert "Resuming" in dlrm("--data", tmp_path / "same", *store)
    (tmp_path / "log").write_text(("1" + line) * 9 + "0" + line)
    assert "data was a log with" in dlrm("--data", tmp_path / "log", *store, status=1)


def test_a_directory_that_is_not_a_whole_run_is_refused(dlrm, unbroken, tmp_path):
    with recore.open(tmp_path / "other") as store:
        store.create_table("C1", 16)
    assert "no run of this example" in dlrm(*RUN, "--store", tmp_path / "other", status=1)
    path = shutil.copytree(unbroken[0], tmp_path / "run")
    os.truncate(path / "model.pt", 1000)
    assert "model.pt cannot be read" in dlrm(*RUN, "--store", path, status=1)
    (path / "model.pt").unlink()
    assert "model.pt is missing" in dlrm(*RUN, "--store", path, status=1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--memory=1GiB", "add --store"),
        ("--checkpoint-every=5", "add --store"),
        ("--store=x --checkpoint-every=-1", "0 or more"),
        ("--store=x --ssd-index", "add --memory"),
        ("--store=x --backend=both", "add --backend recore"),
        ("--servers=a:1 --backend=both", "add --backend recore"),
        ("--servers=a:1 --store=x --memory=1GiB", "to recore serve"),
        ("--mode=both", "sync or async"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, words):
    with pytest.raises(DataError, match=words):
        parse(flags.split())
