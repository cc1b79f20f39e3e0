"""Low-rank approximation by one step of power iteration (Vogels, Karimireddy and Jaggi, arXiv 1905.13727)."""

from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import MIN_ELEMENTS, BuiltIn
from lightning_distrain.parsing import parse_count


class PowerSGDCompressor(BuiltIn):
    """Sends a matrix M as ``left.T @ right``, two factors of ``rank`` rows each.

    Between workers there are two sums: of ``guess @ M.T``, which is made orthonormal to give ``left``, and then of
    ``right = left @ M``. The next guess is that ``right``. ``encode`` factorises one worker's tensor by itself.
    """

    name = "powersgd"
    fixed_size = True

    def __init__(self, rank: int = 4, min_elements: int = MIN_ELEMENTS) -> None:
        super().__init__(min_elements)
        self.rank = parse_rank(rank)

    def gentler(self) -> Self | None:
        return self.but(rank=2 * self.rank) if self.rank <= 2048 else None

    def pays_for(self, tensor: Tensor) -> bool:
        rows, columns = as_matrix_shape(tensor.shape)
        return 2 * self.rank * (rows + columns) < rows * columns

    def encode(self, tensor: Tensor) -> Tensor:
        if not self.pays_for(tensor):
            return tensor.flatten().clone()
        factors = factorise(tensor.view(as_matrix_shape(tensor.shape)), self.rank)
        return torch.cat([factor.flatten() for factor in factors])

    def decode(self, payload: Tensor, like: Tensor) -> Tensor:
        if not self.pays_for(like):
            self.check_length(payload, like.numel(), like)
            return payload.view(like.shape).clone()
        rows, columns = as_matrix_shape(like.shape)
        self.check_length(payload, self.rank * (rows + columns), like)
        left, right = payload.split([self.rank * rows, self.rank * columns])
        return product(left.view(self.rank, rows).T, right.view(self.rank, columns)).view(like.shape)


def parse_rank(rank: object) -> int:
    return parse_count("compressor.rank", rank, maximum=4096)


def as_matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return shape[:1].numel(), shape[1:].numel()


def guess(matrix: Tensor, rank: int, previous: Tensor | None) -> Tensor:
    """Return the start of a power iteration: ``previous`` plus noise, without which a zero direction stays lost."""
    noise = _noise(rank, matrix.shape[1], matrix.dtype, matrix.device)
    if previous is None or previous.shape[0] < rank:
        return noise
    previous = previous[:rank]
    largest = previous.abs().amax(1, keepdim=True).clamp_min_(torch.finfo(matrix.dtype).tiny)
    return torch.add(previous / largest, noise, alpha=1e-4)


def factorise(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the left and right factors, by two steps of power iteration from fixed noise, so no state is needed."""

    def iterate(previous: Tensor | None) -> tuple[Tensor, Tensor]:
        left = orthonormal_rows(product(guess(matrix, rank, previous), matrix.T))
        return left, product(left, matrix)

    return iterate(iterate(None)[1])


def product(first: Tensor, second: Tensor) -> Tensor:
    """Multiply two matrices in full precision, even under autocast, which leaves calls with ``out`` alone."""
    return torch.mm(first, second, out=first.new_empty((first.shape[0], second.shape[1])))


def orthonormal_rows(factor: Tensor) -> Tensor:
    """Orthonormalise the rows by Householder's method, which works even if they are zero or parallel."""
    rows: Tensor = torch.linalg.qr(factor.T).Q.T
    return rows


@lru_cache(maxsize=256)
def _noise(rank: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(rank, columns, generator=generator, dtype=dtype, device="cpu").to(device)
