"""Who is evicted and who is not, which side goes on, and what happens when none can."""

import cProfile
import gc
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import mortal
import pytest
import torch
import toy
from harness import Raised, free_port, messages, outcomes, run_alone, run_workers
from mortal import RUN, STRATEGIES, Diary, Fate, reports
from survivors import assert_each_sample_once, each_front_end, linear, survive
from toy import assert_identical, assert_match

from lightning_distrain import DistributedConfig, DistributedDataParallel, ParallelExecutor
from lightning_distrain.checkpoint.newest import newest_checkpoint
from lightning_distrain.comm import transport
from lightning_distrain.launch import current_job
from lightning_distrain.membership.elastic import process_groups
from lightning_distrain.membership.elastic.view import Loss, Member, View

QUICK = {"min_workers": 1, "recovery": {"heartbeat_timeout": 1.5}}


@pytest.mark.parametrize("size", range(2, 7))
def test_of_two_sides_that_know_the_same_dead_exactly_one_goes_on(size):
    view = View(0, tuple(Member(str(rank), rank, rank, "", 0) for rank in range(size)), size)
    for fates in itertools.product("ABx", repeat=size):
        if {"A", "B"} <= set(fates):
            kinds = [{other: Loss.CUT_OFF, "x": Loss.DEAD} for other in "AB"]
            losses = [{str(rank): kind[fate] for rank, fate in enumerate(fates) if fate in kind} for kind in kinds]
            assert sum(map(view.is_quorum_without, losses)) == 1


class Busy(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "forward"
        if place == "forward" and (toy.rank(), self._count) == (0, 3):
            count, start = 10**6, time.monotonic()
            while (seconds := time.monotonic() - start) < 2.5:
                count, start = int(count * min(20, 3 / max(seconds, 0.15))), time.monotonic()
                sum(range(count))  # Holds the interpreter lock throughout.
        if place == "forward" and (toy.rank(), self._count) == (1, 5):
            time.sleep(2.5)


@pytest.mark.slow
def test_a_long_step_evicts_no_one_even_if_it_holds_the_interpreter_lock(tmp_path):
    survive("trainer", QUICK, tmp_path, Busy(), hosts=(1, 1), survivors=2)


def wake_later(front_end, folder, seconds):
    """A process of its own wakes worker 0."""
    if toy.rank() == 0 and not os.fork():
        worker = os.getppid()
        while Path(f"/proc/{worker}/stat").read_text().split()[2] != "T":
            time.sleep(0.05)
        while not (len(Diary(folder).entries()) > 30 if seconds is None else reports(folder)):
            time.sleep(0.05)
        time.sleep(seconds or 0)
        os.kill(worker, signal.SIGCONT)
        os._exit(0)
    RUN[front_end](QUICK | {"lr_scaling": "linear"}, folder, Fate({0: ("forward", 4)}, signal.SIGSTOP, pace=0.02))
    return True


@pytest.mark.parametrize(("front_end", "seconds"), [("trainer", None), ("fabric", 1)], ids=["meanwhile", "afterwards"])
@pytest.mark.slow
def test_an_evicted_worker_that_wakes_up_exits(front_end, seconds, tmp_path):
    assert outcomes(2, wake_later, front_end, tmp_path, seconds) == [None, True]
    assert_match([report["weights"] for report in reports(tmp_path)], Diary(tmp_path).one_process(linear(2)))


def evict_in_a_plain_loop(callers):
    model = DistributedDataParallel(net := toy.network(), {"min_workers": 2})
    optimizer, sizes = model.setup_optimizer(toy.sgd(net.parameters())), []
    for step, batch in enumerate(model.setup_dataloader(torch.utils.data.DataLoader(toy.data(), 2))):
        if step == 1 and toy.rank() in callers:
            model.handle_failure(0)
        optimizer.zero_grad()
        toy.loss_of(model, batch).backward()
        optimizer.step()
        sizes.append(model.executor.world_size)
    return toy.weights(net), model.executor.rank, sizes


@pytest.mark.parametrize("callers", [[0], [2], [0, 1, 2]], ids=str)
def test_handle_failure_evicts(callers):
    evicted, *others = run_workers(3, evict_in_a_plain_loop, callers)
    assert evicted is None
    assert [(rank, sizes[1:]) for _, rank, sizes in others] == [(0, [2] * 6), (1, [2] * 6)]
    assert_identical([weights for weights, _, _ in others])


def collectives_with_a_death(count):
    executor = ParallelExecutor({"min_workers": 1})
    Fate({0: ("", count)}).arm()
    own = float(toy.rank() + 1)
    results = [
        executor.all_reduce(torch.full((50_000,), own)),
        executor.all_reduce(torch.full((50_000,), own), async_op=True).wait(),
        torch.cat(executor.all_gather(torch.full((9000,), own))),
        executor.broadcast(torch.full((9000,), own)),
    ]
    executor.barrier()
    torch.distributed.all_reduce(count := torch.ones(1))
    return [sorted(set(result.tolist())) for result in results], int(count)


@pytest.mark.parametrize("count", range(1, 18, 2))
def test_each_collective_is_complete_with_the_lost_worker_or_without(count):
    _, first, second = run_workers(3, collectives_with_a_death, count)
    with_it, without = [[6], [6], [1, 2, 3], [1]], [[5], [5], [2, 3], [2]]
    assert first == second
    assert first in [(with_it[:done] + without[done:], 2) for done in range(5)]


def die_in_mid_transfer(settings, call):
    transport._PROBE_SECONDS = 0.5
    executor, large = ParallelExecutor(settings), torch.ones(10_000_000)
    executor.barrier()
    if toy.rank() == 1:
        threading.Thread(target=die_once_sending, daemon=True).start()
    if call == "collect":
        return len(executor._comm.gather_object("a checkpoint", large))
    return int(executor.broadcast(large, src=1).sum()) and executor.world_size


def die_once_sending():
    while not any(fields[4] > "00010000" for fields in own_sockets()):
        continue
    mortal.die()


def own_sockets():
    """Their rows in the kernel's table, whose fifth field starts with the bytes that wait to be sent."""
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    rows = (line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:])
    return [fields for fields in rows if any(link.endswith(f"socket:[{fields[9]}]") for link in links)]


@pytest.mark.parametrize(("settings", "call"), [(QUICK, "collect"), (QUICK, "broadcast"), ({}, "broadcast")], ids=str)
def test_a_death_in_the_middle_of_a_transfer_is_noticed_though_gloo_does_not_report_it(settings, call):
    result, _ = outcomes(2, die_in_mid_transfer, settings, call, transport="gloo")
    # On a busy machine, the transfer may be over before the death.
    assert result in (1, 2) or (not settings and "could not finish broadcast" in result.message)


def open_files_after_each_reconfiguration():
    executor, counts = ParallelExecutor({"min_workers": 1}), []
    for _ in range(8):
        executor.barrier()
        current_job.current_job().admit([])
        executor.barrier()
        gc.collect()
        process_groups.await_dropping(5)
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts


def test_groups_that_are_given_up_are_freed():
    for counts in run_workers(2, open_files_after_each_reconfiguration):
        assert min(counts[-3:]) <= max(counts[1:3]), counts


@each_front_end
@pytest.mark.parametrize("strategy", ["all_reduce", "streaming", "asynchronous"])
@pytest.mark.slow_grid
@pytest.mark.slow
def test_below_min_workers_it_stops_with_a_checkpoint_from_which_the_same_command_resumes(
    front_end, strategy, tmp_path
):
    settings = STRATEGIES[strategy] | {"min_workers": 3, "recovery": {"resume_folder": tmp_path / "resume"}}
    _, *survivors = outcomes(
        3, RUN[front_end], settings | {"lr_scaling": "linear"}, tmp_path, Fate({0: ("forward", 14)})
    )
    newest = max((tmp_path / "resume").iterdir(), key=os.path.getmtime)
    for error in survivors:
        assert f"worker 0 has ended, which leaves 2 of the min_workers=3. The checkpoint is {newest}" in error.message
    (tmp_path / "resume" / "torn.ckpt").write_bytes(newest.read_bytes()[:-100])
    damaged = bytearray(newest.read_bytes())
    damaged[len(damaged) // 2 : len(damaged) // 2 + 2000] = bytes(2000)
    (tmp_path / "resume" / "damaged.CKPT").write_bytes(damaged)
    before = Diary(tmp_path).samples_drawn()
    weights = survive(front_end, settings | {"lr_scaling": "linear"}, tmp_path, Fate(), survivors=3)
    # How far asynchronous workers had come, and in how many steps they finish, depends on timing.
    epochs_left = mortal.EPOCHS - (strategy != "asynchronous")
    assert 0 < Diary(tmp_path).samples_drawn() - before < epochs_left * mortal.SAMPLES
    if strategy == "all_reduce":
        assert_match(weights, Diary(tmp_path).one_process(linear(3)))
        assert_each_sample_once(Diary(tmp_path))


class Preempted(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "forward"
        if place == "forward" and self._count == 5 and toy.rank() in self._deaths:
            mortal.die(signal.SIGTERM)


@each_front_end
def test_sigterm_takes_only_that_worker_out_if_enough_are_left(front_end, tmp_path):
    settings = {"min_workers": 2, "lr_scaling": "linear"}
    leaver, *others = outcomes(3, RUN[front_end], settings, tmp_path, Preempted([0]))
    assert (leaver.message, others) == ("143", [None, None])
    assert_match([report["weights"] for report in reports(tmp_path)], Diary(tmp_path).one_process(linear(3)))
    assert_each_sample_once(Diary(tmp_path))


def test_fabric_resumes_exactly_after_sigterm_and_after_the_loss_of_all_workers(tmp_path):
    def run(name, fate):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        settings = {"min_workers": 2, "gradient_compression": True, "recovery": {"resume_folder": folder / "resume"}}
        return outcomes(2, mortal.loop, settings, folder, fate)

    run("whole", Fate())
    assert [error.message for error in run("parts", Preempted([1]))] == ["143"] * 2
    run("parts", Fate(dict.fromkeys([0, 1], ("forward", 35))))
    before = len(Diary(tmp_path / "parts").entries())
    run("parts", Fate())
    assert len(Diary(tmp_path / "parts").entries()) - before <= 2 * 2 * 32
    assert_identical([report["weights"] for name in ("whole", "parts") for report in reports(tmp_path / name)])


class Requeued(Fate):
    def reach(self, place, is_collective=False):
        self._count += place == "forward"
        if place == "forward" and self._count == 20:
            mortal.die(signal.SIGTERM)


@pytest.mark.slow
def test_a_job_that_slurm_requeues_resumes_exactly(tmp_path):
    def run(name, fate, restarts):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        shared = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": restarts}
        shared |= {"MASTER_PORT": free_port()}
        variables = [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]
        settings = {"min_workers": 1, "gradient_compression": True, "recovery": {"resume_folder": folder}}
        return outcomes(2, fit_under_slurm, settings, folder, fate, variables=variables)

    run("whole", Fate(), 0)
    assert all(isinstance(result, Raised) for result in run("parts", Requeued(), 0))
    assert run("parts", Requeued(), 1) != [None, None]  # Stopped once more, 20 steps later.
    assert run("parts", Requeued(), 2) == [None, None]
    assert_identical([report["weights"] for name in ("whole", "parts") for report in reports(tmp_path / name)])


def fit_under_slurm(settings, folder, fate):
    mortal.fit(settings, folder, fate, devices=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_workers": 0}, "min_workers must be a whole number, 1 or more"),
        ({"min_workers": 65}, "min_workers must be at most 64"),
        ({"min_workers": 3, "num_workers": 2}, "min_workers=3 is more than num_workers=2"),
        ({"min_workers": 1, "backend": "mpi"}, "backend=mpi"),
        ({"recovery": {"max_restarts": 1}}, "it needs min_workers"),
        ({"min_workers": 1, "recovery": {"heartbeat_timeout": 0.1}}, "at least 0.5 s"),
        ({"min_workers": 1, "recovery": {"resume_folder": "nowhere://bucket"}}, "a URL that cannot be opened"),
        ({"min_workers": 1, "recovery": {"max_restart": 1}}, "Did you mean 'max_restarts'"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        DistributedConfig(**settings)


def misuse(how):
    if how == "too few":
        toy.trainer({"min_workers": 3})
    elif how == "restarts":
        ParallelExecutor({"min_workers": 1, "recovery": {"max_restarts": 2}})
    elif how == "too late":
        ParallelExecutor()
        ParallelExecutor({"min_workers": 1})
    else:
        DistributedDataParallel(toy.network()).handle_failure(1)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("too few", "min_workers=3 is more than the job's 2 worker"),
        ("restarts", "it starts none here"),
        ("too late", "started earlier in this program"),
        ("evict", "handle_failure needs min_workers"),
    ],
)
def test_an_option_that_cannot_take_effect_in_this_job_is_refused(how, message):
    assert all(message in each for each in messages(2, misuse, how))


def threads_after_the_end():
    toy.train("trainer", {"min_workers": 1})
    current_job.end_job()
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("distrain")]


def test_its_threads_end_with_the_job():
    assert run_workers(2, threads_after_the_end) == [[], []]
    assert run_alone(threads_after_the_end) == []


def newest_of(folder, given):
    return newest_checkpoint(ParallelExecutor()._comm, str(folder), "wanted", [given])


def test_a_newer_checkpoint_that_was_named_counts_whatever_its_suffix(tmp_path):
    for age, name in enumerate(["old.ckpt", "named.pt", "other.pt"]):
        torch.save({"wanted": 1}, tmp_path / name)
        os.utime(tmp_path / name, (age, age))
    assert run_alone(newest_of, tmp_path, tmp_path / "named.pt") == tmp_path / "named.pt"


@pytest.mark.slow
def test_an_asynchronous_job_keeps_a_checkpoints_compressor_through_a_loss(tmp_path):
    first = STRATEGIES["asynchronous"] | {"min_workers": 1, "compressor": {"name": "quantize", "bits": 4}}
    run_workers(3, mortal.fit, first, tmp_path, Fate(), epochs=1)
    (resumed := tmp_path / "resumed").mkdir()
    settings = STRATEGIES["asynchronous"] | {"gradient_compression": True}
    settings["recovery"] = {"resume_folder": tmp_path / "checkpoints"}
    survive("trainer", settings, resumed, Fate({0: ("validation", 1)}), survivors=2, epochs=4)
    saved = torch.load(resumed / "checkpoints" / "last.ckpt", weights_only=True)
    assert saved["optimizer_states"][0]["distrain"]["compressor"]["bits"] == 4


def abandon_a_connection_under_a_profiler():
    peer_has_come, registered = threading.Event(), []
    with cProfile.Profile(), pytest.raises(RuntimeError, match="not all workers came"):
        process_groups.abandonable(lambda: registered.append(peer_has_come.wait()), 0.1, lambda: False)
    peer_has_come.set()
    for thread in (each for each in threading.enumerate() if each.name == "distrain-connect"):
        thread.join()
    return registered


def test_an_abandoned_connection_neither_holds_up_a_profiled_worker_nor_finishes_later():
    assert run_alone(abandon_a_connection_under_a_profiler) == []
