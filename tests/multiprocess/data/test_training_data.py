"""Uneven, weighted and missing batches, and the user's own samplers and loaders."""

from functools import partial

import pytest
import torch
import toy
from harness import messages, run_workers
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset
from torchmetrics import SumMetric
from toy import FRONT_ENDS, assert_identical, assert_match, combined, data, one_process, rank, train

each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)
both_paths = pytest.mark.parametrize("settings", [{}, {"compression_threshold": 1e-300}], ids=["dense", "encoded"])
UNEVEN = [[0, 1, 2, 3, 4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 14, 15]]


def samples(*indices):
    return data()[list(indices)]


def uneven_steps(per_step=2):
    return [samples(*UNEVEN[0][at : at + per_step], *UNEVEN[1][at : at + per_step]) for at in range(0, 10, per_step)]


class Stream(IterableDataset):
    def __iter__(self):
        return (data()[index] for index in UNEVEN[rank()])


class StreamWithALength(Stream):
    def __len__(self):
        return 16


def own_part():
    return DataLoader(Subset(data(), UNEVEN[rank()]), 2)


class Batches:
    def __init__(self, batches=None):
        self.batches = list(own_part()) if batches is None else batches

    def __iter__(self):
        return iter(self.batches)


@both_paths
@each_front_end
@pytest.mark.parametrize(
    "loader",
    [partial(DataLoader, Stream(), 2), partial(DataLoader, StreamWithALength(), 2), own_part],
    ids=["stream", "stream_with_length", "subset"],
)
def test_five_batches_against_three(front_end, loader, settings):
    results = run_workers(2, train, front_end, settings, loader, shard=loader is not own_part, epochs=3)
    assert_match(results, one_process(uneven_steps() * 3))


def test_an_iterable_that_is_no_dataloader():
    assert_match(run_workers(2, train, "trainer", None, Batches), one_process(uneven_steps() * 2))


class Observed(toy.Module):
    def __init__(self):
        super().__init__()
        self.count, self.logged = SumMetric(), []

    def training_step(self, batch):
        self.count.update(len(batch[0]))
        self.log("count", self.count, on_step=False, on_epoch=True)
        self.log("mean", batch[0].mean(), on_step=True, on_epoch=True, sync_dist=True)
        self.log("total", float(len(batch[0])), on_step=False, on_epoch=True, sync_dist=True, reduce_fx="sum")
        return super().training_step(batch)

    def validation_step(self, batch):
        self.log("val", batch[0].mean(), sync_dist=True)

    def on_train_epoch_end(self):
        self.logged.append({name: float(value) for name, value in self.trainer.callback_metrics.items()})


def uneven_with_everything(settings):
    module = Observed()
    trainer = toy.trainer(settings, max_epochs=3, enable_checkpointing=True, num_sanity_val_steps=2)
    trainer.fit(module, DataLoader(Stream(), 2), DataLoader(Stream(), 2))
    return toy.weights(module), module.logged, torch.load(trainer.checkpoint_callback.best_model_path)["global_step"]


@both_paths
def test_uneven_shards_with_accumulation_validation_logging_and_checkpoints(settings):
    weights, logged, steps = zip(
        *run_workers(2, uneven_with_everything, settings | {"gradient_accumulation_steps": 2}), strict=True
    )
    assert_match(weights, one_process(uneven_steps(4) * 3))
    assert steps == (9, 9)
    mean = float(samples(*range(16))[0].mean())
    expected = {"count": 16, "total": 16, "mean": mean, "mean_epoch": mean, "val": mean}
    for epoch in logged[0] + logged[1]:
        assert {name: epoch[name] for name in expected} == pytest.approx(expected)


def one_and_three():
    return DataLoader(Subset(data(), [[0], [1, 2, 3]][rank()]), 3)


@both_paths
@each_front_end
def test_batches_of_one_and_three(front_end, settings):
    results = run_workers(2, train, front_end, settings, one_and_three, shard=False)
    assert_match(results, one_process([samples(0, 1, 2, 3)] * 2))


def masked_loss(model, batch):
    kept = batch[1] > -0.3
    return ((model(batch[0]) - batch[1]).square() * kept).sum() / kept.sum(), kept.sum()


class Weighted(toy.Module):
    def training_step(self, batch):
        loss, tokens = masked_loss(self.net, batch)
        self.trainer.strategy.set_batch_weight(tokens)
        return loss


def train_weighted(front_end, settings):
    net, loader = toy.network(), DataLoader(data(), 1)
    if front_end == "trainer":
        toy.trainer(settings, max_epochs=1).fit(Weighted(net), loader)
        return toy.weights(net)
    model, optimizer, loader, backward, owner = toy.set_up(front_end, settings, net, toy.sgd(net.parameters()), loader)
    for batch in loader:
        loss, tokens = masked_loss(model, batch)
        owner.set_batch_weight(tokens)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return toy.weights(net)


@both_paths
@each_front_end
def test_token_counts_as_weights_with_accumulation(front_end, settings):
    assert (data().tensors[1] <= -0.3).all(1).any(), "a batch without tokens, whose loss is NaN, must be among them"
    results = run_workers(2, train_weighted, front_end, settings | {"gradient_accumulation_steps": 3})
    assert_match(results, one_process(combined(data(), 6, 1), loss=lambda *args: masked_loss(*args)[0]))


SKIPPED = [1, 4, 5, 11]


def skipping_loss(model, batch):
    return None if (batch[0] == samples(*SKIPPED)[0]).all(1).any() else toy.loss_of(model, batch)


@both_paths
@each_front_end
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_worker_without_a_loss_gets_the_others_average(front_end, settings, accumulation):
    settings = settings | {"gradient_accumulation_steps": accumulation, "warmup_steps": 4}
    results = run_workers(2, train, front_end, settings, partial(DataLoader, data(12), 1), loss=skipping_loss)
    steps = [
        [index for index in step.tolist() if index not in SKIPPED] for step in torch.arange(12).split(2 * accumulation)
    ]
    assert_match(results, one_process([samples(*step) for step in steps if step] * 2, multiplier=toy.warm_up(4)))


class Ragged:
    """A batch sampler with no ``sampler`` inside."""

    def __iter__(self):
        return iter([[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10, 11]])

    def __len__(self):
        return 5


class Custom(DataLoader):
    def __init__(self, size):
        super().__init__(data(size), batch_size=2, num_workers=1, persistent_workers=True)


def with_distributed_sampler():
    return DataLoader(data(), 2, sampler=DistributedSampler(data(), 2, rank(), shuffle=False))


BACKWARDS = list(range(22, -1, -2))
LOADERS = {
    "sampler": (partial(DataLoader, data(), 2, sampler=BACKWARDS), [BACKWARDS[at : at + 4] for at in (0, 4, 8)]),
    "batch_sampler": (partial(DataLoader, data(), batch_sampler=Ragged()), [range(4), range(4, 10), [10, 11]]),
    "subclass": (partial(Custom, 9), [range(4), range(4, 8), [8]]),
    "distributed_sampler": (with_distributed_sampler, [range(at, at + 4) for at in range(0, 24, 4)]),
    "loader_workers": (partial(DataLoader, data(9), 2, num_workers=2), [range(4), range(4, 8), [8]]),
}


@each_front_end
@pytest.mark.parametrize("name", LOADERS)
def test_the_users_own_loader(front_end, name):
    if front_end == "fabric" and name in ("batch_sampler", "subclass"):
        assert all("inject" in each for each in messages(2, train, front_end, None, LOADERS[name][0]))
        return  # Fabric itself refuses these, before any strategy is asked.
    loader, steps = LOADERS[name]
    assert_match(run_workers(2, train, front_end, None, loader), one_process([samples(*step) for step in steps] * 2))


def both_losses(model, batch):
    return toy.loss_of(model, batch["long"]) + toy.loss_of(model, batch["short"])


def two_loaders(batch_size=2):
    return {"long": DataLoader(data(24), batch_size), "short": DataLoader(data(8), batch_size)}


def test_several_loaders():
    steps = [
        {"long": long, "short": short}
        for long, short in zip(combined(data(24), 4, 1), combined(data(8), 4, 3), strict=True)
    ]
    results = run_workers(2, train, "trainer", None, two_loaders, loss=both_losses)
    assert_match(results, one_process(steps * 2, loss=both_losses))


def record_order(front_end):
    torch.manual_seed(rank())
    seen = []

    def loss(model, batch):
        seen.extend(batch[2].tolist())
        return toy.loss_of(model, batch)

    indexed = TensorDataset(*data().tensors, torch.arange(24))
    train(front_end, loader=partial(DataLoader, indexed, 2, shuffle=True), loss=loss)
    return seen[:12], seen[12:]


@each_front_end
def test_shuffling_covers_each_epoch_in_a_new_order_even_if_seeds_differ(front_end):
    (first, second), (other_first, other_second) = run_workers(2, record_order, front_end)
    assert sorted(first + other_first) == sorted(second + other_second) == list(range(24))
    assert first != second


def popping_loss(model, batch):
    targets = batch.pop()
    return toy.loss_of(model, (batch[0], targets))


def test_a_step_may_take_its_batch_apart():
    results = run_workers(2, train, "fabric", None, partial(DataLoader, Stream(), 2), loss=popping_loss)
    assert_match(results, one_process(uneven_steps() * 2))


def limited():
    module = toy.Module()
    trainer = toy.trainer(max_epochs=2, limit_train_batches=0.8, use_distributed_sampler=False)
    trainer.fit(module, own_part())
    assert type(trainer.train_dataloader) is DataLoader
    return toy.weights(module)


def test_a_fraction_of_uneven_shards_is_one_number_of_steps():
    assert_match(run_workers(2, limited), one_process(uneven_steps()[:4] * 2))


def test_data_sets_of_different_sizes_are_not_sharded_silently():
    assert all("use_distributed_sampler=False" in each for each in messages(2, train, "trainer", None, own_part))


def test_batch_size_per_worker_needs_a_loader_with_a_batch_size():
    for message in messages(2, train, "trainer", {"batch_size_per_worker": 2}, LOADERS["batch_sampler"][0]):
        assert "batch_size_per_worker=2 needs a DataLoader with a batch_size" in message


def empty_on_one():
    return Batches([] if rank() else None)


def test_a_worker_with_no_batch_at_all_is_named():
    for message in messages(2, train, "trainer", None, empty_on_one):
        assert "Worker 1's training loader gives no batch" in message


def test_compression_on_uneven_shards_keeps_the_workers_equal():
    results = run_workers(2, train, "trainer", {"gradient_compression": True}, partial(DataLoader, Stream(), 2))
    assert_identical(results)
    assert toy.distance(results[0], toy.weights(toy.network())) > 0.1
