"""Jobs with a token, on hosts that are processes on loopback."""

import os

import planned
import psutil
import pytest
import torch
import torch.distributed as dist
from growing import TOKEN
from harness import messages, on_hosts, outcomes, run_workers
from mortal import Fate
from toy import assert_match

from lightning_distrain import ParallelExecutor
from lightning_distrain.launch import current_job
from lightning_distrain.tunnel import client as tunnel_client


def with_token(*sizes):
    return [each | {"DISTRAIN_TOKEN": TOKEN} for each in on_hosts(*sizes)]


def users_own_calls():
    rank = ParallelExecutor().rank
    total, parts = torch.full((300_000,), rank + 1.0), [None] * 3
    dist.all_reduce(total)
    dist.all_gather_object(parts, f"from {rank}")
    pair, own = dist.new_group([0, 2]), torch.tensor([rank + 1.0])
    if rank != 1:
        dist.all_reduce(own, group=pair)
    ports = [each.raddr.port for each in psutil.Process().net_connections("tcp") if each.raddr]
    listening = [each.laddr.port for each in psutil.Process().net_connections("tcp") if not each.raddr]
    dist.barrier()
    return set(total.tolist()), parts, float(own), set(ports), set(listening)


def test_the_users_own_collectives_pass_through_the_gateways():
    results = run_workers(3, users_own_calls, variables=with_token(2, 1))
    assert [each[:2] for each in results] == [({6.0}, ["from 0", "from 1", "from 2"])] * 3
    assert [each[2] for each in results] == [4, 2, 4]
    first_host, second_host = results[0][4] | results[1][4], results[2][4]
    assert not results[2][3] & first_host
    assert not (results[0][3] | results[1][3]) & second_host


@pytest.mark.parametrize("front_end", planned.RUN)
def test_a_job_with_a_token_outlives_a_host(tmp_path, front_end):
    settings, fate = {"min_workers": 1}, Fate({0: ("forward", 5)})
    results = outcomes(3, planned.RUN[front_end], settings, "indexed", tmp_path, fate, variables=with_token(1, 1, 1))
    assert results == [None] * 3
    ends = planned.ends(tmp_path)
    assert len(ends) == 2
    assert_match([weights for weights, _ in ends], planned.one_process()[0])


def end_and_ask_the_gateway():
    ParallelExecutor().barrier()
    [gateway] = psutil.Process().children()
    tunnel_client.LINGER_SECONDS = 5  # Shorter than the gateway's own limit, after which it would end anyway.
    current_job.end_job()
    return gateway.is_running()


def test_a_gateway_ends_with_its_job():
    assert run_workers(2, end_and_ask_the_gateway, variables=with_token(1, 1)) == [False, False]


def with_a_group_of_its_own(file):
    dist.init_process_group("gloo", f"file://{file}", rank=int(os.environ["TEST_RANK"]), world_size=2)
    ParallelExecutor()


def test_a_token_is_refused_where_the_script_has_connected_without_it(tmp_path):
    variables = [{"TEST_RANK": rank, "DISTRAIN_TOKEN": TOKEN, "GLOO_SOCKET_IFNAME": "lo"} for rank in range(2)]
    for message in messages(2, with_a_group_of_its_own, tmp_path / "store", variables=variables):
        assert "cannot protect a process group that exists already" in message
