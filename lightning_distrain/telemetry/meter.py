"""Adds up one worker's steps, and learns the other workers' from their cards."""

import secrets
import socket
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lightning_distrain.comm.communicator import Courier
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.telemetry.resources import Stalls, memory_in_use
from lightning_distrain.telemetry.worker_stats import Card, Totals, pack_timeline

SAMPLING_STEPS = 25
"""Memory and norms are read once in so many steps."""
_RECENT_STEPS = 20


class Round(NamedTuple):
    """What all workers did between two of their cards, by rank."""

    cards: dict[int, Card]
    totals: dict[int, Totals]

    @property
    def transfer(self) -> float:
        """For each step. The worker that is blocked least waits for no other, only for the link."""
        return min(each.blocked / each.steps for each in self.totals.values())

    @property
    def travel(self) -> float:
        return min(each.travel / each.steps for each in self.totals.values())


class Meter:
    """Its memory depends on the number of workers, and not on that of the steps."""

    def __init__(self, courier: Courier) -> None:
        self.totals = Totals()
        self.recent: deque[Totals] = deque([self.totals], maxlen=_RECENT_STEPS + 1)
        """``totals`` after each of the latest steps."""
        self.cards: dict[int, Card] = {}
        self.transfer_seconds = self.travel_seconds = self.waiting_seconds = 0.0
        """Of the steps that all workers have told of."""
        self.on_round: Callable[[Round], None] | None = None
        """Set while profiling."""
        self.token = secrets.randbits(63) + 1
        self._courier, self._instruments = courier, courier.instruments
        self._stopwatch = courier.instruments.stopwatch
        self._stopwatch.enter(Phase.OUTSIDE)
        self._stopwatch.read(wait=True)
        self._stopwatch.spans.clear()
        self._host, self._memory = socket.gethostname(), memory_in_use(courier.device)
        self._stalls = Stalls(courier.device)
        self._origin = self._reading(0, 0, 0)
        self._steps = 0
        self._unread_cards: list[dict[int, bytes]] = []
        self._last_received: dict[int, bytes] = {}
        self._round_start: dict[int, Card] = {}
        self._publish()

    @property
    def own_card(self) -> Card:
        node_rank, is_profiling = self._courier.job.placement.node_rank, self.on_round is not None
        return Card(self.token, node_rank, is_profiling, self._host, self._memory, self.totals)

    @property
    def recent_step(self) -> Totals:
        return self.recent[-1].since(self.recent[0]).per_step()

    def enter(self, phase: Phase) -> None:
        self._stopwatch.enter(Phase.OUTSIDE if self._courier.job.is_detached else phase)

    def pause(self) -> None:
        """Until training goes on."""
        self._stopwatch.enter(Phase.OUTSIDE)

    def end_step(self, samples: int, payload_bytes: int) -> None:
        """Both count from the start."""
        self._steps += 1
        self._stopwatch.lap(partial(self._take_step, self._steps, samples, payload_bytes))
        self._unread_cards.append(dict(self._instruments.cards.received))
        # Many at once cost little more than one, whose code has left the caches.
        if self._stopwatch.keeps_spans or len(self._unread_cards) >= SAMPLING_STEPS:
            self.read_cards()

    def catch_up(self) -> None:
        """Waits for this worker's GPU, but for no other worker."""
        self._stopwatch.read(wait=True)
        self.read_cards()

    def read_cards(self) -> None:
        unread, self._unread_cards = self._unread_cards, []
        for received in (*unread, dict(self._instruments.cards.received)):
            self._take_cards(received)

    def _take_cards(self, received: dict[int, bytes]) -> None:
        if received == self._last_received:
            return
        self._last_received = received
        cards = {rank: card for rank in sorted(received) if (card := Card.unpack(received[rank])).token}
        own = next((rank for rank, card in cards.items() if card.token == self.token), None)
        if own is None:
            return
        self.cards, start = cards, self._round_start
        if [card.token for card in cards.values()] != [card.token for card in start.values()]:
            self._round_start = cards
        elif all(card.totals.steps > start[rank].totals.steps for rank, card in cards.items()):
            self._round_start = cards
            self._take_round(Round(cards, {r: card.totals.since(start[r].totals) for r, card in cards.items()}), own)

    def _take_round(self, latest: Round, own_rank: int) -> None:
        own = latest.totals[own_rank]
        transfer = latest.transfer * own.steps
        self.transfer_seconds += transfer
        self.waiting_seconds += max(0.0, own.blocked - transfer)
        self.travel_seconds += latest.travel * own.steps
        if self.on_round is not None:
            self.on_round(latest)

    def _take_step(self, steps: int, samples: int, payload_bytes: int) -> None:
        totals = self._reading(steps, samples, payload_bytes).since(self._origin)
        if self._stopwatch.keeps_spans:
            self._stalls.note_step(totals.compute - self.totals.compute)
        self.totals = totals._replace(stalled=self._stalls.seconds) if self._stalls.seconds else totals
        self.recent.append(self.totals)
        if steps == 1 or steps % SAMPLING_STEPS == 0:
            self._memory = memory_in_use(self._courier.device)
        self._publish()

    def _reading(self, steps: int, samples: int, payload_bytes: int) -> Totals:
        _, data, compute, backward, encoding, blocked = self._stopwatch.seconds
        travel = self._stopwatch.travel_seconds
        return Totals(steps, samples, data, compute + backward, encoding, blocked, backward, 0, travel, payload_bytes)

    def _publish(self) -> None:
        card, watch, cards = self.own_card, self._stopwatch, self._instruments.cards
        # One worker that profiles is enough for all to tell it more.
        watch.keeps_spans = card.is_profiling or any(map(Card.says_profiling, cards.received.values()))
        if watch.keeps_spans:
            card = card._replace(timeline=pack_timeline(watch.spans, self.recent_step.seconds))
        cards.own = card.pack()
