"""Under local steps too, a resumed run is the uninterrupted run, and a checkpoint does not disturb it."""

import pytest
import torch
import toy
from harness import run_hosts, run_workers
from local_jobs import isotropic, local, normalised
from resuming import SETTINGS, fit, hand_loop, hand_loop_twice, resume_from_every_step, stop_and_resume
from torch.utils.data import DataLoader
from toy import assert_identical

from lightning_distrain import DistributedDataParallel

STREAMING = isotropic(4, fragments=2, overlap=2)


def resume_and_compare(loader, settings):
    return resume_from_every_step(loader, settings), toy.weights(fit(loader, settings)[1])


@pytest.mark.parametrize(
    ("loader", "settings", "hosts"),
    [
        ("shuffled", local(4) | SETTINGS, [2]),
        ("shuffled", local(4, start=4, gradient_accumulation_steps=2, compressor="powersgd"), [2]),
        ("shuffled", STREAMING | SETTINGS, [3]),
        ("shuffled", STREAMING | {"sync_strategy": "parameter_server", "compressor": "randomk"}, [2]),
        ("shuffled", local(3, start=2, overlap=1, sync_strategy="hierarchical", compressor="topk"), [2, 1]),
        ("stateful_stream", STREAMING, [2]),
    ],
    ids=["compressed", "first phase", "streaming", "parameter server", "hierarchical", "stream"],
)
def test_trainer_resumes_from_any_step(loader, settings, hosts):
    assert_identical([weights for pair in run_hosts(hosts, resume_and_compare, loader, settings) for weights in pair])


def stop_and_resume_locally(how):
    SETTINGS.update(STREAMING)
    return stop_and_resume("shuffled", how)


@pytest.mark.parametrize("how", ["max_steps", "epoch_end", "validation_end", "mid_window"])
def test_trainer_resumes_from_every_kind_of_checkpoint(how):
    assert_identical([weights for pair in run_workers(2, stop_and_resume_locally, how) for weights in pair])


def three_hand_loops(front_end, stop, load_first):
    undisturbed = hand_loop(front_end, "shuffled", more=STREAMING)
    return undisturbed, *hand_loop_twice(front_end, "shuffled", stop, load_first, STREAMING)


@pytest.mark.parametrize(
    ("front_end", "stop", "load_first"),
    [("fabric", 6, False), ("fabric", 11, True), ("plain", 9, False), ("plain", 12, False)],
)
def test_hand_written_loops_resume(front_end, stop, load_first):
    runs = run_workers(2, three_hand_loops, front_end, stop, load_first)
    assert_identical([weights for own in runs for weights in own])


def scaled_with_buffers(resume):
    """Worker 1 overflows once, so the workers' loss scales differ."""
    net, scaler = normalised().float(), torch.amp.GradScaler("cpu")
    model = DistributedDataParallel(net, local(4))
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()), scaler)
    batches = list(DataLoader(toy.data(32, torch.float32), 2))[toy.rank() :: 2]
    if resume:
        weights, state = torch.load("stop.ckpt", weights_only=True)
        net.load_state_dict(weights)
        model.load_training_state(state)
    for step in range(3 * resume, 7):
        optimizer.zero_grad()
        scaler.scale(toy.loss_of(model, batches[step]) * (1e38 if (step, toy.rank()) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 2:
            state = model.training_state()
            if toy.rank() == 0:
                torch.save((net.state_dict(), state), "stop.ckpt")
            model.executor.barrier()
    return toy.weights(net), scaler.get_scale()


def both_runs():
    return scaled_with_buffers(False), scaled_with_buffers(True)


def test_each_worker_gets_back_its_own_buffers_and_loss_scale():
    results = run_workers(2, both_runs)
    for runs in results:
        assert_identical(runs)
    assert results[0][0][1] == 2 * results[1][0][1]


def fit_half(settings, path, resumes):
    trainer, module = fit("shuffled", settings, steps=10 if resumes else 5, path=path if resumes else None)
    if not resumes:
        trainer.save_checkpoint(path)
    return toy.weights(module)


OTHER_RUNS = [({}, 2), (STREAMING | SETTINGS, 3), (local(3), 2), ({"sync_strategy": "asynchronous"}, 2)]


@pytest.mark.parametrize(("other", "workers"), OTHER_RUNS, ids=["all_reduce", "more workers", "period", "asynchronous"])
@pytest.mark.parametrize("order", [1, -1], ids=["to", "from"])
@pytest.mark.slow_grid
def test_a_resume_with_other_settings_goes_on_from_the_agreed_weights(other, workers, order, tmp_path):
    runs = [(STREAMING | SETTINGS, 2), (other, workers)][::order]
    saved, ended = (
        run_workers(count, fit_half, settings, tmp_path / "half.ckpt", resumes)
        for resumes, (settings, count) in enumerate(runs)
    )
    assert_identical(ended)
    batch = toy.data(21).tensors
    losses = [toy.loss_of(loaded(weights), batch) for weights in (toy.weights(toy.network()), saved[0], ended[0])]
    assert losses[0] > losses[1] > losses[2]


def loaded(weights):
    net = toy.network()
    net.load_state_dict(weights)
    return net
