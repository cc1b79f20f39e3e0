"""The metrics against figures that are known from elsewhere. Times come from a clock that the test moves."""

import csv
import gc
import sys
import time

import lightning as L
import mortal
import pytest
import torch
import toy
from harness import outcomes, run_alone, run_hosts, run_workers
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from timed_jobs import Clock, each_front_end, train
from torch.utils.data import DataLoader

from lightning_distrain import DistrainStrategy, DistributedDataParallel, DistributedTrainer, TrainingMetrics
from lightning_distrain.comm import stopwatch
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.comm.transport import Transport

PARTS = ("data", "compute", "encoding", "transfer", "waiting")


def timed_run(front_end):
    clock = Clock()

    def loss(model, batch):
        return clock.spend(3 + toy.rank(), toy.loss_of(model, batch))

    def collate(samples):
        return clock.spend(0.5, torch.utils.data.default_collate(samples))

    loader, settings = DataLoader(toy.data(), 2, collate_fn=collate), {"gradient_accumulation_steps": 2}
    face, _ = train(front_end, settings, loader, loss, evaluate=lambda *_: clock.spend(100))
    return face.get_metrics()


@each_front_end
def test_a_step_has_its_micro_batches_and_their_loading_and_no_evaluation(front_end):
    for rank, metrics in enumerate(run_workers(2, timed_run, front_end)):
        assert (metrics.steps, metrics.compute_seconds) == (6, 12 * (3 + rank))
        # A hand-written loop's clock starts with its first forward pass.
        assert metrics.data_seconds == (6 if front_end == "trainer" else 5.5)
        assert metrics.total_step_seconds == sum(getattr(metrics, f"{part}_seconds") for part in PARTS)
        assert metrics.mean_step_seconds == metrics.recent_step_seconds == metrics.total_step_seconds / 6
        assert metrics.samples_per_second == pytest.approx(2 / 3.5 + 2 / 4.5, rel=0.02)
        assert metrics.load_balance == pytest.approx(4 / 4.5, rel=0.01)
        assert [worker.utilization for worker in metrics.workers] == pytest.approx([3 / 3.5, 4 / 4.5], rel=0.02)
        assert all(worker.memory_bytes > 1e7 for worker in metrics.workers)


def with_other_work():
    clock, fabric, net = Clock(), toy.fabric(), toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(toy.data(), 8))
    fabric.strategy.checkpoint_io.save_checkpoint = lambda *_, **__: clock.spend(100)
    for _ in range(2):
        for index, batch in enumerate(loader):
            fabric.backward(clock.spend(1, toy.loss_of(model, batch)))
            optimizer.step()
            fabric.save("weights.ckpt", {"model": model}) if index == 0 else None
        clock.spend(100)
    return fabric.strategy.get_metrics().mean_step_seconds


def test_checkpoints_and_the_time_between_epochs_are_no_part_of_a_step():
    assert run_alone(with_other_work) == 1


def taking_turns(turns):
    net = toy.network()
    model = DistributedDataParallel(net)
    optimizers = {name: model.setup_optimizer(toy.sgd(net[i].parameters())) for name, i in (("a", 0), ("b", 3))}
    for name in turns:
        net.zero_grad()
        toy.loss_of(model, toy.data()[:]).backward()
        optimizers[name].step()
    return model.get_metrics().steps


@pytest.mark.parametrize(("turns", "steps"), [("ab" * 4, 4), ("aaa" + "b" * 6, 8), ("abbb" * 3, 9)])
def test_the_optimizer_that_updates_most_often_counts_the_steps(turns, steps):
    assert run_alone(taking_turns, turns) == steps


def without_our_loader():
    clock, net = Clock(), toy.network()
    trainer = DistributedTrainer(net, toy.sgd(net.parameters()))
    for batch in DataLoader(toy.data(), 4):
        loss = toy.loss_of(net, clock.spend(2, batch))
        trainer.training_step(clock.spend(1, loss))
    return trainer.get_metrics()


def test_with_the_users_own_loader_the_time_before_a_forward_pass_is_loading():
    metrics = run_alone(without_our_loader)
    assert (metrics.steps, metrics.data_seconds, metrics.compute_seconds, metrics.hidden_share) == (6, 10, 6, None)
    assert metrics.samples_per_second == 24 / 16


def blocked_run(settings):
    """Each exchange keeps worker 0 for 5 s and worker 1 for 2 s."""
    clock, finish = Clock(), Transport._finish

    def slowly(transport, label, wait):
        is_header = transport.all_stats is not None and "exchange" in label
        finish(transport, label, lambda on_slice: clock.spend(is_header * (2 if toy.rank() else 5), wait(on_slice)))

    Transport._finish = slowly
    return train("plain", settings)[0].get_metrics()


@pytest.mark.parametrize("period", [1, 3])
def test_what_the_last_worker_is_blocked_is_transfer_and_the_rest_waiting(period):
    first, second = run_workers(2, blocked_run, {"sync_frequency": period})
    assert (second.waiting_seconds, first.transfer_seconds) == (0, pytest.approx(second.transfer_seconds))
    assert first.waiting_seconds == pytest.approx(1.5 * first.transfer_seconds)
    assert second.transfer_seconds >= 2 * 12 / period


def test_the_stopwatch_counts_a_transfer_behind_other_work_as_hidden(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", time)
    clock, watch, flight = Clock(), stopwatch.Stopwatch(torch.device("cpu")), ["under way"]
    watch.enter(Phase.BACKWARD)
    clock.spend(7)
    watch.note_flight(lambda: not flight)
    clock.spend(3)
    with watch.timing(Phase.BLOCKED):
        clock.spend(1, flight.clear())
    clock.spend(9)
    watch.enter(Phase.OUTSIDE)
    watch.read()
    assert (watch.seconds[Phase.BACKWARD], watch.seconds[Phase.BLOCKED], watch.travel_seconds) == (19, 1, 4)


def one_step(settings):
    net = toy.network()
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    trainer = DistributedTrainer(net, optimizer := toy.sgd(net.parameters()), settings, scaler=scaler)
    assert trainer.training_step(toy.loss_of(net, toy.data(4)[toy.rank() :: 2]))
    saved = trainer.model.training_state()["optimizers"][0]["distrain"]
    return trainer.get_metrics(), saved.get("workers"), optimizer.param_groups[0]["lr"]


def gradient_norm(batch):
    net = toy.network()
    toy.loss_of(net, batch).backward()
    return float(torch.nn.utils.get_total_norm([each.grad for each in net.parameters()]))


def test_norms_and_the_applied_rate():
    results = run_workers(2, one_step, {"lr_scaling": "linear", "warmup_steps": 5, "max_grad_norm": 0.01})
    for rank, (metrics, _, own_rate) in enumerate(results):
        assert metrics.grad_norm_before == pytest.approx(gradient_norm(toy.data(4)[rank::2]))
        assert metrics.grad_norm_after == pytest.approx(gradient_norm(toy.data(4)[:]))
        assert (metrics.learning_rate, own_rate, metrics.residual_norm) == (pytest.approx(0.1 * 2 / 5), 0.1, 0)
    results = run_workers(2, one_step, {"compressor": "topk"})
    for (metrics, _, _), saved in zip(results, results[0][1], strict=True):
        assert metrics.residual_norm == pytest.approx(float(saved["residuals"]["0.weight"].norm()))


def traffic(settings, observe):
    face, _ = train("plain", settings, loss=toy.loss_of, profile=observe, epochs=1)
    before = face.executor.traffic.collectives
    if observe and toy.rank() == 0:
        face.get_profiling_report()
    return face.get_metrics(), before, face.executor.traffic.collectives


def test_neither_metrics_nor_a_profile_adds_a_collective():
    plain, observed = (run_workers(2, traffic, {}, observe, strategy="all_reduce")[0] for observe in (False, True))
    assert plain[1:] == observed[1:] == (plain[1], plain[1])
    assert plain[0].bytes_raw == 6 * 8 * sum(each.numel() for each in toy.network().parameters())
    assert 0 < plain[0].bytes_sent - plain[0].bytes_raw < 6 * 2000


def test_bytes_that_stay_within_a_host_are_not_counted():
    results = run_hosts((2, 2), traffic, {"sync_strategy": "hierarchical"}, False)
    leader, follower = results[0][0], results[1][0]
    assert leader.bytes_sent - follower.bytes_sent == leader.bytes_raw * 2 / 3


def asynchronous():
    face, _ = train("fabric", {"sync_strategy": "asynchronous"})
    return face.get_metrics(), face.staleness.mean


def test_asynchronous_workers_hear_of_each_other():
    results = run_workers(2, asynchronous)
    assert sum(metrics.steps for metrics, _ in results) == 24
    assert all(len(metrics.workers) == 2 and metrics.mean_staleness == mean for metrics, mean in results)


def with_a_death():
    def loss(model, batch):
        steps.append(None)
        return mortal.die() if toy.rank() == 1 and len(steps) == 3 else toy.loss_of(model, batch)

    steps = []
    face, _ = train("coordinator", {"min_workers": 1}, loss=loss, profile=True)
    return face.get_metrics(), face.get_profiling_report()


def test_a_failure_is_counted_and_the_report_is_of_the_survivors():
    for metrics, report in outcomes(3, with_a_death)[::2]:
        assert (metrics.failures, len(metrics.workers), len(report.workers)) == (1, 2, 2)
        assert metrics.bytes_raw == pytest.approx(
            8 * sum(map(torch.numel, toy.network().parameters())) * (2 * 4 / 3 + metrics.steps - 2), abs=2
        )
        assert 0 < metrics.recovery_seconds < metrics.total_step_seconds
        assert [report.trend[0].workers, report.trend[-1].workers] == [3, 2]


class Bar(TQDMProgressBar):
    def on_train_end(self, trainer, module):
        self.shown = self.get_metrics(trainer, module)


def logged(front_end, folder, telemetry):
    logger, bar = CSVLogger(folder, version=0), Bar()
    if front_end == "trainer":
        options = {"logger": logger, "log_every_n_steps": 4, "callbacks": [bar], "enable_progress_bar": True}
        toy.trainer({"telemetry": telemetry}, max_epochs=2, **options).fit(toy.Module(), DataLoader(toy.data(), 2))
        return bar.shown
    fabric, net = toy.fabric({"telemetry": telemetry}, loggers=logger), toy.network()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    for batch in DataLoader(toy.data(), 2):
        fabric.backward(toy.loss_of(model, batch))
        optimizer.step()
    return {}


@pytest.mark.parametrize(
    ("front_end", "telemetry", "steps"),
    [
        ("trainer", {}, [4, 8, 12]),
        ("trainer", {"log_every": 0, "progress_bar": "no"}, []),
        ("fabric", {"log_every": 5}, [5, 10]),
    ],
)
def test_they_reach_loggers_and_the_progress_bar(front_end, telemetry, steps, tmp_path):
    shown = run_workers(2, logged, front_end, tmp_path, telemetry)[0]
    rows = [row for path in tmp_path.rglob("metrics.csv") for row in csv.DictReader(path.read_text().splitlines())]
    assert [float(row["distrain/steps"]) for row in rows] == steps
    assert [int(row["step"]) + (front_end == "trainer") for row in rows] == steps
    assert all(float(row["distrain/worker_1/memory_bytes"]) > 0 for row in rows)
    assert ({"step_ms", "comm_%"} <= shown.keys()) == (not telemetry)


def growth():
    model = DistributedDataParallel(toy.network())
    model.enable_profiling()
    observer, comm, sizes = model._engine.observer, model._engine.comm, []
    watch = comm.instruments.stopwatch
    watch.spans = type(watch.spans)(maxlen=watch.spans.maxlen // 100)
    for _ in range(2):
        for _ in range(2048):
            observer.note_forward()
            with watch.timing(Phase.ENCODING):
                watch.note_flight(lambda: True)
                comm.barrier("a step")
            observer.note_step(observer._replica.groups[0])
        gc.collect()
        sizes.append(sys.getallocatedblocks())
    return sizes, model.get_metrics().steps, len(model.get_profiling_report().trend)


def test_memory_does_not_grow_with_the_steps():
    sizes, steps, points = run_alone(growth)
    assert (steps, points <= 128) == (4096, True)
    assert sizes[1] - sizes[0] < 1000, "one object for each step would be 2,048"


def in_a_notebook():
    mortal.as_in_a_notebook()
    strategy = DistrainStrategy(num_workers=2)
    before = strategy.get_metrics(), strategy.get_profiling_report()
    strategy.enable_profiling()
    trainer = L.Trainer(strategy=strategy, max_epochs=1, **toy.QUIET)
    trainer.fit(toy.Module(), DataLoader(toy.data(), 2))
    return before, strategy.get_metrics().steps, len(strategy.get_profiling_report().workers), strategy.get_gpu_count()


def test_a_notebook_gets_the_figures_of_its_forks():
    assert run_alone(in_a_notebook) == ((TrainingMetrics(), None), 6, 2, 0)


def labels():
    with torch.profiler.profile() as profiler:
        train("plain", {"gradient_compression": True}, epochs=1)
    return {event.key for event in profiler.key_averages()}


def test_torchs_profiler_shows_our_phases():
    assert {"distrain::data", "distrain::encoding", "distrain::blocked"} <= run_workers(2, labels)[0]
