"""Step times in ``Trainer.fit`` on links with delay. Runs in a worker."""

import os
import time
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from benchmarks.catalogue import SETTINGS
from benchmarks.methods import Job, stock_options
from lightning_distrain import DistrainStrategy

_STEPS = {"no_communication": (10, 80), "auto_tune": (20, 200), "ddp": (3, 8), "powersgd": (4, 12)}
"""The steps before the clock starts, and those that are timed."""
_USUAL_STEPS = 6, 40


class _PowerSGD(DDPStrategy):
    def _register_ddp_hooks(self) -> None:
        """Register the hook on a CPU too, which Lightning does not."""
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        self.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


class _Clock(pl.Callback):
    def __init__(self, untimed: int) -> None:
        self._untimed, self.setting = untimed, ""

    def on_train_batch_end(self, trainer: pl.Trainer, *_: object) -> None:
        if trainer.global_step == self._untimed:
            self._start = time.perf_counter()
        elif trainer.global_step == trainer.max_steps:
            self.seconds = (time.perf_counter() - self._start) / (trainer.max_steps - self._untimed)
            if isinstance(trainer.strategy, DistrainStrategy):
                self.setting = trainer.strategy._engine._describe()["setting"]


def _fit(method: str, job: Job) -> tuple[float, str]:
    untimed, timed = _STEPS.get(method, _USUAL_STEPS)
    options: dict[str, Any] = {"num_nodes": dist.get_world_size()}
    if method in SETTINGS:
        options["strategy"] = DistrainStrategy(SETTINGS[method])
    elif method == "no_communication":
        options = {}
    else:
        options["strategy"] = _PowerSGD(**stock_options(method)) if method == "powersgd" else method
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"accelerator": "cpu", "devices": int(os.environ["LOCAL_WORLD_SIZE"]), "limit_val_batches": 0}
    trainer = pl.Trainer(max_steps=untimed + timed, callbacks=[clock := _Clock(untimed)], **options, **quiet)
    dist.barrier()
    trainer.fit(job.model(), job.data.train_dataloader())
    dist.all_reduce(
        seconds := torch.tensor(clock.seconds), dist.ReduceOp.MAX
    )  # A job is as fast as its slowest worker.
    return float(seconds), clock.setting


def measure_fits(job: Job, methods: list[str], rounds: int) -> dict[str, list[tuple[float, str]]]:
    """For each method and round, the seconds of a step and the setting that it ended with."""
    results: dict[str, list[tuple[float, str]]] = {method: [] for method in methods}
    for _ in range(rounds):
        for method in methods:
            results[method].append(_fit(method, job))
    return results
