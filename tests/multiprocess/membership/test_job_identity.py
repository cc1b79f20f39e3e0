"""A job trains only with its own workers, and only once they have reached each other."""

import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

import mortal
import planned
import pytest
import toy
from harness import free_port, messages, on_hosts, outcomes, run_alone, run_workers, torchrun_variables
from mortal import Fate

from lightning_distrain import ParallelExecutor
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.gradients.reducer import Reducer
from lightning_distrain.launch import current_job
from lightning_distrain.membership import network, process
from lightning_distrain.membership.elastic import arrival, failures, rendezvous_server
from lightning_distrain.membership.elastic.publisher import Publisher
from lightning_distrain.membership.elastic.view import Member
from lightning_distrain.membership.placement import Placement


def with_only_the_master_port_open():
    connect = socket.create_connection

    def refuse_others(address, *arguments, **options):
        if address[1] != int(os.environ["MASTER_PORT"]):
            raise ConnectionRefusedError("refused")
        return connect(address, *arguments, **options)

    if toy.rank():
        socket.create_connection = refuse_others
    ParallelExecutor({"min_workers": 1})


def test_founders_that_cannot_reach_each_other_do_not_start():
    for message in messages(2, with_only_the_master_port_open, variables=on_hosts(1, 1)):
        assert f"Worker 1 on {socket.gethostname()} cannot reach worker 0" in message


def note_left_on_a_desk(own_arguments):
    """A job has lost its second host, on which a launcher now runs with these arguments and the same port."""
    placement = Placement(port=free_port(), node_rank=1, address="127.0.0.1")
    sys.argv = ["train.py", "--experiment=first"]
    founders = [
        Member(str(host), host, host, "127.0.0.1", 0, rendezvous_server.command_of(placement)) for host in range(2)
    ]
    sys.argv = ["train.py", *own_arguments]
    store = rendezvous_server.serve(network.listen(placement.address, placement.port), placement, 5)
    note, publisher = (
        rendezvous_server.Note.of_founders(founders, []),
        Publisher(founders[0], placement.port, False, float),
    )
    publisher.announce(note.following(replace(note.view, members=(founders[0],)), is_ending=False))
    time.sleep(1)
    publisher.stop()
    return rendezvous_server.read_note(store) is not None


@pytest.mark.parametrize(("arguments", "is_invited"), [(["--experiment=first"], True), (["--experiment=other"], False)])
def test_another_job_on_a_lost_hosts_port_is_left_alone(arguments, is_invited):
    assert run_alone(note_left_on_a_desk, arguments) is is_invited


class OfAnotherJob(Fate):
    def arm(self):
        if not mortal.is_original():
            sys.argv, os.environ["DISTRAIN_JOB_ID"] = self.command


def with_a_replacement_of(command, own_id, folder):
    sys.argv, os.environ["DISTRAIN_JOB_ID"] = ["train.py", "--mix", "0.5", "out=/here/run"], own_id
    (fate := OfAnotherJob({1: ("forward", 2)}, pace=0.1)).command = command
    planned.supervised("fabric", {"min_workers": 1}, "indexed", folder, fate)


@pytest.mark.parametrize(
    ("own_id", "command", "difference"),
    [
        ("", (["train.py", "--mix=0.9"], ""), "the argument mix = 0.9, and the running job has 0.5"),
        ("", (["train.py", "--mix=0.5", "out=/there/run"], ""), None),
        ("", (["train.py", "--mix=0.5", "--noisy"], ""), "the arguments mix noisy, and the running job has mix"),
        ("a", (["train.py", "--mix", "0.5"], "b"), "DISTRAIN_JOB_ID = 'b', and the running job has 'a'"),
        ("a", (["other.py", "--mix=0.9"], "a"), None),
    ],
)
def test_a_worker_is_known_by_the_jobs_id_or_else_by_its_command(own_id, command, difference, tmp_path):
    run_alone(with_a_replacement_of, command, own_id, tmp_path)
    assert len(planned.ends(tmp_path)) == planned.WORKERS - bool(difference)
    assert (difference or "A worker has joined") in (tmp_path / "errors").read_text()
    toy.assert_match(planned.ends(tmp_path), planned.one_process())


def with_a_broken_connection():
    """Worker 1's third exchange fails after worker 0 has had its result."""
    exchange, count = Reducer._exchange, iter(range(100))

    def fail_late(reducer, demanded):
        result = exchange(reducer, demanded)
        if toy.rank() == 1 and next(count) == 2:
            time.sleep(0.5)
            raise current_job.current_job().lost("the connection was reset", current_job.current_job().alarm)
        return result

    Reducer._exchange = fail_late
    return toy.train("plain", {"min_workers": 1})


def test_of_two_workers_one_that_alone_misses_a_steps_result_leaves():
    weights, left = outcomes(2, with_a_broken_connection)
    assert left is None
    toy.assert_match([weights], toy.one_process(toy.combined(toy.data(), 4)))


def fail_to_arrive():
    def refuse(*_):
        raise ConfigurationError("another job")

    arrival._find_job = refuse
    os.environ.update({process.SUPERVISED: "this worker", failures.VARIABLE: "failures"})
    with pytest.raises(ConfigurationError) as caught:
        ParallelExecutor({"min_workers": 1})
    current_job.current_job().note_failure(caught.value)
    return [(each.worker, each.would_recur) for each in failures.read(Path("failures"))]


def test_the_launcher_learns_whose_settings_were_refused_on_arrival():
    assert run_workers(1, fail_to_arrive, variables=torchrun_variables(2)[:1]) == [[("this worker", True)]]
