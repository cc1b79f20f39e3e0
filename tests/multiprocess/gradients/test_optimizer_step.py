"""Rates, clipping and skipped steps, with schedulers, unusual optimizers and mixed precision."""

import logging
from functools import partial

import lightning as L
import pytest
import torch
import toy
from harness import messages, run_workers
from lightning.fabric.plugins import MixedPrecision as FabricMixedPrecision
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset
from toy import FRONT_ENDS, assert_identical, assert_match, combined, data, one_process, rank, train

from lightning_distrain import DistributedDataParallel

SCHEDULERS = {
    "step": (partial(lr_scheduler.StepLR, step_size=1, gamma=0.5), "epoch"),
    "one_cycle": (partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12), "step"),
    "plateau": (partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0), "epoch"),
}
RATE_SETTINGS = {"lr_scaling": "linear", "warmup_steps": 5}


class RecordingSGD(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.applied = []

    def step(self, closure=None):
        loss = closure() if closure else None
        self.applied.append(self.param_groups[0]["lr"])
        super().step()
        return loss


class Scheduled(toy.Module):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler = scheduler

    def on_train_epoch_end(self):
        # Unsynchronised: it improves on worker 0, and on average it gets worse.
        self.log("score", float(self.current_epoch * (-1, 3)[rank()]))

    def configure_optimizers(self):
        make, interval = SCHEDULERS[self.scheduler]
        self.optimizer = RecordingSGD(self.parameters())
        schedule = {"scheduler": make(self.optimizer), "interval": interval, "monitor": "score"}
        return {"optimizer": self.optimizer, "lr_scheduler": schedule}


def expected_rates(scheduler):
    make, interval = SCHEDULERS[scheduler]
    optimizer = RecordingSGD([nn.Parameter(torch.zeros(1))])
    schedule = make(optimizer)
    for step in range(12):
        optimizer.step()
        if interval == "step" or step % 3 == 2:
            schedule.step(*[step] * (scheduler == "plateau"))
    return [rate * toy.warm_up(5, 2)(step) for step, rate in enumerate(optimizer.applied)]


def fit_scheduled(scheduler, stop_after):
    applied, monitored, path = [], [], None
    for epochs in [stop_after, 4] if stop_after else [4]:
        module, monitor = Scheduled(scheduler), LearningRateMonitor("step")
        checkpoint = L.pytorch.callbacks.ModelCheckpoint(".")
        options = {"logger": CSVLogger("."), "log_every_n_steps": 1, "enable_checkpointing": True}
        trainer = toy.trainer(RATE_SETTINGS, max_epochs=epochs, callbacks=[monitor, checkpoint], **options)
        trainer.fit(module, DataLoader(data(), 4), ckpt_path=path)
        trainer.save_checkpoint(path := "stop.ckpt")
        applied += module.optimizer.applied
        monitored += monitor.lrs["lr-RecordingSGD"]
    return applied, monitored


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("stop_after", [None, 1, 3])
def test_the_applied_rate_is_the_schedulers_times_ours_once_and_the_monitor_shows_it(scheduler, stop_after):
    for applied, monitored in run_workers(2, fit_scheduled, scheduler, stop_after):
        assert applied == pytest.approx(expected_rates(scheduler))
        assert monitored == applied


def hand_stepped(front_end, scheduler, scheduler_first):
    make, interval = SCHEDULERS[scheduler]
    net = toy.network()
    raw = RecordingSGD(net.parameters())
    schedule = make(raw) if scheduler_first else None
    settings = RATE_SETTINGS | {"gradient_accumulation_steps": 2}
    model, optimizer, loader, backward, owner = toy.set_up(front_end, settings, net, raw, DataLoader(data(), 2))
    schedule = schedule or make(optimizer)
    for epoch in range(4):
        for batch in loader:
            backward(toy.loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if interval == "step" and owner.did_update:
                schedule.step()
        if interval == "epoch":
            schedule.step(*[epoch * (1, -1)[rank()]] * (scheduler == "plateau"))
    return raw.applied, toy.weights(net)


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_hand_stepped_schedulers_give_equal_rates(front_end, scheduler, scheduler_first):
    results = run_workers(2, hand_stepped, front_end, scheduler, scheduler_first)
    assert_identical(results)
    assert results[0][0] == pytest.approx(expected_rates(scheduler))


OPTIMIZERS = {
    "adamw": partial(torch.optim.AdamW, lr=0.01),
    "fused": partial(torch.optim.Adam, lr=0.01, fused=True),
    "tensor_rate": partial(torch.optim.SGD, lr=torch.tensor(0.125, dtype=torch.float64)),
    "adafactor": partial(torch.optim.Adafactor, lr=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer(name):
    results = run_workers(2, train, "trainer", RATE_SETTINGS | {"max_grad_norm": 0.3}, optimizer=OPTIMIZERS[name])
    expected = one_process(combined(data(), 4), optimizer=OPTIMIZERS[name], clip=0.3, multiplier=toy.warm_up(5, 2))
    assert_match(results, expected, 1e-8)


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=4, line_search_fn="strong_wolfe")


def test_lbfgs_with_a_line_search_equals_one_process():
    module = toy.Module(optimizer=lbfgs)
    L.Trainer(max_epochs=1, **toy.QUIET).fit(module, DataLoader(data(23), 12))
    results = run_workers(2, train, "trainer", None, partial(DataLoader, data(23), 6), optimizer=lbfgs, epochs=1)
    assert_match(results, toy.weights(module), 1e-7)


@pytest.mark.parametrize("settings", [{"gradient_compression": True}, {"gradient_accumulation_steps": 2}])
def test_lbfgs_is_refused_where_it_cannot_work(settings):
    assert all("LBFGS" in each for each in messages(2, train, "trainer", settings, optimizer=lbfgs))


def slope_loss(model, batch):
    """The gradient of ``weight`` is the batch's mean row."""
    return (batch[0].float() * next(model.parameters())).sum(1).mean()


def scaled(front_end, rows, settings, fused=False, growth_interval=2000):
    """Plain SGD at rate 1 from zero under a loss scale of 1024: the weight ends as minus the applied gradients."""
    net = nn.Linear(len(rows[0]), 1, bias=False)
    nn.init.zeros_(net.weight)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=growth_interval)
    make, loader = partial(torch.optim.SGD, lr=1, fused=fused), DataLoader(TensorDataset(torch.tensor(rows)), 1)
    if front_end == "trainer":
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        toy.trainer(settings, max_epochs=1, plugins=[plugin]).fit(toy.Module(net, make, slope_loss), loader)
    elif front_end == "fabric":
        fabric = toy.fabric(settings, plugins=[FabricMixedPrecision("16-mixed", "cpu", scaler)])
        model, optimizer = fabric.setup(net, make(net.parameters()))
        for batch in fabric.setup_dataloaders(loader):
            fabric.backward(slope_loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    else:
        model = DistributedDataParallel(net, settings)
        optimizer = model.setup_optimizer(make(net.parameters()), scaler)
        for batch in model.setup_dataloader(loader):
            scaler.scale(slope_loss(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return (-net.weight.detach()[0]).tolist(), scaler.get_scale()


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("fused", [False, True])
class TestUnderALossScale:
    def test_clipping_sees_the_true_norm(self, front_end, fused):
        rows = [[0.3, 0.4]] * 2 + [[3.0, 4.0]] * 2
        for total, _ in run_workers(2, scaled, front_end, rows, {"max_grad_norm": 1}, fused):
            assert total == pytest.approx([0.3 + 0.6, 0.4 + 0.8], rel=1e-5)

    def test_thresholds_and_residuals_are_in_true_units_while_the_scale_grows(self, front_end, fused):
        rows = [[0.375, 2.0]] * 8  # The first entry reaches the threshold in the third step.
        for total, scale in run_workers(2, scaled, front_end, rows, {"compression_threshold": 1}, fused, 1):
            assert (total, scale) == ([1.125, 8.0], 1024 * 2**4)

    @pytest.mark.parametrize("compression", [{}, {"compression_threshold": 1.5}])
    def test_an_overflow_on_one_worker_skips_the_window_everywhere(self, front_end, fused, compression):
        rows = [[2.0, 1.0]] * 4 + [[8.0, 0.25], [1e36, 0.25], [8.0, 0.25], [8.0, 0.25]] + [[2.0, 1.0]] * 4
        settings = compression | {"gradient_accumulation_steps": 2, "warmup_steps": 2}
        for total, scale in run_workers(2, scaled, front_end, rows, settings, fused):
            assert (total, scale) == ([0.5 * 2 + 2, 2.0 if compression else 0.5 + 1], 512)


def bf16_mixed():
    module = toy.Module(toy.network(torch.float32))
    settings = {"max_grad_norm": 0.3, "warmup_steps": 4}
    toy.trainer(settings, max_epochs=2, precision="bf16-mixed").fit(module, DataLoader(data(dtype=torch.float32), 2))
    return toy.weights(module)


def test_bf16_mixed():
    batches = combined(data(dtype=torch.float32), 4)
    expected = one_process(batches, toy.network(torch.float32), clip=0.3, multiplier=toy.warm_up(4))
    assert_match(run_workers(2, bf16_mixed), expected, 0.01)


POISONED = data().tensors[0][5]


def poisoned_loss(model, batch):
    return toy.loss_of(model, batch) * (torch.nan if (batch[0] == POISONED).all(1).any() else 1)


def without_the_poisoned_step():
    return DataLoader(torch.utils.data.Subset(data(), [*range(4), *range(8, 24)]), 2)


def train_and_log(*args, **kwargs):
    records = []
    logging.getLogger("lightning_distrain").addFilter(lambda record: records.append(record.getMessage()))
    return train(*args, **kwargs), [text for text in records if "not finite" in text]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("compression", [{}, {"gradient_compression": True}, {"compression_threshold": 0.05}])
@pytest.mark.slow_grid
def test_a_non_finite_gradient_is_as_if_the_step_had_not_been(front_end, compression):
    settings = compression | {"warmup_steps": 4}
    (first, logged), (second, _) = run_workers(2, train_and_log, front_end, settings, loss=poisoned_loss)
    assert_identical([first, second, *run_workers(2, train, front_end, settings, without_the_poisoned_step)])
    assert len(logged) == 2


def clip_twice(front_end):
    if front_end == "trainer":
        toy.trainer({"max_grad_norm": 1}, gradient_clip_val=2).fit(toy.Module(), DataLoader(data()))
    fabric, net = toy.fabric({"max_grad_norm": 1}), toy.network()
    fabric.clip_gradients(*fabric.setup(net, toy.sgd(net.parameters())), max_norm=2)


@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_clipping_set_twice(front_end):
    assert all(each.startswith("Clipping is set twice: max_grad_norm=1") for each in messages(2, clip_twice, front_end))


def accumulate_twice():
    toy.trainer({"gradient_accumulation_steps": 2}, accumulate_grad_batches=3).fit(toy.Module(), DataLoader(data()))


def test_two_accumulation_counts():
    assert "=2 contradicts Trainer(accumulate_grad_batches=3)" in messages(1, accumulate_twice)[0]


def fabric_clips_each_micro_batch():
    fabric, net = toy.fabric({"gradient_accumulation_steps": 2}), toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    for batch in fabric.setup_dataloaders(DataLoader(data(), 2)):
        fabric.backward(toy.loss_of(model, batch))
        fabric.clip_gradients(model, optimizer, max_norm=0.3)
        optimizer.step()
        optimizer.zero_grad()
    return toy.weights(net)


def test_fabrics_own_clipping_acts_on_the_accumulated_gradient():
    assert_match(run_workers(2, fabric_clips_each_micro_batch), one_process(combined(data(), 8, 1), clip=0.3))


def summary():
    records = []
    logging.getLogger("lightning_distrain").addFilter(lambda record: records.append(record.getMessage()))
    train("trainer", RATE_SETTINGS | {"gradient_accumulation_steps": 3, "gradient_compression": True})
    return records


def test_one_summary_says_what_is_in_force():
    first, second = run_workers(2, summary, transport="memory")
    assert second == []
    assert [" ".join(line.split()) for record in first for line in record.splitlines()] == [
        "distrain",
        "workers 2 on 1 host (cpu, shared memory)",
        "global batch 12 = 2 samples x 2 workers x 3 micro-batches",
        "learning rate 0.2 (the optimizer's x 2), warmed up over 5 updates",
        "compression quantize(bits=2) with error feedback, on 91% of the entries",
    ]
