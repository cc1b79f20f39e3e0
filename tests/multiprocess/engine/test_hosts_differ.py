"""Hosts that were given different settings or checkpoints are refused, by the name of what differs."""

from functools import partial

import pytest
import torch
import toy
from harness import messages, run_workers
from streams import until
from torch.utils.data import DataLoader
from toy import data, rank

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)


def own_optimizer(settings, parameters):
    return torch.optim.AdamW(parameters, **({"lr": 0.01} | (settings if rank() else {})))


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"lr": 0.02}, "lr=0.02"),
        ({"betas": (0.9, 0.95)}, "betas=(0.9, 0.95)"),
        ({"weight_decay": 0}, "weight_decay=0 "),
    ],
)
def test_an_optimizers_settings(front_end, settings, named):
    for message in messages(2, toy.train, front_end, optimizer=partial(own_optimizer, settings)):
        assert f"where worker 1 has {named}" in message


def test_an_optimizers_implementation_may_differ():
    results = run_workers(2, toy.train, "fabric", optimizer=partial(own_optimizer, {"foreach": False}))
    toy.assert_match(results, toy.one_process(toy.combined(data(), 4), optimizer=partial(own_optimizer, {})))


def fit_with(name, value):
    toy.trainer(**({"max_epochs": 1} | ({name: value} if rank() else {}))).fit(toy.Module(), DataLoader(data(), 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_epochs", 2), ("max_steps", 3), ("accumulate_grad_batches", 2), ("gradient_clip_val", 0.5)],
)
def test_trainers_arguments(name, value):
    assert all(f"worker 1 has Trainer({name}={value})" in each for each in messages(2, fit_with, name, value))


def clip_by_rank():
    launched, net = toy.fabric(), toy.network()
    model, optimizer = launched.setup(net, toy.sgd(net.parameters()))
    launched.backward(toy.loss_of(model, data()[:]))
    launched.clip_gradients(model, optimizer, max_norm=100 * (rank() + 1))
    optimizer.step()


def test_clipping_in_fabric():
    assert all(
        "worker 0 has max_norm=100, norm_type=2, and worker 1 has max_norm=200" in each
        for each in messages(2, clip_by_rank)
    )


def resume_by_rank(front_end, paths):
    return until(front_end, 8, partial(DataLoader, data(), 2), "end.ckpt", paths[rank()])


@each_front_end
def test_the_checkpoint(front_end, tmp_path):
    early, late, copy = (tmp_path / f"{name}.ckpt" for name in ("early", "late", "copy"))
    for steps, path in ((2, early), (4, late)):
        run_workers(2, until, front_end, steps, partial(DataLoader, data(), 2), path)
    assert all(
        "resume from different checkpoints" in each for each in messages(2, resume_by_rank, front_end, [early, late])
    )
    assert all("checkpoints" in each for each in messages(2, resume_by_rank, front_end, [early, None]))
    copy.write_bytes(late.read_bytes())
    expected = toy.one_process(toy.combined(data(), 4)[:8])
    toy.assert_match(run_workers(2, resume_by_rank, front_end, [late, copy]), expected)
