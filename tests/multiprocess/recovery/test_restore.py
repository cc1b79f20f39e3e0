"""``restore(state)`` hands a hand-written loop's own state to workers that join, and through checkpoints."""

import os
import shutil
import signal
from functools import partial

import lightning as L
import mortal
import pytest
import torch
import toy
from coordinated import coordinated
from harness import messages, outcomes, run_alone, run_workers
from mortal import Diary, Fate, reports
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Subset
from toy import assert_match

EPOCHS, DECAY = 3, 0.9


def with_own_state(fabric, folder, fate, where="before"):
    """The rate is halved at the top of each epoch, beside a barrier, and the loader may be set up there too."""
    diary, net = Diary(folder), toy.network()
    model, optimizer = fabric.setup(net, plain := mortal.sgd(net.parameters()))
    average = AveragedModel(toy.network(), multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    make = partial(DataLoader, mortal.data(), mortal.BATCH, shuffle=True)
    loader = fabric.setup_dataloaders(make()) if where != "inside" else None
    state = {"model": model, "optimizer": optimizer, "average": average, "epoch": 0, "step": 0, "losses": []}
    fabric.strategy.restore(state)
    diary.watch(plain, lambda: state["step"])
    for epoch in range(state["epoch"], EPOCHS):
        state["epoch"] = epoch
        fabric.barrier()
        optimizer.param_groups[0]["lr"] /= 2
        for batch in loader or fabric.setup_dataloaders(make()):
            samples = [] if fabric.strategy.is_stand_in_batch else batch[2].tolist()
            diary.write(step=state["step"], epoch=epoch, samples=samples)
            fate.reach("forward")
            optimizer.zero_grad()
            fabric.backward(toy.loss_of(model, batch))
            optimizer.step()
            if where == "without restore" and not fabric.strategy.did_update:
                continue
            average.update_parameters(net)
            state["step"] += 1
        with torch.no_grad():
            state["losses"].append(float(toy.loss_of(net, mortal.data()[:])))
    mortal.report(diary, average.module, fabric.global_rank, state["losses"])


def assert_as_in_one_process(folder, workers):
    net, steps = toy.network(), Diary(folder).steps()
    optimizer, losses = mortal.sgd(net.parameters()), {}
    average = AveragedModel(toy.network(), multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    for epoch, _, samples, _ in steps:
        optimizer.param_groups[0]["lr"] = 0.02 / 2 ** (epoch + 1)
        optimizer.zero_grad()
        toy.loss_of(net, mortal.data()[samples]).backward()
        optimizer.step()
        average.update_parameters(net)
        losses[epoch] = float(toy.loss_of(net, mortal.data()[:]).detach())
    found = reports(folder)
    assert_match([each["weights"] for each in found], toy.weights(average.module))
    assert [each["seven"] for each in found] == [pytest.approx(list(losses.values()))] * workers
    for epoch in range(EPOCHS):
        assert sorted(each for step in steps if step[0] == epoch for each in step[2]) == list(range(mortal.SAMPLES))


def launch(loop, settings, *arguments):
    L.seed_everything(0, verbose=False)
    L.Fabric(accelerator="cpu", strategy=toy.DistrainFabricStrategy(settings)).launch(loop, *arguments)


def supervised(loop, folder, *arguments):
    mortal.as_in_a_notebook()
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    launch(loop, {"num_workers": 2, "min_workers": 1}, folder, *arguments)


@pytest.mark.parametrize("where", ["before", "inside"])
def test_a_replacement_has_the_loops_own_state(where, tmp_path):
    run_alone(supervised, with_own_state, tmp_path, Fate({0: ("forward", 20)}, pace=0.3), where)
    assert_as_in_one_process(tmp_path, 2)


@pytest.mark.parametrize("where", ["before", "inside"])
@pytest.mark.parametrize("step", [16, 20])
def test_a_resume_has_the_loops_own_state(where, step, tmp_path):
    settings = {"min_workers": 2, "recovery": {"resume_folder": tmp_path / "resume"}}
    stopped = outcomes(
        2, launch, with_own_state, settings, tmp_path, Fate({0: ("forward", step)}, signal.SIGTERM), where
    )
    assert [each.message for each in stopped] == ["143"] * 2
    run_workers(2, launch, with_own_state, settings, tmp_path, Fate(), where)
    assert_as_in_one_process(tmp_path, 2)


def split_by_rank(fabric, folder, fate):
    net = toy.network()
    part = Subset(mortal.data(), range(fabric.global_rank, 60, 2))
    model, optimizer = fabric.setup(net, mortal.sgd(net.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(part, 3), use_distributed_sampler=False)
    fabric.strategy.restore(state := {"epoch": 0})
    for epoch in range(state["epoch"], 4):
        state["epoch"], seen = epoch, []
        for batch in loader:
            fate.reach("forward")
            fabric.backward(toy.loss_of(model, batch))
            optimizer.step()
            seen += batch[2].tolist()
    mortal.report(Diary(folder), net, fabric.global_rank, seen)


def test_a_replacement_makes_the_part_of_the_worker_that_it_replaces(tmp_path):
    run_alone(supervised, split_by_rank, tmp_path, Fate({0: ("forward", 3)}, pace=0.3))
    assert sorted(each for report in reports(tmp_path) for each in report["seven"]) == list(range(60))


def without_restore(fabric, folder, fate):
    fabric.strategy.restore = lambda _: False
    with_own_state(fabric, folder, fate, "without restore")


@pytest.mark.slow
def test_a_loop_without_restore_outlives_a_worker_and_takes_no_other(tmp_path):
    run_alone(supervised, without_restore, tmp_path, Fate({0: ("forward", 3)}, pace=0.05))
    assert_as_in_one_process(tmp_path, 1)
    errors = (tmp_path / "errors").read_text()
    assert (errors.count("will not be replaced"), errors.count("does not call restore")) == (1, 1), errors


def test_resume_folder_is_refused_without_restore(tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path}}
    for message in messages(2, launch, without_restore, settings, tmp_path, Fate()):
        assert "add a line such as fabric.strategy.restore(" in message


def test_a_plain_loop_resumes_and_learns_whether_it_did(tmp_path):
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path}}
    assert messages(2, coordinated, settings, stop_at=7) == ["143"] * 2
    for config, is_filled in ((settings, True), ({}, False)):
        weights, facts = zip(*run_workers(2, coordinated, config), strict=True)
        assert_match(weights, toy.one_process(toy.combined(toy.data(), 4)))
        assert facts == ((is_filled, 12),) * 2


def test_an_entry_that_could_not_be_loaded_again_is_refused_at_once():
    for message in messages(2, coordinated, {"min_workers": 1}, extra={"fate": Fate()}):
        assert "restore cannot keep state['fate'], which holds mortal.Fate" in message


def with_a_fetched_checkpoint(folder, source=None):
    """Without a ``source``, it stops with a checkpoint after three steps. That replaces a torn one after the launch."""
    fabric, net = toy.fabric({"min_workers": 1, "recovery": {"resume_folder": folder}}), toy.network()
    if source is not None and fabric.is_global_zero:
        shutil.copy(source, folder / "last.ckpt")
    fabric.barrier()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    loader, state = fabric.setup_dataloaders(DataLoader(toy.data(), 2)), {"step": 0}
    was_filled = fabric.strategy.restore(state)
    for batch in loader:
        state["step"] += 1
        if source is None and state["step"] == 3:
            signal.raise_signal(signal.SIGUSR1)
        optimizer.zero_grad()
        fabric.backward(toy.loss_of(model, batch))
        optimizer.step()
    return was_filled, state["step"], toy.weights(net)


def test_a_checkpoint_that_the_script_fetches_is_resumed_or_refused(tmp_path):
    assert messages(2, with_a_fetched_checkpoint, tmp_path / "first") == ["143"] * 2
    source = tmp_path / "first" / "recovery-step=3.ckpt"
    for name in ("same", "fewer"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "last.ckpt").write_bytes(source.read_bytes()[:100])
    for was_filled, steps, weights in run_workers(2, with_a_fetched_checkpoint, tmp_path / "same", source):
        assert (was_filled, steps) == (True, 6)
        assert_match([weights], toy.one_process(toy.combined(toy.data(), 4, epochs=1)))
    assert "is from a run on 2 workers" in messages(1, with_a_fetched_checkpoint, tmp_path / "fewer", source)[0]


def two_runs_in_turn(folder):
    os.chdir(folder)
    runs = []
    for is_second in (False, True):
        net = toy.network()
        runs.append(toy.set_up("plain", {"min_workers": 1}, net, toy.sgd(net.parameters()), DataLoader(toy.data(), 2)))
        model, optimizer, loader, backward, owner = runs[-1]
        owner.restore({"epoch": 0})
        for index, batch in enumerate(loader):
            optimizer.zero_grad()
            backward(toy.loss_of(model, batch))
            optimizer.step()
            if is_second and index == 1:
                os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_gives_a_checkpoint_of_the_latest_run_alone(tmp_path):
    assert [each.message for each in outcomes(2, two_runs_in_turn, tmp_path)] == ["143"] * 2
    [path] = tmp_path.glob("*.ckpt")
    steps = int(path.stem.partition("=")[2])
    assert_match(torch.load(path)["modules"], toy.one_process(toy.combined(toy.data(), 4, 1)[:steps]))


def after_an_unused_wrapper(folder, stops):
    settings, net = {"min_workers": 1, "recovery": {"resume_folder": folder}}, toy.network()
    toy.DistributedDataParallel(toy.network(), settings)
    model, optimizer, loader, backward, owner = toy.set_up(
        "plain", settings, net, toy.sgd(net.parameters()), DataLoader(toy.data(), 2)
    )
    assert owner.restore({"epoch": 0}) is not stops
    for batch in loader:
        optimizer.zero_grad()
        backward(toy.loss_of(model, batch))
        optimizer.step()
        if stops:
            os.kill(os.getpid(), signal.SIGTERM)
    return toy.weights(net)


def test_a_run_resumes_although_another_wrapper_was_made_before(tmp_path):
    assert [each.message for each in outcomes(2, after_an_unused_wrapper, tmp_path, True)] == ["143"] * 2
    resumed = run_workers(2, after_an_unused_wrapper, tmp_path, False)
    assert_match(resumed, toy.one_process(toy.combined(toy.data(), 4, 1)))
