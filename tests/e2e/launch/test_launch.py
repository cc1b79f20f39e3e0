"""Real scripts under each launcher give the weights of one process."""

import json
import pickle
import shutil
import socket
import sys
from contextlib import ExitStack

import pytest
import torch
import toy
from harness import ROOT, Program, free_port, outcomes, run_program, run_workers
from launching import SCRIPTS, job, needs_hosts
from torch.utils.data import DataLoader

from benchmarks import hosts
from lightning_distrain.data.loader_workers import outlast_sigterm
from lightning_distrain.launch import command as commands


def assert_trained(folder, workers):
    results = [torch.load(file) for file in sorted(folder.glob("weights*.pt"))]
    assert len(results) == workers
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(), 2 * workers)))


@pytest.mark.parametrize(("front_end", "workers", "warm"), [("trainer", 3, 2), ("plain", 2, None)])
def test_a_script_starts_its_own_workers_and_listens_on_loopback_only(tmp_path, front_end, workers, warm):
    command = sys.executable, *job(front_end, "pause=0.2", num_workers=workers)
    with Program(*command, cwd=tmp_path, warm=warm) as program:
        program.wait_for((tmp_path / "pid0").exists)
        assert program.listening_addresses() == {"127.0.0.1"}
        assert program.finish() == 0, program.output
    assert program.output.count("global batch") == 1
    assert_trained(tmp_path, workers)


CLI = """
import os, torch, lightning as L
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

cli = LightningCLI(BoringModel, run=False)
cli.trainer.fit(cli.model)
torch.save([os.getcwd(), cli.trainer.strategy.config.warmup_steps], f"{cli.trainer.global_rank}.pt")
"""


def test_lightning_cli_imports_us_from_a_file_in_another_folder(tmp_path):
    strategy = "{class_path: lightning_distrain.DistrainStrategy, init_args: {warmup_steps: 3}}"
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.yaml").write_text(
        f"trainer: {{strategy: {strategy}, devices: 2, max_steps: 2, accelerator: cpu}}"
    )
    (tmp_path / "cli.py").write_text(CLI)
    run_program(sys.executable, tmp_path / "cli.py", "--config=jobs/a.yaml", cwd=tmp_path, warm=1)
    assert [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)] == [[str(tmp_path), 3]] * 2


def test_workers_start_where_the_script_did_though_it_left_before_importing_us(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["./code/train.py"])
    assert commands._first_directory("/project/./code/train.py") == "/project"


@needs_hosts
@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")
def test_mpirun(tmp_path):
    with hosts.Hosts(1) as cluster:  # mpirun listens on every interface.
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
        run_program(*cluster.prefix(0, tmp_path), *mpirun, sys.executable, *job("fabric"), cwd=tmp_path)
    assert_trained(tmp_path, 2)


@pytest.mark.parametrize("front_end", toy.FRONT_ENDS)
def test_the_variables_that_srun_sets(front_end):
    shared = {"SLURM_NTASKS": 3, "SLURM_NTASKS_PER_NODE": 3, "SLURM_NNODES": 1, "SLURM_NODEID": 0}
    shared |= {"SLURM_JOB_ID": free_port(), "SLURM_JOB_NAME": "train", "SLURM_NODELIST": "localhost"}
    variables = [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(3)]
    results = run_workers(3, toy.train, front_end, variables=variables)
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(), 6)))


def on_hosts(folder, commands):
    with hosts.Hosts(len(commands)) as cluster, ExitStack() as stack:
        programs = [
            stack.enter_context(
                Program(*cluster.prefix(index, folder), *command, cwd=folder, variables=cluster.variables(index))
            )
            for index, command in enumerate(commands)
        ]
        return [(program.finish(150), program.output) for program in programs]


@needs_hosts
def test_two_hosts_with_two_workers_each(tmp_path):
    results = on_hosts(tmp_path, [[sys.executable, *job("trainer", num_workers=4)]] * 2)
    assert [status for status, _ in results] == [0, 0], results
    assert "4 on 2 hosts" in results[0][1]
    assert_trained(tmp_path, 4)


PODS = """
import torch, toy
trainer = toy.trainer(devices=2, num_nodes=2, max_epochs=2)
trainer.fit(module := toy.Module(), torch.utils.data.DataLoader(toy.data(), 2))
torch.save(toy.weights(module), f"weights{trainer.global_rank}.pt")
"""


def test_kubeflows_pods_each_start_a_worker_for_each_device(tmp_path):
    (tmp_path / "pods.py").write_text(PODS)
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        command = sys.executable, tmp_path / "pods.py"
        pods = [
            stack.enter_context(Program(*command, cwd=tmp_path, variables=shared | {"RANK": rank})) for rank in (0, 1)
        ]
        assert [pod.finish() for pod in pods] == [0, 0], [pod.output for pod in pods]
    assert_trained(tmp_path, 4)


def test_torchrun_hosts_of_unequal_size():
    shared = {"WORLD_SIZE": 3, "GROUP_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    places = [(0, 0, 1), (1, 0, 2), (1, 1, 2)]
    variables = [
        shared | {"RANK": rank, "GROUP_RANK": host, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": size}
        for rank, (host, local, size) in enumerate(places)
    ]
    results = run_workers(3, toy.train, "trainer", variables=variables)
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(), 6)))


def test_two_hosts_with_one_node_rank():
    shared = {"NNODES": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    results = outcomes(3, toy.train, "fabric", variables=[shared | {"NODE_RANK": rank} for rank in (0, 1, 1)])
    assert all("Two workers claim rank 1" in result.message for result in results)


def test_a_notebook(tmp_path):
    assert "the notebook is done" in run_program(
        sys.executable, "-c", (SCRIPTS / "notebook.py").read_text(), cwd=tmp_path
    )


@pytest.mark.parametrize("order", ["before", "after"])
def test_pytorch_lightning(tmp_path, order):
    output = run_program(sys.executable, SCRIPTS / "standalone.py", order, cwd=tmp_path, warm=1)
    assert "worker 0 is done" in output
    assert "worker 1 is done" in output


def test_a_sweep_of_a_users_hydra_app_gives_each_job_its_workers_and_one_folder(tmp_path):
    overrides = ["+distributed=distrain", "distributed.num_workers=2,1,3", "hydra.job.chdir=true"]
    run_program(sys.executable, SCRIPTS / "own_app.py", "-m", *overrides, cwd=tmp_path, warm=3)
    (sweep,) = tmp_path.glob("multirun/*/*")
    assert not (tmp_path / "outputs").exists()
    for number, workers in enumerate([2, 1, 3]):
        assert_trained(sweep / str(number), workers)


def test_a_busy_port_is_refused_before_any_worker_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [sys.executable, *job("trainer", num_workers=2)]
        output = run_program(*command, cwd=tmp_path, variables={"MASTER_PORT": port}, succeeds=False, warm=0)
    assert output.count(f"Port {port} is in use") == 1


@pytest.mark.parametrize("name", ["trainer_script", "fabric_script", "plain_loop", "profiled_loop", "own_compressor"])
def test_an_example_learns(tmp_path, name):
    output = run_program(sys.executable, ROOT / "examples" / f"{name}.py", cwd=tmp_path, warm=3)
    assert float(output.rpartition("accuracy ")[2][:5]) > 0.9


@pytest.mark.parametrize("mode", ["sharded", "tensor", "pipeline", "hybrid"])
def test_the_example_of_a_split_model_learns(tmp_path, mode):
    output = run_program(sys.executable, ROOT / "examples" / "split_model.py", mode, cwd=tmp_path, warm=3)
    assert float(output.rpartition("accuracy ")[2][:5]) > 0.9


@needs_hosts
def test_the_benchmark_runs_and_counts_bytes_on_the_interface(tmp_path):
    options = ["--jobs=text", "--links=1gbit", "--rounds=1", "--round-steps=2", "--seeds=1", "--quality-steps=3"]
    methods = ["no_communication", "ddp", "distrain", "distrain_compressed"]
    options += ["--parts", "speed", "quality", "--methods", *methods, "--plot=quality.png"]
    command = [sys.executable, "-m", "benchmarks.exchange", *options, "--json=result.json"]
    output = run_program(*command, cwd=tmp_path, variables={"PYTHONPATH": ROOT}, seconds=200)
    assert "| quantize, 2 bits (the default) |" in output
    assert (tmp_path / "quality.png").read_bytes().startswith(b"\x89PNG")
    speed = json.loads((tmp_path / "result.json").read_text())["speed"]["text"]["1gbit"]
    sent = {method: rounds[0][1] for method, rounds in speed.items()}
    assert sent["distrain"] == pytest.approx(sent["ddp"], rel=0.02)
    assert sent["distrain_compressed"] < sent["ddp"] / 12


def test_a_loader_that_outlasts_sigterm_can_still_be_spawned():
    outlast_sigterm(loader := DataLoader(range(4), 2, num_workers=1, worker_init_fn=print))
    assert pickle.loads(pickle.dumps(loader.worker_init_fn)).own is print
