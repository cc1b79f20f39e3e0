import math
from functools import partial

import pytest
import torch
from compressor_cases import FAMILY, each_compressor, round_trip, seeded
from hypothesis import given
from hypothesis import strategies as st

from lightning_distrain.compression import COMPRESSORS, CompressionSchedule, build_compressor, describe_compressor
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.half import BFloat16Compressor, Float16Compressor
from lightning_distrain.compression.lowrank_quantize import LowRankQuantizeCompressor
from lightning_distrain.compression.positions import PositionCode
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.randomk import RandomKCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor
from lightning_distrain.compression.topk import TopKCompressor

each_packed = pytest.mark.parametrize("compressor", [each for each in FAMILY if isinstance(each, Packed)], ids=repr)
thresholds = st.sampled_from([1e-6, 0.5, 2.0, 1e6]).map(ThresholdCompressor)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 40), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    tensor = torch.randn(shape, generator=generator, dtype=draw(st.sampled_from([torch.float32, torch.float64])))
    kept = torch.rand(shape, generator=generator) < draw(st.sampled_from([0.0, 0.05, 1.0]))
    return tensor * kept * draw(st.sampled_from([1e-40, 1e-20, 1.0, 1e30]))


@each_compressor
@seeded
@given(tensors())
def test_the_contract(compressor, tensor):
    before = tensor.clone()
    payload = compressor.encode(tensor)
    decoded = compressor.decode(payload, tensor)
    assert torch.equal(tensor, before)
    assert payload.dim() == 1
    assert (decoded.shape, decoded.dtype) == (tensor.shape, tensor.dtype)
    assert decoded.isfinite().all()
    assert torch.equal(compressor.decode(payload.clone(), tensor), decoded)
    residual = tensor.clone()
    compressor.add_decoded(payload, residual, -1.0)
    torch.testing.assert_close(decoded + residual, tensor, rtol=0, atol=1e-5 * float(tensor.abs().max()) + 1e-44)
    if compressor.fixed_size:
        assert len(payload) == len(compressor.encode(torch.ones_like(tensor)))


@seeded
@given(thresholds, tensors())
def test_threshold_sends_exactly_the_large_entries_and_never_grows(compressor, tensor):
    assert torch.equal(round_trip(compressor, tensor), torch.where(tensor.abs() >= compressor.threshold, tensor, 0))
    assert compressor.encode(tensor).nbytes <= tensor.nbytes


@pytest.mark.parametrize(("bits", "error"), [(1, 0.62), (2, 0.38), (4, 0.15), (8, 0.03)])
def test_quiet_rows_and_columns_are_as_accurate_as_loud_ones(bits, error):
    torch.manual_seed(0)
    scale = torch.logspace(-6, 0, 200)[:, None] * torch.logspace(-3, 0, 300)
    noise = torch.randn(200, 300)
    relative = round_trip(QuantizeCompressor(bits), noise * scale) / scale - noise
    assert relative.square().mean().sqrt() < error
    assert relative[:50, :100].square().mean().sqrt() < error * 1.05


@pytest.mark.parametrize(("shape", "bits"), [((128, 127), 8), ((128, 128), 2)])
def test_a_small_tensor_gets_more_bits(shape, bits):
    assert QuantizeCompressor().encode(torch.ones(shape)).nbytes == math.prod(shape) * bits / 8 + 2 * sum(shape)


@each_packed
def test_the_zeros_that_a_worker_without_data_sends_decode_to_zero(compressor):
    total = torch.ones(40, 70)
    compressor.unpack(torch.zeros(compressor.payload_bytes(total.shape), dtype=torch.uint8), total, 1.0, add=False)
    assert not total.any()


def test_rows_without_gradient_stay_exactly_zero():
    tensor = torch.randn(64, 32)
    tensor[::2] = 0
    assert not round_trip(QuantizeCompressor(), tensor)[::2].any()


@pytest.mark.parametrize("shape", [(1024, 1568), (100_000,), (2, 50_000), (128, 64, 3, 3)])
def test_the_default_is_at_least_fourteen_times_smaller(shape):
    tensor = torch.randn(shape)
    assert tensor.nbytes / QuantizeCompressor().encode(tensor).nbytes > 14


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_the_residual_stays_bounded_on_heavy_tails(bits):
    torch.manual_seed(0)
    compressor, residual, norms = QuantizeCompressor(bits, fine_elements=0), torch.zeros(64, 64), []
    for _ in range(600):
        gradient = torch.randn(64, 64) ** 3
        residual += gradient - round_trip(compressor, gradient + compressor.feedback_share * residual)
        norms.append(float(residual.norm()))
    assert sum(norms[500:]) < 1.25 * sum(norms[200:300])


@each_packed
@pytest.mark.parametrize("shape", [(), (1031,), (3, 411), (33, 17, 3), (701, 613), (300_007,)])
def test_the_fast_path_sends_and_keeps_the_input_in_blocks_of_any_size(compressor, shape, monkeypatch):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    codec = compressor.for_tensor(tensor)
    residual, payload = tensor.clone(), torch.full_like(compressor.encode(tensor), 255)
    codec.pack(residual, payload, subtract=True)
    assert torch.equal(payload, compressor.encode(tensor))
    decoded = compressor.decode(payload, tensor)
    torch.testing.assert_close(decoded + residual, tensor)
    codec.unpack(payload, total := torch.ones_like(tensor), 0.3, add=True)
    torch.testing.assert_close(total, 1 + 0.3 * decoded)
    monkeypatch.setattr("lightning_distrain.compression.workspace._BLOCK_BYTES", 50_000)
    assert torch.equal(compressor.decode(payload, tensor), decoded)


@pytest.mark.parametrize("compressor", [each for each in FAMILY if each.name != "threshold"], ids=repr)
def test_the_host_never_reads_a_value(compressor):
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    tensor = torch.empty(65, 48, device="meta")
    compressor.add_decoded(compressor.encode(tensor), tensor, -1.0)
    assert round_trip(compressor, tensor).shape == tensor.shape


@pytest.mark.parametrize(("compressor", "error"), [(Float16Compressor(), 2**-11), (BFloat16Compressor(), 2**-8)])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e6, 3e38])
def test_half_precision_has_the_same_relative_error_at_any_size(compressor, error, size):
    tensor = torch.logspace(-6, 0, 999) * size
    torch.testing.assert_close(round_trip(compressor, tensor), tensor, rtol=error * 1.001, atol=0)


@seeded
@given(st.integers(1, 50_000), st.floats(1e-4, 1), st.sampled_from([1, 3, 17]))
def test_top_k_sends_the_largest_entries_even_if_its_sample_misleads(size, density, period):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    tensor[::period] *= 100
    largest = tensor.abs().topk(math.ceil(density * size))
    expected = torch.zeros_like(tensor).index_copy_(0, largest.indices, tensor[largest.indices])
    decoded = round_trip(TopKCompressor(density), tensor)
    assert torch.equal(decoded != 0, expected != 0)
    torch.testing.assert_close(decoded, expected, rtol=1e-9, atol=float(largest.values[0] - largest.values[-1]) / 254)


@seeded
@given(
    st.sampled_from([1, 255, 256, 257, 70_000, 2**33]).flatmap(
        lambda size: st.tuples(st.just(size), st.sets(st.integers(0, size - 1), min_size=1))
    )
)
def test_positions_come_back(case):
    size, positions = case[0], torch.tensor(sorted(case[1]))
    code = PositionCode(len(positions), size)
    code.write(positions, data := torch.empty(code.nbytes, dtype=torch.uint8))
    assert torch.equal(code.read(data), positions)


def test_top_k_takes_under_18_bits_for_an_entry_at_one_percent():
    assert TopKCompressor().encode(torch.randn(1_000_000)).nbytes * 8 / 10_000 < 18


@seeded
@given(st.integers(1, 3000), st.floats(0.02, 1), st.integers(0, 10**6))
def test_random_k_sends_every_entry_in_each_sweep(size, density, sweep):
    count = math.ceil(density * size)
    updates = math.ceil(size / count)
    compressors = [RandomKCompressor(density).at_update(sweep * updates + index) for index in range(updates)]
    sent = torch.stack([round_trip(each, torch.ones(size)) for each in compressors])
    assert sent.max() == 1
    assert (sent.sum(1) == count).all()
    assert sent.any(0).all()


def test_with_a_low_rank_part_only_the_remainder_is_rounded():
    torch.manual_seed(0)
    noise = torch.randn(200, 300)
    tensor = noise + 10 * torch.randn(200, 2) @ torch.randn(2, 300)
    assert (round_trip(LowRankQuantizeCompressor(rank=2), tensor) - tensor).norm() < 0.65 * noise.norm()


def test_powersgd_is_exact_for_a_matrix_of_its_rank():
    tensor = torch.randn(40, 3, dtype=torch.float64) @ torch.randn(3, 50, dtype=torch.float64)
    torch.testing.assert_close(round_trip(PowerSGDCompressor(3), tensor.view(40, 5, 10)), tensor.view(40, 5, 10))


@each_compressor
@pytest.mark.parametrize("change", [lambda payload: payload[:-1], lambda payload: torch.cat([payload, payload[:1]])])
def test_a_payload_of_the_wrong_size_is_an_error(compressor, change):
    tensor = torch.randn(32, 32)
    payload = change(compressor.encode(tensor))
    for read in (compressor.decode, partial(compressor.add_decoded, alpha=1.0)):
        with pytest.raises(ValueError, match="payload for the shape"):
            read(payload, tensor)


@each_packed
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("rest", [torch.randn, torch.zeros])
def test_input_that_is_not_finite_stays_so(compressor, value, rest):
    tensor = rest(32, 32)
    tensor[3, 4] = value
    assert not round_trip(compressor, tensor).isfinite().all()


@each_compressor
def test_autocast_changes_nothing(compressor):
    tensor = torch.randn(64, 48)
    with torch.autocast("cpu"):
        decoded = round_trip(compressor, tensor)
    assert torch.equal(decoded, round_trip(compressor, tensor))


@each_compressor
def test_a_description_builds_the_same_compressor(compressor):
    assert build_compressor(describe_compressor(compressor)).settings() == compressor.settings()


def test_the_family_above_is_whole():
    assert {compressor.name for compressor in FAMILY} == COMPRESSORS.keys()


@pytest.mark.parametrize(
    ("compressor", "stages"),
    [
        (QuantizeCompressor(2), [(70, "bits=2"), (40, "bits=4"), (10, "bits=8")]),
        (TopKCompressor(0.01), [(70, "=0.01"), (50, "=0.04"), (30, "=0.16"), (10, "=0.64")]),
        (PowerSGDCompressor(1), [(70, "rank=1"), (50, "rank=2"), (30, "rank=4"), (10, "rank=8")]),
    ],
)
def test_the_stages_of_a_ramp(compressor, stages):
    *found, first = CompressionSchedule(start=10, ramp=60).stages(compressor)
    assert first == (0, None)
    for (start, stage), (expected_start, setting) in zip(found, stages, strict=True):
        assert start == expected_start
        assert setting in repr(stage)
