"""RecStore's gin fields, and what they mean here."""

from dataclasses import dataclass, fields
from typing import Any

from .batches import DataError

_DATA = "use_random_dataset", "dataset_size", "processed_dataset_path"
_INSTEAD = {
    "fuse_emb_tables": "each feature has a table of its own",
    "fuse_k": "each feature has a table of its own, so ids keep all 64 bits",
    "embedding_storage": "the tables are in host memory; --store with --memory puts recore's on disk",
}


@dataclass
class SingleDayLaunchConfig:
    """With RecStore's defaults. Only the fields that are bound change a setting."""

    use_torchrec: bool = False
    use_random_dataset: bool = False
    dataset_size: int = 4194304
    processed_dataset_path: str = "./processed_day_0_data"
    batch_size: int = 1024
    learning_rate: float = 0.005
    epochs: int = 1
    enable_prefetch: bool = True
    prefetch_depth: int = 2
    fuse_emb_tables: bool = True
    fuse_k: int = 30
    trace_file: str = ""
    allow_tf32: bool = False
    embedding_storage: str = "hbm"

    def check(self) -> None:
        for field in fields(self):
            check_type(f"SingleDayLaunchConfig.{field.name}", getattr(self, field.name), type(field.default))
        if (storage := self.embedding_storage) not in ("hbm", "uvm", "ssd"):
            raise DataError(
                f"SingleDayLaunchConfig.embedding_storage must be hbm, uvm or ssd, not {storage!r}"
            )

    def apply(self, name: str, settings: dict[str, Any]) -> None:
        if name == "use_torchrec":
            settings["backend"] = "torchrec" if self.use_torchrec else "recore"
        elif name in ("enable_prefetch", "prefetch_depth") and not self.enable_prefetch:
            settings["prefetch_depth"] = 0
        elif name == "enable_prefetch":
            settings["prefetch_depth"] = settings.get("prefetch_depth") or self.prefetch_depth
        elif name in _DATA and self.use_random_dataset:
            settings |= {"data": "", "generated_samples": self.dataset_size}
        elif name == "processed_dataset_path":
            settings["data"] = self.processed_dataset_path
        elif name not in (*_INSTEAD, *_DATA):
            settings[name] = getattr(self, name)


def check_type(name: str, value: object, kind: type) -> None:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise DataError(f"{name} must be {kind.__name__}, not {value!r}")


def notes(bound: set[str]) -> list[str]:
    return [
        f"SingleDayLaunchConfig.{name} is not used: {it}" for name, it in _INSTEAD.items() if name in bound
    ]
