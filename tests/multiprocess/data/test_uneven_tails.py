"""Short last steps, gathered rows, several loaders, and workers with different batch sizes."""

import itertools
from functools import partial

import pytest
import torch
import toy
from harness import messages, run_hosts, run_workers
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset
from toy import assert_match, combined, data, one_process, rank, train_with

from lightning_distrain.data.dealing import Tail, places

each_front_end = pytest.mark.parametrize("front_end", toy.STRATEGY_FRONT_ENDS)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.integers(2, 6), min_size=1, max_size=6), st.integers(1, 36), st.sampled_from(Tail))
def test_any_step_is_dealt_out_whole_and_within_the_batch_sizes(sizes, count, tail):
    count = min(count, sum(sizes))
    shares = [places(count, tuple(sizes), worker, tail) for worker in range(len(sizes))]
    dealt = sorted(itertools.chain(*shares))
    assert (sorted(set(dealt)) if tail is Tail.FILLED else dealt) == list(range(count))
    assert all(
        len(share) <= max(size, 3 * (tail is Tail.PAIRS_ALWAYS)) for share, size in zip(shares, sizes, strict=True)
    )
    if tail is Tail.FILLED:
        assert all(shares)
    if count > 1 and (tail is Tail.PAIRS_ALWAYS or (tail is Tail.PAIRS and min(sizes) > 2 and count != len(sizes))):
        assert 1 not in map(len, shares)


class WithIdleNorm(nn.Module):
    """BatchNorm sees each batch, and raises on one sample, but its statistics do not reach the loss."""

    def __init__(self):
        super().__init__()
        self.inner, self.norm = toy.network(), nn.BatchNorm1d(32, affine=False, track_running_stats=False)

    def forward(self, inputs):
        self.norm(inputs)
        return self.inner(inputs)


def plain_loss(model, batch, _):
    return toy.loss_of(model, batch)


class Stream(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return (data(32)[index] for index in self.indices)


@each_front_end
@pytest.mark.parametrize(("workers", "batch", "size"), [(2, 4, 19), (2, 4, 18), (2, 2, 7), (3, 2, 11), (3, 4, 3)])
@pytest.mark.parametrize("kind", ["indexed", "stream", "processes"])
def test_no_worker_gets_a_single_sample_where_one_process_has_more(front_end, workers, batch, size, kind):
    dataset = Stream(range(size)) if kind == "stream" else data(size)
    loader = partial(DataLoader, dataset, batch, num_workers=int(kind == "processes"))
    results = run_workers(workers, train_with, front_end, plain_loss, loader, net=WithIdleNorm)
    assert_match(results, one_process(combined(data(size), workers * batch), WithIdleNorm()))


def scaled_sum(model, batch, strategy=None):
    return (model(batch[0]) - batch[1]).square().sum() * (1 if strategy is None else strategy.world_size) / 50


@each_front_end
def test_a_last_step_that_stock_ddp_deals_evenly_stays_so(front_end):
    results = run_workers(2, train_with, front_end, scaled_sum, partial(DataLoader, data(10), 4))
    assert_match(results, one_process(combined(data(10), 8), loss=scaled_sum))


def contrastive(outputs, targets):
    return nn.functional.cross_entropy(outputs @ targets.T, torch.arange(len(outputs)))


def joint_loss(model, batch, strategy):
    """The own term shows that a mean over the worker's samples stays right beside it."""
    outputs = model(batch[0])
    rows = strategy.all_gather(outputs, sync_grads=True).flatten(0, 1)
    return contrastive(rows, strategy.all_gather(batch[1]).flatten(0, 1)) + outputs.square().mean()


def joint_loss_alone(model, batch):
    return contrastive(outputs := model(batch[0]), batch[1]) + outputs.square().mean()


@each_front_end
@pytest.mark.parametrize(("workers", "size"), [(2, 16), (2, 21), (2, 19), (3, 17), (3, 13)])
def test_rows_gathered_with_gradients_train_as_in_one_process(front_end, workers, size):
    results = run_workers(workers, train_with, front_end, joint_loss, partial(DataLoader, data(size), 4))
    assert_match(results, one_process(combined(data(size), 4 * workers), loss=joint_loss_alone))


class Contrastive(toy.Module):
    def validation_step(self, batch):
        self.log("loss", joint_loss(self.net, batch, self.trainer.strategy), sync_dist=True, batch_size=len(batch[0]))


def validated(front_end):
    loader = DataLoader(data(14), 4)
    if front_end == "trainer":
        return toy.trainer().validate(Contrastive(), loader, verbose=False)[0]["loss"]
    launched = toy.fabric()
    model, total = launched.setup(toy.network()), torch.zeros((), dtype=torch.float64)
    with torch.no_grad():
        for batch in launched.setup_dataloaders(loader):
            total += joint_loss(model, batch, launched.strategy) * len(batch[0])
    return float(launched.all_reduce(total, reduce_op="sum")) / 14


@each_front_end
def test_rows_gathered_with_gradients_in_uneven_evaluation(front_end):
    with torch.no_grad():
        expected = sum(joint_loss_alone(toy.network(), batch) * len(batch[0]) for batch in combined(data(14), 12, 1))
    assert run_workers(3, validated, front_end) == pytest.approx([float(expected) / 14] * 3, rel=1e-6)


def sum_of_losses(model, batch, _=None):
    return sum(toy.loss_of(model, part) for part in (batch.values() if isinstance(batch, dict) else batch) if part)


def two_loaders(mode, short, batch):
    return CombinedLoader({"long": DataLoader(data(32), batch), "short": DataLoader(short, batch)}, mode)


@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
@pytest.mark.parametrize("short", [data(9), data(16), data(1), Stream(range(16))], ids=["9", "16", "1", "stream"])
def test_several_loaders_cycle_and_stop_as_in_one_process(mode, short):
    steps = [batch for batch, *_ in two_loaders(mode, short, 8)]
    results = run_workers(2, train_with, "trainer", sum_of_losses, partial(two_loaders, mode, short, 4))
    assert_match(results, one_process(steps * 2, loss=sum_of_losses))


def own_parts():
    return {
        "long": DataLoader(range(rank(), 14, 2)),
        "short": DataLoader(Stream(range([3, 2][rank()])), collate_fn=id_of),
    }


def id_of(samples):
    return next(index for index in range(3) if data()[index][0].equal(samples[0][0]))


def test_a_loader_that_the_user_has_split_starts_again_when_all_parts_have_ended():
    first, second = run_workers(2, toy.seen_in, "trainer", own_parts, shard=False, note=short_of)
    assert (first, second) == ([0, 1, 2, 0, 1, 2, 0], [0, 1, 1, 0, 1, 1, 0])


def short_of(batch):
    return batch["short"]


def shuffled_pair():
    return [DataLoader(range(size), 2, shuffle=True) for size in (32, 32, 16)]


def as_lists(batch):
    return [part.tolist() for part in batch]


def test_each_loader_and_each_cycle_has_an_order_of_its_own():
    by_worker = run_workers(2, toy.seen_in, "trainer", shuffled_pair, note=as_lists)
    first, second, short = (
        [each for step in zip(*by_worker, strict=True) for part in step for each in part[index]] for index in range(3)
    )
    assert sorted(first) == sorted(second) == list(range(32))
    assert sorted(short[:16]) == sorted(short[16:]) == list(range(16))
    assert first != second
    assert short[:16] != short[16:]


def zipped():
    launched, net = toy.fabric(), toy.network()
    model, optimizer = launched.setup(net, toy.sgd(net.parameters()))
    loaders = launched.setup_dataloaders(DataLoader(data(32), 4), DataLoader(data(18), 4))
    for batch in zip(*loaders, strict=False):
        optimizer.zero_grad()
        launched.backward(sum_of_losses(model, batch))
        optimizer.step()
    return toy.weights(net)


def test_loaders_that_a_loop_zips_stop_together():
    steps = list(zip(combined(data(32), 8, 1), combined(data(18), 8, 1), strict=False))
    assert_match(run_workers(2, zipped), one_process(steps, loss=sum_of_losses))


SIZES = (2, 5, 3)


def by_host(dataset, **options):
    return DataLoader(dataset, SIZES[rank()], **options)


@each_front_end
@pytest.mark.parametrize(
    ("dataset", "options"),
    [(data(27), {}), (data(27), {"drop_last": True}), (Stream(range(27)), {}), (Stream(range(27)), {"num_workers": 1})],
    ids=["indexed", "drop_last", "stream", "stream_in_a_process"],
)
def test_hosts_with_different_batch_sizes_equal_one_process(front_end, dataset, options):
    results = run_hosts([1, 1, 1], train_with, front_end, plain_loss, partial(by_host, dataset, **options))
    assert_match(results, one_process(list(DataLoader(data(27), 10, drop_last="drop_last" in options)) * 2))


def with_own_setting(front_end):
    return train_with(front_end, plain_loss, partial(DataLoader, data(27)), {"batch_size_per_worker": SIZES[rank()]})


@each_front_end
def test_batch_size_per_worker_may_differ(front_end):
    assert_match(run_hosts([1, 1], with_own_setting, front_end), one_process(combined(data(27), 7)))


def dropping_on_one():
    return DataLoader(Subset(data(), range(9)), 2, drop_last=bool(rank()))


@pytest.mark.parametrize(
    ("loader", "config", "cause"),
    [
        (dropping_on_one, None, "drop_last differs"),
        (
            partial(by_host, data()),
            {"sync_strategy": "asynchronous"},
            "batches of one size, but the workers have [2, 5]",
        ),
    ],
)
def test_loaders_that_cannot_be_dealt_alike_are_refused(loader, config, cause):
    assert all(cause in each for each in messages(2, train_with, "trainer", plain_loss, loader, config))
