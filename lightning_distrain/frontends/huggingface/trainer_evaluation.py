"""Shares out Trainer's evaluation, and then gives its own loop every batch's results, as in one process."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import find_batch_size, send_to_device

from lightning_distrain.frontends.huggingface.loader import PreparedLoader
from lightning_distrain.frontends.huggingface.trainer_accelerator import TrainerAccelerator


class EvaluatedBatches:
    """A loader of all workers' batches in the data's order. It yields only the inputs that Trainer's loop reads.

    Each batch's loss, predictions and labels travel in one message, so a lost worker leaves no part of them behind.
    """

    def __init__(self, trainer: Any, loader: PreparedLoader, predict: Callable[[Any], tuple[Any, Any, Any]]) -> None:
        self.dataset, self.end_of_dataloader, self.remainder = loader.dataset, False, -1
        self.results: tuple[Any, Any, Any] = None, None, None
        """The loss, predictions and labels of the batch that was yielded last."""
        self._trainer, self._loader, self._predict = trainer, loader, predict
        self._accelerator: TrainerAccelerator = trainer.accelerator

    def __len__(self) -> int:
        return len(self._loader.source)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        accelerator, entries = self._accelerator, self._in_order()
        following = next(entries, None)
        while following is not None:
            (size, inputs, results), following = following, next(entries, None)
            self.end_of_dataloader, self.remainder = following is None, size
            self.results = send_to_device(results, accelerator.device)
            with accelerator.as_one_process(self):
                yield send_to_device(inputs, accelerator.device) or {"size": torch.empty(size or 0, 0)}

    def _in_order(self) -> Iterator[tuple[int, dict[str, Any], Any]]:
        accelerator, waiting, number = self._accelerator, dict[int | None, Any](), 0
        with accelerator._evaluating(self._loader) as evaluation:
            evaluation.has_collectives = True
            for batch in evaluation:
                batch = accelerator._placed(batch, self._loader)
                inputs = dict(batch) if "inputs" in self._trainer.args.include_for_metrics else {}
                entry = find_batch_size(batch), inputs, self._predict(batch)
                reports = accelerator._worker.comm.all_gather_object("evaluation", (evaluation.number, entry))
                evaluation.note_delivery([each for each, _ in reports])
                yield from (each for own, each in reports if own == -1)
                waiting.update(reports)
                while number in waiting:
                    yield waiting.pop(number)
                    number += 1
