"""Notes in the job's store, from which a failed collective is explained, and a meeting that needs none."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch.distributed as dist

from lightning_distrain.cluster.membership import Placement
from lightning_distrain.cluster.rendezvous import first_line
from lightning_distrain.errors import CommunicationError

_PATIENCE_SECONDS = 1.0


class Noticeboard:
    """Notes are a best effort: the store's host may be the worker that died or froze."""

    def __init__(self, store: dist.Store | None, placement: Placement) -> None:
        self._store = store
        self._placement = placement

    def post_waiting(self, label: str) -> None:
        """An empty label takes the note down."""
        self._ask(lambda store: store.set(f"waiting/{self._placement.rank}", label))

    def post_failure(self, error: BaseException) -> None:
        note = f"Worker {self._placement.rank} failed with {type(error).__name__}: {first_line(error)[:500]}"
        self._ask(lambda store: store.compare_set("failure", "", note))

    def first_failure(self) -> str | None:
        return self._ask(lambda store: _read(store, "failure"))

    def whereabouts(self) -> str | None:
        """Who is waiting in what."""

        def collect(store: dist.Store) -> str:
            places = [_read(store, f"waiting/{rank}") for rank in range(self._placement.world_size)]
            return describe_places([f"in {place}" if place else "in no collective of ours" for place in places])

        return self._ask(collect)

    def all_come(self, occasion: str, seconds: float) -> bool:
        """Whether every worker asks this within ``seconds`` of the first. All who ask get the same answer.

        It is no collective, so the workers that never ask are not disturbed, whatever they are waiting in.
        """
        store, verdict = self._store, f"occasion/{occasion}/verdict"
        if store is None or self._placement.world_size == 1:
            return True
        is_last = store.add(f"occasion/{occasion}/count", 1) == self._placement.world_size
        deadline = time.monotonic() + seconds
        while not is_last and not store.check([verdict]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return store.compare_set(verdict, "", "yes" if is_last else "no") == b"yes"

    def anyone_has(self, occasion: str, item: int, has_it: bool, seconds: float) -> bool:
        """Whether any worker has an item of this number. Each asks of one after another, but only those that have run
        out wait for an answer."""
        ranks, deadline = range(self._placement.world_size), time.monotonic() + seconds
        if has_it:
            assert self._store is not None
            with suppress(RuntimeError):
                self._store.set(f"{occasion}/has/{self._placement.rank}", str(item))
            return True

        def ask(store: dist.Store) -> str:
            store.set(f"{occasion}/ended/{self._placement.rank}", "yes")
            while time.monotonic() < deadline and not store.check(["failure"]):
                have_all_ended = store.check([f"{occasion}/ended/{rank}" for rank in ranks])
                if any(int(_read(store, f"{occasion}/has/{rank}") or -1) >= item for rank in ranks):
                    return "yes"
                if have_all_ended:
                    return "no"
                time.sleep(0.002)
            raise RuntimeError

        return self.insist("its wait for the others to end the epoch", ask, seconds) == "yes"

    def insist(self, label: str, question: Callable[[dist.Store], str], seconds: float) -> str:
        """For an answer that the worker cannot do without."""
        if (answer := self._ask(question, seconds)) is None:
            raise CommunicationError(
                f"Worker {self._placement.rank} could not finish {label}. "
                + (self.first_failure() or f"A worker has ended, or did not answer within {seconds:g} s.")
            )
        return answer

    def _ask(self, question: Callable[[dist.Store], object], seconds: float = _PATIENCE_SECONDS) -> str | None:
        """In a thread, because a frozen store blocks its clients past their time-out."""
        answers = []

        def run(store: dist.Store) -> None:
            with suppress(RuntimeError):
                answers.append(question(store))

        if self._store is not None:
            thread = threading.Thread(target=run, args=(self._store,), daemon=True)
            thread.start()
            thread.join(seconds)
        return answers[0] if answers and isinstance(answers[0], str) else None


def describe_places(places: list[str], ranks: Sequence[int] = ()) -> str:
    """``worker 0 is in x; workers 1, 2 are in y``, from each worker's place. ``ranks``: if not 0, 1, ..."""
    ranks_at = defaultdict(list)
    for rank, place in zip(ranks or range(len(places)), places, strict=True):
        ranks_at[place].append(str(rank))
    return "; ".join(
        f"worker {there[0]} is {place}" if len(there) == 1 else f"workers {', '.join(there)} are {place}"
        for place, there in ranks_at.items()
    )


def _read(store: dist.Store, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""
