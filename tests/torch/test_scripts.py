"""Scripts drawn at random do the same on recore's layers as on PyTorch's."""

import io
import random
from functools import partial

import pytest
import recore.torch as rt
import torch
import torchrec
from torch import nn, optim
from torch.optim import lr_scheduler
from twins import ALL, ROWS, WIDTH, both

STEPS = 8

#: Each with whether it leaves alone the rows whose gradient is zero. If not, every step names every row.
OPTIMIZERS = [
    (partial(optim.SGD, lr=0.1), True),
    (partial(optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.1), False),
    (partial(optim.SGD, lr=0.05, momentum=0.8, nesterov=True), False),
    (partial(optim.Adagrad, lr=0.1, lr_decay=0.1, eps=1e-3), True),
    (partial(optim.Adam, lr=0.05, eps=1e-3, amsgrad=True), False),
    (partial(optim.AdamW, lr=0.05, eps=1e-3), False),
    (partial(optim.SparseAdam, lr=0.05, eps=1e-3), True),
    (partial(optim.RMSprop, lr=0.01, eps=1e-3, momentum=0.5), False),
    (partial(torchrec.optim.RowWiseAdagrad, lr=0.1, eps=1e-3), True),
]
SCHEDULES = [
    partial(lr_scheduler.ConstantLR, factor=1),
    partial(lr_scheduler.StepLR, step_size=3, gamma=0.3),
    partial(lr_scheduler.LinearLR, start_factor=0.1),
    partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
    partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS + 1, cycle_momentum=False),
]
CLIPPINGS = [
    lambda parameters: None,
    partial(nn.utils.clip_grad_norm_, max_norm=0.5),
    partial(nn.utils.clip_grad_norm_, max_norm=0.2, norm_type=float("inf")),
    partial(nn.utils.clip_grad_value_, clip_value=0.05),
]


class Model(nn.Module):
    def __init__(self, layers, kind, options):
        super().__init__()
        self.table = getattr(layers, kind)(ROWS, WIDTH, **options)
        self.head = nn.Linear(WIDTH, 2, bias=False)

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


@pytest.mark.parametrize("seed", range(120))
def test_a_drawn_script(seed):
    draw = random.Random(seed).choice
    (make, is_lazy), schedule = draw(OPTIMIZERS), draw(SCHEDULES)
    is_sparse = make.func is optim.SparseAdam
    kind, options = draw([("Embedding", {}), *(("EmbeddingBag", {"mode": it}) for it in ("sum", "mean"))])
    options["sparse"] = is_sparse
    if is_lazy:
        options |= draw([{}, {"padding_idx": 3}, {"max_norm": 1.5}])
    clip = CLIPPINGS[0] if is_sparse else draw(CLIPPINGS)
    passes, scales, set_to_none, resume_at = (
        draw([1, 1, 3]),
        draw([False, True]),
        draw([False, True]),
        draw(range(STEPS)),
    )
    resumes_whole = draw([False, True])

    def start(model):
        optimizer = make((model.table if is_sparse else model).parameters())
        return model, optimizer, schedule(optimizer), torch.amp.GradScaler("cpu", 256, enabled=scales)

    def script(model):
        parts, losses, data = start(model), [], torch.Generator().manual_seed(seed)
        for step in range(STEPS):
            if step == resume_at:
                file = io.BytesIO()
                torch.save([it.state_dict() for it in parts], file)
                layers = nn if type(model.table).__module__.startswith("torch") else rt
                parts = start(Model(layers, kind, options) if resumes_whole else parts[0])
                for part, saved in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
                    part.load_state_dict(saved)
            trained, optimizer, scheduler, scaler = parts
            trained.zero_grad(set_to_none)
            for _ in range(passes):
                ids = torch.randint(ROWS, (6,), generator=data)
                losses.append(
                    (trained((ids if is_lazy else torch.cat([ids, ALL])).view(-1, 2)) - 1).square().mean()
                )
                scaler.scale(losses[-1]).backward()
            scaler.unscale_(optimizer)
            clip(trained.parameters())
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return losses, parts[0].table.weight.detach().clone()

    both(partial(Model, kind=kind, options=options), script, atol=2e-5, rtol=1e-4)
