"""A checkpoint from inside an accumulation window resumes with each sample once, however the data is then divided."""

from dataclasses import replace

import planned
import pytest
from counting import SAMPLES, Job
from growing import Waiting, hosts
from harness import messages, outcomes, run_workers
from mortal import Fate
from survivors import each_front_end

GLOBAL_BATCH, LAST = 6, SAMPLES // 6


def grow_and_end(job, **end):
    """Two founders are joined by a third host."""
    job = replace(job, fate=Waiting(job.folder, 2, 3), **end)
    outcomes(3, job.run_on_a_host, 2, variables=hosts(3, "2:4"))
    assert (job.folder / "had3").exists()
    assert not planned.ends(job.folder)


def steps_with_each_sample_once(job, workers):
    ends = planned.ends(job.folder)
    assert [times for times, _ in ends] == [[1] * SAMPLES] * workers
    return ends[0][1]


def uninterrupted(window):
    size = window * GLOBAL_BATCH
    return [list(range(SAMPLES))[first : first + size] for first in range(0, SAMPLES, size)]


@each_front_end
@pytest.mark.parametrize("kind", ["stream", "sized stream", "indexed"])
@pytest.mark.parametrize("fails_in", [9, LAST])
@pytest.mark.slow_grid
def test_a_job_that_had_grown_repeats_the_window_in_which_it_failed(front_end, kind, fails_in, tmp_path):
    grow_and_end(job := Job(tmp_path, front_end, kind), fails_in=fails_in)
    run_workers(2, job.run_on_a_host, 2, variables=hosts(2, "2:4"))
    assert steps_with_each_sample_once(job, 2) == uninterrupted(job.window)


@pytest.mark.slow
@each_front_end
@pytest.mark.parametrize("kind", ["stream", "sized stream"])
@pytest.mark.parametrize(("workers", "batch"), [(1, 3), (1, 5), (3, 2), (3, 3), (4, 3)])
@pytest.mark.slow_grid
def test_it_resumes_on_any_number_of_workers(front_end, kind, workers, batch, tmp_path):
    grow_and_end(job := Job(tmp_path, front_end, kind), fails_in=9)
    run_workers(workers, replace(job, batch=batch).run)
    assert steps_with_each_sample_once(job, workers)[:4] == uninterrupted(job.window)[:4]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "sized stream", "indexed"])
@pytest.mark.parametrize(("workers", "batch"), [(2, 3), (3, 2), (3, 3)])
@pytest.mark.slow_grid
def test_a_checkpoint_just_after_a_loss_owes_the_lost_workers_part_of_the_window(kind, workers, batch, tmp_path):
    grow_and_end(job := Job(tmp_path, "trainer", kind, window=4), loses_after=10)
    run_workers(workers, replace(job, batch=batch).run)
    assert steps_with_each_sample_once(job, workers)[:2] == uninterrupted(job.window)[:2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "sized stream"])
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.slow_grid
def test_without_recovery_it_keeps_the_saved_gradients_and_adds_what_is_owed(kind, workers, tmp_path):
    grow_and_end(job := Job(tmp_path, "trainer", kind, window=4), loses_after=10)
    run_workers(workers, replace(job, recovers=False, path=tmp_path / "resume" / "after-a-loss.ckpt").run)
    assert steps_with_each_sample_once(job, workers)[:2] == uninterrupted(job.window)[:2]


each_division = pytest.mark.parametrize(("workers", "batch"), [(3, 2), (2, 3)], ids=["as saved", "anew"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "indexed"])
@each_division
def test_a_worker_may_be_lost_in_the_window_that_was_resumed(kind, workers, batch, tmp_path):
    grow_and_end(job := Job(tmp_path, "trainer", kind, window=4), loses_after=9)
    outcomes(workers, replace(job, batch=batch, fate=Fate({0: ("forward", 1)})).run)
    assert steps_with_each_sample_once(job, workers - 1) == uninterrupted(job.window)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "indexed"])
@each_division
def test_the_window_that_was_resumed_may_fail(kind, workers, batch, tmp_path):
    grow_and_end(job := Job(tmp_path, "trainer", kind, window=4), loses_after=9)
    messages(workers, replace(job, batch=batch, fails_in=11).run)
    (tmp_path / "resume" / "after-a-loss.ckpt").unlink()
    run_workers(2, job.run)
    assert steps_with_each_sample_once(job, 2) == uninterrupted(job.window)


@pytest.mark.slow
@each_front_end
@pytest.mark.parametrize("founders", [1, 2])
def test_a_resumed_job_grows_and_fails_again(front_end, founders, tmp_path):
    grow_and_end(job := Job(tmp_path, front_end), fails_in=7)
    for name in ("come", "had3"):
        (tmp_path / name).unlink()
    again = replace(job, fate=Waiting(tmp_path, 1, 3), fails_in=LAST)
    outcomes(3, again.run_on_a_host, founders, variables=hosts(3, f"{founders}:4"))
    assert (tmp_path / "had3").exists()
    assert (tmp_path / "resume" / "failure-step=7.ckpt").exists()
    run_workers(2, job.run)
    assert steps_with_each_sample_once(job, 2) == uninterrupted(job.window)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "stream of batches"])
@pytest.mark.parametrize(("workers", "recovers"), [(3, True), (2, False), (1, False)])
@pytest.mark.slow_grid
def test_so_does_a_job_that_has_not_grown(kind, workers, recovers, tmp_path):
    outcomes(2, (job := Job(tmp_path, "trainer", kind, fails_in=9)).run)
    [path] = (tmp_path / "resume").glob("*.ckpt")
    run_workers(workers, replace(job, fails_in=None, recovers=recovers, path=path).run)
    assert steps_with_each_sample_once(job, workers)[:4] == uninterrupted(job.window)[:4]
