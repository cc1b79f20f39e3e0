"""Each workaround in ``process_groups.py`` is needed: torch fails without it. If one of these fails, delete it."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import toy
from harness import outcomes, run_alone, run_workers

from lightning_distrain.membership import rendezvous
from lightning_distrain.membership.elastic import process_groups


def standalone_group(folder):
    """As torchft makes them: torch's tables do not know it."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, group = dist.FileStore(str(folder / "store"), 2), dist.ProcessGroup(toy.rank(), 2)
    backend = dist.ProcessGroupGloo(store, toy.rank(), 2, timedelta(seconds=60))
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group, store


def returns(call, seconds=0.3):
    def run():
        with suppress(RuntimeError):
            call()

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(seconds)
    return not thread.is_alive()


def wake_a_collective(folder):
    group, store = standalone_group(folder)
    if toy.rank():
        return store.get("done")
    work = group.allreduce([torch.ones(1)])
    group.abort()
    by_abort = returns(work.wait)
    process_groups.close_connections(group)
    by_closing = returns(work.wait, 20)
    store.set("done", "yes")
    return by_abort, by_closing


def test_abort_does_not_wake_a_gloo_collective_but_closing_its_connections_does(tmp_path):
    assert run_workers(2, wake_a_collective, tmp_path)[0] == (False, True)


def connect_without_a_peer(folder):
    with pytest.raises(RuntimeError, match="not all workers came"):
        process_groups.abandonable(lambda: standalone_group(folder), 0.3, lambda: False)
    return [thread.name for thread in threading.enumerate()].count("distrain-connect")


def test_a_group_that_waits_for_a_lost_worker_can_only_be_left_behind(tmp_path):
    assert run_alone(connect_without_a_peer, tmp_path) == 1


def free_a_group_with_a_half_done_transfer(folder, is_retired):
    group, store = standalone_group(folder)
    store.set(f"pid{toy.rank()}", str(os.getpid()))
    sender, values = int(store.get("pid1")), torch.full([30_000_000], float(toy.rank()))
    work = group.broadcast(values, 1)
    while toy.rank():
        time.sleep(1)
    while not values[0]:
        continue
    os.kill(sender, signal.SIGKILL)
    while not process_groups.has_lost_a_connection(group):
        time.sleep(0.01)
    process_groups.close_connections(group)
    if returns(work.wait):
        return None  # On a busy machine, the transfer may be over before the death.
    groups = [group]
    del group, store

    def retire():
        process_groups.retire(groups)
        groups.clear()
        process_groups.drop_unused()

    return returns(retire, 20) if is_retired else returns(groups.clear)


@pytest.mark.parametrize("is_retired", [True, False])
def test_freeing_a_group_with_a_half_done_transfer_blocks_unless_it_is_retired(tmp_path, is_retired):
    for attempt in range(10):
        (folder := tmp_path / str(attempt)).mkdir()
        if (has_returned := outcomes(2, free_a_group_with_a_half_done_transfer, folder, is_retired)[0]) is not None:
            break
    assert has_returned is is_retired


def connect_after_a_half_made_group():
    def connect():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return dist.group.WORLD.group_name

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with mock.patch.object(dist.distributed_c10d, "_update_default_pg", side_effect=SystemExit), suppress(SystemExit):
        connect()
    as_it_is = connect()
    dist.destroy_process_group()
    with mock.patch.object(dist.distributed_c10d, "_update_default_pg", side_effect=SystemExit), suppress(SystemExit):
        connect()
    process_groups.retire([])
    return as_it_is, connect()


def test_a_half_made_group_changes_the_next_ones_name_unless_torchs_tables_are_cleared():
    """Workers find each other in the store under that name, so it must be the same as on a worker that is new."""
    assert run_alone(connect_after_a_half_made_group) == ("1", "0")


def logs_of_a_dead_store(folder):
    os.environ.pop("TORCH_CPP_LOG_LEVEL", None)
    logs = []
    for name in ("before", "after"):
        server = rendezvous.serve(socket.create_server(("127.0.0.1", 0)), 5)
        client = dist.TCPStore("127.0.0.1", server.port)
        del server
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), 2)
        with pytest.raises(dist.DistError):
            client.check(["key"])
        logs.append((folder / name).read_text())
        process_groups.quieten()
    return logs


def test_torch_logs_a_backtrace_for_a_dead_connection_until_it_is_quietened(tmp_path):
    before, after = run_alone(logs_of_a_dead_store, tmp_path)
    assert ("frame #" in before, after) == (True, "")
