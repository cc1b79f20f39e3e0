"""Checksums on a GPU are the stored formula's, and take few launches."""

import pytest
import simulated_gpu
import torch
from harness import run_alone

from lightning_distrain.averaging import checksums as module
from lightning_distrain.averaging.checksums import checksums

BLOCK, ODD = 2**17 - 1, 0x2545F4914F6CDD1D


def by_the_formula(tensor):
    data = tensor.contiguous().view(-1).view(torch.uint8)
    words = data.view({1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)) if len(data) else data
    numbers, total = torch.arange(1, BLOCK + 1) * ODD, torch.tensor(0)
    for block in words.split(BLOCK):
        total = total * ODD + (block * ((numbers ^ numbers >> 31) * ODD | 1)[: len(block)]).sum()
    return int(total)


def awkward_tensors():
    values = torch.randn(5 * BLOCK + 7, generator=torch.Generator().manual_seed(0)) * 50
    kinds = [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.bool, torch.complex64]
    tensors = [values[:length].to(kind) for kind in kinds for length in (3, 0, BLOCK, len(values), BLOCK + 1)]
    return dict(enumerate([*tensors, values[0], values[:12].view(3, 4).T]))


def sums_on(device):
    module._BLOCKS_AT_ONCE = 3
    return checksums({name: each.to(device) for name, each in awkward_tensors().items()})


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_device_follows_the_formula(device):
    assert run_alone(sums_on, device) == {name: by_the_formula(each) for name, each in awkward_tensors().items()}


def count():
    tensors = {index: torch.empty(size, device="cuda") for index, size in enumerate([768] * 140 + [10**6] * 8)}
    checksums({0: tensors[0]})
    with simulated_gpu.counting() as counts:
        checksums(tensors)
    return len(counts.launches), len(counts.host_waits)


@pytest.mark.simulated_gpu
def test_launches_go_with_the_bytes_and_not_with_the_tensors():
    assert run_alone(count) == (8, 1)  # Three for each of two batches, the zeros, and the joining of the sums.
