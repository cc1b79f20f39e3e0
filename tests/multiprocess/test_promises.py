"""What a release promises: its public names, and that its checkpoints open in every later one."""

import inspect
import re
import shutil
import sys
from dataclasses import MISSING, fields, is_dataclass

import numpy as np
import pytest
import stored_adapter
import stored_jobs
import torch
from harness import ROOT, run_program, run_workers
from omegaconf import OmegaConf

import lightning_distrain
from lightning_distrain.app import settings, text, vision
from lightning_distrain.checkpoint.schema import FORMAT_VERSION
from lightning_distrain.comm.handle import Handle
from lightning_distrain.comm.instruments import Traffic
from lightning_distrain.compression import COMPRESSORS
from lightning_distrain.config.presets import PRESETS
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness
from lightning_distrain.membership.layout import MeshPlace
from lightning_distrain.telemetry import findings, forecast, metrics

PINNED = ROOT / "tests" / "public_surface.txt"
RETURNED = [Handle, MeshPlace, Staleness, Traffic, forecast.Projection, metrics.WorkerMetrics]
RETURNED += [each for each in vars(findings).values() if is_dataclass(each)]
TARGETS = [text.ByteTransformer, text.TextData, vision.ConvNet, vision.FashionMNISTData]


def arguments(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(kind):
    """Without those that only implement the interface of a base class from Lightning or torch."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("lightning_distrain")]
    theirs = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name in (*vars(base), *vars(base).get("__annotations__", ()))}
    names.update(*(re.findall(r"self\.(\w+)(?=[\w, .]* = |: )", inspect.getsource(base)) for base in ours))
    for name in sorted(name for name in names - theirs if not name.startswith("_")):
        member = getattr(kind, name, None)
        yield f"{kind.__name__}.{name}{arguments(member) if inspect.isfunction(member) else ''}"


def config_keys(kind, prefix):
    for field in fields(kind):
        if field.default is MISSING:
            yield from config_keys(field.default_factory, f"{prefix}{field.name}.")
        else:
            yield f"{prefix}{field.name}={field.default!r}"


def surface():
    for name in lightning_distrain.__all__:
        public = getattr(lightning_distrain, name)
        if public is lightning_distrain.DistributedConfig:
            yield from config_keys(public, f"{name}.")
            continue
        yield name + ("" if is_dataclass(public) else arguments(public))
        yield from members(public) if inspect.isclass(public) else ()
    for kind in RETURNED:
        yield from members(kind)
    yield from (f"compressor {name}{arguments(kind)}" for name, kind in COMPRESSORS.items())
    yield from (f"preset {name} {preset}" for name, preset in PRESETS.items())
    yield from (f"{kind.__module__}.{kind.__name__}{arguments(kind)}" for kind in TARGETS)
    for path in sorted((ROOT / "conf").rglob("*.yaml")):
        keys = [key for key in settings._dotted_keys(OmegaConf.load(path)) if not key.startswith(("hydra", "defaults"))]
        yield from (f"{path.relative_to(ROOT).as_posix()} {key}" for key in keys)


def test_the_public_surface_is_the_pinned_one():
    """A line may be added, or gain optional arguments. To take one away breaks the programs of an earlier release."""
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_package_shows_nothing_else():
    shown = {name for name, each in vars(lightning_distrain).items() if name[0] != "_" and not inspect.ismodule(each)}
    assert shown == set(lightning_distrain.__all__)


def test_each_kind_is_stored_in_the_present_format():
    stored = {path.name for path in (stored_jobs.FOLDER / f"version{FORMAT_VERSION}").iterdir()}
    assert stored == {*stored_jobs.KINDS, stored_adapter.KIND}


@pytest.mark.parametrize("source", ["checkpoint", "recovery"])
@pytest.mark.parametrize(
    "folder", sorted(stored_jobs.FOLDER.glob(f"*/{stored_adapter.KIND}")), ids=lambda path: path.parts[-2]
)
def test_a_stored_adapter_resumes_to_the_end_of_the_uninterrupted_run(folder, source, tmp_path):
    if source == "checkpoint" and np.__version__.startswith("1."):
        pytest.skip("under NumPy 1, transformers cannot read its own random state from NumPy 2")
    shutil.copytree(folder / source, tmp_path / source)
    resume = tmp_path / source if source == "checkpoint" else None
    end = run_workers(2, stored_adapter.train, tmp_path, folder, resume)[0]
    assert not (tmp_path / f"checkpoint-{stored_adapter.SAVED_AT}").exists()
    torch.testing.assert_close(end, torch.load(folder / "uninterrupted.pt", weights_only=True), rtol=1e-3, atol=1e-4)


KEPT = sorted(path for path in stored_jobs.FOLDER.glob("*/*") if path.name in stored_jobs.KINDS)


@pytest.mark.parametrize("folder", KEPT, ids=lambda path: "-".join(path.parts[-2:]))
def test_a_stored_checkpoint_resumes_to_the_end_of_the_uninterrupted_run(folder, tmp_path):
    end = stored_jobs.run(folder.name, stored_jobs.STEPS, tmp_path / "end.ckpt", resume_from=folder / "saved.ckpt")
    expected = torch.load(folder / "uninterrupted.pt", weights_only=True)
    torch.testing.assert_close(stored_jobs.weights_in(end), expected, rtol=1e-7, atol=1e-7)


LOAD_OBJECTS = """
import sys
import torch

saved = torch.load(sys.argv[1], weights_only=False)
from lightning_distrain import DistributedConfig, ProfilingReport

assert saved["config"] == DistributedConfig(
    backend="cpu",
    sync_strategy="asynchronous",
    sync_frequency=2,
    gradient_compression=True,
    compression_schedule={"start": 3},
    local_steps={"outer_lr": 0.5, "outer_momentum": 0},
    telemetry={"log_every": 7},
    timeouts={"collective": 60},
)
saved["model"].load_state_dict(saved["model"].state_dict())
assert saved["model"](torch.tensor([1.0, 2.0])) == 3
assert (saved["metrics"].steps, saved["place"].replicas, saved["staleness"].max) == (12, 1, 0)
assert isinstance(saved["report"], ProfilingReport)
"""


def test_objects_that_users_have_pickled_under_the_first_release_load(tmp_path):
    """The pickle itself imports the package, by the names that its modules had then."""
    (tmp_path / "load.py").write_text(LOAD_OBJECTS)
    run_program(sys.executable, "load.py", stored_jobs.FOLDER / "objects.pt", cwd=tmp_path, warm=0)
