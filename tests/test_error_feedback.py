"""Compressed training against a plain simulation of its rule."""

from functools import partial

import pytest
import torch
import toy
from harness import messages, run_workers
from torch.utils.data import DataLoader
from toy import FRONT_ENDS, assert_match, data, train

from lightning_distrain import Compressor, DistributedDataParallel
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor


class EveryOther(Compressor):
    summable = True

    def encode(self, tensor):
        return tensor.flatten()[::2].clone()

    def decode(self, payload, like):
        decoded = torch.zeros_like(like)
        decoded.view(-1)[::2] = payload
        return decoded


class Unchanged(Compressor):
    """Its payload is a view of its input."""

    def encode(self, tensor):
        return tensor.flatten()

    def decode(self, payload, like):
        return payload.view_as(like)


def simulate(compressor, size, workers, accumulation):
    """Each worker sends C(g + e) and keeps the rest; the update is the mean of what was sent, by sample count."""
    net = toy.network()
    optimizer, parameters = toy.sgd(net.parameters()), list(net.parameters())
    residuals = [[torch.zeros_like(each) for each in parameters] for _ in range(workers)]
    for inputs, targets in toy.combined(data(size), 2 * workers * accumulation):
        means = [torch.zeros_like(each) for each in parameters]
        for worker in range(min(workers, len(inputs))):
            batch = inputs[worker::workers], targets[worker::workers]
            for index, gradient in enumerate(torch.autograd.grad(toy.loss_of(net, batch), parameters)):
                sent = corrected = gradient + residuals[worker][index]
                if corrected.numel() >= compressor.min_elements:
                    sent = compressor.decode(compressor.encode(corrected), corrected)
                residuals[worker][index] = corrected - sent
                means[index] += sent * len(batch[0]) / len(inputs)
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.grad = mean
        optimizer.step()
    return toy.weights(net)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize(
    "compressor", [QuantizeCompressor(), ThresholdCompressor(0.05), EveryOther(), Unchanged()], ids=repr
)
@pytest.mark.parametrize(("size", "accumulation"), [(20, 1), (22, 2)])
def test_equals_the_simulation(front_end, compressor, size, accumulation):
    settings = {"compressor": compressor, "gradient_accumulation_steps": accumulation}
    results = run_workers(3, train, front_end, settings, partial(DataLoader, data(size), 2))
    assert_match(results, simulate(compressor, size, 3, accumulation))


def discard_a_pass(discard):
    net = toy.network()
    model = DistributedDataParallel(net, {"gradient_compression": True})
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    for batch in model.setup_dataloader(DataLoader(data(), 2)):
        model(batch[0]).sum().backward()
        discard(net)
        toy.loss_of(model, batch).backward()
        optimizer.step()
        discard(net)
    return toy.weights(net)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_is_cleared_leaves_no_residual(set_to_none):
    results = run_workers(2, discard_a_pass, partial(torch.nn.Module.zero_grad, set_to_none=set_to_none))
    assert_match(results, run_workers(2, train, "plain", {"gradient_compression": True}, epochs=1)[0], 0)


def applied_and_left_over():
    net = torch.nn.Linear(1200, 1, bias=False).double()
    model = DistributedDataParallel(net, {"gradient_compression": True})
    optimizer, start = model.setup_optimizer(torch.optim.SGD(net.parameters(), lr=1)), net.weight.detach().clone()
    torch.manual_seed(toy.rank())
    inputs = torch.randn(5, 2, 1, 1200, dtype=torch.float64)
    for step in inputs:
        optimizer.zero_grad()
        for part in step:
            model(part).sum().backward()
        optimizer.step()
    workers = model.training_state()["optimizers"][0]["distrain"].get("workers")
    return inputs.sum((0, 1)), start - net.weight.detach(), workers


def test_nothing_is_lost_with_two_backward_passes_in_a_step():
    (first, applied, workers), (second, _, _) = run_workers(2, applied_and_left_over)
    left_over = sum(worker["residuals"]["weight"] for worker in workers) / 2
    assert left_over.norm() > 1
    torch.testing.assert_close(applied + left_over, (first + second) / 2)


class Liar(ThresholdCompressor):
    fixed_size = True


class WrongShape(Unchanged):
    def encode(self, tensor):
        return tensor[None]


@pytest.mark.parametrize(("compressor", "message"), [(Liar(0.05), "is declared"), (WrongShape(), "a 1-D tensor")])
def test_a_compressor_that_breaks_the_contract_is_named(compressor, message):
    assert all(message in each for each in messages(2, train, "plain", {"compressor": compressor}))
