"""Ray Train on two test hosts, which it gives unequal numbers of workers."""

import secrets
import sys
import tempfile
from importlib.util import find_spec

import pytest
import torch
import toy
from launching import SCRIPTS, needs_hosts
from real_network import site

pytestmark = [needs_hosts, pytest.mark.skipif(find_spec("ray") is None, reason="needs Ray")]


def test_each_front_end_gives_the_weights_of_one_process(tmp_path):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as own, site(tmp_path, "a", "b") as net:
        net.boot()
        head = f"{net.address('a')}:6379"
        variables = {"RAY_USAGE_STATS_ENABLED": 0, "PYTHONUNBUFFERED": 1, "GLOO_SOCKET_IFNAME": "eth0"}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--object-store-memory=80000000"]
        roles = {
            "a": ["--head", "--include-dashboard=false", "--num-cpus=2"],
            "b": [f"--address={head}", "--num-cpus=1"],
        }
        for name, role in roles.items():
            node = net.run(name, *start, *role, f"--node-ip-address={net.address(name)}", RAY_TMPDIR=own, **variables)
            node.wait_for(lambda node=node: "Ray runtime started" in node.output)
        driver = net.run("a", sys.executable, SCRIPTS / "ray_job.py", RAY_ADDRESS=head, RAY_TMPDIR=own, **variables)
        assert driver.finish(180) == 0, driver.output
    assert "3 on 2 hosts" in driver.output
    assert "The checkpoint has ['checkpoint.ckpt']" in driver.output
    results = [each for file in tmp_path.glob("weights*.pt") for each in torch.load(file)]
    assert len(results) == 9
    for result in results:
        toy.assert_match([result], toy.one_process(toy.combined(toy.data(), 6)))
