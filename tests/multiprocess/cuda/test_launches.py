"""How many kernels a compressed step launches, and what the stream that computes has to wait for."""

import os
import sys
from contextlib import ExitStack

import lightning as L
import pytest
import simulated_gpu
import torch
import toy
import triton_kernels
from gpu_jobs import on_gpus
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import DistrainStrategy
from lightning_distrain.averaging import pieces, plan

pytestmark = pytest.mark.simulated_gpu
NARROWER = 8
"""The model is GPT-2 small at this fraction of its width. The limits on sizes shrink with it."""
WIDTH, SMALLER = 768 // NARROWER, NARROWER**2
TWO_BITS = {"name": "quantize", "min_elements": 1024 // NARROWER, "fine_elements": 4096 // NARROWER}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attend, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, hidden):
        queries, keys, values = self.attend(self.first(hidden)).chunk(3, -1)
        hidden = hidden + self.project((queries @ keys.mT).softmax(-1) @ values)
        return hidden + self.feed(self.second(hidden))


class GPT(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(50257 // NARROWER, WIDTH), nn.Embedding(1024 // NARROWER, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(12)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.counts, self.counting = [], ExitStack()

    def on_train_batch_start(self, *_):
        self.counts.append(self.counting.enter_context(simulated_gpu.counting()))

    def on_train_batch_end(self, *_):
        self.counting.close()

    def training_step(self, text):
        logits = self.blocks(self.tokens(text) + self.places.weight[:4]) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), text.flatten())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def launches(settings, has_triton=True):
    """The launches and host waits of the third step, which is the first like all later ones."""
    for name in ("_SMALLEST_BUCKET_BYTES", "_LARGEST_BUCKET_BYTES", "_LARGEST_QUANTIZED_BUCKET_BYTES"):
        setattr(plan, name, getattr(plan, name) // SMALLER)
    pieces._MOST_ENTRIES //= SMALLER
    triton_kernels.count_only()
    if not has_triton:
        sys.modules["lightning_distrain.compression.kernels.gpu"] = None
    strategy = DDPStrategy(bucket_cap_mb=25 / SMALLER) if settings is None else DistrainStrategy(settings)
    options = toy.QUIET | {"accelerator": "cuda", "devices": int(os.environ["WORLD_SIZE"])}
    trainer = L.Trainer(strategy=strategy, max_steps=3, **options)
    trainer.fit(module := GPT(), DataLoader(torch.randint(50257 // NARROWER, (32, 4)), pin_memory=True))
    assert len(list(module.parameters())) == 148
    counts = module.counts[-1]
    return (
        len(counts.launches) + len(counts.collectives),
        len(counts.host_waits),
        {each.name for each in counts.launches},
    )


@pytest.mark.parametrize(
    ("workers", "has_triton", "most"), [(2, True, 800), (2, False, 1300), (8, True, 900), (8, False, 1800)]
)
def test_a_compressed_step_launches_few_kernels_and_waits_once(workers, has_triton, most):
    for count, waits, names in on_gpus(launches, {"compressor": TWO_BITS}, has_triton, workers=workers):
        assert count <= most
        assert waits <= 1
        assert ("quantize" in names) == has_triton


def test_a_step_without_options_launches_fewer_kernels_than_under_stock_ddp():
    assert on_gpus(launches, {}, strategy="all_reduce")[0][0] < on_gpus(launches, None)[0][0]
