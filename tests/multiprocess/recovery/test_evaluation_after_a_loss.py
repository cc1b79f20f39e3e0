"""Validation, test and predict have every sample, whichever worker is lost and whoever split the data."""

import mortal
import planned
import pytest
import torch
import toy
from harness import outcomes
from lightning.pytorch.callbacks import BasePredictionWriter
from mortal import Fate
from planned import LOADERS, SAMPLES, WORKERS
from torch.utils.data import DataLoader

KINDS = ["unequal batches", "distributed sampler", "shared stream", "stream by rank", "split by rank"]


class Summing(planned.Module):
    def __init__(self, kind, fate):
        super().__init__("indexed", ".", fate, 1, None)
        self.evaluated, self.totals = kind, []

    def val_dataloader(self):
        if self.evaluated == "split in setup":
            return DataLoader(self.part, 2)
        return LOADERS[self.evaluated](self.global_rank, self.trainer.world_size)

    def validation_step(self, batch):
        self.fate.reach("validation")
        self.log("total", batch[2].sum().float(), reduce_fx="sum", sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.totals.append(int(self.trainer.callback_metrics["total"]))


def totals(front_end, kind, fate):
    """Of the samples' numbers, in the evaluation after each of two epochs."""
    settings, shard = {"min_workers": 1}, "split" not in kind
    if front_end == "trainer":
        module = Summing(kind, fate)
        module.kind = "indexed" if shard else "split by rank"
        toy.trainer(settings, max_epochs=2, use_distributed_sampler=shard).fit(module)
        return module.totals
    fabric, found = toy.fabric(settings), []
    model, optimizer = fabric.setup(net := toy.network(), toy.sgd(net.parameters()))
    training = fabric.setup_dataloaders(LOADERS["indexed"]())
    loader = fabric.setup_dataloaders(LOADERS[kind](fabric.global_rank, WORKERS), use_distributed_sampler=shard)
    fabric.strategy.restore({})
    for _ in range(2):
        for batch in training:
            fate.reach("forward")
            fabric.backward(toy.loss_of(model, batch))
            optimizer.step()
        with torch.no_grad():
            total = sum(fate.reach("validation") or batch[2].sum() for batch in loader)
        found.append(int(fabric.all_reduce(total, reduce_op="sum")))
    return found


UNREADABLE = [("trainer", "split in setup"), ("fabric", "split by rank")]


@pytest.mark.parametrize(
    ("front_end", "kind"), [(each, kind) for each in planned.RUN for kind in KINDS if (each, kind) not in UNREADABLE]
)
@pytest.mark.parametrize("deaths", [{1: ("validation", 3)}, {0: ("forward", 3), 1: ("forward", 5)}], ids=str)
def test_each_evaluation_has_every_sample(front_end, kind, deaths):
    expected = [None if rank in deaths else [sum(range(SAMPLES))] * 2 for rank in range(WORKERS)]
    found = outcomes(WORKERS, totals, front_end, kind, Fate(deaths))
    assert found == expected


@pytest.mark.parametrize(("front_end", "kind"), UNREADABLE)
def test_an_evaluation_that_cannot_be_completed_stops_the_job_with_a_checkpoint(front_end, kind):
    first, _, last = outcomes(WORKERS, totals, front_end, kind, Fate({1: ("validation", 3)}))
    for error in (first, last):
        assert "lost worker(s) [1] cannot be read by another. The checkpoint is" in error.message


class Gathering(toy.Module):
    def __init__(self, fate):
        super().__init__()
        self.fate, self.seen = fate, [[], []]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.fate.reach("validation")
        self.seen[dataloader_idx] += batch.tolist()
        self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)


def validated_twice(deaths, limit):
    trainer, loaders = toy.trainer({"min_workers": 1}, limit_val_batches=limit), [DataLoader(range(24), 2)] * 2
    modules = [Gathering(Fate(deaths)), Gathering(Fate())]
    counts = [list(each.values()) for module in modules for each in trainer.validate(module, loaders, verbose=False)]
    return [each for module in modules for each in module.seen], counts


@pytest.mark.parametrize(("limit", "samples"), [(1.0, 24), (3, 18)])
def test_a_loss_in_a_later_loader_or_under_a_limit_leaves_no_sample_out(limit, samples):
    first, _, last = outcomes(WORKERS, validated_twice, {1: ("validation", 5)}, limit)
    assert [sorted(one + other) for one, other in zip(first[0], last[0], strict=True)] == [list(range(samples))] * 4
    assert first[1] == last[1] == [[samples]] * 4


class Indices(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = [each for batch in batch_indices[0] for each in batch]


class Predictor(toy.Module):
    def predict_step(self, batch, batch_idx):
        return mortal.die() if (toy.rank(), batch_idx) == (1, 2) else batch


def predictions():
    trainer = toy.trainer({"min_workers": 1}, callbacks=[writer := Indices("epoch")])
    return torch.cat(trainer.predict(Predictor(), DataLoader(range(29), 2))).tolist(), writer.indices


def test_the_survivors_make_a_lost_workers_predictions():
    first, _, last = outcomes(WORKERS, predictions)
    assert sorted(first[0] + last[0]) == list(range(29))
    assert (first[1], last[1]) == (first[0], last[0])
