"""Each worker draws its own noise for its own samples, repeatably, and all other draws stay equal."""

import random
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import toy
from harness import run_alone, run_workers
from streams import until
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from toy import assert_match, data

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)


def draw():
    return [float(torch.rand((), dtype=torch.float64)), np.random.random(), random.random()]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.drawn = toy.network(), []

    def forward(self, inputs):
        self.drawn += [each for _ in inputs for each in draw()]
        return self.inner(inputs)


class Augmented:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        inputs, targets = data()[index]
        noise = torch.tensor(draw(), dtype=torch.float64)
        return inputs + noise.sum(), targets, noise


def draws_of(front_end, seed, options):
    L.seed_everything(seed, verbose=False)
    net, loaded = Noisy(), []

    def loss(model, batch, _):
        loaded.extend(batch[2].flatten().tolist())
        return toy.loss_of(model, batch)

    toy.train_with(front_end, loss, partial(DataLoader, Augmented(), 4, **options), net=lambda: net)
    return net.drawn + loaded, draw()


@each_front_end
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_noise_is_independent_and_repeatable_and_other_draws_stay_equal(front_end, options):
    results = run_workers(2, draws_of, front_end, 1, options)
    (first, after_first), (second, after_second) = results
    assert len(set(first + second)) == 21 * 2 * 3 * 2
    assert after_first == after_second
    assert run_workers(2, draws_of, front_end, 1, options) == results
    assert set(first).isdisjoint(run_workers(2, draws_of, front_end, 2, options)[0][0])


def on_one_worker(is_ours):
    L.seed_everything(1, verbose=False)
    module = toy.Module(toy.network(dropout=0.5))
    (toy.trainer(max_epochs=2) if is_ours else L.Trainer(max_epochs=2, **toy.QUIET)).fit(
        module, DataLoader(Augmented(), 4)
    )
    return module.net.state_dict()


def test_a_single_worker_draws_as_plain_lightning_does():
    assert_match([run_alone(on_one_worker, True)], run_alone(on_one_worker, False))


@each_front_end
@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize("processes", [0, 2])
def test_augmentations_resume_exactly(front_end, stop, processes, tmp_path):
    loader = partial(DataLoader, Augmented(), 4, shuffle=True, num_workers=processes)
    run_workers(2, until, front_end, stop, loader, tmp_path / "half.ckpt")
    resumed = run_workers(2, until, front_end, 8, loader, tmp_path / "end.ckpt", tmp_path / "half.ckpt")
    assert_match(resumed, run_workers(2, until, front_end, 8, loader, tmp_path / "whole.ckpt")[0], 0)


def dropped_out(how):
    L.seed_everything(1, verbose=False)
    launched, net = toy.fabric(), toy.network(dropout=0.5)
    model = launched.setup(torch.compile(net, backend="eager", fullgraph=True) if how == "compiled" else net)
    inputs = data().tensors[0]
    outputs = [
        checkpoint(model, inputs, use_reentrant=False) if how == "checkpoint" else model(inputs) for _ in range(2)
    ]
    launched.backward(sum(each.square().mean() for each in outputs))
    return [each.detach() for each in outputs], net[0].weight.grad


@pytest.mark.parametrize("how", ["compiled", "checkpoint"])
def test_dropout_is_each_workers_own_when_compiled_or_recomputed(how):
    (first, _), (second, _) = results = run_workers(2, dropped_out, how)
    assert not first[0].equal(second[0])
    assert not first[0].equal(first[1])
    torch.testing.assert_close(results, run_workers(2, dropped_out, "eager"))


class Sampling(toy.Module):
    def validation_step(self, batch):
        self.net(batch[0])


def evaluation_draws(front_end):
    L.seed_everything(1, verbose=False)
    net, loader = Noisy(), DataLoader(data(9), 4)
    if front_end == "trainer":
        toy.trainer().validate(Sampling(net), loader, verbose=False)
    else:
        launched = toy.fabric()
        model = launched.setup(net)
        with torch.no_grad():
            for batch in launched.setup_dataloaders(loader):
                model(batch[0])
    return net.drawn, draw()


@each_front_end
def test_uneven_evaluation_draws_its_own_and_leaves_the_workers_equal(front_end):
    (first, after_first), (second, after_second) = run_workers(2, evaluation_draws, front_end)
    assert len(set(first + second)) == 9 * 3
    assert after_first == after_second
