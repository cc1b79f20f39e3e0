"""A compressor of your own: the sign of each entry and one size for each row. Error feedback is added for you.

python examples/own_compressor.py
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import Compressor, DistrainFabricStrategy


class RowSigns(Compressor):
    fixed_size = True
    min_elements = 512

    def encode(self, tensor):
        sizes = tensor.reshape(len(tensor), -1).abs().mean(1).float()
        signs = nn.functional.pad(tensor.flatten() > 0, (0, -tensor.numel() % 8)).view(-1, 8)
        return torch.cat([sizes.view(torch.uint8), (signs * bit_values(tensor)).sum(1, dtype=torch.uint8)])

    def decode(self, payload, like):
        sizes, packed = payload.tensor_split([4 * len(like)])
        positive = (packed[:, None] & bit_values(like)).flatten()[: like.numel()].view(len(like), -1) > 0
        return (torch.where(positive, 1, -1) * sizes.view(torch.float32)[:, None]).to(like.dtype).view_as(like)


def bit_values(like):
    return 1 << torch.arange(8, dtype=torch.uint8, device=like.device)


def main():
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=DistrainFabricStrategy(compressor=RowSigns()))
    fabric.launch()
    fabric.seed_everything(0)
    inputs = torch.randn(4000, 64)
    labels = inputs[:, :4].argmax(1)
    net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), lr=5e-3))
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(inputs, labels), batch_size=32, shuffle=True))

    for _ in range(3):
        for batch, targets in loader:
            optimizer.zero_grad()
            fabric.backward(nn.functional.cross_entropy(model(batch), targets))
            optimizer.step()

    with torch.no_grad():
        fabric.print(f"accuracy {(model(inputs).argmax(1) == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
