"""``distrain-train``: trains the model and data that a Hydra config names."""

import logging
import os
import sys
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import hydra
import lightning.pytorch as pl
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from omegaconf import DictConfig

from lightning_distrain import hydra_calls
from lightning_distrain.app import settings
from lightning_distrain.errors import ConfigurationError, DistrainError
from lightning_distrain.frontends.lightning.trainer import DistrainStrategy
from lightning_distrain.launch import current_job
from lightning_distrain.launch.command import quote_for_hydra
from lightning_distrain.membership.placement import is_first_process
from lightning_distrain.model_parallel.folder import INDEX
from lightning_distrain.parsing import is_none, parse_count

CONFIG_MODULE = "lightning_distrain.conf"


@hydra.main(config_path=f"pkg://{CONFIG_MODULE}", config_name="config", **hydra_calls.VERSION_BASE)
def _hydra_main(cfg: DictConfig) -> None:
    try:
        settings.check_job(cfg)
        with hydra_calls.allowing(settings.targets(cfg), only=True):
            train(cfg)
        current_job.end_job_if_started_here()
    except Exception as error:
        current_job.report_failure(error)
        current_job.end_job()
        sys.exit(1)


def main() -> None:
    # A user's own `_target_` is found from here, as it would be for a script.
    sys.path.append(os.getcwd())
    _quieten_lightning()
    with ExitStack() as cleanup:
        try:
            settings.check_config_file(sys.argv[1:])
            settings.check_overrides(sys.argv[1:], CONFIG_MODULE)
        except DistrainError as error:
            current_job.report_failure(error)
            sys.exit(1)
        if not is_first_process():
            # One output folder for the job: worker 0's. Hydra would make another in every process.
            scratch = quote_for_hydra(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="distrain-")))
            settings.append_overrides(sys.argv, [f"hydra.run.dir={scratch}", f"hydra.sweep.dir={scratch}"])
        with hydra_calls.allowing_any_log_handler():
            _hydra_main()


def train(cfg: DictConfig) -> None:
    pl.seed_everything(parse_count("seed", cfg.seed, minimum=0, maximum=2**32 - 1), workers=True, verbose=False)
    folder = Path(HydraConfig.get().runtime.output_dir)
    resume_from = None if is_none(cfg.resume_from) else Path(str(cfg.resume_from)).expanduser()
    if resume_from is not None and not (resume_from.is_file() or (resume_from / INDEX).is_file()):
        raise ConfigurationError(f"resume_from={resume_from} is not a file, nor a distributed checkpoint.")

    options, shared = settings.trainer_options(cfg), _SharedFolder(folder)
    strategy = DistrainStrategy(settings.distributed_config(cfg, options))
    trainer = settings.explained("trainer", lambda: pl.Trainer(strategy=strategy, **_with_outputs(options, shared)))
    model, data = settings.build(cfg, "model", pl.LightningModule), settings.build(cfg, "data", object)

    trainer.fit(model, data, ckpt_path=resume_from)
    results = dict(trainer.callback_metrics)
    checkpoint = None
    if trainer.checkpoint_callback is not None:
        checkpoint = shared.folder / "checkpoints" / "final.ckpt"
        trainer.save_checkpoint(checkpoint, weights_only=False)
    if trainer.enable_validation:
        for loader_results in trainer.validate(model, data, verbose=False):
            results.update(loader_results)  # type: ignore[arg-type]
    if trainer.is_global_zero:
        print(_report(results, strategy, checkpoint), flush=True)


class _SharedFolder(pl.Callback):
    """Broadcasts the job's output folder, as any worker may have become worker 0 by the end."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.folder = trainer.strategy.broadcast(self.folder)


def _with_outputs(options: dict[str, Any], shared: _SharedFolder) -> dict[str, Any]:
    folder = shared.folder
    options = {"default_root_dir": folder, "logger": CSVLogger(folder, name="", version="")} | options
    callbacks = options.get("callbacks") or []
    callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
    if options.get("enable_checkpointing", True) and not any(isinstance(each, ModelCheckpoint) for each in callbacks):
        callbacks.append(ModelCheckpoint(folder / "checkpoints"))
    if options.get("enable_progress_bar", True) and not any(isinstance(each, ProgressBar) for each in callbacks):
        # Where rich is installed Lightning would take its bar, which reads "Epoch 0/-2" without max_epochs.
        callbacks.append(TQDMProgressBar())
    return options | {"callbacks": [shared, *callbacks]}


def _report(results: dict[str, Any], strategy: DistrainStrategy, checkpoint: Path | None) -> str:
    lines = {name: f"{float(value):.4f}" for name, value in results.items() if not name.startswith("train")}
    engine = strategy._training_engine()
    raw, sent = engine.observer.raw_bytes, engine.replica.sent_bytes
    if strategy.config.parallelism in ("data", "hybrid"):
        lines["bytes sent"] = f"{sent / 1e6:.1f} MB per worker" + ", between replicas" * strategy._splits
    if 0 < sent < raw:
        lines["bytes saved"] = f"{(raw - sent) / 1e6:.1f} MB per worker ({raw / sent:.1f}x fewer)"
    if checkpoint is not None:
        lines["checkpoint"] = str(checkpoint)
    width = max(map(len, lines), default=0) + 2
    return "\n".join(["", *(f"{name:<{width}}{text}" for name, text in lines.items())])


def _quieten_lightning() -> None:
    """Silence Lightning's tips and its notes on absent hardware, which would bury the summary."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message="Experiment logs directory .* exists and is not empty")
    warnings.filterwarnings("ignore", message=".*LeafSpec.* is deprecated")


if __name__ == "__main__":
    main()
