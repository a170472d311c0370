"""RecStore's methods, over gRPC and over bRPC."""

import itertools
import math
import random
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import recore
from clients import (
    CLEAR,
    DUMP_FAKE,
    LOAD_FAKE,
    RELOAD,
    Brpc,
    Grpc,
    M,
    Refused,
    Sharded,
    city_hash,
    decode,
    encode,
)
from safetensors.numpy import save_file

EXAMPLE = bytes.fromhex(
    "02000000 14000000 20000000 0700000000000000 02000000 0000803f 00000040 0900000000000000 00000000"
)


def count(number):
    return [struct.pack("<q", number)]


def test_the_tests_client_has_recstores_bytes_and_hashes():
    assert encode([(7, [1, 2]), (9, [])]) == EXAMPLE
    assert [city_hash(key) for key in (0, 1, 42, 3221225477, 2**64 - 1)] == [
        0x14397A23417AF284,
        0x523BE90BB03B5A61,
        0xD8606F799F5834B6,
        0xF4A0AE21B294E6F9,
        0x2FFFE7A41FB59155,
    ]


def test_a_get_has_recstores_bytes(serve, connect):
    client = connect(serve().address)
    client.put([(7, [1, 2])])
    assert client.call("GetParameter", keys=struct.pack("<2Q", 7, 9)).parameter_value == EXAMPLE


def test_two_shards_act_as_a_dict_of_rows_of_any_width(start, config, connect):
    server = start("--config_path", config(2), "--optimizer", '{"kind": "sgd", "lr": 0.5}', count=2)
    clients, draw, model = [connect(address) for address in server.addresses], random.Random(1), {}
    store, keys = Sharded(clients), [0, 2**56 + 3, 3, 2**64 - 2, 2**64 - 1, *range(100, 130)]
    assert all(client.init() for client in clients * 2)
    for turn in range(150):
        chosen, widths = draw.choices(keys, k=draw.randint(1, 12)), [2] if turn < 30 else [0, 1, 2, 5]
        if turn % 70 == 69:
            assert [client.command(CLEAR) for client in clients] == [b"", b""]
            model.clear()
        elif turn % 2:
            store.put(items := [(key, draw.choices(range(99), k=draw.choice(widths))) for key in chosen])
            model.update(items)
        else:
            items = [(key, draw.choices(range(9), k=len(model.get(key, [])) or widths[-1])) for key in chosen]
            assert store.update(items)
            for key, grad in items:
                model[key] = [
                    it - step / 2 for it, step in zip(model.get(key) or [0] * len(grad), grad, strict=True)
                ]
        assert store.get(keys + chosen) == [model.get(key, []) for key in keys + chosen]

    server.stop()
    again = start("--config_path", config(2), "--optimizer", '{"kind": "sgd", "lr": 0.5}', count=2)
    store = Sharded([connect(address) for address in again.addresses])
    assert store.get(keys) == [model.get(key, []) for key in keys] and store.update([(999, [1])])


def test_the_default_is_sgd_and_other_optimizers_take_gradients_in_order(serve, connect):
    for options, expected in (
        ([], -0.02),
        (["--optimizer", '{"kind": "adagrad", "lr": 1}'], -1 - math.sqrt(0.5)),
    ):
        client = connect(serve(*options).address)
        assert client.init() and client.update([(7, [1]), (8, [0]), (7, [1])])
        assert client.get([7]) == [[pytest.approx(expected)]]


@pytest.mark.parametrize("options", [[], ["--optimizer", '{"kind": "adagrad"}']])
def test_an_update_or_init_that_is_refused_says_so_and_changes_nothing(serve, connect, options):
    client = connect(serve(*options).address)
    client.put([(1, [1, 2])])
    assert not client.update([(1, [1, 1])]) and client.init() and not client.update([(1, [1, 1])], "other")
    for bad in ([(1, [1])], [(3, [])], [(2, [math.nan, 1])], [(2, [1, 1, 1])]):
        assert not client.update([(2, [1, 1]), *bad])
    assert not client.call("UpdateParameter", table_name="t", gradients=EXAMPLE[:-1]).success
    for shape in (b"", b"[1, 2]", b'{"num_embeddings": 1}', b'{"num_embeddings": 1, "embedding_dim": "2"}'):
        assert not client.call("InitEmbeddingTable", table_name="u", config_payload=shape).success
    assert client.update([]) and client.get([1, 2, 3]) == [[1, 2], [], []]


def test_a_refused_call_leaves_no_table_and_a_later_releases_rate_is_not_ignored(serve, connect):
    client = connect((server := serve()).address)
    with pytest.raises(Refused, match="256 widths"):
        client.put([(width, [0] * width) for width in range(1, 258)])
    assert client.init() and not client.update([(1, [math.nan])])
    update = M["UpdateParameterRequest"](table_name="t", gradients=encode([(1, [1])])).SerializeToString()
    with pytest.raises(Refused, match=r"UNIMPLEMENTED.*later RecStore"):
        client.send("UpdateParameter", update + b"\x1d" + struct.pack("<f", 0.5))
    with recore.connect(server.own) as store:
        assert store.tables() == ["recstore-names"]


def test_the_fake_commands(serve, connect):
    client = connect(serve().address)
    assert [client.command(LOAD_FAKE, count(size)) for size in (0, 2**24)] == [b"", b"\xab" * 2**24]
    assert client.command(DUMP_FAKE, count(2**26)) == b"ok"


def test_bad_requests_get_errors_and_the_server_lives(serve, connect):
    client = connect(serve().address)

    def spoiled(at, number):
        return EXAMPLE[:at] + struct.pack("<i", number) + EXAMPLE[at + 4 :]

    payloads = [EXAMPLE[:size] for size in range(1, len(EXAMPLE))] + [
        EXAMPLE + b"\0",
        encode([(1, [0] * 65537)]),
    ]
    payloads += [spoiled(at, number) for at in (0, 4, 8, 20) for number in (-1, -(2**31), 2**31 - 1, 1)]
    calls = [("PutParameter", {"parameter_value": payload}) for payload in payloads]
    calls += [("GetParameter", {"keys": keys}) for keys in (b"", b"1234567", b"123456789")]
    commands = [(4, []), (-1, []), (RELOAD, []), (LOAD_FAKE, []), (LOAD_FAKE, [b"1"]), (LOAD_FAKE, count(-1))]
    commands += [(LOAD_FAKE, count(2**24 + 1)), *((DUMP_FAKE, count(size)) for size in (0, 6, 2**26 + 4))]
    calls += [("Command", {"command": command, "arg1": arg1}) for command, arg1 in commands]
    for method, fields in calls:
        with pytest.raises(Refused, match="INVALID_ARGUMENT"):
            client.call(method, **fields)
    with pytest.raises(Refused, match="INVALID_ARGUMENT"):
        client.send("GetParameter", b"\x0a\x7f")
    for target in ({"method": "Other"}, {"method": "Command", "service": "other.Service"}):
        with pytest.raises(Refused, match="UNIMPLEMENTED"):
            client.send(message=b"", **target)
    assert client.get([7]) == [[]]


def test_reload_replaces_the_rows_with_those_of_files_in_the_servers_directory(serve, connect, tmp_path):
    (home := tmp_path / "home").mkdir()
    np.save(home / "a.npy", np.array([[1, 2], [3, 4]], "f"))
    save_file({"keys": np.array([1, 9]), "rows": np.array([[5], [6]], "f")}, home / "b.safetensors")
    np.save(tmp_path / "outside.npy", np.ones((1, 1), "f"))
    (home / "link.npy").symlink_to("../outside.npy")
    (home / "bad.npy").write_bytes(b"no array")
    client = connect((server := serve("--path", home)).address)
    client.put([(5, [5])])
    for name in ("../outside.npy", tmp_path / "outside.npy", "link.npy", "missing.npy", "bad.npy", "", "\0"):
        with pytest.raises(Refused, match="INVALID_ARGUMENT"):
            client.command(RELOAD, [b"model.json"], [b"a.npy", str(name).encode()])
    assert client.get([0, 5]) == [[], [5]]
    client.command(RELOAD, [b"model.json"], [b"a.npy", bytes(home / "b.safetensors")])
    assert client.get([0, 1, 9, 5]) == [[1, 2], [5], [6], []]

    other = connect(server.address)
    with ThreadPoolExecutor() as pool:
        reloads = pool.submit(lambda: [other.command(RELOAD, [b""], [b"a.npy"]) for _ in range(100)])
        while not reloads.done():
            assert client.get([0]) == [[1, 2]]
        reloads.result()


def test_a_key_that_changes_its_width_is_never_missing(serve, connect):
    address = serve().address
    connect(address).put([(1, [1])])

    def write(width):
        client = connect(address)
        for _ in range(200):
            client.put([(1, [width] * width)])
            [row] = client.get([1])
            assert row in ([1], [2, 2], [3, 3, 3])

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [1, 2, 3]))


def test_recores_own_clients_see_the_rows_and_checkpoint_them(serve, connect, refusal, tmp_path):
    server = serve("--path", tmp_path, "--no-log")
    client = connect(server.address)
    client.put([(1, [1, 2])])
    with recore.connect(server.own) as store:
        assert store.table("recstore/2").read([1]).tolist() == [[1, 2]]
        store.checkpoint()
    client.put([(1, [3, 4])])
    server.process.kill()
    server.process.wait()
    options = ["--listen", ":0", "--recstore", ":0", "--path", tmp_path]
    assert "--recover" in refusal(*options)
    assert "optimizer" in refusal(*options, "--recover", "--optimizer", '{"kind": "adam"}')
    assert connect(serve("--path", tmp_path, "--recover").address).get([1]) == [[1, 2]]


def test_a_kill_loses_nothing_that_was_acknowledged(serve, connect, tmp_path):
    client = connect((server := serve("--path", tmp_path)).address)
    client.put([(1, [1, 2]), (2, [3, 4])])
    client.put([(2, [5, 6, 7])])
    client.init("t")
    client.update([(1, [100, 200])])
    wanted = client.get([1, 2])
    server.process.kill()
    server.process.wait()
    client = connect(serve("--path", tmp_path).address)
    assert client.get([1, 2]) == wanted != [[1, 2], [5, 6, 7]]
    client.update([(1, [100, 200])])


def test_the_scheme_of_a_token_may_have_any_case(serve):
    client = Grpc(serve(env={"RECORE_TOKEN": "secret"}).address)
    client.metadata = [("authorization", "bearer secret")]
    assert client.get([1]) == [[]]


def test_the_health_service(serve):
    client = Grpc(serve(env={"RECORE_TOKEN": "secret"}).address)

    def check(service):
        request = M["HealthRequest"](service=service).SerializeToString()
        return M["HealthResponse"].FromString(client.send("Check", request, "grpc.health.v1.Health")).status

    assert check("") == check("recstoreps.ParameterService") == 1
    with pytest.raises(Refused, match="NOT_FOUND"):
        check("other")
    client.close()


def test_brpc_takes_fields_in_place_of_attachments_and_requests_back_to_back(serve):
    client = Brpc(serve().address)
    client.attaches = False
    client.put([(1, [1])])
    client.ids = itertools.repeat(-7)
    client.socket.sendall(
        b"".join(client.frame("GetParameter", b"", struct.pack("<Q", key)) for key in (1, 2))
    )
    assert [decode(client.receive()[1]) for _ in range(2)] == [[(1, [1])], [(2, [])]]
    for meta in ({"attachment_size": -1}, {"attachment_size": 1}, {"compress_type": 1}):
        with pytest.raises(Refused, match="INVALID_ARGUMENT"):
            client.send("Command", b"", **meta)
    assert client.get([1]) == [[1]]
    client.close()
