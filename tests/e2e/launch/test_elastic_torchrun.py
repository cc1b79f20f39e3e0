"""Two real torchrun agents, whose workers are started again with restart counts that differ."""

import json
import os
import signal
import time
from contextlib import ExitStack

import mortal
import pytest
import torch
import toy
from harness import Program, free_port, run_program
from launching import SCRIPTS

RESUMING = {"min_workers": 1, "recovery": {"resume_folder": "resume"}}
# With a shared store, torchrun's own agents never agree on its address once a host has been added.
OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}


class Agents(ExitStack):
    def __init__(self, folder, nodes, settings, variables=None):
        super().__init__()
        self._folder, self._nodes, self._variables, self._port = folder, nodes, variables, free_port()
        self._script = SCRIPTS / "elastic_job.py", json.dumps(settings | {"timeouts": {"startup": 40}})
        self.started = []

    def start(self, *arguments):
        rendezvous = f"is_host={int(not self.started)},last_call_timeout=1,keep_alive_interval=1"
        command = ["torchrun", f"--nnodes={self._nodes}", "--max-restarts=2", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._port}", f"--rdzv-conf={rendezvous}"]
        agent = Program(*command, *self._script, *arguments, cwd=self._folder, variables=self._variables, warm=4)
        self.started.append(self.enter_context(agent))

    def wait_until_among(self, workers):
        (among := self._folder / "among").write_text("")
        self.started[0].wait_for(lambda: among.read_text() == str(workers), 60)

    def kill_worker_1(self):
        (self._folder / "die").touch()
        self.started[0].wait_for(lambda: not (self._folder / "die").exists())
        time.sleep(1)  # Worker 0 may be in a step that still counts two workers.

    def assert_ends_as_one_process(self, workers, global_batch):
        (self._folder / "hurry").touch()
        self.started[0].wait_for((self._folder / "done").exists, 60)
        if workers == 2:
            assert [agent.finish() for agent in self.started] == [0, 0]
        results = [torch.load(file) for file in self._folder.glob("weights*.pt")]
        assert len(results) == workers
        batches = toy.combined(toy.data(), global_batch, epochs=20)
        toy.assert_match(results, toy.one_process(batches, optimizer=mortal.sgd))


@pytest.mark.parametrize("settings", [{}, RESUMING], ids=["from the start", "resuming"])
def test_a_host_arrives_loses_its_worker_and_leaves(tmp_path, settings):
    with Agents(tmp_path, "1:2", settings, OWN_STORE) as agents:
        for workers in (1, 2):
            agents.start()
            agents.wait_until_among(workers)
        agents.kill_worker_1()
        agents.wait_until_among(2)
        os.kill(agents.started[1].process.pid, signal.SIGTERM)
        agents.wait_until_among(1)
        agents.assert_ends_as_one_process(workers=1, global_batch=4)
        assert ("Restored all states" in agents.started[0].output) == bool(settings)


def test_workers_meet_again_in_the_store_that_torchrun_keeps(tmp_path):
    """Only the second agent counts a restart, because the first one's worker outlives the loss."""
    with Agents(tmp_path, "2", RESUMING) as agents:
        agents.start()
        agents.start()
        agents.wait_until_among(2)
        agents.kill_worker_1()
        agents.wait_until_among(2)
        place = f"127.0.0.1:{(tmp_path / 'port').read_text()}"
        assert len(json.loads(run_program("distrain", "status", place, "--json", cwd=tmp_path, warm=0))["hosts"]) == 2
        agents.assert_ends_as_one_process(workers=2, global_batch=8)


def test_a_fixed_num_nodes_is_refused_when_fewer_have_come(tmp_path):
    with Agents(tmp_path, "1:2", {}, OWN_STORE) as agents:
        agents.start(2)
        assert agents.started[0].finish() == 1
        assert "num_nodes=2, but the job was started with 1 host(s)" in agents.started[0].output
        assert "leave num_nodes out" in agents.started[0].output
