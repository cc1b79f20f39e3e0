"""Whatever ends a job, it says why, exits non-zero and leaves no process behind."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import toy
from harness import Program, free_port, outcomes, run_program, run_workers
from launching import job
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

# The promise is 5 s. A test only tells a prompt end from a hang, also on a loaded machine.
PROMPTLY = 30


def start(folder, front_end, *options, workers=2, **settings):
    return Program(
        sys.executable, *job(front_end, *options, num_workers=workers, **settings), cwd=folder, warm=workers - 1
    )


def pid_of(program, folder, rank):
    program.wait_for((folder / f"pid{rank}").exists)
    return int((folder / f"pid{rank}").read_text())


@pytest.mark.parametrize(
    ("front_end", "rank", "others"),
    [
        ("trainer", 1, "loader_workers=1"),
        ("fabric", 1, "sleeps=0"),
        ("plain", 0, "sleeps=1"),
    ],
)
def test_an_exception_is_shown_once_with_its_rank(tmp_path, front_end, rank, others):
    with start(tmp_path, front_end, f"raises={rank}", others) as program:
        program.wait_for((tmp_path / "raised").exists)
        assert program.finish(PROMPTLY) == 1
    assert f"[rank{rank}]: ZeroDivisionError: the user's own mistake" in program.output
    assert program.output.count("Traceback") == 1


def test_models_that_differ_get_one_message(tmp_path):
    with start(tmp_path, "trainer", "differ=1") as program:
        assert program.finish() == 1
    assert program.output.count("The workers' models differ") == 1
    assert "Traceback" not in program.output


@pytest.mark.parametrize(
    ("front_end", "victim", "number"),
    [
        ("trainer", "all", signal.SIGINT),
        ("fabric", 0, signal.SIGINT),
        ("trainer", 1, signal.SIGKILL),
        ("trainer", 0, signal.SIGKILL),
        ("fabric", 1, signal.SIGTERM),
    ],
)
def test_a_signal_ends_every_worker(tmp_path, front_end, victim, number):
    with start(tmp_path, front_end, "epochs=10000", "pause=0.01") as program:
        if victim == "all":
            os.killpg(pid_of(program, tmp_path, 0), number)
        else:
            os.kill(pid_of(program, tmp_path, victim), number)
        assert program.finish(PROMPTLY) != 0


def test_a_frozen_worker_meets_the_deadline_and_is_ended(tmp_path):
    with start(tmp_path, "trainer", "epochs=10000", "pause=0.01", timeouts={"collective": 4}) as program:
        os.kill(pid_of(program, tmp_path, 1), signal.SIGSTOP)
        assert program.finish(PROMPTLY) == 1
    assert "worker 0 is in the gradient exchange; worker 1 is in no collective" in program.output


def test_a_worker_that_fails_after_training_fails_the_job(tmp_path):
    command = [sys.executable, *job("trainer", "fails_afterwards=1", num_workers=2)]
    assert "Worker 1 exited with status 3" in run_program(*command, cwd=tmp_path, succeeds=False, warm=1)


def resume_to_the_end(path):
    module = toy.Module()
    toy.trainer({"gradient_compression": True}, max_epochs=20).fit(module, DataLoader(toy.data(), 2), ckpt_path=path)
    return toy.weights(module)


@pytest.mark.parametrize(("send", "victim"), [(os.killpg, 0), (os.kill, 1)], ids=["every process", "worker 1"])
def test_sigterm_to_any_worker_stops_all_at_one_step_with_one_checkpoint(tmp_path, send, victim):
    with start(tmp_path, "trainer", "epochs=20", "pause=0.2", "loader_workers=1", gradient_compression=True) as program:
        send(pid_of(program, tmp_path, victim), signal.SIGTERM)
        assert program.finish(PROMPTLY) == 143
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    assert str(checkpoint) in program.output
    toy.assert_identical(run_workers(2, resume_to_the_end, checkpoint) + run_workers(2, resume_to_the_end, None))


class Signalled(toy.Module):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)


def requeue():
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n') if not int(os.environ["SLURM_PROCID"]) else None
    os.environ["PATH"] = f"{os.getcwd()}:{os.environ['PATH']}"
    trainer = toy.trainer(max_epochs=1)
    if trainer.is_global_zero:
        Path("scontrol").chmod(0o755)
    with pytest.raises(SystemExit) as stop:
        trainer.fit(Signalled(), DataLoader(toy.data(), 2))
    return Path("requeued").read_text(), torch.load("hpc_ckpt_1.ckpt")["global_step"], stop.value.code


def test_slurms_requeue_signal_is_acted_on_at_a_step_boundary():
    shared = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_JOB_ID": 7, "MASTER_PORT": free_port()}
    variables = [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]
    assert run_workers(2, requeue, variables=variables) == [("requeue 7\n", 3, 143)] * 2


class Failing(toy.Module):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3 and self.global_rank == 1:
            raise ZeroDivisionError


def save_on_exception(folder):
    checkpoint = ModelCheckpoint(folder, "last", save_on_exception=True)
    toy.trainer(max_epochs=1, callbacks=[checkpoint], enable_checkpointing=True).fit(
        Failing(), DataLoader(toy.data(), 2)
    )


def test_a_checkpoint_on_exception_does_not_wait_for_the_worker_that_failed(tmp_path):
    first, second = outcomes(2, save_on_exception, tmp_path)
    assert second.kind == "ZeroDivisionError"
    assert "Worker 1 failed with ZeroDivisionError" in first.message
    saved = torch.load(tmp_path / "last.ckpt")["state_dict"]
    weights = {name.removeprefix("net."): tensor for name, tensor in saved.items()}
    toy.assert_match([weights], toy.one_process(toy.combined(toy.data(12), 4, 1)))
