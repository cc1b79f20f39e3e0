"""Tracks the gradients that one worker has computed for an optimizer and that no step has applied yet.

During a backward pass ``.grad`` holds that pass alone. Between passes, a gradient is in one of three states:

- *pending*: from passes that were not exchanged. Clearing ``.grad`` discards it.
- *held*: from earlier micro-batches of an accumulation window. Only the window's end discards it.
- *settled*: already averaged, and in ``.grad``. Later passes are added to it.

Pending and held gradients are multiplied by their weights and free of the loss scale.
"""

from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_distrain import foreach
from lightning_distrain.averaging.buckets import Offer
from lightning_distrain.averaging.norms import each_norm
from lightning_distrain.compression import ErrorFeedback, working_dtype
from lightning_distrain.gradients import writes

_BATCH_BYTES = 128 << 20


def add(total: Tensor | None, term: Tensor) -> Tensor:
    """Return the sum, in ``total``'s memory where possible."""
    if total is None:
        return term
    return term + total if total.is_sparse and not term.is_sparse else total.add_(term)


class Unapplied(NamedTuple):
    """The gradients that are in ``.grad`` between two passes, with the pending passes' weights."""

    pending: dict[str, Tensor]
    settled: dict[str, Tensor]
    weights: list[float]
    factor_per_weight: float


class _Shown:
    """A record of the gradient that we left in ``.grad``, to detect what the user has done to it since."""

    __slots__ = ("_grad", "_sum", "_version", "_was_sealed", "parameter")

    def __init__(self, parameter: Tensor, grad: Tensor, may_be_zero: bool) -> None:
        self.parameter, self._grad, self._version = parameter, grad, grad._version
        self._sum = grad.sum() if may_be_zero and not grad.is_sparse else None
        self._was_sealed = False

    @property
    def is_changed(self) -> bool:
        return self.parameter.grad is not self._grad or self._grad._version != self._version

    @property
    def is_sealed(self) -> bool:
        """Whether the gradient is known to be as we left it, even if the user has had its ``.data``."""
        return self._was_sealed and not self.is_changed and writes.is_sealed(self._grad)

    def seal(self) -> None:
        """On a GPU, prepare ``is_sealed``, as looking at the values would make the host wait."""
        if not self._grad.is_cpu and not self._grad.is_sparse:
            self._was_sealed = True
            writes.seal(self._grad)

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
        self.loaded: Unapplied | None = None
        """A checkpoint's gradients, which are kept until the first backward pass in case its epoch resumes."""
        self._skips_stand_ins = self._is_as_loaded = False
        self._pending_weights: list[float] = []
        self._last_weight = 0.0
        self._held_is_settled: set[str] = set()
        self._settled: dict[str, Tensor] = {}
        self._earlier: dict[str, Tensor] = {}
        self._shown: dict[str, _Shown] = {}
        self._factor_per_weight = 1.0
        self._feedback = feedback

    def forget_cleared(self, has_values: Callable[[list[Tensor]], bool] | None = None) -> bool:
        """Drop the gradients that the user has cleared, and return whether that was all of them.

        ``has_values(gradients)`` may know that they are not all zero, which saves looking at them.
        """
        cleared = [name for name, shown in self._shown.items() if shown.parameter.grad is None]
        # Writes through `.data` do not change the version, so pending gradients are always checked.
        touched = [
            name
            for name, shown in self._shown.items()
            if shown.parameter.grad is not None and (shown.is_changed or name in self.pending)
        ]
        if touched and _are_zeroed([self._shown[name] for name in touched], has_values):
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
        edited = {
            name: grad - self._settled[name] if name in self._settled else grad
            for name in self.pending
            if self._shown[name].is_changed and (grad := self._shown[name].parameter.grad) is not None
        }
        if edited:
            for batch in _weighted_batches(edited, fmean(self._pending_weights) * self._factor_per_weight):
                self.pending.update(batch)

    @torch.no_grad()
    def follow_edits_on_gpu(self, adopts: bool) -> None:
        """Before ``hold``, let the GPU itself discard an edited pass if it was zeroed, so that the host need not look.

        With ``adopts``, other edits are kept. It leaves all but the usual case, of one pass, to ``forget_cleared``.
        """
        grads = [grad for shown in self._shown.values() if (grad := shown.parameter.grad) is not None]
        earlier = list(self._settled.values())
        is_one_pass = len(self._pending_weights) == 1 and len(self._shown) == len(grads) == len(self.pending)
        was_exchanged = self._held_is_settled or any(map(self._feedback.is_staged, self._settled))
        is_unedited = any(shown.is_sealed for shown in self._shown.values())
        if is_unedited or was_exchanged or not is_one_pass or not _can_batch(*grads, *earlier):
            return
        if adopts:
            self.adopt_edits()
        foreach.zero_unless_([*self.pending.values(), *earlier], each_norm(grads).ne(0).any())
        for name in self.pending:
            parameter = self._shown[name].parameter
            self._show(name, parameter, parameter.grad)
            self._shown[name].seal()

    def is_changed(self) -> bool:
        return any(shown.is_changed for shown in self._shown.values())

    def unapplied(self) -> Unapplied:
        if self.loaded is not None:
            return self.loaded
        grads = {name: each.parameter.grad for name, each in self._shown.items() if name not in self.pending}
        settled = {name: self._settled[name] for name in self.pending if name in self._settled}
        settled |= {name: grad.detach() for name, grad in grads.items() if grad is not None}
        # These will be exchanged again, as part of what is held.
        settled = {name: grad for name, grad in settled.items() if name not in self._held_is_settled}
        return Unapplied(self.pending, settled, list(self._pending_weights), self._factor_per_weight)

    def show_loaded(self, parameters: Mapping[str, Tensor]) -> None:
        """Put a checkpoint's gradients in ``.grad``, as if their passes had just run."""
        if (loaded := self.loaded) is None:
            return
        self.pending, self._pending_weights = dict(loaded.pending), list(loaded.weights)
        self._is_as_loaded = True
        self._factor_per_weight, self._last_weight = loaded.factor_per_weight, (loaded.weights or [0.0])[-1]
        factor = fmean(loaded.weights or [0.0]) * loaded.factor_per_weight or 1.0
        for name in loaded.pending | loaded.settled:
            parameter, grad = parameters[name], loaded.settled[name].clone() if name in loaded.settled else None
            if name in self.pending:
                if grad is not None:
                    self._settled[name] = grad.to(parameter.dtype, copy=True)
                grad = add(grad, self.pending[name] / factor)
            assert grad is not None
            self._show(name, parameter, grad.to(parameter.dtype))

    def drop_loaded(self) -> None:
        """Drop a checkpoint's pending gradients, even if they are in ``.grad`` by now."""
        names = {*self.pending, *(self.loaded.settled if self.loaded else ())} if self._is_as_loaded else set()
        for name in names & self._shown.keys():
            self._shown[name].parameter.grad = None
        self.loaded = None

    def begin_pass(self, parameters: Mapping[str, Tensor]) -> None:
        self._is_as_loaded, self.loaded = False, None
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

    def offers(self, fresh: Mapping[str, Tensor | None], factor: float, total_weight: float) -> dict[str, Offer]:
        """Return this worker's weighted mean gradients for these names, including ``fresh * factor``, if it has any."""
        if not total_weight:
            return {}
        grads = {
            name: grad.detach() if grad.requires_grad else grad for name, grad in fresh.items() if grad is not None
        }
        offers = {name: Offer(grad, factor / total_weight) for name, grad in grads.items()}
        if not self.held and not self.pending:
            return offers
        held = {name: self.held[name] for name in fresh if name in self.held and name not in self._held_is_settled}
        pending = {name: self.pending[name] for name in fresh if name in self.pending}
        totals: dict[str, Tensor] = {}
        continued = {name: grad for name, grad in grads.items() if name in held or name in pending}
        for batch in _weighted_batches(continued, factor):
            for earlier in (held, pending):
                _add_all(batch, {name: earlier[name] for name in batch if name in earlier})
            totals |= batch
        for name in (held | pending).keys() - grads.keys():
            totals[name] = (pending[name] if name in pending else held[name]).clone()
            if name in pending and name in held:
                totals[name] = add(totals[name], held[name])
        offers |= {name: Offer(total, 1 / total_weight) for name, total in totals.items()}
        return {name: offers[name] for name in fresh if name in offers}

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
        grads = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
        touched, grads = bool(grads), grads if weight else {}
        for batch in _weighted_batches(grads, factor):
            _add_all(self.pending, batch)
        sums = {name: grad.detach() for name, grad in grads.items() if name in self._earlier}
        _add_all(sums, {name: self._earlier[name] for name in sums})
        shown = self._earlier | grads | sums
        for name, parameter in parameters.items():
            self._show(name, parameter, shown.get(name))
            if name not in self.pending:
                self._settled.pop(name, None)
        for name in self.pending:
            self._shown[name].seal()
        self._earlier.clear()
        if weight is not None:
            self._last_weight = weight
            self._factor_per_weight = factor / weight if weight else self._factor_per_weight
            if touched:
                self._pending_weights.append(weight)

    def hold(self, is_deferred: bool = False) -> None:
        """End a micro-batch that is not the last of its window, or one whose step waits for further batches."""
        self.held_weight = self.total_weight(None if self._pending_weights else self._last_weight)
        _add_all(self.held, self.pending)
        for name in self.pending:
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
        self.loaded = None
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


def _are_zeroed(touched: list[_Shown], has_values: Callable[[list[Tensor]], bool] | None) -> bool:
    if any(shown.is_sealed for shown in touched):
        return False
    grads = [shown.parameter.grad for shown in touched if shown.parameter.grad is not None]
    if has_values is not None and has_values(grads):
        return False
    # A compressor may send nothing, so a gradient that was zero already is no sign of zero_grad.
    return all(shown.is_zero for shown in touched) and any(shown.had_values for shown in touched)


def _add_all(totals: dict[str, Tensor], terms: Mapping[str, Tensor]) -> None:
    """Add each term to the total of its name, as ``add`` does."""
    batched = {name: term for name, term in terms.items() if name in totals and _can_batch(term, totals[name])}
    for names in foreach.batches(batched):
        torch._foreach_add_([totals[name] for name in names], [terms[name] for name in names])
    totals.update({name: add(totals.get(name), term) for name, term in terms.items() if name not in batched})


def _weighted_batches(grads: Mapping[str, Tensor], factor: float) -> Iterator[dict[str, Tensor]]:
    """Yield ``_weighted`` of the gradients, a few at a time to bound the memory. On a CPU one stays in the cache."""
    batched = {name: grad.detach() for name, grad in grads.items() if _can_batch(grad)}
    yield from ({name: _weighted(grad, factor)} for name, grad in grads.items() if name not in batched)
    for names in foreach.batches(batched, _BATCH_BYTES):
        tensors = [batched[name] for name in names]
        if (dtype := working_dtype(tensors[0].dtype)) == tensors[0].dtype:
            terms = list(torch._foreach_mul(tensors, factor))
        else:
            terms = [torch.empty_like(each, dtype=dtype) for each in tensors]
            torch._foreach_copy_(terms, tensors)
            torch._foreach_mul_(terms, factor)
        yield dict(zip(names, terms, strict=True))


def _can_batch(*tensors: Tensor) -> bool:
    return not any(each.is_cpu or each.is_sparse for each in tensors)


def _weighted(grad: Tensor, factor: float) -> Tensor:
    return grad.detach().to(working_dtype(grad.dtype)) * factor
