"""Two workers with compressed gradients, by changing only ``strategy=``.

python examples/trainer_script.py
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_distrain import DistrainStrategy


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 4))
        self.accuracy = MulticlassAccuracy(4, average="micro")

    def training_step(self, batch):
        inputs, labels = batch
        return nn.functional.cross_entropy(self.net(inputs), labels)

    def test_step(self, batch):
        inputs, labels = batch
        self.accuracy.update(self.net(inputs), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def loader(size, shuffle=False):
    """The label is the position of the largest of the first four inputs."""
    inputs = torch.randn(size, 16)
    return DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=32, shuffle=shuffle)


def main():
    L.seed_everything(0)
    strategy = DistrainStrategy(gradient_compression=True, lr_scaling="sqrt", warmup_steps=20)
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=3)
    model = Classifier()
    trainer.fit(model, loader(4000, shuffle=True))
    (result,) = trainer.test(model, loader(1001), verbose=False)
    trainer.print(f"accuracy {result['accuracy']:.3f}")


if __name__ == "__main__":
    main()
