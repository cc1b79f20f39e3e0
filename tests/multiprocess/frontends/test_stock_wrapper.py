"""torch's own wrapper is refused on a module of ours, and works on any other."""

import pytest
import torch
import toy
from harness import messages, run_workers
from torch.nn.parallel import DistributedDataParallel as Stock

from lightning_distrain import DistributedDataParallel, ParallelExecutor


def wrap_twice(order):
    ParallelExecutor()
    net = toy.network()
    if order == "torch's around ours":
        Stock(DistributedDataParallel(net))
    elif order == "torch's on the module afterwards":
        DistributedDataParallel(net)
        Stock(module=net)
    elif order == "ours around torch's":
        DistributedDataParallel(Stock(net))
    else:
        outer = Stock(torch.nn.Sequential(net))
        outer.module[0] = DistributedDataParallel(net)
        outer(toy.data()[:][0])


@pytest.mark.parametrize(
    "order", ["torch's around ours", "torch's on the module afterwards", "ours around torch's", "ours inside torch's"]
)
def test_a_second_exchange_is_refused(order):
    assert all("would send every gradient a second time" in each for each in messages(2, wrap_twice, order))


def stock_after_a_fit():
    net = toy.network()
    toy.train("trainer", net=lambda: net, epochs=1)
    model, optimizer = Stock(net), toy.sgd(net.parameters())
    optimizer.zero_grad()
    toy.loss_of(model, toy.data()[toy.rank() :: 2]).backward()
    optimizer.step()
    return toy.weights(net)


def test_a_module_whose_fit_has_ended_may_be_wrapped():
    toy.one_process(toy.combined(toy.data(), 4, 1), net := toy.network())
    toy.assert_match(run_workers(2, stock_after_a_fit), toy.one_process([toy.data()[:]], net))
