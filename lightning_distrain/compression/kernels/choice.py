"""Choose the quantiser's kernels for a device, and check a GPU's against the reference before they are trusted."""

from functools import cache

import torch
from torch import Tensor

from lightning_distrain.compression.batch import Segment
from lightning_distrain.compression.kernels.format import FEEDBACK_SHARE, QuantizeBatch, matrix_for
from lightning_distrain.compression.kernels.reference import TorchBatch
from lightning_distrain.log import log

_CHECKED_SHAPES = [(150, 300), (17, 33), (1031,)]


@cache
def kernels_for(dtype: torch.dtype, device: torch.device, bits: int) -> type[QuantizeBatch]:
    """Return the fastest kernels that work here. Their libraries are slow to import, so that waits until now."""
    if device.type == "cpu":
        import numba

        from lightning_distrain.compression.kernels.cpu import NumbaBatch

        return _without_kernels("NUMBA_DISABLE_JIT is set.") if numba.config.DISABLE_JIT else NumbaBatch
    if device.type != "cuda":
        return TorchBatch
    try:
        from lightning_distrain.compression.kernels.gpu import TritonBatch

        check(TritonBatch, dtype, device, bits)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, lack a C compiler, or not know this GPU.
        return _without_kernels(f"They need Triton and a C compiler, and failed with {type(error).__name__}: {error}")
    return TritonBatch


def check(kind: type[QuantizeBatch], dtype: torch.dtype, device: torch.device, bits: int) -> None:
    """Raise unless ``kind`` decodes exactly as the reference does, and encodes as accurately."""
    segments, length = [], 0
    for shape in map(torch.Size, _CHECKED_SHAPES):
        segments.append(Segment(str(shape), 0, shape, length))
        length += -(-matrix_for(shape, bits).payload_bytes // 8) * 8
    generator = torch.Generator().manual_seed(0)

    def draw() -> dict[str, Tensor]:
        options = {"generator": generator, "dtype": dtype, "device": "cpu"}
        return {each.name: torch.randn(each.shape, **options).to(device) for each in segments}  # type: ignore[call-overload]

    def flat(tensors: dict[str, Tensor]) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    def decoded(batch: QuantizeBatch, alphas: list[float]) -> Tensor:
        batch.decode(messages, alphas, totals := draw())
        return flat(totals)

    tested, reference = (each(segments, dtype, device, bits) for each in (kind, TorchBatch))
    messages, gradients, earlier = torch.zeros((2, length), dtype=torch.uint8, device=device), draw(), draw()
    sources = {name: (gradient, 0.75) for name, gradient in gradients.items()}
    tested.encode(messages[0], sources, earlier, residuals := draw())
    reference.encode(messages[1], sources, earlier, {})
    if not torch.equal(decoded(tested, [0.3, 0.7]), decoded(reference, [0.3, 0.7])):
        raise RuntimeError("the kernels decode differently from the reference")
    sent, wanted = decoded(reference, [1.0, 0.0]), 0.75 * flat(gradients) + FEEDBACK_SHARE * flat(earlier)
    if not (sent - wanted).norm() <= 1.02 * (decoded(reference, [0.0, 1.0]) - wanted).norm():
        raise RuntimeError("the kernels encode less accurately than the reference")
    if not torch.allclose(sent + flat(residuals), 0.75 * flat(gradients) + flat(earlier), atol=1e-5):
        raise RuntimeError("the kernels leave wrong residuals")


@cache
def _without_kernels(cause: str) -> type[QuantizeBatch]:
    """Warn once for each cause, and return the reference."""
    log.warning(f"Compression is slower than it could be, as its compiled kernels cannot be used. {cause}")
    return TorchBatch
