"""Servers that `recstore_config.json` describes."""

import re
import socket

import pytest
import recore
from clients import Grpc


def test_launchers_find_their_lines_and_each_shard_has_its_directory(start, config, tmp_path):
    lines = start("--config_path", config(), count=1).lines
    assert re.fullmatch(r"Server listening on 127\.0\.0\.1:\d+\n", lines[1])
    lines = start("--config_path", config(3), count=3).lines
    assert [line.partition(":")[0] for line in lines[1::2]] == [
        f"Server shard {n} listening on 127.0.0.1" for n in range(3)
    ]
    assert sorted(path.parent.name for path in tmp_path.glob("*/catalog")) == [
        "rows",
        "rows_0",
        "rows_1",
        "rows_2",
    ]


def test_one_shard_of_several(start, config, refusal, tmp_path):
    assert (
        start("--config_path", config(2), "--local_shard_id", 1)
        .lines[1]
        .startswith("Server shard 1 listening")
    )
    assert [path.parent.name for path in tmp_path.glob("*/catalog")] == ["rows_1"]
    assert "only shards 0 to 1" in refusal("--config_path", config(2), "--local_shard_id", 2)


def test_with_no_path_it_takes_the_file_that_clients_would_find(start, serve, config, tmp_path):
    path = config(2)
    (inner := tmp_path / "build/bin").mkdir(parents=True)
    for options, details in [
        ([], {"cwd": tmp_path}),
        (["--insecure", "--optimizer", '{"kind": "adam"}'], {"cwd": inner}),
        ([], {"env": {"RECSTORE_CONFIG": str(path)}}),
    ]:
        assert f"using {path}" in start(*options, count=2, **details).stop()
    assert "using" not in serve(cwd=tmp_path).stop()


def test_options_that_need_a_file_say_so(refusal):
    assert "give --config_path" in refusal("-local_shard_id=0")
    assert "give --recstore or --config_path" in refusal("--listen", ":0", "--recover")
    assert "unexpected argument '--lisen'" in refusal("--lisen", ":0")


def test_it_takes_the_flags_of_recstores_server(start, config, tmp_path):
    path = config(2)
    unused = ["--perf_report_path=perf.log", "-logtostderr", "-v", 1, "--brpc_server_num_threads", 4]
    server = start("-local_shard_id=1", *unused, "-config_path", path)
    assert server.lines[1].startswith("Server shard 1 ") and "--perf_report_path is not used" in server.stop()
    start("--config_path=absent", f"--brpc_config_path={path}", "-local_shard_id", -1, count=2).stop()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert start("-brpc_config_path", config(), f"-brpc_server_port={port}").address == f"127.0.0.1:{port}"


@pytest.mark.parametrize("is_asked_first", [True, False])
@pytest.mark.parametrize("options", [[], ["--no-log"]])
def test_a_server_that_was_killed_starts_with_what_it_had_saved_or_logged(
    start, config, is_asked_first, options
):
    def run():
        server = start("--config_path", config(2), *options, count=2)
        return server, [Grpc(address) for address in server.addresses]

    server, shards = run()
    for shard in shards:
        shard.put([(1, [1])])
    server.stop()
    for turn in range(2):
        server, shards = run()
        for shard in shards:
            assert shard.get([1]) == [[1]]
            shard.put([(key, [turn] * 64) for key in range(2, 2000)])
        if is_asked_first:
            server.process.terminate()
        server.process.kill()
        server.process.wait()
    server, shards = run()
    assert [shard.get([1]) for shard in shards] == [[[1]]] * 2
    assert options or [shard.get([1999]) for shard in shards] == [[[1] * 64]] * 2
    assert ("shard 1 was killed" in server.stop()) == bool(options) or is_asked_first


@pytest.mark.parametrize(
    ("settings", "memory", "words"),
    [
        (
            {"shmcapacity": 5, "allocator_type": "R2_SLAB", "value_memory_management": "R2ShmMalloc"},
            None,
            "own columns",
        ),
        (
            {"value_type": "HYBRID", "DRAM_SIZE": 10**8, "ssdcapacity": 1e9},
            10**8,
            "ssdcapacity 1000000000 is not used",
        ),
        (
            {"value_type": None, "value_medium": "ssd", "index_type": "SSD", "io_backend_type": "SPDK"},
            2**30,
            "io_uring is used",
        ),
    ],
)
def test_settings_become_tiers_or_get_a_line(start, config, settings, memory, words):
    server = start("--config_path", config(**settings))
    with recore.connect(server.own) as store:
        assert store.stats()["memory"] == memory
    assert words in server.stop()


def test_a_file_as_windows_saves_it(start, config, refusal):
    text = (path := config()).read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    start("--config_path", path).stop()
    path.write_text(text, encoding="utf-16")
    assert "not UTF-8" in refusal("--config_path", path)


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("value_type and value_medium differ", {"value_medium": "SSD"}),
        ("path and DATA_DIR differ", {"DATA_DIR": "elsewhere"}),
        ("needs value_type", {"value_type": None}),
        ("DRAM, SSD, HYBRID", {"value_type": "tape"}),
        ("needs shmcapacity", {"value_type": "HYBRID"}),
        ("need a path", {"value_type": "SSD", "path": None}),
        ("path is empty", {"path": ""}),
        ("bad capacity", {"capacity": -1}),
        ("GRPC, BRPC, RDMA", {"top": {"ps_type": "TCP"}}),
        ("use no server", {"top": {"ps_type": "hierkv"}}),
        ("num_threads", {"top": {"num_threads": None}}),
        ("each shard from 0 to 1", {"top": {"num_shards": 2}}),
        ("bad servers", {"top": {"servers": [{"host": "127.0.0.1", "port": 70000}]}}),
        ("token", {"top": {"servers": [{"host": "0.0.0.0", "port": 0}]}}),
    ],
)
def test_a_bad_file_is_refused(config, refusal, words, settings):
    assert words in refusal("--config_path", config(**settings))
