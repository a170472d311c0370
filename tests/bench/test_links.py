"""`recore bench --listen` and `--links`."""

import itertools
import json
import os
import socket

import pytest

QUICK = "bench transport/tcp/64B transport/tcp/1MiB --seconds 0.01 --rounds 2"


def with_token(token):
    return {"env": {**os.environ, "RECORE_TOKEN": token}}


@pytest.fixture
def listen(start):
    return lambda **options: start("bench --listen :0", **options).stdout.readline().split()[-1]


def test_every_pair_is_measured_both_ways(run, listen):
    addresses = [listen() for _ in range(3)]
    output, _ = run(f"{QUICK} --json --links {','.join(addresses)}")
    links = [json.loads(line) for line in output.splitlines()]
    assert [it["node"] for it in links] == [f"{a} -> {b}" for a, b in itertools.permutations(addresses, 2)]
    assert all(len(it["metrics"]) == 10 and all(m["value"] for m in it["metrics"].values()) for it in links)


def test_one_listener_is_measured_from_here_with_its_token(run, listen):
    address = listen(**with_token("secret"))
    output, _ = run(f"{QUICK} --links {address}", **with_token("secret"))
    assert output.startswith(f"{socket.gethostname()} -> {address}\nCASE ")
    assert "token" in run(f"{QUICK} --links {address}", status=1, **with_token("other"))[1]


def test_other_hosts_are_not_served_without_a_token(run):
    assert "set RECORE_TOKEN" in run("bench --listen 0.0.0.0:0", status=1, **with_token(""))[1]


def test_a_listener_that_is_away_spoils_only_its_links(run, listen):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        away = "{}:{}".format(*unused.getsockname())
        output, errors = run(f"{QUICK} --json --links {listen()},{listen()},{away}", status=1)
    for link in map(json.loads, output.splitlines()):
        assert all((it["value"] is None) == (away in link["node"]) for it in link["metrics"].values())
    assert away in errors


def test_a_stores_server_is_no_listener(run, start):
    address = start("serve --listen :0").stdout.readline().split()[-1]
    assert f"the listener at {address}" in run(f"{QUICK} --links {address}", status=1)[1]
