"""A model of several buckets and awkward tensors, with gradients that a test chooses."""

import pytest
import torch
import toy
from torch import nn

from lightning_distrain import DistributedDataParallel
from lightning_distrain.averaging import pieces, plan
from lightning_distrain.comm import transport as transports
from lightning_distrain.comm import wire

CHOICES = [
    {"name": "quantize", "fine_elements": 3000},
    "lowrank_quantize",
    "bf16",
    "topk",
    "randomk",
    "powersgd",
    {"name": "threshold", "threshold": 2},
]
each_choice = pytest.mark.parametrize("choice", CHOICES, ids=str)
SHAPES = [(64, 70), (0, 5), (1,), (2053,), (3, 999), (40, 8, 3, 3), (200, 33), (17, 100)]


class Tensors(nn.Module):
    """Its gradients are its input. A None leaves a parameter out."""

    def __init__(self, shapes=SHAPES, dtype=torch.float64):
        super().__init__()
        tensors = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        self.tensors = nn.ParameterList(
            each.contiguous(memory_format=torch.channels_last) if each.dim() == 4 else each for each in tensors
        )

    def forward(self, gradients):
        return sum((own * given).sum() for own, given in zip(self.tensors, gradients, strict=True) if given is not None)


def draw(step, rank=None):
    generator = torch.Generator().manual_seed(100 * step + (toy.rank() if rank is None else rank))
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in SHAPES]


def set_up(settings, net=None, largest_piece=2000):
    pieces._MOST_ENTRIES = largest_piece
    plan._SMALLEST_BUCKET_BYTES, transports._SHORT_BYTES, wire._LARGE_BYTES = 1, 300, 999
    net = net or Tensors()
    model = DistributedDataParallel(net, settings)
    return net, model, model.setup_optimizer(torch.optim.SGD(net.parameters(), lr=1))


def take_step(model, optimizer, *losses, weight=1):
    optimizer.zero_grad()
    for loss in losses:
        model.set_batch_weight(weight)
        loss().backward()
    optimizer.step()
