"""One large table: reads, pooled reads and training, against PyTorch, FBGEMM and a bare gather."""

import ctypes
import mmap
from functools import partial
from typing import Any

import numpy as np
import recore
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from .common import BAG, BATCH, Entrant, Ids, compiled, fill, heading, line, race, sampler, scatter, versus


class Gather:
    def __init__(self, rows: int, width: int) -> None:
        self.gather = compiled("cc", "gather.c", "-O3", "-march=native", f"-DWIDTH={width}").gather
        self.gather.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p]
        memory = mmap.mmap(-1, rows * width * 4, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.table = np.frombuffer(memory, np.float32)
        self.table.fill(1)

    def entrant(self, out: torch.Tensor) -> Entrant:
        return lambda rows: partial(
            self.gather, self.table.ctypes.data, rows.ctypes.data, len(rows), out.data_ptr()
        )


def new_fbgemm(rows: int, width: int, optimizer: Any) -> Any:
    spec = (rows, width, EmbeddingLocation.HOST, ComputeDevice.CPU)
    return SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=optimizer)


def entrants_of(table: recore.Table, fbgemm: Any, batch: int) -> tuple[dict[str, Entrant], torch.Tensor]:
    offsets, out = torch.arange(0, batch + 1, BAG), torch.ones(batch, table.width)
    grads = torch.randn(batch // BAG, table.width)
    our_offsets, our_out, our_grads = offsets.numpy(), out.numpy(), grads.numpy()
    weights = fbgemm.split_embedding_weights()[0]

    def train(keys: Ids) -> None:
        table.pool(keys, our_offsets)
        table.update(keys, our_grads, our_offsets)

    def fbgemm_train(rows: torch.Tensor) -> None:
        fbgemm(rows, offsets).backward(grads)

    return {
        "read": lambda rows: partial(table.read, scatter(rows), our_out),
        "torch read": lambda rows: partial(torch.index_select, weights, 0, torch.from_numpy(rows), out=out),
        "pool": lambda rows: partial(table.pool, scatter(rows), our_offsets),
        "fbgemm pool": lambda rows: partial(torch.no_grad()(fbgemm), torch.from_numpy(rows), offsets),
        "train": lambda rows: partial(train, scatter(rows)),
        "fbgemm train": lambda rows: partial(fbgemm_train, torch.from_numpy(rows)),
    }, out


def _run_width(width: int, rows: int, batches: list[int], rounds: int) -> None:
    fbgemm, gather = new_fbgemm(rows, width, EmbOptimType.EXACT_ROWWISE_ADAGRAD), Gather(rows, width)
    for threads in (1, 2):
        torch.set_num_threads(threads)
        with recore.open(threads=threads) as store:
            table = fill(store.create_table("t", width, recore.RowWiseAdagrad()), rows)
            for batch in batches:
                entrants, out = entrants_of(table, fbgemm, batch)
                if threads == 1:
                    entrants["gather"] = gather.entrant(out)
                for distribution in ("uniform", "zipf"):
                    rate = race(
                        entrants,
                        sampler(distribution, rows, batch),
                        rounds if batch == BATCH else 20 * rounds,
                    )
                    line(
                        width,
                        f"{batch:,}",
                        distribution,
                        threads,
                        versus(rate["read"], rate["torch read"]),
                        versus(rate["read"], rate["gather"]) if threads == 1 else "",
                        versus(rate["pool"], rate["fbgemm pool"]),
                        versus(rate["train"], rate["fbgemm train"]),
                    )


def run(rows: int, widths: list[int], rounds: int) -> None:
    heading(
        f"One table of {rows:,} rows (M keys/s, recore / peer)",
        "Width",
        "Batch",
        "Keys",
        "Threads",
        "Read / index_select",
        "Read / bare gather",
        "Pool / FBGEMM",
        "Train / FBGEMM",
    )
    for width in widths:
        _run_width(width, rows, [BATCH, 500] if width == 64 else [BATCH], rounds)
