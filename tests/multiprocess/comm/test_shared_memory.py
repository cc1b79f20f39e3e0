import os
import signal
import time
from functools import reduce
from pathlib import Path

import pytest
import torch
import toy
from harness import Raised, messages, outcomes, run_alone, run_workers, torchrun_variables
from torch import nn

from lightning_distrain import ParallelExecutor
from lightning_distrain.comm import segment

SLOT_BYTES = segment._SMALLEST_SLOT_BYTES
LENGTHS = [100, SLOT_BYTES // 4, SLOT_BYTES // 4 + 1, 5 * SLOT_BYTES + 13]
COMBINE = {"sum": torch.add, "max": torch.maximum, "product": torch.mul}


def values(rank, length, dtype):
    return (3 * torch.randn(length, generator=torch.Generator().manual_seed(rank))).to(dtype)


def check_every_collective():
    segment._WANTED_BYTES = 2 * SLOT_BYTES * int(os.environ["WORLD_SIZE"])
    executor = ParallelExecutor({"shared_memory": True})
    rank, ranks, checked = executor.rank, range(executor.world_size), 0
    for length in LENGTHS:
        for dtype, op in [
            (torch.float32, "sum"),
            (torch.bfloat16, "sum"),
            (torch.int64, "product"),
            (torch.int8, "max"),
        ]:
            parts = [values(each, length, dtype) for each in ranks]
            assert torch.equal(executor.all_reduce(parts[rank].clone(), op), reduce(COMBINE[op], parts))
            assert torch.equal(executor.broadcast(parts[rank].clone(), ranks[-1]), parts[-1])
            gathered = executor.all_gather(parts[rank][rank:])
            assert all(torch.equal(gathered[each], parts[each][each:]) for each in ranks)
            checked += 1
    return checked


@pytest.mark.parametrize("workers", [2, 3, 7])
def test_exact_results_in_rank_order_also_with_more_workers_than_cores(workers):
    assert run_workers(workers, check_every_collective, transport="memory") == [16] * workers


def train_in_small_slots(settings, transport):
    segment._WANTED_BYTES = 2 * SLOT_BYTES * 3
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 901), nn.Tanh(), nn.Linear(901, 1003), nn.Linear(1003, 2)).double()
    if transport is None:
        return toy.one_process(toy.combined(toy.data(), 6, epochs=1), net)
    return toy.train("plain", settings | {"shared_memory": transport == "memory"}, net=lambda: net, epochs=1)


def test_buckets_that_are_larger_than_a_slot():
    def train(settings, transport):
        return run_workers(3, train_in_small_slots, settings, transport, transport=transport)

    toy.assert_match(train({}, "memory"), run_alone(train_in_small_slots, {}, None), 1e-7)
    compressed = {"compressor": {"name": "fp16", "min_elements": 0}}
    toy.assert_identical(train(compressed, "memory") + train(compressed, "gloo"))


def spoil(how):
    if how == "small":
        segment._LARGEST_SHARE = 1e-9
    elif how == "missing":
        segment.FOLDER = "/no/such/folder"
    elif how == "hidden" and os.environ["RANK"] == "1":
        address = segment._address
        segment._address = lambda file: (*address(file)[:2], -1)


def sum_after(how, setting):
    spoil(how)
    executor = ParallelExecutor({"shared_memory": setting})
    return executor._comm.transport_name, float(executor.all_reduce(torch.ones(9000)).mean())


@pytest.mark.parametrize(
    ("how", "cause"), [("small", "MB free"), ("missing", "No such file"), ("hidden", "do not see")]
)
def test_all_fall_back_to_gloo_together_unless_it_was_demanded(how, cause):
    for transport, total in run_workers(2, sum_after, how, None, transport="memory"):
        assert transport.startswith("gloo; no shared memory")
        assert cause in transport
        assert total == 2
    for message in messages(2, sum_after, how, True, transport="memory"):
        assert "shared_memory=true cannot take effect" in message
        assert cause in message


@pytest.mark.parametrize(("setting", "expected"), [(None, "shared memory"), (False, "gloo")])
def test_it_is_chosen_unless_it_is_turned_off(setting, expected):
    assert run_workers(2, sum_after, None, setting, transport="memory") == [(expected, 2)] * 2


def test_it_never_crosses_hosts():
    hosts = [
        each | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GROUP_RANK": each["RANK"]} for each in torchrun_variables(2)
    ]
    assert run_workers(2, sum_after, None, None, variables=hosts, transport="memory") == [("gloo", 2)] * 2


def shared_files():
    """The links of this process's descriptors for files in /dev/shm, with their modes and numbers of names."""
    links = [
        link for link in Path("/proc/self/fd").iterdir() if link.exists() and os.readlink(link).startswith("/dev/shm/#")
    ]
    return [(link.stat().st_mode & 0o777, link.stat().st_nlink) for link in links]


def look_then_die(report):
    ParallelExecutor().barrier()
    Path(f"{report}{os.environ['RANK']}").write_text(repr(set(shared_files())))
    os.kill(os.getpid(), signal.SIGKILL)


def test_it_is_private_and_has_no_name_that_a_sigkill_could_leave_behind(tmp_path):
    before = set(os.listdir("/dev/shm"))
    assert outcomes(2, look_then_die, tmp_path / "files", transport="memory") == [None, None]
    assert [(tmp_path / f"files{rank}").read_text() for rank in range(2)] == [repr({(0o600, 0)})] * 2
    assert {name for name in set(os.listdir("/dev/shm")) - before if not name.startswith("sem.")} == set()


def die_beside_a_fork_and_a_sleeper():
    executor = ParallelExecutor({"timeouts": {"collective": 30}})
    executor.barrier()
    if executor.rank == 2:
        if os.fork() == 0:
            wait_for_worker_0()
        os._exit(1)
    if executor.rank == 1:
        return wait_for_worker_0()
    return executor.barrier()


def wait_for_worker_0():
    deadline = time.monotonic() + 60
    while not os.path.exists("result0") and time.monotonic() < deadline:
        time.sleep(0.05)


def test_a_death_is_noticed_before_a_slow_worker_comes_and_while_a_loader_worker_lives():
    first, *_ = outcomes(3, die_beside_a_fork_and_a_sleeper, transport="memory")
    assert isinstance(first, Raised)
    assert "worker 2 closed its pipe" in first.message


def unequal_lengths():
    executor = ParallelExecutor()
    executor._comm._data.all_reduce(torch.ones(1000 + executor.rank), "a sum").wait()


def test_messages_of_unequal_length_are_an_error():
    assert all("is in another collective" in each for each in messages(2, unequal_lengths, transport="memory"))
