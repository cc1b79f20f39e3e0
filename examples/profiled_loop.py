"""A hand-written loop with ``DistributedTrainer``, which tunes itself and says where its time goes."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_distrain import DistributedConfig, DistributedTrainer

torch.manual_seed(0)
points = torch.randn(4096, 16)
labels = (points.norm(dim=1) > 4).long()

network = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 2))
optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
trainer = DistributedTrainer(network, optimizer, DistributedConfig(num_workers=2, backend="cpu", auto_tune=True))
loader = trainer.model.setup_dataloader(DataLoader(TensorDataset(points, labels), batch_size=128, shuffle=True))
trainer.enable_profiling()

for _ in range(12):
    for inputs, targets in loader:
        trainer.training_step(nn.functional.cross_entropy(network(inputs), targets))

if trainer.executor.is_master:
    report = trainer.get_profiling_report()
    print(report, report.project(workers=64, gigabits=1), sep="\n\n")
    print(f"\nOpen {report.save('profile')} for the plots.")
    accuracy = (network(points).argmax(1) == labels).float().mean()
    print(f"{trainer.get_metrics().steps} steps, accuracy {accuracy:.3f}")
