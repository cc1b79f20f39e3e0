"""Local steps on one host of a job. It saves the weights, and how many tensors were sent to repair them."""

import os

import torch
from torch import nn

from lightning_distrain import DistributedDataParallel
from lightning_distrain.comm.communicator import Communicator

rank = int(os.environ["NODE_RANK"])
torch.set_num_threads(1 + rank)
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128))
model = DistributedDataParallel(net, {"sync_frequency": 2, "gradient_compression": True, "backend": "cpu"})
optimizer = model.setup_optimizer(torch.optim.AdamW(net.parameters(), 1e-3))

sent = []
for name in ("broadcast", "all_reduce"):
    original = getattr(Communicator, name)
    setattr(Communicator, name, lambda *args, original=original: sent.append(args[1]) or original(*args))

torch.manual_seed(1 + rank)
for _ in range(600):
    inputs = torch.randn(8, 128)
    optimizer.zero_grad()
    (loss := nn.functional.mse_loss(model(inputs), inputs.roll(1, 1))).backward()
    optimizer.step()
torch.save((nn.utils.parameters_to_vector(net.parameters()).detach(), sent, loss.item()), f"{rank}.pt")
