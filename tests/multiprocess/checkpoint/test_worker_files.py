"""Under local steps, the workers of other hosts keep their large state beside the checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import toy
from harness import run_hosts
from lightning.pytorch.callbacks import ModelCheckpoint
from local_jobs import isotropic
from resuming import SETTINGS, fit, hand_loop, hand_loop_twice, resume_from_every_step
from toy import assert_identical

from lightning_distrain import DistributedDataParallel
from lightning_distrain.checkpoint import worker_files

STREAMING = isotropic(4, fragments=2, overlap=2) | SETTINGS


def with_files(function, *args):
    worker_files.MOST_BYTES_SENT = 0
    return function(*args)


def on_first(action):
    dist.barrier()
    if toy.rank() == 0:
        action()
    dist.barrier()


def kept_apart(path):
    workers = torch.load(path)["optimizer_states"][0]["distrain"]["local_steps"]["workers"]
    return ["optimizer" not in each for each in workers]


def resume_in_trainer(settings):
    resumed = resume_from_every_step("shuffled", settings)
    return kept_apart("step=5.ckpt"), [resumed, toy.weights(fit("shuffled", settings)[1])]


@pytest.mark.parametrize("more", [{}, {"sync_strategy": "hierarchical"}], ids=str)
def test_trainer_resumes_exactly_and_only_other_hosts_write_files(more):
    for apart, weights in run_hosts([2, 1], with_files, resume_in_trainer, STREAMING | more):
        assert apart == [False, False, True]
        assert_identical(weights)


def resume_by_hand(front_end):
    runs = (
        hand_loop(front_end, "shuffled", more=STREAMING),
        *hand_loop_twice(front_end, "shuffled", 11, False, STREAMING),
    )
    return [path.name for path in Path("stop.ckpt.workers").rglob("*.pt")], runs


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
def test_hand_written_loops_resume_exactly(front_end):
    for names, weights in run_hosts([1, 1], with_files, resume_by_hand, front_end):
        assert names == ["1.pt"]
        assert_identical(weights)


def resume_after(change):
    """Returns the weights after the resume, of an undisturbed run, and after a resume without own states."""
    if change == "cannot write":
        Path("a.ckpt.workers").touch()
    fit("shuffled", STREAMING, steps=7)[0].save_checkpoint("a.ckpt")

    def prepare():
        checkpoint = torch.load("a.ckpt")
        checkpoint["optimizer_states"][0]["distrain"]["local_steps"]["layout"] = {}
        torch.save(checkpoint, "other layout.ckpt")
        shutil.copy("a.ckpt", "b.ckpt")
        if change == "moved":
            Path("a.ckpt.workers").rename("b.ckpt.workers")
        elif change == "lost":
            shutil.rmtree("a.ckpt.workers")
        elif change == "damaged":
            (file := next(Path("a.ckpt.workers").rglob("*.pt"))).write_bytes(file.read_bytes()[:-100])

    on_first(prepare)
    return [toy.weights(fit("shuffled", STREAMING, path=path)[1]) for path in ("b.ckpt", None, "other layout.ckpt")]


@pytest.mark.parametrize("change", ["moved", "cannot write"])
def test_the_resume_is_exact_after_a_move_or_a_failed_write(change):
    for resumed, undisturbed, _ in run_hosts([1, 1], with_files, resume_after, change):
        assert_identical([resumed, undisturbed])


@pytest.mark.parametrize("change", ["lost", "damaged"])
def test_without_a_file_all_go_on_from_the_averaged_weights(change):
    for resumed, _, from_the_average in run_hosts([1, 1], with_files, resume_after, change):
        assert_identical([resumed, from_the_average])


def files_after_many_saves():
    fit(
        "shuffled",
        STREAMING,
        steps=6,
        callbacks=[ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_last=True)],
    )
    dist.barrier()
    return sorted(path.parts[0] for path in Path().rglob("*.pt"))


def test_files_go_with_their_checkpoints():
    expected = ["last.ckpt.workers", "step=6.ckpt.workers"]
    assert run_hosts([1, 1], with_files, files_after_many_saves) == [expected] * 2


def save_small():
    fit("shuffled", STREAMING, steps=7)[0].save_checkpoint("a.ckpt")
    return kept_apart("a.ckpt"), Path("a.ckpt.workers").exists()


def test_a_small_checkpoint_stays_one_file():
    assert run_hosts([1, 1], save_small)[0] == ([False, False], False)


def save_and_load_own_result(paths):
    model = DistributedDataParallel(net := toy.network(), STREAMING)
    optimizer = model.setup_optimizer(toy.sgd(net.parameters()))
    for step, batch in enumerate(toy.combined(toy.data(), 2)[toy.rank() :: 2]):
        optimizer.zero_grad()
        toy.loss_of(model, batch).backward()
        optimizer.step()
        if step == 4:
            model.load_training_state(model.training_state(paths[toy.rank()]))
    model.sync_parameters()
    return toy.weights(net)


@pytest.mark.parametrize("paths", [("a.ckpt", "a.ckpt"), ("a.ckpt", None)], ids=str)
def test_workers_stay_in_step_whoever_has_the_path_or_the_entries(paths):
    assert_identical(run_hosts([1, 1], with_files, save_and_load_own_result, paths))


def test_the_users_own_entries_are_left_alone(tmp_path):
    entries = [None, {"distrain": True}, {"distrain": {"local_steps": {"workers": 3}}}]
    worker_files.look_beside(tmp_path / "a.ckpt", entries)
    assert entries == [None, {"distrain": True}, {"distrain": {"local_steps": {"workers": 3}}}]


def test_a_handed_over_checkpoint_finds_the_folder_of_its_original(tmp_path):
    (file := tmp_path / "a.ckpt.workers/0/7/1.pt").parent.mkdir(parents=True)
    file.touch()
    worker = {"file": "elsewhere/a.ckpt.workers/0/7/1.pt"}
    optimizer = {"distrain": {"format_version": 2, "local_steps": {"workers": [worker]}}}
    worker_files.look_beside(tmp_path / "received-step=3.ckpt", [optimizer])
    assert worker == {"file": str(file)}


def test_only_the_files_of_the_latest_steps_are_kept(tmp_path):
    for step in (9, 10, 100, "x"):
        (tmp_path / f"step={step}.ckpt.workers").mkdir()
    worker_files.keep_latest_steps(tmp_path, "step=", 2)
    assert {path.name.split(".")[0] for path in tmp_path.iterdir()} == {"step=10", "step=100", "step=x"}
