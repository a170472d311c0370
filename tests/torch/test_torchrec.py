"""TorchRec's optimizers, `DistributedModelParallel` and pipeline, beside the same model on its own tables."""

from dataclasses import dataclass

import pytest
import recore
import recore.torch as rt
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from recore.torch._autograd import operators
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

ROWS, TABLES = 20, {"user": ["u"], "item": ["i", "u"], "tag": ["t"]}


def first_rows(weight):
    with torch.no_grad():
        return weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)))


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


def batches(rank=0):
    generator = torch.Generator().manual_seed(rank)
    for _ in range(6):
        lengths = torch.randint(1, 4, (12,), generator=generator, dtype=torch.int32)
        ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
        yield Batch(KeyedJaggedTensor(["u", "i", "t"], ids, lengths=lengths))


class Model(nn.Module):
    def __init__(self, layers=torchrec, pools=True, rows=ROWS, **options):
        super().__init__()
        kind, config = (
            (layers.EmbeddingBagCollection, EmbeddingBagConfig)
            if pools
            else (layers.EmbeddingCollection, EmbeddingConfig)
        )
        self.sparse = kind(
            [config(rows, 4, name, feature_names=it) for name, it in TABLES.items()], **options
        )
        torch.manual_seed(0)
        self.dense, self.pools = nn.Linear(4, 1), pools

    def forward(self, batch):
        found = self.sparse(batch.features)
        parts = [
            found[name] if self.pools else found[name].values() for name in ("u@user", "i", "u@item", "t")
        ]
        loss = sum((self.dense(part) - at).square().mean() for at, part in enumerate(parts))
        return loss, loss.detach()


def losses_of(model, optimizer, rank=0, pipelined=False):
    if pipelined:
        pipeline, loader = TrainPipelineSparseDist(model, optimizer, torch.device("cpu")), batches(rank)
        losses = [pipeline.progress(loader).item() for _ in range(6)]
        pipeline.detach()
        return losses
    losses = []
    for batch in batches(rank):
        optimizer.zero_grad()
        losses.append(model(batch)[0])
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def keyed(parameters, make=lambda parameters: torch.optim.SGD(parameters, 0.05)):
    return KeyedOptimizerWrapper(dict(parameters), make)


@pytest.mark.parametrize("way", ["in backward", "keyed", "combined", "pipelined"])
def test_recores_collection_in_torchrecs_tools(way):
    theirs, ours, results = Model(), Model(rt), []
    ours.load_state_dict(theirs.state_dict())
    for model in (ours, theirs):
        if way == "in backward":
            _apply_optimizer_in_backward(
                torchrec.optim.RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.1}
            )
        optimizer = CombinedOptimizer([keyed(in_backward_optimizer_filter(model.named_parameters()))])
        if way == "combined" and model is ours:
            optimizer = CombinedOptimizer([rt.Optimizer(model), optimizer])
        results.append(losses_of(model, optimizer, pipelined=way == "pipelined"))
        optimizer.load_state_dict(optimizer.state_dict())
    assert_close(*results, atol=1e-5, rtol=1e-5)
    assert ours.sparse.table("item").steps == 6


def parallel(model, sharder):
    constraints = {name: ParameterConstraints(sharding_types=["table_wise"]) for name in TABLES}
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), constraints=constraints)
    plan = planner.collective_plan(model, [sharder], dist.group.WORLD)
    return DistributedModelParallel(model, plan=plan, sharders=[sharder])


def load_first_rows(model):
    saved = model.state_dict()
    prefix = next(name for name in saved if name.startswith("sparse.")).rsplit(".", 2)[0]
    for name in TABLES:
        if (weight := saved.get(f"{prefix}.{name}.weight")) is not None:
            for shard in weight.local_shards():
                first_rows(shard.tensor)
        else:
            saved = {key: it for key, it in saved.items() if not key.startswith(f"{prefix}.{name}.")}
            saved[f"{prefix}.{name}.weight"] = first_rows(torch.empty(ROWS, 4))
    assert not any(model.load_state_dict(saved))


def sharded(rank, tables, pools, pipelined, rule):
    results, hints = [], []
    prefetch = operators.prefetch

    def recorded(op, states, *arguments):
        hints.extend((it.table.name, it.table.steps) for it in states)
        prefetch(op, states, *arguments)

    operators.prefetch = recorded
    with rt.distributed.open() as store:
        fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.2} if rule == "fused" else None
        ours = (rt.EmbeddingBagCollectionSharder if pools else rt.EmbeddingCollectionSharder)(
            store, tables, fused_params=fused
        )
        for sharder in (
            ours,
            (EmbeddingBagCollectionSharder if pools else EmbeddingCollectionSharder)(fused),
        ):
            model = Model(pools=pools, device=torch.device("meta"))
            if rule == "in backward":
                _apply_optimizer_in_backward(
                    torchrec.optim.RowWiseAdagrad, model.sparse.parameters(), {"lr": 0.1}
                )
            model = parallel(model, sharder)
            load_first_rows(model)
            dense = keyed(in_backward_optimizer_filter(model.named_parameters()))
            optimizer = CombinedOptimizer([model.fused_optimizer, dense])
            losses = losses_of(model, optimizer, rank, pipelined)
            operators.prefetch = prefetch
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            for group in optimizer.param_groups:
                group["lr"] /= 2
            model.load_state_dict(model.state_dict())
            optimizer.load_state_dict(optimizer.state_dict())
            results.append(losses + losses_of(model, optimizer, rank))
        assert store.tables() == sorted(tables or TABLES)
    assert_close(*results, atol=1e-5, rtol=1e-5)
    return hints


@pytest.mark.parametrize(
    ("tables", "pools", "pipelined", "rule"),
    [
        (["item"], True, True, "in backward"),
        (None, True, True, "fused"),
        (["user", "tag"], True, False, "default"),
        (["item"], False, True, "default"),
    ],
)
def test_a_sharder_takes_over_tables_beside_torchrecs(ranks, tables, pools, pipelined, rule):
    for hints in ranks(sharded, tables, pools, pipelined, rule):
        assert bool(hints) == pipelined
        # The rows of the last batch were asked for before the step that comes before it.
        assert not pipelined or max(steps for _, steps in hints) == 4


def planning_and_loading(rank, path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    huge = Model(rows=10**13, device=torch.device("meta"))
    DistributedModelParallel(huge, sharders=[rt.EmbeddingBagCollectionSharder()])
    DistributedModelParallel(nn.ModuleList([Model(rt, rows=10**13), Model(device=torch.device("meta"))]))
    with pytest.raises(ValueError, match=r"no tables \['users'\]"):
        DistributedModelParallel(Model(), sharders=[rt.EmbeddingBagCollectionSharder(tables=["users"])])
    with pytest.raises(ValueError, match="optimizer="):
        sharder = rt.EmbeddingBagCollectionSharder(fused_params={"optimizer": EmbOptimType.LAMB})
        DistributedModelParallel(Model(), sharders=[sharder])
    with recore.open(path / "one") as one, recore.open(path / "other") as other:
        saved = rt.state_dict(DistributedModelParallel(Model(rt, store=one)), "saved")
        with pytest.raises(RuntimeError, match="does not have the checkpoint"):
            DistributedModelParallel(Model(rt, store=other)).load_state_dict(saved)


def test_tables_take_none_of_the_planners_memory_and_mistakes_are_errors(ranks, tmp_path):
    ranks(planning_and_loading, tmp_path, size=1)
