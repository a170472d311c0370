"""Trains the DLRM on a cluster that loses one server and gains another, and again in this process alone."""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import recore
from dlrm import generated
from dlrm.batches import Samples, batches
from dlrm.metrics import Metrics
from dlrm.models import RecoreTrainer
from dlrm.settings import Settings

from .cluster import LocalCluster
from .etcd import Etcd


def train(store: recore.Store, steps: list[Samples], events: Mapping[int, Callable[[], None]]) -> list[float]:
    """Gives each step's loss."""
    trainer, losses, longest = RecoreTrainer(Settings(), store), [], 0.0
    for step, batch in enumerate(steps, 1):
        began = time.monotonic()
        losses.append(trainer.run(batch, True, Metrics()))
        longest = max(longest, time.monotonic() - began)
        if step % (len(steps) // 6) == 0:
            print(f"  step {step:4}: loss {losses[-1]:.6f}, longest step {longest:.2f} s", flush=True)
            longest = 0.0
        events.get(step, lambda: None)()
    return losses


def train_on_cluster(folder: Path, steps: list[Samples]) -> list[float]:
    with Etcd(folder) as etcd, LocalCluster(f"etcd://{etcd.address}/demo", folder) as cluster:
        victim, *_ = [cluster.add() for _ in range(3)]
        cluster.settle()
        print(f"On {cluster.url}, with three servers and two replicas:")

        def kill() -> None:
            print(f"  Killing {victim.address}")
            victim.kill()

        def add() -> None:
            print(f"  Adding {cluster.add().address}")

        with recore.connect(cluster.url) as store:
            losses = train(store, steps, {len(steps) // 6: kill, len(steps) // 6 * 3: add})
        cluster.settle()
        print(f"\n{cluster.run('status', cluster.url).stdout}")
        return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="local_cluster", description=__doc__)
    parser.add_argument("--samples", type=int, default=250_000, help="the length of the generated log")
    log = partial(generated.read, max(parser.parse_args().samples, 2000))
    steps = [batch for batch, _ in batches(log, Settings().batch_size, held_out=False)]
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # TorchRec trips a notice.
    with tempfile.TemporaryDirectory() as folder:
        losses = train_on_cluster(Path(folder), steps)
    print("Embedded:")
    if losses != train(recore.open(), steps, {}):
        sys.exit("The losses differ.")
    print(f"\nAll {len(losses)} losses are the same, to the last bit.")


main()
