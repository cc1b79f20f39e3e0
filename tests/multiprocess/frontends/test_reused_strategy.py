"""One strategy object serves several Trainers or Fabrics, and survives in a model that is copied."""

import copy
import importlib
import pickle
import sys

import lightning as L
import pytest
import torch
import toy
from harness import run_alone, run_workers
from torch.utils.data import DataLoader

from lightning_distrain import DistrainFabricStrategy, DistrainStrategy

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
COPIES = {"same": lambda each: each, "deepcopy": copy.deepcopy, "pickle": lambda each: pickle.loads(pickle.dumps(each))}


class Forecaster:
    """Keeps its Trainer's arguments, makes a Trainer for each fit, and keeps the one that predicts."""

    def __init__(self, **trainer_kwargs):
        super().__init__()
        self.net, self.trainer_kwargs = toy.network(), toy.QUIET | trainer_kwargs

    def new_trainer(self, **options):
        return importlib.import_module(self.package).Trainer(**(self.trainer_kwargs | options))

    def fit(self, **options):
        trainer = self.new_trainer(max_epochs=1, **options)
        trainer.fit(self, DataLoader(toy.data(), 2))
        return trainer

    def predict(self, **options):
        if "predictor" not in vars(self):
            self.predictor = self.new_trainer(use_distributed_sampler=False, **options)
        return torch.cat(self.predictor.predict(self, DataLoader(toy.data(), 2)))

    def training_step(self, batch):
        return toy.loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("loss", toy.loss_of(self.net, batch), sync_dist=True)

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return toy.sgd(self.parameters())


def forecaster(package, **trainer_kwargs):
    """The class is made in the worker, as importing ``pytorch_lightning`` takes over ``lightning``'s loggers."""
    bases = Forecaster, importlib.import_module(package).LightningModule
    globals()["Model"] = kind = type("Model", bases, {"package": package, "__module__": __name__})
    return kind(**trainer_kwargs)


def after_fits(*sizes, **options):
    net = toy.network()
    for size in sizes:
        toy.one_process(toy.combined(toy.data(), size, 1), net, **options)
    return net


def fit_predict_and_fit(package, way):
    model = COPIES[way](forecaster(package, strategy=DistrainStrategy(max_grad_norm=0.1), devices=2))
    model.fit()
    first = (model := COPIES[way](model)).predict()
    steps = model.trainer_kwargs["strategy"].get_metrics().steps
    (model := COPIES[way](model)).fit()
    loss = model.new_trainer().validate(model, DataLoader(toy.data(), 2), verbose=False)[0]["loss"]
    return first, steps, model.predict(), loss


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("package", PACKAGES)
def test_a_model_that_keeps_its_trainers_arguments(package, way):
    inputs, once, twice = toy.data()[:][0], after_fits(4, clip=0.1), after_fits(4, 4, clip=0.1)
    for first, steps, second, loss in run_workers(2, fit_predict_and_fit, package, way):
        torch.testing.assert_close([first, second], [once(inputs), twice(inputs)], rtol=1e-6, atol=1e-6)
        assert (steps, loss) == (6, pytest.approx(toy.loss_of(twice, toy.data()[:]).item()))


def back_to_the_first(package):
    strategy = DistrainStrategy()
    model, other = (forecaster(package, strategy=strategy) for _ in range(2))
    first = model.fit(precision="64-true")
    assert first.strategy is strategy
    second = other.fit(precision="bf16-mixed", limit_train_batches=2)
    steps = [each.get_metrics().steps for each in (strategy, first.strategy, second.strategy)]
    assert (first.precision, second.precision) == ("64-true", "bf16-mixed")
    assert (first.lightning_module, second.lightning_module) == (model, other)
    first.save_checkpoint("first.ckpt")
    first.fit_loop.max_epochs = 2
    first.fit(model, DataLoader(toy.data(), 2), ckpt_path="first.ckpt")
    return steps, strategy.job_step, toy.weights(model)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_first_trainer_keeps_its_own_model_precision_and_state(package):
    steps, job_steps, weights = zip(*run_workers(2, back_to_the_first, package), strict=True)
    assert (steps, job_steps) == (([2, 6, 2],) * 2, (12, 12))
    toy.assert_match(weights, toy.one_process(toy.combined(toy.data(), 4, 2)))


def in_a_notebook(package):
    sys.ps1 = ">>> "
    model = forecaster(package, strategy=(strategy := DistrainStrategy()))
    for devices in (2, 3):
        model.fit(devices=devices)
    return model.predict(devices=1), strategy.get_metrics().steps


@pytest.mark.parametrize("package", PACKAGES)
def test_each_trainer_has_its_own_devices(package):
    predicted, steps = run_alone(in_a_notebook, package)
    torch.testing.assert_close(predicted, after_fits(4, 6)(toy.data()[:][0]))
    assert steps == 4


def weigh_through_the_users_object():
    strategy, net = DistrainStrategy(), toy.network()

    def loss(model, batch):
        strategy.set_batch_weight(strategy.broadcast(toy.rank()) + 1 - toy.rank())
        return toy.loss_of(model, batch)

    L.Trainer(strategy=strategy, **toy.QUIET)
    trainer = L.Trainer(strategy=strategy, max_epochs=1, **toy.QUIET)
    trainer.fit(toy.Module(net, loss=loss), DataLoader(toy.data()))
    return toy.weights(net)


def test_the_users_object_acts_on_the_running_fit():
    batches = [toy.data()[index : index + 1] for index in range(0, 24, 2)]
    toy.assert_match(run_workers(2, weigh_through_the_users_object), toy.one_process(batches))


def plugins_of_two_trainers():
    strategy = DistrainStrategy()
    strategy.checkpoint_io = own = L.pytorch.plugins.TorchCheckpointIO()
    strategy.enable_profiling()
    with pytest.raises(ValueError, match="num_nodes"):
        L.Trainer(strategy=strategy, num_nodes=0, **toy.QUIET)
    trainers = [L.Trainer(strategy=strategy, **toy.QUIET) for _ in range(2)]
    trainers.append(L.Trainer(strategy=L.Trainer(strategy="distrain", **toy.QUIET).strategy, **toy.QUIET))
    return [(each.strategy.checkpoint_io is own, each.strategy.get_profiling_report() is not None) for each in trainers]


def test_what_the_user_set_on_the_object_reaches_every_trainer():
    assert run_alone(plugins_of_two_trainers) == [(True, True), (True, True), (False, False)]


def two_fabrics_in_turn():
    strategy, jobs = DistrainFabricStrategy(), []
    for precision, dtype in (("64-true", torch.float64), ("32-true", torch.float32)):
        fabric, net = L.Fabric(accelerator="cpu", strategy=strategy, precision=precision), toy.network(dtype)
        fabric.launch()
        loader = fabric.setup_dataloaders(DataLoader(toy.data(dtype=dtype), 2))
        jobs.append((fabric, net, *fabric.setup(net, toy.sgd(net.parameters())), loader))
    for fabric, _, model, optimizer, loader in (jobs[0], jobs[1], jobs[0]):
        for batch in loader:
            optimizer.zero_grad()
            outputs = model(batch[0]).to(batch[1].dtype)  # Fabric returns the default dtype.
            fabric.backward(torch.nn.functional.mse_loss(outputs, batch[1]))
            optimizer.step()
    assert [each.job_step for each in (jobs[0][0].strategy, jobs[1][0].strategy, strategy)] == [12, 6, 6]
    assert L.Fabric(strategy=pickle.loads(pickle.dumps(strategy))).strategy.config == strategy.config
    return [toy.weights(job[1]) for job in jobs]


def test_two_fabrics():
    first, second = zip(*run_workers(2, two_fabrics_in_turn), strict=True)
    toy.assert_match(first, toy.one_process(toy.combined(toy.data(), 4, 2)), 1e-6)
    expected = toy.one_process(toy.combined(toy.data(dtype=torch.float32), 4, 1), toy.network(torch.float32))
    toy.assert_match(second, expected, 1e-5)
