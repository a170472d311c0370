"""What a job takes from its machine: a container's CPU quota, and which GPU a scaler is on."""

import math
from types import SimpleNamespace

import pytest
import recore
import recore.torch as rt
import torch
from recore.torch.distributed._hosts import Host, cpu_quota


def test_the_tightest_quota_above_a_process_counts(tmp_path):
    for name, text in {
        "pod/cpu.max": "800000 100000\n",
        "pod/rank/cpu.max": "max 100000\n",
        "cpu/cpu.cfs_quota_us": "250000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
        "cpu/free/cpu.cfs_quota_us": "-1\n",
        "cpu/free/cpu.cfs_period_us": "100000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota("0::/pod/rank\n", tmp_path) == 8
    assert cpu_quota("3:cpuset:/pod\n2:cpu,cpuacct:/free\n0::/\n", tmp_path) == 2.5
    assert cpu_quota("3:cpuset:/pod\n0::/other\n", tmp_path) == math.inf


def test_ranks_share_their_pods_quota(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(128)))
    monkeypatch.setattr("recore.torch.distributed._hosts.cpu_quota", lambda *_: 8)
    rank = Host.local()
    assert [rank.threads([rank] * size) for size in (1, 2, 16)] == [8, 4, 1]
    assert rank.threads([rank, rank._replace(kernel="another pod")]) == 8
    assert rank.threads([rank, rank._replace(cores={200})]) == 4


def test_unscaling_waits_for_the_scalers_gpu_when_another_is_current(monkeypatch):
    module = rt.Embedding(1, optimizer=recore.SGD(1), init=recore.Zeros())
    (module(torch.tensor([3])) * 1024).sum().backward()
    found_inf, inverse_scale = torch.zeros(()), torch.tensor(99.0)
    # GPU 1's copy of the scale lands only when its stream is awaited. GPU 2 has no context to wait in.
    waits = [lambda: None, lambda: inverse_scale.fill_(1 / 1024)]
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 3)
        patch.setattr(torch.cuda, "current_stream", lambda gpu=0: SimpleNamespace(synchronize=waits[gpu]))
        patch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda gpu: gpu < 2, raising=False)
        torch._amp_foreach_non_finite_check_and_unscale_([module.weight.grad], found_inf, inverse_scale)
    assert module.table.gradients()[1].tolist() == [[1]] and not found_inf


THREADS = """
import os, pathlib, signal, recore, torch
torch.set_num_threads({threads})
ids = torch.arange(100_000).view(-1, 1000)  # This starts PyTorch's threads.

def train():
    import recore.torch
    store = recore.open(threads=2)
    bag = recore.torch.EmbeddingBag(64, store=store, optimizer=recore.SGD(1), init=recore.Zeros())
    optimizer = recore.torch.Optimizer(bag)
    bag(ids).backward(torch.full((100, 64), -1000.0))
    optimizer.step()
    assert (bag.table.read(ids.flatten().numpy()) == 1).all()
    names = [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print("own" if "recore-0" in names else "lent", flush=True)

if {trains_first}:
    train()
if os.fork():
    os.wait()
    train()
else:
    signal.alarm(100)
    train()
    os._exit(0)
"""


@pytest.mark.parametrize(
    ("threads", "trains_first", "used"),
    [(2, True, "lent lent lent"), (2, False, "own lent"), (1, True, "own own own")],
)
def test_pytorchs_threads_do_the_work_and_no_child_hangs(python, threads, trains_first, used):
    done = python(THREADS.format(threads=threads, trains_first=trains_first))
    assert done.stdout.split() == used.split(), done.stderr


SUBNORMAL = """
import numpy as np, recore, recore.torch, torch
torch.set_num_threads({})
table, ids = recore.open(threads=2).create_table("t", 64), torch.arange(200_000)
table.write(ids.numpy(), np.ones((len(ids), 64), np.uint32).view(np.float32))
bag = recore.torch.EmbeddingBag(table, mode="sum").requires_grad_(False)
for flushes in (False, True, False):
    torch.set_flush_denormal(flushes)
    print(*np.unique(bag(ids.view(-1, 2)).numpy().view(np.uint32)))
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_every_thread_treats_subnormal_numbers_as_the_caller_does(python, threads):
    done = python(SUBNORMAL.format(threads))
    assert done.stdout.splitlines() == ["2", "0", "2"], done.stderr
