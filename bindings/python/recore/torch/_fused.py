"""The rule by which FBGEMM would have trained a table that TorchRec shards."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type

import recore

#: Settings that would change a step, and that no rule here follows.
_UNMATCHED = (
    "gradient_clipping",
    "max_norm",
    "counter_based_regularization",
    "global_weight_decay",
    "maximize",
)


def fused_rule(table: str, weight: Tensor, fused_params: dict[str, Any] | None) -> recore.Optimizer:
    """What `apply_optimizer_in_backward` noted on the weight goes before the sharder's settings."""
    given = dict(fused_params or {})
    if classes := getattr(weight, "_optimizer_classes", None):
        given |= {**weight._optimizer_kwargs[0], "optimizer": optimizer_type_to_emb_opt_type(classes[0])}  # type: ignore[attr-defined]
    kind = str(given.get("optimizer") or "exact_sgd")
    lr, eps = given.get("lr", given.get("learning_rate", 0.01)), given.get("eps", 1e-8)
    decay, betas = (
        given.get("weight_decay", 0.0),
        given.get("betas", (given.get("beta1", 0.9), given.get("beta2", 0.999))),
    )
    rules = {
        "sgd": recore.SGD(lr),
        "exact_sgd": recore.SGD(lr),
        "exact_adagrad": recore.Adagrad(lr, eps=eps),
        "exact_row_wise_adagrad": recore.RowWiseAdagrad(lr, eps=eps),
        "adam": recore.Adam(lr, tuple(betas), eps, decay, decoupled_weight_decay=True, corrected_eps=True),
    }
    unmatched = [name for name in _UNMATCHED if given.get(name)] + ["weight_decay"] * (
        bool(decay) and kind != "adam"
    )
    if kind not in rules or unmatched:
        raise recore.InvalidArgumentError(
            f"no rule does for table {table!r} what FBGEMM does with {unmatched[0] if unmatched else kind}; "
            "give the sharder one, such as optimizer=recore.RowWiseAdagrad(lr=0.01)"
        )
    return rules[kind]
