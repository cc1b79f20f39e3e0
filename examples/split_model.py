"""One model, trained with each kind of model parallelism. No worker ever builds all of it.

python examples/split_model.py sharded|tensor|pipeline|hybrid
"""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import DistrainStrategy

MODES = {
    "sharded": {"num_workers": 2},
    "tensor": {"num_workers": 2, "model_parallel": {"plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}},
    "pipeline": {
        "num_workers": 2,
        "model_parallel": {"split_points": ["blocks.2"], "loss": "cross_entropy", "micro_batches": 4},
    },
    # On several hosts, leave group_size out: each host then holds one replica.
    "hybrid": {"num_workers": 4, "model_parallel": {"group_size": 2}, "gradient_compression": True},
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden):
        return hidden + self.down(self.up(self.norm(hidden)).relu())


class Classifier(L.LightningModule):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Linear(16, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, 4)

    def forward(self, points):
        return self.head(self.blocks(self.embed(points)))

    def training_step(self, batch):
        points, labels = batch
        if self.trainer.strategy.config.model_parallel.split_points:
            return self.trainer.strategy.pipeline_loss(points, labels)
        return nn.functional.cross_entropy(self(points), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(mode="sharded"):
    if mode not in MODES:
        sys.exit(__doc__)
    L.seed_everything(0)
    points = torch.randn(2048, 16)
    labels = points[:, :4].argmax(1)
    with torch.device("meta"):
        model = Classifier()

    strategy = DistrainStrategy(parallelism=mode, max_grad_norm=1.0, **MODES[mode])
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", max_steps=48, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(TensorDataset(points, labels), batch_size=64, shuffle=True))
    trainer.save_checkpoint(path := f"outputs/{mode}_example.ckpt")

    if trainer.is_global_zero:
        whole = Classifier.load_from_checkpoint(path)
        print(f"accuracy {(whole(points).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
