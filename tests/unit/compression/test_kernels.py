"""The quantiser's kernels in torch and Numba, and their check against the reference."""

import pytest
import torch
from compressor_cases import seeded
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import CPU, check_kernels, check_special_values, lay_out

from lightning_distrain.compression.kernels import cpu
from lightning_distrain.compression.kernels.choice import check
from lightning_distrain.compression.kernels.cpu import NumbaBatch
from lightning_distrain.compression.kernels.reference import TorchBatch

each_kind = pytest.mark.parametrize("kind", [TorchBatch, NumbaBatch])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
shapes = st.lists(st.integers(1, 45), max_size=3) | st.sampled_from([(32, 32), (1031,)])


@each_kind
@each_dtype
@seeded
@given(st.lists(shapes, min_size=1, max_size=5), st.sampled_from([1, 2, 4, 8]), st.integers(0, 1000))
def test_the_kernels_follow_the_formula(kind, dtype, shapes, bits, seed):
    check_kernels(kind, shapes, bits, dtype, seed)


@each_kind
@each_dtype
def test_special_values(kind, dtype):
    check_special_values(kind, dtype)


def test_several_threads_follow_the_formula(monkeypatch):
    monkeypatch.setattr(cpu, "_ENTRIES_FOR_A_THREAD", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check_kernels(NumbaBatch, [(40, 50), (999,), (17, 300), (64, 64), (5,)], 2, torch.float32)


@pytest.mark.parametrize(
    "tensor", [torch.ones(30), torch.ones(816)[::2], torch.ones(408).double(), torch.ones(408, device="meta")]
)
def test_a_tensor_that_the_kernels_would_misread_is_refused(tensor):
    segments, gaps = lay_out([(20, 20)], 2)
    batch, message = NumbaBatch(segments, torch.float32, CPU, 2), torch.zeros(len(gaps), dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"needs 408 or more consecutive entries of torch\.float32 on cpu"):
        batch.encode(message, {"0": (tensor, 1.0)}, {}, {})
    with pytest.raises(ValueError, match="The message must have 180 consecutive bytes"):
        batch.encode(message[:179], {}, {}, {})


class RoundsOtherwise(NumbaBatch):
    def combine(self, messages, shares, sources, totals):
        super().combine(messages, shares.nextafter(2 * shares), sources, totals)


class ForgetsTheFactor(NumbaBatch):
    def encode(self, message, sources, earlier, residuals):
        super().encode(message, {name: (tensor, 1.0) for name, (tensor, _) in sources.items()}, earlier, residuals)


class KeepsNoResidual(NumbaBatch):
    def encode(self, message, sources, earlier, residuals):
        super().encode(message, sources, earlier, {})


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(RoundsOtherwise, "decode differently"), (ForgetsTheFactor, "less accurately"), (KeepsNoResidual, "residuals")],
)
def test_the_check_passes_right_kernels_and_names_what_is_wrong_with_others(kind, cause):
    state = torch.get_rng_state()
    for bits in (1, 2, 4, 8):
        check(NumbaBatch, torch.float32, CPU, bits)
    with pytest.raises(RuntimeError, match=cause):
        check(kind, torch.float32, CPU, 2)
    assert torch.equal(torch.get_rng_state(), state)
