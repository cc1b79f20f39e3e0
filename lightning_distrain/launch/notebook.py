"""Runs a job from a notebook: every worker is a fork, and the notebook's own process only waits."""

import contextvars
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.launch import current_job, systems
from lightning_distrain.launch.launcher import Launcher
from lightning_distrain.launch.processes import follow_parent
from lightning_distrain.launch.supervisor import Supervisor
from lightning_distrain.membership import attempts, process, rendezvous, routes
from lightning_distrain.membership.elastic import rendezvous_server
from lightning_distrain.membership.placement import Placement, Request, place


def run_forked(placement: Placement, config: DistributedConfig, work: Callable[[], Any]) -> list[Any]:
    """Call ``work`` in each of this host's workers. Return their results, or raise the first failure."""
    systems.check_forking()
    if torch.cuda.is_initialized():
        raise ConfigurationError(
            "Workers cannot be forked from a notebook that has already used CUDA. "
            "Restart the kernel and leave the GPU alone until training starts, or use a script."
        )
    current_job.end_job()
    parent, context = os.getpid(), multiprocessing.get_context("fork")

    def run_worker(own: Placement, variables: dict[str, str], listener: socket.socket | None) -> None:
        follow_parent(parent)
        os.environ.update(variables)
        current_job.inherit(own, listener, config)
        try:
            result, running = work(), current_job.current_job()
            if running is not None and running.is_detached:
                current_job.end_job()
            torch.save(result, draft := folder / f"draft{own.slot}")
            draft.replace(folder / f"result{(running.placement if running else own).rank:05}-{own.slot}")
        except BaseException as error:
            if (running := current_job.current_job()) is not None:
                running.note_failure(error)
            report = f"Worker {own.rank} failed:\n{traceback.format_exc()}"
            # Appended before this worker's sockets close, so the cause comes before its consequences.
            with open(folder / "failures", "a", encoding="utf-8") as failures:
                failures.write(report + "\0")
            if config.min_workers is not None and not _is_stop(error):
                print(report, file=sys.stderr)
            process.exit_now(1 if config.min_workers is None or not _is_stop(error) else process.STOPPED_STATUS)
        current_job.end_job()

    def start(variables: dict[str, str], listener: socket.socket | None = None) -> _Fork:
        own = replace(placement.sibling(int(variables["LOCAL_RANK"])), port=int(variables["MASTER_PORT"]))
        own = place(Request(), os.environ | variables) if placement.most_hosts else own
        return _Fork(context.Process(target=run_worker, args=(own, variables, listener)))

    def run_fixed() -> str | None:
        with routes.current().listen(placement) if rendezvous.hosts_store(placement) else nullcontext() as listener:
            first = replace(
                placement, port=routes.current().job_port(placement, listener) if listener else placement.port
            )
            launcher = Launcher(partial(start, listener=listener))
            launcher.launch(map(first.sibling, range(first.local_size)))
            return launcher.wait()

    with tempfile.TemporaryDirectory(prefix="distrain-") as name, ExitStack() as cleanup:
        folder = Path(name)
        routes.open_for(placement, config.timeouts.startup)
        cleanup.callback(routes.close)
        if config.min_workers is None:
            failure = run_fixed()
        else:
            failure = Supervisor(placement, config, start, serve=partial(_serve_in_a_fork, cleanup)).run()
        if failure:
            reports = (folder / "failures").read_text("utf-8").split("\0") if (folder / "failures").exists() else []
            raise CommunicationError(reports[0] if reports and config.min_workers is None else failure)
        # Written by our own fork into a private folder; the user's result may be any object.
        return [torch.load(path, "cpu", weights_only=False) for path in sorted(folder.glob("result*"))]


class _Fork:
    """Starts a forked process, and gives it the interface of ``subprocess.Popen``."""

    def __init__(self, process: BaseProcess) -> None:
        # From a new thread, because the fork of a thread that has used OpenMP hangs on its pool.
        starter = threading.Thread(target=contextvars.copy_context().run, args=(process.start,))
        starter.start()
        starter.join()
        if process.pid is None:
            raise CommunicationError("A worker could not be forked. The cause is printed above.")
        self.pid, self.kill, self.wait, self._process = process.pid, process.kill, process.join, process

    def poll(self) -> int | None:
        return self._process.exitcode


def _serve_in_a_fork(cleanup: ExitStack, listener: socket.socket, placement: Placement, timeout: float) -> dist.Store:
    """Run the rendezvous server in a process of its own, and return a client of it.

    The server's thread looks up the name of each client. A worker that is forked meanwhile would inherit the C
    library's lock for that, and hang at its own first look-up.
    """
    parent, address = os.getpid(), rendezvous.local_address(listener)

    def run() -> None:
        follow_parent(parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _server = rendezvous_server.serve(listener, placement, timeout)
        threading.Event().wait()

    with listener:
        server = _Fork(multiprocessing.get_context("fork").Process(target=run))
    cleanup.callback(server.wait)
    cleanup.callback(server.kill)
    store = attempts.keys_of(dist.TCPStore(*address, wait_for_workers=False))
    store.wait([rendezvous_server.OWNER])
    return store


def _is_stop(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code == process.STOPPED_STATUS
