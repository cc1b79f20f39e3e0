"""Two test hosts whose ``MASTER_ADDR`` is a name that has only an IPv6 address."""

import sys

import pytest
import torch
import toy
from growing import TOKEN
from launching import job, needs_hosts
from real_network import PORT, site


@needs_hosts
@pytest.mark.parametrize("own_view", ["fd00::1", "127.0.1.1"])
@pytest.mark.parametrize("token", [{}, {"DISTRAIN_TOKEN": TOKEN}], ids=["plain", "token"])
@pytest.mark.parametrize(
    "settings", [{}, {"min_workers": 1, "recovery": {"max_restarts": 0}}], ids=["fixed", "elastic"]
)
def test_the_job_gives_the_weights_of_one_process(tmp_path, own_view, token, settings):
    with site(tmp_path, "a", "b") as net:
        for index in (0, 1):
            # Debian lets a host know its own name as 127.0.1.1.
            (names := tmp_path / f"names{index}").write_text(f"{'fd00::1' if index else own_view} first\n")
            net.hosts.run(index, f"mount --bind {names} /etc/hosts", "ip -4 address flush dev eth0")
            net.hosts.run(index, f"ip address add fd00::{index + 1}/64 dev eth0 nodad")
        net.boot()
        command = sys.executable, *job("trainer", timeouts={"startup": 40, "collective": 30}, **settings)
        variables = {"MASTER_ADDR": "first", "MASTER_PORT": PORT, "NNODES": 2} | token
        hosts = [net.run(name, *command, NODE_RANK=index, **variables) for index, name in enumerate("ab")]
        assert [host.finish() for host in hosts] == [0, 0], [host.output for host in hosts]
    results = [torch.load(tmp_path / f"weights{rank}.pt") for rank in (0, 1)]
    toy.assert_match(results, toy.one_process(toy.combined(toy.data(), 4)))
