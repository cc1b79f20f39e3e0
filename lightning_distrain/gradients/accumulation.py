"""Tracks the gradients that one worker has computed for an optimizer and that no step has applied yet.

During a backward pass ``.grad`` holds that pass alone. Between passes, a gradient is in one of three states:

- *pending*: from passes that were not exchanged. Clearing ``.grad`` discards it.
- *held*: from earlier micro-batches of an accumulation window. Only the window's end discards it.
- *settled*: already averaged, and in ``.grad``. Later passes are added to it.

Pending and held gradients are multiplied by their weights and free of the loss scale.
"""

from collections.abc import Mapping
from statistics import fmean

from torch import Tensor

from lightning_distrain.averaging.buckets import Offer
from lightning_distrain.compression import ErrorFeedback, working_dtype


def add(total: Tensor | None, term: Tensor) -> Tensor:
    """Return the sum, in ``total``'s memory where possible."""
    if total is None:
        return term
    return term + total if total.is_sparse and not term.is_sparse else total.add_(term)


class _Shown:
    """A record of the gradient that we left in ``.grad``, to detect what the user has done to it since."""

    def __init__(self, parameter: Tensor, grad: Tensor, may_be_zero: bool) -> None:
        self.parameter, self._grad, self._version = parameter, grad, grad._version
        self._sum = grad.sum() if may_be_zero and not grad.is_sparse else None

    @property
    def is_changed(self) -> bool:
        return self.parameter.grad is not self._grad or self._grad._version != self._version

    @property
    def is_zero(self) -> bool:
        grad = self.parameter.grad
        return grad is None or not (grad.coalesce().values() if grad.is_sparse else grad).any()

    @property
    def had_values(self) -> bool:
        return self._sum is None or bool(self._sum != 0)


class LocalGradients:
    def __init__(self, feedback: ErrorFeedback) -> None:
        self.held: dict[str, Tensor] = {}
        self.held_weight = 0.0
        self.pending: dict[str, Tensor] = {}
        self.carried: dict[str, Tensor] = {}
        """Settled gradients of a step that was deferred. The loop may clear ``.grad`` before that step is taken."""
        self._skips_stand_ins = False
        self._pending_weights: list[float] = []
        self._last_weight = 0.0
        self._held_is_settled: set[str] = set()
        self._settled: dict[str, Tensor] = {}
        self._earlier: dict[str, Tensor] = {}
        self._shown: dict[str, _Shown] = {}
        self._factor_per_weight = 1.0
        self._feedback = feedback

    def forget_cleared(self) -> bool:
        """Drop the gradients that the user has cleared, and return whether that was all of them."""
        cleared = [name for name, shown in self._shown.items() if shown.parameter.grad is None]
        # Writes through `.data` do not change the version, so pending gradients are always checked.
        touched = [
            name
            for name, shown in self._shown.items()
            if shown.parameter.grad is not None and (shown.is_changed or name in self.pending)
        ]
        # A compressor may send nothing, so a gradient that was zero already is no sign of zero_grad.
        if all(self._shown[name].is_zero for name in touched) and any(self._shown[name].had_values for name in touched):
            cleared += touched
        for name in cleared:
            del self._shown[name]
            self._settled.pop(name, None)
            self._held_is_settled.discard(name)
            self._feedback.drop(name)
            if self.pending.pop(name, None) is not None and not self.pending:
                self._pending_weights.clear()
        return bool(cleared) and not self._shown

    def adopt_edits(self) -> None:
        """Copy the user's edits of an unsynchronised ``.grad``, such as a mask, into the pending sum."""
        for name in self.pending:
            shown = self._shown[name]
            if shown.is_changed and (grad := shown.parameter.grad) is not None:
                local = grad - self._settled[name] if name in self._settled else grad
                self.pending[name] = _weighted(local, fmean(self._pending_weights) * self._factor_per_weight)

    def is_changed(self) -> bool:
        return any(shown.is_changed for shown in self._shown.values())

    def begin_pass(self, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            if (grad := parameter.grad) is not None:
                self._earlier[name] = grad
                if name not in self.pending:
                    self._settled[name] = grad
                parameter.grad = None

    def total_weight(self, pass_weight: float | None) -> float:
        """Return the window's weight. One micro-batch's passes add their gradients, so their weights are averaged."""
        weights = self._pending_weights + ([] if pass_weight is None else [pass_weight])
        weights = list(filter(None, weights)) if self._skips_stand_ins else weights
        return self.held_weight + (fmean(weights) if weights else 0.0)

    def offer(self, name: str, fresh: Tensor | None, factor: float, total_weight: float) -> Offer | None:
        """Return this worker's weighted mean gradient for ``name``, including ``fresh * factor``, or None."""
        held = None if name in self._held_is_settled else self.held.get(name)
        earlier = [term for term in (held, self.pending.get(name)) if term is not None]
        if not total_weight or (fresh is None and not earlier):
            return None
        if fresh is not None and not earlier:
            return Offer(fresh, factor / total_weight)
        total = earlier.pop().clone() if fresh is None else _weighted(fresh, factor)
        for term in earlier:
            total = add(total, term)
        return Offer(total, 1 / total_weight)

    def end_exchanged_pass(self, parameters: Mapping[str, Tensor], means: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            settled = self._settled.pop(name, None)
            if name in self.carried:
                settled = add(settled, self.carried.pop(name))
            self._show(name, parameter, add(settled, means[name]) if name in means else settled)
            self.pending.pop(name, None)
        self._held_is_settled |= means.keys() & self.held.keys()
        self._pending_weights.clear()
        self._earlier.clear()

    def end_local_pass(self, parameters: Mapping[str, Tensor], weight: float | None, factor: float) -> None:
        """Add a pass that was not exchanged to the pending gradients, or discard it if ``weight`` is None."""
        touched = False
        for name, parameter in parameters.items():
            fresh, earlier = parameter.grad, self._earlier.get(name)
            touched |= fresh is not None
            if fresh is None or not weight:
                self._show(name, parameter, earlier)
                if name not in self.pending:
                    self._settled.pop(name, None)
                continue
            self.pending[name] = add(self.pending.get(name), _weighted(fresh, factor))
            self._show(name, parameter, fresh if earlier is None else add(fresh.detach(), earlier))
        self._earlier.clear()
        if weight is not None:
            self._last_weight = weight
            self._factor_per_weight = factor / weight if weight else self._factor_per_weight
            if touched:
                self._pending_weights.append(weight)

    def hold(self, is_deferred: bool = False) -> None:
        """End a micro-batch that is not the last of its window, or one whose step waits for further batches."""
        self.held_weight = self.total_weight(None if self._pending_weights else self._last_weight)
        for name, term in self.pending.items():
            self.held[name] = add(self.held.get(name), term)
            self._shown[name].parameter.grad = self._settled.get(name)
        if is_deferred:
            self._skips_stand_ins = True  # Stand-in batches only pad the extra batches to the window's length.
            for name, shown in self._shown.items():
                if (settled := shown.parameter.grad) is not None:
                    self.carried[name], shown.parameter.grad = add(self.carried.get(name), settled.clone()), None
        self._forget_passes()

    def forget(self, names: set[str]) -> None:
        self._held_is_settled -= names
        for name in names:
            self._shown.pop(name, None)
            for record in (self.held, self.pending, self._settled):
                record.pop(name, None)

    def close_window(self) -> None:
        self.held, self.held_weight, self.carried, self._skips_stand_ins = {}, 0.0, {}, False
        self._feedback.drop_all()
        self._forget_passes()

    def _forget_passes(self) -> None:
        self._last_weight = 0.0
        for record in (self.pending, self._pending_weights, self._held_is_settled, self._settled, self._shown):
            record.clear()

    def _show(self, name: str, parameter: Tensor, grad: Tensor | None) -> None:
        parameter.grad = grad
        if grad is not None:
            self._shown[name] = _Shown(
                parameter, grad, self._feedback.may_send_nothing and self._feedback.is_staged(name)
            )


def _weighted(grad: Tensor, factor: float) -> Tensor:
    return grad.detach().to(working_dtype(grad.dtype)) * factor
