"""``DistributedTrainer``."""

import copy
import pickle

import pytest
import torch
import toy
from harness import messages, outcomes, run_alone, run_workers
from torch.utils.data import DataLoader

from lightning_distrain import DistributedTrainer


def coordinated(settings):
    net = toy.network()
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()), settings)
    loader = trainer.model.setup_dataloader(DataLoader(toy.data(), 2))
    updated = [trainer.training_step(toy.loss_of(net, batch)) for batch in loader]
    updated += [trainer.training_step(toy.loss_of(trainer.model, batch)) for batch in loader]
    trainer.barrier_sync()
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        toy.loss_of(twin, toy.data(2)[:]).backward() if toy.rank() else None
        assert twin.forward.__self__ is twin
    return toy.weights(net), updated, trainer.get_gpu_count(), trainer.get_profiling_report()


def test_the_coordinator_equals_one_process():
    settings = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.3, "warmup_steps": 3}
    weights, *rest = zip(*run_workers(2, coordinated, settings), strict=True)
    toy.assert_match(weights, toy.one_process(toy.combined(toy.data(), 8), clip=0.3, multiplier=toy.warm_up(3)))
    assert rest == [([False, True] * 6,) * 2, (0, 0), (None, None)]


def skipping_and_evicting():
    net = toy.network()
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()), {"min_workers": 1})
    updated = [trainer.training_step(None if toy.rank() else toy.loss_of(net, toy.data(4)[:]))]
    updated.append(trainer.training_step(toy.loss_of(net, toy.data(4)[:]) * float("nan")))
    trainer.handle_failure(1) if toy.rank() == 0 else None
    trainer.barrier_sync()
    return toy.weights(net), updated, trainer.get_metrics().failures


def test_the_coordinator_skips_batches_and_evicts():
    (weights, updated, failures), evicted = outcomes(2, skipping_and_evicting)
    toy.assert_match([weights], toy.one_process([toy.data(4)[:]]))
    assert (updated, failures, evicted) == ([True, False], 1, None)


def misused(how):
    net = toy.network()
    wrong = {
        "optimizer": net,
        "other": toy.sgd(toy.network().parameters()),
        "lbfgs": torch.optim.LBFGS(net.parameters()),
    }
    trainer = DistributedTrainer(net, wrong.get(how) or toy.sgd(net.parameters()))
    if how == "twice":
        DistributedTrainer(net, toy.sgd(net.parameters()))
    trainer.training_step(net(toy.data(4)[:][0]))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("optimizer", "must be a torch Optimizer"),
        ("other", "none of this module"),
        ("lbfgs", "needs a closure"),
        ("twice", "kept in step already"),
        ("loss", "shape [4, 2]"),
    ],
)
def test_the_coordinator_names_a_mistake(how, message):
    assert message in messages(1, misused, how)[0]


def exported():
    net, inputs = toy.network(), toy.data()[:][0]
    DistributedTrainer(net, toy.sgd(net.parameters())).training_step(toy.loss_of(net, toy.data()[:]))
    exports = [torch.export.export(net, (inputs,)).module()]
    if hasattr(torch.jit, "script"):  # The newest torch has none.
        exports.append(torch.jit.script(copy.deepcopy(net)))
    return [each(inputs).detach() for each in (net, *exports)]


def test_its_module_can_be_exported():
    toy.assert_identical(run_alone(exported))
