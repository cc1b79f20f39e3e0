"""The base module and the loss of the text and vision jobs."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from lightning_distrain.frontends.lightning.trainer import DistrainStrategy

MAX_LOADER_WORKERS = 256


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())


class ReferenceModule(LightningModule):
    """A classifier of ``(inputs, targets)`` batches, whose learning rate falls linearly to zero over the run."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.held_out_loss = MeanMetric()
        self.held_out_accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)

    def make_optimizer(self) -> Optimizer:
        raise NotImplementedError

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        strategy, (inputs, targets) = self.trainer.strategy, batch
        if isinstance(strategy, DistrainStrategy) and strategy.config.model_parallel.split_points:
            value = strategy.pipeline_loss(inputs, targets)
        else:
            value = loss(self(inputs), targets)
        self.log("train_loss", value, prog_bar=True)
        return value

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        logits, targets = self(batch[0]).flatten(0, -2), batch[1].flatten()
        self.held_out_loss.update(loss(logits, targets), len(targets))
        self.held_out_accuracy.update(logits, targets)
        self.log_dict({"val_loss": self.held_out_loss, "val_accuracy": self.held_out_accuracy}, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer()
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            return optimizer
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}
