"""The outer step on an asynchronous server."""

import pytest
import torch
from local_rule import flattened

from lightning_distrain.local_sgd.asynchronous.delayed_step import DelayedStep
from lightning_distrain.local_sgd.outer.base import Change
from lightning_distrain.local_sgd.outer.isotropic import Isotropic
from lightning_distrain.local_sgd.outer.nesterov import Nesterov

TURNS = torch.randn(5, 3, 12, 20, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("kind", "direction"), [(Nesterov, lambda mean: mean), (Isotropic, flattened)])
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_a_push_from_each_worker_is_one_outer_step(kind, direction, precision, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    delayed, weights, expected = DelayedStep(workers=3), torch.zeros(12, 20), torch.zeros(12, 20).double()
    optimizer = torch.optim.SGD([expected], lr=0.7, momentum=0.6, nesterov=True)
    for turn in TURNS:
        for change in turn:
            delayed.apply(kind(0.7, 0.6), Change(change, 1.0), weights)
        expected.grad = -direction(turn.double().mean(0))
        optimizer.step()
        torch.testing.assert_close(weights.double(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("workers", [1, 3])
def test_pushes_that_agree_are_only_averaged(workers):
    delayed, weights = DelayedStep(workers), torch.zeros(12, 20)
    for pushes in range(1, 8):
        delayed.apply(Isotropic.default(4, True), Change(TURNS[0, 0], 1.0), weights)
        torch.testing.assert_close(weights, TURNS[0, 0] * pushes / workers)
