"""One front end at a time trains a parameter."""

import pytest
import torch
import toy
from harness import messages, run_workers
from torch import nn
from torch.utils.data import DataLoader

from lightning_distrain import DistributedDataParallel, DistributedTrainer

HAND_WRITTEN = ["plain", "fabric", "coordinator"]
ALL = [*HAND_WRITTEN, "trainer"]


def prepared(front_end, net, settings=None, optimizer=None):
    """A function that trains for an epoch, and the object that has the metrics."""
    loader, optimizer = DataLoader(toy.data(), 2), optimizer or toy.sgd(net.parameters())
    if front_end == "trainer":
        trainer = toy.trainer(settings, max_epochs=1)
        trainer.fit(toy.Module(net, lambda _: optimizer), loader)
        return lambda: None, trainer.strategy
    if front_end == "coordinator":
        owner = DistributedTrainer(net, optimizer, settings)
        loader = owner.model.setup_dataloader(loader)
        return lambda: [owner.training_step(toy.loss_of(net, batch)) for batch in loader], owner
    model, optimizer, loader, backward, owner = toy.set_up(front_end, settings, net, optimizer, loader)

    def train():
        for batch in loader:
            optimizer.zero_grad()
            backward(toy.loss_of(model, batch))
            optimizer.step()

    return train, owner


def use_the_earlier(first, second, shares_a_layer):
    net, other = toy.network(), toy.network()
    other[0] = net[0]
    train, _ = prepared(first, net)
    prepared(second, other if shares_a_layer or first == second else net)
    train()


@pytest.mark.parametrize("shares_a_layer", [False, True])
@pytest.mark.parametrize("second", ALL)
@pytest.mark.parametrize("first", HAND_WRITTEN)
def test_the_earlier_of_two_is_refused(first, second, shares_a_layer):
    assert all("each gradient twice" in each for each in messages(2, use_the_earlier, first, second, shares_a_layer))


def nest(outer, inner):
    net = toy.network()
    prepared(outer, nn.Sequential(DistributedDataParallel(net) if inner == "plain" else toy.fabric().setup(net)))


@pytest.mark.parametrize("inner", ["plain", "fabric"])
@pytest.mark.parametrize("outer", ALL)
def test_one_inside_another_is_refused(outer, inner):
    assert all("contains a wrapper" in each for each in messages(2, nest, outer, inner))


def wrap_during_a_fit():
    toy.train("trainer", loss=lambda net, batch: toy.loss_of(DistributedDataParallel(net), batch))


def test_a_running_fit_keeps_its_module():
    assert all("training this parameter already" in each for each in messages(2, wrap_during_a_fit))


def in_turn(first, second):
    net = toy.network()
    optimizer = toy.sgd(net.parameters())
    train, earlier = prepared(first, net, {"max_grad_norm": 0.1}, optimizer)
    train()
    sent = earlier._engine.replica.sent_bytes
    optimizer.zero_grad()
    prepared(second, net, None, optimizer)[0]()
    assert earlier._engine.replica.sent_bytes == sent
    return toy.weights(net)


@pytest.mark.parametrize(("first", "second"), [(a, b) for a in ALL for b in ALL if {a, b} != {"coordinator"}])
def test_a_later_one_takes_over_the_module_and_its_optimizer(first, second):
    net = toy.network()
    optimizer = toy.sgd(net.parameters())
    for clip in (0.1, None):
        expected = toy.one_process(toy.combined(toy.data(), 4, 1), net, lambda _: optimizer, clip=clip)
    toy.assert_match(run_workers(2, in_turn, first, second), expected, 1e-6)


def shard_afterwards():
    net = toy.network()
    prepared("plain", net)[0]()
    train, _ = prepared("fabric", net, {"parallelism": "sharded"})
    train()
    with torch.no_grad():
        return net(toy.data()[:][0])


def test_a_later_one_may_shard_the_module():
    net = toy.network()
    for _ in range(2):
        toy.one_process(toy.combined(toy.data(), 4, 1), net)
    toy.assert_match(run_workers(2, shard_afterwards), net(toy.data()[:][0]).detach())


def heads():
    first, second = toy.network(), toy.network()
    second[0] = first[0].requires_grad_(False)
    return first, second


def share_a_frozen_layer(then):
    nets = heads()
    trains = [prepared("plain", net)[0] for net in nets]
    for train in trains:
        train()
    nets[0][0].requires_grad_(True)
    trains[then]()
    return [toy.weights(net) for net in nets]


def test_a_frozen_layer_may_be_shared_and_is_the_later_ones_once_it_is_unfrozen():
    nets, batches = heads(), toy.combined(toy.data(), 4, 1)
    optimizers = [toy.sgd(net.parameters()) for net in nets]
    for index, is_trainable in ((0, False), (1, False), (1, True)):
        nets[0][0].requires_grad_(is_trainable)
        toy.one_process(batches, nets[index], lambda _, index=index: optimizers[index])
    toy.assert_match(run_workers(2, share_a_frozen_layer, 1), [toy.weights(net) for net in nets])
    assert all("each gradient twice" in each for each in messages(2, share_a_frozen_layer, 0))


class Wrapper(torch.optim.Optimizer):
    """Like many a Lookahead, it does not call ``Optimizer.__init__``."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}
        self.zero_grad = inner.zero_grad

    def step(self, closure=None):
        return self.inner.step(closure)


def twice_with_a_wrapped_optimizer():
    net = toy.network()
    optimizer = Wrapper(toy.sgd(net.parameters()))
    for _ in range(2):
        prepared("plain", net, None, optimizer)[0]()
    return toy.weights(net)


def test_a_later_one_takes_over_a_wrapped_optimizer():
    toy.assert_match(run_workers(2, twice_with_a_wrapped_optimizer), toy.one_process(toy.combined(toy.data(), 4, 2)))


def go_on_without_the_wrapper(is_wrapped):
    net = toy.network()
    optimizer = toy.sgd(net.parameters())
    optimizer = DistributedDataParallel(net).setup_optimizer(Wrapper(optimizer) if is_wrapped else optimizer)
    prepared("trainer", net)
    toy.loss_of(net, toy.data()[:2]).backward()
    optimizer.step()


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_earlier_optimizer_does_not_step_without_an_exchange(is_wrapped):
    refusals = messages(2, go_on_without_the_wrapper, is_wrapped)
    assert all("have been set up again" in each and "set it up there too" in each for each in refusals)
