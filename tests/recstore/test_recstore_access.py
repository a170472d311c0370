"""The server's access rules and limits, and spoiled bytes, on RecStore's protocols."""

import os
import random
import socket
import ssl
import struct
import subprocess
import time
from contextlib import closing, suppress

import pytest
from clients import CLEAR, LOAD_FAKE, RELOAD, Brpc, M, Refused, encode

FUZZ_SECONDS = float(os.environ.get("RECORE_FUZZ_SECONDS", 1))
TOKENS = {"RECORE_TOKEN": "writer", "RECORE_READ_TOKEN": "reader"}


def test_other_hosts_need_a_token(refusal):
    assert "token" in refusal("--listen", ":0", "--recstore", "0.0.0.0:0")


def test_tokens(serve, connect):
    address = serve(env=TOKENS).address
    writer, reader = connect(address, "writer"), connect(address, "reader")
    writer.put([(1, [1])])
    assert writer.init()
    for token in (None, "wrong", "writer2"):
        with pytest.raises(Refused, match="UNAUTHENTICATED"):
            connect(address, token).put([(1, [0] * 50_000)])
    for change in (
        lambda: reader.put([(1, [2])]),
        lambda: reader.update([(1, [2])]),
        reader.init,
        lambda: reader.command(CLEAR),
        lambda: reader.command(RELOAD, [b""], [b"file"]),
    ):
        with pytest.raises(Refused, match="PERMISSION_DENIED"):
            change()
    assert reader.get([1]) == [[1]]


def test_a_token_is_replaced_and_refusals_and_clears_are_logged(serve, connect, tmp_path):
    (file := tmp_path / "token").write_text("old")
    server, deadline = serve("--token-file", file, "--overlap", 0), time.monotonic() + 60
    connect(server.address, "old").command(CLEAR)
    file.write_text("new")
    with pytest.raises(Refused, match="UNAUTHENTICATED"):
        while time.monotonic() < deadline:
            connect(server.address, "old").get([1])
            time.sleep(0.1)
    assert connect(server.address, "new").get([1]) == [[]]
    cleared, _, refused = server.stop().splitlines()
    assert "cleared the store" in cleared and "refused a log-in" in refused
    assert '="127.0.0.1:' in cleared and '="127.0.0.1:' in refused


def test_mutual_tls(serve, connect, tmp_path):
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={0}"
    make += " -keyout {0}.key -out {0}.pem"
    signed = " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    for command in (make.format("ca"), make.format("own") + signed):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = {"ca": tmp_path / "ca.pem", "certificate": tmp_path / "own.pem", "key": tmp_path / "own.key"}
    address = serve(*(f"--tls-{what}={file}" for what, file in tls.items())).address
    for lacking in (None, {"ca": tls["ca"]}):
        with pytest.raises((Refused, ssl.SSLError, ConnectionError, struct.error)):
            connect(address, tls=lacking).put([(1, [2])])
    client = connect(address, tls=tls)
    client.put([(2, [2])])
    assert client.get([1, 2]) == [[], [2]]


def test_calls_and_replies_are_bounded(serve, connect):
    address = serve("--max-call", "100kB").address
    with pytest.raises(Refused, match=r"RESOURCE_EXHAUSTED.*100000 bytes"):
        connect(address).put([(key, [0] * 10_000) for key in range(3)])
    client = connect(address)
    client.put([(1, [0] * 10_000)])
    for keys in ([1] * 3, [2] * 10_000):
        with pytest.raises(Refused, match="RESOURCE_EXHAUSTED"):
            client.get(keys)
    assert len(client.get([1, 1])) == 2


def test_connections_are_bounded_and_a_stalled_one_loses_its_place(serve):
    address = serve("--max-connections", 1, "--timeout", 2).address
    with closing(Brpc(address)) as stalled:
        assert stalled.get([1]) == [[]]
        with closing(Brpc(address)) as late, pytest.raises((Refused, ConnectionError)):
            late.get([1])
        stalled.socket.sendall(stalled.frame("Command", b"")[:-1])
        assert stalled.file.read() == b""
    for _ in range(1000):
        with closing(Brpc(address)) as client, suppress(Refused, ConnectionError):
            assert client.get([1]) == [[]]
            return
        time.sleep(0.01)
    pytest.fail("the place was never given back")


def http2(method, message):
    """All that a client sends for one call."""

    def frame(kind, flags, stream, body):
        return len(body).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + body

    path = f"/recstoreps.ParameterService/{method}"
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": path,
        ":authority": "a",
        "content-type": "application/grpc",
    }
    headers = b"".join(
        bytes([0, len(name), *name.encode(), len(value), *value.encode()]) for name, value in fields.items()
    )
    body = struct.pack(">BI", 0, len(message)) + message
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + frame(4, 0, 0, b"")
        + frame(1, 4, 1, headers)
        + frame(0, 1, 1, body)
    )


def test_a_grpc_client_that_leaves_a_reply_unread_loses_its_connection(serve):
    with closing(Brpc(serve("--timeout", 0.5).address)) as raw:
        request = M["CommandRequest"](command=LOAD_FAKE, arg1=[struct.pack("<q", 2**20)])
        raw.socket.sendall(http2("Command", request.SerializeToString()))
        assert 60_000 < raw.file.read().count(0xAB) < 70_000  # HTTP/2's first window, which it never widens.


def test_strangers_take_no_place(serve, connect):
    address = serve("--max-connections", 1, env=TOKENS).address
    with closing(Brpc(address)), closing(Brpc(address)):
        assert connect(address, "reader").get([1]) == [[]]


@pytest.mark.parametrize("protocol", ["grpc", "brpc"])
def test_spoiled_bytes_harm_only_their_own_connection(serve, protocol):
    server, draw = serve(), random.Random(0)
    rows = encode([(1, [1, 2]), (2, [3])])
    requests = {
        "GetParameter": {"keys": bytes(16)},
        "PutParameter": {"parameter_value": rows},
        "UpdateParameter": {"table_name": "t", "gradients": rows},
        "InitEmbeddingTable": {
            "table_name": "t",
            "config_payload": b'{"num_embeddings": 1, "embedding_dim": 1}',
        },
        "Command": {"command": 2, "arg1": [struct.pack("<q", 8)]},
    }
    with closing(Brpc(server.address)) as healthy:
        frame = healthy.frame if protocol == "brpc" else http2
        seeds = [
            frame(method, M[f"{method}Request"](**fields).SerializeToString())
            for method, fields in requests.items()
        ]
        end, turns, answered = time.monotonic() + FUZZ_SECONDS, 0, 0
        while turns < 300 or time.monotonic() < end:
            spoiled, turns = bytearray(draw.choice(seeds)), turns + 1
            for _ in range(draw.randint(1, 3)):
                spoiled[draw.randrange(len(spoiled))] = draw.choice(
                    [0, 1, 0x7F, 0x80, 0xFF, draw.randrange(256)]
                )
            with closing(Brpc(server.address)) as client, suppress(ConnectionError):
                client.socket.sendall(spoiled[: draw.choice([None, None, draw.randrange(len(spoiled))])])
                time.sleep(0.001)  # HTTP/2 drops the calls of a client that has gone.
                with suppress(OSError):
                    client.socket.shutdown(socket.SHUT_WR)
                answered += len(client.file.read()) > 0
            healthy.put([(2**63 + 12345, [turns] * 7)])
            assert healthy.get([2**63 + 12345]) == [[turns] * 7]
    assert answered > turns / 10
    server.stop()
