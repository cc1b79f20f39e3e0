"""Who is in the job, and which part of it may go on after a loss."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple


class Member(NamedTuple):
    id: str
    """The id of this process. Its replacement has another."""
    slot: int
    """The rank that it was started with, or a higher number if it has made the job grow."""
    host: int
    address: str
    port: int
    """The port of its own store."""
    command: str = ""
    """A checksum of the command that started its host."""
    host_name: str = ""
    device: str = ""


class Division(NamedTuple):
    """A network partition of a view into equal halves, which may both go on training."""

    parent: str
    """The name of the view that was divided."""
    is_second: bool
    """Whether this is the half without that view's first worker."""


class Loss(IntEnum):
    """Why a worker is given up. If workers disagree on the reason, the highest value counts."""

    CUT_OFF = 1
    """The only kind that may still be training, on the other side of a partition."""
    FROZEN = 2
    DEAD = 3
    EVICTED = 4


@dataclass(frozen=True)
class View:
    """The members in rank order, which is the order in which they joined."""

    generation: int
    members: tuple[Member, ...]
    founders: int
    """How many of them have been there from the start."""
    has_quorum: bool = True
    losses: dict[str, int] = field(default_factory=dict)
    """The workers that were lost from the previous view: a ``Loss`` for each id."""
    results: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each survivor of the previous view: how many collectives of each subgroup it had the result of."""
    divisions: tuple[Division, ...] = ()
    """The divisions since the job last had all of its workers."""
    lost: list[str] = field(default_factory=list)
    """The ids of the latest workers that the job has gone on without, in this view or an earlier one."""

    @property
    def ids(self) -> list[str]:
        return [member.id for member in self.members]

    @property
    def name(self) -> str:
        """The generation and a checksum of the ids, so that the two sides of a partition have different names."""
        return f"{self.generation}-{zlib.crc32(' '.join(self.ids).encode()):x}"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "View":
        view = cls(**data)
        members, divisions = (Member(*each) for each in view.members), (Division(*each) for each in view.divisions)
        return replace(view, members=tuple(members), divisions=tuple(divisions))

    def strays(self, group_size: int) -> list[str]:
        """Return the ids of the members whose replica has lost a worker."""
        sizes = Counter(member.slot // group_size for member in self.members)
        return [member.id for member in self.members if sizes[member.slot // group_size] < group_size]

    def is_quorum_without(self, losses: Mapping[str, int]) -> bool:
        """Return whether more than half of those who may be training remain, or exactly half with the first one."""
        counted = [each for each in self.ids if losses.get(each, Loss.CUT_OFF) == Loss.CUT_OFF]
        kept = [each for each in counted if each not in losses]
        return self.has_quorum and (2 * len(kept), counted[0] in kept) >= (len(counted), True)

    def division_by(self, losses: Mapping[str, int]) -> Division | None:
        """Return the division if exactly half of those who may be training are cut off."""
        cut_off = sum(loss == Loss.CUT_OFF for each, loss in losses.items() if each in self.ids)
        if not self.has_quorum or cut_off != sum(each not in losses for each in self.ids):
            return None
        return Division(self.name, is_second=not self.is_quorum_without(losses))

    def division_from(self, other: "View") -> Division | None:
        """Return the division that has put these two views in opposite halves, or None."""
        return next((each for each in self.divisions if (each.parent, not each.is_second) in other.divisions), None)


def why_ending(view: View, losses: str, min_workers: int) -> str | None:
    """Return why the workers of this view cannot go on training, or None if they can."""
    if not view.has_quorum:
        return f"Training cannot go on here: {losses}, and the other side of the network may be going on."
    if (size := len(view.members)) < min_workers:
        losses = losses or "workers were lost"
        return f"Training cannot go on: {losses}, which leaves {size} of the min_workers={min_workers}."
    return None
