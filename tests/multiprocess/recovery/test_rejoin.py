"""A worker that is replaced takes its state from a live one, and the job goes on as if it had always been there."""

import csv
import os
import signal
from functools import partial
from pathlib import Path

import lightning as L
import mortal
import numpy as np
import psutil
import pytest
import torch
import toy
from harness import on_hosts, outcomes, run_alone, run_workers
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from mortal import RUN, STRATEGIES, Diary, Fate, reports, supervised
from replacements import all_weights
from survivors import assert_each_sample_once, each_front_end, linear
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler
from toy import assert_identical, assert_match

from lightning_distrain import DistrainFabricStrategy
from lightning_distrain.launch import current_job

THREE = {"num_workers": 3, "min_workers": 1}


@each_front_end
@pytest.mark.parametrize(
    "deaths",
    [{0: ("forward", 14)}, {1: ("validation", 1), 2: ("forward", 3)}, {1: ("forward", 3), 0: ("the handover", 2)}],
    ids=["worker 0", "two", "the giver"],
)
@pytest.mark.slow_grid
def test_with_replacements_the_job_equals_one_process_on_the_same_batches(front_end, deaths, tmp_path):
    run_alone(supervised, front_end, THREE | {"lr_scaling": "linear"}, tmp_path, Fate(deaths, pace=0.3))
    diary = Diary(tmp_path)
    assert_match(all_weights(tmp_path, 3), diary.one_process(linear(3)))
    assert_each_sample_once(diary)
    assert min(workers for _, workers, _, _ in diary.steps()) < 3


@each_front_end
@pytest.mark.parametrize("strategy", list(STRATEGIES)[1:])
@pytest.mark.slow_grid
def test_every_strategy_takes_a_replacement_in(front_end, strategy, tmp_path):
    fate = Fate({len(strategy) % 3: ("forward", 13)}, pace=0.3)
    run_alone(supervised, front_end, THREE | STRATEGIES[strategy], tmp_path, fate)
    assert_identical(all_weights(tmp_path, 3))


@each_front_end
@pytest.mark.slow
def test_a_frozen_worker_is_ended_and_replaced(front_end, tmp_path):
    settings = {"num_workers": 2, "min_workers": 1, "lr_scaling": "linear", "recovery": {"heartbeat_timeout": 1.5}}
    run_alone(supervised, front_end, settings, tmp_path, Fate({0: ("forward", 4)}, signal.SIGSTOP, pace=0.3))
    assert_match(all_weights(tmp_path, 2), Diary(tmp_path).one_process(linear(2)))


class Doomed(Fate):
    def arm(self):
        if not mortal.is_original():
            raise OSError("the replacement's disk is gone")
        super().arm()


def with_errors_kept(folder, *args):
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    supervised(*args)


@pytest.mark.slow
def test_a_replacement_that_keeps_crashing_is_given_up_with_its_error(tmp_path):
    settings = THREE | {"recovery": {"max_restarts": 2}}
    run_alone(with_errors_kept, tmp_path, "trainer", settings, tmp_path, Doomed({1: ("forward", 2)}, pace=0.1))
    assert_identical(all_weights(tmp_path, 2))
    errors = (tmp_path / "errors").read_text()
    assert errors.count("OSError: the replacement's disk is gone") == 2
    assert errors.count("is given up: recovery.max_restarts=2") == 1


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.utils.data.Subset(mortal.data(), range(toy.rank(), 50, 2)))


class OwnBatches(BatchSampler):
    pass


def loader_of(kind):
    if kind == "stream":
        return DataLoader(Stream(), 2)
    if kind == "own sampler":
        return DataLoader(mortal.data(), 2, sampler=DistributedSampler(mortal.data(), 3, toy.rank()))
    if kind == "batch sampler":
        return DataLoader(mortal.data(), batch_sampler=OwnBatches(SequentialSampler(range(62)), 2, False))
    return DataLoader(
        mortal.data(), 2, shuffle=True, num_workers=kind == "loader workers", drop_last=kind == "drop_last"
    )


def normalised():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 40), nn.Unflatten(1, (4, 10)), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(40, 2))


class Varied(toy.Module):
    def __init__(self, fate, kind):
        super().__init__(normalised().double(), partial(torch.optim.Adam, lr=0.01))
        self.fate, self.kind = fate, kind

    def train_dataloader(self):
        return loader_of(self.kind)

    def training_step(self, batch):
        self.fate.reach("forward")
        return super().training_step(batch)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=100)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_fit_end(self):
        mortal.report(Diary(self.trainer.default_root_dir), self.net, self.global_rank, self.global_step)


def varied_loop(fabric, folder, fate, kind):
    net = normalised().double()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), lr=0.01))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)
    loader = [mortal.data()[index : index + 2] for index in range(toy.rank(), toy.rank() + 15)]
    loader = loader if kind == "no loader" else fabric.setup_dataloaders(loader_of(kind))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0, "index": 0}
    fabric.strategy.restore(state)
    for epoch in range(state["epoch"], 3):
        state["epoch"], first = epoch, state["index"] * (kind == "no loader")
        for index, batch in enumerate(loader[first:] if first else loader, first):
            state["index"] = index
            fate.reach("forward")
            fabric.backward(toy.loss_of(model, batch))
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            if fabric.strategy.did_update:
                scheduler.step()
        state["index"] = 0
    fabric.strategy.sync_parameters()
    mortal.report(Diary(folder), net, fabric.global_rank, scheduler.last_epoch)


def varied(front_end, kind, settings, folder):
    mortal.as_in_a_notebook()
    settings, fate = THREE | {"gradient_accumulation_steps": 2} | settings, Fate({0: ("forward", 6)}, pace=0.3)
    if front_end == "trainer":
        toy.trainer(settings, max_epochs=3, default_root_dir=folder).fit(Varied(fate, kind))
    else:
        L.Fabric(accelerator="cpu", strategy=toy.DistrainFabricStrategy(settings)).launch(
            varied_loop, folder, fate, kind
        )


KINDS = ["stream", "own sampler", "batch sampler", "loader workers", "drop_last"]


@pytest.mark.parametrize(
    ("front_end", "kind", "settings"),
    [
        *((front_end, kind, {}) for front_end in RUN for kind in KINDS),
        *((front_end, "stream", {"sync_frequency": 2}) for front_end in RUN),
        ("trainer", "drop_last", {"sync_frequency": 2, "local_steps": {"start": 2, "outer_momentum": 0.5}}),
        ("fabric", "no loader", {}),
        ("fabric", "no loader", {"sync_frequency": 2}),
    ],
    ids=str,
)
def test_with_accumulation_buffers_a_scheduler_and_any_loader(front_end, kind, settings, tmp_path):
    run_alone(varied, front_end, kind, settings, tmp_path)
    assert_identical(all_weights(tmp_path, 3))
    assert len({report["seven"] for report in reports(tmp_path)}) == 1


class Bar(TQDMProgressBar):
    def on_train_epoch_end(self, trainer, module):
        self.last = (self.is_enabled, self.train_progress_bar.n, self.train_progress_bar.total)
        super().on_train_epoch_end(trainer, module)


def logged_fit(folder):
    logger, bar = CSVLogger(folder, flush_logs_every_n_steps=1), Bar()
    options = {"logger": logger, "log_every_n_steps": 1, "callbacks": [bar], "enable_progress_bar": True}
    mortal.fit({"min_workers": 2}, folder, Fate({0: ("forward", 26)}), **options)
    return bar.last


def test_the_new_worker_0_goes_on_with_the_log_the_checkpoints_and_the_bar(tmp_path):
    _, bar, other = outcomes(3, logged_fit, tmp_path)
    steps = Diary(tmp_path).steps()
    in_last_epoch = sum(epoch == 2 for epoch, *_ in steps)
    assert (bar, other[0]) == ((True, in_last_epoch, in_last_epoch), False)
    (version,) = (tmp_path / "lightning_logs").iterdir()
    with open(version / "metrics.csv") as table:
        assert [int(row["step"]) for row in csv.DictReader(table) if row["loss_step"]] == list(range(len(steps)))
    assert [path.name for path in (version / "checkpoints").iterdir()] == [f"epoch=2-step={len(steps)}.ckpt"]


def stop_early(folder):
    mortal.as_in_a_notebook()
    callbacks = [EarlyStopping("seven", patience=2)]
    mortal.fit(THREE, folder, Fate({0: ("forward", 14)}, pace=0.3), epochs=20, callbacks=callbacks)


def test_a_replacement_has_the_state_of_the_callbacks(tmp_path):
    run_alone(stop_early, tmp_path)
    assert_identical(all_weights(tmp_path, 3))
    assert Diary(tmp_path).steps()[-1][0] == 2


def two_fits(folder):
    """The launcher here is the test's, which starts worker 1 again."""
    first, second = folder / "first", folder / "second"
    mortal.fit({"min_workers": 1}, first, Fate(), epochs=1)
    if toy.rank() == 1 and not (folder / "died").exists():
        (folder / "died").touch()
        fate = Fate({1: ("forward", 3)})
    else:
        fate = Fate(pace=0.3)
    mortal.fit({"min_workers": 1}, second, fate)
    return current_job.current_job().placement.world_size


def restarting(folder):
    if toy.rank() == 1 and not (child := os.fork()):
        two_fits(folder)
    elif toy.rank() == 1:
        os.waitpid(child, 0)
    return two_fits(folder)


def test_a_worker_that_is_started_again_skips_the_fit_that_is_over(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    assert run_workers(2, restarting, tmp_path, variables=on_hosts(1, 1)) == [2, 2]
    assert_identical(all_weights(tmp_path / "second", 2))


def branching_loop(fabric, folder, fate):
    model, optimizer = fabric.setup(net := toy.network(), mortal.sgd(net.parameters()))
    fabric.strategy.restore({"model": model, "optimizer": optimizer})
    for batch in fabric.setup_dataloaders(DataLoader(mortal.data(), 1)):
        fate.reach("forward")
        fabric.backward(toy.loss_of(model, batch))
        if not mortal.is_original():
            fabric.barrier()
        optimizer.step()
        optimizer.zero_grad()
    mortal.report(Diary(folder), net, fabric.global_rank, 7)


def take_another_branch(folder):
    mortal.as_in_a_notebook()
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    strategy = toy.DistrainFabricStrategy(THREE, recovery={"max_restarts": 1})
    L.Fabric(accelerator="cpu", strategy=strategy).launch(branching_loop, folder, Fate({1: ("forward", 2)}, pace=0.1))


@pytest.mark.slow
def test_a_newcomer_that_takes_another_branch_is_evicted(tmp_path):
    run_alone(take_another_branch, tmp_path)
    assert_identical(all_weights(tmp_path, 2))
    assert "The workers that joined later are evicted" in (tmp_path / "errors").read_text()


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class FineTuned(mortal.Module):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net[3].parameters(), lr=np.float64(0.02))


def fine_tune(folder):
    mortal.as_in_a_notebook()
    module = FineTuned(Fate({0: ("forward", 14)}, pace=0.3), Diary(folder))
    toy.trainer(THREE, max_epochs=3, callbacks=[Unfreezing()]).fit(module, *mortal.loaders())


def test_a_replacement_gets_parameter_groups_that_were_added_and_a_rate_from_numpy(tmp_path):
    run_alone(fine_tune, tmp_path)
    assert_identical(weights := all_weights(tmp_path, 3))
    assert not torch.equal(weights[2]["0.weight"], toy.network()[0].weight)


def stores_of_launcher_and_worker():
    def stores_of(process):
        names = (Path(f"/proc/{process.pid}/task/{each.id}/comm").read_text() for each in process.threads())
        return sum("tcpstore" in name for name in names)

    mortal.as_in_a_notebook()
    fabric = L.Fabric(accelerator="cpu", strategy=DistrainFabricStrategy(num_workers=2, min_workers=1))
    return fabric.launch(lambda _: (stores_of(psutil.Process().parent()), stores_of(psutil.Process())))


def test_a_notebook_forks_its_workers_without_a_stores_thread_whose_lock_they_could_inherit():
    assert run_alone(stores_of_launcher_and_worker) == (0, 1)
