"""Makes Trainer's training logs those of the whole job, and lets a worker take over the logging from a lost one."""

from statistics import fmean
from typing import Any

from transformers import ProgressCallback
from transformers.integrations import get_reporting_integration_callbacks

from lightning_distrain.comm.communicator import Communicator


class TrainingLogs:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._sum, self._steps = comm, 0.0, 0

    def combined(self, logs: dict[str, Any], losses: dict[int, tuple[float, float]]) -> dict[str, float]:
        """Return the workers' mean of each number in ``logs``, with the exact loss. Every worker must call it.

        It empties ``losses``, which has this worker's weighted sum and weight for each step since the last call.
        """
        own = {key: value for key, value in logs.items() if type(value) is float}
        numbers, by_worker = zip(*self._comm.all_gather_object("Trainer's log", (own, losses)), strict=True)
        steps = [[each[step] for each in by_worker if step in each] for step in set[int]().union(*by_worker)]
        means = [sum(total for total, _ in parts) / sum(weight for _, weight in parts) for parts in steps]
        losses.clear()
        self._sum, self._steps = self._sum + sum(means), self._steps + len(means)
        values = {key: [each[key] for each in numbers if key in each] for key in own}
        result = {key: fmean(each) for key, each in values.items() if len(set(each)) > 1}
        if "loss" in logs and means:
            result["loss"] = fmean(means)
        if "train_loss" in logs and self._steps:
            result["train_loss"] = self._sum / self._steps
        return result


def start_reporting(trainer: Any) -> None:
    """Start the progress bar and the ``report_to`` loggers anew, as they open nothing on other than the main worker."""
    handler, kinds = trainer.callback_handler, get_reporting_integration_callbacks(trainer.args.report_to)
    for index, callback in enumerate(handler.callbacks):
        if type(callback) in kinds:
            callback = handler.callbacks[index] = type(callback)()
        elif not isinstance(callback, ProgressCallback):
            continue
        callback.on_train_begin(trainer.args, trainer.state, trainer.control, model=trainer.model)
