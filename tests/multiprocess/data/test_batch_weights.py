"""A batch counts by what its loader knows, and a loss that is right under stock DDP is right here."""

from functools import partial

import pytest
import split
import torch
import torch.distributed as dist
import toy
from harness import messages, run_workers
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler
from toy import assert_match, combined, data, one_process, rank, train_with

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)
RAGGED = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10], [11, 12, 13]]
RAGGED_STEPS = [data()[RAGGED[step] + RAGGED[step + 1]] for step in (0, 2, 4)]


def time_major(samples):
    """Its first dimension depends on the samples, and is not their number."""
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs.expand(1 + int(inputs[0, 0].abs() * 5), -1, -1), targets


def loss_over_time(model, batch, _):
    return toy.loss_of(model, (batch[0].mean(0), batch[1]))


class OwnPart(IterableDataset):
    def __iter__(self):
        return (data()[index] for index in range(rank(), 21, 2))


def own_batches():
    return DataLoader(data(), batch_sampler=RAGGED[rank() :: 2], collate_fn=time_major)


def with_distributed_sampler():
    return DataLoader(data(), 4, sampler=DistributedSampler(data(), 2, rank(), shuffle=False), collate_fn=time_major)


def collated_in_advance():
    return DataLoader([time_major([data()[index] for index in range(at, at + 4)]) for at in range(0, 24, 4)], None)


TIME_MAJOR = {
    "ours": (partial(DataLoader, data(21), 4, collate_fn=time_major), True, combined(data(21), 8)),
    "distributed_sampler": (with_distributed_sampler, True, combined(data(), 8)),
    "own_batches": (own_batches, False, RAGGED_STEPS * 2),
    "stream": (partial(DataLoader, OwnPart(), 4, collate_fn=time_major), True, combined(data(21), 8)),
    "stream_in_a_process": (
        partial(DataLoader, OwnPart(), 4, collate_fn=time_major, num_workers=1),
        True,
        combined(data(21), 8),
    ),
    "unknown": (collated_in_advance, True, combined(data(), 8)),
}


@each_front_end
@pytest.mark.parametrize("name", TIME_MAJOR)
def test_the_first_dimension_is_not_taken_for_the_size(front_end, name):
    loader, shard, steps = TIME_MAJOR[name]
    assert_match(run_workers(2, train_with, front_end, loss_over_time, loader, shard=shard), one_process(steps))


def plain_loss(model, batch, _):
    return toy.loss_of(model, batch)


@each_front_end
def test_a_sampler_of_index_lists_gives_the_size(front_end):
    loader = partial(DataLoader, data(), None, sampler=BatchSampler(SequentialSampler(range(22)), 4, False))
    assert_match(run_workers(2, train_with, front_end, plain_loss, loader), one_process(combined(data(22), 8)))


def through_torch(_, count):
    dist.all_reduce(count)
    return count


def gathered_by_torch(_, count):
    dist.all_gather(counts := [torch.zeros_like(count) for _ in range(dist.get_world_size())], count)
    return sum(counts)


def reduced(strategy, count, op):
    return (strategy.reduce if hasattr(strategy, "reduce") else strategy.all_reduce)(count, reduce_op=op)


TOTALS = {
    "all_gather": lambda strategy, count: strategy.all_gather(count).sum(),
    "sum": lambda strategy, count: reduced(strategy, count.double(), "sum").item(),
    "mean": lambda strategy, count: reduced(strategy, count.double(), "mean") * strategy.world_size,
    "executor": lambda strategy, count: strategy.executor.all_reduce(count),
    "torch": through_torch,
    "torch_gather": gathered_by_torch,
}


def token_sums(model, batch):
    kept = batch[1] > -0.8
    return ((model(batch[0]) - batch[1]).square() * kept).sum(), kept.sum()


def token_mean(model, batch):
    return torch.div(*token_sums(model, batch))


def normalised_loss(how, model, batch, strategy):
    total, count = token_sums(model, batch)
    return total * strategy.world_size / TOTALS[how](strategy, count)


def ragged():
    return DataLoader(data(), batch_sampler=RAGGED[rank() :: 2])


@each_front_end
@pytest.mark.parametrize("how", TOTALS)
def test_a_loss_that_is_normalised_over_all_workers_is_not_weighted_again(front_end, how):
    results = run_workers(2, train_with, front_end, partial(normalised_loss, how), ragged, shard=False)
    assert_match(results, one_process(RAGGED_STEPS * 2, loss=token_mean))


@each_front_end
@pytest.mark.parametrize("how", ["all_gather", "mean", "torch"])
def test_a_stand_in_adds_nothing_to_such_a_loss(front_end, how):
    results = run_workers(3, train_with, front_end, partial(normalised_loss, how), partial(DataLoader, data(23), 3))
    assert_match(results, one_process(combined(data(23), 9), loss=token_mean))


def two_terms(model, batch):
    return (toy.loss_of(model, batch) + 0.1 * model(batch[0]).abs().mean()) / 1.7


def loss_with_a_log(model, batch, strategy):
    loss = two_terms(model, batch)
    reduced(strategy, torch.tensor(len(batch[0])), "sum")
    reduced(strategy, loss.detach().clone(), "mean")
    dist.all_gather_object([None] * strategy.world_size, "some text")
    assert reduced(strategy, loss.isfinite().int(), "sum") == strategy.world_size
    return loss


@each_front_end
def test_a_count_that_is_only_logged_changes_no_weight(front_end):
    results = run_workers(2, train_with, front_end, loss_with_a_log, ragged, shard=False)
    assert_match(results, one_process(RAGGED_STEPS * 2, loss=two_terms))
    results = run_workers(3, train_with, front_end, loss_with_a_log, partial(DataLoader, data(23), 3))
    assert_match(results, one_process(combined(data(23), 9), loss=two_terms))


def scaled_mean(model, batch, strategy):
    total, count = token_sums(model, batch)
    return total / count * (count.double() * strategy.world_size / strategy.all_gather(count).sum())


def with_token_weights(model, batch, strategy):
    kept = (batch[1] > -0.8).double()
    return ((model(batch[0]) - batch[1]).square() * (kept / reduced(strategy, kept.sum(), "mean"))).sum()


@each_front_end
@pytest.mark.parametrize("loss", [scaled_mean, with_token_weights])
def test_other_ways_to_normalise(front_end, loss):
    results = run_workers(2, train_with, front_end, loss, ragged, shard=False)
    assert_match(results, one_process(RAGGED_STEPS * 2, loss=token_mean))


def normalised_by_torch(model, batch):
    total, count = token_sums(model, batch)
    return total * dist.get_world_size() / through_torch(None, count)


def test_a_plain_backward_of_a_normalised_loss():
    results = run_workers(2, toy.train, "plain", None, ragged, loss=normalised_by_torch, shard=False)
    assert_match(results, one_process(RAGGED_STEPS * 2, loss=token_mean))


def masked_mean(output, targets):
    kept = targets > 0
    return ((output - targets).square() * kept).sum() / kept.sum()


def weighted_pipeline_loss(when, _, batch, strategy):
    if when == "before":
        strategy.set_batch_weight((batch[1] > 0).sum())
    loss = strategy.pipeline_loss(*batch)
    if when == "after":
        strategy.set_batch_weight((batch[1] > 0).sum())
    return loss


def pipelined(front_end, loss, loader, function):
    settings = split.settings("pipeline", hybrid=True, model_parallel={"loss": function})
    split.loss_of = loss
    split.DataLoader = lambda *_, **__: loader
    return split.train(front_end, settings)


@each_front_end
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_weight_makes_a_pipelines_mean_over_tokens_exact(front_end, when):
    assert (data(20).tensors[1] <= 0).all(1).any(), "a micro-batch without tokens must be among them"
    loss = partial(weighted_pipeline_loss, when)
    results = run_workers(4, pipelined, front_end, loss, DataLoader(data(20), 5), masked_mean)
    expected = split.one_process(
        combined(data(20), 10), loss=lambda model, batch: masked_mean(model(batch[0]), batch[1])
    )
    assert_match(results, {name.removeprefix("net."): each for name, each in expected.items()}, 1e-8)


def with_ignored_classes():
    inputs, values = data(12).tensors
    return list(zip(inputs, torch.where(torch.arange(12) % 6 < 2, -100, values.argmax(1)), strict=True))


def test_a_pipeline_leaves_ignored_classes_out_of_its_mean():
    loader = DataLoader(with_ignored_classes(), 6)
    results = run_workers(
        4, pipelined, "trainer", split.loss_of, DataLoader(with_ignored_classes(), 3), "cross_entropy"
    )
    expected = split.one_process(
        list(loader) * 2, loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])
    )
    assert_match(results, expected, 1e-8)


def weight_inside():
    launched, model = (
        toy.fabric(split.settings("pipeline", model_parallel={"loss": lambda *_: inside()})),
        split.Model(),
    )
    inside = partial(launched.strategy.set_batch_weight, 3)
    kept = launched.setup(model, model.configure_optimizers())
    launched.strategy.pipeline_loss(*data(6)[:])
    return kept


def test_a_weight_inside_a_pipelines_loss_is_refused():
    assert "Call it beside pipeline_loss" in messages(2, weight_inside)[1]
