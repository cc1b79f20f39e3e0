"""The module and data of ``examples/finetune.py``, under each method in turn. Runs in a worker."""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.catalogue import SETTINGS
from benchmarks.hosts import bytes_sent
from benchmarks.methods import add_hook, stock_options
from lightning_distrain import DistrainStrategy


class _Witness(pl.Callback):
    def __init__(self, method: str) -> None:
        self._method, self.marks = method, [(time.perf_counter(), bytes_sent())]

    def on_train_start(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        add_hook(self._method, trainer.strategy.model)  # Lightning ignores ddp_comm_hook off CUDA.
        self.on_train_batch_end()

    def on_train_batch_end(self, *_: object) -> None:  # type: ignore[override]
        self.marks.append((time.perf_counter(), bytes_sent()))


class _Pause(_Witness):
    """Saves a checkpoint after the validation that follows the last step."""

    def on_validation_end(self, trainer: pl.Trainer, _: pl.LightningModule) -> None:
        self.on_train_batch_end()
        with tempfile.TemporaryDirectory() as folder:
            trainer.save_checkpoint(Path(folder) / "pause.ckpt")
            self.on_train_batch_end()


def _trainer(method: str, steps: int, witness: _Witness, **options: Any) -> pl.Trainer:
    return pl.Trainer(
        strategy=DistrainStrategy(SETTINGS[method]) if method in SETTINGS else DDPStrategy(**stock_options(method)),
        accelerator="cpu",
        devices=1,
        num_nodes=dist.get_world_size(),
        max_steps=steps,
        callbacks=[witness],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )


def _example(model: str, text: str, context: int, batch_size: int) -> tuple[pl.LightningModule, Any, Any]:
    """Return the example's module and its training and validation loaders."""
    from examples import finetune  # Only these parts need transformers.

    tokenizer = finetune.AutoTokenizer.from_pretrained(model)
    training, validation = finetune.make_loaders(
        finetune.read_text(Path(text), "utf-8"), tokenizer, context, batch_size
    )
    pl.seed_everything(0, verbose=False)
    return finetune.LanguageModel(model, finetune.make_parser().get_default("lr")), training, validation


def measure_pause(method: str, steps: int, **task: Any) -> list[tuple[float, float]]:
    """The seconds and the busiest host's bytes of the last step, of one validation batch, and of a checkpoint."""
    module, *loaders = _example(**task)
    _trainer(method, steps, witness := _Pause(method), val_check_interval=steps, limit_val_batches=1).fit(
        module, *loaders
    )
    spans = torch.tensor(witness.marks[-4:], dtype=torch.float64).diff(dim=0)
    dist.all_reduce(spans, dist.ReduceOp.MAX)
    return spans.tolist()


def measure_fits(model: str, text: str, steps: dict[str, int], context: int, batch_size: int) -> dict[str, Any]:
    """A method with no steps only validates."""
    results = {}
    for method, count in steps.items():
        module, training, validation = _example(model, text, context, batch_size)
        same_samples = DataLoader(training.dataset, batch_size, sampler=DistributedSampler(training.dataset))
        dist.barrier()
        witness = _Witness(method)
        trainer = _trainer(method, count, witness)
        if count:
            trainer.fit(module, same_samples)
        seconds = time.perf_counter() - witness.marks[0][0]
        spans = [(end - start, after - before) for (start, before), (end, after) in pairwise(witness.marks)]
        loss = trainer.validate(module, validation, verbose=False)[0]["val_loss"]
        results[method] = {"set_up": spans[:1], "steps": spans[1:], "seconds": seconds, "loss": loss}
        if dist.get_rank() == 0:
            print(f"  {method}: {results[method]}", file=sys.stderr, flush=True)
    return results
