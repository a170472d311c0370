"""The life cycle of a table's `.grad`. The gradients themselves accumulate in the table."""

import warnings

import recore

#: Gradients that nothing drops are coalesced this often, so that they take no more memory than their rows.
_PASSES_BETWEEN_MERGES = 64
#: The most steps in a row that a stock optimizer may leave to a `recore.torch.Optimizer` which takes none.
_MOST_MISSED_STEPS = 8


class GradState:
    """Only its methods change it."""

    def __init__(self, table: recore.Table) -> None:
        self._table = table
        #: Whether `.grad` is not None, and whether a backward pass on this rank has made it so.
        self.exists = self.is_local = False
        #: While a stock optimizer takes its step, `.grad` reads as None.
        self.is_hidden = False
        #: How often `.grad` has been set to None.
        self.version = 0
        #: Whether the table refused gradients that were not finite.
        self.overflowed = False
        #: Whether the table may hold gradients, a step has applied them, and a scaler has unscaled them.
        self._is_pending = self._is_applied = self._is_unscaled = False
        #: A stock optimizer has left them to recore's, so they outlast a `zero_grad`.
        self._is_deferred = False
        #: Steps deferred in a row, and backward passes since the gradients were last dropped.
        self._missed_steps = self._passes = 0

    def _drop(self) -> None:
        if self._is_pending:
            self._table.discard()
        self._is_pending = self._is_applied = self._is_unscaled = self._is_deferred = self.overflowed = False
        self._passes = 0

    def discard(self) -> None:
        """Sets `.grad` to None, even if its step was deferred."""
        self._drop()
        self.exists = self.is_local = self.is_hidden = False
        self.version += 1

    def zero(self, set_to_none: bool) -> None:
        if not self._is_deferred:
            self._drop()
            self.is_local &= not set_to_none
        self.exists &= not set_to_none
        self.version += set_to_none

    def materialize(self) -> None:
        """Makes `.grad` zeros, if it is None."""
        if not self.exists:
            self.discard()
            self.exists = True

    def unscale(self, factor: float) -> None:
        """Only once, though the parameter may be in two optimizers."""
        if not self._is_unscaled:
            self._table.scale_gradients(factor)
            self._is_unscaled = True

    def before_backward(self, has_optimizer: bool) -> None:
        # If it is still hidden, a step failed after the table had taken it, and `zero_grad` could not see it.
        if (self._is_deferred and not self.exists) or (self.is_hidden and self._is_applied):
            self.discard()
        if self._passes == _PASSES_BETWEEN_MERGES and not has_optimizer:
            warnings.warn(
                f"table {self._table.name!r} accumulates gradients, but no optimizer holds it: give one its "
                "parameter, or freeze it with requires_grad_(False)",
                stacklevel=1,
            )
        self._passes += 1
        if self._passes % _PASSES_BETWEEN_MERGES == 0 and (self._is_applied or not has_optimizer):
            keys, grads, _ = self._table.gradients()
            self._table.discard()
            self._table.accumulate(keys, grads)
        self.is_hidden = self._is_deferred = self._is_unscaled = False

    def after_backward(self, exists: bool, stepped: bool, overflowed: bool) -> None:
        self.exists, self.is_local, self._is_pending = exists, not stepped, not stepped
        self.overflowed |= overflowed

    def after_assignment(self) -> None:
        self.exists = self.is_local = True

    def after_step(self, keeps_gradients: bool) -> None:
        self._is_applied, self._missed_steps = True, 0
        if not keeps_gradients:
            self._is_pending = False
            self.discard()

    def hide(self, defers: bool) -> None:
        """During a stock optimizer's step. It `defers` if the table is recore's optimizer's to step."""
        self.is_hidden, self._is_deferred = True, self._is_pending and defers
        self._missed_steps += self._is_deferred
        if self._missed_steps > _MOST_MISSED_STEPS:
            self.is_hidden = False
            raise forgotten_optimizer()

    def unhide(self) -> None:
        self.is_hidden = False


def forgotten_optimizer() -> recore.InvalidArgumentError:
    return recore.InvalidArgumentError(
        "a recore.torch.Optimizer holds tables that get gradients, but only other optimizers are stepped. "
        "Call its step() too, or remove it: a stock optimizer steps the tables that it holds"
    )


def not_finite(may_be_earlier: bool = False) -> recore.NonFiniteError:
    step = "its step: this one or, with a Prefetcher, an earlier one" if may_be_earlier else "this step"
    return recore.NonFiniteError(
        f"a gradient for recore's tables is NaN or infinite, so they did not take {step}; "
        'a GradScaler, or tables made with nonfinite="skip", would leave it out and go on'
    )
