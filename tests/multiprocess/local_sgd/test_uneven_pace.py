"""Workers that finish, fail or run out of batches before the others, under local steps."""

import sys
import time
from functools import partial

import pytest
import torch
import toy
from async_jobs import Counter, asynchronous, counted, unit_sgd
from exchanges import take_step
from harness import outcomes, run_workers
from torch.utils.data import DataLoader
from toy import assert_identical, rank

from lightning_distrain import DistributedDataParallel
from lightning_distrain.launch import current_job


class SlowStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in range(rank(), 40, 2):
            time.sleep(0.2 * rank())
            yield (torch.tensor(index),)


def with_a_long_tail():
    settings = asynchronous(max_staleness=100, timeouts={"collective": 2})
    loader = partial(DataLoader, SlowStream(), 1)
    return toy.train("fabric", settings, loader, partial(Counter, 0), unit_sgd, counted, epochs=1)


def test_the_deadline_does_not_run_while_a_slower_worker_is_pushing():
    assert_identical(results := run_workers(2, with_a_long_tail))
    assert results[0]["counts"][:, 0].tolist() == [0.5] * 40 + [0]


def give_up_at_the_first_step():
    model = DistributedDataParallel(net := Counter(0.01), asynchronous())
    optimizer = model.setup_optimizer(unit_sgd(net.parameters()))
    try:
        while True:
            take_step(model, optimizer, partial(model, torch.tensor([0])))
            if rank() == 1:
                sys.exit("the loss is not finite")
    finally:
        current_job.end_job()


def test_a_worker_that_exits_with_an_error_does_not_wait_for_the_others():
    assert [error.kind for error in outcomes(2, give_up_at_the_first_step)] == ["CommunicationError", "SystemExit"]


class Inspecting(toy.Module):
    def on_after_backward(self):
        self.norms.append(float(self.net[0].weight.grad.norm()))

    def on_before_optimizer_step(self, optimizer):
        self.on_after_backward()


def inspect_gradients(settings):
    (module := Inspecting()).norms = []
    toy.trainer(settings, max_epochs=1).fit(module, DataLoader(toy.data(9), 2))
    return module.norms


@pytest.mark.parametrize(("settings", "idle"), [(asynchronous(), 0), ({"sync_frequency": 2}, 1)], ids=str)
def test_hooks_can_read_gradients_though_a_worker_has_no_batch(settings, idle):
    norms = [norm for own in run_workers(2, inspect_gradients, settings) for norm in own]
    assert (len(norms), norms.count(0)) == (2 * (5 + idle), 2 * idle)
