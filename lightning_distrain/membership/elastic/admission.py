"""Which of the workers that ask to join may do so.

A founder's *slot* is the rank that it was started with, and a replacement takes it. In a job that can grow, a worker
that finds no vacancy gets a random slot above those, and has no share until the data is dealt anew.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_distrain.config import MAX_WORKERS
from lightning_distrain.membership.elastic.view import Member, View
from lightning_distrain.membership.placement import Placement


class Wish(NamedTuple):
    """A joiner's request to be sent the large tensors before it is admitted."""

    attempt: int
    feeders: Sequence[str]
    """The ids of the members that should each send a part."""
    is_ready: bool


def new_number() -> int:
    """Return a number for a further slot or host, which no founder has."""
    return MAX_WORKERS + secrets.randbelow(1 << 30)


def vacancies(view: View, founders: int) -> list[int]:
    return sorted(set(range(founders)) - {member.slot for member in view.members})


def choose(requests: Iterable[Member], view: View, founders: int, most_workers: int, most_hosts: int) -> list[Member]:
    """Return those who are admitted. A further slot is given only while there are fewer than ``most_workers``."""
    members = list(view.members)
    for each in sorted(requests, key=lambda each: each.slot):
        hosts = {member.host for member in members}
        has_room = each.slot < founders or len(members) < most_workers
        is_free = all(member.slot != each.slot for member in members) and each.id not in view.lost
        if has_room and is_free and (not most_hosts or len(hosts | {each.host}) <= most_hosts):
            members.append(each)
    return members[len(view.members) :]


def should_start_again(me: Member, view: View, placement: Placement) -> bool:
    """Return whether a waiting worker needs another slot, because its own is taken or a founder's has become free."""
    if me.id in view.ids or not placement.most_hosts:
        return False
    if placement.further_slot:
        return bool(vacancies(view, placement.world_size))
    return any(member.slot == me.slot and member.host != me.host for member in view.members)
