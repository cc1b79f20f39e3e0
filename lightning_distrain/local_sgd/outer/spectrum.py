"""Makes a matrix's singular values nearly equal, without a singular value decomposition."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

BLOCK = 1024
"""A matrix whose shorter side is longer is flattened in blocks, so that the work for each entry is bounded."""
# One dynamically weighted Halley step (Nakatsukasa, Bai and Gygi, 2010) takes x to x (a + b x^2) / (1 + c x^2).
# These weights map all of [0.02, 1] into [0.61, 1].
_A, _B, _C = 34.2, 275.6, 308.8


def flatten_spectrum(tensor: Tensor, raw_share: Tensor | float = 0.0) -> Tensor:
    """Return a new tensor with the same singular vectors, whose singular values are all near their mean.

    All dimensions after the first count as columns. Singular values below 2% of the largest stay small, so a matrix of
    low rank keeps its rank. The result is never longer than ``tensor``, of which it contains ``raw_share``.
    """
    matrix = tensor.flatten(1)
    flat = torch.empty_like(matrix)
    wide, out = (matrix, flat) if matrix.shape[0] <= matrix.shape[1] else (matrix.T, flat.T)
    count = -(-len(wide) // BLOCK)
    with _full_precision(tensor):
        for rows, result in zip(wide.tensor_split(count), out.tensor_split(count), strict=True):
            _flatten_rows(rows, raw_share, result)
    return flat.view(tensor.shape)


def _flatten_rows(rows: Tensor, raw_share: Tensor | float, out: Tensor) -> None:
    tiny, identity = torch.finfo(rows.dtype).tiny, torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    gram = rows @ rows.T
    gram /= gram.trace().clamp_min_(tiny)
    gram.div_(gram.norm().clamp_min_(tiny)).mul_(_C)
    inverse = _inverse_from(torch.linalg.cholesky_ex(gram + identity).L, identity)
    mixer = torch.add(identity * (_B / _C), inverse, alpha=_A - _B / _C)
    # This is `mixer @ gram`, because `inverse @ gram` is `identity - inverse`.
    mixed_gram = gram.mul_(_B / _C).add_(identity - inverse, alpha=_A - _B / _C)
    # Scale the result to the projection of `rows` on it. For an exact polar factor, that is the mean singular value.
    scale = mixed_gram.trace() / (mixed_gram * mixer).sum().clamp_min_(tiny)
    torch.mm(mixer.mul_(scale).lerp_(identity, raw_share), rows, out=out)


def _inverse_from(factor: Tensor, identity: Tensor) -> Tensor:
    """Return the inverse of the matrix that has this Cholesky factor."""
    if factor.is_cpu:
        return torch.cholesky_inverse(factor)  # It checks for errors, which would make the host wait for a GPU.
    root: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
    return root.T @ root


def has_reduced_precision(tensor: Tensor) -> bool:
    """Return whether the user's settings let torch multiply this tensor in TF32 or bfloat16."""
    return tensor.dtype == torch.float32 and _matmul(tensor).fp32_precision not in ("none", "ieee")


def _matmul(tensor: Tensor) -> Any:
    return (torch.backends.cuda if tensor.is_cuda else torch.backends.mkldnn).matmul


@contextmanager
def _full_precision(tensor: Tensor) -> Iterator[None]:
    """Turn off TF32 and autocast. Each worker computes the step itself, and unlike processors must stay together."""
    with ExitStack() as undo, torch.autocast(tensor.device.type, enabled=False):
        if has_reduced_precision(tensor):
            undo.callback(setattr, matmul := _matmul(tensor), "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield
