"""Asynchronous training. With gradients that do not depend on the weights, the answer does not depend on timing."""

import os
import random
import signal
import threading
import time
from functools import partial

import lightning as L
import pytest
import torch
import toy
from async_jobs import SAMPLES, Counter, asynchronous, counted, unit_sgd
from exchanges import CHOICES, draw, set_up, take_step
from front_ends import each_front_end
from harness import messages, outcomes, run_alone, run_workers
from lightning.pytorch.callbacks import ModelCheckpoint
from local_jobs import Stream
from torch.utils.data import DataLoader, TensorDataset
from toy import assert_identical, assert_match, rank

from lightning_distrain import DistributedDataParallel
from lightning_distrain.launch import current_job
from lightning_distrain.local_sgd.asynchronous.staleness import StalenessLimiter


def indices(**options):
    return DataLoader(TensorDataset(torch.arange(SAMPLES)), **({"batch_size": 2, "shuffle": True} | options))


def count_samples(front_end, settings, **options):
    net = Counter()
    weights = toy.train(front_end, settings, partial(indices, **options), lambda: net, unit_sgd, counted)
    return weights["counts"], len(net.own)


def assert_counts(counts, times, workers):
    assert_match(counts, torch.full_like(counts[0], times / workers))


@each_front_end
@pytest.mark.parametrize(
    ("workers", "settings", "options"),
    [
        (1, asynchronous(), {}),
        (2, asynchronous(), {}),
        (3, asynchronous(3, overlap=2), {}),
        (2, asynchronous(2, gradient_compression=True), {"num_workers": 1}),
    ],
    ids=["alone", "plain", "overlap", "compressed and read ahead"],
)
@pytest.mark.slow_grid
def test_each_sample_counts_once_and_the_faster_worker_takes_more(front_end, workers, settings, options):
    counts, taken = zip(*run_workers(workers, count_samples, front_end, settings, **options), strict=True)
    assert_counts(counts, 2, workers)
    assert workers == 1 or taken[0] < max(taken[1:])


@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_an_accumulation_window_stays_with_one_worker(front_end):
    settings = asynchronous(gradient_accumulation_steps=2)
    counts, _ = zip(*run_workers(2, count_samples, front_end, settings, drop_last=True, shuffle=False), strict=True)
    assert_counts([each[:40] for each in counts], 1, 2)
    assert not counts[0][40].any()


def test_one_worker_alone_is_plain_training():
    result = run_alone(toy.train, "trainer", asynchronous(3))
    assert_match([result], toy.one_process(toy.combined(toy.data(), 2)), tolerance=1e-8)


def push_constants(settings):
    net, model, optimizer = set_up(settings)
    for step in range(4 + 2 * rank()):
        take_step(model, optimizer, partial(model, draw(step)))
    sent = model._engine.replica.sent_bytes
    model.sync_parameters()
    return list(toy.weights(net).values()), sent, model.job_step


@pytest.mark.parametrize("choice", [None, *CHOICES], ids=str)
def test_no_change_is_lost_with_any_compressor(choice):
    weights, _, steps = zip(*run_workers(3, push_constants, asynchronous(compressor=choice)), strict=True)
    changes = [draw(step, rank) for rank in range(3) for step in range(4 + 2 * rank)]
    assert_match(weights, [-sum(parts) / 3 for parts in zip(*changes, strict=True)])
    assert steps == (6, 6, 6)


def test_pushes_and_pulls_are_both_compressed():
    plain, half = (run_workers(2, push_constants, asynchronous(compressor=choice)) for choice in (None, "bf16"))
    assert half[1][1] < 0.45 * plain[1][1]  # The parameters are float64.


@pytest.mark.parametrize("seed", range(20))
def test_the_gate_keeps_any_limit_and_always_lets_someone_through(seed):
    chance = random.Random(seed)
    workers = chance.randint(2, 6)
    limit = workers - 1 + chance.randint(0, 6)
    limiter, order = StalenessLimiter(workers, limit), []
    for _ in range(300):
        allowed = [each for each in range(workers) if limiter._has_room(each)]
        order += chance.choices(allowed, [10**each for each in allowed])
        limiter.admit(order[-1], 1)
    gaps = [
        index - max((i for i in range(index) if order[i] == each), default=-1) - 1 for index, each in enumerate(order)
    ]
    assert limiter.figures() == (pytest.approx(sum(gaps) / 300), max(gaps), 300)
    assert max(gaps) == limit


def staleness_in_fit(limit):
    trainer = toy.trainer(asynchronous(max_staleness=limit), max_epochs=2)
    trainer.fit(toy.Module(Counter(0.08), unit_sgd, counted), indices(batch_size=1))
    return trainer.strategy.staleness


@pytest.mark.slow
def test_staleness_is_bounded_and_reported():
    tight, loose = (run_workers(2, staleness_in_fit, limit) for limit in (2, 100))
    assert (tight[0].max, tight[0].limit) == (2, 2)
    assert 0 < tight[0].mean <= 1
    assert tight[0] == tight[1]
    assert loose[0].max > 2


def barrier_at_own_step():
    net, model, optimizer = set_up(asynchronous(max_staleness=1, timeouts={"collective": 20}))
    for step in range(6):
        take_step(model, optimizer, partial(model, draw(step)))
        if step == (0, 5)[rank()]:
            model.executor.barrier()
    model.sync_parameters()
    return toy.weights(net)


def test_a_worker_that_waits_in_a_collective_holds_nobody_up():
    assert_identical(run_workers(2, barrier_at_own_step))


class Scheduled(toy.Module):
    def __init__(self):
        super().__init__(Counter(), unit_sgd, counted)
        self.validated, self.losses = {}, []

    def training_step(self, batch):
        self.log("size", float(len(batch[0])), on_step=True, on_epoch=True, sync_dist=True, reduce_fx="sum")
        return super().training_step(batch)

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"])

    def validation_step(self, batch):
        self.validated[self.global_step] = self.net.counts.detach()[:, 0].clone()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step + 1)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit_with_a_schedule():
    module, trainer = Scheduled(), toy.trainer(asynchronous(2), max_epochs=1, val_check_interval=7)
    trainer.fit(module, indices(shuffle=False), indices(batch_size=SAMPLES))
    return module.validated, len(module.losses), trainer.callback_metrics["size_epoch"].item()


def test_trainers_steps_schedulers_logs_and_validation_count_the_batches_of_all_workers():
    rates = torch.arange(SAMPLES, dtype=torch.float64) // 2 + 1
    validated = {step: rates * (rates <= step) / 3 for step in (7, 14, 21)}
    assert_match(run_workers(3, fit_with_a_schedule), (validated, 21, float(SAMPLES)))


def fit_counter(settings, path=None, callbacks=(), **options):
    L.seed_everything(5 if path else 0, verbose=False)
    module = toy.Module(Counter(0.02), unit_sgd, counted)
    trainer = toy.trainer(settings, max_epochs=2, callbacks=list(callbacks), enable_checkpointing=bool(callbacks))
    trainer.fit(module, indices(**options), ckpt_path=path)
    return module.net.counts.detach()


def save_every_ninth(settings, folder):
    return fit_counter(settings, None, [ModelCheckpoint(folder, "{step}", every_n_train_steps=9, save_top_k=-1)])


@pytest.mark.parametrize(("step", "workers"), [(9, 2), (27, 3)])
def test_trainer_resumes_with_every_sample_once(step, workers, tmp_path):
    settings = asynchronous(2, overlap=1, compressor="topk")
    assert_counts(run_workers(2, save_every_ninth, settings, tmp_path), 2, 2)
    path = tmp_path / f"step={step}.ckpt"
    before = torch.load(path, weights_only=True)["state_dict"]["net.counts"]
    counts = run_workers(workers, fit_counter, settings, path, num_workers=1)
    assert_identical(counts)
    torch.testing.assert_close(2 * before + workers * (counts[0] - before), torch.full_like(before, 2))


def fabric_half(folder, resumes):
    fabric, net = toy.fabric(asynchronous(2, gradient_compression=True)), Counter()
    model, optimizer = fabric.setup(net, unit_sgd(net.parameters()))
    state = {"model": model, "optimizer": optimizer, "loader": fabric.setup_dataloaders(indices(num_workers=1))}
    if resumes:
        fabric.load(folder / "half.ckpt", state)
    elif rank() == 1:
        next(iter(state["loader"]))
    for step, batch in enumerate(state["loader"]):
        optimizer.zero_grad()
        fabric.backward(counted(model, batch))
        optimizer.step()
        if not resumes and step == (1, 4)[rank()]:
            fabric.save(folder / "half.ckpt", state)
            break
    return net.counts.detach(), fabric.strategy.job_step


def test_fabric_resumes_the_batches_that_were_read_ahead_or_looked_at(tmp_path):
    assert [step for _, step in run_workers(2, fabric_half, tmp_path, False)] == [3.5, 3.5]
    counts, steps = zip(*run_workers(2, fabric_half, tmp_path, True), strict=True)
    assert_counts(counts, 1, 2)
    assert steps == (10.5, 10.5)


def in_turns(folder, stop=None, resume=False, detour=0, late=None):
    """Barriers fix the order of the pushes, so that a resume can be compared. ``detour``: the turns before it."""
    net = toy.network()
    model = DistributedDataParallel(net, asynchronous(momentum=0.5))
    optimizer = model.setup_optimizer(torch.optim.Adam(net.parameters(), lr=0.01))
    turns = list(enumerate(DataLoader(toy.data(), 2)))

    def take(turns):
        for turn, batch in turns:
            if turn % 2 == rank():
                take_step(model, optimizer, partial(toy.loss_of, model, batch))
            model.executor.barrier()
            if turn + 1 == stop:
                state = model.training_state()
                if rank() == 0:
                    torch.save((net.state_dict(), state), folder / "stop.ckpt")

    take(turns[:detour])
    if resume:
        time.sleep(0.3 * (rank() == late))
        weights, state = torch.load(folder / "stop.ckpt", weights_only=True)
        net.load_state_dict(weights)
        model.load_training_state(state)
    take(turns[5 * resume :])
    model.sync_parameters()
    return toy.weights(net), model.job_step


@pytest.mark.parametrize(
    "way", [{"late": 0}, {"late": 1}, {"detour": 3}], ids=["0 loads late", "1 loads late", "rolled back"]
)
def test_a_resume_has_the_servers_momentum_and_each_workers_optimizer(way, tmp_path):
    whole, steps = run_workers(2, in_turns, tmp_path, stop=5)[0]
    resumed, counts = zip(*run_workers(2, in_turns, tmp_path, resume=True, **way), strict=True)
    assert_match(resumed, whole)
    assert counts == (steps, steps)


def own_streams():
    return DataLoader(Stream(), 1)


def test_in_fabric_each_worker_goes_through_its_own_stream():
    results = run_workers(3, toy.train, "fabric", asynchronous(2), own_streams, optimizer=partial(unit_sgd, lr=0.02))
    assert_identical(results)
    assert toy.distance(results[0], toy.weights(toy.network())) > 0.05


class Manual(toy.Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def refused_fit(settings, module=toy.Module, loader=indices, **options):
    toy.trainer(settings, **options).fit(module(), loader())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": Manual}, "manual optimization"),
        ({"loader": own_streams}, "For a stream, use Fabric"),
        ({"use_distributed_sampler": False}, "deals the batches out itself"),
        ({"sync_batchnorm": True}, "sync_batchnorm"),
        ({"settings": asynchronous(max_staleness=1)}, "already 2 behind"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_trainer_cannot_do_is_refused(options, message):
    assert all(message in each for each in messages(3, refused_fit, **({"settings": asynchronous()} | options)))


class Mishap(L.Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_end(self, trainer, *_):
        if rank() == 1 and trainer.global_step == 5:
            os.kill(os.getpid(), self.number)


def fit_with_a_signal(number, folder):
    module = toy.Module(Counter(0.02), unit_sgd, counted)
    settings = asynchronous(timeouts={"collective": 600 if number == signal.SIGKILL else 4})
    toy.trainer(settings, max_epochs=50, callbacks=[Mishap(number)], default_root_dir=folder).fit(module, indices())


def test_sigterm_to_one_worker_stops_all_at_one_step(tmp_path):
    assert [each.kind for each in outcomes(2, fit_with_a_signal, signal.SIGTERM, tmp_path)] == ["SIGTERMException"] * 2
    saved = torch.load(tmp_path / "interrupted.ckpt", weights_only=True)
    assert 5 < saved["global_step"] < 21
    assert saved["state_dict"]["net.counts"][:, 0].sum() == pytest.approx(saved["global_step"])


def test_a_dead_worker_is_an_error_at_once(tmp_path):
    survivor, dead = outcomes(2, fit_with_a_signal, signal.SIGKILL, tmp_path)
    assert (survivor.kind, dead) == ("CommunicationError", None)


def freeze_worker_one():
    _, model, optimizer = set_up(asynchronous(timeouts={"collective": 3}))
    for step in range(100):
        take_step(model, optimizer, partial(model, draw(step)))
        time.sleep(5 * rank())


@pytest.mark.slow
def test_a_worker_that_never_pushes_meets_the_deadline():
    assert "waited in a push to the servers for more than" in outcomes(2, freeze_worker_one)[0].message


def leave_early():
    _, model, optimizer = set_up(asynchronous(max_staleness=1))
    for step in range((6, 1)[rank()]):
        take_step(model, optimizer, partial(model, draw(step)))
    current_job.end_job()
    return [thread.name for thread in threading.enumerate() if thread.name == "distrain-server"]


def test_a_worker_that_has_finished_serves_until_the_others_have():
    assert run_workers(2, leave_early) == [[], []]
