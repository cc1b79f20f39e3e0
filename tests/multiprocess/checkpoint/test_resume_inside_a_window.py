"""A checkpoint has the gradients that a hand-written accumulation has left in ``.grad``."""

from contextlib import nullcontext

import lightning as L
import pytest
import torch
import toy
from harness import run_workers
from torch.utils.data import DataLoader

WINDOW, SAMPLES = 3, 28
"""Each epoch has 7 batches, so that one is left over at its end."""


def expected(carries_over, epochs=2):
    """Plain torch, on the combined batches."""
    net, count = toy.network(), 0
    optimizer = toy.sgd(net.parameters())
    for _ in range(epochs):
        if not carries_over:
            optimizer.zero_grad()
            count = 0
        for batch in DataLoader(toy.data(SAMPLES), 4):
            toy.loss_of(net, batch).backward()
            if (count := count + 1) % WINDOW == 0:
                optimizer.step()
                optimizer.zero_grad()
    return toy.weights(net)


def loop(front_end, path, save_at=None, carries_over=False, skips_sync=True, settings=None, batch=2, resumes=False):
    """``save_at`` is a number of batches, or "end" for the first epoch's end."""
    net, loader = toy.network(), DataLoader(toy.data(SAMPLES), batch)
    if front_end == "fabric":
        fabric = toy.fabric(settings)
        model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
        loader, no_sync = fabric.setup_dataloaders(loader), lambda: fabric.no_backward_sync(model)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
    else:
        model, optimizer, loader, *_ = toy.set_up("plain", settings, net, toy.sgd(net.parameters()), loader)
        no_sync = model.no_sync

    def save(*place):
        if front_end == "fabric":
            fabric.save(path, parts | {"place": place})
            return
        state = {"model": model.whole_state_dict(), "ours": model.training_state(), "place": place}
        if toy.rank() == 0:
            torch.save(state, path)

    first = count = 0
    if resumes and front_end == "fabric":
        first, count = fabric.load(path, parts)["place"]
    elif resumes:
        net.load_state_dict((state := torch.load(path))["model"])
        model.load_training_state(state["ours"])
        first, count = state["place"]
    for epoch in range(first, 2):
        if not carries_over:
            optimizer.zero_grad()
        for each in loader:
            count += 1
            is_due = (count if carries_over else count - 7 * epoch) % WINDOW == 0
            with no_sync() if skips_sync and not is_due else nullcontext():
                toy.loss_of(model, each).backward()
            if is_due:
                optimizer.step()
                optimizer.zero_grad()
            if count == save_at:
                save(epoch, count)
        if save_at == "end" and epoch == 0:
            save(1, count)
    if (settings or {}).get("parallelism"):
        return {name: getattr(each, "full_tensor", each.detach)() for name, each in net.state_dict().items()}
    return toy.weights(net)


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
@pytest.mark.parametrize("save_at", [1, 5, 7, "end"])
@pytest.mark.parametrize("carries_over", [False, True])
@pytest.mark.parametrize("skips_sync", [True, False])
def test_the_resume_ends_as_the_uninterrupted_run(front_end, save_at, carries_over, skips_sync, tmp_path):
    options = {"front_end": front_end, "path": tmp_path / "a", "carries_over": carries_over, "skips_sync": skips_sync}
    whole = run_workers(2, loop, save_at=save_at, **options)
    toy.assert_match(whole + run_workers(2, loop, resumes=True, **options), expected(carries_over))


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("skips_sync", [True, False])
def test_on_another_number_of_workers(workers, skips_sync, tmp_path):
    run_workers(2, loop, "fabric", tmp_path / "a", save_at=5, skips_sync=skips_sync)
    resumed = run_workers(workers, loop, "fabric", tmp_path / "a", batch=4 // workers, resumes=True)
    toy.assert_match(resumed, expected(carries_over=False))


SHARDED = {"parallelism": "sharded"}
IN_A_FOLDER = SHARDED | {"model_parallel": {"distributed_checkpoint": True}}


@pytest.mark.parametrize(("before", "after"), [(SHARDED, SHARDED), (IN_A_FOLDER, IN_A_FOLDER), (SHARDED, None)])
def test_a_split_model(before, after, tmp_path):
    run_workers(2, loop, "fabric", tmp_path / "a", save_at=5, settings=before)
    resumed = run_workers(2, loop, "fabric", tmp_path / "a", settings=after, resumes=True)
    toy.assert_match(resumed, expected(carries_over=False))


@pytest.mark.parametrize("settings", [{"gradient_compression": True}, {"sync_frequency": 2}])
def test_with_compression_or_local_steps(settings, tmp_path):
    whole = run_workers(2, loop, "fabric", tmp_path / "a", save_at=5, settings=settings)
    toy.assert_identical(whole + run_workers(2, loop, "fabric", tmp_path / "a", settings=settings, resumes=True))


def test_with_min_workers_what_an_epoch_leaves_over_is_kept(tmp_path):
    options = {"front_end": "plain", "path": tmp_path / "a", "settings": {"min_workers": 1}, "carries_over": True}
    run_workers(2, loop, save_at="end", **options)
    toy.assert_match(run_workers(2, loop, resumes=True, **options), expected(carries_over=True))


def sum_of_an_epoch(path, leaves_loop, resumes):
    """One step on all batches, or a checkpoint after the third."""
    net = toy.network()
    parts = toy.set_up("plain", {"min_workers": 1}, net, toy.sgd(net.parameters()), DataLoader(toy.data(), 2))
    model, optimizer, loader, *_ = parts
    if resumes:
        model.load_training_state(torch.load(path))
    for index, batch in enumerate(loader):
        with model.no_sync():
            toy.loss_of(model, batch).backward()
        if index == 2 and not resumes:
            state = None if leaves_loop else model.training_state()
            break
    if resumes:
        optimizer.step()
    elif (state := state or model.training_state()) and toy.rank() == 0:
        torch.save(state, path)
    return toy.weights(net)


@pytest.mark.parametrize("leaves_loop", [False, True])
def test_with_min_workers_an_owed_batch_does_not_count_twice(leaves_loop, tmp_path):
    run_workers(2, sum_of_an_epoch, tmp_path / "a", leaves_loop, False)
    whole = toy.one_process([toy.data()[:]], loss=lambda *arguments: 6 * toy.loss_of(*arguments))
    toy.assert_match(run_workers(2, sum_of_an_epoch, tmp_path / "a", leaves_loop, True), whole)


class Manual(toy.Module):
    def __init__(self, carries_over):
        super().__init__()
        self.automatic_optimization, self.carries_over = False, carries_over

    def on_train_epoch_start(self):
        if not self.carries_over:
            self.optimizers().zero_grad()

    def training_step(self, batch, index):
        count = index + 1 + 7 * self.current_epoch * self.carries_over
        optimizer, is_due = self.optimizers(), count % WINDOW == 0
        with nullcontext() if is_due else self.trainer.strategy.block_backward_sync():
            self.manual_backward(self.loss(self.net, batch))
        if is_due:
            optimizer.step()
            optimizer.zero_grad()


def fit(path, save_at, carries_over, resumes):
    class Save(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if trainer.current_epoch == 0 and index + 1 == save_at and not resumes:
                trainer.save_checkpoint(path)

        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0 and save_at == "end" and not resumes:
                trainer.save_checkpoint(path)

    trainer, module = toy.trainer(max_epochs=2, callbacks=[Save()]), Manual(carries_over)
    trainer.fit(module, DataLoader(toy.data(SAMPLES), 2), ckpt_path=path if resumes else None)
    return toy.weights(module)


@pytest.mark.parametrize("save_at", [5, 7, "end"])
@pytest.mark.parametrize("carries_over", [False, True])
def test_manual_optimization(save_at, carries_over, tmp_path):
    runs = [run_workers(2, fit, tmp_path / "a", save_at, carries_over, resumes) for resumes in (False, True)]
    toy.assert_match(runs[0] + runs[1], expected(carries_over))


def without_the_loaders_state(path, save_at, skips, resumes):
    """It goes on by skipping the batches that are done, or else at the next epoch."""
    fabric, net = toy.fabric(), toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    loader, state = fabric.setup_dataloaders(DataLoader(toy.data(SAMPLES), 2)), {"model": model, "optimizer": optimizer}
    if resumes:
        fabric.load(path, state)
    for epoch in range(resumes and not skips, 2):
        optimizer.zero_grad()
        for count, batch in enumerate(loader, start=1):
            if resumes and epoch == 0 and count <= save_at:
                continue
            with fabric.no_backward_sync(model, enabled=count % WINDOW != 0):
                toy.loss_of(model, batch).backward()
            if count % WINDOW == 0:
                optimizer.step()
                optimizer.zero_grad()
            if (epoch, count) == (0, save_at):
                fabric.save(path, state)
    return toy.weights(net)


@pytest.mark.parametrize(("save_at", "skips"), [(1, True), (5, True), (7, True), (7, False)])
def test_a_loop_that_finds_its_place_itself(save_at, skips, tmp_path):
    run_workers(2, without_the_loaders_state, tmp_path / "a", save_at, skips, False)
    resumed = run_workers(2, without_the_loaders_state, tmp_path / "a", save_at, skips, True)
    toy.assert_match(resumed, expected(carries_over=False))


def in_two_modules(path, resumes):
    """It loads before the set-up, and one optimizer has both modules."""
    fabric, net = toy.fabric(), toy.network()
    state = {"first": net[:2], "second": net[2:], "optimizer": toy.sgd(net.parameters())}
    if resumes:
        fabric.load(path, state)
    first, optimizer = fabric.setup(state["first"], state["optimizer"])
    second, loader = fabric.setup(state["second"]), fabric.setup_dataloaders(DataLoader(toy.data(SAMPLES), 2))
    for epoch in range(resumes, 2):
        for count, batch in enumerate(loader, start=1 + 7 * epoch):
            toy.loss_of(lambda inputs: second(first(inputs)), batch).backward()
            if count % WINDOW == 0:
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 0:
            fabric.save(path, {"first": first, "second": second, "optimizer": optimizer})
    return toy.weights(net)


def test_a_load_before_two_modules_are_set_up(tmp_path):
    results = [each for resumes in (False, True) for each in run_workers(2, in_two_modules, tmp_path / "a", resumes)]
    toy.assert_match(results, expected(carries_over=True))


def with_leftovers(path, resumes, loads_early):
    """As in a GAN, a second backward pass leaves gradients that the loop clears before its next step."""
    fabric, net = toy.fabric(), toy.network()
    state = {"model": net, "optimizer": toy.sgd(net.parameters())}
    if resumes and loads_early:
        fabric.load(path, state)
    model, optimizer = fabric.setup(*state.values())
    loader, state = fabric.setup_dataloaders(DataLoader(toy.data(SAMPLES), 2)), {"model": model, "optimizer": optimizer}
    if resumes and not loads_early:
        fabric.load(path, state)
    for epoch in range(resumes, 2):
        for index, batch in enumerate(loader):
            optimizer.zero_grad()
            toy.loss_of(model, batch).backward()
            optimizer.step()
            toy.loss_of(model, batch).backward()
            if (epoch, index + 1) == (0, len(loader)):
                fabric.save(path, state)
    return toy.weights(net)


@pytest.mark.parametrize("loads_early", [False, True])
def test_gradients_that_the_loop_clears_stay_cleared(loads_early, tmp_path):
    results = [run_workers(2, with_leftovers, tmp_path / "a", resumes, loads_early)[0] for resumes in (False, True)]
    toy.assert_match(results, toy.one_process([*DataLoader(toy.data(SAMPLES), 4)] * 2))
