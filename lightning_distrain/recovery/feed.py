"""Sends a joiner the large tensors in the background, while training goes on. ``prefetch.py`` is the other side.

One worker of each host sends a part of the parameters, a few after each step, with their optimizer's state. From then
on it also sends their compressed updates, which the joiner applies itself. This only saves time: the handover at the
end sends whatever the joiner's copy lacks.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.plan import is_compressed
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.local_sgd.streaming_diloco import StreamingDiLoCo
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.membership.elastic.view import Member
from lightning_distrain.recovery import parcel
from lightning_distrain.recovery.mailbox import Outbox
from lightning_distrain.replica.replica import Replica

_FIRST_BACKLOG = 8 << 20
_LONGEST_BACKLOG = 1 << 30
_MOST_STALLED_STEPS = 200

Place = tuple[int, str]
"""A gradient group's number, and a parameter's name in it."""


def stream_name(feeder: str, attempt: int) -> str:
    return f"feed/{feeder}/{attempt}"


def policy_of(replica: Replica, group: GradientGroup) -> StreamingDiLoCo | None:
    policy = replica.local.policies.get(group) if replica.local is not None and replica.steps_alone else None
    return policy if isinstance(policy, StreamingDiLoCo) else None


class _Listed(NamedTuple):
    """The names of a group's parameters whose updates can be repeated, and what they were chosen from."""

    names: list[str]
    parameters: dict[str, Tensor]
    codec: Packed
    active: list[str]


class _Feed:
    """What is sent to one joiner."""

    def __init__(self, outbox: Outbox, places: list[Place], setting: object) -> None:
        self.outbox, self.waiting, self.setting = outbox, deque(places), setting
        self.sent: set[Place] = set()
        self.allowance = _FIRST_BACKLOG
        """The backlog up to which more parameters are added."""
        self.stalled_steps = self.last_backlog = 0
        self.is_open = True

    def send(self, kind: str, *content: object) -> None:
        size = sum(each.nbytes for each in tree_leaves(content) if isinstance(each, Tensor))
        self.outbox.send((kind, *content), size)

    def close(self) -> None:
        self.is_open, self.sent = False, set()
        self.outbox.close()


class Feeds:
    def __init__(self, job: ElasticJob, replica: Replica) -> None:
        self._job, self._replica = job, replica
        self._feeds: dict[tuple[Member, int], _Feed] = {}
        self._listed: dict[GradientGroup, _Listed] = {}

    def note_update(self, group: GradientGroup) -> None:
        """Pass on the gradient that the optimizer has just applied, and the settings that it had."""
        if self._feeds and not self._replica.steps_alone and group.optimizer is not None:
            settings = [{key: each[key] for key in each.keys() - {"params"}} for each in group.optimizer.param_groups]
            gradients = {name: each.grad for name, each in group.parameters.items() if each.grad is not None}
            self._pass_on(group, group.averager, gradients, "step", _copied(settings))

    @torch.no_grad()
    def after_step(self) -> None:
        """Start and end feeds as the joiners ask, and give each link more to send."""
        if not self._feeds and not self._job.quorum.wishes:
            return
        self._follow_wishes(may_feed=True)
        for feed in (each for each in self._feeds.values() if each.is_open):
            if feed.setting != self._setting():
                feed.send("changed")
                feed.close()
            elif feed.outbox.backlog > _LONGEST_BACKLOG + feed.allowance or feed.stalled_steps > _MOST_STALLED_STEPS:
                feed.close()  # The link cannot keep up with the updates.
            elif feed.waiting:
                self._top_up(feed)
        self._record_for_feeds()

    def decline(self) -> None:
        """Tell the joiners not to wait, because no step will be taken without them."""
        self._follow_wishes(may_feed=False)
        self.close()

    def close(self, ids: list[str] | None = None) -> None:
        """End the feeds to these workers, or all."""
        for (joiner, _), feed in self._feeds.items():
            if feed.is_open and (ids is None or joiner.id in ids):
                feed.send("complete", feed.setting == self._setting())
                feed.close()
        self._listed.clear()
        self._record_for_feeds()

    def _follow_wishes(self, may_feed: bool) -> None:
        me, wishes = self._job.worker_id, self._job.quorum.wishes
        wanted = {(joiner, wish.attempt): wish.feeders for joiner, wish in wishes.items() if me in wish.feeders}
        for key in self._feeds.keys() - wanted.keys():
            self._feeds.pop(key).close()
        for (joiner, attempt), feeders in sorted(wanted.items()):
            # The other workers of a new host get the state from its first.
            has_sibling = any(other.host == joiner.host and feed.is_open for (other, _), feed in self._feeds.items())
            if (joiner, attempt) not in self._feeds and not has_sibling and self._job.would_admit(joiner):
                places = self._own_part(feeders.index(me), len(feeders)) if may_feed else []
                outbox = Outbox(joiner, stream_name(me, attempt))
                self._feeds[joiner, attempt] = feed = _Feed(outbox, places, self._setting())
                feed.send("plan", sum(self._parameter(place).numel() for place in places))

    def _own_part(self, index: int, count: int) -> list[Place]:
        """Return this feeder's part of the parameters whose updates can be repeated."""
        sizes, own = [0] * count, []
        groups = enumerate(self._replica.groups)
        places = [(number, name) for number, group in groups for name in self._repeatable(group)]
        for place in sorted(places, key=lambda place: (-self._parameter(place).numel(), place)):
            sizes[smallest := sizes.index(min(sizes))] += self._parameter(place).numel()
            own += [place] * (smallest == index)
        return own[::-1]

    def _repeatable(self, group: GradientGroup) -> list[str]:
        """Return the names of the group's parameters whose updates can be repeated. It is asked after each step."""
        if (averager := self._averager(group)) is None or not isinstance(codec := averager.compressor, Packed):
            return []
        known, parameters, active = self._listed.get(group), group.parameters, list(group.active)
        if known is None or known.parameters is not parameters or known.codec is not codec or known.active != active:
            large = ((name, each) for name, each in parameters.items() if each.requires_grad and parcel.is_large(each))
            names = [name for name, each in large if is_compressed(each, codec)]
            known = self._listed[group] = _Listed(names, parameters, codec, active)
        return known.names

    def _averager(self, group: GradientGroup) -> Averager | None:
        if not self._replica.steps_alone:
            return None if group.optimizer is None else group.averager
        return None if (policy := policy_of(self._replica, group)) is None else policy.averager

    def _setting(self) -> object:
        return [(policy_of(self._replica, group), self._repeatable(group)) for group in self._replica.groups]

    def _parameter(self, place: Place) -> Tensor:
        return self._replica.groups[place[0]].parameters[place[1]]

    def _top_up(self, feed: _Feed) -> None:
        if feed.sent and not feed.outbox.backlog:
            feed.allowance = min(2 * feed.allowance, _LONGEST_BACKLOG)  # The link has stood idle.
        backlog, feed.stalled_steps = feed.outbox.backlog, feed.stalled_steps + 1
        while feed.waiting and feed.outbox.backlog < feed.allowance:
            group, name = self._replica.groups[feed.waiting[0][0]], feed.waiting[0][1]
            assert group.optimizer is not None
            parameter, policy = group.parameters[name], policy_of(self._replica, group)
            shared = (parameter, None) if policy is None else policy.outer_tensors(name)
            if shared is None:
                feed.waiting.rotate()
                break
            state = dict(group.optimizer.state.get(parameter, {}))
            on_cpu = [key for key, each in state.items() if isinstance(each, Tensor) and each.is_cpu]
            feed.send("tensors", feed.waiting[0], *_copied((*shared, state)), on_cpu, policy is not None)
            feed.sent.add(feed.waiting.popleft())
            feed.stalled_steps = 0
        feed.stalled_steps *= backlog >= feed.last_backlog
        feed.last_backlog = backlog

    def _record_for_feeds(self) -> None:
        for number, group in enumerate(self._replica.groups):
            names = {name for feed in self._feeds.values() for each, name in feed.sent if each == number}
            policy = policy_of(self._replica, group)
            group.averager.recorded = names if policy is None else set()
            if policy is not None:
                policy.averager.recorded, policy.on_merge = names, self._note_merge if names else None

    def _note_merge(self, policy: StreamingDiLoCo, means: dict[str, Tensor], facts: dict[str, Any]) -> None:
        self._pass_on(policy.group, policy.averager, means, "merge", policy.rule.outer.state(), facts)

    def _pass_on(
        self, group: GradientGroup, averager: Averager, results: dict[str, Tensor], kind: str, *more: object
    ) -> None:
        number, recipes, averager.recipes = self._replica.groups.index(group), averager.recipes, {}
        made = {name: recipes[name].for_result(results[name]) for name in recipes.keys() & results.keys()}
        for feed in self._feeds.values():
            if names := [name for name in results if (number, name) in feed.sent]:
                if all(name in made and made[name]["factor"] is not None for name in names):
                    feed.send(kind, number, {name: made[name] for name in names}, *more)
                else:
                    feed.close()  # As when the script clips by value, the joiner could not repeat this update.


def _copied(value: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), value)
