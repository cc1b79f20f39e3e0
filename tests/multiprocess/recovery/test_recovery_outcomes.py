"""What a job keeps through a loss, a signal and a restart, and whom it refuses."""

import os
import shutil
import signal
import time
from pathlib import Path

import mortal
import pytest
import torch
import toy
from harness import on_hosts, outcomes, run_alone, run_workers
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from mortal import RUN, Diary, Fate, reports
from survivors import assert_each_sample_once, each_front_end
from torch.utils.data import DataLoader, TensorDataset
from toy import assert_match, data, rank

from lightning_distrain.membership.elastic.job import ElasticJob


class Scored(toy.Module):
    def __init__(self, fate):
        super().__init__()
        self.fate = fate

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.fate.reach("validation")
        self.log("total", batch.sum(), reduce_fx="sum", sync_dist=True)


def evaluated(front_end, fate):
    """The sums of the samples of two loaders."""
    fate.arm()
    loaders = [DataLoader(torch.arange(size).float(), 2) for size in (29, 11)]
    if front_end == "trainer":
        results = toy.trainer({"min_workers": 1}).validate(Scored(fate), loaders, verbose=False)
        return [total for each in results for total in each.values()]
    launched, totals = toy.fabric({"min_workers": 1}), []
    for loader in launched.setup_dataloaders(*loaders):
        total = torch.zeros(())
        for batch in loader:
            fate.reach("validation")
            total += batch.sum()
        totals.append(float(launched.all_reduce(total, reduce_op="sum")))
    return totals


@each_front_end
@pytest.mark.parametrize(
    "deaths",
    [{1: ("validation", 3)}, {0: ("validation", 6)}, {0: ("validation", 2), 2: ("validation", 7)}],
    ids=["first loader", "second loader", "while taking over"],
)
def test_an_evaluation_has_every_sample_despite_a_loss(front_end, deaths):
    results = outcomes(3, evaluated, front_end, Fate(deaths))
    assert results == [None if worker in deaths else [sum(range(29)), sum(range(11))] for worker in range(3)]


def test_a_loss_in_the_reduction_of_an_evaluation_leaves_no_sample_out():
    results = outcomes(3, evaluated, "trainer", Fate({1: ("the reduction of the epoch's", 1)}))
    assert results[0] == results[2] == [sum(range(29)), sum(range(11))]


class SlowValidation(toy.Module):
    def __init__(self, signalled):
        super().__init__()
        self.signalled, self.validated = signalled, 0

    def validation_step(self, batch):
        self.validated += 1
        if self.signalled is not None:
            time.sleep(0.2)
            if rank() == self.signalled and self.validated == 2:
                mortal.die(signal.SIGTERM)
        self.log("loss", toy.loss_of(self.net, batch), sync_dist=True)


def fit_with_a_signal(settings, folder, signalled=None, resume=None):
    module, keep = SlowValidation(signalled), ModelCheckpoint(folder, monitor="loss")
    trainer = toy.trainer(
        settings, max_epochs=2, enable_checkpointing=True, callbacks=[EMAWeightAveraging(decay=0.7), keep]
    )
    try:
        trainer.fit(
            module,
            DataLoader(data(), 2),
            DataLoader(TensorDataset(*(each.repeat(4, 1) for each in data().tensors))),
            ckpt_path=resume,
        )
    except SystemExit as stop:
        return stop.code, module.validated
    return toy.weights(module), float(keep.best_model_score)


@pytest.mark.parametrize("settings", [{}, {"min_workers": 2}, {"sync_frequency": 4}])
def test_sigterm_in_validation_gives_a_checkpoint_that_resumes_exactly(settings, tmp_path):
    for status, validated in run_workers(2, fit_with_a_signal, settings, tmp_path / "cut", signalled=1):
        assert (status, validated < 48) == (143, True)
    assert os.listdir(tmp_path / "cut") == ["interrupted.ckpt"]
    resumed = run_workers(
        2, fit_with_a_signal, settings, tmp_path / "cut", resume=tmp_path / "cut" / "interrupted.ckpt"
    )
    assert_match(resumed, run_workers(2, fit_with_a_signal, settings, tmp_path / "whole")[0], 0)


class LateSignal(SlowValidation):
    """Worker 0 has finished its share by then."""

    def validation_step(self, batch):
        self.validated += 1
        time.sleep(0.2 * rank() * (self.signalled is not None))
        if (rank(), self.validated) == (self.signalled, 3):
            mortal.die(signal.SIGTERM)
        self.log("loss", 1.0, on_step=False, on_epoch=True)


def fit_with_a_late_signal(folder, signalled):
    module, settings = LateSignal(signalled), {"min_workers": 2, "recovery": {"resume_folder": folder}}
    toy.trainer(settings, max_epochs=2).fit(module, DataLoader(data(), 2), DataLoader(data(), 2))
    return toy.weights(module), module.validated


def test_a_worker_that_had_finished_its_share_repeats_the_validation_too(tmp_path):
    assert [each.message for each in outcomes(2, fit_with_a_late_signal, tmp_path, 1)] == ["143"] * 2
    assert_match(run_workers(2, fit_with_a_late_signal, tmp_path, None), (toy.one_process(toy.combined(data(), 4)), 12))


class SignalledTwice(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "forward"
        for _ in range(2 * (place == "forward" and self._count == 5)):
            mortal.die(signal.SIGTERM)
            time.sleep(0.05)


@each_front_end
def test_a_second_sigterm_does_not_cost_the_checkpoint(front_end, tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path / "resume"}}
    assert [each.message for each in outcomes(2, RUN[front_end], settings, tmp_path, SignalledTwice())] == ["143"] * 2
    run_workers(2, RUN[front_end], settings, tmp_path, Fate())
    assert_each_sample_once(Diary(tmp_path))


def with_own_folders(front_end, folder, fate):
    settings = {"min_workers": 2, "recovery": {"resume_folder": folder / f"host{rank()}"}}
    RUN[front_end](settings, folder, fate)


@each_front_end
@pytest.mark.slow
def test_the_host_that_is_furthest_on_hands_its_checkpoint_over(front_end, tmp_path):
    """Each run loses another host, so the newer checkpoint is only on the second. The older has the later time."""
    outcomes(2, with_own_folders, front_end, tmp_path, Fate({1: ("forward", 3)}), variables=on_hosts(1, 1))
    outcomes(2, with_own_folders, front_end, tmp_path, Fate({0: ("forward", 20)}), variables=on_hosts(1, 1))
    for path in (tmp_path / "host0").iterdir():
        shutil.copy(path, tmp_path / "host1" / "copied.ckpt")
    before = Diary(tmp_path).samples_drawn()
    run_workers(2, with_own_folders, front_end, tmp_path, Fate(), variables=on_hosts(1, 1))
    assert Diary(tmp_path).samples_drawn() - before < 2 * mortal.SAMPLES
    assert_match(
        [each["weights"] for each in reports(tmp_path)],
        Diary(tmp_path).one_process(lambda step, _: mortal.schedule(step)),
    )
    assert_each_sample_once(Diary(tmp_path))


class CutOffInTheSecondEpoch(toy.Module):
    def on_train_epoch_start(self):
        ElasticJob.may_write = self.current_epoch == 0


def with_a_skipped_save():
    keep = ModelCheckpoint("kept", "{epoch}", save_last=True)
    trainer = toy.trainer({"min_workers": 1}, max_epochs=2, enable_checkpointing=True, callbacks=[keep])
    trainer.fit(CutOffInTheSecondEpoch(), DataLoader(data(), 2))
    return Path(keep.best_model_path).name, sorted(os.listdir("kept"))


def test_a_save_that_was_skipped_does_not_replace_the_last_file():
    assert run_workers(2, with_a_skipped_save) == [("epoch=0.ckpt", ["epoch=0.ckpt", "last.ckpt"])] * 2


class Named(mortal.Module):
    def __init__(self, fate, diary):
        super().__init__(fate, diary)
        self.save_hyperparameters({"experiment": "first"})

    def setup(self, stage):
        super().setup(stage)
        if not mortal.is_original() and os.environ["OTHER"] == "hyperparameter":
            self.hparams.experiment = "second"

    def train_dataloader(self):
        return DataLoader(own_data(), mortal.BATCH, shuffle=True)


def own_data():
    inputs, *rest = mortal.data().tensors
    other = None if mortal.is_original() else os.environ["OTHER"]
    return TensorDataset(
        *(each[: 50 if other == "length" else None] for each in (inputs + (other == "content"), *rest))
    )


def with_a_foreign_replacement(front_end, other, folder):
    mortal.as_in_a_notebook()
    os.environ["OTHER"] = other
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    settings, fate = {"num_workers": 2, "min_workers": 1}, Fate({1: ("forward", 3)}, pace=0.05)
    if front_end == "trainer":
        toy.trainer(settings, max_epochs=mortal.EPOCHS, limit_val_batches=0).fit(Named(fate, Diary(folder)))
    else:
        mortal.loaders = lambda: (DataLoader(own_data(), mortal.BATCH, shuffle=True), DataLoader(mortal.data(), 7))
        mortal.loop(settings, folder, fate)


@pytest.mark.parametrize(
    ("front_end", "other", "named"),
    [
        ("trainer", "hyperparameter", "the hyperparameter experiment = 'second', and the running job has 'first'"),
        *((front_end, "length", "of length 50, and the running job has 62") for front_end in RUN),
        *((front_end, "content", "with the checksum") for front_end in RUN),
    ],
)
@pytest.mark.slow
def test_a_worker_of_another_experiment_is_refused_alone_and_once(front_end, other, named, tmp_path):
    run_alone(with_a_foreign_replacement, front_end, other, tmp_path)
    errors, diary = (tmp_path / "errors").read_text(), Diary(tmp_path)
    assert (errors.count("cannot join"), named in errors) == (1, True), errors
    assert_match(
        [each["weights"] for each in reports(tmp_path)], diary.one_process(lambda step, _: mortal.schedule(step))
    )
    assert_each_sample_once(diary)
