"""`recore.connect` over RecStore's protocol: to our servers, and to a double of RecStore's."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import numpy as np
import pytest
import recore
from clients import Grpc, Refused, city_hash
from double import BrpcDouble, Double

KEYS = np.random.default_rng(0).integers(0, 2**56, 1300, np.uint64)


@pytest.fixture
def double():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(Double(**options)))


@pytest.fixture(params=["ours", "theirs", "one of each", "theirs, hybrid"])
def servers(request, serve, double):
    kinds = {"ours": [serve] * 2, "theirs": [double] * 2, "theirs, hybrid": [lambda: double(copies=True)] * 2}
    return [make().address for make in kinds.get(request.param, [serve, double])]


def table_on(servers, width=4, lr=0.01, **options):
    return recore.connect(servers, "grpc", **options).create_table("t", width, recore.SGD(lr))


@pytest.mark.parametrize(("name", "hash_of"), [("city_hash", city_hash), ("simple_mod", int)])
def test_rows_go_where_recstore_would_put_them(servers, rows_of, name, hash_of):
    table, rows = table_on(servers, hash=name), rows_of(KEYS, 4)
    table.write(KEYS, rows)
    np.testing.assert_array_equal(table.read(KEYS[::-1]), rows[::-1])
    for shard, server in enumerate(servers):
        is_own = np.array([hash_of(key) % 2 == shard for key in KEYS.tolist()])
        with closing(Grpc(server)) as client:
            np.testing.assert_array_equal(np.array(client.get(KEYS[is_own].tolist()))[:, :4], rows[is_own])


def test_it_trains_as_an_embedded_table_does(servers):
    random, tables = np.random.default_rng(1), [table_on(servers), recore.open().create_table("t", 4)]
    for step in range(20):
        keys, weights = random.integers(0, 40, 30), random.random(30)
        offsets, grads = [0, *sorted(random.integers(0, 30, 6)), 30], random.normal(size=(7, 4))
        results = []
        for table in tables:
            table.lr = 0.5 / (1 + step)
            table.accumulate(keys, grads, offsets, weights, "mean", padding=3)
            table.accumulate(keys[:7], grads)
            table.step()
            rows, found = table.read(np.arange(45), found=True, padding=5)
            results.append([rows, found, table.pool(keys, offsets, weights, "mean"), table.steps])
        for ours, expected in zip(*results, strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_empty_calls_and_bad_gradients_send_nothing(double):
    table = table_on((server := double()).address)
    table.write([1], [[1, 2, 3, 4]])
    server.calls.clear()
    assert table.read([]).shape == (0, 4)
    table.write([], np.empty((0, 4)))
    table.update([], np.empty((0, 4)))
    with pytest.raises(recore.NonFiniteError):
        table.update([1], [[np.nan] * 4])
    assert not server.calls


def test_the_rows_of_listed_keys_are_copied_over(double, rows_of):
    old = table_on((server := double()).address)
    old.write(KEYS[:1000], rows_of(KEYS[:1000], 4))
    rows, found = old.read(KEYS, found=True)
    (new := recore.open().create_table("t", 4)).write(KEYS[found], rows[found])
    assert len(new) == 1000 and max(count for _, count in server.calls) == 500
    np.testing.assert_array_equal(new.read(KEYS[:1000]), rows_of(KEYS[:1000], 4))


@pytest.mark.parametrize("copies", [False, True])
def test_rows_are_copied_out_of_a_server_that_speaks_only_brpc(rows_of, copies):
    with closing(BrpcDouble(copies=copies)) as server:
        server.rows = dict(zip(KEYS[:1000].tolist(), rows_of(KEYS[:1000], 4).copy(), strict=True))
        store = recore.connect(server.address, "brpc")
        rows, found = (table := store.create_table("t", 4, recore.SGD(1))).read(KEYS, found=True)
        assert found.sum() == 1000 and store.stats()["shards"][0]["transport"] == "brpc"
        np.testing.assert_array_equal(rows[found], rows_of(KEYS[:1000], 4))
        table.update(KEYS[:1], np.ones((1, 4)))
        np.testing.assert_allclose(table.read(KEYS[:1]), rows[:1] - 1, atol=1e-3)
        with pytest.raises(recore.Error, match="give the transport brpc"):
            recore.connect(server.address, "grpc")


def test_brpc_reaches_our_servers_with_a_token(serve, double, rows_of, monkeypatch):
    monkeypatch.setenv("RECORE_TOKEN", token := "t" * 20)
    servers, rows = [serve().address for _ in range(2)], rows_of(KEYS, 1024)
    (table := recore.connect(servers, "brpc", token=token).create_table("t", 1024)).write(KEYS, rows)
    assert len(table) == len(KEYS) and (table.read(KEYS) == rows).all()
    assert (table_on(servers, 1024, token=token).read(KEYS) == rows).all()
    with pytest.raises(recore.DeniedError):
        recore.connect(servers, "brpc", token="wrong")
    with pytest.raises(recore.Error, match="give the transport grpc"):
        recore.connect(double().address, "brpc")


@pytest.mark.parametrize(
    ("field", "value"),
    [("correlation_id", 99), ("attachment_size", -1), ("attachment_size", 1 << 30), ("compress_type", 1)],
)
def test_a_bad_brpc_reply_is_an_error(field, value):
    with closing(BrpcDouble()) as server:
        table = recore.connect(server.address, "brpc").create_table("t", 4)
        server.meddle = lambda method, response, meta: setattr(meta, field, value)
        with pytest.raises(recore.DisconnectedError, match="malformed"):
            table.read([1])


def test_recstores_server_gets_one_request_at_a_time(double):
    table, running, most = table_on((server := double()).address), [], set()

    def linger(*_):
        running.append(1)
        time.sleep(0.02)
        most.add(len(running))
        running.pop()

    server.meddle = linger
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(table.read, KEYS) for _ in range(2)]
        calls.append(pool.submit(table.update, [1], np.ones((1, 4))))
    assert [call.exception() for call in calls] == [None] * 3 and most == {1}


@pytest.mark.parametrize("copies", [False, True])
def test_a_row_that_a_full_server_drops_is_an_error(double, copies):
    table, ones = table_on((server := double(copies=copies)).address, lr=1), np.ones((1, 4))
    table.write([1], ones)
    server.is_full = True
    calls = [(table.write, 1), (table.write, 2), (table.update, 2), (table.update, 1)]
    for call, key in calls:
        with pytest.raises(recore.IncompleteError, match=f"dropped the row of key {key}.*raise its capacity"):
            call([key], 2 * ones)
    table.write([1], ones)


def test_a_row_that_the_server_cuts_short_is_an_error(double):
    table = table_on(double(width=2).address)
    for call, key in [(table.write, 1), (table.update, 1), (table.update, 2)]:
        with pytest.raises(recore.Error, match=r"only 2 floats, not 4.*value_size"):
            call([key], np.ones((1, 4)))


def test_a_row_of_another_width_is_not_cut_or_padded(serve, double):
    for address, widths in [(serve().address, (3, 5)), (double(width=4).address, (5,))]:
        table_on(address).write([1], np.ones((1, 4)))
        for width in widths:
            with pytest.raises(recore.InvalidArgumentError, match=f"key 1 has width 4, not {width}"):
                table_on(address, width).read([2, 1])


def test_a_step_goes_as_an_update_where_that_works_so_that_it_loses_no_other(double):
    table = table_on((server := double()).address, lr=1)
    table.write([1], np.zeros((1, 4)))

    def another_rank_steps(method, *_):
        if method == "GetParameter":
            server.rows[1][:4] -= 10

    table.update([1], np.ones((1, 4)))
    server.meddle = another_rank_steps
    table.update([1], np.ones((1, 4)))
    assert server.rows[1][:4].tolist() == [-12] * 4


def test_rows_that_recstores_operators_left_on_one_shard_are_not_read_as_missing(servers):
    table = table_on(servers)
    with closing(Grpc(servers[0])) as operators:
        operators.put([(key, [1, 2, 3, 4]) for key in range(10)])
    with pytest.raises(recore.InvalidArgumentError, match='"num_shards": 1'):
        table.read(np.arange(10))
    assert table_on(servers[:1]).read(np.arange(10)).tolist() == [[1, 2, 3, 4]] * 10


def test_our_shards_take_no_layout_over_stray_rows_and_no_stray_key_under_a_layout(serve, connect):
    addresses = [serve().address for _ in "ab"]
    (operators := connect(addresses[0])).put(items := [(key, [1, 2, 3, 4]) for key in range(10)])
    with pytest.raises(recore.InvalidArgumentError, match='"num_shards": 1'):
        table_on(addresses).write([1], np.ones((1, 4)))
    table_on(addresses[:1]).clear()
    table_on(addresses).write(np.arange(10), np.zeros((10, 4)))
    for call, argument in [(operators.get, range(10)), (operators.put, items), (operators.update, items)]:
        with pytest.raises(Refused, match=r'shard 0 of 2.*python -m recstore.*"num_shards": 1'):
            call(argument)
    assert not table_on(addresses).read(np.arange(10)).any()


def test_a_client_that_would_place_rows_otherwise_is_refused(servers):
    early = table_on(servers, hash="simple_mod")
    early.read([1])
    table_on(servers).write([1], [[1, 2, 3, 4]])
    for others, name in [(servers, "simple_mod"), (servers[::-1], "city_hash"), (servers[:1], "city_hash")]:
        with pytest.raises(recore.InvalidArgumentError, match=r"placed for shard . of 2 by city_hash"):
            recore.connect(others, "grpc", hash=name)
    with pytest.raises(recore.InvalidArgumentError, match="has it as shard 0 of 2 by simple_mod"):
        early.write([2], [[1, 2, 3, 4]])


def test_our_servers_keep_that_record_apart_from_rows_and_across_a_restart(serve, tmp_path):
    pair = [serve("--path", tmp_path / name) for name in "ab"]
    table = table_on([server.address for server in pair])
    table.write(keys := [int.from_bytes(b"recore:1", "big"), -1, 5], np.ones((3, 4)))
    assert len(table) == 3 and sorted(key for found, _ in table.scan() for key in found) == sorted(keys)
    assert table.delete([5, 5, 6]) == 1
    for server in pair:
        server.stop()
    addresses = [serve("--path", tmp_path / name).address for name in "ab"]
    with pytest.raises(recore.InvalidArgumentError, match="city_hash"):
        recore.connect(addresses, "grpc", hash="simple_mod")
    table_on(addresses).clear()
    assert len(table_on(addresses, hash="simple_mod")) == 0


def test_the_rate_reaches_another_optimizer_of_ours(serve):
    address = serve("--optimizer", '{"kind": "adagrad", "lr": 0.1}').address
    with pytest.raises(recore.UnavailableError, match="adagrad"):
        table_on(address)
    table = recore.connect(address, "grpc").create_table("t", 1, recore.Adagrad(0.5))
    table.update([1, 1], [[3], [4]])
    assert table.read([1]).tolist() == [[-0.5]]
    with pytest.raises(recore.UnavailableError, match="optimizer state"):
        table.read([1], state=True)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("list or count", len),
        ("list or count", lambda table: next(table.scan())),
        ("delete rows", lambda table: table.delete([1])),
        ("kept its rows", lambda table: table.clear()),
        ("checkpoints", lambda table: table.store.checkpoint()),
        ("drop a table", lambda table: table.store.drop_table("t")),
        ("two tables", lambda table: table.store.create_table("other", 4)),
        ("an initializer", lambda table: table.store.create_table("t", 4, init=recore.Constant(1))),
        ("top 8 bits", lambda table: table.update([1, 2**56 + 1], np.ones((2, 4)))),
        ("reserves the key", lambda table: table.write([1, -1], np.zeros((2, 4)))),
        ("unknown field `ranks`", lambda table: table_on(table.store.servers, ranks=recore.Ranks("g", 0, 1))),
    ],
)
def test_what_recstore_cannot_do_is_an_error(double, words, call):
    (table := table_on(double().address)).write([1], [[1, 2, 3, 4]])
    with pytest.raises(recore.Error, match=words):
        call(table)
    assert table.read([1]).tolist() == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    "fail",
    [lambda context: context.abort(grpc.StatusCode.UNAVAILABLE, "gone"), lambda context: time.sleep(2)],
)
def test_an_update_whose_answer_is_lost_is_not_sent_again(double, fail):
    table = table_on((server := double()).address, lr=1, timeout=1)
    server.meddle = lambda method, _, context: method == "UpdateParameter" and fail(context)
    table.accumulate([1], [[1, 1, 1, 1]])
    with pytest.raises(recore.IncompleteError, match="nothing was tried again"):
        table.step()
    table.store.flush()
    table.step()
    assert [call for call in server.calls if call[0] == "update"] == [("update", 1)]
    assert table.read([1]).tolist() == [[-1] * 4]


@pytest.mark.parametrize(
    ("code", "error"),
    [("DATA_LOSS", "Damaged"), ("UNIMPLEMENTED", "Unavailable"), ("UNAVAILABLE", "Disconnected")],
)
def test_only_a_passing_failure_looks_like_one(double, code, error):
    table = table_on((server := double()).address, lr=1)
    server.meddle = lambda _method, _request, context: context.abort(grpc.StatusCode[code], "no")
    with pytest.raises(getattr(recore, f"{error}Error")):
        table.read([1])


def test_the_docs_sample_copies_the_listed_rows(double, rows_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    servers, rows = [double(width=128).address for _ in "ab"], rows_of(KEYS[:5], 128)
    table_on(servers, 128).write(KEYS[:5], rows)
    page = (Path(__file__).parents[2] / "docs/guides/recstore.md").read_text()
    sample = re.sub(r'\["10\..*?\]', "servers", re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    assert "10.0" not in sample
    exec(sample, {"recore": recore, "servers": servers, "keys": KEYS})
    with recore.open("rows") as store:
        assert len(table := store.table("item")) == 5 and np.array_equal(table.read(KEYS[:5]), rows)


def test_it_reconnects_and_sees_which_server_is_there_now(double, start):
    server = start("--listen", ":0", "--recstore", ":0")
    table = table_on(server.address, lr=1)
    server.stop()
    with pytest.raises(recore.DisconnectedError, match=f"shard 0 at {server.address}: cannot connect"):
        table.update([1], [[1, 1, 1, 1]])
    double(port=server.address.rpartition(":")[2])
    table.update([1], [[1, 1, 1, 1]])
    assert table.read([1]).tolist() == [[-1] * 4]


def test_a_spoiled_reply_is_never_read_as_other_keys(double):
    table = table_on((server := double(width=4)).address)
    table.write([1, 2], np.ones((2, 4)))
    # The count, both ends, and each item's key and width.
    for at in [*range(24), *range(40, 52)]:

        def spoil(method, response, context, at=at):
            if method == "GetParameter" and len(payload := bytearray(response.parameter_value)) == 68:
                payload[at] ^= 0x81
                response.parameter_value = bytes(payload)

        server.meddle = spoil
        with pytest.raises(recore.DisconnectedError, match="malformed"):
            table.read([1, 2])


def test_a_token_file_is_read_for_each_call(serve, tmp_path):
    address = serve(env={"RECORE_TOKEN": "writer", "RECORE_READ_TOKEN": "reader"}).address
    (file := tmp_path / "token").write_text("writer\n")
    table = table_on(address, token_file=file)
    file.write_text("")
    table.write([1], [[1, 2, 3, 4]])
    file.write_text("reader")
    with pytest.raises(recore.ReadOnlyError):
        table.write([1], [[0, 0, 0, 0]])


def test_only_a_token_that_was_meant_for_it_is_sent(serve, monkeypatch):
    monkeypatch.setenv("RECORE_TOKEN", "w" * 20)
    monkeypatch.setenv("RECORE_READ_TOKEN", "r" * 20)
    address = serve().address
    with pytest.raises(recore.DeniedError):
        table_on(address)
    table_on(address, token="w" * 20).write([1], [[1, 2, 3, 4]])
    monkeypatch.setenv("RECSTORE_TOKEN", "r" * 20)
    reader = table_on(address)
    assert reader.read([1]).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(recore.ReadOnlyError):
        reader.write([1], [[0, 0, 0, 0]])
