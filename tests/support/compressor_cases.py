"""The compressors that the tests cover."""

import pytest
import torch
from hypothesis import settings

from lightning_distrain.compression.half import BFloat16Compressor, Float16Compressor
from lightning_distrain.compression.lowrank_quantize import LowRankQuantizeCompressor
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.randomk import RandomKCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor
from lightning_distrain.compression.topk import TopKCompressor

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
FAMILY = [
    *(QuantizeCompressor(bits, fine_elements=100) for bits in (1, 2, 4, 8)),
    LowRankQuantizeCompressor(fine_elements=100),
    Float16Compressor(),
    BFloat16Compressor(),
    TopKCompressor(0.1),
    TopKCompressor(count=7),
    RandomKCompressor(0.3),
    ThresholdCompressor(1.5),
    PowerSGDCompressor(2),
]
each_compressor = pytest.mark.parametrize("compressor", FAMILY, ids=repr)


def round_trip(compressor, tensor):
    return compressor.decode(compressor.encode(tensor), torch.full_like(tensor, torch.nan))
