"""How RecStore's operators find their store, and their cases on each kind."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import recore
import recstore
from clients import Grpc, Refused, Sharded
from double import BrpcDouble, Double


def entry(address, shard=0):
    host, port = address.split(":")
    return {"host": host, "port": int(port), "shard": shard}


def write_config(folder, addresses, **more):
    servers = [entry(address, shard) for shard, address in enumerate(addresses)]
    spread = {"num_shards": len(servers), "servers": servers[::-1], **more}
    (path := folder / "recstore_config.json").write_text(
        json.dumps({"distributed_client": spread, "client": servers[0]})
    )
    return str(path)


@pytest.mark.parametrize(
    "place",
    [
        pytest.param("embedded", marks=pytest.mark.slow),
        "ours",
        pytest.param("theirs", marks=pytest.mark.slow),
    ],
)
def test_the_cases(place, serve, tmp_path):
    with closing(Double(copies=True)) as first, closing(Double()) as second:
        if place != "embedded":
            write_config(
                tmp_path, [it.address for it in ([serve(), serve()] if place == "ours" else [first, second])]
            )
        # Shorter than this test's own, so that a case that hangs is named.
        cases = ["--timeout=100", Path(__file__).with_name("module_cases.py")]
        command = [sys.executable, "-m", "pytest", "-q", *cases]
        environment = {**os.environ, "RECSTORE_TEST_PLACE": place}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]


def test_the_library_loads_by_path_and_finds_the_nearest_file(python, serve, tmp_path):
    servers = [serve().address for _ in range(3)]
    write_config(tmp_path, servers[2:])
    (inner := tmp_path / "near/er").mkdir(parents=True)
    write_config(inner.parent, servers[:2])
    code = f"""
import os, torch
os.chdir({str(inner)!r})
torch.ops.load_library({recstore.LIBRARY!r})
ops = torch.ops.recstore_ops
ops.emb_write(torch.arange(10), torch.ones(10, 1))
if not os.fork():
    os._exit(int(ops.emb_read(torch.arange(10), 1).sum()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
ops.set_ps_config("localhost", 0)
print(ops.emb_read(torch.arange(10), 1).sum().item())
ops.set_ps_config("127.0.0.1", {entry(servers[2])["port"]})
ops.emb_write(torch.tensor([3]), torch.tensor([[7.0]]))
"""
    assert (done := python(code)).stdout == "10\n10.0\n", done.stderr
    assert Sharded([Grpc(server) for server in servers[:2]]).get(range(10)) == [[1]] * 10
    assert Grpc(servers[2]).get([2, 3]) == [[], [7]]


BACKENDS = """
import torch
from recstore.KVClient import get_kv_client
client, ids = get_kv_client(), torch.tensor([3])
client.init_data("t", (8, 2), torch.float32)
client.push("t", ids, torch.ones(1, 2))
for backend in (client.current_ps_backend(), "HierKV", "brpc"):
    client.set_ps_backend(backend)
    client.local_update_flat("t", ids, torch.full((1, 2), 100.0))
    print(client.ops.current_ps_backend(), client.ops.local_lookup_flat(ids, 2).round().tolist())
client.set_ps_backend("tcp")
"""


def test_the_backend_comes_from_the_file_and_can_be_changed(python, tmp_path):
    with closing(BrpcDouble(width=2)) as server:
        config = {"cache_ps": {"ps_type": "BRPC"}, "client": entry(server.address)}
        (path := tmp_path / "config").write_text(json.dumps(config))
        done = python(BACKENDS, RECSTORE_CONFIG=str(path))
    printed = done.stdout.replace("-0.0", "0.0").splitlines()
    assert printed == ["brpc [[0.0, 0.0]]", "hierkv [[-1.0, -1.0]]", "brpc [[-1.0, -1.0]]"], done.stderr
    assert "RuntimeError" in done.stderr and "one of GRPC, BRPC" in done.stderr


@pytest.mark.parametrize("ps_type", ["RDMA", "LOCAL_SHM"])
def test_the_other_ps_types_use_grpc(python, start, config, ps_type):
    server = start("--config_path", path := config(top={"ps_type": ps_type}))
    path.write_text(json.dumps({"cache_ps": {"ps_type": ps_type}, "client": entry(server.address)}))
    done = python(OPERATORS, RECSTORE_CONFIG=str(path))
    assert Grpc(server.address).get([10]) == [[2, 2]], done.stderr
    assert "recore's operators use gRPC" in server.stop()


OPERATORS = """
import recore
table = recore.find("recstore").table("2/")
print(table.read(range(10))[:, 0].tolist())
table.write(range(10, 20), [[2, 2]] * 10)
"""


@pytest.mark.parametrize(("place", "is_empty"), [("ours", False), ("theirs", False), ("theirs", True)])
def test_our_operators_share_the_rows_of_recstores_which_use_only_the_client_server(
    python, serve, tmp_path, place, is_empty
):
    with closing(Double(2)) as first, closing(Double(2)) as second:
        servers = [it.address for it in ([serve(), serve()] if place == "ours" else [first, second])]
        theirs, config = Grpc(servers[0]), write_config(tmp_path, servers)
        if not is_empty:
            theirs.put([(key, [1, 1]) for key in range(10)])
        for _ in range(2):
            done = python(OPERATORS, RECSTORE_CONFIG=config)
            assert done.stdout == f"{[0.0 if is_empty else 1.0] * 10}\n", done.stderr
        assert theirs.get(range(10, 20)) == [[2, 2]] * 10


def test_recstores_operators_are_refused_once_ours_have_sharded(python, serve, tmp_path):
    servers = [serve().address for _ in "ab"]
    code = "import recore; recore.find('recstore').table('2/').read([1])"
    assert (done := python(code, RECSTORE_CONFIG=write_config(tmp_path, servers))).returncode == 0, (
        done.stderr
    )
    with pytest.raises(Refused, match='"num_shards": 1'):
        Grpc(servers[0]).put([(key, [1, 1]) for key in range(10)])


def test_one_shard_in_the_file_keeps_every_row_on_the_client_server(python, serve, tmp_path):
    servers = [serve().address for _ in "ab"]
    done = python(OPERATORS, RECSTORE_CONFIG=write_config(tmp_path, servers, num_shards=1))
    assert Grpc(servers[0]).get(range(10, 20)) == [[2, 2]] * 10, done.stderr


def test_rows_that_were_sharded_on_recstores_servers_stay_so(python, tmp_path):
    with closing(Double(2)) as first, closing(Double(2)) as second:
        servers = [first.address, second.address]
        recore.connect(servers, "grpc").create_table("t", 2).write(range(10), [[1, 1]] * 10)
        done = python(OPERATORS, RECSTORE_CONFIG=write_config(tmp_path, servers))
    assert done.stdout == f"{[1.0] * 10}\n", done.stderr


def test_our_modules_do_not_run_on_recstores_operators(python):
    code = "import torch; torch.library.define('recstore_ops::emb_read', '(Tensor keys, int dim) -> Tensor')"
    assert f"load {recstore.LIBRARY} in their place" in python(f"{code}; import recstore").stderr


def test_what_is_queued_at_exit_is_sent(python, tmp_path):
    code = """
import torch, recstore.KVClient
(client := recstore.KVClient.get_kv_client()).init_data("t", (2, 1), torch.float32)
client.update_async("t", torch.tensor([1]), torch.ones(1, 1), lr=3)
"""
    assert (done := python(code, RECORE_STORE=str(tmp_path))).returncode == 0, done.stderr
    with recore.open(tmp_path) as store:
        assert store.table("recstore/1").read([1]).tolist() == [[-3]]


@pytest.mark.parametrize("adding", ["insert(0, {!r})", "append({!r})"])
@pytest.mark.parametrize("packages", [[], ["pytorch/__init__.py"], ["__init__.py"]])
def test_recstores_own_modules_are_not_shadowed(python, tmp_path, adding, packages):
    files = {
        "pytorch/recstore/__init__.py": "",
        "pytorch/recstore/KVClient.py": "OWNER = 'theirs'",
        "pytorch/torchrec_kv/EmbeddingBag.py": "from ..recstore.KVClient import OWNER",
    }
    for name, text in (files | dict.fromkeys(packages, "")).items():
        (path := tmp_path / "python" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    code = f"""
import sys
sys.path.{adding.format(str(tmp_path))}
from python.pytorch.torchrec_kv.EmbeddingBag import OWNER
print(OWNER, "recore" in sys.modules)
"""
    assert (done := python(code)).stdout == "theirs False\n", done.stderr


def test_another_python_pytorch_is_found_beside_our_modules(python, tmp_path):
    (tmp_path / "python/pytorch").mkdir(parents=True)
    (tmp_path / "python/pytorch/model.py").touch()
    code = "import python.pytorch.model, python.pytorch.recstore as alias; print(alias.__name__)"
    assert (done := python(code, PYTHONPATH=str(tmp_path))).stdout == "recstore\n", done.stderr


def test_tensorflows_ops_shard_as_the_file_says(python, serve, tmp_path):
    servers = [serve().address for _ in range(2)]
    code = """
import tensorflow as tf, recore.tensorflow as rt
rt.ops.recstore_emb_update([4, 5, 5], tf.ones([3, 128]) * 100)
print(rt.ops.recstore_emb_read([4, 5, 6])[:, 0].numpy())
"""
    done = python(code, RECSTORE_CONFIG=write_config(tmp_path, servers, hash_method="simple_mod"))
    assert done.stdout == "[-1. -2.  0.]\n", done.stderr
    assert Grpc(servers[0]).get([4]) + Grpc(servers[1]).get([5]) == [[-1] * 128, [-2] * 128]


def test_without_a_file_the_rows_are_in_the_default_store(python, tmp_path):
    code = "import recore; recore.find('recstore').table('2/').write([1], [[3, 4]])"
    assert (done := python(code, RECORE_STORE=str(tmp_path))).returncode == 0, done.stderr
    with recore.open(tmp_path) as store:
        assert store.table("recstore/2").read([1]).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("No such file", None),
        ("not JSON", "{"),
        ("needs an object named client", "[]"),
        ("bad port", '{"client": {"port": "15000"}}'),
        ("not their servers", '{"distributed_client": {"num_shards": 2}}'),
        (
            "needs num_shards",
            json.dumps({"distributed_client": {"servers": [entry("a:1"), entry("b:1", 1)]}}),
        ),
        ("must not be zero", '{"distributed_client": {"max_keys_per_request": 0}}'),
    ],
)
def test_a_bad_file_is_an_error_and_no_reason_to_go_embedded(python, tmp_path, words, text):
    if text:
        (tmp_path / "file").write_text(text)
    said = python("import recore; recore.find('recstore')", RECSTORE_CONFIG=str(tmp_path / "file")).stderr
    assert words in said and f"cannot use {tmp_path}/file" in said


FAST_PATH = """
import torch, torchrec
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchrec_kv.EmbeddingBag import RecStoreEmbeddingBagCollection
table = dict(name="t", num_embeddings=8, embedding_dim=2, feature_names=["f"])
bags = RecStoreEmbeddingBagCollection([table])
bags.enable_single_node_distributed_fast_path = True
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
features = torchrec.KeyedJaggedTensor(["f"], torch.tensor([3]), lengths=torch.tensor([1]))
print(bags(features).values().tolist())
"""


@pytest.mark.slow
def test_the_fast_path_of_several_ranks_needs_rows_that_they_share(python):
    assert "each rank would train rows of its own" in python(FAST_PATH).stderr
    with recore.serve() as server:
        assert (done := python(FAST_PATH, RECORE_STORE=server.address)).stdout == "[[0.0, 0.0]]\n", (
            done.stderr
        )
