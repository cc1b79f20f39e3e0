"""For people who import ``pytorch_lightning``, before or after this package."""

import sys

if sys.argv[1] == "before":
    __import__("pytorch_lightning")

import lightning_distrain

import pytorch_lightning as pl  # isort: skip
import torch
import toy
from torch.utils.data import DataLoader


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.network()

    def forward(self, batch):
        return batch[0]

    def training_step(self, batch):
        assert isinstance(self.optimizers(), pl.core.optimizer.LightningOptimizer)
        return toy.loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True)

    def configure_optimizers(self):
        return toy.sgd(self.parameters())


ours = lightning_distrain.DistrainStrategy(warmup_steps=3, gradient_accumulation_steps=2)
for strategy, batch_size, warmup in ((ours, 8, 3), ("distrain", 4, 1)):
    module, monitor = Module(), pl.callbacks.LearningRateMonitor("step")
    options = toy.QUIET | {"logger": pl.loggers.CSVLogger("."), "log_every_n_steps": 1, "enable_checkpointing": True}
    trainer = pl.Trainer(strategy=strategy, devices=2, max_epochs=2, callbacks=[monitor], **options)
    trainer.fit(module, DataLoader(toy.data(), 2), DataLoader(torch.arange(5.0), 2))
    expected = toy.one_process(toy.combined(toy.data(), batch_size), multiplier=toy.warm_up(warmup))
    toy.assert_match([toy.weights(module)], expected)
    assert trainer.callback_metrics["mean"] == 2
    assert abs(monitor.lrs["lr-SGD"][0] - 0.1 / warmup) < 1e-9
    assert len(trainer.predict(module, DataLoader(toy.data(3), 1))) == 2 - trainer.global_rank
print(f"worker {trainer.global_rank} is done")
