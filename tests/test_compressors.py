import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
quantizers = st.sampled_from([1, 2, 4]).map(QuantizeCompressor)
thresholds = st.sampled_from([1e-6, 0.5, 2.0, 1e6]).map(ThresholdCompressor)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(1, 40), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    tensor = torch.randn(shape, generator=generator, dtype=draw(st.sampled_from([torch.float32, torch.float64])))
    kept = torch.rand(shape, generator=generator) < draw(st.sampled_from([0.0, 0.05, 1.0]))
    return tensor * kept * draw(st.sampled_from([1e-40, 1e-20, 1.0, 1e30]))


def round_trip(compressor, tensor):
    return compressor.decode(compressor.encode(tensor), torch.full_like(tensor, torch.nan))


@seeded
@given(quantizers | thresholds, tensors())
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
    torch.testing.assert_close(decoded + residual, tensor, rtol=0, atol=1e-5 * float(tensor.abs().max()))
    if compressor.fixed_size:
        assert len(payload) == len(compressor.encode(torch.ones_like(tensor)))


@seeded
@given(thresholds, tensors())
def test_threshold_sends_exactly_the_large_entries_and_never_grows(compressor, tensor):
    assert torch.equal(round_trip(compressor, tensor), torch.where(tensor.abs() >= compressor.threshold, tensor, 0))
    assert compressor.encode(tensor).nbytes <= tensor.nbytes


@pytest.mark.parametrize(("bits", "error"), [(1, 0.62), (2, 0.38), (4, 0.15)])
def test_quiet_rows_and_columns_are_as_accurate_as_loud_ones(bits, error):
    torch.manual_seed(0)
    scale = torch.logspace(-6, 0, 200)[:, None] * torch.logspace(-3, 0, 300)
    noise = torch.randn(200, 300)
    relative = round_trip(QuantizeCompressor(bits), noise * scale) / scale - noise
    assert relative.square().mean().sqrt() < error
    assert relative[:50, :100].square().mean().sqrt() < error * 1.05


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
    compressor, residual, norms = QuantizeCompressor(bits), torch.zeros(64, 64), []
    for _ in range(600):
        residual += torch.randn(64, 64) ** 3
        compressor.add_decoded(compressor.encode(residual), residual, -1.0)
        norms.append(float(residual.norm()))
    assert sum(norms[500:]) < 1.25 * sum(norms[200:300])


@pytest.mark.parametrize("compressor", [QuantizeCompressor(), ThresholdCompressor(1.5)])
def test_a_payload_of_the_wrong_size_is_an_error(compressor):
    tensor = torch.randn(32, 32)
    with pytest.raises(ValueError, match="payload for the shape"):
        compressor.decode(compressor.encode(tensor)[:-1], tensor)


@pytest.mark.parametrize("compressor", [QuantizeCompressor(), ThresholdCompressor(1.5)])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_input_still_gives_a_payload(compressor, value):
    tensor = torch.randn(32, 32)
    tensor[3, 4] = value
    assert round_trip(compressor, tensor).shape == tensor.shape
