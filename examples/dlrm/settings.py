"""The example's settings: defaults, then a gin file, then gin bindings, then flags."""

import argparse
import codecs
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import gin

from . import ranks
from .batches import DataError
from .launch import SingleDayLaunchConfig, check_type, notes

BACKENDS = ("recore", "torchrec", "both")


def _setting(default: Any, help: str, least: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least})


@dataclass
class Settings:
    data: str = _setting("", "a Criteo text file, or RecStore's .npy files; a generated log unless given")
    backend: str = _setting("recore", "recore, torchrec, or both side by side from equal weights")
    device: str = _setting(
        "cpu", "cpu, cuda or cuda:N, for the dense layers; recore's tables stay on the host"
    )
    cache: str = _setting("", "keep the hottest rows on that GPU, in this much of its memory, like 4GiB")
    epochs: int = _setting(1, "passes over the data", least=1)
    batch_size: int = _setting(256, "samples a step, in all ranks together", least=1)
    learning_rate: float = _setting(
        0.02, "for row-wise Adagrad on the tables and Adagrad on the rest", least=0
    )
    embedding_dim: int = _setting(16, "the width of the tables", least=1)
    generated_samples: int = _setting(100_000, "the length of the generated log", least=1)
    torchrec_rows: int = _setting(
        200_000, "the size of each of TorchRec's tables; recore needs none", least=1
    )
    prefetch_depth: int = _setting(0, "batches for a thread to load and prefetch ahead", least=0)
    store: str = _setting("", "a directory for checkpoints; a run that is already there is resumed")
    servers: str = _setting("", "standing servers for the tables, as HOST:PORT,HOST:PORT or a cluster's URL")
    mode: str = _setting("sync", "under torchrun: sync for one step of all ranks, async for a step each")
    memory: str = _setting("", "a rank's budget for the tables, like 64MiB; the other rows stay in the store")
    ssd_index: bool = _setting(
        False, "keep the index of those other rows there too, if it would pass the budget"
    )
    checkpoint_every: int = _setting(
        0, "steps between checkpoints, besides the one after each epoch", least=0
    )
    seed: int = _setting(0, "for the initial weights", least=0)
    allow_tf32: bool = _setting(False, "let matrix products use TF32 where the hardware has it")
    trace_file: str = _setting("", "write a profiler trace of the first steps here, for Perfetto or Chrome")

    def check(self) -> None:
        for setting in fields(self):
            value, kind, least = getattr(self, setting.name), type(setting.default), setting.metadata["least"]
            check_type(setting.name, value, kind)
            if least is not None and not (least <= value < math.inf):
                raise DataError(f"{setting.name} must be {least} or more, not {value}")
        if self.backend not in BACKENDS:
            raise DataError(f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}")
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise DataError(f"device must be cpu, cuda or cuda:N, not {self.device!r}")
        if self.cache and self.device == "cpu":
            raise DataError("a cache is on a GPU; add --device cuda")
        if self.backend != "recore" and self.embedding_dim % 4:
            raise DataError("TorchRec needs an embedding_dim that is a multiple of 4; try --backend recore")
        if (self.store or self.servers or ranks.SIZE > 1) and self.backend != "recore":
            raise DataError("stores, servers and ranks hold only recore's tables; add --backend recore")
        if self.mode not in ("sync", "async"):
            raise DataError(f"mode must be sync or async, not {self.mode!r}")
        if self.servers and self.memory:
            raise DataError("servers have budgets of their own; give --memory to recore serve")
        for name in ("memory", "checkpoint_every"):
            if getattr(self, name) and not self.store:
                raise DataError(f"{name} needs a directory to write to; add --store DIR")
        if self.ssd_index and not self.memory:
            raise DataError("ssd_index is for the rows beyond a budget; add --memory SIZE")
        if self.trace_file and (Path(self.trace_file).is_dir() or not Path(self.trace_file).parent.is_dir()):
            raise DataError(f"trace_file must name a file in a directory that exists, not {self.trace_file}")


_configured = gin.external_configurable(Settings, "Settings")
_launch = gin.external_configurable(SingleDayLaunchConfig, "SingleDayLaunchConfig")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dlrm", description="Trains and evaluates a DLRM on a click log.")
    for setting in fields(Settings):
        kind = type(setting.default)
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        help = setting.metadata["help"] + (f" ({setting.default})" if setting.default else "")
        parser.add_argument(
            "--" + setting.name.replace("_", "-"), default=argparse.SUPPRESS, help=help, **how
        )
    parser.add_argument(
        "--gin-config",
        type=Path,
        help="a file of lines like Settings.batch_size = 512, or RecStore's SingleDayLaunchConfig.epochs = 2",
    )
    parser.add_argument(
        "--gin-binding", action="append", default=[], help="one such line, which beats the file"
    )
    return parser


def _bind(source: str, text: str) -> None:
    try:
        gin.parse_config(text)
    except Exception as cause:  # Gin passes on whatever Python's tokenizer and importer raise.
        raise DataError(f"{source}: {cause}") from None


def _names(source: str, text: str) -> list[list[str]]:
    """The fields that this source alone binds: RecStore's, and ours."""
    gin.clear_config()
    _bind(source, text)
    return [
        list(gin.get_bindings(it, resolve_references=False)) for it in ("SingleDayLaunchConfig", "Settings")
    ]


def _from_gin(sources: list[tuple[str, str]]) -> dict[str, Any]:
    """A later source wins, by either name of a setting. Values come from all together, which share macros."""
    layers = [_names(*source) for source in sources]
    gin.clear_config()
    for source in sources:
        _bind(*source)
    try:
        launch, own = _launch(), _configured()
    except (TypeError, ValueError) as cause:
        raise DataError(f"the gin settings refer to something undefined: {cause}") from None
    launch.check()
    values: dict[str, Any] = {}
    for theirs, ours in layers:
        for name in theirs:
            launch.apply(name, values)
        values.update((name, getattr(own, name)) for name in ours)
    if not ranks.RANK:
        for note in notes({name for theirs, _ in layers for name in theirs}):
            print(note)
    return values


def parse(arguments: Sequence[str] | None = None) -> Settings:
    flags = vars(_parser().parse_args(arguments))
    sources = [("--gin-binding", binding) for binding in flags.pop("gin_binding")]
    if file := flags.pop("gin_config"):
        raw = file.read_bytes()
        is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = raw.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
        sources.insert(0, (str(file), "\n".join(lines)))
    settings = Settings(**(_from_gin(sources) | flags))
    settings.check()
    return settings
