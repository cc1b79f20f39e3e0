"""Each patch of another library is applied once, and is undone."""

import sys
from collections import Counter

import pytest
import torch
import toy
from harness import run_workers
from lightning.pytorch.callbacks import LearningRateFinder, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightning_distrain.frontends.lightning.patches import names
from lightning_distrain.launch import current_job

PROCESS_WIDE = [sys, Metric, torch.distributed.ProcessGroup, torch._dynamo.eval_frame.OptimizedModule]
SETTINGS = {
    "default": {},
    "recovery": {"min_workers": 1},
    "asynchronous": {"sync_strategy": "asynchronous"},
    "sharded": {"parallelism": "sharded"},
}


class Module(toy.Module):
    def validation_step(self, batch):
        self.log("loss", toy.loss_of(self.net, batch), sync_dist=True)


def functions_of(owner):
    return {name: each for name, each in vars(owner).items() if callable(each) and name != "save_checkpoint"}


def patches_of_a_fit(settings):
    """Return the names that were patched twice at once, and those that are still patched afterwards."""
    active, twice, owners, replace_method = Counter(), [], {}, names.replace_method

    def counting(owner, name, replacement):
        owners.setdefault(id(owner), (owner, functions_of(owner)))
        twice.extend([name] * active[id(owner), name])
        active[id(owner), name] += 1
        undo = replace_method(owner, name, replacement)
        return lambda: (active.subtract([(id(owner), name)]), undo())

    names.replace_method = counting
    owners |= {id(each): (each, functions_of(each)) for each in PROCESS_WIDE}
    callbacks = [ModelCheckpoint(monitor="loss"), LearningRateMonitor()]
    trainer = toy.trainer(settings, max_epochs=1, callbacks=callbacks, enable_checkpointing=True, logger=CSVLogger("."))
    classes = type(trainer.fit_loop), type(trainer.fit_loop.epoch_loop)
    trainer.fit(Module(), DataLoader(toy.data(), 4), DataLoader(toy.data(), 4))
    assert len(active) > 15
    current_job.end_job()
    assert (type(trainer.fit_loop), type(trainer.fit_loop.epoch_loop)) == classes
    patched = {name for _, name in active} | {name for each in PROCESS_WIDE for name in owners[id(each)][1]}
    left = [
        name
        for owner, before in owners.values()
        for name, each in functions_of(owner).items()
        if name in patched and each is not before.get(name)
    ]
    return twice, left


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_none_is_applied_twice_or_outlasts_the_job(settings):
    assert run_workers(2, patches_of_a_fit, settings) == [([], [])] * 2


class AsksForTheStepsWhileLoading(Module):
    def val_dataloader(self):
        assert self.trainer.estimated_stepping_batches == 3
        return DataLoader(toy.data(), 4)


def fit_with_a_wrapped_loop():
    trainer, calls = toy.trainer(max_epochs=1, num_sanity_val_steps=1), []
    loop, module = trainer.fit_loop.epoch_loop, AsksForTheStepsWhileLoading()
    original = loop.on_run_start
    loop.on_run_start = wrapper = lambda fetcher: (calls.append(1), original(fetcher))
    trainer.fit(module, DataLoader(toy.data(21), 4))
    assert (calls, loop.on_run_start) == ([1], wrapper)
    return toy.weights(module)


def test_the_users_own_wrapper_of_a_loop_and_a_nested_set_up_of_loaders_change_nothing():
    toy.assert_match(run_workers(2, fit_with_a_wrapped_loop), toy.one_process(toy.combined(toy.data(21), 8, 1)))


def claimed_folders(folder):
    callbacks, module = [LearningRateFinder(num_training_steps=3), ModelCheckpoint(folder)], toy.Module()
    module.lr = 0.1
    trainer = toy.trainer({"min_workers": 1}, max_epochs=1, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(module, DataLoader(toy.data(), 4))
    return current_job.current_job().claims.folders


def test_a_trial_run_does_not_hide_the_checkpoints_folder_from_a_divided_job(tmp_path):
    assert run_workers(2, claimed_folders, tmp_path) == [[str(tmp_path)]] * 2
