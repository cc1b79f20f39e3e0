"""``distrain-train``."""

import csv
import re
import sys
import unicodedata
from pathlib import Path

import pytest
import torch
import toy
from app_jobs import COMMAND, OWN_MODULE, TEXT, in_process, write_idx
from harness import free_port, outcomes, run_program, run_workers, skip_if_torch_is_too_old
from mortal import Fate

from lightning_distrain.app.text import TextData
from lightning_distrain.app.vision import FashionMNISTData

SMALL = ["model.layers=1", "model.width=64", "trainer.enable_progress_bar=false"]


def figure(output, name):
    return re.search(rf"^{name} +(.*)$", output, re.MULTILINE)[1]


def test_the_main_job_cut_short(tmp_path):
    output = run_program(sys.executable, COMMAND, "trainer.max_steps=40", cwd=tmp_path, warm=1)
    assert "2 on 1 host" in output
    assert re.search(r"Epoch 0: .* 40/.*step_ms", output), "the progress bar"
    assert float(figure(output, "val_loss")) < 3.5
    assert float(re.search(r"\((.*)x fewer", figure(output, "bytes saved"))[1]) > 12
    (folder,) = tmp_path.glob("outputs/*/*")
    assert Path(figure(output, "checkpoint")) == folder / "checkpoints" / "final.ckpt"
    checkpoint = torch.load(figure(output, "checkpoint"), weights_only=True)
    assert [bool(each["residuals"]) for each in checkpoint["optimizer_states"][0]["distrain"]["workers"]] == [True] * 2
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    for column in ("train_loss", "distrain/steps"):
        assert [row["step"] for row in rows if row[column]][:2] == ["9", "19"]


def test_auto_tune_is_left_the_compression_and_the_profile_is_saved(tmp_path):
    tuned = ["distributed.auto_tune=true", f"distributed.telemetry.profile_folder={tmp_path}", "data.num_workers=1"]
    status, output = run_workers(2, in_process, *tuned, "trainer.max_steps=12", *SMALL)[0]
    assert (status, "chooses compression and sync_frequency" in output) == (0, True), output
    assert "To pin it: distributed.auto_tune=false distributed.gradient_compression=" in output
    assert f"The profile is {tmp_path / 'profile.html'}" in output


@pytest.mark.parametrize(
    ("preset", "summary"),
    [
        ("slow_network", "10 for each exchange, isotropic with rate 1.3 and momentum 0.6, in 2 fragments"),
        ("several_hosts", "hierarchical"),
        ("uneven_machines", "Staleness: "),
    ],
)
def test_a_preset_trains(preset, summary):
    arguments = [f"distributed/preset={preset}", "trainer.max_steps=90", "distributed.warmup_steps=0", *SMALL]
    status, output = run_workers(2, in_process, *arguments)[0]
    assert (status, summary in output) == (0, True), output
    assert float(figure(output, "val_loss")) < 4


def test_the_text_job_gives_one_result_in_every_layout():
    inside = "distributed.model_parallel."
    layouts = {
        "data": ["distributed.gradient_compression=false", "data.batch_size=4"],
        "sharded": ["data.batch_size=4"],
        "tensor": [inside + "plan={blocks.*.linear1:colwise,blocks.*.linear2:rowwise}"],
        "pipeline": [inside + "split_points=[blocks.0]", inside + "loss=lightning_distrain.app.reference.loss"],
    }
    losses = set()
    for name, own in layouts.items():
        status, output = run_workers(
            2, in_process, f"distributed.parallelism={name}", *own, "trainer.max_steps=9", *SMALL
        )[0]
        skip_if_torch_is_too_old(output)
        assert status == 0, output
        losses.add(float(figure(output, "val_loss")))
    assert max(losses) - min(losses) < 2e-4


def losing_worker_0(folder, *arguments):
    Fate({0: ("the gradient exchange", 30)}).arm()
    status, output = in_process(*arguments, f"hydra.run.dir={folder}/of{toy.rank()}")
    return status, figure(output, "checkpoint")


def test_the_outputs_stay_in_the_jobs_folder_when_worker_0_is_lost(tmp_path):
    arguments = ["distributed.min_workers=1", "trainer.max_steps=30", *SMALL]
    _, (status, checkpoint) = run_workers(2, losing_worker_0, tmp_path, *arguments)
    assert (status, Path(checkpoint)) == (0, tmp_path / "of0" / "checkpoints" / "final.ckpt")
    assert torch.load(checkpoint, weights_only=True)["global_step"] == 30
    assert list(csv.DictReader((tmp_path / "of0" / "metrics.csv").read_text().splitlines()))[-1]["val_loss"]


def test_a_sweep_over_the_number_of_workers(tmp_path):
    arguments = ["-m", "distributed.num_workers=1,2", "trainer.max_steps=3", 'hydra.sweep.dir="a sweep, ü"', *SMALL]
    arguments.append('distributed.telemetry.profile_folder="a sweep, ü/profiles"')
    output = run_program(sys.executable, COMMAND, *arguments, cwd=tmp_path, warm=1)
    assert re.findall(r"workers +(\d) on", output) == ["1", "2"]
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["a sweep, ü"]
    for number, workers in enumerate([1, 2]):
        assert (tmp_path / f"a sweep, ü/profiles/{number}/profile.html").is_file()
        assert (
            len(torch.load(tmp_path / f"a sweep, ü/{number}/checkpoints/final.ckpt")["distrain"]["workers"]) == workers
        )


def test_a_users_own_module_and_data_under_torchrun_in_one_folder(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODULE)
    torchrun = ["torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    own = ["model=custom", "model._target_=toy.Module", "data=custom", "data._target_=mine.Data", "+data.size=24"]
    settings = ["distributed.gradient_compression=false", "distributed.warmup_steps=0", "trainer.max_steps=8"]
    run_program(*torchrun, "--no-python", "distrain-train", *own, *settings, cwd=tmp_path, warm=3)
    (folder,) = tmp_path.glob("outputs/*/*")
    saved = torch.load(folder / "checkpoints/final.ckpt")["state_dict"]
    weights = {name.removeprefix("net."): tensor for name, tensor in saved.items()}
    toy.assert_match([weights], toy.one_process(toy.combined(toy.data(), 6)))


def run_in_process(*arguments):
    (result,) = outcomes(1, in_process, *arguments, variables=[{}])
    assert isinstance(result, tuple), result
    return result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["distributed.num_worker=2"], "Did you mean 'distributed.num_workers'"),
        (["+distributed.num_worker=2"], "Did you mean 'num_workers'"),
        (["+trainer.max_step=2"], "Did you mean 'max_steps'"),
        (["trainer.fast_dev_run=true"], "Add it as +trainer.fast_dev_run"),
        (["+model.widht=2"], "Did you mean 'width'"),
        (["+sed=2"], "Did you mean 'seed'"),
        (["data=fashion-mnist"], "Did you mean 'fashion_mnist'"),
        (["distributed/preset=slow-network"], "Did you mean 'slow_network'"),
        (["distributed/preset=slow_network", "distributed.sync_frequency=1"], "there are no local steps"),
        (["distributed.lr_scaling=sqr"], "Did you mean 'sqrt'"),
        (["distributed.num_workers=0"], "num_workers must be a whole number, 1 or more"),
        (["distributed.max_grad_norm=nan"], "max_grad_norm must be a finite number"),
        (["distributed.backend=gpu"], "needs CUDA devices"),
        (["distributed.gradient_compression=false", "distributed.compression_threshold=1e-3"], "Remove one"),
        (["distributed/compressor=threshold"], "distributed.compressor.threshold needs a value"),
        (["distributed.max_grad_norm=1", "trainer.gradient_clip_val=1"], "Clipping is set twice"),
        (["distributed.num_workers=3", "trainer.devices=2"], "num_workers=3, devices=2"),
        (["+trainer.default_root_dir=elsewhere"], "Set the job's folder as hydra.run.dir"),
        (["trainer.precision=12"], "Precision 12 is invalid"),
        (["trainer.max_steps=0"], "trainer.max_steps"),
        (["model.lr=-1"], "model.lr must be a finite number above 0"),
        (["model=custom"], "model._target_ needs a value"),
        (["model._target_=nowhere.Net"], "nowhere"),
        (["data.path=nowhere"], "data.path=nowhere does not exist"),
        (["data=fashion_mnist", "model=vision", "data.path=nowhere"], "data.path=nowhere is not a folder"),
        (["model=vision"], "model=vision goes with data=fashion_mnist"),
        (["resume_from=nowhere.ckpt"], "resume_from=nowhere.ckpt is not a file"),
    ],
)
def test_bad_input_gets_one_clear_message(arguments, message):
    status, output = run_in_process(*arguments)
    assert status == 1
    assert message in output
    assert output.count("Error") == 1, output
    assert "Traceback" not in output


def test_a_compressor_from_the_config_group_and_a_resume(tmp_path):
    (tmp_path / "my text.txt").write_text(TEXT)
    arguments = [*SMALL, "distributed.num_workers=1", f"data.path='{tmp_path}/my text.txt'", "data.context=8"]
    arguments += ["distributed/compressor=quantize", "distributed.compressor.bits=4", "trainer.max_steps=6"]
    every_step = "+trainer.callbacks=[{_target_:lightning.pytorch.callbacks.ModelCheckpoint,every_n_train_steps:4}]"
    _, whole = run_in_process(*arguments, every_step, f"hydra.run.dir={tmp_path}/whole")
    assert "quantize(bits=4)" in whole
    (middle,) = (tmp_path / "whole").rglob("*step=4.ckpt")
    _, resumed = run_in_process(*arguments, f"resume_from='{middle}'", f"hydra.run.dir={tmp_path}/resumed")
    toy.assert_identical([torch.load(figure(output, "checkpoint"))["state_dict"] for output in (whole, resumed)])


JOB = """# Größe
defaults: [config, _self_]
distributed: {num_workers: 1, gradient_compression: true, max_grad_norm: 0.001, lr_scaling: sqrt}
model: {layers: 1, width: 16, lr: 0.002}
trainer: {max_steps: 2, enable_progress_bar: false, enable_checkpointing: false}
"""


def test_no_and_none_on_the_command_line_mean_what_they_say(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    arguments = [*SMALL, "distributed.num_workers=1", f"data.path={tmp_path}/text.txt", f"hydra.run.dir={tmp_path}/run"]
    words = ["trainer.enable_checkpointing=no", "distributed.telemetry.profile_folder=None", "resume_from=None"]
    status, output = run_in_process(*arguments, *words, "trainer.gradient_clip_val=None")
    assert (status, "profile" in output, list(tmp_path.rglob("*.ckpt"))) == (0, False, []), output
    assert "must be true or false" in run_in_process(*arguments, "trainer.enable_checkpointing=never")[1]


def run_file(folder, content, name="job.yaml"):
    (folder := folder / "my jobs, ü").mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    (folder / "text.txt").write_text(TEXT)
    return run_in_process("--config-dir", folder, "--config-name", name, f"data.path='{folder}/text.txt'")


def test_a_config_file_is_the_same_however_it_was_saved(tmp_path):
    saved = JOB.replace("true", "Yes").replace("false", "OFF").replace("sqrt", "SquareRoot").replace("\n", "\r\n")
    saved = saved.replace("0.001", "1e-3").replace("0.002", "'2E-3'")
    status, output = run_file(tmp_path, JOB.encode())
    assert (status, "to norm 0.001" in output) == (0, True), output
    assert run_file(tmp_path, saved.encode("utf-8-sig")) == (status, output)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (JOB.replace("\nmodel", "\n\tmodel").encode(), "job.yaml", 'job.yaml", line 4'),
        (JOB.encode("utf-16"), "job.yaml", "is not UTF-8"),
        (JOB.encode(), "job.YAML", "must end in .yaml"),
        (JOB.replace("num_workers", "Num_Workers").encode(), "job.yaml", "Num_Workers"),
        (b"data: {path: null}", "job.yaml", "defaults: [config, _self_]"),
    ],
    ids=["tab", "UTF-16", "capitals", "a key in capitals", "no defaults"],
)
def test_a_config_file_that_cannot_be_read_gets_one_clear_message(tmp_path, content, name, message):
    status, output = run_file(tmp_path, content, name)
    assert (status, message in output, "Traceback" in output) == (1, True, False), output


def test_a_split_job_with_a_profile_and_nothing_to_report(tmp_path):
    arguments = ["distributed.parallelism=tensor", "distributed.model_parallel.plan={head:colwise_gathered}", *SMALL]
    arguments += ["trainer.max_steps=5", "trainer.enable_checkpointing=false", "+trainer.limit_val_batches=0"]
    status, output = run_workers(2, in_process, *arguments, f"distributed.telemetry.profile_folder={tmp_path}")[0]
    assert status == 0, output
    assert "Over time" in (tmp_path / "profile.html").read_text()


def test_the_vision_job(tmp_path):
    write_idx(tmp_path)
    arguments = ["model=vision", "data=fashion_mnist", f"data.path={tmp_path}", "distributed.num_workers=1"]
    status, output = run_in_process(*arguments, "trainer.max_steps=40", "trainer.enable_progress_bar=false")
    assert status == 0
    assert float(figure(output, "val_loss")) < 1.8


def test_idx_files_unpacked_and_renamed_or_cut_short(tmp_path):
    write_idx(tmp_path, lambda name: name.replace("-idx", ".idx").upper(), bytes)
    image, label = FashionMNISTData(tmp_path).training_set[3]
    assert (image.unique().tolist(), int(label)) == ([75], 3)
    file = tmp_path / "T10K-IMAGES.IDX3-UBYTE"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="is not a whole IDX file"):
        FashionMNISTData(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "saved").mkdir()
    (tmp_path / "clean.txt").write_text(TEXT, "utf-8")
    (tmp_path / "saved" / "NOTES.TXT").write_text(unicodedata.normalize("NFD", TEXT), encoding, newline=newline)
    clean, saved = TextData(tmp_path / "clean.txt"), TextData(tmp_path / "saved")
    assert torch.equal(saved.training_set.tensors[0], clean.training_set.tensors[0])


def test_too_little_and_too_much_text(tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("short")
    with pytest.raises(ValueError, match="5 bytes of text, and 130 are needed"):
        TextData(file)
    with open(file, "ab") as sparse:
        sparse.truncate(2**31)
    with pytest.raises(ValueError, match="the limit is"):
        TextData(file)
