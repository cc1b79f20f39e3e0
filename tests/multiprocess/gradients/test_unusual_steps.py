"""Skipped steps, replaced parameters, and optimizers that step another."""

import itertools
from functools import partial

import pytest
import torch
import toy
from harness import messages, run_workers
from lightning.fabric.plugins import MixedPrecision as FabricMixedPrecision
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from toy import assert_identical, assert_match, combined, data, one_process, train, train_with

from lightning_distrain.launch import current_job

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)


def with_norm():
    return nn.Sequential(nn.BatchNorm1d(32).double(), *toy.network())


def with_nan_at(index):
    inputs, targets = data().tensors
    return DataLoader(TensorDataset(inputs.index_fill(0, torch.tensor(index), torch.nan), targets), 2)


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
@pytest.mark.parametrize("index", [0, 9, 14])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_skipped_step_leaves_the_buffers_as_they_were(front_end, index, accumulation):
    settings, window = {"gradient_accumulation_steps": accumulation}, 4 * accumulation
    rest = Subset(data(), [each for each in range(24) if each // window != index // window])
    expected = run_workers(2, train, front_end, settings, partial(DataLoader, rest, 2), with_norm)[0]
    assert_match(run_workers(2, train, front_end, settings, partial(with_nan_at, index), with_norm), expected)


@each_front_end
def test_a_step_that_one_worker_skips_under_local_steps_spoils_no_buffer(front_end):
    results = run_workers(2, train, front_end, {"sync_frequency": 3}, partial(with_nan_at, 9), with_norm)
    assert_identical(results)
    assert results[0]["0.running_var"].isfinite().all()


def spoilt(bad_steps):
    steps = itertools.count()
    return lambda model, batch, _: toy.loss_of(model, batch) * (torch.nan if next(steps) in bad_steps else 1)


def train_spoilt(front_end, bad_steps, epochs):
    return train_with(front_end, spoilt(bad_steps), partial(DataLoader, data(), 2), epochs=epochs)


@each_front_end
def test_skipping_without_end_is_an_error(front_end):
    for message in messages(2, train_spoilt, front_end, range(5, 1000), 100):
        assert "the last 50 steps were skipped, because the gradient of" in message
        assert "0.weight is not finite" in message


def train_spoilt_to_the_end(*args):
    train_spoilt(*args)
    current_job.end_job()


@each_front_end
@pytest.mark.parametrize(("first_bad", "epochs", "count"), [(5, 3, 13), (0, 1, 6)])
def test_a_job_that_ends_while_it_skips_is_an_error(front_end, first_bad, epochs, count):
    for message in messages(2, train_spoilt_to_the_end, front_end, range(first_bad, 1000), epochs):
        assert f"the last {count} steps" in message


@each_front_end
def test_runs_of_skipped_steps_that_end_are_no_error(front_end):
    bad_steps = {*range(3, 48), *range(49, 94)}
    steps = [batch for step, batch in enumerate(combined(data(), 4, 17)) if step not in bad_steps]
    assert_match(run_workers(2, train_spoilt, front_end, bad_steps, 17), one_process(steps))


def scaled(front_end, factor):
    """The gradient overflows until the scale is below 2**127 / factor. Returns the number of updates."""
    net, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", init_scale=2.0**100)
    loader, make = DataLoader(torch.ones(400, 1)), partial(torch.optim.SGD, lr=1e-30)
    nn.init.zeros_(net.weight)

    def loss(*_):
        return net.weight.sum() * factor

    if front_end == "trainer":
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        toy.trainer(max_epochs=1, plugins=plugins).fit(toy.Module(net, make, loss), loader)
    else:
        launched = toy.fabric(plugins=[FabricMixedPrecision("16-mixed", "cpu", scaler)])
        _model, optimizer = launched.setup(net, make(net.parameters()))
        for _ in launched.setup_dataloaders(loader):
            launched.backward(loss())
            optimizer.step()
            optimizer.zero_grad()
    return round(-float(net.weight.detach()) / 1e-30 / factor)


@each_front_end
def test_a_scaler_may_take_long_to_find_its_scale_but_not_for_ever(front_end):
    assert run_workers(2, scaled, front_end, 2.0**100) == [200 - 73] * 2
    assert all("steps were skipped" in each for each in messages(2, scaled, front_end, float("nan")))


class Replacing:
    """Puts a new first layer, of another width, in the model and in its optimizer before the fourth step."""

    def __init__(self):
        self.steps, self.net = 0, toy.network()

    def optimizer(self, parameters):
        self.stepper = toy.sgd(parameters)
        return self.stepper

    def loss(self, model, batch, _=None):
        self.steps += 1
        if self.steps == 4:
            self.net[0].weight = nn.Parameter(self.net[0].weight.detach()[:40].clone())
            self.net[0].bias = nn.Parameter(self.net[0].bias.detach()[:40].clone())
            self.net[3].weight = nn.Parameter(self.net[3].weight.detach()[:, :40].clone())
            for old in self.stepper.param_groups[0]["params"][:3]:
                self.stepper.state.pop(old)
            self.stepper.param_groups[0]["params"] = list(self.net.parameters())
        return toy.loss_of(model, batch)


def replaced(front_end, settings):
    run = Replacing()
    return train_with(front_end, run.loss, partial(DataLoader, data(), 2), settings, lambda: run.net, run.optimizer)


@each_front_end
@pytest.mark.parametrize("settings", [{}, {"compression_threshold": 1e-300}, {"find_unused_parameters": False}])
def test_a_replaced_parameter_is_averaged(front_end, settings):
    run = Replacing()
    expected = one_process(combined(data(), 4), run.net, run.optimizer, run.loss)
    assert_match(run_workers(2, replaced, front_end, settings), expected)


@each_front_end
def test_a_replaced_parameter_takes_compressed_local_steps(front_end):
    settings = {"sync_frequency": 2, "gradient_compression": True, "local_steps": {"overlap": 1, "outer_momentum": 0.5}}
    results = run_workers(2, replaced, front_end, settings)
    assert_identical(results)
    assert results[0]["0.weight"].shape == (40, 32)


class Sharpness(torch.optim.Optimizer):
    """Climbs with one gradient, and has an inner optimizer descend with the next."""

    def __init__(self, parameters, is_hidden=False):
        super().__init__(parameters, {"lr": 0.05})
        inner = torch.optim.SGD(self.param_groups)
        self.inner, self.descend = (None if is_hidden else inner), lambda: inner.step()

    def take_step(self, backward):
        parameters = self.param_groups[0]["params"]
        backward()
        climbs = [0.05 * each.grad for each in parameters]
        with torch.no_grad():
            torch._foreach_add_(parameters, climbs)
        self.zero_grad()
        backward()
        with torch.no_grad():
            torch._foreach_sub_(parameters, climbs)
        self.descend()
        self.zero_grad()


class Manual(toy.Module):
    def __init__(self, optimizer):
        super().__init__(optimizer=optimizer)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().optimizer.take_step(lambda: self.manual_backward(toy.loss_of(self.net, batch)))


def sharpness_aware(front_end, settings, is_hidden=False):
    module, loader = Manual(partial(Sharpness, is_hidden=is_hidden)), DataLoader(data(), 2)
    if front_end == "trainer":
        toy.trainer(settings, max_epochs=1).fit(module, loader)
        return toy.weights(module)
    launched, optimizer = toy.fabric(settings), module.configure_optimizers()
    model, _ = launched.setup(module.net, optimizer)
    for batch in launched.setup_dataloaders(loader):
        optimizer.take_step(lambda batch=batch: launched.backward(toy.loss_of(model, batch)))
    return toy.weights(module)


def sharpness_aware_alone(start, batches, rate):
    net = toy.network()
    net.load_state_dict(start)
    optimizer = Sharpness(net.parameters())
    optimizer.param_groups[0]["lr"] = rate
    for batch in batches:
        optimizer.take_step(lambda batch=batch: toy.loss_of(net, batch).backward())
    return toy.weights(net)


@each_front_end
def test_an_inner_optimizers_rate_is_scaled(front_end):
    expected = sharpness_aware_alone(toy.weights(toy.network()), combined(data(), 4, 1), 0.1)
    assert_match(run_workers(2, sharpness_aware, front_end, {"lr_scaling": "linear"}), expected)


@each_front_end
def test_an_inner_optimizers_steps_count_as_local_steps(front_end):
    expected = toy.weights(toy.network())
    for start in (0, 12):
        shares = ([data()[at + worker : at + 4 : 2] for at in range(start, start + 12, 4)] for worker in range(2))
        first, second = (sharpness_aware_alone(expected, batches, 0.05) for batches in shares)
        expected = {name: (first[name] + second[name]) / 2 for name in first}
    settings = {"sync_frequency": 3, "local_steps": {"outer_optimizer": "average"}}
    assert_match(run_workers(2, sharpness_aware, front_end, settings), expected)


@each_front_end
def test_a_step_that_bypasses_the_options_is_refused(front_end):
    for message in messages(2, sharpness_aware, front_end, {"lr_scaling": "linear"}, is_hidden=True):
        assert message.startswith("lr_scaling cannot take effect: the parameters of Sharpness are stepped by a SGD")
