"""Each sample counts once, and workers that disagree on a collective get the right result or an error."""

import argparse
from pathlib import Path

import lightning as L
import pytest
import torch
import toy
from harness import messages, run_workers
from lightning.pytorch.callbacks import BasePredictionWriter, EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric
from torchmetrics.classification import MulticlassAUROC
from torchmetrics.retrieval import RetrievalMAP
from toy import rank


def values(count, batch_size=2):
    return DataLoader(torch.arange(count, dtype=torch.float32), batch_size)


class Evaluated(toy.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.everything = MeanMetric(), CatMetric()

    def validation_step(self, batch):
        self.mean.update(batch)
        self.everything.update(batch)
        self.log("metric", self.mean)
        self.log("logged", batch.mean(), sync_dist=True)
        self.log("stepwise", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)
        self.log("total", batch.sum(), sync_dist=True, reduce_fx="sum")
        self.log("lowest", batch.min() + 1, sync_dist=True, reduce_fx="min")
        self.log("unsynchronised", batch.mean())

    def on_validation_epoch_end(self):
        self.seen = sorted(self.everything.compute().reshape(-1).tolist())
        self.everything.reset()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end


def evaluate(method, count):
    module = Evaluated()
    if method == "fit":
        callbacks = [ModelCheckpoint(monitor="unsynchronised"), EarlyStopping("logged")]
        options = {"enable_checkpointing": True, "enable_progress_bar": True, "num_sanity_val_steps": 2}
        trainer = toy.trainer(max_epochs=2, callbacks=callbacks, **options)
        trainer.fit(module, DataLoader(toy.data(), 4), values(count))
        result = {name: float(value) for name, value in trainer.callback_metrics.items()}
    else:
        (result,) = getattr(toy.trainer(), method)(module, values(count), verbose=False)
    return result, module.seen


@pytest.mark.parametrize("method", ["fit", "validate", "test"])
@pytest.mark.parametrize(("workers", "count"), [(2, 5), (2, 1), (3, 7), (3, 2)])
def test_each_sample_counts_once(method, workers, count):
    mean = (count - 1) / 2
    expected = {"metric": mean, "logged": mean, "stepwise_epoch": mean, "total": mean * count, "lowest": 1}
    for result, seen in run_workers(workers, evaluate, method, count):
        assert {name: result[name] for name in expected} == pytest.approx(expected)
        assert seen == list(range(count))


class SeveralLoaders(L.LightningModule):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("mean", batch.mean(), sync_dist=True, on_step=True, on_epoch=True)


def validate_several():
    return toy.trainer().validate(SeveralLoaders(), [values(1), values(5), values(1), values(8)], verbose=False)


def test_several_loaders_with_empty_shards_among_them():
    expected = [{f"mean_epoch/dataloader_idx_{index}": mean} for index, mean in enumerate([0, 2, 0, 3.5])]
    assert run_workers(2, validate_several) == [expected] * 2


def scores(count):
    generator = torch.Generator().manual_seed(0)
    indices = torch.arange(count)
    return torch.utils.data.TensorDataset(torch.rand(count, 3, generator=generator), (indices + 1) % 3, indices // 3)


class ListStates(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.auroc, self.retrieval = MulticlassAUROC(3), RetrievalMAP()

    def test_step(self, batch):
        self.auroc.update(batch[0], batch[1])
        self.log("auroc", self.auroc)
        if len(self.trainer.test_dataloaders.dataset) > 3:
            self.retrieval.update(batch[0][:, 0], batch[1] == 1, batch[2])
            self.log("retrieval", self.retrieval)


def list_states(count):
    return toy.trainer().test(ListStates(), DataLoader(scores(count), 1), verbose=False)[0]


@pytest.mark.parametrize(("workers", "count"), [(2, 9), (4, 3)])
def test_metrics_with_list_states_of_unequal_length(workers, count):
    (expected,) = L.Trainer(**toy.QUIET).test(ListStates(), DataLoader(scores(count), 1), verbose=False)
    assert run_workers(workers, list_states, count) == [pytest.approx(expected)] * workers


class Doubler(L.LightningModule):
    def forward(self, batch):
        return 2 * batch


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        self.indices = [index for batch in batch_indices[0] for index in batch]


def predict(count):
    writer = Writer("epoch")
    batches = toy.trainer(callbacks=[writer]).predict(Doubler(), values(count))
    return list(zip(writer.indices, [float(each) for batch in batches for each in batch], strict=True))


@pytest.mark.parametrize("count", [1, 7])
def test_predict_yields_each_sample_once_with_its_index(count):
    pairs = [pair for shard in run_workers(3, predict, count) for pair in shard]
    assert sorted(pairs) == [(index, 2.0 * index) for index in range(count)]


def fabric_evaluation(count):
    fabric = toy.fabric()
    holder = fabric.setup(torch.nn.ModuleDict({"mean": MeanMetric()})).eval()
    loader, seen = fabric.setup_dataloaders(values(count)), [torch.empty(0)]
    if fabric.is_global_zero and count > 4:
        next(iter(loader))
    for batch in loader:
        holder.mean.update(batch)
        seen.append(batch)
        fabric.all_reduce(batch.mean())
    return float(holder.mean.compute()), sorted(fabric.all_gather(torch.cat(seen)).flatten().tolist())


@pytest.mark.parametrize("count", [1, 5, 8])
def test_an_evaluation_loop_in_fabric(count):
    assert run_workers(2, fabric_evaluation, count) == [((count - 1) / 2, list(range(count)))] * 2


class Disagreeing(toy.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def log_own(self, **options):
        entries = {"a": 1.0 + rank(), "b": 10.0 + rank(), f"only{rank()}": 5.0}
        for name in sorted(entries, reverse=bool(rank())):
            self.log(name, entries[name], sync_dist=True, **options)

    def training_step(self, batch):
        if self.how in ("epoch", "step"):
            self.log_own(on_step=self.how == "step", on_epoch=self.how == "epoch")
        if self.how == "rank_zero_checkpoint" and not rank():
            self.trainer.save_checkpoint("alone.ckpt")
        if self.how == "rank_zero_gather" and not rank():
            self.all_gather(1.0)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        # With stock DDP the progress bar's reading on worker 0 gets mixed up with this.
        assert self.all_gather(float(rank())).tolist() == [0, 1]

    def validation_step(self, batch):
        pass

    def on_validation_epoch_end(self):
        if self.how == "hook":
            self.log_own()


def disagree(how):
    trainer = toy.trainer(max_epochs=2, enable_progress_bar=True)
    trainer.fit(Disagreeing(how), DataLoader(toy.data(), 4), values(4))
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("how", ["epoch", "hook"])
def test_an_epochs_values_are_reduced_by_name(how):
    assert run_workers(2, disagree, how) == [{"a": 1.5, "b": 10.5, "only0": 5, "only1": 5}] * 2


@pytest.mark.parametrize(
    ("how", "first", "second"),
    [
        ("step", "self.log('a'", "self.log('only1'"),
        ("rank_zero_checkpoint", "the collection of residuals for a checkpoint", "the gradient exchange"),
        ("rank_zero_gather", "all_gather", "the gradient exchange"),
    ],
)
def test_other_disagreements_say_who_was_in_what(how, first, second):
    for message in messages(2, disagree, how):
        assert f"worker 0 is in {first}" in message
        assert f"worker 1 is in {second}" in message


class Opaque:
    pass


def strategy_collectives():
    fabric = toy.fabric()
    own = torch.tensor(float(rank() + 1), requires_grad=True)
    (fabric.all_gather(own, sync_grads=True) * torch.tensor([1.0, 10.0])).sum().backward()
    objects = ["x" * 5000, {"path": Path("a"), 1: (2.5, None)}, argparse.Namespace(rate=1)]
    assert [fabric.broadcast(each if rank() else None, src=1) for each in objects] == objects
    with pytest.raises(RuntimeError, match="add_safe_globals"):
        fabric.broadcast(Opaque())
    with fabric.rank_zero_first():
        existed = Path("made").exists()
        Path("made").touch()
    reduced = fabric.all_reduce({"int": rank(), "large": torch.full((999,), rank() + 1.0)})
    pair = torch.distributed.new_group([0, 1])
    total = fabric.all_reduce(torch.tensor(1), group=pair, reduce_op="sum")
    return float(own.grad), existed, float(reduced["int"]), float(reduced["large"][7]), int(total)


def test_the_strategys_collectives():
    assert run_workers(2, strategy_collectives) == [(2.0, False, 0.5, 1.5, 2), (20.0, True, 0.5, 1.5, 2)]
