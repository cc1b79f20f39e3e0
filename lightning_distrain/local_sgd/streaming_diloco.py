"""Every ``sync_frequency`` steps, all workers exchange their weight changes. Streamed, fragments take turns
(Douillard et al., arXiv 2501.18512)."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging import consistency
from lightning_distrain.averaging.averager import AllReduce
from lightning_distrain.averaging.round import inputs_of
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import Interrupted
from lightning_distrain.gradients.group import Lane
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.gradients.residuals import on_cpu
from lightning_distrain.local_sgd.anchors import Anchors
from lightning_distrain.local_sgd.fragment_sync import Voyage
from lightning_distrain.local_sgd.outer import OuterRule
from lightning_distrain.local_sgd.policy import Route


@dataclass
class _Flight:
    """One fragment, from when it leaves until it is merged. Checkpoints store the fields by these names."""

    due: int
    ends_period: bool
    sent: dict[str, Tensor]
    means: dict[str, Tensor] = field(default_factory=dict)
    starts_afresh: bool = False


class Periods(Route):
    """A step counts on every worker, also on one that skipped it, so all reach each exchange together."""

    def __init__(
        self,
        lane: Lane,
        sync: AllReduce,
        anchors: Anchors,
        config: DistributedConfig,
        reducer: Reducer,
        buffers: Callable[[], dict[str, Tensor]],
    ) -> None:
        super().__init__(lane, sync, anchors, config)
        self._courier, self._reducer, self._buffers = sync.courier, reducer, buffers
        self._rule = OuterRule(config.local_steps.outer_lr, config.local_steps.outer_momentum)
        count = config.local_steps.fragments
        self._leaving = {(index + 1) * self._period // count % self._period: index for index in range(count)}
        self._weights = [0.0] * count
        """For each fragment, of the steps since it last left."""
        self._velocities: dict[str, Tensor] = {}
        self._names: list[str] = []
        self._fragments: list[list[str]] = []
        self._wants_fresh_start = False
        self._flight: _Flight | None = None
        self._voyage: Voyage | None = None

    @torch.no_grad()
    def after_step(self, applied: bool) -> None:
        self.steps += 1
        if applied:
            self._weights = [weight + self.lane.weight for weight in self._weights]
        with suppress(Interrupted):
            self.sync.link.poll()
        if self._flight is not None and self._flight.due <= self.steps:
            self._merge(self._flight)
        if (fragment := self._leaving.get(self.steps % self._period)) is not None:
            flight = self._send(fragment)
            if not self._overlap:
                self._merge(flight)

    @torch.no_grad()
    def settle(self) -> None:
        """The fragment is still merged only when it is due."""
        if (voyage := self._voyage) is not None:
            self._receive(voyage)

    @torch.no_grad()
    def hand_back(self) -> None:
        """Leaves all of this worker's changes in its weights: none in flight, and none in a residual."""
        if self._flight is not None:
            self._merge(self._flight)
        self._changes(self.parameters)  # Weights that have overflowed must not get into the mean.
        for name, residual in self.sync.feedback.residuals.items():
            self.lane.parameters[name].data.add_(residual, alpha=self.sync.link.residual_share)
        self.sync.feedback.load({}, self.sync.feedback.warm_starts)

    def forget(self, names: set[str]) -> None:
        """Drop the outer momentum and the unmerged changes of parameters that have been replaced."""
        self.settle()
        self.sync.forget(names)
        for name in names:
            self._velocities.pop(name, None)
            if self._flight is not None:
                self._flight.sent.pop(name, None)
                self._flight.means.pop(name, None)

    def note_replaced_weights(self) -> None:
        self._wants_fresh_start = True

    def outer_state(self) -> dict[str, Any]:
        flight = self._flight
        return {
            "steps": self.steps,
            "anchors": on_cpu({name: self._anchors[name] for name in self.parameters}),
            "velocities": on_cpu(self._velocities),
            "flight": flight and vars(flight) | {"sent": {}, "means": on_cpu(flight.means)},
        }

    def own_state(self) -> dict[str, Any]:
        sent = on_cpu(self._flight.sent) if self._flight else {}
        return {"weights": list(self._weights), "sent": sent, "wants_fresh_start": self._wants_fresh_start}

    def restore(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        self.steps, self._velocities = outer["steps"], self.lane.placed(outer["velocities"])
        self._weights, self._wants_fresh_start, self._flight = [0.0] * len(self._weights), False, None
        if own is not None:
            self._anchors.update(self.lane.placed(outer["anchors"]))
            self._weights, self._wants_fresh_start = list(own["weights"]), own["wants_fresh_start"]
            if (flight := outer["flight"]) is not None:
                tensors = {"sent": self.lane.placed(own["sent"]), "means": self.lane.placed(flight["means"])}
                self._flight = _Flight(**(flight | tensors))

    def _send(self, fragment: int) -> _Flight:
        all_parameters = self.parameters
        is_new = list(all_parameters) != self._names
        if is_new:
            self._names, self._fragments = list(all_parameters), _cut(all_parameters, len(self._weights))
        parameters = {name: all_parameters[name] for name in self._fragments[fragment]}
        likes = {name: self._anchors[name] for name in parameters}
        changes, are_usable = self._changes(parameters)
        weight, self._weights[fragment] = self._weights[fragment] * are_usable, 0.0
        number = (self.steps - 1) // self._period
        checks_drift = number % max(1, consistency.DRIFT_CHECK_INTERVAL // self._period) == 0
        header = {
            "weight": weight,
            "anchors": zlib.crc32(repr(consistency.checksums(likes)).encode()) if checks_drift else 0,
            "rates": self.lane.rates_checksum(),
            # Momentum and residuals would go on moving a parameter that has been frozen.
            "afresh": self._wants_fresh_start or not all(each.requires_grad for each in all_parameters.values()),
            "requests": sorted(self._reducer.requests),
        }
        self.sync.updates = self.lane.sync.updates - 1
        self._flight = _Flight(self.steps + self._overlap, fragment == len(self._weights) - 1, changes)
        label = f"the exchange of weight changes after local step {self.steps}"
        self._voyage = Voyage(self.sync, label, header, self._names, likes, inputs_of(changes, weight, number))
        self._voyage.depart(checks_names=is_new or not self._overlap)
        return self._flight

    def _receive(self, voyage: Voyage) -> None:
        flight = self._flight
        assert flight is not None
        headers, flight.means = voyage.arrive()
        self._voyage = None
        self._reducer.on_shared(self._courier)
        flight.starts_afresh = any(header["afresh"] for header in headers)
        self.sync.feedback.commit()
        self._reducer.agree_on_requests(headers)
        headers = self._courier.own_of(headers)
        self._reducer.equalise_rates(self.lane, headers, self._courier)
        if not flight.starts_afresh and len({header["anchors"] for header in headers}) > 1:
            anchors = {name: self._anchors[name] for name in flight.sent}
            self._courier.job.persist(lambda: consistency.check_drift(self._courier, anchors, self.lane.sync.updates))

    def _merge(self, flight: _Flight) -> None:
        self.settle()
        self._flight, parameters = None, self.parameters
        if flight.starts_afresh:
            consistency.average_differing(self._courier, "the averaging of replaced weights", parameters)
            self._anchors.drop(parameters)
            self.sync.feedback.load({}, {})
            self._velocities, self._wants_fresh_start, self._weights = {}, False, [0.0] * len(self._weights)
        for name in flight.means.keys() & parameters.keys() if not flight.starts_afresh else ():
            step, velocity = self._rule.step(flight.means[name], self._velocities.pop(name, None))
            if velocity is not None:
                self._velocities[name] = velocity
            self._anchors.move(name, parameters[name], step, flight.sent[name] if self._overlap else None)
        if flight.ends_period and (buffers := self._buffers()):
            consistency.average_differing(self._courier, "the averaging of buffers", buffers)


def _cut(parameters: Mapping[str, Tensor], count: int) -> list[list[str]]:
    """Fragments of whole tensors, as equal in size as that allows."""
    fragments: list[list[str]] = [[] for _ in range(count)]
    sizes = [0] * count
    for name in sorted(parameters, key=lambda name: -parameters[name].numel()):
        smallest = sizes.index(min(sizes))
        fragments[smallest].append(name)
        sizes[smallest] += parameters[name].numel()
    return fragments
