"""A worker that stops answering, and signals, while NCCL's collectives are under way."""

import os
import signal
import threading
import time
from functools import partial
from unittest import mock

import harness
import lightning as L
import psutil
import pytest
import simulated_gpu
import torch
import torch.distributed as dist
import toy
from harness import DEADLINE
from torch.utils.data import DataLoader

from lightning_distrain import DistributedDataParallel
from lightning_distrain.launch import current_job
from lightning_distrain.membership.elastic.process_groups import cut_off

pytestmark = pytest.mark.simulated_gpu
outcomes = partial(harness.outcomes, strategy="all_reduce")
run = partial(harness.run_workers, strategy="all_reduce")
COMPRESSED = {"gradient_compression": True}
TIMEOUT = {"timeouts": {"collective": 6}}


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


class Stall(L.Callback):
    """In the fourth step, the last worker freezes, or only its GPU stops running collectives."""

    def __init__(self, how, folder):
        self.how, self.folder = how, folder
        self.weights = None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 3 and toy.rank() == int(os.environ["WORLD_SIZE"]) - 1:
            (self.folder / "pid").write_text(str(os.getpid()))
            if self.how == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            simulated_gpu.stall_collectives()

    def on_before_optimizer_step(self, *_):
        if self.how == "item":
            torch.ones((), device="cuda").item()

    def on_exception(self, trainer, module, exception):
        if not isinstance(exception, KeyboardInterrupt):
            self.weights = toy.weights(module)


def fit(settings, how, folder, accelerator="cuda"):
    stall, module = Stall(how, folder), toy.Module()
    trainer = toy.trainer(settings, accelerator=accelerator, max_epochs=1, callbacks=stall)
    try:
        trainer.fit(module, DataLoader(toy.data(32), 1))
        return toy.weights(module)
    except RuntimeError as error:
        largest = max(float(each.abs().max()) for each in stall.weights.values())
        return type(error).__name__, str(error), largest
    finally:
        (folder / f"done{toy.rank()}").touch()
        if toy.rank() == 0:  # It serves the store, which the others ask.
            others = range(1, int(os.environ["WORLD_SIZE"]) - (how == "freeze"))
            wait_until(lambda: all((folder / f"done{rank}").exists() for rank in others))
            if how == "freeze":
                psutil.Process(int((folder / "pid").read_text())).kill()


STALLS = {
    "plain": ({}, "gpu", 2),
    "in the user's item()": ({}, "item", 2),
    "compressed": (COMPRESSED, "gpu", 2),
    "compressed in shards": (COMPRESSED, "freeze", 3),
    "local steps": ({"sync_frequency": 2}, "gpu", 2),
    "averaged local steps": ({"sync_frequency": 2, "local_steps": {"outer_optimizer": "average"}}, "gpu", 2),
    "overlapping local steps": (COMPRESSED | {"sync_frequency": 4, "local_steps": {"overlap": 2}}, "freeze", 3),
    "min_workers": ({"min_workers": 1}, "gpu", 2),
}


@pytest.mark.parametrize("case", STALLS)
def test_the_error_says_who_waited_where_and_no_garbage_reaches_the_weights(case, tmp_path):
    settings, how, workers = STALLS[case]
    results = outcomes(workers, fit, settings | TIMEOUT, how, tmp_path)
    for rank, (kind, message, largest) in enumerate(results[: workers - (how == "freeze")]):
        assert kind == "CommunicationError"
        assert message.startswith(f"Worker {rank} waited in the "), message
        assert "timeouts.collective=6 s: workers 0, 1 are in the " in message
        assert ("worker 2 is in no collective of ours" in message) == (how == "freeze")
        assert largest < 10


@pytest.mark.parametrize("settings", [{}, COMPRESSED, COMPRESSED | {"sync_frequency": 2}], ids=str)
def test_with_min_workers_the_survivors_of_a_frozen_worker_go_on_as_on_cpus(settings, tmp_path_factory):
    settings = settings | {"min_workers": 2, "recovery": {"heartbeat_timeout": 4}}
    on_gpus, on_cpus = (outcomes(3, fit, settings, "freeze", tmp_path_factory.mktemp(on), on) for on in ("cuda", "cpu"))
    assert on_gpus[2] is None
    toy.assert_match(on_gpus[:2], on_cpus[0], 1e-6)


def set_up(settings):
    net = toy.network()
    model = DistributedDataParallel(net, settings)
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    batch = [part.cuda() for part in toy.data()[:]]

    def step():
        optimizer.zero_grad()
        toy.loss_of(model, batch).backward()
        optimizer.step()

    return step


def die_after_the_header():
    step = set_up({})
    step()
    if toy.rank():
        simulated_gpu.stall_collectives()
        threading.Timer(2, os._exit, [1]).start()
    step()


def test_a_dead_peer_is_noticed_without_the_timeout():
    error, _ = outcomes(2, die_after_the_header)
    assert error.kind == "CommunicationError"
    assert error.message.startswith("Worker 0 could not finish the gradient exchange. Another worker has ended")


class Stop(BaseException):
    pass


def stop(*_):
    raise Stop


def interrupt_a_backward_pass(number, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, stop)
    step = set_up({})
    step()
    if toy.rank():
        return wait_until((folder / "done").exists)
    threading.Timer(1, os.kill, [os.getpid(), number]).start()
    try:
        return step()
    finally:
        (folder / "done").touch()


@pytest.mark.parametrize(("number", "kind"), [(signal.SIGINT, "KeyboardInterrupt"), (signal.SIGTERM, "Stop")])
def test_a_signals_handler_runs_while_backward_waits_for_a_peer(number, kind, tmp_path):
    assert outcomes(2, interrupt_a_backward_pass, number, tmp_path)[0].kind == kind


def interrupt_a_stalled_fit(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        wait_until((folder / "pid").exists)
        time.sleep(2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    return fit({}, "gpu", folder)


def test_after_ctrl_c_the_trainers_teardown_does_not_wait_for_a_stalled_collective(tmp_path):
    assert [each.kind for each in outcomes(2, interrupt_a_stalled_fit, tmp_path)] == ["SystemExit"] * 2


def threading_during_and_after_a_job():
    set_up({})
    during = torch.autograd.is_multithreading_enabled()
    current_job.end_job()
    return during, torch.autograd.is_multithreading_enabled()


def test_autograd_gets_its_threads_back_at_the_jobs_end():
    assert harness.run_alone(threading_during_and_after_a_job) == (False, True)


def with_blocking_waits():
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    step = set_up({})
    step()
    with simulated_gpu.counting() as ours:
        step()
    with simulated_gpu.counting() as users:
        dist.all_reduce(torch.ones(1, device="cuda"), async_op=True).wait()
    return len(ours.host_waits), len(users.host_waits), os.environ["TORCH_NCCL_BLOCKING_WAIT"]


def test_blocking_waits_apply_to_the_users_collectives_and_not_to_buckets():
    assert run(2, with_blocking_waits) == [(1, 1, "1")] * 2


def abort_from_two_threads():
    dist.init_process_group("nccl")
    aborted = []
    dist.ProcessGroupNCCL.abort = lambda group: (time.sleep(0.2), aborted.append(group))
    threading.Thread(target=cut_off, args=([dist.group.WORLD], {})).start()
    cut_off([dist.group.WORLD], {})
    at_return = len(aborted)
    time.sleep(0.5)
    return at_return, len(aborted)


def test_a_group_is_aborted_once_and_all_callers_wait_for_it():
    """In the backend of torch 2.16, two aborts at once would free the communicator twice."""
    assert run(1, abort_from_two_threads) == [(1, 1)]


def devices_of_our_groups():
    dist.init_process_group("gloo")
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        set_up({"device_ids": [5, 3]})()
    return {str(call.kwargs.get("device_id")) for call in new_group.call_args_list if "nccl" in call.args}


def test_our_groups_are_told_their_gpu_if_the_default_group_has_none():
    """The backend of torch 2.16 would take the one whose index is LOCAL_RANK."""
    assert run(2, devices_of_our_groups) == [{"cuda:5"}, {"cuda:3"}]
