"""Local steps and asynchronous training on GPUs."""

from functools import partial

import local_rule
import mortal
import pytest
import torch
import toy
from async_jobs import SAMPLES, Counter, asynchronous, counted, unit_sgd
from front_ends import each_front_end, loader
from gpu_jobs import each_backend, fit, on_gpus
from local_jobs import each_rule, isotropic
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.cuda


@each_backend
@each_rule
@pytest.mark.slow_grid
def test_local_steps_equal_their_simulation(backend, settings):
    toy.assert_match(on_gpus(fit, backend, settings), local_rule.simulate(local_rule.shares(21, 2), settings), 1e-9)


def train_and_average(front_end, settings):
    net = toy.network()
    model, optimizer, batches, backward, owner = toy.set_up(
        front_end, settings, net, toy.sgd(net.parameters()), loader(21)
    )
    for _ in range(2):
        for batch in batches:
            optimizer.zero_grad()
            backward(toy.loss_of(model, toy.on_device(batch)))
            optimizer.step()
    owner.sync_parameters()
    return toy.weights(net)


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
def test_hand_written_loops_on_three_workers_equal_the_simulation(front_end):
    settings = isotropic(4, fragments=2, overlap=2)
    results = on_gpus(train_and_average, front_end, settings, workers=3)
    toy.assert_match(results, local_rule.simulate(local_rule.shares(21, 3), settings), 1e-9)


def loss_at(weights):
    net = toy.network()
    net.load_state_dict(weights)
    return toy.loss_of(net, toy.data(21).tensors).item()


@each_backend
def test_asynchronous_workers_learn_and_end_alike(backend):
    """With ``toy.sgd`` even one process diverges, which does for comparing weights but not for comparing losses."""
    settings = {"sync_strategy": "asynchronous", "gradient_compression": True}
    results = on_gpus(fit, backend, settings, optimizer=mortal.sgd)
    toy.assert_identical(results)
    synchronous = loss_at(toy.one_process(toy.combined(toy.data(21), 4), optimizer=mortal.sgd))
    assert loss_at(results[0]) < 1.15 * synchronous < 0.7 * loss_at(toy.weights(toy.network()))


def count_samples(front_end, settings):
    indices = partial(DataLoader, TensorDataset(torch.arange(SAMPLES)), 2, shuffle=True)
    return toy.train(front_end, settings, indices, partial(Counter, 0.01), unit_sgd, counted)["counts"]


@each_front_end
@pytest.mark.parametrize(
    "settings", [asynchronous(2, overlap=1), asynchronous(gradient_compression=True)], ids=["overlap", "compressed"]
)
@pytest.mark.slow_grid
def test_under_asynchronous_training_each_sample_counts_once(front_end, settings):
    """Two epochs add 2 to each weight, and a worker's changes count half."""
    counts = on_gpus(count_samples, front_end, settings)
    toy.assert_match(counts, torch.ones_like(counts[0]))
