"""Ranks in real processes, forked from one that has loaded PyTorch, which takes seconds."""

import faulthandler
import multiprocessing
import os
import traceback
from contextlib import ExitStack
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "recore.torch", "torch._dynamo", "torchrec.distributed"])


def _rank(pipe, environment, body, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(100)  # Shows where a rank hangs.
    try:
        pipe.send((True, body(int(environment["RANK"]), *arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def launcher():
    """Gives each rank's result, or None if it was killed. As under torchrun, jobs share a key-value store."""
    keys = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }

    def run(body, *arguments, size=2):
        with ExitStack() as stack:
            pipes, outcomes = [], {}
            for rank in range(size):
                ours, theirs = FORKS.Pipe(duplex=False)
                environment = {
                    **shared,
                    "MASTER_PORT": str(keys.port),
                    "RANK": str(rank),
                    "LOCAL_RANK": str(rank),
                    "GROUP_RANK": "0",
                    "LOCAL_WORLD_SIZE": str(size),
                    "WORLD_SIZE": str(size),
                    "CUDA_VISIBLE_DEVICES": "",
                }
                process = FORKS.Process(target=_rank, args=(theirs, environment, body, arguments))
                process.start()
                stack.callback(process.join)
                stack.callback(process.kill)
                theirs.close()
                pipes.append(ours)
            while waiting := [pipe for pipe in pipes if pipe not in outcomes]:
                ready = wait(waiting, 120)
                assert ready, f"a rank hangs; the others gave {outcomes.values()}"
                try:
                    is_ok, outcomes[ready[0]] = ready[0].recv()
                except EOFError:
                    is_ok, outcomes[ready[0]] = True, None
                assert is_ok, outcomes[ready[0]]
        return [outcomes[pipe] for pipe in pipes]

    return run
