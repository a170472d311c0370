"""`recore bench` at tiny sizes: what it reports and what it leaves behind, but never how fast."""

import json
import os
import re
import signal
import socket
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest
import recore
from race import disk, followers, log, transports

TINY = "bench --rounds 1 --seconds 0.005 --size 1MiB --rows 1000 --width 8 --batch 50"
WORKLOADS = ["read", "pool", "train", "step", *(f"ycsb_{letter}" for letter in "abcdf")]


@pytest.fixture
def bench(run):
    def bench(line, *more, **options):
        return json.loads(run(f"{TINY} --json {line}", *more, **options)[0])["metrics"]

    return bench


@pytest.fixture
def servers(start):
    return [start("serve --listen :0").stdout.readline().split()[-1] for _ in range(2)]


def values(metrics, case):
    return {name.split("/")[-1]: it["value"] for name, it in metrics.items() if name.startswith(f"{case}/")}


def cases(metrics):
    return {name.rpartition("/")[0] for name in metrics}


def test_every_part_gives_figures_or_a_reason(run):
    output, _ = run(f"{TINY} --json --disk .")
    report = json.loads(output)
    assert (report["node"], report["version"], output.count("\n")) == (
        socket.gethostname(),
        recore.__version__,
        1,
    )
    metrics = report["metrics"]
    for name, metric in metrics.items():
        assert metric["reason"] if metric["value"] is None else metric["value"] > 0, name
    sizes = ["64B", "4KiB", "64KiB", "1MiB"]
    for case in [
        "memory/all",
        "compute/cpu",
        "copy/cpu/64B",
        "copy/cpu/256KiB",
        *(f"disk/{case}" for case in ("write_1MiB", "read_1MiB", "random_4KiB")),
        *(f"transport/{transport}/{size}" for transport in ("tcp", "shm") for size in sizes),
        *(f"store/{workload}" for workload in WORKLOADS),
    ]:
        assert case in cases(metrics) and all(values(metrics, case).values()), case
    assert {"memory/node0", "copy/cuda:0/64B", "copy/hip:0/64B", "transport/rdma/1MiB"} <= cases(metrics)
    assert set(values(metrics, "memory/all")) == {"copy", "scale", "add", "triad", "latency"}
    reads = values(metrics, "disk/random_4KiB")
    assert reads["bandwidth"] == pytest.approx(reads["iops"] * 4096 / 1e9)
    assert os.listdir() == []


def test_a_figure_is_the_median_of_rounds_and_has_their_range(run):
    line = "bench memory/all disk store/ycsb_d --disk . --seconds 0.01 --size 1MiB --rows 1000"
    metrics = json.loads(run(f"{line} --json")[0])["metrics"]
    assert all(it["range"][0] <= it["value"] <= it["range"][1] for it in metrics.values() if it["value"])
    for name in ("memory/all/triad", "disk/write_1MiB/bandwidth", "store/ycsb_d/rate"):
        assert metrics[name]["range"][0] < metrics[name]["value"] < metrics[name]["range"][1]
    assert re.search(r"^memory/all +[\d.]+ GB/s ±\d+% ", run(line)[0], re.M)


def test_a_share_is_of_the_limit_in_the_same_report(bench):
    metrics = bench("store")
    assert cases(metrics) == {"memory/all", *(f"store/{workload}" for workload in WORKLOADS)}
    # For each key. A batch of 50 has 3 bags.
    for workload, rows_moved in {"read": 2, "ycsb_a": 2, "pool": 53 / 50, "train": 156 / 50}.items():
        got = values(metrics, f"store/{workload}")
        moved = got["rate"] * rows_moved * 8 * 4 / 1e9
        assert got["memory_share"] == pytest.approx(100 * moved / metrics["memory/all/copy"]["value"])
        assert got["p50"] <= got["p99"] <= got["p999"] and "transport_share" not in got


def test_the_table_has_a_row_for_each_case_and_a_line_for_what_is_absent(run):
    output, _ = run(f"{TINY} transport/*/64B disk copy/cuda*", env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.search(
        r"^CASE +round_trip +read +write .*\ntransport/tcp/64B +[\d.]+ us +[\d.]+ GB/s", output, re.M
    )
    assert "\ndisk: not available: name a directory with --disk\n" in output
    assert output.startswith("copy/cuda:0: not available: ") and "4KiB" not in output


def test_each_gpu_is_measured_in_each_direction(bench, standin):
    metrics = bench("copy/*/4KiB", env={"LD_LIBRARY_PATH": standin})
    for device in ("cuda:0", "cuda:1", "hip:0", "hip:1"):
        got = values(metrics, f"copy/{device}/4KiB")
        assert set(got) == {"host_to_device", "device_to_host", "device_to_device"} and all(got.values())


def test_each_gpu_multiplies_matrices(bench, standin):
    metrics = bench("compute", env={"LD_LIBRARY_PATH": standin})
    for device in ("cuda:0", "cuda:1", "hip:0", "hip:1"):
        assert values(metrics, f"compute/{device}")["matmul"] > 0


def test_a_gpu_that_computes_wrongly_fails(run, standin):
    environment = {"LD_LIBRARY_PATH": standin, "STANDIN_WRONG_PRODUCT": "1"}
    assert "hip:1 computed a wrong product" in "".join(
        run(f"{TINY} compute/hip:1", env=environment, status=1)
    )


def test_the_real_cublas_has_every_function(run, build_standin):
    [folder] = Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib/libcublas.so.*")
    environment = {"LD_LIBRARY_PATH": f"{build_standin('cuda.c')}:{folder.parent}"}
    assert "cublasCreate_v2 failed" in "".join(run(f"{TINY} compute/cuda:0", env=environment, status=1))


def test_a_file_that_is_named_is_only_read(bench):
    content = os.urandom(1 << 20)
    Path("mine").write_bytes(content)
    metrics = bench("disk --disk mine")
    assert metrics["disk/read_1MiB/bandwidth"]["value"] and metrics["disk/random_4KiB/iops"]["value"]
    assert metrics["disk/write_1MiB/iops"]["reason"].endswith("only read")
    assert os.listdir() == ["mine"] and Path("mine").read_bytes() == content


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_on_servers_it_leaves_the_users_table_alone(bench, servers, transport):
    keys, rows = np.arange(100), np.random.default_rng(0).random((100, 8), np.float32)
    with recore.connect(servers) as store:
        store.create_table("recore-bench", 8).write(keys, rows)
        metrics = bench(
            f"store --servers {','.join(servers)} --connect", json.dumps({"transport": transport})
        )
        assert store.tables() == ["recore-bench"]
        table = store.table("recore-bench")
        assert (len(table), table.steps) == (100, 0) and np.array_equal(table.read(keys), rows)
    assert all(metric["value"] for metric in metrics.values())
    assert {f"store/{workload}" for workload in WORKLOADS} < cases(metrics)
    got, limit = values(metrics, "store/read"), metrics[f"transport/{transport}/1MiB/read"]["value"]
    assert got["transport_share"] == pytest.approx(100 * got["rate"] * (8 * 4 + 8) / 1e9 / limit)


def test_an_interrupt_drops_its_table(start, servers):
    with recore.connect(servers) as store:
        # Filling so many rows gives the signal its time.
        process = start(
            f"bench store --seconds 0.005 --size 1MiB --width 1 --rows 50000000 --servers {','.join(servers)}"
        )
        while not store.tables():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "recore: interrupted\n")
        assert (process.returncode, store.tables()) == (1, [])


def test_a_case_that_fails_spoils_only_itself(run, start):
    address = start("serve --listen :0 --memory 1MiB").stdout.readline().split()[-1]
    output, errors = run(f"bench store/read --json --seconds 0.005 --size 1MiB --servers {address}", status=1)
    metrics = json.loads(output)["metrics"]
    assert metrics["memory/all/copy"]["value"] and metrics["store/read/rate"]["value"] is None
    assert "store/read" in errors and metrics["store/read/rate"]["reason"] in errors
    with recore.connect([address]) as store:
        assert store.tables() == []


def test_a_server_that_has_gone_is_named(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        assert address in run(f"bench --servers {address} --connect", '{"timeout": 0.2}', status=1)[1]
        assert (
            'not "recover"' in run(f"bench --servers {address} --connect", '{"recover": true}', status=1)[1]
        )


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("memory dsk", 1, 'no case is called "dsk"'),
        ("--disk nowhere", 1, "cannot use nowhere"),
        ("--disk /dev/null", 1, "must be a directory"),
        ("disk --disk . --size 16TiB", 1, "free space"),
        ("memory copy/cpu transport/tcp --size 16TiB --seconds 0.001", 1, "lower --size"),
        ("store/read --size 4KiB --seconds 0.001 --rows 1000000000000", 1, "lower --rows"),
        *(
            (f"--{flag} 0", 2, flag)
            for flag in ("rounds", "seconds", "size", "rows", "width", "batch", "threads")
        ),
        ("--seconds nan", 2, "seconds"),
        ("--connect {}", 2, "--servers"),
        ("--listen :0 memory", 2, "--listen"),
        ("--links :1,:1", 1, "twice"),
        ("memory --links :1", 1, "give transport"),
    ],
)
def test_bad_input_is_refused(run, line, status, words):
    assert words in run(f"bench {line}", status=status)[1]
    assert os.listdir() == []


def test_the_smallest_store_works(run):
    output, _ = run("bench store --json --seconds 0.001 --size 4KiB --rows 1 --width 1 --batch 1 --threads 1")
    assert all(metric["value"] for metric in json.loads(output)["metrics"].values())


def test_the_races_on_top_of_it_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(disk, "SECONDS", 0.05)
    monkeypatch.setattr(transports, "SECONDS", 0.05)
    disk.run(tmp_path, rows=1, rounds=1)
    transports.run(rows=1, rounds=1)
    assert len(re.findall(r"\*\*[\d.]+x\*\*", capsys.readouterr().out)) == 4 + 12


@pytest.mark.benches
def test_the_races_of_the_log_and_of_followers_run(tmp_path, capsys):
    log.run(tmp_path, rows=50_000, rounds=2)
    followers.run(tmp_path, rows=50_000, rounds=1)
    assert len(re.findall(r"\*\*[\d.]+x\*\*", capsys.readouterr().out)) == 2 + 4 + 6
