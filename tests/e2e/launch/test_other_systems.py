"""One host of Windows or macOS, as far as ``other_system.py`` and a renamed loopback interface can simulate it."""

import sys

import pytest
import torch
import toy
from harness import run_program
from launching import SCRIPTS, needs_hosts

from benchmarks.hosts import Hosts


@needs_hosts
@pytest.mark.parametrize(("platform", "loopback"), [("win32", "Loopback1"), ("darwin", "lo0")])
def test_two_workers_give_the_weights_of_one_process(tmp_path, platform, loopback):
    with Hosts(1) as host:
        host.run(0, "ip link set lo down", f"ip link set lo name {loopback}", f"ip link set {loopback} up")
        command = sys.executable, SCRIPTS / "other_system_job.py", platform, *toy.FRONT_ENDS
        output = run_program(*host.prefix(0, tmp_path), *command, cwd=tmp_path)
    assert "it needs Linux" in output  # Said of shared memory.
    exact, compressed = zip(*(torch.load(tmp_path / f"weights{rank}.pt") for rank in (0, 1)), strict=True)
    for results in zip(*exact, strict=True):
        toy.assert_match(results, toy.one_process(toy.combined(toy.data(), 4)))
    toy.assert_identical(compressed)
