"""A Fabric loop with accumulation, clipping, a scheduler and a checkpoint. Run it again, and it resumes.

python examples/fabric_script.py
"""

from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import DistrainFabricStrategy

CHECKPOINT = Path("outputs/fabric_example.ckpt")
EPOCHS = 4


def main():
    strategy = DistrainFabricStrategy(gradient_compression=True, gradient_accumulation_steps=2, max_grad_norm=1.0)
    fabric = L.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    fabric.launch()
    fabric.seed_everything(0)

    inputs = torch.randn(4096, 16)
    labels = inputs[:, :4].argmax(1)
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 4))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-2))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=32 * EPOCHS)
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(inputs, labels), batch_size=32, shuffle=True))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader, "epoch": 0}
    if CHECKPOINT.exists():
        fabric.load(CHECKPOINT, state)
        fabric.print(f"resumed after epoch {state['epoch']}")
    for epoch in range(state["epoch"], EPOCHS):
        for batch, targets in loader:
            fabric.backward(nn.functional.cross_entropy(model(batch), targets))
            optimizer.step()  # Every second call updates the weights.
            optimizer.zero_grad()
            if strategy.did_update:
                scheduler.step()
        fabric.save(CHECKPOINT, state | {"epoch": epoch + 1})

    fabric.print(f"accuracy {(model(inputs).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
