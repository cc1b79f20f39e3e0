"""Checks a kind of quantiser kernels against the formula, applied to one tensor at a time in float64."""

import torch
from torch.nn.functional import pad

from lightning_distrain.compression.batch import Segment
from lightning_distrain.compression.kernels.format import STEPS, matrix_for
from lightning_distrain.compression.kernels.reference import TorchBatch

CPU = torch.device("cpu")
GUARD = 8
"""So many entries before and after each segment, and bytes between the payloads, must stay as they are."""


def by_formula(values, bits):
    rows, columns, entries, _ = matrix_for(values.shape, bits)
    matrix = pad(values.double().flatten(), (0, rows * columns - entries)).view(rows, columns)
    sums = matrix.abs().sum(1, keepdim=True)
    shares = (matrix.abs() / sums)[sums[:, 0] > 0].mean(0).nan_to_num()
    spacing = sums.bfloat16().double() * (shares * STEPS[bits]).bfloat16().double()
    codes = (matrix / spacing + 2**bits / 2).nan_to_num().floor().clamp(0, 2**bits - 1)
    return ((codes - (2**bits - 1) / 2) * spacing).flatten()[:entries]


def lay_out(shapes, bits):
    """The segments, and a mask of the message's bytes that belong to no payload."""
    segments, gaps = [], []
    for index, shape in enumerate(map(torch.Size, shapes)):
        segments.append(Segment(str(index), GUARD, shape, len(gaps)))
        length = matrix_for(shape, bits).payload_bytes
        gaps += [False] * length + [True] * (GUARD + -length % 8)
    return segments, torch.tensor(gaps)


def check_kernels(kind, shapes, bits, dtype, seed=0, device=CPU):
    generator, (segments, gaps) = torch.Generator().manual_seed(seed), lay_out(shapes, bits)

    def draw(share=1.0):
        kept = [each for each in segments if torch.rand((), generator=generator) < share]
        tensors = [torch.randn(each.shape.numel() + 2 * GUARD, generator=generator, dtype=dtype) for each in kept]
        return {each.name: tensor.to(device) for each, tensor in zip(kept, tensors, strict=True)}

    def inner(tensors, segment):
        return segment.of(tensors[segment.name]).cpu() if segment.name in tensors else torch.zeros(segment.shape)

    batch, reference = kind(segments, dtype, device, bits), TorchBatch(segments, dtype, CPU, bits)
    messages = torch.full((3, len(gaps)), 0xAB, dtype=torch.uint8, device=device)
    gradients, earlier, residuals, sent, totals = draw(0.8), draw(0.8), draw(), draw(), draw(0.8)
    outputs = [*residuals.values(), *sent.values(), *totals.values()]
    guards = [torch.cat([each[:GUARD], each[-GUARD:]]) for each in outputs]
    sources = {name: (gradient, 1.5 + int(name)) for name, gradient in gradients.items()}
    batch.encode(messages[0], sources, earlier, residuals)
    for message in messages[1:]:
        batch.encode(message, {name: (tensor, 1.0) for name, tensor in draw().items()}, {}, {})
    batch.decode(messages[:1], [1.0], sent)
    for segment in segments:
        gradient, waiting = inner(gradients, segment) * (1.5 + int(segment.name)), inner(earlier, segment)
        decoded, expected = inner(sent, segment), by_formula(gradient + waiting / 2, bits).view(segment.shape)
        # Another order of summation can move a scale to the next bfloat16, and with it the codes of its row.
        assert (decoded - expected).norm() <= 0.03 * expected.norm()
        torch.testing.assert_close(
            decoded + inner(residuals, segment), (gradient + waiting).to(dtype), atol=1e-4, rtol=0
        )

    shares, expected = torch.tensor([0.3, 0.0, 1.7, 1.0], dtype=dtype), {n: t.cpu().clone() for n, t in totals.items()}
    batch.combine(messages, shares.to(device), {name: (total, 1.0) for name, total in totals.items()}, totals)
    reference.combine(messages.cpu(), shares, {name: (total, 1.0) for name, total in expected.items()}, expected)
    assert all(torch.equal(totals[name].cpu(), expected[name]) for name in totals)
    assert (messages.cpu()[:, gaps] == 0xAB).all()
    assert all(torch.equal(torch.cat([o[:GUARD], o[-GUARD:]]), guard) for o, guard in zip(outputs, guards, strict=True))


def check_special_values(kind, dtype, device=CPU):
    """What is not finite stays so, in its own tensor alone. Zeros stay zeros, and extremes stay finite."""
    values = [torch.nan, torch.inf, -torch.inf, 0.0, 1e-42, 1e30]
    segments, gaps = lay_out([(20, 20)] * len(values), 2)
    tensors = {each.name: torch.zeros(400 + GUARD, dtype=dtype, device=device) for each in segments}
    for tensor, value in zip(tensors.values(), values, strict=True):
        tensor[77] = value
    batch, message = kind(segments, dtype, device, 2), torch.zeros(len(gaps), dtype=torch.uint8, device=device)
    batch.encode(message, {name: (tensor, 1.0) for name, tensor in tensors.items()}, {}, {})
    batch.decode(message[None], [1.0], tensors)
    assert [bool(tensor.isfinite().all()) for tensor in tensors.values()] == [False] * 3 + [True] * 3
    assert [int(tensors[name].count_nonzero()) for name in "35"] == [0, 1]
