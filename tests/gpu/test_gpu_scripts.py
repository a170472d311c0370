"""What scripts do to a model on a GPU, with recore's layers in place of PyTorch's."""

import copy
import io

import pytest
import recore.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

SIZE, WIDTH = 50, 16
IDS = torch.arange(2 * SIZE).remainder(SIZE).view(-1, 4)


class Model(nn.Module):
    def __init__(self, layers, cache=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.dense, rows = nn.Linear(WIDTH, 1), torch.randn(2, SIZE, WIDTH)
        shared = {"freeze": False} if layers is nn else {"freeze": False, "cache": cache}
        self.bag = layers.EmbeddingBag.from_pretrained(rows[0], **shared, **options)
        self.embedding = layers.Embedding.from_pretrained(rows[1], padding_idx=3, **shared)

    def forward(self, ids):
        return self.dense(self.bag(ids) * self.embedding(ids).sum(1))


def train(model, run=None, batches=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for ids in batches or [IDS] * 3:
        optimizer.zero_grad()
        losses.append((model if run is None else run)(ids.cuda(non_blocking=True)).float().square().mean())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def autocast(model):
    return train(model, torch.autocast("cuda", torch.bfloat16)(model.forward))


def reloaded(model):
    train(model)
    torch.save(model.state_dict(), file := io.BytesIO())
    train(model)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cuda"))
    return train(model)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return train(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def edited(model):
    with torch.no_grad():
        model.bag.weight[IDS[0].cuda()] = torch.ones(4, WIDTH, device="cuda")
        model.embedding.weight.copy_(torch.arange(SIZE, device="cuda")[:, None] / SIZE)
        model.bag.weight.mul_(torch.tensor(0.5, device="cuda"))
    return train(model), model.bag.weight[2] + 0, torch.ones(WIDTH, device="cuda") @ model.bag.weight.T


def there_and_back(model):
    return train(model), model.cpu()(IDS).detach(), train(model.cuda())


def by_default(model):
    with torch.device("cuda"):
        return train(model)


def fully_sharded(model):
    fully_shard(model)
    return train(model)


SCRIPTS = {
    "plain": train,
    "autocast": autocast,
    "bfloat16": lambda model: model.bfloat16()(IDS.cuda()).detach(),
    "inference": lambda model: torch.inference_mode()(model)(IDS.cuda()),
    "inductor": lambda model: train(model, torch.compile(model)),
    "cuda graphs": lambda model: train(model, torch.compile(model, mode="reduce-overhead"), [IDS] * 6),
    "exported": lambda model: torch.export.export(model, (IDS.cuda(),)).module()(IDS.flip(0).cuda()).detach(),
    "recomputed": lambda model: train(model, lambda ids: checkpoint(model, ids, use_reentrant=False)),
    "copied": lambda model: train(copy.deepcopy(model)),
    "reloaded": reloaded,
    "pickled": pickled,
    "edited": edited,
    "there and back": there_and_back,
    "by default": by_default,
    "forked loader": lambda model: train(model, None, DataLoader(IDS, 25, num_workers=2, pin_memory=True)),
    "ddp": lambda model: train(DistributedDataParallel(model, device_ids=[0])),
    "data parallel": lambda model: train(nn.DataParallel(model)),
    "fully sharded": fully_sharded,
}


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("cache", [None, "1MiB"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_what_it_did(script, cache):
    torch.compiler.reset()
    ours, theirs = (SCRIPTS[script](Model(layers, cache).cuda()) for layers in (recore.torch, nn))
    tolerance = 3e-2 if script in ("autocast", "bfloat16") else 1e-4
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("options", [{"mode": "max"}, {"max_norm": 1.0}, {"padding_idx": 2}], ids=str)
def test_a_bags_options_work(options):
    ours, theirs = (train(Model(layers, **options).cuda()) for layers in (recore.torch, nn))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
def test_a_layer_is_made_on_the_gpu(layer):
    with torch.device("cuda"):
        made = [getattr(recore.torch, layer)(SIZE, WIDTH)]
    made.append(getattr(recore.torch, layer)(SIZE, WIDTH, device="cuda"))
    for module in made:
        nn.init.uniform_(module.weight, 1, 2)
        rows = module(IDS.cuda())
        assert module.weight.is_cuda and rows.is_cuda and rows.min() >= 1 and rows.max() <= 2


@pytest.mark.parametrize(("ids_on", "weights_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_weights_get_their_gradient_on_their_own_device(ids_on, weights_on):
    grads = []
    for layers, (first, second) in ((recore.torch, (ids_on, weights_on)), (nn, ("cpu", "cpu"))):
        weights = torch.ones(IDS.shape, device=second, requires_grad=True)
        Model(layers, mode="sum").bag(IDS.to(first), per_sample_weights=weights).sum().backward()
        grads.append(weights.grad.cpu())
    torch.testing.assert_close(*grads)
