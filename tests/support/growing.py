"""The planned job under ``NNODES=MIN:MAX``, on hosts that are processes on loopback."""

import os
import time
from pathlib import Path

import mortal
import planned
from harness import free_port

from lightning_distrain.launch import current_job

TOKEN = "5f0c2b1e8a7d4c39b6e1f2a04d7c8e9153a6b0cd2e4f7a18"


def hosts(count, nnodes, **more):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NNODES": nnodes, "DISTRAIN_TOKEN": TOKEN} | more
    return [shared | {"TEST_HOST": index} | ({} if index else {"NODE_RANK": 0}) for index in range(count)]


class Waiting(mortal.Fate):
    """From its ``step``-th forward pass on, worker 0 waits for joiners until the job has had ``size`` workers."""

    def __init__(self, folder, step, size, deaths=None):
        super().__init__()
        self._folder, self._step, self._size, self.deaths_by_host, self._passes = folder, step, size, deaths or {}, 0

    def reach(self, place, is_collective=False):
        job = current_job.current_job()
        if place != "forward" or job.is_detached:
            return
        self._passes += 1
        (self._folder / f"had{job.placement.world_size}").touch()
        if self.deaths_by_host.get(int(os.environ["TEST_HOST"])) == self._passes and mortal.is_original():
            mortal.die()
        if job.placement.rank == 0 and self._passes >= self._step and not (self._folder / f"had{self._size}").exists():
            (self._folder / "come").touch()
            deadline = time.monotonic() + 30
            while time.monotonic() < deadline and not self._is_joining(job):
                time.sleep(0.02)
            time.sleep(0.1)

    def _is_joining(self, job):
        return job.quorum.joiners() or job.placement.world_size >= self._size


class WaitingAfterALoss(Waiting):
    """A worker that is left alone waits for another."""

    def __init__(self, folder, deaths):
        super().__init__(folder, 10**9, 2, deaths)

    def reach(self, place, is_collective=False):
        super().reach(place)
        job, deadline = current_job.current_job(), time.monotonic() + 30
        while place == "forward" and job.placement.world_size == 1 and time.monotonic() < deadline:
            if job.quorum.joiners():
                return time.sleep(0.1)
            time.sleep(0.02)


def wait_until_asked(folder, founders):
    while int(os.environ["TEST_HOST"]) >= founders and not (folder / "come").exists():
        time.sleep(0.02)


def on_a_host(front_end, settings, kind, folder, founders, fate, **options):
    """The founders have the planned job's global batch between them."""
    planned.WORKERS, planned.BATCH = founders, planned.WORKERS * planned.BATCH // founders
    planned.note_size = note_size
    mortal.as_in_a_notebook()
    wait_until_asked(folder, founders)
    planned.RUN[front_end](settings, kind, folder, fate, **options)


def note_size(folder, batch):
    job = current_job.current_job()
    with open(Path(folder) / f"host{os.environ['TEST_HOST']}.sizes", "a") as file:
        print(job.placement.world_size, len(batch[0]), file=file)


def sizes(folder, host, workers):
    """The batch sizes that a host had while the job had so many workers."""
    rows = (line.split() for line in (folder / f"host{host}.sizes").read_text().splitlines())
    return [int(size) for count, size in rows if int(count) == workers]
