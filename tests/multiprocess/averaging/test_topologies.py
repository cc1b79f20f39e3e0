"""The hierarchical strategy and the parameter server: the same answer by another way."""

from functools import partial

import pytest
import torch
import toy
from exchanges import Tensors, draw, set_up, take_step
from front_ends import each_front_end, loader
from harness import run_hosts, run_workers
from torch import nn
from toy import assert_match, combined, data, one_process, train

LAYOUTS = [
    *(("parameter_server", [workers]) for workers in (1, 2, 3, 4)),
    *(("hierarchical", hosts) for hosts in ([2], [1, 1], [2, 1], [1, 3], [2, 2])),
]
each_strategy = pytest.mark.parametrize("strategy", ["parameter_server", "hierarchical"])


@each_front_end
@pytest.mark.parametrize(("strategy", "hosts"), LAYOUTS, ids=str)
@pytest.mark.slow_grid
def test_equals_one_process_with_a_short_last_batch_clipping_and_warm_up(front_end, strategy, hosts):
    settings = {"sync_strategy": strategy, "max_grad_norm": 0.3, "warmup_steps": 3}
    expected = one_process(combined(data(25), 2 * sum(hosts)), clip=0.3, multiplier=toy.warm_up(3))
    assert_match(run_hosts(hosts, train, front_end, settings, partial(loader, 25)), expected)


@each_strategy
@each_front_end
def test_with_accumulation_and_rate_scaling(front_end, strategy):
    settings = {"sync_strategy": strategy, "gradient_accumulation_steps": 2, "lr_scaling": "sqrt"}
    expected = one_process(combined(data(), 12), multiplier=lambda _: 3**0.5)
    assert_match(run_hosts([1, 2], train, front_end, settings), expected)


class Awkward(nn.Module):
    """A sparse gradient, a layer that only some batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.always = nn.Embedding(2, 2, sparse=True), nn.Linear(32, 2)
        self.sometimes, self.never = nn.Linear(32, 2), nn.Linear(32, 2)
        self.double()

    def forward(self, inputs):
        output, chosen = self.always(inputs) + self.table((inputs[:, 0] > 0).long()), inputs[:, 1:2] > 0.8
        return output + self.sometimes(inputs) * chosen if chosen.any() else output


plain_sgd = partial(torch.optim.SGD, lr=0.05)


@each_strategy
def test_sparse_and_unused_parameters(strategy):
    results = run_hosts([2, 1], train, "plain", {"sync_strategy": strategy}, net=Awkward, optimizer=plain_sgd)
    assert_match(results, one_process(combined(data(), 6), Awkward(), plain_sgd))


def bytes_of_a_step(settings):
    _, model, optimizer = set_up(settings, Tensors([(600, 600)] * 2, torch.float32))
    for _ in range(2):
        before = model._engine.replica.sent_bytes
        take_step(model, optimizer, partial(model, [torch.randn(600, 600)] * 2))
    return (model._engine.replica.sent_bytes - before) / (2 * 600 * 600 * 4)


def test_only_each_hosts_first_worker_sends_to_other_hosts():
    assert run_hosts([2, 3], bytes_of_a_step, {"sync_strategy": "hierarchical"}) == [1, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("choice", "share"), [(None, 1), ("fp16", 1 / 2), ("topk", 0.0055), ({"name": "threshold", "threshold": 9}, 0)]
)
def test_every_server_carries_the_same_load_compressed_both_ways(choice, share):
    sent = run_workers(4, bytes_of_a_step, {"sync_strategy": "parameter_server", "compressor": choice})
    assert sent == pytest.approx([1.5 * share] * 4, rel=0.05, abs=0.002)


def uses_shared_memory(settings):
    _, model, _ = set_up(settings)
    link = model._engine.replica.link
    return link.first.memory is not None, link.between.first.memory is not None


def test_shared_memory_serves_within_hosts_and_never_between_them():
    settings = {"sync_strategy": "hierarchical", "shared_memory": True}
    results = run_hosts([2, 1], uses_shared_memory, settings, transport="memory")
    assert results == [(True, False), (True, False), (False, False)]


def save_after_a_step(settings, path):
    net, model, optimizer = set_up(settings)
    take_step(model, optimizer, partial(model, draw(0)))
    state = model.training_state()
    if toy.rank() == 0:
        torch.save((net.state_dict(), state), path)


def send_the_rest(settings, path):
    net, model, optimizer = set_up(settings)
    weights, state = torch.load(path, weights_only=True)
    net.load_state_dict(weights)
    model.load_training_state(state)
    take_step(model, optimizer, partial(model, [0.0] * 8))
    return list(toy.weights(net).values())


@pytest.mark.parametrize(
    ("before", "after"), [("hierarchical", "all_reduce"), ("all_reduce", "hierarchical"), ("hierarchical",) * 2]
)
def test_no_residual_is_lost_by_a_resume_on_other_hosts(before, after, tmp_path):
    run_hosts([2, 1], save_after_a_step, {"sync_strategy": before, "compressor": "topk"}, tmp_path / "state")
    results = run_hosts([1, 2], send_the_rest, {"sync_strategy": after}, tmp_path / "state")
    assert_match(results, [-sum(parts) / 3 for parts in zip(*(draw(0, rank) for rank in range(3)), strict=True)])
