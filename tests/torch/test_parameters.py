"""A table does what a parameter, its gradient and its state dict do, or says what to write."""

import copy
import io
import pickle

import numpy as np
import pytest
import recore
import recore.torch as rt
import torch
import torch.multiprocessing as mp
from torch import nn, optim
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils
from torch.testing import assert_close
from twins import ALL, ROWS, WIDTH, assert_twins_close, both, tower, train

SOME, FAR = torch.tensor([1, 2, 2, 7]), torch.arange(2000) * 2**40 + 99


MODULES = {
    "F": nn.functional,
    "np": np,
    "copy": copy,
    "pickle": pickle,
    "parametrize": parametrize,
    "prune": prune,
}


def cases(*sources):
    """Each is a line of a script, in which `w` is the weight and `m` the model."""
    return pytest.mark.parametrize("line", sources)


def run(line, model):
    names = {**globals(), **MODULES, "m": model, "w": model[0].weight}
    try:
        return eval(line, names)
    except SyntaxError:
        return exec(line, names)


def plain(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


@cases(
    "w.shape, w.dim(), w.numel(), len(w), w.is_leaf, w.requires_grad, isinstance(w, nn.Parameter)",
    "m[0].num_embeddings, m[0].embedding_dim, isinstance(m[0], nn.Embedding)",
    "w.detach().numpy().copy(), np.asarray(w.data).copy(), w.tolist(), w.data.cpu().clone()",
    "w[3], w[-1], w[SOME], w[[1, -2]], w[2:5], w[::5, 1], w[3, 2]",
    "w[SOME, 1:], w[ALL > 8], w[SOME, SOME % 4]",
    "w.data[3], w.data[3][1].item(), w.T, w.view(-1)[5:9], w.norm(dim=1), list(w.detach())[4]",
    "torch.cat([w, w]), w.half(), w.topk(2).indices, F.normalize(w), torch.zeros_like(w), w.new_ones(2)",
    "nn.utils.parameters_to_vector(m.parameters()), F.embedding(SOME, w), w.index_select(0, SOME)",
    "copy.deepcopy(w.data), pickle.loads(pickle.dumps(w.detach()))",
)
def test_reading(line):
    both(tower, lambda model: [plain(it) for it in run(line, model)])


@cases(
    "w.data.copy_(torch.randn(ROWS, WIDTH))",
    "w.data = torch.randn(ROWS, WIDTH)",
    "w.data[3].zero_()",
    "nn.init.constant_(w[0], 0); w[1].data.copy_(torch.ones(WIDTH))",
    "w[5].detach().zero_(); nn.init.ones_(w[6, 1:])",
    "w.data[3] = 1; w.data[SOME[:2]] = torch.randn(2, WIDTH); w.data[-1, 2] = 7; w.data[ALL > 9] = 0",
    "w.data[2:5].normal_(); w.data[:, 1] *= 2; w.data.T[0].fill_(3); w.data[[0, 4]] += 1",
    "w.data *= 0.5; w.data.sub_(1).div_(-3); w.data.add_(2, alpha=2)",
    "w.data.clamp_(-0.1, 0.1)",
    "w.data = F.normalize(w.data)",
    "old, row = w.data, w.data[2]; w.data = torch.zeros(ROWS, WIDTH); w.data = old + row",
    "nn.init.orthogonal_(w)",
    "nn.init.constant_(w, 2)",
    "nn.init.zeros_(w)",
    "torch._foreach_mul_([p.data for p in m.parameters()], 0.9)",
    "nn.utils.vector_to_parameters(torch.randn(ROWS * WIDTH + WIDTH + 1), m.parameters())",
    "with torch.no_grad(): m[0].weight -= 0.1 * w.grad",
    "with torch.no_grad(): torch.mul(w, 2, out=w)",
)
def test_a_change_in_place_reaches_the_rows_and_training_goes_on(line):
    def script(model):
        train(model, optimizer := optim.SGD(model.parameters(), 0.1))
        run(line, model)
        train(model, optimizer)

    both(tower, script)


def test_setting_some_rows_keeps_their_optimizer_state():
    def script(model):
        train(model, optimizer := optim.AdamW(model.parameters(), 0.1))
        model[0].weight.data[:5].clamp_(-0.1, 0.1)
        model[0].weight.data.mul_(0.5)
        train(model, optimizer)

    both(tower, script)


@cases(
    "w.square().sum()",
    "sum(p.norm() for p in m.parameters())",
    "w[SOME].square().sum() + w[3].sum() + w[4:6].abs().sum()",
    "F.cross_entropy(m[0](SOME) @ w.T, SOME)",
    "F.embedding(SOME, w, padding_idx=2).square().sum()",
)
def test_gradients_flow_through_the_weight(line):
    def script(model):
        optimizer = optim.Adagrad(model.parameters(), 0.1, eps=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (model(SOME).sum() + run(line, model)).backward()
            optimizer.step()

    both(tower, script)


def test_a_head_or_another_layer_can_be_tied_to_it():
    def build(layers):
        model = nn.Sequential(layers.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, ROWS))
        model[1].weight = model[0].weight
        model[1].other = layers.Embedding(ROWS, WIDTH)
        model[1].other.weight = model[0].weight
        return model

    def script(model):
        model.double().float()
        train(model, optim.AdamW(model.parameters(), 0.1))
        torch.save(model.state_dict(), file := io.BytesIO())
        train(model, optim.SGD(model.parameters(), 0.1))
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return model[1].other(ALL), model[1].weight is model[0].weight

    both(build, script)


@pytest.mark.parametrize("size", [(), (ROWS,)])
@pytest.mark.parametrize(
    ("line", "mean", "std"),
    [
        ("nn.init.normal_(w, std=0.01)", 0, 0.01),
        ("w.data.normal_(mean=1, std=2)", 1, 2),
        ("for p in m.parameters(): nn.init.uniform_(p, -3, 3)", 0, 3**0.5),
        ("w.data.uniform_().sub_(0.5).mul_(6)", 0, 3**0.5),
        ("nn.init.kaiming_normal_(w)", 0, (2 / WIDTH) ** 0.5),
        ("nn.init.kaiming_uniform_(w)", 0, (2 / WIDTH) ** 0.5),
        ("nn.init.ones_(w); m[0].reset_parameters()", 0, 1),
    ],
)
def test_initialization_sets_the_initial_rows_of_all_ids(size, line, mean, std):
    model = nn.Sequential(rt.Embedding(*size, WIDTH))
    train(model, optim.SGD(model.parameters(), 1))
    run(line, model)
    rows = model(FAR)
    assert len(model[0].table) == 0
    assert (rows.mean().item(), rows.std().item()) == pytest.approx((mean, std), abs=0.05 * std)


def test_xavier_uses_the_size_and_truncation_holds():
    layer = rt.Embedding(996, WIDTH)
    nn.init.xavier_uniform_(layer.weight)
    assert layer(FAR).max().item() == pytest.approx((6 / 1000) ** 0.5, rel=0.01)
    nn.init.trunc_normal_(layer.weight, a=-1, b=1)
    assert 0.9 < layer(torch.arange(996)).abs().max() <= 1


def test_a_constructors_initialization_never_wipes_a_store(tmp_path):
    def build(store):
        layer = rt.Embedding(ROWS, WIDTH, padding_idx=0, store=store, name="t")
        nn.init.normal_(layer.weight, std=0.1)
        layer.weight.data[0].zero_()
        return layer

    with recore.open(tmp_path) as store:
        train(layer := build(store), optim.Adam(layer.parameters()))
        ids = torch.cat([ALL, FAR])
        trained = layer(ids)
        assert torch.equal(build(store)(ids), trained)
    for options in ({"read_only": True}, {}):
        with recore.open(tmp_path, **options) as store:
            layer = build(store)
            with pytest.raises(ValueError, match="if not len"):
                layer.weight.data.copy_(torch.ones(ROWS, WIDTH))
            assert torch.equal(layer(ids), trained)
            with pytest.raises(ValueError, match="name="):
                rt.Embedding(ROWS, WIDTH, store=store)


def test_a_bare_table_takes_its_layers_initializer_and_learns(store):
    user, item = (rt.Embedding(store.create_table(name, 4, recore.Adam(0.1))) for name in ("user", "item"))
    optimizer = rt.Optimizer([user.weight, item.weight])
    for _ in range(200):
        (loss := ((user(ALL) * item(ALL)).sum(1) - 1).square().mean()).backward()
        optimizer.step()
    assert loss < 0.01
    filled = store.create_table("filled", 1)
    filled.write([0], [[1]])
    assert rt.Embedding(filled)(ALL[:2]).tolist() == [[1], [0]]
    assert not rt.Embedding(store.create_table("zeros", 1, init=recore.Zeros()))(ALL).any()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("m[0].weight = nn.Parameter(torch.ones(ROWS, WIDTH))", "from_pretrained"),
        ("m[0].weight = nn.Linear(WIDTH, ROWS).weight", "other.weight = layer.weight"),
        ("w.data = torch.ones(ROWS + 1, WIDTH)", "table.write"),
        ("nn.Parameter(w.data)", "clone"),
        ("w.register_hook(print)", "register_post_accumulate_grad_hook"),
        ("torch.autograd.grad(m(ALL).sum(), list(m.parameters()), allow_unused=True)", "read .grad"),
        ("parametrize.register_parametrization(m[0], 'weight', nn.Tanh()); m(ALL)", "layer's output"),
        ("prune.identity(m[0], 'weight'); m(ALL)", "layer's output"),
        ("torch.func.functional_call(m, {'0.weight': torch.ones(ROWS, WIDTH)}, ALL)", "only another table"),
        ("w.detach().numpy()[0] = 1", "read-only"),
        ("m(np.arange(3))", "torch.as_tensor"),
        ("for v in m.state_dict().values(): v.copy_(v)", "AveragedModel"),
        ("m.state_dict()['0.rows'].data *= 2", "clone"),
    ],
)
def test_what_cannot_be_done_says_what_to_write(line, advice):
    with pytest.raises(ValueError, match=advice):
        run(line, tower(rt))


@pytest.mark.parametrize("size", [(), (ROWS,)])
@cases(
    "torch.ones(WIDTH) @ w.T",
    "F.linear(torch.ones(WIDTH), w)",
    "nn.init.orthogonal_(w)",
    "w.data.clamp_(0, 1)",
    "w.data.numpy()",
    "swa_utils.AveragedModel(m).update_parameters(m)",
    "torch.cat([p.grad.flatten() for p in m.parameters()])",
    "w.grad.add_(1)",
    "with torch.no_grad(): w -= w.grad",
)
def test_a_table_that_is_no_matrix_refuses_what_needs_one(size, line):
    model = nn.Sequential(rt.Embedding(*size, WIDTH))
    train(model, optim.SGD(model.parameters(), 1), ids=FAR)
    with pytest.raises(ValueError, match="num_embeddings above all ids"):
        run(line, model)


@cases(
    "nn.utils.clip_grad_norm_(m.parameters(), 0.1, foreach=False)",
    "nn.utils.clip_grad_value_(m.parameters(), 0.1)",
    "nn.utils.clip_grad_value_(m.parameters(), 0.1, foreach=False)",
    "w.grad.square().sum() + w.grad.abs().max() + w.grad.data.norm(1) + torch.isfinite(w.grad).all()",
    "w.grad = w.grad / 2",
    "w.grad.data = w.grad.data.clamp(-0.1, 0.1)",
    "w.grad /= 3; w.grad.neg_()",
    "(w.square().sum() + torch.norm(w) + (w**2).sum()).backward()",
)
def test_with_no_size_the_rows_that_exist_stand_for_the_matrix(line):
    def script(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.cat([ALL, SOME])).square().sum().backward()
        result = run(line, model)
        optimizer.step()
        return result, model(ALL)

    theirs, ours = tower(nn), nn.Sequential(rt.Embedding(WIDTH), nn.Linear(WIDTH, 1))
    ours.load_state_dict(theirs.state_dict())
    assert_close(script(ours), script(theirs))


@cases(
    "w.grad.clone()",
    "torch.cat([p.grad.flatten() for p in m.parameters()])",
    "w.grad.mean() + w.grad.norm(dim=1) + w.grad[2].sum() + w.grad.norm(0)",
    "w.grad[2] = 0",
    "w.grad.add_(torch.randn(ROWS, WIDTH)).clone()",
    "w.grad.mul_((ALL > 1)[:, None]).clone()",
    "w.grad.clamp_(min=0.1).clone()",
    "w.grad = torch.ones(ROWS, WIDTH)",
    "w.grad = None",
    "del w.grad",
    "w.grad.zero_(); w.grad.detach_()",
    "m.zero_grad(False); m(ALL).sum().backward(inputs=[w])",
    "m.requires_grad_(False); m[1].requires_grad_(); m(ALL).sum().backward()",
)
def test_the_gradient_is_a_matrix_too(line):
    def script(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        assert model[0].weight.grad is None
        model(SOME).square().sum().backward()
        result = run(line, model)
        optimizer.step()
        return result

    both(tower, script)


@cases("w.grad += kept", "w.grad = kept", "kept.detach()", "kept.norm()")
def test_a_gradient_that_was_dropped_is_never_taken_for_the_next(line):
    (model := tower(rt))(ALL).sum().backward()
    kept = model[0].weight.grad.detach()
    model.zero_grad()
    model(ALL).sum().backward()
    with pytest.raises(ValueError, match=r"clone\(\) it"):
        exec(line, {"w": model[0].weight, "kept": kept})


def test_a_second_layer_leaves_a_new_table_open_to_initialization(store):
    layer = rt.Embedding.from_pretrained(torch.ones(ROWS, WIDTH), store=store)
    bags = rt.EmbeddingBag(layer.table)
    nn.init.zeros_(layer.weight)
    assert not bags(ALL[None]).any()


def test_clipping_by_value_keeps_the_counts_that_admission_needs():
    layer = rt.Embedding(1, admit_after=2)
    layer(SOME).sum().backward()
    nn.utils.clip_grad_value_(layer.parameters(), 0.5)
    optim.SGD(layer.parameters(), 1).step()
    assert (len(layer.table), 2 in layer.table) == (1, True)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_optimizer_can_step_from_a_hook(compiled):
    def script(model):
        optimizers = {it: optim.AdamW([it], 0.1) for it in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        for _ in range(3):
            (forward(ALL) * forward(ALL.flip(0))).sum().backward()

    both(tower, script)


@pytest.mark.parametrize(
    "options", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}], ids=["swa", "ema"]
)
def test_an_averaged_model_has_averaged_rows(options):
    def script(model):
        averaged, optimizer = swa_utils.AveragedModel(model, **options), optim.SGD(model.parameters(), 0.5)
        for _ in range(4):
            train(model, optimizer, 1, SOME)
            averaged.update_parameters(model)
        return averaged(ALL)

    both(tower, script)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_subclass_keeps_its_initialization_and_what_it_holds(kind):
    def build(layers):
        class Layer(getattr(layers, kind)):
            def __init__(self):
                super().__init__(ROWS, WIDTH)
                self.gain, self.child = nn.Parameter(torch.rand(1)), nn.Linear(1, 1)
                self.register_buffer("count", torch.rand(1))

            def reset_parameters(self):
                nn.init.constant_(self.weight, 3)

        return Layer()

    assert build(rt).weight[2].tolist() == [3] * WIDTH
    both(build, lambda layer: [layer.double().state_dict()[name] for name in ("gain", "count", "child.bias")])


def test_a_checkpoint_that_is_merged_into_a_state_dict_loads_whole_or_is_refused():
    model, dense, trained = tower(rt), tower(nn), tower(rt)
    model.load_state_dict(model.state_dict() | dense.state_dict())
    assert torch.equal(model(ALL), dense(ALL))
    own = model.state_dict()
    fitting = {name: it for name, it in trained.state_dict().items() if it.shape == own[name].shape}
    for saved in (fitting, own | fitting):
        with pytest.raises(RuntimeError, match="do not filter them by shape"):
            model.load_state_dict(saved, strict=False)


def test_a_changed_clone_of_a_state_dict_loads():
    ours, _ = both(tower, lambda model: None)
    saved, before = {name: it.clone() for name, it in ours.state_dict().items()}, ours[0](ALL)
    saved["0.rows"] *= 2
    ours.load_state_dict(saved)
    assert_close(ours[0](ALL), 2 * before)


def _predict_and_train(rank, model, expected, is_shared):
    assert torch.equal(model(ALL), expected)
    if is_shared:
        with pytest.raises(ValueError, match=r"recore\.serve"):
            model(ALL).sum().backward()
    else:
        train(model, optim.Adam(model.parameters()))


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_model_goes_to_another_process(is_shared):
    model = tower(rt)
    train(model, optim.Adam(model.parameters()))
    if is_shared:
        model.share_memory()
    mp.start_processes(_predict_and_train, (model, model(ALL).detach(), is_shared), start_method="forkserver")


def test_a_model_made_on_the_meta_device_or_in_another_dtype():
    with torch.device("meta"):
        model = tower(rt)
    model.to_empty(device="cpu")
    for layer in model:
        layer.reset_parameters()
    optimizer = optim.SGD(model.parameters(), 0.1)
    twin = tower(nn)
    twin.load_state_dict({name: it.detach().clone() for name, it in model.named_parameters()})
    for each, its_optimizer in ((model, optimizer), (twin, optim.SGD(twin.parameters(), 0.1))):
        train(each.double(), its_optimizer)
    assert_twins_close(model, twin, atol=1e-6, rtol=1e-6)
