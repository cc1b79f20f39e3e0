"""A user's Hydra app selects the strategy by its config alone."""

import sys

import pytest
import torch
import toy
from harness import run_program
from launching import SCRIPTS

OVERRIDE = "++trainer.strategy={_target_:lightning_distrain.DistrainStrategy,max_grad_norm:0.1}"


def run(folder, *arguments):
    torch.save({"data": toy.data().tensors, "weights": toy.weights(toy.network())}, given := folder / "given.pt")
    return run_program(sys.executable, SCRIPTS / "template_app.py", *arguments, f"given={given}", cwd=folder)


def check(folder, clip, workers=2):
    """All workers have written to the one folder, and have the result of one process."""
    weights, losses = zip(*(torch.load(folder / f"result{rank}.pt") for rank in range(workers)), strict=True)
    expected = toy.one_process(toy.combined(toy.data(), 4), net := toy.network(), clip=clip)
    toy.assert_match(list(map(dict, weights)), expected)
    assert losses == pytest.approx([toy.loss_of(net, toy.data()[:]).item()] * workers)
    assert [each.name for each in (folder / "checkpoints").iterdir()] == ["epoch=1-step=12.ckpt"]
    assert [each.name for each in (folder / "csv").iterdir()] == ["version_0"]
    assert "hydra.run.dir" not in (folder / ".hydra" / "overrides.yaml").read_text()


@pytest.mark.parametrize(
    "arguments",
    [["trainer=ddp", OVERRIDE], [OVERRIDE, "trainer.devices=2"], ["trainer=distrain", "hydra.job.chdir=true"]],
    ids=["in place of ddp", "without a strategy", "file"],
)
def test_the_config_selects_the_strategy(arguments, tmp_path):
    run(tmp_path, *arguments)
    [folder] = (tmp_path / "logs").iterdir()
    check(folder, 0.1)


def test_a_sweep_over_an_option(tmp_path):
    run(tmp_path, "-m", "trainer=distrain", "trainer.strategy.max_grad_norm=0.1,0.2", "is_sweep=true")
    for number, clip in enumerate([0.1, 0.2]):
        check(tmp_path / "logs" / str(number), clip)


def test_a_worker_is_lost(tmp_path):
    (fatal := tmp_path / "fatal").touch()
    run(tmp_path, "trainer=distrain", "+trainer.strategy.min_workers=1")
    [folder] = (tmp_path / "logs").iterdir()
    check(folder, 0.1, workers=1)
    assert not fatal.exists()
