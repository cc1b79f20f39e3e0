"""What workers check and exchange before the first step."""

from dataclasses import replace

import pytest
import torch
import toy
from harness import messages, on_hosts, run_workers, torchrun_variables
from torch import nn

from lightning_distrain import DistributedDataParallel, ParallelExecutor
from lightning_distrain.launch import current_job
from lightning_distrain.membership import network, rendezvous
from lightning_distrain.membership.placement import Request


def set_up_with_one_difference():
    executor, net = ParallelExecutor(), nn.Sequential(toy.network(), nn.Linear(300, 300, bias=False))
    nn.init.ones_(net[1].weight)
    net[0][0].bias.data[3] += toy.rank()
    before = executor.traffic
    model = DistributedDataParallel(net)
    return toy.weights(net[0]), model.executor.traffic.bytes_sent - before.bytes_sent


def test_only_the_tensors_that_differ_are_broadcast():
    weights, sent = zip(*run_workers(2, set_up_with_one_difference), strict=True)
    toy.assert_match(weights, toy.weights(toy.network()), 0)
    assert 0 < sent[0] < 300 * 300


def traffic_around_a_collective():
    executor = ParallelExecutor()
    before = executor.traffic
    executor.all_reduce(torch.ones(10_000))
    return executor.traffic.bytes_sent - before.bytes_sent


def test_a_reading_of_the_traffic_stays_as_it_was():
    assert all(40_000 <= sent < 45_000 for sent in run_workers(2, traffic_around_a_collective))


def of_another_release(settings):
    rendezvous.PROTOCOL += toy.rank()
    ParallelExecutor(settings | {"timeouts": {"startup": 5}})


@pytest.mark.parametrize("settings", [{}, {"min_workers": 1}], ids=["fixed", "elastic"])
def test_hosts_whose_releases_cannot_work_together_are_told_so(settings):
    assert messages(2, of_another_release, settings, variables=on_hosts(1, 1)) == [rendezvous.OTHER_RELEASE] * 2


def wait_for_worker_0():
    placement = replace(current_job.locate(Request()), rank=0)
    server = rendezvous.serve(network.listen(placement.address, placement.port), 5)
    try:
        ParallelExecutor({"timeouts": {"startup": 0.5}})
    finally:
        del server


def test_a_missing_worker_0_is_named_alone_where_a_launcher_serves_the_store():
    [message] = messages(1, wait_for_worker_0, variables=torchrun_variables(2)[1:])
    assert "Worker(s) [0] of 2 did not arrive" in message


def with_a_huge_parameter(front_end, settings):
    net = toy.network()
    net.table = nn.Parameter(torch.zeros(1, 1).expand(2**16, 2**15))
    toy.train(front_end, settings, net=lambda: net)


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
@pytest.mark.parametrize("setting", ["gradient_compression", "auto_tune"])
def test_a_parameter_past_the_limit_of_compression_is_refused(front_end, setting):
    for message in messages(2, with_a_huge_parameter, front_end, {setting: True}):
        assert "table has 2,147,483,648 entries, and compression is for up to 2,147,483,647" in message
