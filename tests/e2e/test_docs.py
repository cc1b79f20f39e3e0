"""Runs the code and the commands of the README and the docs. A block that no test here knows how to run is an error."""

import ast
import re
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import app_jobs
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
from lightning_distrain.hydra_calls import VERSION_BASE
from lightning_distrain.membership import process
from lightning_distrain.tunnel import tokens

DOCS = ROOT / "docs"
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]}
TESTED_ELSEWHERE = [DOCS / "hugging-face.md", DOCS / "guides" / "hugging-face.md"]
GUIDES = [DOCS / "guides" / f"{name}.md" for name in ("slow-link", "spot-machines", "large-model")]


def blocks_of(page):
    return re.findall(r"```(\w*)\n(.*?)```", PAGES[page], re.DOTALL)


BLOCKS = [block for page in PAGES if page not in TESTED_ELSEWHERE + GUIDES for block in blocks_of(page)]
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
        *("./run distrain-train", "./run pytest", "./run python"),
        *("torchrun --nproc-per-node", "torchrun --nnodes", "srun --nodes"),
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
    with initialize_config_dir(str(Path.cwd()), **VERSION_BASE):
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


SCRIPT = """import torch, toy
torch.save(toy.train("trainer", epochs=1), f"{torch.distributed.get_rank()}.pt")
"""


def with_variables(line):
    words, variables = shlex.split(line), {}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=")])
    return [sys.executable if words[0] == "python" else words[0], *words[1:]], variables


@pytest.mark.parametrize(("launcher", "workers"), [("NODE_RANK=1", 2), ("--node-rank", 3)])
def test_two_hosts(launcher, workers, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    block = the(SHELL, launcher).replace("first", "127.0.0.1").replace("29500", str(free_port()))
    (first, ours), (second, theirs) = map(with_variables, block.splitlines())
    with Program(*second, cwd=tmp_path, variables=theirs, warm=2) as other:
        run_program(*first, cwd=tmp_path, variables=ours, warm=2)
        assert other.finish() == 0, other.output
    expected = toy.one_process(toy.combined(toy.data(), 2 * workers, epochs=1))
    toy.assert_match([torch.load(tmp_path / f"{rank}.pt") for rank in range(workers)], expected)


class Guide(ExitStack):
    """Follows a guide on loopback, with a folder for each machine. Only the address and the port are changed."""

    def __init__(self, name, folder):
        super().__init__()
        self.variables, self._folder, self._port = {}, folder, str(free_port())
        self.blocks = [text for _, text in blocks_of(DOCS / "guides" / f"{name}.md")]
        self.script = self.blocks.pop(0)

    def next_commands(self):
        return self.blocks.pop(0).replace("first", "127.0.0.1").replace("29500", self._port).splitlines()

    def change_strategy(self):
        self.script, count = re.subn(r"^strategy = .*\n", self.blocks.pop(0), self.script, flags=re.MULTILINE)
        assert count == 1

    def start(self, line, machine):
        (folder := self._folder / machine).mkdir(exist_ok=True)
        (folder / "train.py").write_text(self.script)
        command, variables = with_variables(line)
        return self.enter_context(Program(*command, cwd=folder, variables=variables | self.variables, warm=2))

    def run(self, *lines):
        """Run each line on a machine of its own, and return the first one's output."""
        programs = [self.start(line, machine) for line, machine in zip(lines, "ab", strict=False)]
        for program in programs:
            status = program.finish()
            skip_if_torch_is_too_old(program.output)
            assert status == 0, program.output
        return programs[0].output


def test_the_guide_to_a_slow_link(tmp_path):
    with Guide("slow-link", tmp_path) as guide:
        commands = guide.next_commands()
        output = guide.run(*commands)
        assert "2 on 2 hosts" in output
        assert "auto_tune chose:" in output
        eval(f"DistrainStrategy({re.search('To pin it: (.*)', output)[1]})", NAMES)
        guide.change_strategy()
        guide.run(*commands)
        assert (tmp_path / "a" / "profile" / "profile.html").exists()
        assert not guide.blocks


def test_the_settings_that_the_guide_to_a_slow_link_offers():
    rows = re.findall(r"^[|] `(.*?)` [|]", PAGES[GUIDES[0]], re.MULTILINE)
    assert len({repr(eval(f"DistrainStrategy({row})", NAMES).config) for row in rows}) == 4


@pytest.mark.timeout(400)
def test_the_guide_to_spot_machines(tmp_path):
    with Guide("spot-machines", tmp_path) as guide:
        guide.variables[tokens.VARIABLE] = guide.run(*guide.next_commands()).strip()
        (first, other), (status,), (stop,) = (guide.next_commands() for _ in range(3))
        assert not guide.blocks

        a, b = guide.start(first, "a"), guide.start(other, "b")
        a.wait_for(lambda: "auto_tune chose:" in a.output)
        assert "training, step" in guide.run(status)
        c = guide.start(other, "c")
        c.wait_for(lambda: "has joined the job" in c.output)
        b.__exit__()
        a.wait_for(lambda: "Going on with 2 workers" in a.output.partition("has joined")[2])
        stopped_at = int(re.search(r"stopped at step (\d+)", guide.run(stop))[1])
        assert [a.finish(), c.finish()] == [143, 143]
        assert all(list((tmp_path / machine / "checkpoints").glob("*.ckpt")) for machine in "ac")

        new, c = guide.start(first, "new"), guide.start(other, "c")
        new.wait_for(lambda: "global batch" in new.output)
        assert int(re.search(r"stopped at step (\d+)", guide.run(stop))[1]) > stopped_at
        assert [new.finish(), c.finish()] == [143, 143]


def test_the_guide_to_a_large_model(tmp_path):
    with Guide("large-model", tmp_path) as guide:
        sharded = guide.run(*guide.next_commands())
        guide.change_strategy()
        hybrid = guide.run(*guide.next_commands())
        assert not guide.blocks
    assert "1 replica, sharded over 2 workers" in sharded
    assert "2 replicas, sharded over 2 workers" in hybrid
    assert all(float(re.search(r"accuracy (\S+)", output)[1]) > 0.8 for output in (sharded, hybrid))


def source_nodes():
    for path in (ROOT / "lightning_distrain").rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def exit_statuses():
    """Those that the source passes to a call that exits. A message is status 1."""
    exits = ("exit", "_exit", "exit_now", "SystemExit", "SIGTERMException")
    for node in source_nodes():
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in exits and node.args:
            yield from statuses_in(node.args[0])


def statuses_in(node):
    if isinstance(node, ast.IfExp):
        return statuses_in(node.body) | statuses_in(node.orelse)
    if isinstance(node, ast.JoinedStr | ast.Call) or ast.unparse(node) == "status":
        return set()  # A message, or a status that is passed on.
    status = eval(ast.unparse(node), vars(process) | {"process": process, "signal": signal})
    return {1 if isinstance(status, str) else status}


def test_every_exit_status_is_explained():
    explained = re.findall(r"^[|] (\d+) [|]", PAGES[DOCS / "troubleshooting.md"], re.MULTILINE)
    assert set(map(int, explained)) == {*exit_statuses(), 2}  # argparse exits with 2.


def as_quoted(node):
    """The text of a string in the source, with an ellipsis for each part that varies."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(as_quoted, node.values))
    if isinstance(node, ast.FormattedValue):
        return tokens.VARIABLE if ast.unparse(node.value) == "tokens.VARIABLE" else "…"
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def test_every_quoted_message_is_in_the_source():
    nodes = list(source_nodes())
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = "\n".join(as_quoted(node) for node in nodes if node not in docstrings)
    quoted = re.findall(r"(?:^[|]|logs) `(.*?)`", PAGES[DOCS / "troubleshooting.md"], re.MULTILINE)
    assert len(quoted) > 30
    assert [message for message in quoted if message not in texts] == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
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
