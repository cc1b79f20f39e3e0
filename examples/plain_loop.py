"""A plain torch loop on two workers. The script starts the second itself, unless a launcher has.

python examples/plain_loop.py
torchrun --nproc-per-node 2 examples/plain_loop.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import DistributedConfig, DistributedDataParallel


def main():
    torch.manual_seed(0)
    inputs = torch.randn(4000, 16)
    dataset = TensorDataset(inputs, inputs[:, :4].argmax(1))

    config = DistributedConfig(num_workers=2, backend="cpu", gradient_compression=True, warmup_steps=20)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 4)), config)
    optimizer = model.setup_optimizer(torch.optim.AdamW(model.parameters(), lr=5e-3))
    loader = model.setup_dataloader(DataLoader(dataset, batch_size=32, shuffle=True))

    for _ in range(3):
        for batch, labels in loader:
            optimizer.zero_grad()
            model.backward(nn.functional.cross_entropy(model(batch), labels))
            optimizer.step()

    with torch.no_grad():
        correct = sum((model(batch).argmax(1) == labels).sum() for batch, labels in loader)
    executor = model.executor
    executor.all_reduce(correct)
    if executor.is_master:
        print(f"accuracy {correct / len(dataset):.3f}, {executor.traffic.bytes_sent / 1e6:.2f} MB sent")


if __name__ == "__main__":
    main()
