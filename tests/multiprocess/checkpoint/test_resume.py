"""A resumed run is the uninterrupted run."""

import os
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import toy
from harness import messages, run_alone, run_workers
from resuming import (
    LOADERS,
    SETTINGS,
    Augmented,
    Recorded,
    fit,
    hand_loop_twice,
    resume_from_every_step,
    stop_and_resume,
)
from torch.utils.data import DataLoader, DistributedSampler
from toy import assert_identical, assert_match, data, rank


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("settings", [SETTINGS, {"gradient_accumulation_steps": 2}], ids=["compressed", "accumulated"])
@pytest.mark.slow_grid
def test_trainer_resumes_from_any_step(loader, settings):
    assert_identical(run_workers(2, resume_from_every_step, loader, settings))


@pytest.mark.parametrize("loader", ["shuffled", "stateful_stream"])
@pytest.mark.parametrize("how", ["max_steps", "epoch_end", "validation_end", "mid_window"])
@pytest.mark.slow_grid
def test_trainer_resumes_from_every_kind_of_checkpoint(loader, how):
    assert_identical([weights for pair in run_workers(2, stop_and_resume, loader, how) for weights in pair])


@pytest.mark.parametrize("front_end", ["fabric", "plain"])
@pytest.mark.parametrize("loader", ["shuffled", "own_sampler", "stream", "stateful_stream"])
@pytest.mark.parametrize("stop", [6, 11])
def test_hand_written_loops_resume(front_end, loader, stop):
    assert_identical([weights for pair in run_workers(2, hand_loop_twice, front_end, loader, stop) for weights in pair])


def test_fabric_may_load_before_it_sets_up():
    results = run_workers(2, hand_loop_twice, "fabric", "shuffled", 9, load_first=True)
    assert_identical([weights for pair in results for weights in pair])


def fit_part(folder, settings, path, **options):
    L.seed_everything(rank() if path else 3, verbose=False)
    module, trainer = Recorded(dropout=0), toy.trainer(settings, **options)
    trainer.fit(module, DataLoader(Augmented(23, noise=0), 2, shuffle=True), ckpt_path=path and folder / path)
    trainer.save_checkpoint(folder / ("second.ckpt" if path else "first.ckpt"))
    return module.seen, toy.weights(module)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (2, 1), (1, 4)])
def test_on_another_number_of_workers_the_rest_of_the_epoch_is_shared_anew(tmp_path, before, after):
    first = run_workers(before, fit_part, tmp_path, SETTINGS, None, max_steps=1)
    second = run_workers(after, fit_part, tmp_path, SETTINGS, "first.ckpt", max_epochs=1)
    assert sorted(index for seen, _ in first + second for index in seen) == list(range(23))
    assert_identical([weights for _, weights in second])


def saved_residuals(path):
    workers = torch.load(path, weights_only=True)["optimizer_states"][0]["distrain"]["workers"]
    return [worker["residuals"].get("net.0.weight") for worker in workers]


def test_every_workers_residual_is_saved_and_their_mean_survives_a_change_of_size(tmp_path):
    run_workers(2, fit_part, tmp_path, SETTINGS, None, max_steps=3)
    run_workers(3, fit_part, tmp_path, SETTINGS, "first.ckpt", max_steps=3)
    first, second = saved_residuals(tmp_path / "first.ckpt")
    assert (first - second).norm() > 0.01
    torch.testing.assert_close(saved_residuals(tmp_path / "second.ckpt"), [(first + second) / 2] * 3)


def one_sgd_step(folder, settings, path):
    module = toy.Module(optimizer=partial(torch.optim.SGD, lr=1), loss=toy.loss_of if path is None else no_gradient)
    trainer = toy.trainer(settings, max_steps=2 if path else 1)
    trainer.fit(module, DataLoader(data(), 2), ckpt_path=path and folder / path)
    trainer.save_checkpoint(folder / ("second.ckpt" if path else "first.ckpt"))
    return toy.weights(module)


def no_gradient(model, batch):
    return 0 * toy.loss_of(model, batch)


def test_resuming_without_compression_applies_the_residuals(tmp_path):
    run_workers(2, one_sgd_step, tmp_path, {"compression_threshold": 0.1}, None)
    results = run_workers(2, one_sgd_step, tmp_path, {}, "first.ckpt")
    assert_match(results, toy.one_process([data()[:4]], optimizer=partial(torch.optim.SGD, lr=1)))
    assert saved_residuals(tmp_path / "second.ckpt") == [None, None]


def test_the_default_compressor_on_resume_is_the_checkpoints(tmp_path):
    run_workers(1, one_sgd_step, tmp_path, {"compressor": {"name": "quantize", "bits": 4}}, None)
    run_workers(1, one_sgd_step, tmp_path, {"gradient_compression": True}, "first.ckpt")
    saved = torch.load(tmp_path / "second.ckpt")["optimizer_states"][0]["distrain"]
    assert saved["compressor"] == {"name": "quantize", "bits": 4, "min_elements": 1024, "fine_elements": 16384}


def fit_stock(folder, strategy, steps, path):
    module = toy.Module()
    trainer = L.Trainer(strategy=strategy, devices=2 if strategy == "ddp" else 1, max_steps=steps, **toy.QUIET)
    trainer.fit(module, DataLoader(data(), 2, sampler=DistributedSampler(data(), 2, rank(), False)), ckpt_path=path)
    trainer.save_checkpoint(folder / "stock.ckpt")
    return trainer.global_step


def resume_ours(path):
    module = toy.Module()
    toy.trainer({"warmup_steps": 8}, max_steps=12).fit(module, DataLoader(data(), 2), ckpt_path=path)
    return toy.weights(module)


@pytest.mark.parametrize("steps", [4, 6])
def test_a_stock_ddp_checkpoint_resumes_under_ours(tmp_path, steps, monkeypatch):
    run_workers(2, fit_stock, tmp_path, "ddp", steps, None)
    expected = toy.one_process(
        toy.combined(data(), 4), multiplier=lambda step: 1 if step < steps else min(1, (step + 1) / 8)
    )
    assert_match(run_workers(2, resume_ours, tmp_path / "stock.ckpt"), expected)


def test_our_checkpoint_is_plain_data_and_resumes_in_plain_lightning(tmp_path):
    run_workers(2, one_sgd_step, tmp_path, SETTINGS, None)
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "first.ckpt") == []
    assert run_alone(fit_stock, tmp_path, "auto", 3, tmp_path / "first.ckpt") == 3


def test_a_later_format_is_refused(tmp_path):
    run_workers(1, one_sgd_step, tmp_path, {}, None)
    checkpoint = torch.load(tmp_path / "first.ckpt")
    checkpoint["optimizer_states"][0]["distrain"]["format_version"] = 99
    torch.save(checkpoint, tmp_path / "first.ckpt")
    assert "format version 99" in messages(1, one_sgd_step, tmp_path, {}, "first.ckpt")[0]


def fail_to_write(front_end):
    if front_end == "trainer":
        save = fit("shuffled", SETTINGS, steps=1)[0].save_checkpoint
    else:
        save = partial(toy.fabric().save, state={"step": 1})
    save("out/only.ckpt")
    before = Path("out/only.ckpt").read_bytes()

    def half_then_full_disk(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    torch.save, real_save = half_then_full_disk, torch.save
    with pytest.raises(RuntimeError, match=r"Could not write the checkpoint .*No space left"):
        save("out/only.ckpt")
    torch.save = real_save
    return Path("out/only.ckpt").read_bytes() == before, os.listdir("out")


@pytest.mark.parametrize("front_end", ["trainer", "fabric"])
def test_a_failed_write_is_an_error_everywhere_and_leaves_the_previous_file(front_end):
    assert run_workers(2, fail_to_write, front_end) == [(True, ["only.ckpt"])] * 2
