"""Puts the metrics in the Trainer's loggers and progress bar."""

from typing import Any

from lightning_distrain.engine.engine import Engine


def show_metrics(trainer: Any, engine: Engine) -> None:
    observer = engine.observer
    observer.log_every = trainer.log_every_n_steps
    observer.log_step = lambda: trainer.fit_loop.epoch_loop._batches_that_stepped

    def update_bar() -> None:
        if (step := observer.meter.recent_step).seconds:
            figures = {"step_ms": 1000 * step.seconds, "comm_%": 100 * (1 - step.work / step.seconds)}
            trainer._logger_connector._progress_bar_metrics.update(figures)

    if engine.config.telemetry.progress_bar and trainer.progress_bar_callback is not None:
        observer.on_step = update_bar
