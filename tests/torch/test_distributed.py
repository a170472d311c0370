"""One store for several ranks."""

import os
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import rank_job
import recore
import recore.torch as rt
import torch
import torch.distributed as dist
from rank_job import STEPS, Model, batch, contents, optimizers_of, train
from recore.torch.distributed._hosts import Host
from torch.nn.parallel import DistributedDataParallel as DDP


@pytest.fixture
def servers(tmp_path):
    with ExitStack() as stack:
        yield [stack.enter_context(recore.serve(path=tmp_path / f"server-{n}")).address for n in range(3)]


def assert_close(results, expected, tolerance=1e-5):
    for result in results:
        assert result.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_array_equal(result[name], results[0][name], err_msg=name)
            if value.dtype.kind == "f":
                np.testing.assert_allclose(result[name], value, rtol=0, atol=tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(result[name], value, err_msg=name)


def alone(steps, **options):
    return contents(train(Model(recore.open()), steps, **options))


# Training


def plain(rank, servers=None, in_backward=False):
    with rt.distributed.connect(servers) if servers else rt.distributed.open() as store:
        model = DDP(Model(store))
        return contents(train(model, range(STEPS), optimizers_of(model, in_backward=in_backward)))


@pytest.mark.parametrize("way", ["hosted", "standing", "in_backward"])
def test_two_ranks_match_one_process_on_the_joined_batch(ranks, servers, way):
    results = ranks(plain, servers if way == "standing" else None, way == "in_backward")
    assert_close(results, alone(range(STEPS)))


def uses(step, part):
    """Each table is missed by one rank and by both, and at times a rank uses none."""
    return [("user", "item"), ("user",), ("item",), ()][(step // 4**part + 1) % 4]


def clipped(model):
    norms = []

    def clip():
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())

    return {**contents(train(model, range(16), after_backward=clip, uses=uses)), "norms": np.array(norms)}


def clipped_rank(rank):
    with rt.distributed.open() as store:
        return clipped(DDP(Model(store)))


def test_clipping_takes_one_norm_even_if_a_rank_misses_tables(ranks):
    expected = clipped(Model(recore.open()))
    assert expected["norms"].min() > 0.3 and expected["user.steps"] == 12
    assert_close(ranks(clipped_rank), expected)


def accumulated(rank):
    with rt.distributed.open() as store:
        model = DDP(Model(store))
        optimizers = optimizers_of(model)
        for step in range(6):
            with nullcontext() if step % 2 else model.no_sync():
                (model(batch(step, rank)) - 1).square().mean().backward()
            for optimizer in optimizers if step % 2 else []:
                optimizer.step()
                optimizer.zero_grad()
        return contents(model)


def test_gradients_accumulate_under_no_sync(ranks):
    model = Model(recore.open())
    optimizers = optimizers_of(model)
    for step in range(0, 6, 2):
        (model(torch.cat([batch(step, 0), batch(step, 1)])) - 1).square().mean().backward()
        train(model, [step + 1], optimizers)
    assert_close(ranks(accumulated), contents(model))


def overflowing(rank):
    with rt.distributed.open() as store:
        model, scaler = DDP(Model(store)), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizers = optimizers_of(model)
        for step in range(4):
            loss = (model(batch(step, rank)) - 1).square().mean()
            scaler.scale(loss * float("inf") if (step, rank) == (2, 1) else loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 512

        (model(batch(0, rank)).sum() * (float("nan") if rank else 1)).backward()
        with pytest.raises(recore.NonFiniteError):
            optimizers[0].step()
        return contents(model)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    assert_close(ranks(overflowing), alone([0, 1, 3]))


def with_empty_bags(rank):
    with rt.distributed.open() as store:
        table = store.create_table("t", 3, recore.SGD(1.0), recore.Constant(1.0), exist_ok=True)
        bags, outputs = rt.EmbeddingBag(table, mode="sum"), []
        optimizer = rt.Optimizer(bags)
        for ids, offsets in [([], [0, 0]), ([], [])] if rank else [([1, 2, 3, 4, 5], [0, 3])] * 2:
            output = bags(torch.tensor(ids, dtype=torch.int64), torch.tensor(offsets, dtype=torch.int64))
            output.sum().backward()
            optimizer.step()
            outputs.append(output.detach().numpy())
        return outputs, table.read([1, 5, 6])[:, 0].tolist(), table.steps


def test_a_rank_may_have_empty_bags_or_none(ranks):
    (_, *first), (outputs, *second) = ranks(with_empty_bags)
    assert [output.shape for output in outputs] == [(2, 3), (0, 3)] and not outputs[0].any()
    assert first == second == [[0, 0, 1], 2]


def skewed_in_backward(rank):
    with rt.distributed.open() as store:
        module = rt.Embedding(store.create_table("t", 2, exist_ok=True))
        optimizer = rt.Optimizer(module, in_backward=True)
        with pytest.raises(Exception, match="ranks must make the same calls"):
            optimizer.step() if rank else module(torch.tensor([1])).sum().backward()
        return module.table.steps


def test_steps_in_backward_are_refused_if_a_rank_misses_one(ranks):
    assert ranks(skewed_in_backward) == [0, 0]


def unhurried(rank):
    with rt.distributed.open(mode="async") as store:
        module = rt.Embedding(store.create_table("t", 2, recore.SGD(1.0), recore.Zeros(), exist_ok=True))
        optimizer = rt.Optimizer(module)
        for _ in range(3 + 2 * rank):
            module(torch.tensor([7, rank])).sum().backward()
            optimizer.step()
        dist.barrier()
        return module.table.read([7, 0, 1])[:, 0].tolist(), module.table.steps


def test_async_ranks_take_a_step_each(ranks):
    assert ranks(unhurried) == [([-8, -3, -5], 8)] * 2


def wrapping_private_tables(rank):
    dist.init_process_group("gloo", init_method="env://")
    module = rt.Embedding(4)
    module.extra = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"each rank would train a copy.*store=store"):
        DDP(module)

    group = [dist.new_group([other]) for other in range(2)][rank]
    with rt.distributed.open(group=group, threads=1) as store:
        return store.servers


def test_a_store_may_be_for_one_group_and_ddp_refuses_embedded_tables(ranks):
    [first], [second] = ranks(wrapping_private_tables)
    assert first != second and first.startswith("127.0.0.1:")


# Saving


def saving_and_loading(rank, path):
    with rt.distributed.open(path, max_call="256KiB") as store:
        model = train(DDP(Model(store)), range(3))
        by_reference, by_copy, before = rt.state_dict(model, "three"), model.state_dict(), contents(model)
        assert [it.name for it in store.checkpoints()] == ["three"]
        dense = {name: value.clone() for name, value in by_copy.items() if "top" in name}
        results = []
        for saved in (by_reference, by_copy):
            train(model, range(3, 5))
            model(batch(9, rank)).sum().backward()  # The load must drop these gradients, on every rank.
            model.load_state_dict({**saved, **dense})
            assert_close([contents(model)], before, tolerance=0)
            model.module.top.zero_grad()
            results.append(contents(train(model, range(3, 6))))

        large, weight = rt.Embedding(store.create_table("large", 64, exist_ok=True)), torch.randn(5000, 64)
        large.load_state_dict({"weight": weight})
        assert torch.equal(large(torch.arange(5000)), weight)

        with pytest.raises(RuntimeError, match="lacks table 'large'"):
            model.load_state_dict(by_reference)
        with pytest.raises(
            recore.InvalidArgumentError, match=r"rank 0 is at .*state_dict.* rank 1 at an optim"
        ):
            optimizers_of(model)[0].step() if rank else rt.state_dict(model, "only rank 0")
        return results


def test_all_ranks_save_and_load_together(ranks, tmp_path):
    first, second = ranks(saving_and_loading, tmp_path)
    assert_close(first + second, alone(range(6)))


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_ends_as_an_unbroken_one(ranks, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--max-restarts=1", rank_job.__file__, tmp_path]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0 and done.stdout.count("Resuming at 20") == 2, done.stderr
    ends = [torch.load(tmp_path / f"end-{rank}.pt", weights_only=False) for rank in range(2)]
    assert_close(ends, ranks(plain)[0], tolerance=0)


def starting(rank, path):
    """Leaves a head that is later than the state dict."""
    with rt.distributed.open(path / "tables") as store:
        model = train(DDP(Model(store)), range(3))
        saved = rt.state_dict(model.module, "three")
        if rank == 0:
            torch.save(saved, path / "three.pt")
        train(model, range(3, 5))
    return True


def resuming(rank, path, checkpoint=None, kill=None):
    """Gives the warnings, the step count at the head, and the model three steps after its state dict."""
    if kill and rank == 0:
        setattr(*kill, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            store = rt.distributed.open(path / "tables", checkpoint=checkpoint)
        except recore.Error as error:
            return error
    model = Model(store)
    head = model.user.table.steps
    try:
        model.load_state_dict(torch.load(path / "three.pt"))
        result = contents(train(DDP(model), range(3, 6)))
    except RuntimeError as error:
        result = str(error)
    store.close(save=False)
    return [str(it.message) for it in warned], head, result


@pytest.fixture(scope="module")
def started(ranks, tmp_path_factory):
    path = tmp_path_factory.mktemp("started")
    assert all(ranks(starting, path))
    return path


@pytest.fixture
def run(started, tmp_path):
    return shutil.copytree(started, tmp_path / "run", symlinks=True)


def ending(rank, path, fails):
    global unclosed
    unclosed = rt.distributed.open(path)
    steps = unclosed.create_table("t", 1, exist_ok=True).steps
    torch.distributed.barrier()
    unclosed.table("t").update([rank], [[1]])
    torch.distributed.barrier()
    recore._exit._finish(ZeroDivisionError() if fails else None, is_abrupt=True)
    return steps


def test_ranks_that_never_close_save_their_shards_unless_they_fail(ranks, tmp_path):
    for fails, size, steps in [(False, 2, 0), (True, 2, 1), (False, 2, 1), (False, 3, 2)]:
        assert ranks(ending, tmp_path, fails, size=size) == [steps] * size


def sets(run):
    return sorted(int(path.name.split("-")[1]) for path in run.glob("tables/shards-*"))


def test_a_state_dict_outlives_resharding(ranks, run):
    expected = alone(range(6))
    for size, checkpoint, head in [(3, None, 5), (3, "three", 3), (1, "three", 3)]:
        results = ranks(resuming, run, checkpoint, size=size)
        assert [result[:2] for result in results] == [([], head)] * size and sets(run) == [size]
        assert_close([result[2] for result in results], expected)


def test_the_shards_can_be_joined_and_dealt_again(ranks, run, tmp_path):
    recore.reshard((run / "tables/current").iterdir(), tmp_path / "tables", "three")
    with recore.open(tmp_path / "tables") as store:
        model = Model(store)
        model.load_state_dict(torch.load(run / "three.pt"))
        assert_close([contents(model)], alone(range(3)))
    shutil.copy(run / "three.pt", tmp_path)
    warned, head, result = ranks(resuming, tmp_path)[0]
    assert "embedded store" in warned[0] and head == 3
    assert_close([result], alone(range(6)))


def test_a_crash_in_opening_leaves_what_was_in_use(ranks, run, tmp_path):
    dead, other, _ = ranks(resuming, run, "three", (Path, "replace"), size=3)
    assert dead is None and isinstance(other, recore.DisconnectedError) and sets(run) == [2, 3]
    assert ranks(resuming, run)[0][:2] == ([], 5) and sets(run) == [2]

    assert ranks(resuming, tmp_path, None, (Path, "replace"))[0] is None
    assert all(ranks(starting, tmp_path, size=1)) and sets(tmp_path) == [1]


def on_own_disk(rank, disks, body):
    return body(rank, disks[rank])


def test_disks_that_are_not_shared_need_the_same_placement(ranks, tmp_path):
    disks = [tmp_path / name for name in "abc"]
    assert all(ranks(on_own_disk, disks, starting))
    for order, words in [
        ("ba", "rank 0 sees no link"),
        ("ac", "rank 1 cannot see its shard"),
        ("a", "from 2 shards to 1 needs all their directories"),
    ]:
        errors = ranks(on_own_disk, [tmp_path / name for name in order], resuming, size=len(order))
        assert all(isinstance(error, recore.Error) and words in str(error) for error in errors), errors
    shutil.copy(disks[0] / "three.pt", disks[1])
    assert_close([ranks(on_own_disk, disks, resuming)[1][2]], alone(range(6)))


# Opening and closing


def failing(rank, path):
    with pytest.raises(recore.InvalidArgumentError, match="same calls"):
        rt.distributed.open(mode=["sync", "async", "sync"][rank])
    with pytest.raises(recore.InvalidArgumentError, match="memory"):
        rt.distributed.open(memory="lots" if rank == 1 else None)

    expected = pytest.raises(ZeroDivisionError if rank == 1 else recore.DisconnectedError)
    with expected, rt.distributed.open(path, transport="tcp", host="127.0.0.1") as store:
        store.create_table("lost", 2, exist_ok=True)
        with pytest.raises(recore.DeniedError):
            recore.connect(store.servers)  # The ranks made up a token, since they were given a host.
        dist.barrier()
        1 / (rank - 1)
    with rt.distributed.open(path) as store:
        return store.tables()


def with_a_token_file(rank, file):
    os.environ["RECORE_TOKEN_FILE"] = str(file)
    with rt.distributed.open(host="127.0.0.1") as store, recore.connect(store.servers) as other:
        return other.tables()


def test_ranks_take_the_token_in_the_environments_file(ranks, tmp_path):
    (tmp_path / "token").write_text("secret\n")
    assert ranks(with_a_token_file, tmp_path / "token") == [[], []]


def outstaying(rank, path):
    with rt.distributed.open(path) as store:
        store.create_table("lost", 2, exist_ok=True)
        store.close(save=False)
    group = dist.new_group([0])
    with rt.distributed.open(path, group=group) if rank == 0 else nullcontext() as store:
        tables = store and store.tables()
        dist.barrier()
        group = dist.new_group([1])
        if rank == 1:
            with pytest.raises(recore.LockedError, match="another job"):
                rt.distributed.open(path, group=group)
        dist.barrier()
    return tables


def test_a_directory_has_one_job_at_a_time_and_needs_no_checkpoint_to_change_size(ranks, tmp_path):
    assert ranks(outstaying, tmp_path / "tables") == [[], None] and sets(tmp_path) == [1]


def waiting_alone(rank):
    store = rt.distributed.open()
    if rank == 0:
        store._rank_group._timeout = timedelta(seconds=0.2)  # Opening would be flaky with so short a one.
        with pytest.raises(recore.DeadlineError, match="every rank must come to close"):
            store.close()
    dist.barrier()
    with pytest.raises(recore.DisconnectedError):
        store.close()
    return True


def test_a_call_that_only_one_rank_makes_times_out(ranks):
    assert all(ranks(waiting_alone))


def test_one_ranks_error_reaches_all_and_saves_nothing(ranks, tmp_path):
    assert ranks(failing, tmp_path, size=3) == [[], [], []]


def test_hosts_choose_their_addresses_and_threads():
    one, pinned, far = (
        Host("a", 1, {0, 1, 2, 3}, None),
        Host("a", 1, {4}, None),
        Host("b", 1, {0}, "192.0.2.7"),
    )
    assert [host.threads([one, one, pinned, far]) for host in (one, pinned, far)] == [2, 1, 1]
    assert (
        one.reachable_at([one, pinned]) == ""
        and far.reachable_at([one, far._replace(address=None)]) == far.address
    )
    with pytest.raises(recore.InvalidArgumentError, match="give host="):
        one.reachable_at([one, one._replace(network=2)])
