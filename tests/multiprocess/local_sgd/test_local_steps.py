"""Local steps equal a simulation of their rule, and everything outside a step sees the averaged weights."""

import copy
import time
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import toy
from exchanges import draw, each_choice, set_up, take_step
from front_ends import each_front_end, loader
from harness import messages, run_hosts, run_workers
from local_jobs import Stream, each_rule, local, normalised
from local_rule import shares, simulate
from torch import nn
from torch.utils.data import DataLoader
from toy import assert_identical, assert_match, train

from lightning_distrain import DistributedDataParallel

adam = partial(torch.optim.Adam, lr=0.01)


@each_front_end
@each_rule
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.slow_grid
def test_equals_the_simulation_with_uneven_data(front_end, settings, workers):
    results = run_workers(workers, train, front_end, settings, partial(loader, 25), optimizer=adam)
    assert_match(results, simulate(shares(25, workers), settings, optimizer=adam))


@pytest.mark.parametrize(
    ("hosts", "strategy", "given", "scale"),
    [([5], "all_reduce", None, 1), ([2, 1], "hierarchical", 2, 2), ([2], "all_reduce", 0.5, 0.5)],
)
def test_the_rate_of_local_steps(hosts, strategy, given, scale):
    settings = local(3, inner_lr_scale=given, sync_strategy=strategy)
    subgroups = [[0, 1], [2]] if strategy == "hierarchical" else None
    expected = simulate(shares(24, sum(hosts)), settings, subgroups, adam, scale=scale)
    assert_match(run_hosts(hosts, train, "plain", settings, optimizer=adam), expected)


@each_rule
@pytest.mark.parametrize("strategy", ["parameter_server", "hierarchical"])
def test_equals_the_simulation_under_the_other_strategies(settings, strategy):
    subgroups = [[0], [1, 2, 3]] if strategy == "hierarchical" else None
    results = run_hosts([1, 3], train, "trainer", settings | {"sync_strategy": strategy}, partial(loader, 26))
    assert_match(results, simulate(shares(26, 4), settings, subgroups))


@each_front_end
def test_with_accumulation_clipping_and_warm_up(front_end):
    settings = local(2, gradient_accumulation_steps=2, max_grad_norm=0.3, warmup_steps=3, lr_scaling="linear")
    expected = simulate(shares(24, 2, batch_size=4), settings, multiplier=toy.warm_up(3, 2), clip=0.3)
    assert_match(run_workers(2, train, front_end, settings), expected)


class SpoilsABatch:
    def __init__(self, how):
        self.how, self.calls = how, 0

    def __call__(self, model, batch):
        self.calls += 1
        if toy.rank() == 1 and self.calls in (2, 3):
            return None if self.how is None else toy.loss_of(model, batch) * self.how
        return toy.loss_of(model, batch)


@each_front_end
@pytest.mark.parametrize("how", [None, torch.nan])
@pytest.mark.slow_grid
def test_counters_stay_aligned_when_one_worker_skips_steps(front_end, how):
    settings, steps = local(3, warmup_steps=8), [list(batches) for batches in shares(24, 2)]
    steps[1][1] = steps[2][1] = None
    results = run_workers(2, train, front_end, settings, loss=SpoilsABatch(how))
    assert_match(results, simulate(steps, settings, multiplier=toy.warm_up(8)))


def stream_loader():
    return DataLoader(Stream(), 2)


@each_front_end
def test_a_streams_epoch_ends_with_the_longest_workers_data(front_end):
    results = run_workers(3, train, front_end, local(5), stream_loader)
    assert_match(results, simulate(shares(19, 3), local(5)))


class WaitsForTheOther:
    """Worker 1 takes no step until worker 0 has come to its third, which it could not past a collective."""

    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        if toy.rank() == 0 and self.calls == 3:
            Path("ahead").touch()
        deadline = time.monotonic() + 20
        while toy.rank() == 1 and not Path("ahead").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return toy.loss_of(model, batch)


@each_front_end
@pytest.mark.parametrize("make_loader", [partial(loader, 19), stream_loader], ids=["sized", "stream"])
def test_nothing_blocks_between_exchanges(front_end, make_loader):
    results = run_workers(3, train, front_end, local(4), make_loader, loss=WaitsForTheOther())
    assert_match(results, simulate(shares(19, 3), local(4)))


def two_optimizers(settings):
    """The first steps on every batch, the second on every other."""
    nets = nn.ModuleList([toy.network(), toy.network()])
    model = DistributedDataParallel(nets, settings)
    optimizers = [model.setup_optimizer(toy.sgd(net.parameters())) for net in nets]
    for step, batches in enumerate(shares(24, 2)):
        for net, optimizer in list(zip(nets, optimizers, strict=True))[: 2 - step % 2]:
            optimizer.zero_grad()
            model.backward(toy.loss_of(net, batches[toy.rank()]))
            optimizer.step()
    model.sync_parameters()
    return [toy.weights(net) for net in nets]


def test_each_optimizer_has_its_own_period():
    settings, steps = local(4, overlap=1), shares(24, 2)
    assert_match(run_workers(2, two_optimizers, settings), [simulate(each, settings) for each in (steps, steps[::2])])


class Watched(toy.Module):
    def __init__(self, net=None):
        super().__init__(net)
        self.seen = {}

    def validation_step(self, batch):
        self.seen[self.global_step] = toy.weights(self)

    def test_step(self, batch):
        self.seen["test"] = toy.weights(self)


class SavesInsideTheStep(L.Callback):
    def on_before_backward(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt", weights_only=True)


def fit_and_look(settings):
    module = Watched()
    trainer = toy.trainer(settings, max_epochs=2, val_check_interval=2, callbacks=[SavesInsideTheStep()])
    trainer.fit(module, loader(), loader(4))
    fitted = toy.weights(module)
    trainer.test(module, loader(4), verbose=False)
    saved = {name.removeprefix("net."): each for name, each in torch.load("7.ckpt")["state_dict"].items()}
    return module.seen | {"fit": fitted, "saved": saved}


@each_rule
def test_validation_checkpoints_and_test_see_the_agreed_weights_and_do_not_disturb(settings):
    steps = shares(24, 2)
    after = {step: simulate(steps[:step], settings) for step in (2, 4, 6, 7, 8, 10, 12)}
    expected = after | {"saved": after[7], "fit": after[12], "test": after[12]}
    del expected[7]
    assert_match(run_workers(2, fit_and_look, settings), expected)


def evaluate_in_fabric(settings):
    net, fabric = toy.network(), toy.fabric(settings)
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    training, held_out = fabric.setup_dataloaders(loader(), loader(5))
    seen = []
    for batch in training:
        optimizer.zero_grad()
        fabric.backward(toy.loss_of(model, batch))
        optimizer.step()
        model.eval()
        for each in held_out:
            model(each[0])
        seen.append(toy.weights(net))
        model.train()
    return seen


def test_an_evaluation_loop_in_fabric_sees_the_agreed_weights():
    expected = [simulate(shares(24, 2)[:step], local(4)) for step in range(1, 7)]
    assert_match(run_workers(2, evaluate_in_fabric, local(4)), expected)


def test_buffers_are_the_workers_mean():
    results = run_workers(3, train, "trainer", local(3), net=normalised)
    assert_identical(results)
    torch.testing.assert_close(results[0]["0.running_mean"], toy.data().tensors[0].mean(0))
    assert results[0]["0.num_batches_tracked"] == 8


def compressed_changes(settings):
    net, model, optimizer = set_up(settings)
    for step in range(8):
        take_step(model, optimizer, partial(model, draw(step)))
    return toy.weights(net), model.training_state()["optimizers"][0]["distrain"]["local_steps"]["workers"]


@each_choice
@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server", "hierarchical"])
def test_what_was_applied_and_what_is_unsent_add_up_to_the_changes(choice, strategy):
    settings = local(2, 1, 0, compressor=choice, sync_strategy=strategy)
    results = run_hosts([2, 1], compressed_changes, settings)
    assert_identical([weights for weights, _ in results])
    weights, states = results[0]
    assert states[0]["residuals"]["tensors.0"].any()
    for index, (name, applied) in enumerate(weights.items()):
        unsent = sum(state["residuals"].get(name, 0) * state["residual_share"] for state in states)
        total = sum(draw(step, rank)[index] for step in range(8) for rank in range(3))
        torch.testing.assert_close(applied + unsent / 3, -total / 3)


def with_event(settings, event):
    net, model, optimizer = set_up(settings)
    for step in range(12):
        if step == 5:
            event(net)
        take_step(model, optimizer, partial(model, draw(step) if step < 5 else [0.0] * 8))
        if step == 8:
            model.sync_parameters()
            earlier = toy.weights(net)
    model.sync_parameters()
    return earlier, toy.weights(net)


def load_ones(net):
    net.load_state_dict({name: torch.ones_like(tensor) for name, tensor in net.state_dict().items()})


def test_loaded_weights_are_neither_compressed_nor_extended_by_momentum():
    for _, weights in run_workers(2, with_event, local(3, gradient_compression=True), load_ones):
        assert all((tensor == 1).all() for tensor in weights.values())


def freeze_the_first(net):
    net.tensors[0].requires_grad_(False)


def test_a_frozen_parameter_stops_moving():
    results = run_workers(2, with_event, local(3, gradient_compression=True), freeze_the_first)
    assert_identical([weights["tensors.0"] for pair in results for weights in pair])


def overflow_on_one(net):
    net.tensors[0].data[0, 0] = torch.inf if toy.rank() == 1 else net.tensors[0].data[0, 0]


def test_one_workers_overflow_costs_only_its_own_steps():
    results = run_workers(2, with_event, local(3, 1, 0), overflow_on_one)
    first = sum(draw(step, rank)[0] for step in range(3) for rank in range(2)) / 2
    assert_match([weights["tensors.0"] for _, weights in results], -first - draw(3, 0)[0] - draw(4, 0)[0])


def unfreeze(settings, ranks):
    net = toy.network()
    net[0].requires_grad_(False)
    model = DistributedDataParallel(net, settings)
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    for step, batch in enumerate(model.setup_dataloader(loader())):
        net[0].requires_grad_(step >= 3 and toy.rank() in ranks)
        take_step(model, optimizer, partial(toy.loss_of, model, batch))
    return toy.weights(net), toy.weights(copy.deepcopy(net))


@pytest.mark.parametrize("overlap", [0, 1])
def test_a_layer_is_unfrozen_on_all_workers_or_it_is_an_error(overlap):
    results = run_workers(2, unfreeze, local(2, overlap=overlap), [0, 1])
    assert_identical([weights for pair in results for weights in pair])
    assert not torch.equal(results[0][0]["0.weight"], toy.network()[0].weight)
    assert "disagree on 0.bias" in messages(2, unfreeze, local(2, overlap=overlap), [1])[1]


class StopsOnOne(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= toy.rank() == 1 and trainer.global_step == 2


def stop_on_one(settings):
    module, trainer = toy.Module(), toy.trainer(settings, max_epochs=5, callbacks=[StopsOnOne()])
    trainer.fit(module, loader())
    return trainer.global_step, toy.weights(module)


def test_should_stop_on_one_worker_stops_all_at_the_next_exchange():
    settings = local(5, timeouts={"collective": 4})
    assert_match(run_workers(2, stop_on_one, settings), (5, simulate(shares(24, 2)[:5], settings)))


def no_optimizer(settings):
    model = DistributedDataParallel(toy.network(), settings)
    toy.loss_of(model, toy.data().tensors).backward()


@pytest.mark.parametrize("settings", [{"sync_frequency": 2}, {"sync_strategy": "asynchronous"}], ids=str)
def test_without_an_optimizer_it_is_refused(settings):
    assert all("cannot take effect: no optimizer" in message for message in messages(2, no_optimizer, settings))


@pytest.mark.parametrize("settings", [local(3), local(4, fragments=2, overlap=2)], ids=["plain", "streaming"])
def test_bfloat16_weights(settings):
    dtype = torch.bfloat16
    calm = partial(torch.optim.SGD, lr=0.1)  # With momentum this job diverges, which magnifies any rounding.
    results = run_workers(2, train, "plain", settings, partial(loader, dtype=dtype), partial(toy.network, dtype), calm)
    exact = simulate(shares(24, 2), settings, optimizer=calm)
    assert_identical(results)
    assert toy.distance(results[0], exact) < 0.05 * toy.distance(exact, toy.weights(toy.network()))
