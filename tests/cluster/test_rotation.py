"""Tokens and certificates change under a server that keeps running."""

import os
import shutil

import pytest
import recore
from shards import command, count, counted, counter, wait_until


def gets_in(cluster, **options):
    try:
        recore.connect(cluster.addresses, **options).close()
    except recore.DeniedError:
        return False
    return True


def test_an_old_token_is_taken_for_the_overlap_and_keeps_its_rights(serve, tmp_path):
    files = {"--token-file": tmp_path / "w", "--read-token-file": tmp_path / "r"}
    for file in files.values():
        file.write_text(f"old {file.name}")
    options = [f"{flag}={file}" for flag, file in files.items()]
    patient, strict = serve(1, *options), serve(1, *options, "--overlap", 0.5, saves=True)
    count(table := counter(strict.connect(token_file=tmp_path / "w")))
    for file in files.values():
        file.write_text(f"\ufeffnew {file.name}\r\n")
    wait_until(lambda: gets_in(patient, token="new w") and gets_in(patient, token="new r"))
    rights = [patient.connect(token=it).stats()["read_only"] for it in ("old w", "new w", "old r", "new r")]
    assert rights == [False, False, True, True]
    wait_until(lambda: not gets_in(strict, token="old w") and not gets_in(strict, token="old r"))
    count(table)
    log = strict[0].stop()
    assert "loaded new tokens" in log and "new w" not in log and "old w" not in log
    strict.start()
    count(table)
    assert counted(table) == 3


def test_a_file_that_becomes_unusable_changes_nothing_and_shows_in_status(serve, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("old")
    cluster = serve(1, "--overlap", 0, environment={"RECORE_TOKEN_FILE": str(file)})
    monkeypatch.setenv("RECORE_TOKEN", "old")
    file.unlink()
    wait_until(lambda: f"cannot read a token from {file}" in command("status", *cluster.addresses).stdout)
    assert gets_in(cluster) and not gets_in(cluster, token="other")
    monkeypatch.setenv("RECORE_TOKEN_FILE", str(file))
    with pytest.raises(recore.InvalidArgumentError, match="not both"):
        cluster.connect()
    monkeypatch.delenv("RECORE_TOKEN")
    file.write_text("new")
    wait_until(lambda: command("status", *cluster.addresses).returncode == 0)


def test_a_relative_path_and_a_pipe_keep_their_meaning(tmp_path, monkeypatch):
    for folder in ("here", "there"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "token").write_text(folder)
    reading, writing = os.pipe()
    os.write(writing, b"piped")
    os.close(writing)
    monkeypatch.chdir(tmp_path / "here")
    with recore.serve(token_file="token", read_token_file=f"/dev/fd/{reading}", overlap=0) as server:
        server.addresses = server.address
        monkeypatch.chdir(tmp_path / "there")
        (tmp_path / "here/token").write_text("new")
        wait_until(lambda: gets_in(server, token="new"))
        assert gets_in(server, token="piped") and not gets_in(server, token="there")
    os.close(reading)


def test_an_authority_and_its_certificates_are_replaced(serve, pem, tmp_path):
    def install(ca, own):
        for source, name in [(pem(ca)["certificate"], "ca"), *((it, name) for name, it in pem(own).items())]:
            shutil.copy(source, tmp_path / name)

    install("ca", "server")
    options = [f"--tls-{name}={tmp_path / name}" for name in ("ca", "certificate", "key")]
    patient, strict = serve(1, *options), serve(1, *options, "--overlap", 0, saves=True)
    following = {name: tmp_path / name for name in ("ca", "certificate", "key")}
    count(table := counter(strict.connect(tls=following)))
    install("other", "stranger")
    new, old = ({"ca": pem("other")["certificate"], **pem(own)} for own in ("stranger", "client"))
    wait_until(lambda: gets_in(patient, tls=new) and gets_in(strict, tls=new))
    assert gets_in(patient, tls=old) and not gets_in(strict, tls=old)
    assert command("status", *strict.addresses, *options).returncode == 0
    strict[0].restart()
    count(table)
    assert counted(table) == 2
