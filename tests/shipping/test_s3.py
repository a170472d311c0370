"""Checkpoints and files in a real MinIO, through a proxy that cuts connections and answers 503."""

import json
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import pytest
import recore
from numpy.testing import assert_array_equal
from proxy import Proxy

COPY = "s3://models/copy"
KEYS = np.arange(20_000) * 0x123456789ABCD
FIXTURE = Path(__file__).with_name("formats") / "copy-v1"
BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Between(Proxy):
    """If `answer` gives a reply to a request's first bytes, the client gets that in place of MinIO's."""

    def __init__(self, target, watch=lambda *_: None, answer=lambda _: None):
        self.answer = answer
        super().__init__(target, watch)

    def join(self, client):
        with suppress(OSError):
            if not (reply := self.answer(client.recv(1 << 16, socket.MSG_PEEK))):
                return super().join(client)
            with client:
                client.sendall(reply)
                while client.recv(1 << 16):
                    pass


@pytest.fixture
def between(s3, monkeypatch):
    """Puts a proxy before MinIO, for later clients. Each of their requests has its own connection."""
    with ExitStack() as stack:

        def between(**rules):
            proxy = stack.enter_context(closing(Between(s3.meta.endpoint_url, **rules)))
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
            monkeypatch.setenv("AWS_POOL_MAX_IDLE_PER_HOST", "0")

        yield between


@pytest.fixture
def table(rows_of):
    with recore.open("s") as store:
        table = store.create_table("t", 64, recore.Adagrad(0.1), admit_after=2)
        table.write(KEYS, rows_of(KEYS, 64))
        table.update([1], np.ones((1, 64)))
        store.checkpoint(metadata="first")
        yield table


def objects(s3):
    return {it["Key"]: it["Size"] for it in s3.list_objects_v2(Bucket="models").get("Contents", [])}


def change(table, keys):
    table.update(keys, np.ones((len(keys), table.width)))
    table.store.checkpoint()


def restored(name, url=COPY):
    recore.reshard(url, name)
    return recore.open(name).table("t")


def assert_same(one, other):
    assert (len(one), one.steps) == (len(other), other.steps)
    np.testing.assert_equal(one.read(KEYS, state=True), other.read(KEYS, state=True))


def test_a_copy_comes_back_whole(s3, table, command):
    assert "Copied checkpoint 1" in command(f"copy s {COPY}")
    assert "No damage" in command(f"verify {COPY}")
    assert json.loads(command(f"inspect {COPY} --json"))["checkpoints"][0]["metadata"] == "first"
    command(f"copy {COPY} back")
    back = recore.open("back").table("t")
    assert back.store.current_checkpoint() == table.store.current_checkpoint()
    for each in (back, table):
        each.update([1], np.ones((1, 64)))
    assert 1 in back, "its admission count came too"
    assert_same(back, table)


def test_a_second_copy_uploads_only_new_files_and_old_ones_go(s3, table, between):
    table.store.copy_checkpoint(COPY)
    s3.put_object(Bucket="models", Key="copy/data/1/notes.txt", Body=b"a user's")
    first, sent = sum(objects(s3).values()), []
    between(watch=lambda is_request, data: sent.append(is_request * len(data)))
    change(table, KEYS[:100])
    table.store.copy_checkpoint(COPY)
    assert 0 < sum(sent) < first / 50
    assert_same(restored("second"), table)
    for _ in range(4):
        change(table, KEYS)
        table.store.copy_checkpoint(COPY)
    assert sum(objects(s3).values()) < 2.1 * first and "copy/data/1/notes.txt" in objects(s3)
    s3.delete_object(Bucket="models", Key=max(key for key in objects(s3) if key.endswith(".segment")))
    with pytest.raises(recore.DamagedError, match="lacks"):
        restored("lacking")
    table.store.copy_checkpoint(COPY)
    assert_same(restored("last"), table)


def test_cuts_and_503s_are_retried(s3, table, between, rows_of):
    rng, harms = random.Random(1), []

    def sometimes(odds, harm):
        if rng.random() < odds:
            harms.append(harm)
            return harm

    def cut(is_request, data):
        return sometimes(0.002 if len(data) > 10_000 else 0.03, len(data) // 2)

    between(watch=cut, answer=lambda _: sometimes(0.1, BUSY))
    wide = table.store.create_table("wide", 256)
    wide.write(KEYS, rows_of(KEYS, 256))
    table.store.copy_checkpoint(COPY)
    assert_same(restored("back"), table)
    recore.freeze(wide, "s3://models/wide")
    assert_array_equal(recore.open("s3://models/wide").table("wide").read(KEYS), wide.read(KEYS))
    assert BUSY in harms and any(harm != BUSY for harm in harms)


def test_a_lost_reply_to_the_commit_is_no_failure(s3, table, between):
    commits = []

    def lose_reply(is_request, data):
        if data.startswith(b"PUT /models/copy/recore.json"):
            commits.append(data)
        elif not is_request and len(commits) == 1:
            commits.append(b"lost")
            return 0

    between(watch=lose_reply)
    table.store.copy_checkpoint(COPY)
    assert b"lost" in commits
    assert_same(restored("back"), table)


def hold(between, is_due):
    """Holds back the requests that are due. Gives an event for when one has come, and one that frees them."""
    has_come, go = threading.Event(), threading.Event()
    between(answer=lambda request: None if not is_due(request) or has_come.set() or go.wait(60) else BUSY)
    return has_come, go


@pytest.mark.parametrize("request_", [b".segment", b"recore.json"])
def test_a_copy_that_is_killed_leaves_the_earlier_one_and_is_resumed(s3, table, between, command, request_):
    table.store.copy_checkpoint(COPY)
    before = table.read(KEYS)
    change(table, KEYS)
    has_come, _ = hold(between, lambda it: it.startswith(b"PUT") and request_ in it.split(b"\r")[0])
    with subprocess.Popen([Path(sys.executable).with_name("recore"), "copy", "s", COPY]) as copy:
        assert has_come.wait(60)
        copy.kill()
    between()
    assert_array_equal(restored("early").read(KEYS), before)
    assert ("uploaded 0 B" in command(f"copy s {COPY}")) == (request_ == b"recore.json")
    assert_same(restored("late"), table)


def test_two_writers_cannot_mix_their_files(s3, table, between):
    table.store.copy_checkpoint(COPY)
    twin = restored("twin")
    change(table, KEYS[::2])
    change(twin, KEYS[::3])
    has_come, go = hold(between, lambda it: it.startswith(b"PUT /models/copy/recore.json"))
    line = [Path(sys.executable).with_name("recore"), "copy", "s", COPY]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as slow:
        assert has_come.wait(60)
        between()
        twin.store.copy_checkpoint(COPY)
        go.set()
        assert "another copy" in slow.communicate()[1] and slow.returncode == 1
    assert_same(restored("winner"), twin)
    with recore.open("other") as other, pytest.raises(recore.AlreadyExistsError, match="another store"):
        other.checkpoint()
        other.copy_checkpoint(COPY)


@pytest.mark.parametrize("header", [b"if-none-match:", b"if-match:"])
def test_a_service_that_ignores_conditions_is_refused(s3, table, between, header):
    made = b'HTTP/1.1 200 OK\r\nETag: "1"\r\nContent-Length: 0\r\nConnection: close\r\n\r\n'
    between(answer=lambda request: made if header in request else None)
    with pytest.raises(recore.UnavailableError, match="ignores If-None-Match"):
        table.store.copy_checkpoint(COPY)


def test_a_restore_needs_only_to_get_objects(s3, table, between, command):
    table.store.copy_checkpoint(COPY)
    denied = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    between(
        answer=lambda it: None if it.startswith((b"GET /models/copy/", b"HEAD /models/copy/")) else denied
    )
    command(f"copy {COPY} back")
    assert_same(recore.open("back").table("t"), table)


def test_damaged_rows_never_replace_a_good_copy(s3, table, command):
    table.store.copy_checkpoint(COPY)
    before = table.read(KEYS)
    change(table, KEYS)
    table.store.close()
    with max(Path("s").glob("*.segment")).open("r+b") as segment:
        segment.write(b"harm")
    assert "wrong checksum" in command(f"copy s {COPY}", status=1)
    assert_array_equal(restored("back").read(KEYS), before)


def test_shards_are_copied_followed_and_restored(s3, rows_of, command):
    with ExitStack() as stack:
        serve = lambda names: [stack.enter_context(recore.serve(path=it)).address for it in names]  # noqa: E731
        addresses = serve("abc")
        table = stack.enter_context(recore.connect(addresses)).create_table("t", 16, recore.Adam())
        table.write(KEYS, rows_of(KEYS, 16))
        table.store.checkpoint()
        table.store.copy_checkpoint(COPY)
        first, follower = objects(s3), stack.enter_context(recore.follow(COPY))
        table.delete(KEYS[:7])
        change(table, KEYS[-50:])
        command("copy", ",".join(addresses), COPY)
        assert sum(objects(s3).values()) < 1.02 * sum(first.values())
        deadline = time.monotonic() + 30
        while len(follower.table("t")) > len(table) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert_array_equal(follower.table("t").read(KEYS), table.read(KEYS))
        command(f"reshard {COPY} --to d e")
        assert_same(stack.enter_context(recore.connect(serve("de"))).table("t"), table)


def test_files_go_in_and_out(s3, table, command):
    table.store.copy_checkpoint(COPY)
    command(f"freeze {COPY} s3://models/f")
    assert "--force" in command("freeze s s3://models/f", status=1)
    command("copy s3://models/f f")
    command("export s3://models/f t s3://models/parts/0.parquet")
    s3.put_object(Bucket="models", Key="parts/_SUCCESS", Body=b"x")
    command("import from_object t s3://models/parts/0.parquet")
    command("import from_prefix t s3://models/parts")
    for name in ("f", "s3://models/f", "from_object", "from_prefix"):
        assert_array_equal(recore.open(name).table("t").read(KEYS), table.read(KEYS))


def test_a_freeze_that_fails_leaves_no_object_or_parts(s3):
    store = recore.open()
    store.create_table("a", 1024).write(KEYS[:10_000], np.ones((10_000, 1024)))
    store.create_table("b", 1).write([1], [[np.nan]])
    with pytest.raises(recore.InvalidArgumentError, match="NaN"):
        recore.freeze(store, "s3://models/f", "int8")
    assert objects(s3) == {} and "Uploads" not in s3.list_multipart_uploads(Bucket="models")


def test_mistakes_are_named(s3, table, command, monkeypatch):
    table.store.copy_checkpoint(COPY)
    for line, words in {
        "copy s s3://absent/x": "NoSuchBucket",
        "copy s3://models/none back": "no store at s3://models/none",
        "copy s gs://models/x": "only s3://",
        "import new t s3://models/none": "there is no file",
        f"compact {COPY}": "not at a URL",
        f"reshard s --to {COPY}": "not at a URL",
    }.items():
        assert words in command(line, status=1)
    with pytest.raises(recore.InvalidArgumentError, match="follow it"):
        recore.open(COPY)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummykey\r")
    assert "AWS_ACCESS_KEY_ID has" in command(f"verify {COPY}", status=1)
    assert [it.name for it in Path().iterdir()] == ["s"]


def test_no_message_has_a_secret(s3, table, between, command, monkeypatch):
    said = command("copy s s3://dummykey:s3cr3t-url@models/x", status=1)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s3cr3t-key")
    with pytest.raises(recore.DeniedError, match="SignatureDoesNotMatch") as denied:
        table.store.copy_checkpoint(COPY)

    def echo(request):
        body = (
            b"<Error><Code>InvalidToken</Code><Message>s3cr3t-token</Message><Request>%s</Request></Error>"
            % request
        )
        return b"HTTP/1.1 400 Bad\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s" % (len(body), body)

    between(answer=echo)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "s3cr3t-token")
    said += str(denied.value) + command(f"copy s {COPY}", status=1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.meta.endpoint_url.replace("//", "//me:s3cr3t-endpoint@"))
    said += command(f"copy s {COPY}", status=1)
    assert "InvalidToken" in said and "s3cr3t" not in said and "Signature=" not in said


def test_a_copy_of_each_format_is_restored(s3):
    for file in filter(Path.is_file, FIXTURE.rglob("*")):
        s3.upload_file(file, "models", f"copy/{file.relative_to(FIXTURE)}")
    assert restored("back").read([-1, 2]).tolist() == [[1, 2], [3, 4]]


def test_a_file_and_a_copy_never_hide_each_other(s3, table, command):
    table.store.copy_checkpoint(COPY)
    recore.freeze(table, "s3://models/file")
    before = objects(s3)
    with pytest.raises(recore.AlreadyExistsError, match="holds a copy of a store"):
        recore.freeze(table, COPY)
    assert "holds a copy of a store" in command(f"export s t {COPY} --format parquet --force", status=1)
    assert "add the file's name" in command("freeze s s3://models/new/", status=1)
    for url in ("s3://models/file", "s3://models/file/"):
        with pytest.raises(recore.AlreadyExistsError, match="is a file"):
            table.store.copy_checkpoint(url)
    assert objects(s3) == before
    assert "Copied checkpoint" in command(f"copy {COPY}/ back")
