"""Streaming DiLoCo (Douillard et al., arXiv 2501.18512), which averages weight changes one fragment at a time."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging import consistency
from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.checksums import checksums
from lightning_distrain.averaging.round import Round, inputs_of
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.errors import Interrupted
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.residuals import on_cpu
from lightning_distrain.local_sgd.fragment_sync import FragmentSync
from lightning_distrain.local_sgd.outer.base import Change, OuterOptimizer
from lightning_distrain.local_sgd.policy import PolicyContext, SyncPolicy

_FOR_THE_MEAN = QuantizeCompressor(bits=4)


@dataclass
class _PendingFragment:
    """A fragment that has been sent and is not merged yet. Checkpoints store the fields by these names."""

    due: int
    ends_period: bool
    sent: dict[str, Tensor]
    means: dict[str, Tensor] = field(default_factory=dict)
    measures: dict[str, tuple[float, bool]] = field(default_factory=dict)
    """Each tensor's ``Change.agreement``, and whether all workers have left its zeros alone."""
    starts_afresh: bool = False


class StreamingDiLoCo(SyncPolicy):
    """Exchanges each fragment every ``sync_frequency`` steps. Skipped steps count, so the workers stay in step."""

    def __init__(self, group: GradientGroup, averager: Averager, context: PolicyContext) -> None:
        super().__init__(group, averager, context)
        config, self._comm = context.config, averager.comm
        count = config.local_steps.fragments
        self._leaving = {(index + 1) * self.period // count % self.period: index for index in range(count)}
        self._weights = [0.0] * count
        """For each fragment, the total batch weight of the steps since it was last sent."""
        self._velocities: dict[str, Tensor] = {}
        self._names: list[str] = []
        self._fragments: list[list[str]] = []
        self._wants_fresh_start = False
        self._pending: _PendingFragment | None = None
        self._transfer: FragmentSync | None = None
        self.on_merge: Callable[[StreamingDiLoCo, dict[str, Tensor], dict[str, Any]], None] | None = None
        """Called before each merge, with the mean changes and their further arguments for ``outer_step``."""

    def outer_tensors(self, name: str) -> tuple[Tensor, Tensor | None] | None:
        """Return a parameter's anchor and velocity, or None if it has no anchor, or a change that is not merged."""
        is_settled = name in self.anchors and not (self._pending is not None and name in self._pending.sent)
        return (self.anchors[name], self._velocities.get(name)) if is_settled else None

    @torch.no_grad()
    def after_step(self, applied: bool) -> None:
        self.steps += 1
        if applied:
            self._weights = [weight + self.group.weight for weight in self._weights]
        with suppress(Interrupted):
            self.averager.link.poll()
        if self._pending is not None and self._pending.due <= self.steps:
            self._merge(self._pending)
        if (fragment := self._leaving.get(self.steps % self.period)) is not None:
            pending = self._send(fragment)
            if not self._overlap:
                self._merge(pending)

    @torch.no_grad()
    def settle(self) -> None:
        """Wait for the pending fragment's exchange. The fragment is still merged only when it is due."""
        if (transfer := self._transfer) is not None:
            self._receive(transfer)

    @torch.no_grad()
    def mean_weights(self) -> dict[str, Tensor]:
        """With compression, send only the changes since the anchors, quantised. No residual is read or kept."""
        comm, parameters = self.averager.comm, self.parameters
        self.averager.updates = self.group.averager.updates - 1
        # The parts of a split model would round the weights that they share differently.
        if self.averager.compressor_in_force() is None or comm.world_size == 1 or comm.wide is not comm:
            return {}
        changes = {name: self.anchors.change(name, parameter) for name, parameter in parameters.items()}
        # Rounding would spoil weights that the user has replaced, or has pruned to zero.
        inexact = [name for name, each in parameters.items() if not self._wants_fresh_start and each.all()]
        own = inexact, [name for name, change in changes.items() if change.any()]
        answers = comm.all_gather_object("the comparison of weight changes", own)
        parameters = {name: parameters[name] for name in inexact if all(name in names for names, _ in answers)}
        changed = {name for _, names in answers for name in names}
        changes, weights = {name: changes[name] for name in parameters if name in changed}, [1.0] * comm.world_size

        def average() -> Round:
            transfer = Round(Averager(self.averager.link, _FOR_THE_MEAN), changes, inputs_of(changes, 1.0, 0))
            transfer.wait(weights)
            return transfer

        means = comm.run_atomic(average).read(weights)
        comm.confirm()
        return {
            name: means[name].add_(self.anchors[name]) if name in means else parameters[name] for name in parameters
        }

    @torch.no_grad()
    def hand_back(self) -> None:
        """Merge the pending fragment and add the residuals, so that the weights have all of this worker's changes."""
        if self._pending is not None:
            self._merge(self._pending)
        self.changes(self.parameters)  # Resets weights that have overflowed, to keep them out of the mean.
        for name, residual in self.averager.feedback.residuals.items():
            self.group.parameters[name].data.add_(residual, alpha=self.averager.link.residual_share)
        self.averager.feedback.load({}, self.averager.feedback.warm_starts)

    def forget(self, names: set[str]) -> None:
        """Drop the outer momentum and the unmerged changes of parameters that have been replaced."""
        self.settle()
        self.averager.forget(names)
        for name in names:
            self._velocities.pop(name, None)
            if self._pending is not None:
                self._pending.sent.pop(name, None)
                self._pending.means.pop(name, None)

    def note_replaced_weights(self) -> None:
        self._wants_fresh_start = True

    def outer_state(self) -> dict[str, Any]:
        pending = self._pending
        return super().outer_state() | {
            "velocities": on_cpu(self._velocities),
            "flight": pending and vars(pending) | {"sent": {}, "means": on_cpu(pending.means)},
        }

    def own_state(self) -> dict[str, Any]:
        sent = on_cpu(self._pending.sent) if self._pending else {}
        return {"weights": list(self._weights), "sent": sent, "wants_fresh_start": self._wants_fresh_start}

    def restore(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        super().restore(outer, own)
        self._velocities = self.group.placed(outer["velocities"])
        self._weights, self._wants_fresh_start, self._pending = [0.0] * len(self._weights), False, None
        if own is not None:
            self._weights, self._wants_fresh_start = list(own["weights"]), own["wants_fresh_start"]
            if (pending := outer["flight"]) is not None:
                tensors = {"sent": self.group.placed(own["sent"]), "means": self.group.placed(pending["means"])}
                self._pending = _PendingFragment(**(pending | tensors))

    def restore_as_joiner(self, outer: dict[str, Any], own: dict[str, Any]) -> None:
        self.restore(outer, own | {"weights": [0.0] * len(own["weights"])})

    def _send(self, fragment: int) -> _PendingFragment:
        all_parameters = self.parameters
        is_new = list(all_parameters) != self._names
        if is_new:
            self._names, self._fragments = list(all_parameters), _cut(all_parameters, len(self._weights))
        parameters = {name: all_parameters[name] for name in self._fragments[fragment]}
        templates = {name: self.anchors[name] for name in parameters}
        changes, are_usable = self.changes(parameters)
        weight, self._weights[fragment] = self._weights[fragment] * are_usable, 0.0
        number = (self.steps - 1) // self.period
        checks_drift = number % max(1, consistency.DRIFT_CHECK_INTERVAL // self.period) == 0
        header = {
            "weight": weight,
            "replica": self.group.averager.comm.ranks[0],
            "anchors": zlib.crc32(repr(checksums(templates)).encode()) if checks_drift else 0,
            "rates": self.group.rates_checksum(),
            # Momentum and residuals would go on moving a parameter that has been frozen.
            "afresh": self._wants_fresh_start or not all(each.requires_grad for each in all_parameters.values()),
            "requests": sorted(self._signals.pending),
        }
        self.averager.updates = self.group.averager.updates - 1
        self._pending = _PendingFragment(self.steps + self._overlap, fragment == len(self._weights) - 1, changes)
        label = f"the exchange of weight changes after local step {self.steps}"
        inputs, measures = inputs_of(changes, weight, number), self.rule.outer.needs_agreement
        self._transfer = FragmentSync(self.averager, label, header, self._names, templates, inputs, measures)
        self._transfer.start(checks_names=is_new or not self._overlap)
        return self._pending

    def _receive(self, transfer: FragmentSync) -> None:
        pending = self._pending
        assert pending is not None
        headers, pending.means, pending.measures = transfer.wait()
        self._transfer = None
        self._reducer.on_shared(self._comm)
        pending.starts_afresh = any(header["afresh"] for header in headers)
        self.averager.feedback.commit()
        self._signals.agree(*(header["requests"] for header in headers))
        headers = self._comm.own_of(headers)
        self._reducer.equalise_rates(self.group, headers, self._comm)
        if not pending.starts_afresh and len({header["anchors"] for header in headers}) > 1:
            anchors = {name: self.anchors[name] for name in pending.sent}
            self._comm.job.retry_on_reconfigure(
                lambda: consistency.check_anchors(self._comm, anchors, self.group.averager.updates)
            )

    def _merge(self, pending: _PendingFragment) -> None:
        self.settle()
        self._pending, parameters, embeddings = None, self.parameters, self._embeddings()
        if pending.starts_afresh:
            consistency.average_differing(self._comm, "the averaging of replaced weights", parameters)
            self.anchors.drop(parameters)
            self.averager.feedback.load({}, {})
            self._velocities, self._wants_fresh_start, self._weights = {}, False, [0.0] * len(self._weights)
        means = (
            {} if pending.starts_afresh else {name: each for name, each in pending.means.items() if name in parameters}
        )
        facts = {name: (name in embeddings, *pending.measures.get(name, (1.0, False))) for name in means}
        if self.on_merge is not None:
            self.on_merge(self, means, facts)
        for name, mean in means.items():
            earlier = self._velocities.pop(name, None)
            step, velocity = outer_step(self.rule.outer, self.anchors[name], earlier, mean, *facts[name])
            if velocity is not None:
                self._velocities[name] = velocity
            self.anchors.move(name, parameters[name], step, pending.sent[name] if self._overlap else None)
        if pending.ends_period:
            self.average_buffers()


def outer_step(
    outer: OuterOptimizer,
    anchor: Tensor,
    velocity: Tensor | None,
    mean: Tensor,
    is_embedding: bool,
    agreement: float,
    keeps_zeros: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the anchor's step for this mean change, and the next velocity."""
    step, velocity = outer.step(Change(mean, anchor.norm(), is_embedding, agreement), velocity)
    if keeps_zeros:  # Compression has rounded them in the mean.
        step.masked_fill_(anchor == 0, 0)
    return step, velocity


def _cut(parameters: Mapping[str, Tensor], count: int) -> list[list[str]]:
    """Divide the parameters into ``count`` fragments of whole tensors, as equal in size as possible."""
    fragments: list[list[str]] = [[] for _ in range(count)]
    sizes = [0] * count
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        smallest = sizes.index(min(sizes))
        fragments[smallest].append(name)
        sizes[smallest] += parameters[name].numel()
    return fragments
