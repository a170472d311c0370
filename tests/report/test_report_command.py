"""What `recore report` prints, writes and refuses."""

import gzip
import json
import os
import tarfile
from collections import Counter

import pytest
from shards import command, wait_until
from traces import Training


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Training(delay=2000).write(tmp_path / "trace.jsonl")


def test_it_prints_the_advice_and_replaces_an_older_page(trace):
    (page := trace.with_name("recore-report.html")).write_text("old")
    result = command("report", trace)
    assert "* Shard 1 (10.0.0.2:7411) is slow." in result.stdout
    assert result.stdout.endswith(f"The report is at {page}\n")
    assert page.read_text().startswith("<!doctype html>")


def test_a_gzipped_trace_reads_as_the_plain_one(trace):
    text, plain, packed = trace.read_bytes(), command("report", trace).stdout, trace.with_name("packed")
    packed.write_bytes(gzip.compress(text[:999]) + gzip.compress(text[999:]))
    assert command("report", packed).stdout == plain
    assert "would overwrite a trace" in command("report", trace, "-o", packed).stderr
    packed.write_bytes(packed.read_bytes()[:-20])
    assert "gzip data is damaged or cut short" in command("report", packed).stderr
    with tarfile.open(packed, "w:gz") as archive:
        archive.add(trace)
    assert "it is a tar archive" in command("report", packed).stderr


def test_it_opens_the_page(trace, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = command("report", trace, "--open")
    assert result.returncode == 1 and "cannot run xdg-open" in result.stderr
    (opener := tmp_path / "xdg-open").write_text('#!/bin/sh\necho "$1" > opened\n')
    opener.chmod(0o755)
    (opened := tmp_path / "opened").touch()
    assert command("report", trace, "--open", "-o", "a page.html").returncode == 0
    wait_until(lambda: opened.read_text() == f"{tmp_path}/a page.html\n")


def test_it_overwrites_no_trace(trace):
    before = trace.read_bytes()
    os.symlink(trace, "link")
    trace.with_name("other").write_bytes(before)
    for flag, path in [("-o", "./trace.jsonl"), ("-o", "link"), ("--chrome", trace), ("--chrome", "other")]:
        result = command("report", trace, flag, path)
        assert result.returncode == 1 and "would overwrite a trace" in result.stderr
    assert command("report", trace, "-o", "same", "--chrome", "./same").returncode == 2
    assert {path.name: path.read_bytes() for path in trace.parent.iterdir()} == dict.fromkeys(
        ["trace.jsonl", "link", "other"], before
    )


@pytest.mark.parametrize(
    "contents, words", [(None, "No such file"), (b"", "it is empty"), (b"a,b\n1,2\n", "it is not a trace")]
)
def test_it_names_a_file_that_is_no_trace(trace, contents, words):
    if contents is not None:
        trace.with_name("bad").write_bytes(contents)
    result = command("report", trace, "--against", "bad", "--chrome", "out.json")
    assert result.returncode == 1 and result.stderr.startswith(f"recore: cannot read bad: {words}")
    assert set(os.listdir()) <= {"trace.jsonl", "bad"}


def test_the_chrome_export_has_every_span_nested_in_its_lane(trace):
    assert command("report", trace, "--chrome", "out.json").returncode == 0
    events = json.loads(trace.with_name("out.json").read_text())["traceEvents"]
    spans = [line for line in map(json.loads, trace.read_text().splitlines()) if line["kind"] == "span"]
    slices = [event for event in events if event["ph"] == "X"]
    assert Counter((it["cat"], it["name"]) for it in slices) == Counter(
        (it["layer"], it["name"]) for it in spans
    )
    assert sum(it["dur"] for it in slices) == pytest.approx(sum(it["duration"] for it in spans), rel=1e-4)
    assert len({it["pid"] for it in slices}) == 3  # Though all have the pid 1.

    ends = {}
    for it in sorted(slices, key=lambda it: (it["ts"], -it["dur"])):
        start, end = round(it["ts"] * 1000), round((it["ts"] + it["dur"]) * 1000)
        around = [other for other in ends.get(it["tid"], []) if other > start]
        assert all(end <= other for other in around)
        ends[it["tid"]] = [*around, end]

    phases = Counter(event["ph"] for event in events)
    assert phases["s"] == phases["f"] == 600 and phases["C"] == 48


def test_json_has_the_advice_and_the_sums_and_writes_no_page(trace):
    report = json.loads(command("report", trace, "--json").stdout)
    assert os.listdir() == [trace.name] and report["changes"] is None
    (run,) = report["runs"]
    assert ("Shard 1 (10.0.0.2:7411) is slow", 1) in [(it["title"], it["shard"]) for it in run["advice"]]
    spans = [line for line in map(json.loads, trace.read_text().splitlines()) if line["kind"] == "span"]
    calls = sum(span["weight"] for span in spans if span["layer"] == "binding")
    assert sum(it["calls"] for it in run["operations"]) == calls
    assert (
        run["shards"][1]["address"] == "10.0.0.2:7411" and run["shards"][1]["time"] > run["shards"][0]["time"]
    )


def test_two_runs_are_compared(trace):
    healthy = Training().write(trace.with_name("healthy.jsonl"))
    changes = json.loads(command("report", trace, "--against", healthy, "--json").stdout)["changes"]
    assert changes and all(it["first"]["time"] > it["second"]["time"] for it in changes)
    assert f"\nEach {changes[0]['calls']} takes " in command("report", trace, "--against", healthy).stdout
    assert "No call that both runs make differs" in command("report", trace, "--against", trace).stdout
