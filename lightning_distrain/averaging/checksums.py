"""Checksums of tensors' bytes, which are the same on every device.

Each word has a multiplier, as in a plain sum opposite rounding differences would cancel. Checkpoints store the
results, so changing the formula needs a new format version.
"""

from collections.abc import Iterator, Mapping
from functools import cache

import torch
from torch import Tensor

from lightning_distrain.comm import wire

_ODD = 0x2545F4914F6CDD1D
_BLOCK_WORDS = (1 << 17) - 1
_BLOCKS_AT_ONCE = 128
"""How many blocks a GPU takes at a time. Their words and products need up to 192 MiB."""


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    kinds: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            words = wire.as_bytes(tensor).view({1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32))
            kinds.setdefault((words.device, words.dtype), {})[name] = words
    totals = dict.fromkeys(tensors, 0)
    for (device, _), alike in kinds.items():
        owners = (name for name, words in alike.items() for _ in range(0, len(words), _BLOCK_WORDS))
        sum_blocks = _sum_each_block if device.type == "cpu" else _sum_batches
        sums = sum_blocks(list(alike.values()), _multipliers(device))
        for name, block_sum in zip(owners, sums, strict=True):
            totals[name] = (totals[name] * _ODD + block_sum + 2**63) % 2**64 - 2**63
    return totals


def _sum_each_block(tensors: list[Tensor], multipliers: Tensor) -> list[int]:
    """Return the blocks' weighted sums. One block at a time stays in a CPU's cache."""
    blocks = (block for words in tensors for block in words.split(_BLOCK_WORDS))
    return [int(block.long().mul_(multipliers[: len(block)]).sum()) for block in blocks]


def _sum_batches(tensors: list[Tensor], multipliers: Tensor) -> list[int]:
    """Return the blocks' weighted sums, with three launches for a batch of blocks."""
    sums = [(torch.cat(batch).view(-1, _BLOCK_WORDS) * multipliers).sum(1) for batch in _batches(tensors)]
    return torch.cat(sums).tolist()


def _batches(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield parts of the tensors, with zeros that fill each tensor's last block."""
    zeros, batch, room = tensors[0].new_zeros(_BLOCK_WORDS), [], _BLOCKS_AT_ONCE * _BLOCK_WORDS
    for rest in tensors:
        while len(rest):
            part, rest = rest[:room], rest[room:]
            padding = zeros[: -len(part) % _BLOCK_WORDS]
            batch += [part, padding] if len(padding) else [part]
            room -= len(part) + len(padding)
            if not room:
                yield batch
                batch, room = [], _BLOCKS_AT_ONCE * _BLOCK_WORDS
    if batch:
        yield batch


@cache
def _multipliers(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        numbers = torch.arange(1, _BLOCK_WORDS + 1, device=device) * _ODD
        return (numbers ^ numbers >> 31) * _ODD | 1
