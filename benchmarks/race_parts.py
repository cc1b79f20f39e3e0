"""The measurements of ``benchmarks.race``. Runs in a worker."""

import gc
import math
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.methods import UNTIMED_STEPS, Job, Loop, evaluate, on_first
from lightning_distrain.app.vision import ConvNet

TUNING_SEED = 100
MOST_STEPS = 1600
_TURN_STEPS = 16
_MOST_STEPS_UNSEEN = 3 * _TURN_STEPS
# At a constant rate, the loss of its latest weights jumps so much that the first to pass a target wins by luck.
_TURNS_AVERAGED: dict[type, int] = {ConvNet: 4}


@dataclass
class Racer:
    """Trains at a constant rate after the warm-up, so that no method has to guess how many steps it will need."""

    loop: Loop
    job: Job
    target: float
    seconds: float = 0.0
    turns: list[float] = field(default_factory=list)
    """The seconds of a step in each."""
    losses: list[tuple[int, float, float]] = field(default_factory=list)
    """Steps, seconds and the validation loss."""
    next_look: float = 10 * _TURN_STEPS
    recent_weights: deque[Tensor] = field(default_factory=deque)

    @classmethod
    def of(cls, method: str, job: Job, seed: int, notch: int, target: float) -> "Racer":
        """Each notch multiplies the job's usual rate by the root of 2."""
        loop, turns = Loop(method, job, seed, math.inf, 2 ** (notch / 2)), _TURNS_AVERAGED.get(job.model, 1)
        return cls(loop, job, target, recent_weights=deque(maxlen=turns))

    @property
    def steps(self) -> int:
        return _TURN_STEPS * len(self.turns)

    @property
    def has_arrived(self) -> bool:
        return bool(self.losses) and self.losses[-1][2] <= self.target

    def goes_on(self, most_steps: float = MOST_STEPS) -> bool:
        has_diverged = bool(self.losses) and not math.isfinite(self.losses[-1][2])
        return not self.has_arrived and not has_diverged and self.steps < most_steps

    def take_turn(self) -> None:
        self.turns.append(on_first(self.loop.measure(_TURN_STEPS)[0]))
        self.seconds += _TURN_STEPS * self.turns[-1]
        self.recent_weights.append(parameters_to_vector(self.loop.module.parameters()).detach())

    def look_if_due(self) -> None:
        """Off the clock. The next look is before the present slope would reach the target."""
        if self.steps < self.next_look:
            return
        loss = evaluate(self._mean_model(), self.job.data.val_dataloader(), is_shared=True)["loss"]
        steps, _, earlier = self.losses[-1] if self.losses else (0, 0, math.inf)
        self.losses.append((self.steps, self.seconds, loss))
        ahead = (loss - self.target) * (self.steps - steps) / max(abs(earlier - loss), 1e-9)
        self.next_look = self.steps + min(max(0.7 * ahead, _TURN_STEPS), _MOST_STEPS_UNSEEN)

    def _mean_model(self) -> nn.Module:
        """Over the recent turns and over the workers, whose weights differ under local steps."""
        module, mean = self.job.model(), torch.stack(list(self.recent_weights)).mean(0)
        dist.all_reduce(mean)
        vector_to_parameters(mean / dist.get_world_size(), module.parameters())
        return module

    def result(self) -> dict[str, Any]:
        """The target is taken to be passed on a straight line between the last two evaluations."""
        steps = reached = None
        if self.has_arrived:
            before, after = self.losses[-2:] if len(self.losses) > 1 else self.losses * 2
            share = (before[2] - self.target) / (before[2] - after[2]) if before != after else 0
            steps, reached = (old + share * (new - old) for old, new in zip(before[:2], after[:2], strict=True))
        tuning = getattr(getattr(self.loop.model, "_engine", None), "tuning", None)
        choice = None if tuning is None else tuning.choice
        return {"reached": reached, "steps": steps, "turns": self.turns, "losses": self.losses, "choice": choice}


def tune_rate(job: Job, method: str, target: float, notch: int) -> dict[str, Any]:
    """Walks from ``notch`` until both neighbours need more steps, on a seed that no race uses."""
    tried: dict[int, float] = {}

    def attempt(notch: int) -> None:
        racer = Racer.of(method, job, TUNING_SEED, notch, target)
        most_steps = min([MOST_STEPS, *tried.values()])
        while racer.goes_on(most_steps):
            racer.take_turn()
            racer.next_look = min(racer.next_look, most_steps)
            racer.look_if_due()
        tried[notch] = racer.result()["steps"] or math.inf
        if dist.get_rank() == 0:
            print(f"  {method} at {2 ** (notch / 2):.2f} x the rate: {racer.losses[-1]}", file=sys.stderr, flush=True)

    attempt(notch)
    while untried := [each for each in (notch - 1, notch + 1) if each not in tried]:
        attempt(untried[0])
        notch = min(tried, key=lambda each: tried[each])
    return {"notch": notch, "steps": tried[notch], "tried": tried}


def time_steps(job: Job, methods: list[str]) -> dict[str, float]:
    """Roughly, to pick the peers that can win."""
    loops = {method: Loop(method, job, 0, math.inf) for method in methods}
    for loop in loops.values():
        loop.train(UNTIMED_STEPS)
    rounds = [{method: loop.measure(2)[0] for method, loop in loops.items()} for _ in range(3)]
    return {method: min(each[method] for each in rounds) for method in methods}


def race(job: Job, notches: dict[str, int], target: float, seed: int) -> dict[str, Any]:
    """Whichever method has had the least time takes the next turn, so the machine's moods fall on all alike."""
    racers = {method: Racer.of(method, job, seed, notch, target) for method, notch in notches.items()}
    ours, alone = racers["auto_tune"], Racer.of("no_communication", job, seed, 0, target)
    gc.collect()
    gc.freeze()
    while running := [racer for racer in racers.values() if racer.goes_on()]:
        racer = min(running, key=lambda each: each.seconds)
        racer.take_turn()
        if racer is ours and len(ours.turns) % 3 == 0:
            alone.take_turn()
        racer.look_if_due()
    return {method: racer.result() for method, racer in (racers | {"no_communication": alone}).items()}


PARTS: dict[str, Callable[..., object]] = {"tune_rate": tune_rate, "time_steps": time_steps, "race": race}
