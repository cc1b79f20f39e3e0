import asyncio
import os
import time

import pytest
import torch
from harness import TRANSPORTS, Raised, messages, outcomes, run_alone, run_workers, torchrun_variables

from lightning_distrain import ParallelExecutor

SIZES = [1, 5000]  # One travels inside the opening message, the other after it.


def every_collective(size, mode):
    executor = ParallelExecutor()
    own = executor.rank + 1
    calls = {
        "sum": (executor.all_reduce, torch.full((size,), float(own))),
        "mean": (executor.all_reduce, torch.full((size,), float(own)), "mean"),
        "max": (executor.all_reduce, torch.full((size,), own), torch.distributed.ReduceOp.MAX),
        "strided": (executor.all_reduce, torch.full((size, 2), float(own))[:, 0]),
        "gather": (executor.all_gather, torch.full((size * executor.rank, 2), own)),
        "broadcast": (executor.broadcast, torch.full((size,), own, dtype=torch.bfloat16)),
        "from_last": (executor.broadcast, torch.full((size,), own), executor.world_size - 1),
    }
    if mode == "blocking":
        results = {name: call(*args) for name, (call, *args) in calls.items()}
    else:
        handles = {name: call(*args, async_op=True) for name, (call, *args) in calls.items()}
        executor.barrier()

        async def await_all():
            return {name: await handle for name, handle in handles.items()}

        results = asyncio.run(await_all()) if mode == "await" else {name: each.wait() for name, each in handles.items()}
    assert all(results[name] is args[0] for name, (_, *args) in calls.items() if name != "gather")
    return results


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mode", ["blocking", "wait", "await"])
def test_results(workers, size, mode):
    total = workers * (workers + 1) / 2
    expected = {
        "sum": torch.full((size,), total),
        "mean": torch.full((size,), total / workers),
        "max": torch.full((size,), workers),
        "strided": torch.full((size,), total),
        "gather": [torch.full((size * rank, 2), rank + 1) for rank in range(workers)],
        "broadcast": torch.ones(size, dtype=torch.bfloat16),
        "from_last": torch.full((size,), workers),
    }
    torch.testing.assert_close(run_workers(workers, every_collective, size, mode), [expected] * workers)


def started_before_the_peer_comes():
    executor = ParallelExecutor()
    if executor.is_master:
        handle = executor.all_gather(torch.ones(3), async_op=True)
        finished_early = handle.done()
        open("started", "w").close()
        return finished_early, len(handle.wait())
    while not os.path.exists("started"):
        time.sleep(0.01)
    return len(executor.all_gather(torch.ones(9000)))


def test_an_asynchronous_call_does_not_wait_for_the_others():
    assert run_workers(2, started_before_the_peer_comes) == [(False, 2), 2]


def count_traffic():
    executor = ParallelExecutor()
    executor.barrier()
    before = executor.traffic.bytes_sent
    time.sleep(0.5 * executor.rank)
    executor.all_reduce(torch.ones(300_000))
    return executor.traffic.bytes_sent - before, executor.traffic.seconds_waited


def test_bytes_and_time_are_counted():
    (sent, waited), *_ = run_workers(3, count_traffic)
    assert sent == pytest.approx(1_200_000 * 2 * 2 / 3, rel=0.01)
    assert waited > 0.5


def disagree(first, second):
    executor = ParallelExecutor()
    name, *args = (first, second)[executor.rank]
    getattr(executor, name)(*map(torch.ones, args))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (("barrier",), ("all_reduce", 2), "worker 0 is in barrier; worker 1 is in all_reduce"),
        (("all_reduce", 5000), ("all_reduce", 6000), "float32[5000]]; worker 1 is in all_reduce [sum of float32[6000]"),
        (("broadcast", 2), ("all_gather", 2), "worker 1 is in all_gather"),
    ],
)
def test_workers_that_disagree_all_fail_at_once(first, second, message):
    assert all(message in each for each in messages(2, disagree, first, second))


def one_stays_away(async_op):
    executor = ParallelExecutor({"timeouts": {"collective": 2}})
    executor.barrier()
    if executor.rank == 1:
        return time.sleep(4)
    try:
        result = executor.all_reduce(torch.ones(1), async_op=async_op)
        return result.wait()
    finally:
        time.sleep(0.5)  # Keeps the store up while the other waiter reads it.


@pytest.mark.parametrize(("async_op", "transport"), [(False, "memory"), (False, "gloo"), (True, "memory")])
def test_the_deadline_says_who_was_where(async_op, transport):
    first, _, last = outcomes(3, one_stays_away, async_op, transport=transport)
    for result in (first, last):
        assert "timeouts.collective=2 s" in result.message
        assert "workers 0, 2 are in all_reduce" in result.message
        assert "worker 1 is in no collective" in result.message


def one_dies():
    executor = ParallelExecutor()
    executor.barrier()
    if executor.rank == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match="could not finish barrier"):
        executor.barrier()
    with pytest.raises(RuntimeError, match="after an earlier failure"):
        executor.barrier()
    return "noticed"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_death_is_an_error_and_stays_one(transport):
    assert outcomes(2, one_dies, transport=transport) == ["noticed", None]


def bad_arguments():
    executor = ParallelExecutor()
    for call, message in [
        (lambda: executor.all_reduce(torch.ones(1), "summ"), "Did you mean 'sum'"),
        (lambda: executor.all_reduce(torch.ones(1, dtype=torch.long), "mean"), "Convert it to float"),
        (lambda: executor.all_gather([1]), "dense tensor, got list"),
        (lambda: executor.broadcast(torch.ones(1), src=1), "src must be at most 0"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    return executor.rank, executor.world_size, executor.is_master


def test_alone_and_with_bad_arguments():
    assert run_alone(bad_arguments) == (0, 1, True)


def in_the_users_own_group():
    torch.distributed.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), **own_rank())
    return float(ParallelExecutor().all_reduce(torch.ones(())))


def own_rank():
    return {"rank": int(os.environ["OWN_RANK"]), "world_size": 2}


def test_it_joins_a_group_that_the_user_made():
    variables = [{"OWN_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"} for rank in range(2)]
    assert run_workers(2, in_the_users_own_group, variables=variables) == [2.0, 2.0]


def arrive():
    ParallelExecutor({"timeouts": {"startup": 1}})


def test_a_worker_that_never_comes_is_named():
    first, second = outcomes(2, arrive, variables=torchrun_variables(3)[:2])
    assert isinstance(first, Raised)
    assert isinstance(second, Raised)
    assert "Worker(s) [2] of 3 did not arrive" in first.message + second.message


def test_a_first_host_that_never_comes_is_named():
    assert "did not reach worker 0 at MASTER_ADDR" in messages(1, arrive, variables=torchrun_variables(2)[1:])[0]


def join():
    ParallelExecutor()


def test_hosts_that_disagree_on_the_size():
    first, second = torchrun_variables(2)
    variables = [first, second | {"WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3}]
    assert all("the first expects 2 workers" in each for each in messages(2, join, variables=variables))
