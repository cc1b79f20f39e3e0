"""A split model's checkpoint resumes exactly, resumes under another layout, and opens as an ordinary file."""

import pickle
import shutil

import lightning as L
import pytest
import split
import torch
import toy
from harness import messages, run_workers
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader

from lightning_distrain import export_checkpoint
from lightning_distrain.errors import CheckpointError

FOLDER = {"distributed_checkpoint": True}
BETWEEN_REPLICAS = {
    "compressed": {"compressor": "powersgd", "gradient_accumulation_steps": 2},
    "streamed": {"gradient_compression": True, "sync_frequency": 4, "local_steps": {"fragments": 2, "overlap": 1}},
}


def fit(config, steps, save_to, resume_from=None, batch=2, dropout=0.0):
    L.seed_everything(0, verbose=False)
    trainer = toy.trainer(config, max_steps=steps)
    trainer.fit(
        split.Model(dropout=dropout), DataLoader(toy.data(32), batch, shuffle=dropout > 0), ckpt_path=resume_from
    )
    trainer.save_checkpoint(save_to)


def by_fabric(config, steps, save_to, resume_from=None, batch=2, dropout=0.0):
    L.seed_everything(0, verbose=False)
    fabric, model = toy.fabric(config), split.Model(dropout=dropout)
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    loader = fabric.setup_dataloaders(DataLoader(toy.data(32), batch, shuffle=dropout > 0))
    state = {"state_dict": wrapped, "optimizer": optimizer, "loader": loader, "step": 0}
    if resume_from:
        fabric.load(resume_from, state)
    while state["step"] < steps:
        for each in loader:
            fabric.backward(split.loss_of(wrapped, each, fabric.strategy))
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] == steps:
                break
    fabric.save(save_to, state)


def opened(path):
    if path.is_dir():
        export_checkpoint(path, path := path.with_suffix(".exported"))
    return path


def three_runs(run, config, folder):
    run(config, 7, folder / "whole.ckpt", dropout=0.2)
    run(config, 3, folder / "early.ckpt", dropout=0.2)
    run(config, 7, folder / "resumed.ckpt", folder / "early.ckpt", dropout=0.2)


@pytest.mark.parametrize("kind", split.KINDS)
@pytest.mark.parametrize("run", [fit, by_fabric])
@pytest.mark.parametrize("between", BETWEEN_REPLICAS)
@pytest.mark.parametrize("form", [{}, FOLDER], ids=["file", "folder"])
@pytest.mark.slow_grid
@pytest.mark.slow
def test_a_resumed_run_equals_the_uninterrupted_one(kind, run, between, form, tmp_path):
    config = split.settings(kind, hybrid=True, model_parallel=form, **BETWEEN_REPLICAS[between])
    run_workers(4, three_runs, run, config, tmp_path)
    assert (tmp_path / "early.ckpt").is_dir() == bool(form)
    toy.assert_identical([split.saved_weights(opened(tmp_path / name)) for name in ("whole.ckpt", "resumed.ckpt")])
    assert not list(tmp_path.glob(".*"))


def through_all_layouts(run, form, folder):
    """Two steps in each, on one global batch."""
    layouts = [
        ("sharded", False),
        ("pipeline", True),
        ("data", False),
        ("tensor", True),
        ("sharded", True),
        ("data", False),
    ]
    for index, (kind, hybrid) in enumerate(layouts):
        config = split.settings(kind, hybrid, model_parallel=form if kind != "data" else {}, warmup_steps=9)
        earlier = folder / f"{index - 1}.ckpt" if index else None
        run(config, 2 * index + 2, folder / f"{index}.ckpt", earlier, batch=8 // split.data_size(kind, 4))


@pytest.mark.parametrize("run", [fit, by_fabric])
@pytest.mark.parametrize("form", [{}, FOLDER], ids=["file", "folder"])
@pytest.mark.slow_grid
@pytest.mark.slow
def test_a_run_that_passes_through_every_layout_equals_one_process(run, form, tmp_path):
    run_workers(4, through_all_layouts, run, form, tmp_path)
    expected = split.one_process(toy.combined(toy.data(32), 8, epochs=3), multiplier=toy.warm_up(9))
    torch.testing.assert_close(split.saved_weights(tmp_path / "5.ckpt"), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", split.KINDS)
def test_residuals_survive_a_change_of_layout(kind, tmp_path):
    """From whole replicas to split ones and back, without a step between."""
    first, middle, last = (tmp_path / f"{name}.ckpt" for name in ("first", "middle", "last"))
    run_workers(2, fit, {"compressor": "topk"}, 3, first)
    run_workers(4, fit, split.settings(kind, hybrid=True, compressor="topk", model_parallel=FOLDER), 3, middle, first)
    run_workers(2, fit, {"compressor": "topk"}, 3, last, middle)
    before, after = (torch.load(path)["optimizer_states"][0] for path in (first, last))
    residuals = [[worker["residuals"] for worker in state["distrain"]["workers"]] for state in (before, after)]
    assert residuals[0][0]["net.blocks.2.up.weight"].any()
    toy.assert_identical(residuals)
    toy.assert_identical([before["state"], after["state"]])


class Normalised(split.Net):
    def __init__(self, dropout):
        super().__init__()
        self.last = nn.Sequential(nn.BatchNorm1d(33), self.last)


def with_buffers(config):
    model = split.Model(Normalised, dropout=0)
    loader, step, save, trainer = split.set_up("coordinator", config, model, DataLoader(toy.data(12), 6))
    for batch in loader:
        step(batch)
    save("end.ckpt")
    with torch.no_grad():
        outputs = model.eval()(toy.data(4)[:][0])
    saved = torch.load("end.ckpt", weights_only=True)
    model.load_state_dict(saved["state_dict"])
    trainer.model.load_training_state(saved["training"])
    return outputs, saved


@pytest.mark.parametrize("kind", split.KINDS)
def test_a_plain_loops_state_loads_into_one_ordinary_model_and_optimizer(kind):
    model = split.Model(Normalised, dropout=0).eval()
    for outputs, saved in run_workers(2, with_buffers, split.settings(kind)):
        model.load_state_dict(saved["state_dict"])
        (optimizer := model.configure_optimizers()).load_state_dict(saved["training"]["optimizers"][0])
        assert all(optimizer.state[each]["exp_avg"].shape == each.shape for each in model.parameters())
        assert model.net.last[0].num_batches_tracked > 0
        torch.testing.assert_close(outputs, model(toy.data(4)[:][0]))


def twice_to_one_path(config, path):
    fit(config, 1, path)
    fit(config, 2, path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("a place with spaces") / "last.ckpt"
    run_workers(2, twice_to_one_path, split.settings("sharded", model_parallel=FOLDER), path)
    return path


def test_an_exported_folder_opens_in_lightning_and_the_folder_in_torchs_tools(folder, tmp_path, monkeypatch):
    expected = split.one_process(toy.combined(toy.data(8), 4, epochs=1))
    dcp_to_torch_save(folder, tmp_path / "torchs.ckpt")
    torchs = torch.load(tmp_path / "torchs.ckpt")
    torch.testing.assert_close({name: torchs[f"state_dict.net.{name}"] for name in expected}, expected)
    monkeypatch.setattr(pickle, "load", None)
    export_checkpoint(folder, tmp_path / "one.ckpt")
    torch.testing.assert_close(toy.weights(split.Model.load_from_checkpoint(tmp_path / "one.ckpt")), expected)
    assert [each.name for each in folder.parent.iterdir()] == ["last.ckpt"]


@pytest.mark.parametrize(
    ("lost", "message"), [("__1_0.distcp", "missing or cut short"), ("distrain.pt", "no distributed")]
)
def test_an_incomplete_folder_is_refused(folder, lost, message, tmp_path):
    shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(CheckpointError, match=message):
        export_checkpoint(tmp_path / "copy", tmp_path / "one.ckpt")
    assert not (tmp_path / "one.ckpt").exists()


def test_a_folder_of_other_files_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    found = messages(2, fit, split.settings("sharded", model_parallel=FOLDER), 1, tmp_path)
    assert all("other files" in message for message in found)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def fit_with_a_path(folder):
    trainer, model = toy.trainer(split.settings("tensor", model_parallel=FOLDER), max_steps=1), split.Model()
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(place=folder)
    trainer.fit(model, DataLoader(toy.data(), 2))
    trainer.save_checkpoint(folder)


def test_a_folder_with_more_than_plain_data_is_exported_only_on_request(tmp_path):
    run_workers(2, fit_with_a_path, folder := tmp_path / "folder.ckpt")
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        export_checkpoint(folder, tmp_path / "file")
    export_checkpoint(folder, tmp_path / "file", weights_only=False)
    assert torch.load(tmp_path / "file", weights_only=False)["place"] == folder
