"""RecStore's operators and modules.

A process finds its store once, so `test_recstore_modules.py` runs these.
"""

import os
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import recore
import recstore
import torch
import torchrec
from clients import city_hash
from recstore import DistEmbedding, DistTensor, _filling, _metadata, _tensors
from recstore import logical_shard_router as router
from recstore.Dataset import RecStoreDataset
from recstore.KVClient import RecStoreClient, get_kv_client
from recstore.optimizer import SparseOptimizer, SparseSGD
from torch.testing import assert_close
from torchrec_kv.EmbeddingBag import RecStoreEmbeddingBagCollection

ops, client, T, F = torch.ops.recstore_ops, get_kv_client(), torch.tensor, torch.float32
PLACE = os.environ["RECSTORE_TEST_PLACE"]


def full(value):
    return lambda shape, dtype: torch.full(shape, value, dtype=dtype)


def configs(prefix, widths=(8, 8, 4)):
    features = [["a", "b"], ["c"], ["d"]]
    return [
        {"name": f"{prefix}{at}", "num_embeddings": 30, "embedding_dim": width, "feature_names": features[at]}
        for at, width in enumerate(widths)
    ]


def batch(keys=("d", "a", "c", "b")):
    lengths = torch.randint(0, 4, (5 * len(keys),), dtype=torch.int32)
    return torchrec.KeyedJaggedTensor(
        list(keys), torch.randint(0, 30, (int(lengths.sum()),)), lengths=lengths
    )


def test_the_first_collection_has_recstores_fused_keys_and_moves_at_flush():
    bags = RecStoreEmbeddingBagCollection(configs("first", (4, 4)), fusion_k=20)
    optimizer, key = SparseSGD([bags], lr=0.5), T([3 + (1 << 20)])
    bags(torchrec.KeyedJaggedTensor(["c"], T([3, 3]), lengths=T([1, 1]))).values().sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 9
    optimizer.zero_grad()
    assert not ops.emb_read(key, 4).any()
    optimizer.flush()
    for rows in (ops.emb_read(key, 4), client.pull("first0", key), client.pull("first1", key)):
        assert_close(rows, torch.full((1, 4), -1.0))
    with pytest.raises(ValueError, match="another table's keys"):
        bags(torchrec.KeyedJaggedTensor(["a"], T([1 << 20]), lengths=T([1])))


@pytest.mark.parametrize("prefetch", ["none", "fused", "ahead", "features"])
@pytest.mark.parametrize("fusion", [True, False])
def test_a_collection_matches_torchrecs_over_100_steps(fusion, prefetch):
    torch.manual_seed(0)
    tables = configs(f"{fusion}-{prefetch}")
    ours = RecStoreEmbeddingBagCollection(tables, enable_fusion=fusion)
    theirs = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(**it) for it in tables])
    for at, table in enumerate(tables):
        client.push(
            table["name"], torch.arange(30) + fusion * (at << 30), theirs.embedding_bags[table["name"]].weight
        )
    optimizers, batches = (
        [SparseSGD([ours], 0.1), torch.optim.SGD(theirs.parameters(), 0.1)],
        [batch() for _ in range(102)],
    )
    for features in batches[:2] if prefetch == "ahead" else []:
        ours.issue_fused_prefetch(features)
    for step, features in enumerate(batches[:100]):
        if prefetch == "fused":
            ours.issue_fused_prefetch(features)
        elif prefetch == "ahead":
            ours.set_fused_prefetch_handle(
                *ours.issue_fused_prefetch(batches[step + 2], record_handle=False)[:3]
            )
        elif prefetch == "features":
            ours.set_prefetch_handles({key: client.prefetch(features[key].values()) for key in "abcd"})
        results, target = [ours(features), theirs(features)], torch.randn(5, 28)
        assert results[0].keys() == features.keys()
        pooled = [torch.cat([result[key] for key in "abcd"], 1) for result in results]
        assert_close(*pooled, atol=1e-4, rtol=1e-4)
        for optimizer, values in zip(optimizers, pooled, strict=True):
            optimizer.zero_grad()
            (values - target).square().sum().div(5).backward()
            optimizer.step()
        optimizers[0].flush()
    assert ours.report_prefetch_stats()["batches_prefetched"] == (0 if prefetch == "none" else 100)
    ours.set_prefetch_handles({})
    assert not client._prefetches._started


@pytest.mark.parametrize("order", ["zero_grad first", "forward first"])
def test_a_loop_like_recstores_dlrm_finds_the_collection_and_trains_it_with_no_flush(order):
    model = torch.nn.Sequential(RecStoreEmbeddingBagCollection(configs(order, (4, 4))))
    found = [it for it in model.modules() if hasattr(it, "_config_names") and hasattr(it, "_trace")]
    assert [it._config_names for it in found] == [{"a": f"{order}0", "b": f"{order}0", "c": f"{order}1"}]
    optimizer, features = SparseSGD(found, lr=1), torchrec.KeyedJaggedTensor(["c"], T([3]), lengths=T([1]))
    for step in range(3):
        if order == "zero_grad first":
            optimizer.zero_grad()
        assert_close(rows := model(features).values(), torch.full((1, 4), -1.0 * step))
        if order == "forward first":
            optimizer.zero_grad()
        rows.sum().backward()
        optimizer.step()
    assert_close(model.eval()(features).values(), torch.full((1, 4), -3.0))


def test_a_step_waits_for_flush_or_the_next_step():
    bags = RecStoreEmbeddingBagCollection(configs("waiting", (4,)))
    optimizer, seen = SparseSGD([bags], lr=1), []
    for _ in range(3):
        (rows := bags(torchrec.KeyedJaggedTensor(["a"], T([3]), lengths=T([1]))).values()).sum().backward()
        optimizer.step()
        seen.append(round(rows[0, 0].item()))
    optimizer.flush()
    assert seen == [0, 0, -1] and not client._queued


def test_a_users_module_that_records_as_recstores_do_is_trained():
    client.init_data("recorded", (3, 1), F)
    module = torch.nn.Module()
    module._config_names, module._trace = {}, [("recorded", T([0]), T([[1.0]]))]
    module._trace.append({"name": "recorded", "ids": T([0]), "grads": T([[2.0]])})
    module._trace.append({"name": "recorded", "ids": T([1, 2]), "grad": T([4.0]), "count": 2})
    (optimizer := SparseSGD([module], lr=1)).step()
    optimizer.flush()
    assert_close(client.pull("recorded", T([0, 1, 2])), T([[-3.0], [-4], [-4]]))
    assert not module._trace


def test_an_optimizer_with_no_table_and_a_table_with_no_optimizer_are_refused():
    for modules in ([], iter([]), [torch.nn.Linear(1, 1)]):
        with pytest.raises(ValueError, match="nothing to train"):
            SparseSGD(modules, 0.1)
    embedding = DistEmbedding(3, 1, "unheld")

    def accumulate():
        for _ in range(110):
            embedding(T([1])).sum().backward()

    with pytest.raises(RuntimeError, match="give the module to SparseSGD"):
        accumulate()
    SparseSGD([embedding], 0.1)
    accumulate()


def test_a_batch_with_inverse_indices_is_refused():
    features = torchrec.KeyedJaggedTensor(
        ["a"], T([1, 2]), lengths=T([1, 1]), inverse_indices=(["a"], T([[1, 0]]))
    )
    with pytest.raises(ValueError, match="inverse_indices"):
        RecStoreEmbeddingBagCollection(configs("inverse", (4,)))(features)


def test_a_fresh_prefetch_spares_the_read(monkeypatch):
    bags = RecStoreEmbeddingBagCollection(configs("spared"))
    bags.issue_fused_prefetch(features := batch())
    monkeypatch.setattr(ops, "emb_read", None)
    assert bags(features).values().shape == (5, 28)


def test_the_operators():
    keys, rows = T([1 << 50, (1 << 50) + 1]), torch.rand(2, 16)
    ops.emb_write(keys, rows)
    assert torch.equal(ops.emb_read(T([keys[1], 1 << 51]), 16), torch.stack([rows[1], torch.zeros(16)]))
    with pytest.raises(RuntimeError, match="never initialized"):
        ops.emb_update_table("ops", keys, rows)
    assert ops.init_embedding_table("ops", 10, 16) is True
    ops.emb_update_table("ops", keys[[0, 0]], torch.ones(2, 16))
    rows[0] -= 0.02
    handles = [ops.emb_prefetch(keys) for _ in range(3)]
    assert_close(ops.emb_wait_result(handles[2], 16), rows)
    assert_close(ops.emb_wait_result(handles[0], 3), rows[:, :3])
    assert_close(ops.emb_wait_result(handles[1], 20), torch.nn.functional.pad(rows, (0, 4)))
    assert (
        ops.emb_wait_result(ops.emb_prefetch(keys[:0]), 5).shape == ops.emb_read(keys[:0], 5).shape == (0, 5)
    )
    for words, call in [
        ("was taken", lambda: ops.emb_wait_result(handles[0], 16)),
        ("deprecated", lambda: ops.emb_update(keys, rows)),
        ("int64", lambda: ops.emb_read(keys.int(), 16)),
        ("contiguous", lambda: ops.emb_write(keys, rows[:, ::2])),
        ("1 rows for 2 keys", lambda: ops.emb_write(keys, rows[:1])),
        ("from 1 to 65536", lambda: ops.emb_read(keys, 0)),
        ("at least one row", lambda: ops.init_embedding_table("none", 0, 4)),
        ("NaN", lambda: ops.emb_update_table("ops", keys, rows / 0)),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


def test_torchscript_drops_and_merges_no_call():
    @torch.jit.script
    def moved(start: torch.Tensor, rows: torch.Tensor):
        torch.ops.recstore_ops.init_embedding_table("scripted", 10, 16)
        keys = start + (1 << 52)
        torch.ops.recstore_ops.emb_write(keys, rows)
        before = torch.ops.recstore_ops.emb_read(keys, 16)
        torch.ops.recstore_ops.emb_update_table("scripted", keys, rows)
        after = torch.ops.recstore_ops.emb_read(keys, 16)
        torch.ops.recstore_ops.emb_write(keys, 2 * rows)
        return before - after

    @torch.jit.script
    def move(port: int):
        torch.ops.recstore_ops.set_ps_config("", port)

    with pytest.raises(RuntimeError, match="at most 65535"):
        move(70000)
    for rows in torch.rand(4, 1, 16):  # It optimizes from the third call on.
        assert_close(moved(T([0]), rows), 0.01 * rows)
        assert torch.equal(ops.emb_read(T([1 << 52]), 16), 2 * rows)


def test_names_keep_their_own_rows():
    a, b = DistTensor((5, 2), F, "a", full(1)), DistTensor((9, 2), F, "b")
    b[[0, 1]] = torch.full((2, 2), 2.0)
    assert (a[:2].tolist(), b[1:3].tolist(), len(b)) == ([[1, 1]] * 2, [[2, 2], [0, 0]], 9)
    assert client.wait_and_get(client.prefetch(T([0])), 2).tolist() == [[2, 2]]
    assert DistTensor((5, 2), F, "a", full(3))[4].tolist() == [[1, 1]] and b.count_nonzero() == 4
    assert client.get_data_meta("a") == (F, (5, 2)) and "b" in client.data_name_list()
    for error, call in [
        (TypeError, lambda: DistTensor((6, 2), F, "a")),
        (ValueError, lambda: DistTensor((6, 2), F)),
        (RuntimeError, lambda: client.pull("absent", T([0]))),
        (RuntimeError, lambda: client.push("a", T([0]), torch.ones(1, 3))),
    ]:
        with pytest.raises(error):
            call()


def test_an_embedding_moves_at_step_by_the_rate_that_was_given():
    weight, ids = torch.rand(10, 3), T([1, 2, 1])
    ours, theirs = (
        DistEmbedding(10, 3, "embedding", lambda *_: weight),
        torch.nn.Embedding(10, 3, _weight=weight.clone()),
    )
    for module, optimizer in [
        (ours, SparseSGD([ours], 0.3)),
        (theirs, torch.optim.SGD(theirs.parameters(), 0.3)),
    ]:
        module(ids).sum().backward()
        optimizer.zero_grad()
        (module(ids).square().sum() + module(ids[:1]).sum()).backward()
        optimizer.step()
    assert_close(ours.weight[:], theirs.weight.detach())


def test_queued_updates_wait_and_background_writes_do_not():
    client.init_data("queued", (4, 1), F, init_func=recore.Constant(5))
    first, _ = (client.update_async("queued", T([key]), grads := T([[100.0]])) for key in (0, 1))
    grads.zero_()
    client.push_async("queued", T([2]), T([[8.0]]))
    seen = []
    for send in (lambda: None, lambda: client.wait(first), client.barrier, lambda: client.wait(first)):
        send()
        seen.append(client.pull("queued", T([0, 1, 2])).flatten().tolist())
    assert seen == [[5, 5, 8], [4, 5, 8], [4, 4, 8], [4, 4, 8]]


def test_handlers_and_shards():
    client.init_data("handled", (4, 1), F, base_offset=1 << 40)
    client.register_push_handler(
        "handled", lambda rows, name, ids, data: rows[name].__setitem__(ids, data + 1)
    )
    client.register_pull_handler("handled", lambda rows, name, ids: 10 * rows[name][ids])
    client.push("handled", ids := torch.arange(4) + (1 << 40), torch.ones(4, 1))
    assert client.pull("handled", ids).tolist() == [[20]] * 4
    shards = 2 if PLACE == "ours" else 1
    assert client.get_partid("handled", ids := torch.arange(50)).tolist() == [
        city_hash(id) % shards for id in range(50)
    ]


def test_a_dataset_gives_each_pass_and_its_loaders_error():
    dataset = RecStoreDataset(range(5), client, None)
    assert list(dataset) == [(number, {}) for number in range(5)] and not list(dataset)
    dataset.restart()
    assert next(dataset) == (0, {})
    dataset.stop(join=True)
    with pytest.raises(RuntimeError, match="producer failed") as raised:
        list(RecStoreDataset((1 / number for number in (1, 0)), client, None))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_the_client_describes_itself():
    client.init_data("graph", (4, 2), F, part_policy="policy")
    client.init_data("plain", (4, 2), F, is_gdata=False)
    client.map_shared_data(None)
    assert (client.client_id, client.machine_id, client.num_servers()) == (0, 0, 2 if PLACE == "ours" else 1)
    assert {"graph", "plain"} & set(client.gdata_name_list()) == {"graph"}
    assert client.part_policy == {"graph": "policy"}
    assert client.current_ps_backend() == ("hierkv" if PLACE == "embedded" else "grpc")


def test_a_subclass_of_the_optimizer_and_a_dense_one_share_an_embedding():
    class Halving(SparseOptimizer):
        def step(self):
            for module in self.param_groups[0]["params"]:
                module.weight[ids] = module.weight[ids] / 2

    module, ids = DistEmbedding(4, 2, "subclassed", full(1.0)), T([1])
    optimizers = [Halving([module], 0.1), torch.optim.SGD(module.parameters(), 0.1)]
    module(ids).sum().backward()
    assert module.dummy_param.grad is not None
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    assert module(ids).tolist() == [[0.5, 0.5]] and not module._trace
    module.load_state_dict({})


class Delegate:
    """A client of a program's own, with only RecStore's methods."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        assert name in {"init_data", "register_tensor_meta", "pull", "prefetch", "wait_and_get", "wait"}
        self.calls.append(name)
        return getattr(client, name)

    def update_async(self, name, ids, grads):
        return client.update_async(name, ids, grads)


@pytest.mark.parametrize("is_foreign", [False, True])
def test_means_train_as_torchrecs_do_through_any_client(is_foreign):
    pooling = torchrec.PoolingType.MEAN, torchrec.PoolingType.SUM
    tables = [
        {**it, "pooling": kind}
        for it, kind in zip(configs(f"mean{is_foreign}", (4, 4)), pooling, strict=True)
    ]
    own = Delegate() if is_foreign else None
    ours = RecStoreEmbeddingBagCollection(tables, enable_fusion=False, kv_client=own, initialize_tables=False)
    theirs = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(**it) for it in tables])
    for weight in theirs.parameters():
        torch.nn.init.zeros_(weight)
    optimizers = SparseSGD([ours], 0.01), torch.optim.SGD(theirs.parameters(), 0.01)
    for _ in range(4):
        features = batch("abc")
        outputs = [module(features).values() for module in (ours, theirs)]
        assert_close(*outputs)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            (output - 1).square().sum().backward()
            optimizer.step()
        optimizers[0].flush()
    assert outputs[0].any() and (not is_foreign or own.calls[:3] == ["register_tensor_meta"] * 2 + ["pull"])


def test_a_step_through_a_programs_client_outdates_its_prefetch():
    bags = RecStoreEmbeddingBagCollection(configs("outdated", (4,)), kv_client=Delegate())
    optimizer, features = SparseSGD([bags], 0.01), torchrec.KeyedJaggedTensor(["a"], T([3]), lengths=T([1]))
    bags(features).values().sum().backward()
    bags.issue_fused_prefetch(features)
    optimizer.step()
    optimizer.flush()
    assert_close(bags(features).values(), torch.full((1, 4), -0.01))


def test_ids_are_bucketed_by_their_owners():
    buckets = router.bucket_fused_ids_by_owner_rank(T([7, -2, 4, 6]), 3)
    assert buckets == [
        router.LogicalShardBucket(1, (0, 1, 2), (7, -2, 4)),
        router.LogicalShardBucket(0, (3,), (6,)),
    ]
    for arguments in ([1.5], 2), ([1], 0), (T([True]), 2), ([1], 2, "other"):
        with pytest.raises(ValueError):
            router.owner_ranks_for_fused_ids(*arguments)


def test_both_names_of_a_module_give_one_client():
    from python.pytorch.recstore.DistTensor import DistTensor as Other
    from python.pytorch.recstore.KVClient import get_kv_client
    from python.pytorch.torchrec_kv.EmbeddingBag import RecStoreEmbeddingBagCollection as Bags

    assert get_kv_client() is client is RecStoreClient()
    assert Other is recstore.DistTensor is DistTensor and Bags is RecStoreEmbeddingBagCollection


def test_a_second_rank_finds_the_trained_rows_in_any_order():
    for name, value in (("x", 1.0), ("y", 2.0)):
        DistTensor((3, 1), F, name, full(9))[[0]] = T([[value]])
    code = """
import torch, recstore
make = lambda name: recstore.DistTensor((3, 1), torch.float32, name, lambda shape, _: torch.full(shape, 5.0))
print([make(name)[:2].flatten().tolist() for name in "yx"])
"""
    seen = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert seen.stdout == (
        "[[5.0, 5.0], [5.0, 5.0]]\n" if PLACE == "embedded" else "[[2.0, 9.0], [1.0, 9.0]]\n"
    ), seen.stderr


def test_a_later_run_with_other_tables_gets_no_ones_keys():
    def run(*tensors):
        placed = _tensors.place(
            [_tensors.TensorInfo(name, rows, 1, (1 << 45) + base) for name, rows, base in tensors]
        )
        return [tensor.salt != 0 for tensor in placed]

    assert run(("p", 100, 0), ("q", 100, 1000)) == run(("p", 200, 0), ("q", 100, 1000)) == [False, False]
    assert run(("p", 100, 0), ("renamed", 100, 1000)) == [False, True]
    assert run(("overlapping", 9, 199)) == run(("q", 100, 0)) == [True]
    with pytest.raises(RuntimeError, match="another's keys"):
        run(("p", 1001, 0))


def test_a_rank_that_is_late_to_fill_waits_and_then_writes_only_new_rows(monkeypatch):
    [tensor], written = _tensors.place([_tensors.TensorInfo("raced", 2, 1, 1 << 46)]), []
    monkeypatch.setattr(ops, "emb_write", lambda keys, rows: written.append((keys - tensor.base).tolist()))
    _metadata.setdefault("filling", tensor.identity, value=1)
    (late := threading.Thread(target=_filling.fill, args=(tensor, full(1)))).start()
    late.join(0.2)
    assert late.is_alive()
    _filling.mark_filled(tensor)
    late.join()
    # The first rank has died with its turn.
    monkeypatch.setattr(_filling, "FILL_TIMEOUT", 0.05)
    _filling.fill(replace(tensor, rows=4), full(1))
    assert written == [[2, 3]]


def test_a_rate_stays_with_its_call_and_a_lock_with_its_process():
    client.init_data("rated", (2, 1), F, base_offset=(key := 1 << 47))
    client.update("rated", T([key]), T([[1.0]]), lr=100)
    ops.emb_update_table("rated", T([key + 1]), T([[100.0]]))
    assert client.pull("rated", T([key, key + 1])).tolist() == [[-100], [-1]]
    (holder := threading.Thread(target=client._lock.acquire)).start()
    holder.join()
    if not (child := os.fork()):
        os._exit(client._lock.acquire(blocking=False))
    client._begin_process()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_deleting_saving_loading_and_clearing(tmp_path):
    kept, ids = DistTensor((3, 2), F, "kept", full(4)), T([0, 1, 7])
    assert client.exists("kept", ids).tolist() == [True, True, False]
    if PLACE == "theirs":
        for call in (lambda: client.delete("kept", ids), lambda: client.save(tmp_path), client.clear):
            with pytest.raises(RuntimeError, match="cannot"):
                call()
        return
    ops.emb_write(T([-1]), T([[1.0, 2, 3]]))
    assert client.delete("kept", ids[1:]) == 1
    client.update_async("kept", T([2]), T([[1.0, 1]]), lr=1)
    client.save(tmp_path / "saved")
    client.clear()
    assert recore.find("recstore").stats()["rows"] == 0
    kept[[1]] = T([[6.0, 6]])
    with pytest.raises(RuntimeError, match="no store"):
        client.load(tmp_path / "absent")
    assert kept[:].tolist() == [[0, 0], [6, 6], [0, 0]]
    client.load(tmp_path / "saved")
    assert kept[:].tolist() == [[4, 4], [0, 0], [3, 3]] and ops.emb_read(T([-1]), 3).tolist() == [[1, 2, 3]]
    client.delete_data("kept")
    assert DistTensor((3, 5), F, "kept").count_nonzero() == 0
