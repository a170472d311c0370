"""An embedding whose weight is in the store."""

from typing import Any

import recore
import torch

from ._filling import InitFunction
from ._tracing import Tracing
from .DistTensor import DistTensor


class DistEmbedding(Tracing):
    """Gives a row for each id. `SparseSGD` trains it, at that optimizer's rate: `lr` is not used."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        name: str,
        init_func: InitFunction | recore.Init | None = None,
        part_policy: Any = None,
        lr: float = 0.01,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.name = num_embeddings, embedding_dim, name
        self.weight = DistTensor((num_embeddings, embedding_dim), torch.float32, name, init_func, part_policy)
        #: PyTorch's optimizers and DistributedDataParallel refuse a model with no parameter.
        self.dummy_param = torch.nn.Parameter(torch.empty(0))

    def extra_repr(self) -> str:
        return f"name={self.name!r}, num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}"

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        flat = ids.flatten()
        rows = self._traced(self.name, flat, self.weight[flat].to(ids.device))
        # DistributedDataParallel waits for every parameter's gradient.
        return (rows + self.dummy_param.sum().to(rows)).view(*ids.shape, self.embedding_dim)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Format 1 of a state dict has no `dummy_param`."""
        state_dict.setdefault(f"{prefix}dummy_param", self.dummy_param.detach())
        super()._load_from_state_dict(state_dict, prefix, *rest)
