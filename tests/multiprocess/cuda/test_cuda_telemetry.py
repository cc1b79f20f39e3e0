"""Measuring and tuning on GPUs."""

import pytest
import torch
import toy
from gpu_jobs import each_backend, on_gpus
from harness import run_alone
from scripted_link import FAST, SLOWER, Heard, script_link
from torch.utils.data import DataLoader

from lightning_distrain import DistributedTrainer

pytestmark = pytest.mark.cuda


def tuned(backend, rates):
    script_link(*rates) if rates else None
    heard, module = Heard(), toy.Module(optimizer=torch.optim.Adam)
    trainer = toy.trainer({"backend": backend, "auto_tune": True}, max_epochs=4)
    trainer.strategy.enable_profiling()
    trainer.fit(module, DataLoader(toy.data(), 2))
    return toy.weights(module), heard.names, trainer.strategy.get_profiling_report(), trainer.strategy.get_gpu_count()


@each_backend
@pytest.mark.parametrize("rates", [(), (SLOWER, FAST)], ids=["measured", "there and back"])
@pytest.mark.slow_grid
def test_auto_tune_and_the_profile(backend, rates):
    weights, names, reports, counts = zip(*on_gpus(tuned, backend, rates), strict=True)
    toy.assert_identical(weights)
    assert (len(names[0]), counts) == (max(1, len(rates)), (2, 2))
    assert all(len(report.workers) == 2 and 0 < report.efficiency < 1 for report in reports)
    assert all(0 <= report.hidden_share <= 1 and report.workers[1].memory_bytes > 0 for report in reports)


def with_a_long_kernel():
    net = toy.network()
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()))
    batch = [part.cuda() for part in toy.data()[:]]
    figures = []
    for _ in range(4):
        loss = toy.loss_of(net, batch)
        trainer.training_step(loss)
        figures.append(trainer.get_metrics())
        torch.cuda._sleep(10**9)  # The host goes on, and waits for it only in the next step.
    return [getattr(figures[-1], part) - getattr(figures[0], part) for part in ("data_seconds", "total_step_seconds")]


def test_time_counts_where_the_gpu_spends_it_and_not_where_the_host_waits():
    data, total = run_alone(with_a_long_kernel)
    assert data > total / 2
