"""What the two reference jobs share."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

MAX_LOADER_WORKERS = 256


class ReferenceModule(LightningModule):
    """A classifier of ``(inputs, targets)`` batches, whose rate falls linearly to zero over the run."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.held_out_loss = MeanMetric()
        self.held_out_accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)

    def make_optimizer(self) -> Optimizer:
        raise NotImplementedError

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = torch.nn.functional.cross_entropy(*self._logits_and_targets(batch))
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        logits, targets = self._logits_and_targets(batch)
        self.held_out_loss.update(torch.nn.functional.cross_entropy(logits, targets), len(targets))
        self.held_out_accuracy.update(logits, targets)
        self.log_dict({"val_loss": self.held_out_loss, "val_accuracy": self.held_out_accuracy}, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer()
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            return optimizer
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}

    def _logits_and_targets(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        return self(inputs).flatten(0, -2), targets.flatten()
