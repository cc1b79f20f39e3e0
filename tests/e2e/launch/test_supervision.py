"""min_workers in real scripts, under our launcher and torchrun, and on test hosts."""

import json
import os
import re
import signal
import sys
import time

import pytest
import torch
from harness import ROOT, Program, run_program, skip_if_torch_is_too_old
from launching import SCRIPTS, needs_hosts, torchrun
from mortal import Diary
from replacements import all_weights
from survivors import assert_each_sample_once, linear
from toy import assert_match

from benchmarks import fault_rig, ledger_job


def script(front_end, deaths=None, pace=0, epochs=3, **settings):
    settings = {"min_workers": 1, "lr_scaling": "linear"} | settings
    return [SCRIPTS / "mortal_job.py", front_end, json.dumps(settings), json.dumps(deaths or {}), pace, epochs]


def test_the_exit_status_is_the_jobs_though_worker_0_was_killed_and_replaced(tmp_path):
    command = script("trainer", {0: ("forward", 3)}, 1.5, num_workers=2)
    with Program(sys.executable, *command, cwd=tmp_path, warm=0) as program:
        program.wait_for(Diary(tmp_path).entries)
        assert program.listening_addresses() == {"127.0.0.1"}
        assert program.finish() == 0, program.output
    assert "Worker 0 has ended. Going on with 1 of 2 workers." in program.output
    assert "Traceback" not in program.output
    assert_match(all_weights(tmp_path, 2), Diary(tmp_path).one_process(linear(2)))


def test_a_worker_that_raises_after_training_fails_the_job(tmp_path):
    (tmp_path / "fail afterwards").touch()
    command = script("fabric", num_workers=2, recovery={"max_restarts": 0})
    assert "The first cause: worker 1 failed with ZeroDivisionError" in run_program(
        sys.executable, *command, cwd=tmp_path, succeeds=False, warm=0
    )


def test_nothing_is_left_when_the_launcher_is_killed(tmp_path):
    with Program(sys.executable, *script("fabric", epochs=10**6, num_workers=2), cwd=tmp_path) as program:
        program.wait_for(lambda: Diary(tmp_path).entries() and len(program.processes()) == 4)
        oldest = sorted(program.processes(), key=lambda process: process.pid)
        oldest[1].suspend()
        program.process.kill()
        assert program.finish() == -signal.SIGKILL


def test_torchrun_restarts_resume_from_the_step_that_the_survivor_reached(tmp_path):
    command = script("trainer", {0: ("forward", 20)}, 0.5, recovery={"resume_folder": "resume"})
    output = run_program(*torchrun(2), "--max-restarts=1", *command, cwd=tmp_path, warm=4)
    assert "Restored all states from the checkpoint at resume/interrupted.ckpt" in output
    assert_match(all_weights(tmp_path, 2), Diary(tmp_path).one_process(linear(2)))
    assert_each_sample_once(Diary(tmp_path))


@pytest.fixture
def rig():
    with fault_rig.rig(hosts=3) as made:
        yield made


def small_job(workers, **recovery):
    return {"job": "small", "settings": {"num_workers": workers, "min_workers": 1, "recovery": recovery}}


def has_stepped_with(run, workers, since=0):
    return any(own[-1]["workers"] == workers and own[-1]["time"] > since for own in run.steps().values())


def assert_agree(run, workers):
    assert len(run.ends()) == workers, run.output()
    assert len({tuple(end["weights"]) for end in run.ends()}) == 1


@needs_hosts
def test_hosts_are_lost_started_again_and_cut_off(rig):
    """One test, as a job on test hosts is slow to start."""
    with rig.run(task := small_job(3, heartbeat_timeout=2), hosts=3) as run:
        run.wait_for(lambda: len(run.steps()) == 3)
        for host in (0, 2):
            os.killpg(run.launchers[host], signal.SIGKILL)
            assert run.statuses[host](30) == -signal.SIGKILL
        run.wait_for(lambda: has_stepped_with(run, 1))
        for workers, host in enumerate((2, 0), start=2):
            rig.start_host(run, host, task)
            run.wait_for(lambda workers=workers, now=time.monotonic(): has_stepped_with(run, workers, now))  # noqa: B008

        rig.hosts.set_link(1, up=False)
        assert run.statuses[1](60) == 1
        assert "the other side of the network may be going on" in run.output()
        assert (run.folder / "checkpoints" / "interrupted.ckpt").exists()
        assert run.finish(60)[3:] == [0, 0]
        assert_agree(run, 2)
    rig.hosts.set_link(1, up=True)

    # The halves have one checkpoint folder, so only one of them goes on.
    with rig.run(small_job(4, heartbeat_timeout=2), hosts=2) as run:
        run.wait_for(lambda: len(run.steps()) == 4)
        rig.hosts.set_link(1, up=False)
        run.wait_for(lambda: 1 in [status(0) for status in run.statuses])
        assert "is going on in the same folder" in run.output()
        assert sorted(run.finish(60)) == [0, 1]
        assert_agree(run, 2)


def ledger_task(front_end):
    recovery = {"heartbeat_timeout": 1.5, "resume_folder": "{folder}/host{host}"}
    settings = {"num_workers": ledger_job.WORKERS, "min_workers": 1, "recovery": recovery}
    return {"job": "ledger", "data": "indexed", "front_end": front_end, "settings": settings}


def assert_undisturbed(run, workers):
    ends = [torch.load(path) for path in run.folder.glob("*.end")]
    assert len(ends) == workers, run.output()
    assert_match([each["weights"] for each in ends], dict(ledger_job.undisturbed(ends[0]["epochs"])), 1e-9)


@needs_hosts
def test_the_second_of_two_hosts_goes_on_when_the_first_loses_power(rig):
    with rig.run(ledger_task("trainer"), hosts=2) as run:
        run.wait_for(lambda: len(run.steps()) == 4)
        rig.hosts.set_link(0, up=False)
        os.killpg(run.launchers[0], signal.SIGKILL)
        run.wait_for(lambda: has_stepped_with(run, 2))
        assert run.finish(60) == [-signal.SIGKILL, 0], run.output()
        assert_undisturbed(run, 2)


@needs_hosts
@pytest.mark.parametrize("behind", [0, 1])
def test_without_shared_storage_both_halves_go_on_and_the_one_behind_joins_the_other(rig, behind):
    with rig.run(ledger_task("fabric"), hosts=2) as run:
        run.wait_for(lambda: len(run.steps()) == 4)
        founders = {pid: steps[0]["host"] for pid, steps in run.steps().items()}
        rig.hosts.set_link(1, up=False)
        run.wait_for(lambda: all(run.steps()[pid][-1]["workers"] == 2 for pid in founders))
        ahead = next(pid for pid, host in founders.items() if host != behind)
        os.killpg(run.launchers[behind], signal.SIGSTOP)
        run.wait_for(lambda count=len(run.steps()[ahead]): len(run.steps()[ahead]) > count + 200)  # noqa: B008
        os.killpg(run.launchers[behind], signal.SIGCONT)
        rig.hosts.set_link(1, up=True)
        run.wait_for(lambda now=time.monotonic(): has_stepped_with(run, 4, now))  # noqa: B008
        assert {founders[pid] for pid in run.alive() if pid in founders} == {1 - behind}
        assert run.finish(60) == [0, 0], run.output()
        assert_undisturbed(run, 4)


@needs_hosts
def test_under_hybrid_a_host_is_cut_off_or_lost_and_cannot_come_back(rig):
    skip_if_torch_is_too_old("Sharding needs torch 2.13")
    task = small_job(4, heartbeat_timeout=2)
    task["settings"] |= {"parallelism": "hybrid", "gradient_compression": True}
    with rig.run(task, hosts=2) as run:
        run.wait_for(lambda: len(run.steps()) == 4)
        rig.hosts.set_link(1, up=False)
        assert run.statuses[1](60) == 1
        assert run.finish(60) == [0, 1], run.output()
        assert len(run.ends()) == 2
    rig.hosts.set_link(1, up=True)

    with rig.run(task, hosts=2) as run:
        run.wait_for(lambda: len(run.steps()) == 4)
        os.killpg(run.launchers[1], signal.SIGKILL)
        assert run.statuses[1](30) == -signal.SIGKILL
        run.wait_for(lambda: has_stepped_with(run, 2))
        rig.start_host(run, 1, task)
        assert run.statuses[2](60) == 1
        assert "cannot join a running job" in run.output()
        assert run.finish(60)[0] == 0


@needs_hosts
def test_a_small_run_of_the_ledger_benchmark_uses_each_sample_once(tmp_path):
    command = [sys.executable, "-m", "benchmarks.faults", "--parts=ledger", "--faults=18", "--run-length=3"]
    output = run_program(*command, cwd=tmp_path, variables={"PYTHONPATH": ROOT}, seconds=220)
    assert len(re.findall(r"\| 1 \| 3 \| 0 \| \d+ \| 0 \| 0 \| 0 \| 1 \|", output)) == 6, output


@needs_hosts
def test_the_fault_benchmark_kills_workers_at_random(tmp_path):
    command = [sys.executable, "-m", "benchmarks.faults", "--parts=kills", "--kills=5"]
    output = run_program(*command, cwd=tmp_path, variables={"PYTHONPATH": ROOT}, seconds=200)
    assert output.count("| 1 | 5 | 1 | 1 | 0 |") == 1, output
