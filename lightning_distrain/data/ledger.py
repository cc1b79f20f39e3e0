"""Records who has drawn which batch of an epoch, so that a lost worker's batches are trained on by another.

Every worker keeps its own copy. They stay equal because all workers make the same calls at the same steps.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple


class Item(NamedTuple):
    """A share's batch at one step, or one of ``parts`` equal parts of it."""

    share: int
    position: int
    part: int = 0
    parts: int = 1


class Ledger:
    def __init__(self, parts_of: Callable[[int], int] = lambda _: 1) -> None:
        """Start empty. ``parts_of(share)`` is the number of parts to cut a share's batches into, to fit any worker."""
        self.owed: list[Item] = []
        """The batches whose step has come, but which no present worker has drawn."""
        self._unshared: dict[str, list[Item]] = {}
        """The batches that each worker has drawn since the last exchange. They would be lost with that worker."""
        self._unapplied: list[Item] = []
        """The batches exchanged since the optimizer was last called. No checkpoint has their gradients."""
        self._parts_of = parts_of

    @property
    def first_open(self) -> int | None:
        """The earliest position whose batches may still be needed."""
        return min((item.position for items in (self.owed, *self._unshared.values()) for item in items), default=None)

    @property
    def is_empty(self) -> bool:
        """Whether every batch so far has been applied, so that none can become owed."""
        return self.first_open is None and not self._unapplied

    def note_step(self, position: int, owners: Sequence[str | None], left_out: Collection[int] = ()) -> None:
        """Record that each share's owner has drawn its batch. The batch of a share without an owner becomes owed."""
        for share, owner in enumerate(owners):
            if share in left_out:
                continue
            if owner is None:
                self._owe(Item(share, position))
            else:
                self._unshared.setdefault(owner, []).append(Item(share, position))

    def note_held(self, worker: str, items: Iterable[Sequence[int]]) -> None:
        """Record that the worker has these batches' gradients from a checkpoint."""
        for item in items:
            self._unshared.setdefault(worker, []).append(Item(*item))

    def note_shared(self) -> None:
        self._unapplied += [item for items in self._unshared.values() for item in items]
        self._unshared.clear()

    def note_applied(self) -> None:
        self._unapplied.clear()

    def owe_all(self) -> None:
        """Mark as owed every batch that no optimizer has had, so that a resumed run trains on it again."""
        self._unshared[""], self._unapplied = self._unapplied, []
        self.keep_only(())

    def keep_only(self, workers: Collection[str]) -> None:
        """Treat everyone but ``workers`` as lost, and mark the batches that they had not exchanged as owed."""
        for lost in [each for each in self._unshared if each not in workers]:
            for item in self._unshared.pop(lost):
                self._owe(item)

    def rounds(self, holder_of: Callable[[Item], str]) -> int:
        """Return how many calls of ``next_round`` it takes until nothing is owed."""
        return max(Counter(map(holder_of, self.owed)).values(), default=0)

    def next_round(self, holder_of: Callable[[Item], str]) -> dict[str, Item]:
        """Give each worker the first owed item that ``holder_of`` assigns to it."""
        dealt: dict[str, Item] = {}
        for item in self.owed:
            dealt.setdefault(holder_of(item), item)
        for worker, item in dealt.items():
            self.owed.remove(item)
            self._unshared.setdefault(worker, []).append(item)
        return dealt

    def state(self) -> dict[str, Any]:
        unshared = {worker: list(map(list, items)) for worker, items in self._unshared.items()}
        return {"owed": list(map(list, self.owed)), "unshared": unshared, "unapplied": list(map(list, self._unapplied))}

    def load(self, state: dict[str, Any]) -> None:
        self.owed, self._unapplied = ([Item(*each) for each in state[key]] for key in ("owed", "unapplied"))
        self._unshared = {worker: [Item(*each) for each in items] for worker, items in state["unshared"].items()}

    def _owe(self, item: Item) -> None:
        parts = self._parts_of(item.share) if item.parts == 1 else 1
        self.owed += [item] if parts == 1 else [item._replace(part=part, parts=parts) for part in range(parts)]
        self.owed.sort(key=lambda each: each.position)
