"""A joiner's copy of the large tensors, which it keeps up to date until it is admitted. ``feed.py`` sends them."""

import inspect
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging import recipe
from lightning_distrain.averaging.consistency import is_harmless_drift
from lightning_distrain.averaging.norms import sketches
from lightning_distrain.local_sgd.outer.rule import outer_from
from lightning_distrain.local_sgd.streaming_diloco import outer_step
from lightning_distrain.log import log
from lightning_distrain.membership.elastic.admission import Wish
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.recovery import parcel
from lightning_distrain.recovery.feed import Place, policy_of, stream_name
from lightning_distrain.recovery.mailbox import Inbox
from lightning_distrain.replica.replica import Replica

WORTHWHILE_BYTES = 2 << 20
"""The parameters of a smaller model are simply handed over."""
_MOST_ATTEMPTS = 3
_POLL_SECONDS = 0.02
_REPORT_SECONDS = 10.0


class Prefetch:
    def __init__(self, job: ElasticJob, replica: Replica) -> None:
        self._job, self._replica, self._attempt = job, replica, 0
        self._inboxes: dict[str, Inbox] = {}
        self._planned: dict[str, int] = {}
        self._received: dict[str, int] = {}
        self._outer: dict[Place, tuple[Tensor, Tensor | None]] = {}
        """Under local steps, each parameter's anchor and outer velocity."""
        self._places: dict[str, set[Place]] = defaultdict(set)
        self._up_to_date: set[Place] = set()
        """The parameters of those feeders that have sent every update until the admission."""
        self._reported_at = time.monotonic()
        trained = (each for group in replica.groups for each in group.parameters.values() if each.requires_grad)
        if sum(each.nbytes for each in trained) >= WORTHWHILE_BYTES:
            self._start()

    def advance(self) -> Wish | None:
        """Apply what has arrived, and return what to ask of the members. Call it again and again."""
        view = self._job.quorum.view
        if self._inboxes and (not self._inboxes.keys() <= set(view.ids) or self._has_member_here()):
            self._start()
        if not self._read():
            time.sleep(_POLL_SECONDS)
        if not self._inboxes:
            return None
        unfinished = [each for each, inbox in self._inboxes.items() if not inbox.has_ended]
        is_ready = all(self._received[each] == self._planned.get(each) for each in unfinished)
        if not is_ready and any(self._planned.values()) and time.monotonic() - self._reported_at > _REPORT_SECONDS:
            self._reported_at, share = time.monotonic(), sum(self._received.values()) / sum(self._planned.values())
            log.info(f"Joining: {share:.0%} of the model has arrived, while the others go on training.")
        return Wish(self._attempt, tuple(self._inboxes), is_ready)

    def finish(self, seconds: float) -> None:
        """Apply the last updates, once this worker is admitted."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._job.alarm.is_set():
            if all(inbox.has_ended or each not in self._job.view.ids for each, inbox in self._inboxes.items()):
                return
            if not self._read():
                time.sleep(_POLL_SECONDS)

    def holdings(self) -> tuple[dict[str, Tensor], dict[Place, Tensor]]:
        """Return this worker's large tensors by their keys, and a sketch of each anchor."""
        replica, tensors = self._replica, dict[str, Tensor]()
        self._outer = {place: each for place, each in self._outer.items() if place in self._up_to_date}
        for place, (anchor, velocity) in self._outer.items():
            tensors |= dict(_local_tensors(replica, place, anchor, velocity))
        local = set(map(id, tensors.values()))
        states = (each for optimizer in replica.optimizer_steps for each in optimizer.state.values())
        values = [each for state in states if isinstance(state, dict) for each in state.values()]
        values += [each for module in replica.modules for each in (*module.parameters(), *module.buffers())]
        anchors = {place: sketches([anchor], anchor.device).cpu() for place, (anchor, _) in self._outer.items()}
        return tensors | parcel.by_digest(each for each in values if id(each) not in local), anchors

    def _has_member_here(self) -> bool:
        return any(member.host == self._job.quorum.me.host for member in self._job.quorum.view.members)

    def _start(self) -> None:
        self._attempt += 1
        first_of_host = {member.host: member.id for member in reversed(self._job.quorum.view.members)}
        is_useful = self._attempt <= _MOST_ATTEMPTS and not self._has_member_here()
        feeders, store = list(first_of_host.values()) if is_useful else [], self._job.quorum.store
        self._inboxes = {each: Inbox(store, stream_name(each, self._attempt)) for each in feeders}
        self._planned, self._received, self._outer = {}, dict.fromkeys(feeders, 0), {}
        self._places.clear()

    @torch.no_grad()
    def _read(self) -> bool:
        """Apply the next message of each feeder, and return whether there was any."""
        messages = {each: message for each, inbox in self._inboxes.items() if (message := inbox.take())}
        try:
            for feeder, (kind, *content) in messages.items():
                if kind == "changed":
                    self._start()
                    break
                if kind == "plan":
                    self._planned[feeder] = content[0]
                elif kind == "complete":
                    self._up_to_date |= self._places[feeder] if content[0] else set()
                elif kind == "tensors":
                    self._places[feeder].add(content[0])
                    self._received[feeder] += self._take_tensors(*content)
                else:
                    (self._step if kind == "step" else self._merge)(*content)
        except Exception as error:  # The script's optimizer may need more than a gradient.
            log.info(f"The others will wait while this worker joins, as it cannot repeat their steps: {error!r}")
            self._attempt = _MOST_ATTEMPTS
            self._start()
        return bool(messages)

    def _take_tensors(
        self, place: Place, shared: Tensor, velocity: Tensor | None, state: Any, on_cpu: list[str], is_local: bool
    ) -> int:
        group = self._replica.groups[place[0]]
        parameter = group.parameters[place[1]]
        parameter.data.copy_(shared)
        if is_local:
            self._outer[place] = (
                shared.to(parameter.device),
                None if velocity is None else velocity.to(parameter.device),
            )
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
            elif isinstance(value, Tensor) and key not in on_cpu:
                state[key] = value.to(parameter.device)
        assert group.optimizer is not None
        group.optimizer.state[parameter] = state
        return parameter.numel()

    def _step(self, number: int, recipes: dict[str, Any], settings: list[dict[str, Any]]) -> None:
        group = self._replica.groups[number]
        optimizer = group.optimizer
        assert optimizer is not None
        for own, theirs in zip(optimizer.param_groups, settings, strict=True):
            own.update(theirs)
        for name, parameter in group.parameters.items():
            parameter.grad = recipe.decode(recipes[name], parameter) if name in recipes else None
        try:
            inspect.unwrap(type(optimizer).step)(optimizer)  # Without the script's hooks, or ours.
        finally:
            for name in recipes:
                group.parameters[name].grad = None

    def _merge(self, number: int, recipes: dict[str, Any], outer: dict[str, Any], facts: dict[str, Any]) -> None:
        for name, each in recipes.items():
            anchor, velocity = self._outer[number, name]
            step, velocity = outer_step(outer_from(outer), anchor, velocity, recipe.decode(each, anchor), *facts[name])
            self._outer[number, name] = anchor.add_(step), velocity
            self._replica.groups[number].parameters[name].data.copy_(anchor)


def keys_for(replica: Replica, held: list[str], anchors: dict[Place, Tensor]) -> dict[str, str]:
    """On a member, map the digests of its tensors to the keys of those that the joiner may use in their place.

    Under local steps the joiner needs only the same anchors. It starts from them, with an optimizer's earlier state.
    """
    keys, offered = {each: each for each in held}, set(held)
    for place, theirs in anchors.items():
        policy = policy_of(replica, replica.groups[place[0]])
        own = None if policy is None else policy.outer_tensors(place[1])
        if own is not None and all(is_harmless_drift(torch.stack([sketches([own[0]], own[0].device).cpu(), theirs]))):
            keys |= {parcel.digest(each): key for key, each in _local_tensors(replica, place, *own) if key in offered}
    return keys


def _local_tensors(
    replica: Replica, place: Place, anchor: Tensor, velocity: Tensor | None
) -> Iterator[tuple[str, Tensor]]:
    group = replica.groups[place[0]]
    assert group.optimizer is not None
    parameter = group.parameters[place[1]]
    state = {f"state {key}": each for key, each in group.optimizer.state.get(parameter, {}).items()}
    for kind, each in ({"weights": parameter, "velocity": velocity, "anchor": anchor} | state).items():
        if each is not None and parcel.is_large(each):
            yield f"{place} {kind}", each
