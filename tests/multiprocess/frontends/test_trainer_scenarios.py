"""The scenarios of Lightning's own docs. Two workers must give what stock Lightning gives in one process."""

import os
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
import toy
from harness import run_alone, run_workers
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader
from toy import data, weights

from lightning_distrain.frontends.lightning import patches

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def workers():
    return int(os.environ.get("WORLD_SIZE", 1))


def loader(size=24):
    return DataLoader(data(size), 4 // workers())


def trainer(**options):
    return L.Trainer(strategy="distrain" if workers() > 1 else "auto", **(toy.QUIET | {"max_epochs": 2} | options))


class Module(toy.Module):
    def validation_step(self, batch):
        self.log("loss", self.loss(self.net, batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])


def fit(module=None, train=None, **options):
    module, run = module or Module(), trainer(**options)
    run.fit(module, train or loader(), loader(8))
    return weights(module), run.global_step


OPTIONS = {
    "fast_dev_run": lambda: {"fast_dev_run": 3},
    "overfit_batches": lambda: {"overfit_batches": 2},
    "limits": lambda: {"limit_train_batches": 0.5, "limit_val_batches": 1, "num_sanity_val_steps": 2},
    "validation_by_step": lambda: {"val_check_interval": 4, "check_val_every_n_epoch": None},
    "validation_by_time": lambda: {"val_check_interval": timedelta(seconds=0.001)},
    "max_time": lambda: {"max_time": timedelta(0)},
    "reloading": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "profiler": lambda: {"profiler": "simple"},
    "torch_profiler": lambda: {"profiler": "pytorch"},
    "barebones": lambda: {"barebones": True},
    "anomaly_detection": lambda: {"detect_anomaly": True, "inference_mode": False},
    "double": lambda: {"precision": "64-true"},
    "clip_by_value": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "early_stopping": lambda: {"max_epochs": 9, "callbacks": callbacks.EarlyStopping("loss", min_delta=9, patience=2)},
    "accumulation_schedule": lambda: {"callbacks": callbacks.GradientAccumulationScheduler({0: 3, 1: 2})},
    "swa": lambda: {"max_epochs": 4, "callbacks": callbacks.StochasticWeightAveraging(0.05, 2, 1)},
    "weight_averaging": lambda: {"callbacks": callbacks.WeightAveraging()},
    "pruning": lambda: {"callbacks": callbacks.ModelPruning("l1_unstructured", amount=0.2)},
    "bars_and_monitors": lambda: {
        "enable_progress_bar": True,
        "enable_model_summary": True,
        "logger": CSVLogger("."),
        "log_every_n_steps": 1,
        "callbacks": [callbacks.DeviceStatsMonitor(), callbacks.LearningRateMonitor(), callbacks.Timer()],
    },
}
SCENARIOS |= {name: lambda options=options: fit(**options()) for name, options in OPTIONS.items()}


@scenario
def data_module():
    class Data(L.LightningDataModule):
        epochs = 0

        def prepare_data(self):
            with open("prepared", "a") as file:
                file.write("once")

        def setup(self, stage):
            self.seen = Path("prepared").read_text()

        def train_dataloader(self):
            self.epochs += 1
            return loader(8 * self.epochs)

        def state_dict(self):
            return {"epochs": self.epochs}

        def load_state_dict(self, state):
            self.epochs = state["epochs"]

    first, source, module = trainer(reload_dataloaders_every_n_epochs=1, limit_val_batches=0), Data(), Module()
    first.fit(Module(), source)
    assert source.seen == "once"
    first.save_checkpoint("a.ckpt")
    trainer(max_epochs=3, limit_val_batches=0).fit(module, Data(), ckpt_path="a.ckpt")
    return weights(module)


@scenario
def fit_twice_then_everything():
    module, run = Module(), trainer()
    run.fit(module, loader(), loader(7))
    run.fit_loop.max_epochs += 1
    run.fit(module, loader(), loader(7))
    results = run.validate(module, loader(7), verbose=False), run.test(module, loader(9), verbose=False)
    return weights(module), [torch.tensor(result[0]["loss"]) for result in results]


@scenario
def best_and_last():
    saver = callbacks.ModelCheckpoint("saved", "{epoch}", monitor="loss", mode="max", save_top_k=2, save_last=True)
    module, run = Module(), trainer(max_epochs=4, enable_checkpointing=True, callbacks=saver)
    run.fit(module, loader(), loader(8))
    best = run.test(dataloaders=loader(8), ckpt_path="best", verbose=False)[0]["loss"]
    run.fit_loop.max_epochs = 5
    run.fit(module, loader(), loader(8), ckpt_path="last")
    run.strategy.barrier()
    return weights(module), torch.tensor(best), [len(name) for name in sorted(os.listdir("saved"))]


@scenario
def checkpoints_by_step_in_the_background():
    saver = callbacks.ModelCheckpoint("step", every_n_train_steps=5, save_top_k=-1, save_weights_only=True)
    run = trainer(enable_checkpointing=True, callbacks=saver, plugins=AsyncCheckpointIO())
    run.fit(Module(), loader(), loader(8))
    run.strategy.barrier()
    return {name: torch.load(f"step/{name}", weights_only=True)["state_dict"] for name in os.listdir("step")}


@scenario
def checkpoints_by_time():
    saver = callbacks.ModelCheckpoint("time", train_time_interval=timedelta(seconds=0.001))
    return fit(enable_checkpointing=True, callbacks=saver), len(os.listdir("time")) > 0


def stop_after(step, hook, ranks):
    def stop(run, *_):
        if run.global_step == step and run.global_rank in ranks:
            run.should_stop = True

    def own_collective(*_):
        if workers() > 1:
            torch.distributed.barrier()

    patches.fit._STOP_PATIENCE_SECONDS = 30 if len(ranks) > 1 else 0.1
    return fit(callbacks=callbacks.LambdaCallback(on_train_batch_start=own_collective, **{hook: stop}), max_epochs=3)


@scenario
def should_stop():
    return stop_after(8, "on_train_batch_end", range(2))


@scenario
def a_hook_ends_the_epoch():
    class Ends(Module):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 3 else None

    return fit(Ends())


@scenario
def learning_rate_finder():
    module, run = Module(), trainer(limit_val_batches=0)
    Tuner(run).lr_find(module, loader(), num_training=20, early_stop_threshold=None, max_lr=0.1, update_attr=False)
    run.fit(module, loader())
    return weights(module)


for mode in ("min_size", "max_size_cycle", "max_size"):

    def combined_loaders(mode=mode):
        def loss(net, batches):
            return sum(toy.loss_of(net, batch) for batch in batches.values() if batch is not None)

        module = toy.Module(loss=loss)
        trainer().fit(module, CombinedLoader({"long": loader(), "short": loader(12)}, mode))
        return weights(module)

    SCENARIOS[f"combined_{mode}"] = combined_loaders


@scenario
def step_takes_the_iterator():
    class Draws(toy.Module):
        def training_step(self, dataloader_iter):
            return sum(self.loss(self.net, next(dataloader_iter)[0]) for _ in range(2))

    module = Draws()
    trainer().fit(module, loader())
    return weights(module)


@scenario
def metrics_and_rank_zero_logging():
    class Logs(Module):
        def __init__(self):
            super().__init__()
            self.errors = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()])
            self.outputs = []

        def validation_step(self, batch):
            self.errors.update(self.net(batch[0]).float(), batch[1].float())
            self.log_dict(self.errors)
            self.outputs.append(batch[1])

        def on_validation_epoch_end(self):
            everything = self.all_gather(torch.cat(self.outputs))
            self.outputs.clear()
            if self.trainer.is_global_zero:
                self.log("total", everything.sum(), rank_zero_only=True)

    run = trainer()
    run.fit(Logs(), loader(), loader(7))
    return run.strategy.broadcast({name: value.float() for name, value in run.callback_metrics.items()})


@scenario
def prediction_writer():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, run, module, predictions, indices):
            flat = [index for batch in indices[0] for index in batch]
            torch.save(dict(zip(flat, torch.cat(predictions), strict=True)), f"{run.global_rank}.pt")

    run = trainer(callbacks=Writer("epoch"))
    run.predict(Module(), loader(7), return_predictions=False)
    run.strategy.barrier()
    return dict(sorted(pair for rank in range(workers()) for pair in torch.load(f"{rank}.pt").items()))


@scenario
def layers_made_late():
    class Late(Module):
        def configure_model(self):
            self.net = toy.network()

    return fit(Late(torch.nn.Identity()))


@scenario
def own_optimizer_step_and_gradient_hooks():
    class Hooks(Module):
        norms = ()

        def on_before_optimizer_step(self, optimizer):
            self.norms += (L.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"],)

        def optimizer_step(self, epoch, index, optimizer, closure):
            for group in optimizer.param_groups:
                group["lr"] = 0.1 * min(1, (self.global_step + 1) / 5)
            optimizer.step(closure=closure)

    module = Hooks()
    return fit(module), module.norms


@scenario
def sharded_optimizer_state():
    def optimizer(parameters):
        if workers() == 1:
            return toy.sgd(parameters)
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1, momentum=0.9)

    first, module = trainer(max_epochs=1), Module(optimizer=optimizer)
    first.fit(Module(optimizer=optimizer), loader(), loader(8))
    first.save_checkpoint("a.ckpt")
    trainer().fit(module, loader(), loader(8), ckpt_path="a.ckpt")
    return weights(module)


class FromYaml(Module):
    def __init__(self):
        super().__init__()


@scenario
def command_line_yaml():
    strategy = (
        "{class_path: lightning_distrain.DistrainStrategy, init_args: {max_grad_norm: 3e-1, config: {backend: CPU}}}"
    )
    clipping = f"strategy: {strategy}" if workers() > 1 else "gradient_clip_val: 0.3"
    Path(f"{toy.rank()}.yaml").write_text(f"trainer:\n  {clipping}\n  max_epochs: 2\n  accelerator: cpu\n")
    cli = LightningCLI(FromYaml, args=["--config", f"{toy.rank()}.yaml"], run=False)
    cli.trainer.fit(cli.model, loader(), loader(8))
    return weights(cli.model)


def play(name):
    return SCENARIOS[name]()


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_workers_do_what_one_process_does(name):
    toy.assert_match(run_workers(2, play, name), run_alone(play, name), 1e-6)


@pytest.mark.parametrize(
    ("hook", "step"),
    [
        ("on_train_start", 0),
        ("on_train_batch_end", 2),
        ("on_validation_end", 6),
        ("on_train_epoch_end", 6),
        ("on_train_epoch_start", 6),
    ],
)
@pytest.mark.slow
def test_should_stop_on_one_worker_stops_all_a_step_later(hook, step):
    expected = toy.one_process(toy.combined(data(), 4)[: step + 1])
    toy.assert_match(run_workers(2, stop_after, step, hook, [1]), (expected, step + 1))


@pytest.mark.slow
def test_should_stop_on_one_worker_after_the_last_step():
    expected = toy.one_process(toy.combined(data(), 4, epochs=3))
    toy.assert_match(run_workers(2, stop_after, 18, "on_train_epoch_end", [1]), (expected, 18))
