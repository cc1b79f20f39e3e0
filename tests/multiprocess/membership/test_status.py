"""``distrain status`` of a job with a token."""

import os
import time

import growing
from counting import Job
from harness import run_workers
from mortal import Fate

from lightning_distrain.app.job_client import JobClient


class UntilAnswered(Fate):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def reach(self, place, is_collective=False):
        (self._folder / "come").touch()
        while not (self._folder / "answered").exists():
            time.sleep(0.02)


def train_or_ask(folder):
    if os.environ["TEST_HOST"] != "2":
        return Job(folder, "fabric", fate=UntilAnswered(folder)).run_on_a_host(2)
    growing.wait_until_asked(folder, 2)
    try:
        return JobClient("127.0.0.1", int(os.environ["MASTER_PORT"])).status()
    finally:
        (folder / "answered").touch()


def test_every_host_has_an_address(tmp_path):
    *_, status = run_workers(3, train_or_ask, tmp_path, variables=growing.hosts(3, "2:3"))
    assert [host["address"] for host in status["hosts"]] == ["127.0.0.1"] * 2
