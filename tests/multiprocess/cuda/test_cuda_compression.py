"""Compression on GPUs gives the CPU's answers."""

import pytest
import torch
import toy
from compressor_cases import each_compressor, round_trip
from feedback_rule import each_encodes, power_iteration, simulate
from gpu_jobs import each_backend, fit, on_gpus
from harness import run_alone

from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor

pytestmark = pytest.mark.cuda


@each_backend
@pytest.mark.parametrize(
    "compressor", [QuantizeCompressor(), ThresholdCompressor(0.05), PowerSGDCompressor()], ids=repr
)
def test_compression_equals_its_simulation(backend, compressor):
    rule = power_iteration if compressor.name == "powersgd" else each_encodes
    toy.assert_match(on_gpus(fit, backend, {"compressor": compressor}), simulate(rule(compressor), 21, 2), 1e-6)


def round_trip_on_gpu(compressor, tensor):
    tensor = tensor.cuda()
    round_trip(compressor, tensor)
    torch.cuda.set_sync_debug_mode("default" if compressor.name == "threshold" else "error")
    decoded = round_trip(compressor, tensor)
    torch.cuda.set_sync_debug_mode("default")
    return decoded.cpu()


@each_compressor
def test_a_codec_gives_the_cpus_answer_without_waiting_for_the_gpu(compressor):
    tensor = torch.randn(65, 48, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(run_alone(round_trip_on_gpu, compressor, tensor), round_trip(compressor, tensor))
