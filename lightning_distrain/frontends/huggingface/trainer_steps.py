"""Runs Trainer's optimizer steps on batches that are drawn one at a time.

Trainer reads a step's batches ahead, to count their tokens on all workers. That costs a round trip, and leaves no room
for a lost worker's batches. So it is given empty slots, and each batch counts by its own tokens in the weighted mean.
"""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_distrain.data.batch import copy_containers
from lightning_distrain.data.loader import has_exact_length, is_indexed, length_of
from lightning_distrain.frontends.huggingface.base_accelerator import BaseAccelerator
from lightning_distrain.frontends.huggingface.loader import PreparedLoader
from lightning_distrain.frontends.huggingface.token_count import CountWatch
from lightning_distrain.patching import replace_method, replaced
from lightning_distrain.rng import random_state


class TrainerSteps:
    def __init__(self, trainer: Any, accelerator: BaseAccelerator, loader: PreparedLoader) -> None:
        self.loader = loader
        self.drawn = 0
        """The number of this worker's own batches in the step that is under way."""
        self.losses: dict[int, tuple[float, float]] = {}
        """For each step that is not yet logged, the weighted sum of this worker's losses, and the sum of weights."""
        self._trainer, self._accelerator, self._engine = trainer, accelerator, accelerator._training_engine()
        self._batches: Generator[Any, None, None] | None = None
        self._first: Any = None
        self._slots_left, self._is_complete = 0, True
        self._next_epoch: int | None = None
        self._random_at_first: dict[str, Any] | None = None
        self._count_items: Callable[..., Any]
        self._count = CountWatch()

    @property
    def epoch(self) -> float:
        """The epochs so far, as Trainer counts them."""
        (number, epoch), args = self.loader.training.current, self._trainer.args
        steps = length_of(self.loader.training) or args.max_steps * args.gradient_accumulation_steps
        return float(number + epoch.position / steps)

    def get_batch_samples(self, original: Callable[..., Any], _: object, count: int, device: object) -> Any:
        """Draw the step's first batch, and return ``count`` empty slots, or none if the epoch is over."""
        state, control, is_first_step = self._trainer.state, self._trainer.control, self._next_epoch is None
        if state.global_step >= state.max_steps:
            control.should_training_stop = True
            return [], None
        self._count_items, self._first = original, self._draw()
        if self._first is None and is_first_step:  # The saved place was at the end of its epoch.
            self._first = self._draw()
        if self._first is None:
            control.should_epoch_stop = True
            return [], None
        if is_first_step:  # Trainer is about to load the state from before this draw.
            self._random_at_first = random_state.capture(self._engine.comm.device)
        self.drawn = self.drawn if self.loader.training.is_extra else 1
        self._slots_left, self._is_complete = count, False
        return [{} for _ in range(count)], None

    def training_step(self, original: Callable[..., Tensor], model: nn.Module, slot: dict[str, Any], *_: Any) -> Tensor:
        """Train on the slot's batch and on any of lost workers. The last slot takes all that are left of the step."""
        if (generators := self._random_at_first) is not None:
            self._random_at_first = None
            random_state.restore(generators, self._engine.comm.device)
        self._slots_left -= 1
        batches, loss = [], torch.zeros((), device=self._accelerator.device)
        while not self._is_complete:
            batch, self._first = self._draw() if self._first is None else self._first, None
            batches.append(self._accelerator._placed(batch, self.loader))
            is_real = not self._engine.data.weights.is_stand_in
            loss, owes = self._train_on(original, model, copy_containers(batches[-1]))
            batches = batches if is_real else batches[:-1]
            if self._slots_left and not owes:
                break
        slot.update(batches[0] if len(batches) == 1 else self._for_counting(batches))
        return loss

    def end_epoch(self) -> None:
        """End the pass over the loader, unless it has batches that Trainer's count of steps has left out."""
        control = self._trainer.control
        if self._batches is None:
            return
        if control.should_epoch_stop or control.should_training_stop or not is_indexed(self.loader.source):
            self.close()
        elif self.loader.training.is_at_end():
            self._draw()

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._note_end()

    def _draw(self) -> Any:
        training = self.loader.training
        if self._batches is None:
            if self._next_epoch is None:
                training.skipped = self.loader.skipped
            else:  # Trainer's own number starts at 0 in a worker that has joined.
                training.next_epoch = self._next_epoch
            self._batches = (batch for batch in training)
        batch = next(self._batches, None)
        self._next_epoch = training.next_epoch
        if batch is None:
            self._note_end()
        else:
            self.drawn += not training.is_extra
        return batch

    def _note_end(self) -> None:
        self._batches = None
        if self._engine.loop is not None:  # Trainer's state, unlike a hand-written loop's, is whole at any time.
            self._engine.loop.checkpoints.note_pass_end(None)

    def _train_on(self, step: Callable[..., Tensor], model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, bool]:
        """Run one forward and backward pass. Return its loss, and whether a lost worker's batch comes next."""
        trainer, engine, (_, epoch) = self._trainer, self._engine, self.loader.training.current
        window = trainer.current_gradient_accumulation_steps = self._window()
        is_last = self.drawn >= trainer.args.gradient_accumulation_steps or not epoch.has_more(lookahead=True)
        if engine.loop is not None:
            engine.loop.has_just_stepped = False
        with ExitStack() as stack:
            for module in () if is_last else engine.replica.modules:
                stack.enter_context(engine.no_sync(module))
            stack.enter_context(replaced(trainer.args, average_tokens_across_devices=False))
            items = self._count_items(iter([batch]), 1, trainer.args.device)[1]
            stack.callback(replace_method(self._accelerator, "backward", partial(self._backward, items, window)))
            with replaced(self._accelerator, _gain=window, _stands_for_all=True), engine.data.random.step():
                # As if the step's other batches were like this one. However the loss is scaled for accumulation, by
                # the count or by the number of batches, multiplying by that number then gives this batch's own.
                loss = step(model, batch, self._count.watched(None if items is None else items * window))
        owes = epoch.catch_up is not None and epoch.catch_up.owes
        self._is_complete = is_last and not owes
        if not self._is_complete:
            engine.hold()
        if epoch.catch_up is not None:
            epoch.catch_up.end_window(begins=owes)
        return loss, owes

    def _window(self) -> int:
        """Return the number of this worker's own batches in the step, as far as that is known."""
        window, training = int(self._trainer.args.gradient_accumulation_steps), self.loader.training
        if not has_exact_length(self.loader.source):
            return window
        return max(1, min(window, self.drawn + len(training) - training.current[1].position))

    def _backward(self, items: Any, window: int, original: Callable[..., None], loss: Tensor, **kwargs: Any) -> None:
        """Weight the batch by what its loss is a mean over, run the backward pass, and note the loss for the log."""
        weights = self._engine.data.weights
        weights.set(items if items is not None and self._count.is_read else weights.share)
        weight = weights.share
        original(loss, **kwargs)
        value = window * float(loss.detach())
        if weight and (math.isfinite(value) or not self._trainer.args.logging_nan_inf_filter):
            total, earlier = self.losses.get(step := self._trainer.state.global_step, (0.0, 0.0))
            self.losses[step] = total + value * weight, earlier + weight

    def _for_counting(self, batches: list[Any]) -> dict[str, Tensor]:
        """Return the batches' inputs in a row, from which Trainer counts tokens and operations."""
        name, nothing = getattr(self._trainer.model, "main_input_name", "input_ids"), torch.zeros(0)
        shared = [key for key in (name, "attention_mask") if batches and all(key in each for each in batches)]
        return {name: nothing} | {key: torch.cat([each[key].flatten() for each in batches]) for key in shared}
