"""We use nothing that the installed Hydra or OmegaConf deprecates."""

import sys

import torch
import toy
from app_jobs import COMMAND, OWN_MODULE
from harness import run_program

STRICT = {"HYDRA_DEPRECATION_WARNINGS_AS_ERRORS": 1, "PYTHONWARNINGS": "error:register_"}
COMPRESSOR = "lightning_distrain.compression.half.Float16Compressor"


def test_the_command_with_targets_of_every_kind(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_MODULE)
    arguments = ["model=custom", "model._target_=toy.Module", "data=custom", "data._target_=mine.Data", "+data.size=24"]
    arguments += [f"+distributed.compressor={{_target_:{COMPRESSOR},min_elements:1000}}", "distributed.warmup_steps=0"]
    arguments += ["+trainer.callbacks=[{_target_:lightning.pytorch.callbacks.ModelSummary}]", "trainer.max_steps=6"]
    arguments += ["+hydra.job_logging.handlers.quiet.class=logging.NullHandler", "hydra.run.dir=out"]
    run_program(sys.executable, COMMAND, *arguments, cwd=tmp_path, variables=STRICT)
    saved = torch.load(tmp_path / "out" / "checkpoints" / "final.ckpt")["state_dict"]
    weights = {name.removeprefix("net."): tensor for name, tensor in saved.items()}
    assert toy.distance(weights, toy.one_process(toy.combined(toy.data(), 4, 1))) < 5e-3


def test_a_compressor_by_its_class(tmp_path):
    script = f"import lightning_distrain as d; d.DistrainStrategy(compressor={{'_target_': '{COMPRESSOR}'}})"
    run_program(sys.executable, "-c", script, cwd=tmp_path, variables=STRICT)
