"""`recore doctor`, on this machine and on files of results."""

import ctypes
import json
import resource
from pathlib import Path

import pytest
import recore

JUDGE = "doctor --baseline baseline --rules rules"
RULES = "# What a node must reach\nmemory/*/triad 10%\n\nstore 25%\n"
PR_CAPBSET_DROP, PR_SET_THP_DISABLE, CAP_IPC_LOCK = 24, 41, 14


def results(node, triad=20.0, p99=100.0, **more):
    metrics = {
        "memory/node0/triad": {"value": triad, "unit": "GB/s"},
        "store/read/p99": {"value": p99, "unit": "us"},
    }
    metrics = {name: metric for name, metric in metrics.items() if metric["value"] != "absent"}
    return json.dumps({"format": 1, "node": node, "metrics": metrics, **more}) + "\n"


@pytest.fixture(autouse=True)
def files(in_scratch):
    Path("baseline").write_text(results("good"))
    Path("rules").write_text(RULES)
    Path("results").write_text(results("a"))


@pytest.fixture
def checks(run):
    return lambda **options: {
        it["name"]: it for it in json.loads(run("doctor --json", **options)[0])["checks"]
    }


def test_what_is_not_usable_has_a_remedy(run, checks):
    found, (table, _) = checks(), run("doctor")
    subjects = {name.partition(":")[0] for name in found}
    assert subjects == {
        *("kernels", "huge_pages", "io_uring", "locked_memory", "rdma", "cuda", "hip"),
        *("memory", "cpu_quota", "open_files", "file_size", "address_space"),
    }
    for name, check in found.items():
        assert check["detail"] and check["usable"] == (check["remedy"] is None)
        assert f"\n{name} " in table and (check["remedy"] or "") in table
    with recore.open() as store:
        assert store.stats()["kernels"] in found["kernels"]["detail"]


def test_it_sees_what_a_process_is_denied(checks):
    def deny():
        prctl = ctypes.CDLL(None).prctl
        prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        prctl(PR_CAPBSET_DROP, ctypes.c_ulong(CAP_IPC_LOCK))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))

    found = checks(env={"RECORE_KERNELS": "vax"}, preexec_fn=deny)
    assert not any(found[name]["usable"] for name in ("kernels", "huge_pages", "locked_memory"))
    assert found["kernels"]["remedy"] == "unset RECORE_KERNELS"
    assert found["locked_memory"]["detail"].startswith("64 KiB")
    assert "ulimit -l" in found["locked_memory"]["remedy"]


def test_it_names_each_gpu_or_says_that_there_is_none(checks, standin):
    found = checks(env={"LD_LIBRARY_PATH": standin})
    assert all(found[name]["usable"] for name in ("cuda:0", "cuda:1", "hip:0", "hip:1"))
    found = checks(env={"LD_LIBRARY_PATH": standin, "STANDIN_GPUS": "0"})
    assert all(
        "found no GPU" in found[name]["detail"] and not found[name]["usable"] for name in ("cuda", "hip")
    )


def test_it_names_each_node_and_metric_that_falls_short(run):
    Path("results").write_text(results("fine", 18, 125) + results("slow", 17) + results("both", None, 126))
    Path("more").write_text(results("lacking", p99="absent"))
    verdict = json.loads(run(f"{JUDGE} results more --json", status=1)[0])
    assert (verdict["nodes"], verdict["metrics"]) == (4, 2)
    assert [
        (it["node"], it["file"], it["metric"], it["value"], it["baseline"]) for it in verdict["shortfalls"]
    ] == [
        ("slow", "results", "memory/node0/triad", 17, 20),
        ("both", "results", "memory/node0/triad", None, 20),
        ("both", "results", "store/read/p99", 126, 100),
        ("lacking", "more", "store/read/p99", None, 100),
    ]
    table, errors = run(f"{JUDGE} results more", status=1)
    assert " ".join(table.splitlines()[1].split()) == (
        "slow results memory/node0/triad 17.0 GB/s 20.0 GB/s 15.0% worse, and 10% is allowed"
    )
    assert "fine" not in table and errors == "recore: 4 figures fell short\n"


def test_it_reads_what_bench_writes(run):
    Path("baseline").write_text(run("bench memory/all disk --json --size 4KiB --seconds 0.001")[0])
    Path("rules").write_text("* 0%")
    assert run(f"{JUDGE} baseline") == ("All pass: 1 node, 5 metrics\n", "")
    Path("rules").write_text("memory 0%\ndisk 5%")
    assert 'no figure for the rule "disk" on line 2' in run(f"{JUDGE} baseline", status=2)[1]


def test_other_settings_get_a_warning(run):
    Path("baseline").write_text(results("good", settings={"width": 64}))
    Path("results").write_text(
        results("odd", settings={"width": 8}) + results("same", settings={"width": 64})
    )
    assert (
        run(f"{JUDGE} results")[1] == 'recore: odd ran with {"width":8}, and the baseline with {"width":64}\n'
    )


@pytest.mark.parametrize("newline", ["\r\n", "\r", "\n\n \t\n"])
def test_files_from_any_editor_read_alike(run, newline):
    nodes = [results("a"), json.dumps(json.loads(results("b", 1)), indent=2)]
    Path("results").write_text("".join(nodes))
    clean = run(f"{JUDGE} results", status=1)
    for name, parts in {"results": nodes, "baseline": [results("good")], "rules": [RULES]}.items():
        Path(name).write_bytes("".join("\ufeff" + part.replace("\n", newline) for part in parts).encode())
    assert run(f"{JUDGE} results", status=1) == clean


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("results", b" \n", "empty"),
        ("results", results("a") + results("b")[:40], "line 2"),
        ("results", "CASE  copy  scale", "recore bench --json"),
        ("results", "[" * 100_000, "recore bench --json"),
        ("results", results("a").encode("utf-16"), "UTF-8"),
        ("results", results("a", "20"), 'string "20"'),
        ("results", results("a", float("nan")), "line 1"),
        ("results", results("a", p99=-1), "store/read/p99"),
        ("results", results("a").replace('"us"', '"us", "range": [1, 2]'), "within its range"),
        ("results", results("a", format=2), "format 2"),
        ("results", results("a").replace('"us"', '"ns"'), "store/read/p99 must be in us"),
        ("baseline", results("a").replace('"value"', '"valeu"'), "missing field `value`"),
        ("rules", "store 0.1", "line 1"),
        ("rules", "# store 1%", "no rule"),
        ("rules", "store 1%\nmemory/*/tirad 1%", '"memory/*/tirad" on line 2'),
    ],
    ids=lambda part: repr(part)[:20],
)
def test_a_bad_file_is_named(run, name, content, words):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    output, errors = run(f"{JUDGE} results", status=2)
    assert not output and f" {name}: " in errors and words in errors


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{JUDGE} nowhere", "nowhere: No such file"),
        (f"{JUDGE} .", "directory"),
        (JUDGE, "RESULTS"),
        ("doctor results --rules rules", "--baseline"),
    ],
)
def test_missing_files_are_named(run, line, words):
    assert words in run(line, status=2)[1]
