"""A run on GPUs that is resumed is the uninterrupted run, its dropout included."""

import signal

import planned
import pytest
import resuming
import toy
from gpu_jobs import on_gpus, skip_without_gpus
from harness import messages, run_workers
from lightning.pytorch.callbacks import ModelCheckpoint
from local_jobs import isotropic
from mortal import Fate

pytestmark = pytest.mark.cuda


SETTINGS = {
    "compressed": resuming.SETTINGS,
    "uncompressed": {"gradient_compression": False},
    "powersgd": {"gradient_compression": None, "compressor": "powersgd"},
    "local steps": resuming.SETTINGS | isotropic(4, fragments=2, overlap=2),
}
each_setting = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)


def fit_twice(settings):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=7, save_top_k=-1)
    _, whole = resuming.fit("shuffled", settings, callbacks=[saver])
    _, resumed = resuming.fit("shuffled", settings, path="step=7.ckpt", seed=5)
    return toy.weights(whole), toy.weights(resumed)


@each_setting
def test_trainer_resumes(settings):
    toy.assert_identical([weights for pair in on_gpus(fit_twice, settings) for weights in pair])


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
@each_setting
@pytest.mark.slow_grid
def test_hand_written_loops_resume(front_end, settings):
    runs = on_gpus(resuming.hand_loop_twice, front_end, "shuffled", 11, more=settings)
    toy.assert_identical([weights for pair in runs for weights in pair])


def test_fabric_may_load_on_the_cpu_before_it_sets_up():
    runs = on_gpus(resuming.hand_loop_twice, "fabric", "shuffled", 9, load_first=True)
    toy.assert_identical([weights for pair in runs for weights in pair])


@pytest.mark.parametrize("front_end", planned.RUN)
def test_a_job_that_was_stopped_resumes_on_fewer_gpus(front_end, tmp_path):
    skip_without_gpus(3)
    settings = {"min_workers": 1, "recovery": {"resume_folder": tmp_path / "resume"}}
    job = planned.RUN[front_end], settings, "indexed", tmp_path
    assert messages(3, *job, Fate({0: ("forward", 5)}, signal.SIGUSR1)) == ["143"] * 3
    run_workers(2, *job, Fate())
    toy.assert_match(planned.ends(tmp_path), planned.one_process(), 1e-9)
