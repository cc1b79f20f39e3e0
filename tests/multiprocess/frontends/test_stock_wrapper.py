"""torch's own wrappers are refused on a module of ours, and work on any other."""

import pytest
import torch
import toy
from harness import messages, run_workers
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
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


def apply_torchs(kind, module):
    if kind == "FSDP":
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=True)
    if kind == "replicate":
        return replicate(module)
    mesh = init_device_mesh("cpu", (2,))
    return (fully_shard if kind == "fully_shard" else replicate_with_fsdp.replicate)(module, mesh=mesh)


def mix(kind, order, front_end):
    ParallelExecutor()
    net, inputs = toy.network(), toy.data()[:][0]
    if order == "ours on torch's":
        toy.train(front_end, net=lambda: apply_torchs(kind, net))
    elif order == "ours on a layer":
        (outer := apply_torchs(kind, net))(inputs).sum().backward()
        DistributedDataParallel(net[0])
        outer(inputs)
    elif front_end == "trainer":
        toy.train("trainer", net=lambda: net, loss=lambda model, batch: toy.loss_of(apply_torchs(kind, model), batch))
    else:
        model, *_ = toy.set_up(front_end, None, net, toy.sgd(net.parameters()), toy.DataLoader(toy.data()))
        apply_torchs(kind, model if order == "torch's on ours" else net)(inputs)


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
@pytest.mark.parametrize("order", ["ours on torch's", "ours on a layer", "torch's on ours", "torch's on the module"])
@pytest.mark.parametrize("kind", ["FSDP", "fully_shard", "replicate", "replicate_with_fsdp"])
def test_torchs_other_exchanges_are_refused(kind, order, front_end):
    is_unmarked = (kind, order) == ("replicate_with_fsdp", "ours on a layer")
    for message in messages(2, mix, kind, order, front_end):
        assert ("each needs a whole model" if is_unmarked else "would send every gradient a second time") in message


def compiled_stock_beside_ours():
    DistributedDataParallel(toy.network())
    net = toy.network()
    model, optimizer = torch.compile(Stock(net), backend="eager"), toy.sgd(net.parameters())
    toy.loss_of(model, toy.data()[toy.rank() :: 2]).backward()
    optimizer.step()
    return toy.weights(net)


def test_another_module_may_be_wrapped_and_compiled():
    toy.assert_match(run_workers(2, compiled_stock_beside_ours), toy.one_process([toy.data()[:]]))
