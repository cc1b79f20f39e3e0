"""The module and data of ``examples/finetune.py``, under each method in turn. Runs in a worker."""

import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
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


def measure_fits(model: str, text: str, steps: dict[str, int], context: int, batch_size: int) -> dict[str, Any]:
    """A method with no steps only validates."""
    from examples import finetune  # Only this part needs transformers.

    tokenizer = finetune.AutoTokenizer.from_pretrained(model)
    training, validation = finetune.make_loaders(finetune.read_text(Path(text)), tokenizer, context, batch_size)
    results = {}
    for method, count in steps.items():
        pl.seed_everything(0, verbose=False)
        module = finetune.LanguageModel(model, finetune.make_parser().get_default("lr"))
        same_samples = DataLoader(training.dataset, batch_size, sampler=DistributedSampler(training.dataset))
        dist.barrier()
        witness = _Witness(method)
        trainer = pl.Trainer(
            strategy=DistrainStrategy(SETTINGS[method]) if method in SETTINGS else DDPStrategy(**stock_options(method)),
            accelerator="cpu",
            devices=1,
            num_nodes=dist.get_world_size(),
            max_steps=count,
            callbacks=[witness],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        if count:
            trainer.fit(module, same_samples)
        seconds = time.perf_counter() - witness.marks[0][0]
        spans = [(end - start, after - before) for (start, before), (end, after) in pairwise(witness.marks)]
        loss = trainer.validate(module, validation, verbose=False)[0]["val_loss"]
        results[method] = {"set_up": spans[:1], "steps": spans[1:], "seconds": seconds, "loss": loss}
        if dist.get_rank() == 0:
            print(f"  {method}: {results[method]}", file=sys.stderr, flush=True)
    return results
