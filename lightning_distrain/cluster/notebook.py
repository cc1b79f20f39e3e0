"""Runs a job from a notebook: every worker is a fork, and the notebook's own process only waits."""

import contextvars
import multiprocessing
import os
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from lightning_distrain.cluster import job, launcher, network, rendezvous
from lightning_distrain.cluster.membership import Placement
from lightning_distrain.errors import CommunicationError, ConfigurationError


def run_forked(placement: Placement, work: Callable[[], Any]) -> list[Any]:
    """Calls ``work`` in each of this host's workers. Returns their results, or raises the first failure."""
    if torch.cuda.is_initialized():
        raise ConfigurationError(
            "Workers cannot be forked from a notebook that has already used CUDA. "
            "Restart the kernel and leave the GPU alone until training starts, or use a script."
        )
    job.end_job()
    listener = network.listen(placement) if rendezvous.hosts_store(placement) else None
    placement = replace(placement, port=listener.getsockname()[1] if listener else placement.port)
    parent = os.getpid()

    def run_worker(local_rank: int, folder: Path) -> None:
        launcher.follow_parent(parent)
        os.environ.update(placement.sibling(local_rank).variables())
        job.inherit(placement.sibling(local_rank), listener)
        try:
            torch.save(work(), folder / str(local_rank))
        except BaseException:
            report = f"Worker {placement.rank + local_rank} failed:\n{traceback.format_exc()}"
            # Appended before this worker's sockets close, so the cause comes before its consequences.
            with open(folder / "failures", "a", encoding="utf-8") as failures:
                failures.write(report + "\0")
            launcher.exit_now(1)
        job.end_job()

    with tempfile.TemporaryDirectory(prefix="distrain-") as name:
        folder = Path(name)
        context = multiprocessing.get_context("fork")
        workers = [context.Process(target=run_worker, args=(index, folder)) for index in range(placement.local_size)]
        try:
            _start_from_new_thread(workers)
            failure = _wait_for(workers, placement.rank)
        finally:
            if listener:
                listener.close()
            for worker in workers:
                if worker.pid is not None:
                    worker.kill()
                    worker.join()
        if failure:
            reports = folder / "failures"
            raise CommunicationError(reports.read_text("utf-8").split("\0")[0] if reports.exists() else failure)
        # Written by our own fork into a private folder; the user's result may be any object.
        return [torch.load(folder / str(index), "cpu", weights_only=False) for index in range(len(workers))]


def _start_from_new_thread(workers: list[Any]) -> None:
    """OpenMP keeps a pool for each thread, and the fork of a thread that has used one hangs on it."""
    context = contextvars.copy_context()
    starter = threading.Thread(target=context.run, args=(lambda: [worker.start() for worker in workers],))
    starter.start()
    starter.join()


def _wait_for(workers: list[Any], first_rank: int) -> str | None:
    running: dict[int, BaseProcess] = dict(enumerate(workers, start=first_rank))
    while running:
        wait([worker.sentinel for worker in running.values()], timeout=0.2)
        for rank, worker in list(running.items()):
            if worker.exitcode:
                return f"Worker {rank} {launcher.describe_exit(worker.exitcode)}."
            if worker.exitcode == 0:
                del running[rank]
    return None
