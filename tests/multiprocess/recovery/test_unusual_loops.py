"""Hand-written loops of other shapes keep their result through a loss, a signal and an error."""

import copy
import itertools
import signal

import lightning as L
import mortal
import numpy as np
import planned
import pytest
import torch
import toy
from coordinated import coordinated
from harness import messages, outcomes, run_workers
from mortal import Fate
from torch.utils.data import DataLoader


def resumable(folder):
    return {"min_workers": 1, "recovery": {"resume_folder": folder / "resume"}}


def run(body, settings, fate):
    """Returns the weights, the scheduler's steps, and whatever the body returns."""

    def launched(fabric):
        model, optimizer = fabric.setup(net := toy.network(), toy.sgd(net.parameters()))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

        def step(batch):
            fate.reach("forward")
            optimizer.zero_grad()
            fabric.backward(toy.loss_of(model, batch))
            optimizer.step()
            fate.reach("stepped")
            scheduler.step()

        own = body(fabric, net, {"scheduler": scheduler}, step)
        return toy.weights(net), scheduler.last_epoch, own

    return L.Fabric(accelerator="cpu", strategy=toy.DistrainFabricStrategy(settings)).launch(launched)


def expected(batches):
    return toy.one_process(batches, multiplier=lambda step: 0.9**step), len(batches)


def two_loaders(fabric, net, state, step):
    """Its evaluation leaves gradients and the training mode on, and follows a checkpoint of the user's."""
    *loaders, validation = fabric.setup_dataloaders(*(DataLoader(toy.data(size), 2) for size in (12, 16, 8)))
    fabric.strategy.restore(state := state | {"epoch": 0})
    for epoch in range(state["epoch"], 2):
        state["epoch"] = epoch
        for batch in itertools.chain(*loaders):
            step(batch)
        fabric.save("own.pt", {"optimizer": state["scheduler"].optimizer})
        for _ in validation:
            pass


class Raising(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "stepped"
        if self._count == 9:
            raise ZeroDivisionError


@pytest.mark.parametrize(
    "fate",
    [Fate({0: ("forward", 5)}, signal.SIGUSR1), Fate(dict.fromkeys([0, 1], ("forward", 9))), Raising()],
    ids=["signal in the second loader", "all killed after the evaluation", "error before the scheduler"],
)
def test_a_loop_over_two_loaders_resumes_exactly(fate, tmp_path):
    outcomes(2, run, two_loaders, resumable(tmp_path), fate)
    assert list((tmp_path / "resume").iterdir())
    found = [each[:2] for each in run_workers(2, run, two_loaders, resumable(tmp_path), Fate())]
    toy.assert_match(found, expected([*toy.combined(toy.data(12), 4, 1), *toy.combined(toy.data(16), 4, 1)] * 2))


@pytest.mark.parametrize("how", [signal.SIGUSR1, "error"], ids=str)
def test_a_stop_inside_the_loops_own_accumulation_window_loses_no_batch(how, tmp_path):
    arguments = resumable(tmp_path), "indexed", tmp_path
    messages(3, stopped_in_a_window, how, *arguments)
    run_workers(3, planned.loop, *arguments, Fate(), window=2, style="sync", max_steps=3)
    toy.assert_match(planned.ends(tmp_path), planned.one_process(2, 3))


def stopped_in_a_window(how, *arguments):
    fate = RaisingInForward() if how == "error" else Fate({0: ("forward", 3)}, how)
    planned.loop(*arguments, fate, window=2, style="sync", max_steps=3)


class RaisingInForward(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "forward"
        if self._count == 4:
            raise ZeroDivisionError


def with_an_average_that_is_set_up(fabric, net, state, step):
    average = fabric.setup_module(copy.deepcopy(net).requires_grad_(False))
    loader = fabric.setup_dataloaders(DataLoader(toy.data(), 2))
    fabric.strategy.restore(state := state | {"average": average, "decay": 1.0, "nested": {"steps": 0}, "history": []})
    for batch in loader:
        step(batch)
        state["decay"] *= 0.9
        state["nested"]["steps"] += 1
        state["history"].append(state["decay"])
        for own, trained in zip(average.parameters(), net.parameters(), strict=True):
            own.data.lerp_(trained.data, state["decay"])
    return list(average.parameters())[-1].data, state["decay"], state["nested"], state["history"]


def test_floats_and_untrained_modules_move_once_in_a_step():
    calm, _ = run_workers(2, run, with_an_average_that_is_set_up, {"min_workers": 1}, Fate())
    survivor, _ = outcomes(2, run, with_an_average_that_is_set_up, {"min_workers": 1}, Fate({1: ("forward", 3)}))
    toy.assert_match([survivor], calm)


def counted(by_range):
    def body(fabric, net, state, step):
        loader = fabric.setup_dataloaders(DataLoader(toy.data(), 2))
        fabric.strategy.restore(state := state | {"step": 0})
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for number in range(state["step"], 10) if by_range else ():
            state["step"] = number
            step(next(batches))
        while not by_range and state["step"] < 10:
            step(next(batches))
            state["step"] += 1

    return run(body, {"min_workers": 1}, Fate({1: ("forward", 4)}))


def test_a_loop_that_ends_by_its_count_of_steps_keeps_its_schedule():
    toy.assert_match([outcomes(2, counted, False)[0][:2]], expected(toy.combined(toy.data(), 4)[:10]))
    # Only the step in which the loss is found is held.
    assert outcomes(2, counted, True)[0][1] == 9


class Editing(toy.Module):
    def on_train_batch_start(self, batch, batch_idx):
        if (toy.rank(), self.global_step) == (1, 2):
            mortal.die()
        batch[0] = batch[0] * 0.5


def fit_with_edits():
    toy.trainer({"min_workers": 1}, max_epochs=2).fit(module := Editing(), DataLoader(toy.data(), 2))
    return toy.weights(module)


def test_a_hook_that_edits_batches_also_edits_those_taken_over():
    edited = [(inputs * 0.5, targets) for inputs, targets in toy.combined(toy.data(), 4)]
    toy.assert_match(outcomes(2, fit_with_edits)[:1], toy.one_process(edited))


def test_an_array_that_could_not_be_loaded_again_is_refused_at_once():
    for message in messages(2, coordinated, {"min_workers": 1}, extra={"counts": np.zeros(3)}):
        assert "restore cannot keep state['counts']" in message
