"""Which collectives start on NCCL, when they do, and when computation has to wait for them."""

from functools import partial

import pytest
import simulated_gpu
import torch
import toy
from gpu_jobs import LOOPBACK, on_gpus
from harness import on_hosts, run_workers
from torch import nn

from lightning_distrain import DistributedDataParallel
from lightning_distrain.averaging import plan

pytestmark = pytest.mark.simulated_gpu
WIDTH = 64


def layers(count=8, between=nn.Tanh):
    torch.manual_seed(0)
    return nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(WIDTH, WIDTH), between()))).double()


def inputs(step, rank):
    return torch.randn(4, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(10 * step + rank))


def counted_steps(settings, steps):
    """For each step, its counts, and the collectives that were started and awaited before its last gradient."""
    plan._SMALLEST_BUCKET_BYTES = 1
    model = DistributedDataParallel(net := layers(), settings)
    optimizer, by_step, in_backward = model.setup_optimizer(toy.sgd(net.parameters())), [], []
    net[0].weight.register_hook(lambda _: in_backward.append((len(counts.collectives), len(counts.awaited))))
    for step in range(steps):
        with simulated_gpu.counting() as counts:
            optimizer.zero_grad()
            model(inputs(step, toy.rank()).cuda()).square().mean().backward()
            optimizer.step()
        by_step.append(counts)
    return [(each.collectives, each.awaited) for each in by_step], in_backward


@pytest.mark.parametrize(
    "settings",
    [{"gradient_compression": True}, {"compressor": "powersgd"}, {"sync_strategy": "parameter_server"}],
    ids=str,
)
def test_backward_starts_both_rounds_and_waits_for_neither(settings):
    for _, in_backward in on_gpus(counted_steps, settings, 3, workers=3):
        started, awaited = in_backward[-1]
        assert started >= 4
        assert awaited == 0


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical"])
def test_an_overlapping_exchange_starts_at_once_and_is_awaited_only_at_its_merge(strategy):
    settings = {"gradient_compression": True, "sync_frequency": 3, "local_steps": {"overlap": 2}}
    devices = [{"CUDA_VISIBLE_DEVICES": "0"} | LOOPBACK | each for each in on_hosts(1, 1, 1)]
    for by_step, _ in run_workers(3, counted_steps, settings | {"sync_strategy": strategy}, 8, variables=devices):
        (sent, awaited), (_, awaited_next), (_, awaited_at_merge) = by_step[5:]
        assert len(sent) >= 8
        assert awaited == awaited_next == []
        assert awaited_at_merge


def alternate():
    """Three steps of a small model for each step of a large one. Return the bytes of each, and the weights."""
    small, large = layers(1), layers(8)
    model = DistributedDataParallel(nn.ModuleList([small, large]), {"max_grad_norm": 100})
    optimizers, sent = [model.setup_optimizer(toy.sgd(each.parameters())) for each in (small, large)], []
    for step in range(16):
        with simulated_gpu.counting() as counts:
            alternating_step(step, (small, large), optimizers, inputs(step, toy.rank()).cuda())
        sent.append(counts.bytes)
    return sent, toy.weights(model.module)


def alternating_step(step, nets, optimizers, batch):
    turn = step % 4 == 3
    optimizers[turn].zero_grad()
    nets[turn](batch).square().mean().backward()
    optimizers[turn].step()


def test_an_optimizer_that_the_pass_did_not_reach_sends_nothing():
    sent, weights = zip(*on_gpus(alternate, strategy="all_reduce"), strict=True)
    small, large = (sum(each.nbytes for each in layers(count).parameters()) for count in (1, 8))
    assert sent[0][8:] == [small, small, small, large] * 2
    nets = nn.ModuleList([layers(1), layers(8)])
    optimizers = [toy.sgd(each.parameters()) for each in nets]
    for step in range(16):
        alternating_step(step, nets, optimizers, torch.cat([inputs(step, rank) for rank in range(2)]))
    toy.assert_match(weights, toy.weights(nets))


class Normalised(nn.Module):
    """Its last layer is used by the first worker's samples alone."""

    def __init__(self, norm):
        super().__init__()
        self.trunk, self.extra = layers(3, partial(norm, WIDTH)), layers(1)

    def forward(self, batch, first_workers):
        hidden = self.trunk(batch)
        return hidden.sin().sum() / 4 + (self.extra(hidden[:4]).sum() / 4 if first_workers else 0)


def with_synchronised_batch_norm(settings):
    plan._SMALLEST_BUCKET_BYTES = 1
    model = DistributedDataParallel(net := Normalised(nn.SyncBatchNorm), settings | {"timeouts": {"collective": 30}})
    optimizer = model.setup_optimizer(torch.optim.SGD(net.parameters(), 0.001))
    for step in range(4):
        optimizer.zero_grad()
        model(inputs(step, toy.rank()).cuda(), toy.rank() == 0).backward()
        optimizer.step()
    return toy.weights(net)


@pytest.mark.parametrize(("settings", "tolerance"), [({"gradient_compression": True}, 1e-3), ({}, 1e-9)], ids=str)
def test_synchronised_batch_norm_with_a_parameter_that_one_worker_uses(settings, tolerance):
    batches = [torch.cat([inputs(step, rank) for rank in range(3)]) for step in range(4)]
    descent = partial(torch.optim.SGD, lr=0.001)
    expected = toy.one_process(batches, Normalised(nn.BatchNorm1d), descent, lambda net, batch: net(batch, True) / 3)
    toy.assert_match(on_gpus(with_synchronised_batch_norm, settings, workers=3), expected, tolerance)


def waits_with_a_layer_on_another_stream():
    """Autograd would run that layer's hooks on its stream. The simulation has to be told so."""
    plan._SMALLEST_BUCKET_BYTES = 1
    net, side, waits, in_backward = layers(4), torch.cuda.Stream(), [], []
    net[4].weight.register_hook(lambda _: torch.cuda.set_stream(side))
    net[2].weight.register_hook(lambda _: torch.cuda.set_stream(torch.cuda.default_stream()))
    model = DistributedDataParallel(net, {"backend": "nccl"})
    torch.cuda.Stream.wait_stream = lambda own, other: waits.append((own is side, other is side))
    net[0].weight.register_hook(lambda _: in_backward.append(list(waits)))
    for step in range(2):
        waits.clear()
        model(inputs(step, toy.rank()).cuda()).square().mean().backward()
    return in_backward[-1]


def test_a_bucket_waits_for_gradients_from_another_stream():
    assert (False, True) in on_gpus(waits_with_a_layer_on_another_stream)[0]
