"""The wheel."""

import subprocess
import sys
import zipfile

from harness import ROOT, run_program


def test_the_wheel_has_every_file_and_runs_the_main_job_away_from_the_checkout(tmp_path):
    (source := tmp_path / "source").mkdir()
    names = ("pyproject.toml", "README.md", "LICENSE", "lightning_distrain", "conf")
    subprocess.run(["cp", "-r", *(ROOT / name for name in names), source], check=True)
    run_program(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        files = set(wheel.namelist())
        wheel.extractall(site := tmp_path / "site")
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "lightning_distrain").rglob("*.py")}
    configs = {f"lightning_distrain/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "conf").rglob("*.yaml")}
    assert modules | configs | {"lightning_distrain/py.typed"} <= files
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in files)

    (script := site / "main.py").write_text("from lightning_distrain.app import train\nprint(train)\ntrain.main()\n")
    small = ["trainer.max_steps=2", "model.layers=1", "model.width=16", "distributed.num_workers=1"]
    output = run_program(sys.executable, script, *small, cwd=tmp_path, warm=0)
    assert str(site / "lightning_distrain") in output
    assert "val_loss" in output
