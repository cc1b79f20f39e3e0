"""The job's store, through which workers explain a failed collective, and agree on things without a collective."""

import threading
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_distrain.errors import CommunicationError, Interrupted
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.rendezvous import first_line

_PATIENCE_SECONDS = 1.0
_VERDICT_SECONDS = 60.0
_MEMOS_KEPT = 32


Memos = dict[str, tuple[int, dict[str, str]]]
"""The entries to copy to the next store: for each subject, a version and its keys and values."""


class ElasticStoreState(NamedTuple):
    """What a ``JobStore`` needs in an elastic job, whose store is replaced at each reconfiguration."""

    alarm: threading.Event
    guard: Callable[[Callable[[], str]], str]
    slots: list[int]
    memos: Memos


class JobStore:
    """Reads and writes the store with a time limit, because the worker that serves it may be dead or frozen."""

    def __init__(
        self, store: dist.Store | None, placement: Placement, elastic: ElasticStoreState | None = None
    ) -> None:
        self._store, self._placement, self._elastic = store, placement, elastic
        self._slots = list(range(placement.world_size)) if elastic is None else elastic.slots
        self._alarm = threading.Event() if elastic is None else elastic.alarm
        self.memos: Memos = {} if elastic is None else elastic.memos

    def remember(self, subject: str, version: int, entries: dict[str, str]) -> None:
        """Record entries that are in the store, so that ``carry_over`` can copy them to the next one."""
        if self._elastic is not None:
            self.memos.pop(subject, None)
            self.memos[subject] = version, entries
            if len(self.memos) > _MEMOS_KEPT:
                del self.memos[next(iter(self.memos))]

    def carry_over(self, share: Callable[[Any], list[Any]]) -> None:
        """Copy the newest of all workers' memos into the new store. ``share`` gathers a value from every worker."""
        memos = sorted((memo for each in share(self.memos) for memo in each.values()), key=lambda memo: memo[0])
        entries = {key: value for _, each in memos for key, value in each.items()}
        if entries and self._placement.rank == 0:
            assert self._store is not None
            try:
                for entry in entries.items():
                    self._store.set(*entry)
                self._store.check(list(entries))  # A set does not wait for the store.
            except RuntimeError as error:
                raise Interrupted(first_line(error)) from None
        share(None)

    def round_trip(self) -> float:
        """Return the seconds that the store takes to answer, or 0 if it does not."""

        def measure(store: dist.Store) -> str:
            return str(min(timeit.repeat(lambda: store.check(["failure"]), number=1, repeat=3)))

        return float(self._ask(measure, _VERDICT_SECONDS / 20) or 0)

    def post_waiting(self, label: str) -> None:
        """Record which collective this worker is waiting in. An empty label clears the record."""
        self._ask(lambda store: store.set(f"waiting/{self._placement.rank}", label))

    def post_failure(self, error: BaseException) -> None:
        note = f"Worker {self._placement.rank} failed with {type(error).__name__}: {first_line(error)[:500]}"
        if self._elastic is None:
            self._ask(lambda store: store.compare_set("failure", "", note))

    def first_failure(self) -> str | None:
        if self._elastic is not None:
            return None
        return self._ask(lambda store: _read(store, "failure"))

    def whereabouts(self) -> str | None:
        """Describe which collective each worker is waiting in, or return None if the store does not answer."""

        def collect(store: dist.Store) -> str:
            places = [_read(store, f"waiting/{rank}") for rank in range(self._placement.world_size)]
            return describe_places([f"in {place}" if place else "in no collective of ours" for place in places])

        return self._ask(collect)

    def first_note(self, key: str, note: str) -> str:
        """Return what the first worker to call this has stored under ``key``, or ``note`` if the store is silent."""
        return self._ask(lambda store: store.compare_set(key, "", note).decode()) or note

    def raise_flag(self, name: str) -> None:
        """Set a flag that all workers can read. This does not block, so a signal handler may call it."""
        question = partial(self._ask, lambda store: store.set(f"flag/{name}", "up"), _VERDICT_SECONDS)
        threading.Thread(target=question, daemon=True).start()

    def has_flag(self, name: str) -> bool:
        return bool(self._ask(lambda store: _read(store, f"flag/{name}")))

    def all_come(self, store_key: str, seconds: float) -> bool:
        """Return whether every worker calls this within ``seconds`` of the first. All callers get the same answer.

        This is not a collective, so it does not disturb workers that never call it, whatever they are waiting in.
        """
        verdict, deadline = f"meeting/{store_key}/verdict", time.monotonic() + seconds
        if self._store is None or self._placement.world_size == 1:
            return True

        def ask(store: dist.Store) -> str:
            is_last = store.add(f"meeting/{store_key}/count", 1) == self._placement.world_size
            while not is_last and not store.check([verdict]) and time.monotonic() < deadline:
                time.sleep(0.01)
            return store.compare_set(verdict, "", "yes" if is_last else "no").decode()

        answer = self.require("the agreement to stop", ask, seconds + _VERDICT_SECONDS)
        self.remember(verdict, 0, {verdict: answer})
        return answer == "yes"

    def anyone_has(self, store_key: str, item: int, has_it: bool, seconds: float) -> bool:
        """Return whether any worker has item number ``item``. Every worker calls this for each item in turn, but only
        those that have run out wait for the others."""
        own, deadline = self._slots[self._placement.rank], time.monotonic() + seconds
        key = f"{store_key}/{'has' if has_it else 'ended'}/{own}"
        self.remember(key, item, {key: str(item)})

        def ask(store: dist.Store) -> str:
            store.set(key, str(item))
            while not has_it:
                have_all_ended = store.check([f"{store_key}/ended/{slot}" for slot in self._slots])
                if any(int(_read(store, f"{store_key}/has/{slot}") or -1) >= item for slot in self._slots):
                    break
                if have_all_ended:
                    return "no"
                if time.monotonic() > deadline or self._alarm.wait(0.002) or store.check(["failure"]):
                    raise RuntimeError
            return "yes"

        return self.require("its wait for the others to end the epoch", ask, seconds) == "yes"

    def require(self, label: str, question: Callable[[dist.Store], str], seconds: float) -> str:
        """Return the answer to ``question``, or raise if none comes. Call it only inside ``retry_on_reconfigure``."""

        def wait() -> str:
            start = time.monotonic()
            if (answer := self._ask(question, seconds)) is not None:
                return answer
            is_loss = self._elastic is not None and time.monotonic() - start < seconds
            raise (Interrupted if is_loss else CommunicationError)(
                f"Worker {self._placement.rank} could not finish {label}. "
                + (self.first_failure() or f"A worker has ended, or did not answer within {seconds:g} s.")
            )

        return wait() if self._elastic is None else self._elastic.guard(wait)

    def _ask(self, question: Callable[[dist.Store], object], seconds: float = _PATIENCE_SECONDS) -> str | None:
        """Return the answer to ``question``, or None. It runs in a thread, as a frozen store ignores time-outs."""
        answers, deadline = [], time.monotonic() + seconds

        def run(store: dist.Store) -> None:
            with suppress(RuntimeError):
                answers.append(question(store))

        if self._store is not None and not self._alarm.is_set():
            thread = threading.Thread(target=run, args=(self._store,), daemon=True)
            thread.start()
            while thread.is_alive() and time.monotonic() < deadline and not self._alarm.is_set():
                thread.join(0.05)
        return answers[0] if answers and isinstance(answers[0], str) else None


def describe_places(places: list[str], ranks: Sequence[int] = ()) -> str:
    """Return text like "worker 0 is in x; workers 1, 2 are in y". ``ranks`` defaults to 0, 1, 2 and so on."""
    ranks_at = defaultdict(list)
    for rank, place in zip(ranks or range(len(places)), places, strict=True):
        ranks_at[place].append(str(rank))
    return "; ".join(
        f"worker {there[0]} is {place}" if len(there) == 1 else f"workers {', '.join(there)} are {place}"
        for place, there in ranks_at.items()
    )


def _read(store: dist.Store, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""
