"""Runs a function on real worker processes, or a script in a fresh interpreter, under a deadline."""

import atexit
import faulthandler
import json
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import psutil
import pytest
import simulated_gpu
import torch

from lightning_distrain.comm import segment
from lightning_distrain.config import compressor_for, takes_local_steps
from lightning_distrain.launch import current_job
from lightning_distrain.membership.process import exit_now
from lightning_distrain.replica import replica

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = 120
TRANSPORTS = ["memory", "gloo"]
EXCHANGES = [
    {"transport": transport, "strategy": strategy}
    for strategy in ("all_reduce", "hierarchical", "all_reduce", "parameter_server")
    for transport in TRANSPORTS
]
EXCHANGES.pop(4)  # An odd number, so that no value of a grid's axis always gets the same one.
exchange = dict(EXCHANGES[0])
"""How the workers of the current test exchange, unless it says so itself. ``conftest.py`` sets it."""
gpus = None
"""Which GPUs the workers of the current test see: "real", "simulated" or None. ``conftest.py`` sets it."""

# Importing Lightning takes seconds, so workers are forked from a server that has done it once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests" / "support"), str(ROOT)])


@dataclass
class Raised:
    kind: str
    message: str
    trace: str


def free_port():
    """Below those that the system hands out, or another job's socket could take it before it is used."""
    while True:
        port = 20_000 + secrets.randbelow(9000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def torchrun_variables(size):
    port = free_port()
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]


def on_hosts(*sizes):
    """The variables for hosts of so many workers each, all on loopback."""
    places = [
        {"GROUP_RANK": host, "GROUP_WORLD_SIZE": len(sizes), "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": size}
        for host, size in enumerate(sizes)
        for local_rank in range(size)
    ]
    return [shared | place for shared, place in zip(torchrun_variables(len(places)), places, strict=True)]


def _visible_gpus():
    """The variables that make the shared jobs run on GPUs, or hide these, as a plain loop would take one."""
    return {"TEST_ACCELERATOR": "cuda"} if gpus else {"CUDA_VISIBLE_DEVICES": ""}


def _exchange_by(strategy):
    """Uncompressed, every synchronous strategy must behave as all_reduce does. The last worker is a host by itself."""
    connect = replica.connect

    def connect_otherwise(config, comm):
        is_plain = compressor_for(config) is None and not takes_local_steps(config) and not config.shared_memory
        if config.sync_strategy == "all_reduce" and is_plain and config.parallelism == "data":
            config = replace(config, sync_strategy=strategy)
            if comm.job.placement.num_hosts == 1:
                comm.hosts = lambda: tuple(filter(None, [comm.ranks[:-1], comm.ranks[-1:]]))
        return connect(config, comm)

    replica.connect = connect_otherwise


def _work(function, args, kwargs, variables, transport, strategy, gpus, folder, index):
    if gpus == "simulated":
        simulated_gpu.install()
    if transport == "gloo":
        segment.MAX_WORKERS = 0
    _exchange_by(strategy)
    multiprocessing.set_start_method("fork", force=True)  # Or each loader worker would import everything again.
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(folder)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(DEADLINE - 5)
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        result = Raised(type(error).__name__, str(error), traceback.format_exc())
        if (running := current_job.current_job()) and not isinstance(error, current_job.CommunicationError):
            running.store.post_failure(error)
    torch.save(result, Path(folder) / f"result{index}")
    exit_now(0)


def skip_if_torch_is_too_old(output):
    if torch.__version__ < "2.13" and "Sharding needs torch 2.13" in output:
        pytest.skip("sharding needs torch 2.13")


def outcomes(size, function, *args, variables=None, transport=None, strategy=None, **kwargs):
    """Each worker's return value, or ``Raised``, or None if it died."""
    transport, strategy = transport or exchange["transport"], strategy or exchange["strategy"]
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            _CONTEXT.Process(
                target=_work,
                args=(function, args, kwargs, _visible_gpus() | own, transport, strategy, gpus, folder, index),
            )
            for index, own in enumerate(variables or torchrun_variables(size))
        ]
        try:
            for worker in workers:
                worker.start()
            deadline = time.monotonic() + DEADLINE
            for worker in workers:
                worker.join(max(0, deadline - time.monotonic()))
            hanging = [index for index, worker in enumerate(workers) if worker.is_alive()]
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        files = [Path(folder) / f"result{index}" for index in range(len(workers))]
        results = [torch.load(file, "cpu", weights_only=False) if file.exists() else None for file in files]
    skip_if_torch_is_too_old(" ".join(result.message for result in results if isinstance(result, Raised)))
    assert not hanging, f"workers {hanging} hang; the others gave {results}"
    return results


def run_workers(size, function, *args, **kwargs):
    results = outcomes(size, function, *args, **kwargs)
    traces = [f"worker {rank}: {result.trace}" for rank, result in enumerate(results) if isinstance(result, Raised)]
    assert not traces, "\n".join(traces)
    return results


def run_hosts(sizes, function, *args, **kwargs):
    return run_workers(sum(sizes), function, *args, variables=on_hosts(*sizes), **kwargs)


def run_alone(function, *args, **kwargs):
    """In a process of its own that no launcher has started."""
    return run_workers(1, function, *args, variables=[{}], **kwargs)[0]


def messages(size, function, *args, **kwargs):
    """The error message of each worker, all of which must fail."""
    results = outcomes(size, function, *args, **kwargs)
    assert all(isinstance(result, Raised) for result in results), results
    return [result.message for result in results]


@cache
def _warm_python():
    command = [sys.executable, str(ROOT / "tests" / "support" / "warm_python.py")]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.stdin.close)
    return server


class _WarmProcess:
    """In the terms of ``subprocess.Popen``."""

    def __init__(self, order):
        self._status, self.returncode = Path(order["status"]), None
        print(json.dumps(order), file=_warm_python().stdin, flush=True)
        self.pid = int(_warm_python().stdout.readline())

    def poll(self):
        self.returncode = int(self._status.read_text()) if self._status.exists() else None
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.01)


class Program:
    """A command whose descendants can all be found, by their session or a mark in their environment.

    With ``warm``, it is a Python script or an installed command, and it and so many of its workers do not have to
    import Lightning.
    """

    def __init__(self, *command, cwd, variables=None, warm=None):
        self._mark = uuid.uuid4().hex
        self._log = Path(cwd) / f"{self._mark}.log"
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "TEST_MARK": self._mark}
        environment |= {name: str(value) for name, value in (_visible_gpus() | (variables or {})).items()}
        if warm is not None:
            self._log.touch()
            script = [] if command[0] == sys.executable else [shutil.which(command[0], path=path)]
            order = {"arguments": [*script, *map(str, command[1:])], "cwd": str(cwd), "variables": environment}
            self.process = _WarmProcess(
                order | {"log": str(self._log), "status": f"{self._log}.status", "blanks": warm}
            )
            return
        with open(self._log, "wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        alive = (each for each in psutil.process_iter(["environ", "status"]) if each.info["status"] != "zombie")
        return [each for each in alive if self._is_ours(each)]

    def listening_addresses(self):
        sockets = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def _is_ours(self, process):
        with suppress(ProcessLookupError):
            is_marked = (process.info["environ"] or {}).get("TEST_MARK") == self._mark
            return is_marked or os.getsid(process.pid) == self.process.pid

    def wait_for(self, condition, seconds=DEADLINE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out; output so far:\n{self.output}"
            time.sleep(0.05)

    def finish(self, seconds=DEADLINE):
        """The exit status. No process may be left behind."""
        self.wait_for(lambda: self.process.poll() is not None, seconds)
        self.wait_for(lambda: not self.processes(), 10)
        return self.process.returncode


def run_program(*command, cwd, variables=None, succeeds=True, seconds=DEADLINE, warm=None):
    with Program(*command, cwd=cwd, variables=variables, warm=warm) as program:
        status = program.finish(seconds)
        skip_if_torch_is_too_old(program.output)
        assert (status == 0) == succeeds, f"exit status {status}:\n{program.output}"
        return program.output
