"""DDP, FSDP2, Lightning, Accelerate and distributed checkpoints, beside the same model on stock layers."""

import copy

import pytest
import recore
import recore.torch as rt
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from twins import ALL, ROWS, WIDTH

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Model(nn.Module):
    """On `store` if it is given, and else on PyTorch's layers."""

    def __init__(self, store=None, has_dense=True):
        super().__init__()
        layers, options = (
            (nn, lambda name: {}) if store is None else (rt, lambda name: {"store": store, "name": name})
        )
        self.user = layers.Embedding(ROWS, WIDTH, **options("user"))
        self.item = layers.EmbeddingBag(ROWS, WIDTH, **options("item"))
        torch.manual_seed(0)
        self.top = nn.Linear(WIDTH, 2) if has_dense else nn.Identity()
        if store is None or store.path is None or not len(self.user.table):
            for layer in (self.user, self.item):
                layer.weight.data.copy_(torch.randn(ROWS, WIDTH))

    def forward(self, ids):
        return (self.top(self.user(ids[:, 0]) * self.item(ids[:, 1:])) - 1).square().mean()


def batch(step, rank):
    return torch.randint(ROWS, (4, 3), generator=torch.Generator().manual_seed(10 * step + rank))


def adagrad(model):
    return optim.Adagrad(model.parameters(), 0.3, eps=0.01)


def train(model, optimizer, rank, steps=range(5), clip=lambda parameters: None):
    results = []
    for step in steps:
        optimizer.zero_grad()
        (loss := model(batch(step, rank))).backward()
        norm = clip(model.parameters())
        optimizer.step()
        results.append((loss.item(), norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
    return results


def compared(rank, script, *arguments):
    with rt.distributed.open() as store:
        ours, theirs = (script(rank, home, *arguments) for home in (store, None))
        assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
        assert all(store.table(name).steps for name in store.tables())


CLIPS = {
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1),
    "one by one": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1, foreach=False),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 0.02),
}


def under_ddp(rank, store, clip, has_dense):
    model = DDP(Model(store, has_dense))
    return train(model, adagrad(model), rank, clip=CLIPS[clip]), model.module.user(ALL)


@pytest.mark.parametrize(("clip", "has_dense"), [("norm", True), ("value", True), ("norm", False)])
def test_ddp(ranks, clip, has_dense):
    ranks(compared, under_ddp, clip, has_dense)


def averaged_by_hand(rank, store):
    def average(parameters):
        for parameter in parameters:
            dist.all_reduce(parameter.grad.data)
            parameter.grad.data /= 2

    model = Model(store)
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    return train(model, optim.SGD(model.parameters(), 0.5), rank, clip=average)


def test_collectives_on_a_table(ranks):
    ranks(compared, averaged_by_hand)


def with_uneven_inputs(rank, store, clip, has_dense, first_to_end):
    model = DDP(Model(store, has_dense))
    optimizer = optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        with model.join():
            steps = range(2 if rank == first_to_end else 5)
            results = train(model, optimizer, rank, steps, CLIPS[clip])
        optimizer.param_groups[0]["lr"] /= 2
    return results, model.module.user(ALL), model.module.item(ALL[:, None])


@pytest.mark.parametrize("arguments", [("norm", True, 0), ("value", True, 0), ("norm", False, 1)], ids=str)
def test_ddps_join(ranks, arguments):
    ranks(compared, with_uneven_inputs, *arguments)


def adam_on_a_default_layer(rank):
    with rt.distributed.open() as store:
        torch.manual_seed(rank)
        layer, alone = rt.Embedding(WIDTH, store=store), nn.Embedding(ROWS, WIDTH, sparse=True)
        nn.init.normal_(layer.weight, std=0.1)
        model = DDP(layer)
        alone.weight.data.copy_(layer(ALL))
        optimizers = [optim.Adam(model.parameters()), optim.SparseAdam(alone.parameters())]
        for step in range(5):
            model(batch(step, rank)).square().mean().backward()
            alone(torch.cat([batch(step, 0), batch(step, 1)])).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        assert_close(layer(ALL), alone(ALL))


def test_ranks_with_different_seeds_train_one_table_as_sparse_adam(ranks):
    ranks(adam_on_a_default_layer)


def sharded(model, **options):
    options["mesh"] = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.top, **options)
    return fully_shard(model, **options)


def under_fsdp(rank, store, clip, way):
    model = Model(store)
    options = {"ignored_params": {model.user.weight, model.item.weight}} if store and way == "ignored" else {}
    tables = [rt.Optimizer(model)] if store and way == "recore's first" else []
    optimizer = adagrad(sharded(model, **options))
    for table_optimizer in tables:
        optimizer.register_step_post_hook(lambda *_, it=table_optimizer: it.step())
    return train(model, optimizer, rank, clip=CLIPS[clip])


@pytest.mark.parametrize(
    ("clip", "way"), [("norm", "plain"), ("one by one", "ignored"), ("norm", "recore's first")]
)
def test_fsdp(ranks, clip, way):
    ranks(compared, under_fsdp, clip, way)


def in_mixed_precision(rank, store):
    model = sharded(Model(store), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return train(model, adagrad(model), rank, range(1))


def test_fsdps_mixed_precision(ranks):
    ranks(compared, in_mixed_precision)


def embedded(rank, wrap):
    rt.distributed.open().close()  # It leaves a process group.
    wrap = {"ddp": DDP, "fsdp": sharded}[wrap]
    with pytest.raises(ValueError, match="store=store"):
        wrap(Model(recore.open()))
    torch.manual_seed(rank)
    model = Model(recore.open())
    if rank == 0:
        model.user.table.write([2**50], [[7] * WIDTH])
    model.user.requires_grad_(False), model.item.requires_grad_(False)
    wrapped, rows = wrap(model), model.user(torch.tensor([2**50, 2**51])).tolist()
    model.user.requires_grad_()
    with pytest.raises(ValueError, match="store=store"):
        wrapped(batch(0, rank)).backward()
    return rows


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_an_embedded_table_must_be_frozen_and_is_then_rank_0s(ranks, wrap):
    first, second = ranks(embedded, wrap)
    assert first == second and first[0] == [7] * WIDTH


def under_lightning(rank, store, path):
    import lightning
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(store)

        def training_step(self, ids):
            return self.model(ids)

        def configure_optimizers(self):
            optimizer = adagrad(self)
            return [optimizer], [
                {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}
            ]

    def fit(epochs, **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            gradient_clip_val=0.1,
            accumulate_grad_batches=2,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            plugins=TorchElasticEnvironment(),
        )
        loader = torch.utils.data.DataLoader([batch(step, 0) for step in range(12)], batch_size=None)
        trainer.fit(task := Task(), loader, **options)
        return trainer, task

    file = path / f"{store is None}.ckpt"
    fit(1)[0].save_checkpoint(file)
    if store is not None:
        store.table("user").clear(), store.table("item").clear()
    return fit(2, ckpt_path=file)[1].model(batch(9, 0))


def test_lightning(ranks, tmp_path):
    ranks(compared, under_lightning, tmp_path)


def under_accelerate(rank, store, path):
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Model(store)
    optimizer = adagrad(model)
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    )
    assert isinstance(model, DDP)
    for step in range(12):
        if step == 4:
            accelerator.save_state(path / str(store is None))
            accelerator.wait_for_everyone()
        if step == 8:
            accelerator.load_state(path / str(store is None))
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(batch(step, rank)))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return loss


def test_accelerate(ranks, tmp_path):
    ranks(compared, under_accelerate, tmp_path)


class State(dcp.stateful.Stateful):
    """As in PyTorch's tutorial."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return dict(
            zip(("model", "optimizer"), helpers.get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, saved):
        helpers.set_state_dict(
            self.model, self.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )


def through_a_checkpoint(rank, store, path, wrap, resumes):
    model = {"ddp": DDP, "fsdp": sharded}[wrap](Model(store))
    state, path = State(model, optim.AdamW(model.parameters(), 0.1)), path / str(store is None)
    if resumes:
        dcp.load({"state": state}, checkpoint_id=path)
    losses = []
    for step in range(3):
        state.optimizer.zero_grad()
        (loss := model(torch.stack([ALL, ALL.roll(rank), ALL.roll(step)], dim=1))).backward()
        state.optimizer.step()
        losses.append(loss.item())
    if not resumes:
        dcp.save({"state": state}, checkpoint_id=path)
    return losses


@pytest.mark.parametrize(("wrap", "size"), [("ddp", 3), ("fsdp", 1)])
def test_a_distributed_checkpoint_loads_onto_another_number_of_ranks(ranks, tmp_path, wrap, size):
    ranks(compared, through_a_checkpoint, tmp_path, wrap, False)
    ranks(compared, through_a_checkpoint, tmp_path, wrap, True, size=size)


def with_a_full_state_dict(rank, store):
    model = sharded(Model(store))
    options = helpers.StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    saved = copy.deepcopy(helpers.get_model_state_dict(model, options=options))
    first = train(model, optim.SGD(model.parameters(), 1), rank)
    names = list(saved)
    helpers.set_model_state_dict(model, saved, options=options)
    assert rank or list(saved) == names
    assert train(model, optim.SGD(model.parameters(), 1), rank) == first
    return first


def test_a_full_state_dict_from_rank_0(ranks):
    ranks(compared, with_a_full_state_dict)


def in_stages(rank, path):
    with rt.distributed.open() as store:
        frozen = rt.Embedding.from_pretrained(torch.full((ROWS, 1), float(rank)))
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "data"))["data"]
        fully_shard(nn.Sequential(frozen, nn.Linear(1, 1)), mesh=mesh)
        stage = rt.Embedding(WIDTH, store=store) if rank else nn.Linear(1, 1)
        dcp.save({str(rank): stage.state_dict()}, checkpoint_id=path)
    return frozen(ALL[0]).item()


def test_a_table_may_be_in_one_stage_of_a_pipeline(ranks, tmp_path):
    assert ranks(in_stages, tmp_path) == [0, 1]
    assert "1.rows" in dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata


class ByReference(dcp.stateful.Stateful):
    def __init__(self, model):
        self.state_dict = lambda: rt.state_dict(model, "latest")
        self.load_state_dict = model.load_state_dict


@pytest.mark.parametrize("template", ["copy", "helper", "reference", "stateful"])
@pytest.mark.parametrize("saved_as", ["copy", "reference", "stock"])
def test_a_table_that_grew_loads_its_saved_rows(tmp_path, saved_as, template):
    ids = torch.cat([ALL, torch.tensor([-5, 2**60])])
    with recore.open(tmp_path / "store", keep=1) as store:
        model = Model(store)
        train(model, optimizer := adagrad(model), 0)
        saved = {
            "copy": model.state_dict,
            "reference": ByReference(model).state_dict,
            "stock": Model().state_dict,
        }[saved_as]()
        dcp.save({"model": saved}, checkpoint_id=tmp_path / "saved")
        model.load_state_dict(saved)
        expected = model.user(ids)
        model.user(ids).sum().backward()
        optimizer.step()

        if template == "stateful":
            dcp.load({"model": ByReference(model)}, checkpoint_id=tmp_path / "saved")
        elif template == "reference" and saved_as != "reference":
            with pytest.raises(dcp.CheckpointException, match=r"model\.state_dict\(\)"):
                dcp.load({"model": rt.state_dict(model, "other")}, checkpoint_id=tmp_path / "saved")
            return
        else:
            make = {"copy": nn.Module.state_dict, "helper": helpers.get_model_state_dict}.get(template)
            state = {"model": make(model) if make else rt.state_dict(model, "other")}
            dcp.load(state, checkpoint_id=tmp_path / "saved")
            assert torch.equal(model.user(ids), expected)
            helpers.set_model_state_dict(model, state["model"])
        assert torch.equal(model.user(ids), expected)


def test_frozen_tables_can_be_left_out():
    model = Model(recore.open())
    model.user.requires_grad_(False)
    saved = helpers.get_model_state_dict(model, options=helpers.StateDictOptions(ignore_frozen_params=True))
    assert {name.split(".")[0] for name in saved} == {"item", "top"}
