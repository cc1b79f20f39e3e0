"""A resume trains on the owed batches of data that cannot be divided anew, or is refused."""

from dataclasses import replace

import planned
import pytest
from counting import SAMPLES, Job
from harness import messages, outcomes, run_workers

pytestmark = pytest.mark.slow

KINDS = ["split and shuffled", "stateful stream", "several with a stream"]
ENDS = {"an error": {"fails_in": 9}, "an error in the last batch": {"fails_in": 15}, "a loss": {"loses_after": 10}}


def interrupted(folder, front_end, kind, end, **options):
    """Return the job that resumes three workers, which have ended inside a window of four batches."""
    job = Job(folder, front_end, kind, batch=2, window=4, **options)
    outcomes(3, replace(job, **ENDS[end]).run)
    assert not planned.ends(folder)
    paths = sorted((folder / "resume").glob("*.ckpt"))
    return replace(job, path=paths[0])


def steps_with_each_sample_once(job, workers=3):
    ends = planned.ends(job.folder)
    # Several loaders fill up their short last step by repeating its three samples.
    once = SAMPLES - 3 * ("several" in job.kind)
    assert [times[:once] for times, _ in ends] == [[1] * once] * workers
    return list(map(len, ends[0][1]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.slow_grid
def test_without_recovery_trainer_repeats_the_window(kind, end, tmp_path):
    job = interrupted(tmp_path, "trainer", kind, end)
    run_workers(3, replace(job, recovers=False).run)
    assert steps_with_each_sample_once(job) == [24, 24, 24, 21]


@pytest.mark.parametrize(("batch", "recovers"), [((1, 4, 1), True), ((3, 3), False)])
@pytest.mark.parametrize("end", ["an error", "a loss"])
@pytest.mark.slow_grid
def test_so_it_does_with_several_loaders_and_other_batch_sizes(batch, recovers, end, tmp_path):
    job = interrupted(tmp_path, "trainer", "several", end)
    run_workers(len(batch), replace(job, batch=batch, recovers=recovers).run)
    assert steps_with_each_sample_once(job, len(batch)) == [24, 24, 24, 21]


@pytest.mark.parametrize("kind", ["split by rank", "indexed"])
@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.slow_grid
def test_a_hand_written_loop_repeats_the_batches_whose_gradients_were_not_saved(kind, recovers, tmp_path):
    job = interrupted(tmp_path, "fabric", kind, "a loss")
    path = job.path.rename(tmp_path / job.path.name)  # Or restore would look at it.
    run_workers(3, replace(job, recovers=recovers, path=path).run)
    steps_with_each_sample_once(job)


def test_so_does_manual_optimization(tmp_path):
    job = interrupted(tmp_path, "trainer", "split by rank", "a loss", is_manual=True)
    run_workers(3, replace(job, recovers=False).run)
    assert steps_with_each_sample_once(job) == [24, 24, 24, 21]


def test_a_checkpoint_among_the_owed_batches_knows_which_are_left(tmp_path):
    """With a window of three, the saved one cannot be repeated. So its gradients stay, and only worker 2 adds any."""
    job = replace(interrupted(tmp_path, "trainer", "split by rank", "a loss"), window=3)
    run_workers(3, replace(job, recovers=False, saves_after=8).run)
    assert steps_with_each_sample_once(job) == [24, 24, 14, 10, 18, 3]
    job = replace(job, folder=tmp_path / "again", path=tmp_path / "later.ckpt")
    job.folder.mkdir()
    run_workers(3, job.run)
    assert steps_with_each_sample_once(job) == [24, 24, 14, 10, 18, 3]


def test_on_other_workers_the_epoch_starts_again_even_from_its_last_batch(tmp_path):
    job = interrupted(tmp_path, "trainer", "split by rank", "an error in the last batch")
    run_workers(2, replace(job, recovers=False).run)
    assert [times for times, _ in planned.ends(tmp_path)] == [[2] * 72 + [1] * 21] * 2


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("several", {"batch": (1, 4, 1), "window": 3}, "batch sizes"),
        ("split by rank", {"batch": (2, 3, 2), "recovers": False}, "batch sizes"),
        ("stateful stream", {"kind": "stateful stream that has moved on", "recovers": False}, "another batch"),
    ],
)
@pytest.mark.slow_grid
def test_a_resume_that_cannot_find_the_owed_batches_is_refused(kind, change, cause, tmp_path):
    job = interrupted(tmp_path, "trainer", kind, "a loss")
    for message in messages(3, replace(job, **change).run):
        assert "have not been trained on" in message
        assert cause in message
