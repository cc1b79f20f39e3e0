"""Runs the code and the commands of the README and the docs. A block that no test here knows how to run is an error."""

import ast
import re
import shlex
import sys
from pathlib import Path

import app_jobs
import finetuning
import lightning as L
import pytest
import split
import torch
import toy
from harness import ROOT, Program, free_port, on_hosts, run_alone, run_program, run_workers, skip_if_torch_is_too_old
from hydra import compose, initialize_config_dir
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

import lightning_distrain
from lightning_distrain.config.presets import PRESETS

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCKS = [block for text in PAGES.values() for block in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)]
CODE, SHELL, YAML = ([text for kind, text in BLOCKS if kind == each] for each in ("python", "sh", "yaml"))
COMMANDS = [shlex.split(line, comments=True) for block in SHELL for line in block.splitlines()]
NAMES = {name: getattr(lightning_distrain, name) for name in lightning_distrain.__all__} | {"L": L}
SETTING_UP = [
    ast.unparse(statement)
    for block in CODE
    for statement in ast.parse(block).body
    if isinstance(statement, ast.Expr) and re.match(r"L\.|Distrain", ast.unparse(statement))
]


def the(blocks, text):
    (block,) = (each for each in blocks if text in each)
    return block


def test_every_block_is_run():
    assert len(BLOCKS) == len(CODE) + len(SHELL) + len(YAML) + 1  # The diagram of the architecture.
    assert len(YAML) == 3
    others = [block for block in CODE if not any(ast.unparse(each) in SETTING_UP for each in ast.parse(block).body)]
    assert sorted(others) == sorted(
        the(CODE, text) for text in ("cfg.", "restore", "pipeline_loss", "job_step", "project")
    )
    # `./run` is what runs this test. test_app and test_launch have torchrun on one host, and SLURM's variables.
    starts = {" ".join(command[:2]) for command in COMMANDS if command[0] != "distrain-train"}
    assert {start for start in starts if "MASTER_ADDR" not in start} == {
        *("./run distrain-train", "./run pytest", "./run python", "python examples/finetune.py"),
        *("torchrun --nproc-per-node", "torchrun --nnodes", "srun --nodes"),
        *("distrain token", "distrain status", "distrain stop"),  # test_real_networks runs the last two.
    }


def loop_with_restore(settings):
    launched, net = toy.fabric(settings), toy.network()
    model, optimizer = launched.setup(net, toy.sgd(net.parameters()))

    def train_on(batch):
        optimizer.zero_grad()
        launched.backward(toy.loss_of(model, batch))
        optimizer.step()

    names = {"fabric": launched, "model": model, "optimizer": optimizer, "epochs": 2, "train_on": train_on}
    names["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    exec(the(CODE, "restore"), names | {"loader": launched.setup_dataloaders(DataLoader(toy.data(), 2))})
    return toy.weights(net)


def test_the_loop_with_restore():
    toy.assert_match(
        run_workers(2, loop_with_restore, {"min_workers": 1}), toy.one_process(toy.combined(toy.data(), 4))
    )


class Bare(split.Net, L.LightningModule):
    training_step = split.Model.training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train_with(line):
    made = eval(line, NAMES)
    torch.manual_seed(0)
    model = Bare().double()
    config, (inputs, targets) = getattr(made, "strategy", made).config, toy.data()[:]
    loss = getattr(torch.nn.functional, config.model_parallel.loss or "mse_loss")
    before = float(loss(model(inputs), targets).detach())
    toy.trainer(config, max_epochs=3).fit(model, DataLoader(toy.data(), 2))
    with torch.no_grad():
        return before - float(loss(model(inputs), targets))


@pytest.mark.parametrize("line", SETTING_UP)
def test_a_strategy_trains(line):
    hosts = (2, 2) if "hybrid" in line else (4,) if re.search("(devices|num_workers)=4", line) else (2,)
    assert all(gain > 0 for gain in run_workers(sum(hosts), train_with, line, variables=on_hosts(*hosts)))


def pipelined():
    exec(the(CODE, "pipeline_loss"), names := {})
    model = type("Model", (split.Model,), {"training_step": names["training_step"]})
    return split.train("trainer", split.settings("pipeline"), model=model)


def test_the_pipelines_training_step():
    toy.assert_match(run_workers(2, pipelined), split.one_process(toy.combined(toy.data(21), 2)), 1e-9)


def scheduled_and_projected():
    fabric, net = toy.fabric({"sync_strategy": "asynchronous"}), toy.network()
    fabric.strategy.enable_profiling()
    model, optimizer = fabric.setup(net, toy.sgd(net.parameters()))
    names = {"fabric": fabric, "optimizer": optimizer, "loader": fabric.setup_dataloaders(DataLoader(toy.data(32), 1))}
    exec(the(CODE, "job_step"), names := names | vars(torch.optim.lr_scheduler) | {"epochs": 1, "accumulation": 1})
    for batch in names["loader"]:
        fabric.backward(toy.loss_of(model, batch) / 100)
        optimizer.step()
        optimizer.zero_grad()
    names["scheduler"].step()
    printed = []
    exec(the(CODE, "project"), {"report": fabric.strategy.get_profiling_report(), "print": printed.append})
    return optimizer.param_groups[0]["lr"], printed[0].hosts


def test_the_asynchronous_schedule_and_the_projection():
    assert run_workers(2, scheduled_and_projected) == [(0, 32)] * 2


def from_yaml():
    Path("cli.yaml").write_text(the(YAML, "class_path"))
    arguments = ["--config=cli.yaml", "--trainer.strategy.warmup_steps=3"]
    cli = LightningCLI(L.LightningModule, args=arguments, run=False).trainer.strategy.config
    Path("app.yaml").write_text(the(YAML, "distributed: distrain"))
    with initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        exec(the(CODE, "cfg."), names := NAMES | {"cfg": compose("app", ["+distributed/preset=slow_network"])})
    app = names["trainer"].strategy.config
    return cli.gradient_compression, cli.timeouts.collective, cli.warmup_steps, app.warmup_steps, app.sync_frequency


def test_lightning_cli_and_a_hydra_app():
    assert run_alone(from_yaml) == (True, 60, 3, 100, 10)


def cut_short(command, folder):
    """The arguments of ``distrain-train``, for a few steps of a small model on the CPU."""
    (folder / "text.txt").write_text(app_jobs.TEXT * 4)
    short = ["trainer.max_steps=7", "trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]
    if "model=custom" in command:
        (folder / "mine.py").write_text(f"{app_jobs.OWN_MODULE}\nNet = lambda width: toy.Module()\n")
        return [*command, *short, "+data.size=24"]
    if "model=vision" in command:
        app_jobs.write_idx(folder)
        return [*command, *short, f"data.path={folder}", "model.hidden=16"]
    return [*command, *short, f"data.path={folder}/text.txt", "model.width=32", "data.context=8"]


def in_folder(folder, *arguments):
    sys.path.append(str(folder))
    return app_jobs.in_process(*arguments)


OWN_FILE = ["distrain-train", "--config-dir=jobs", "--config-name=slow"]
TRAININGS = [each for each in COMMANDS if each[0] == "distrain-train" and "--multirun" not in each]


@pytest.mark.parametrize("command", [*TRAININGS, OWN_FILE], ids=" ".join)
def test_a_command_trains(command, tmp_path):
    (tmp_path / "slow.yaml").write_text(the(YAML, "[config, _self_]"))
    arguments = [each.replace("=jobs", f"={tmp_path}") for each in cut_short(command[1:], tmp_path)]
    status, output = run_workers(4 if "distributed.num_workers=4" in command else 2, in_folder, tmp_path, *arguments)[0]
    skip_if_torch_is_too_old(output)
    assert (status, "final.ckpt" in output) == (0, True), output
    assert ("10 for each exchange" in output) >= (command is OWN_FILE)


def test_the_sweep(tmp_path):
    arguments = cut_short(the(COMMANDS, "--multirun")[1:], tmp_path)
    output = run_program(sys.executable, app_jobs.COMMAND, *arguments, cwd=tmp_path, warm=2)
    assert re.findall(r"workers +(\d) on", output) == ["1", "1", "2", "2"]


def fine_tune(folder, *arguments):
    if not toy.rank():
        finetuning.make_model(folder / "gpt")
    lightning_distrain.ParallelExecutor().barrier()
    return finetuning.run(folder, *arguments)


def test_the_fine_tune(tmp_path):
    _, _, text, option, _, *settings = the(COMMANDS, "examples/finetune.py")
    (tmp_path / text).write_text(finetuning.TEXT)
    toy.assert_identical(run_workers(2, fine_tune, tmp_path, text, "out", option, str(tmp_path / "gpt"), *settings))


SCRIPT = """import torch, toy
torch.save(toy.train("trainer", epochs=1), f"{torch.distributed.get_rank()}.pt")
"""


def with_variables(line):
    words, variables = shlex.split(line), {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=")])
    return [sys.executable if words[0] == "python" else words[0], *words[1:]], variables


@pytest.mark.parametrize(("launcher", "workers"), [("NODE_RANK=1", 2), ("--node-rank", 3), ("NNODES=2:8", 2)])
def test_two_hosts(launcher, workers, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    block = the(SHELL, launcher).replace("first", "127.0.0.1").replace("29500", str(free_port()))
    (first, ours), (second, theirs) = map(with_variables, block.splitlines())
    if ":" in launcher:
        ours["DISTRAIN_TOKEN"] = theirs["DISTRAIN_TOKEN"] = run_program("distrain", "token", cwd=tmp_path, warm=0)
    with Program(*second, cwd=tmp_path, variables=theirs, warm=2) as other:
        run_program(*first, cwd=tmp_path, variables=ours, warm=2)
        assert other.finish() == 0, other.output
    expected = toy.one_process(toy.combined(toy.data(), 2 * workers, epochs=1))
    toy.assert_match([torch.load(tmp_path / f"{rank}.pt") for rank in range(workers)], expected)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_setting_and_preset_is_documented():
    text = "".join(PAGES.values())
    keys = re.findall(
        r"^DistributedConfig\S*\.(\w+)=", (ROOT / "tests" / "public_surface.txt").read_text(), re.MULTILINE
    )
    assert [key for key in keys if not re.search(rf"`[\w.]*\b{key}`", text)] == []
    for name, preset in PRESETS.items():
        assert eval(f"dict({re.search(rf'[|] `{name}` [|] `(.*)`', text)[1]})") == preset
