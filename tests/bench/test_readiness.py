"""`recore doctor`'s verdict on a machine, a directory and servers."""

import ctypes
import errno
import json
import os
import platform
import resource
import socket
import struct
from pathlib import Path

import pytest

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 22, 38
FLOCK = {"x86_64": 73, "aarch64": 32}[platform.machine()]


@pytest.fixture
def problems(run):
    """The details of the checks that hurt, by name."""

    def problems(line="", **options):
        report = json.loads(run(f"doctor --json {line}", **options)[0])
        found = {it["name"]: it["detail"] for it in report["checks"] if it["hurts"] and it["remedy"]}
        assert report["ready"] == (not found)
        return found

    return problems


def test_the_verdict_comes_last_and_is_the_status_if_strict(run, problems):
    own = problems()
    assert not {"rdma", "cuda", "hip"} & set(own)
    output, _ = run("doctor --strict", status=int(bool(own)))
    assert output.endswith("\n\nready\n") == (not own)
    output, errors = run("doctor --strict --memory 16TiB", status=1)
    verdict = output.partition("\n\nnot ready: ")[2]
    assert "\n* memory: " in verdict and "for a store of 16384.0 GiB\n  Fix: " in verdict
    assert errors.startswith("recore: not ready: ") and run("doctor --memory 16TiB")[1] == ""


def test_low_limits_hurt(problems):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))

    found = problems(preexec_fn=limit)
    assert found["open_files"].startswith("256,") and found["file_size"].startswith("1 MiB,")
    assert found["address_space"].startswith("1024.0 GiB,")


def test_a_directory_is_examined_and_left_as_it_was(run):
    checks = {it["name"]: it for it in json.loads(run("doctor --json --path not/yet")[0])["checks"]}
    assert checks["disk_locks"]["usable"] and "does not exist yet" in checks["disk_space"]["detail"]
    assert "random reads a second" in checks["disk_speed"]["detail"] and os.listdir() == []
    Path("file").touch()
    assert "must name a directory" in run("doctor --path file", status=2)[1]


def test_a_directory_in_memory_or_not_writable_hurts(problems):
    assert "in memory" in problems("--path /dev/shm")["disk_speed"]
    assert "cannot create a file" in problems("--path /proc")["disk_access"]


@pytest.mark.parametrize("code, words", [(0, "granted twice"), (errno.ENOLCK, "No locks available")])
def test_locks_that_do_not_work_hurt(problems, code, words):
    def fake_flock():
        load, equals, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050000
        steps = [(load, 0, 0, 0), (equals, 0, 1, FLOCK), (give, 0, 0, fail | code), (give, 0, 0, allow)]
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
        assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(2), struct.pack("HP", 4, ctypes.addressof(program))) == 0

    assert words in problems("--path .", preexec_fn=fake_flock)["disk_locks"]


def test_servers_that_are_away_or_refuse_are_named(run, start, problems):
    own, guarded = set(problems()), {"env": {**os.environ, "RECORE_TOKEN": "secret"}}
    first, second, other = [
        start("serve --listen :0", **options).stdout.readline().split()[-1] for options in ({}, {}, guarded)
    ]
    assert set(problems(f"--servers {first},{second}")) == own
    assert "all run " in run(f"doctor --servers {first},{second}")[0]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        away = "{}:{}".format(*unused.getsockname())
        found = problems(f"--timeout 0.3 --servers {first},{away},{other}")
    assert set(found) - own == {f"server:{away}", f"server:{other}"} and "token" in found[f"server:{other}"]
