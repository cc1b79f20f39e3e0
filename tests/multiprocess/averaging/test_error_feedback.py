"""Compressed training against a plain simulation of its rule."""

from functools import partial

import pytest
import torch
import toy
from compressor_cases import round_trip
from feedback_rule import each_encodes, fed_back, power_iteration, simulate
from harness import messages, run_workers
from torch.utils.data import DataLoader
from toy import FRONT_ENDS, assert_match, data, train

from lightning_distrain import Compressor, DistributedDataParallel
from lightning_distrain.compression.half import Float16Compressor
from lightning_distrain.compression.lowrank_quantize import LowRankQuantizeCompressor
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor
from lightning_distrain.compression.randomk import RandomKCompressor
from lightning_distrain.compression.threshold import ThresholdCompressor
from lightning_distrain.compression.topk import TopKCompressor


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


def in_shards(compressor):
    """Three owners of 16 rows each get the others' C(g + e), add their own g and last error, and send C of that."""

    def rule(name, gradients, residuals, shares, update):
        if name != "0.weight":
            return each_encodes(None)(name, gradients, residuals, shares, update)
        means = []
        for owner, rows in enumerate(torch.arange(48).split(16)):
            total = fed_back(compressor) * residuals[owner][rows]
            waiting = residuals[owner][rows] - total
            for worker, (gradient, share) in enumerate(zip(gradients, shares, strict=True)):
                sent = gradient[rows]
                if worker != owner:
                    sent = round_trip(compressor, gradient[rows] + fed_back(compressor) * residuals[worker][rows])
                    residuals[worker][rows] += gradient[rows] - sent
                total += 3 * share * sent
            means.append(round_trip(compressor, total) / 3)
            residuals[owner][rows] = waiting + total - 3 * means[-1]
        return torch.cat(means)

    return rule


CASES = [
    (QuantizeCompressor(), 2, each_encodes),
    (QuantizeCompressor(fine_elements=0), 3, in_shards),
    (LowRankQuantizeCompressor(rank=1), 2, each_encodes),
    (Float16Compressor(), 3, in_shards),
    (TopKCompressor(0.1), 3, each_encodes),
    (RandomKCompressor(0.3), 3, lambda compressor: each_encodes(compressor.at_update)),
    (ThresholdCompressor(0.05), 3, each_encodes),
    (PowerSGDCompressor(2), 3, power_iteration),
    (EveryOther(), 3, each_encodes),
    (Unchanged(), 3, each_encodes),
]


@pytest.mark.parametrize(("compressor", "workers", "rule"), CASES, ids=[f"{each!r}-{n}" for each, n, _ in CASES])
@pytest.mark.parametrize(
    ("front_end", "size", "accumulation", "transport"),
    [("trainer", 22, 2, "memory"), ("fabric", 20, 1, "memory"), ("plain", 20, 1, "gloo")],
)
@pytest.mark.slow_grid
def test_equals_the_simulation(front_end, compressor, workers, rule, size, accumulation, transport):
    settings = {"compressor": compressor, "gradient_accumulation_steps": accumulation}
    results = run_workers(workers, train, front_end, settings, partial(DataLoader, data(size), 2), transport=transport)
    assert_match(results, simulate(rule(compressor), size, workers, accumulation))


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_late_start_and_a_ramp(front_end):
    settings = {
        "compressor": {"name": "quantize", "bits": 1, "fine_elements": 0},
        "compression_schedule": {"start": 2, "ramp": 6},
    }
    stages = [None, None, *(QuantizeCompressor(bits, fine_elements=0) for bits in (8, 8, 4, 4, 2, 2, 1, 1, 1, 1))]
    assert_match(run_workers(2, train, front_end, settings), simulate(each_encodes(stages.__getitem__), 24, 2))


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
    model = DistributedDataParallel(net, {"compressor": QuantizeCompressor(fine_elements=0)})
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
