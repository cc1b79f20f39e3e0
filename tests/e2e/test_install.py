"""The package as pip installs it, from a wheel and from a git URL."""

import subprocess
import sys

import pytest
from harness import ROOT, run_program

PIP = sys.executable, "-m", "pip", "--disable-pip-version-check"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"


def wheel_of(source):
    run_program(*PIP, "wheel", *OFFLINE, source, cwd=source.parent)
    return next(source.parent.glob("*.whl"))


def git_url_of(source):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --message=test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel_of, git_url_of])
def test_it_has_every_file_and_its_commands_run_away_from_the_checkout(requirement, tmp_path):
    (source := tmp_path / "source").mkdir()
    names = ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "lightning_distrain", "conf")
    subprocess.run(["cp", "-r", *(ROOT / name for name in names), source], check=True)
    run_program(*PIP, "install", *OFFLINE, "--target", site := tmp_path / "site", requirement(source), cwd=tmp_path)
    files = {path.relative_to(site).as_posix() for path in site.rglob("*")}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "lightning_distrain").rglob("*.py")}
    configs = {f"lightning_distrain/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "conf").rglob("*.yaml")}
    assert modules | configs | {"lightning_distrain/py.typed"} <= files
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in files)

    there = {"cwd": tmp_path, "variables": {"PYTHONPATH": site}}
    where = "import importlib.util; print(importlib.util.find_spec('lightning_distrain').origin)"
    assert str(site) in run_program(sys.executable, "-c", where, **there)
    small = ["trainer.max_steps=2", "model.layers=1", "model.width=16"]
    assert "val_loss" in run_program(site / "bin" / "distrain-train", *small, **there)
    assert len(run_program(site / "bin" / "distrain", "token", **there).strip()) >= 32
