"""The Hugging Face job whose checkpoints are in ``stored/``. Files that a release wrote are never written again.

For a new format version: python tests/support/stored_adapter.py
"""

import shutil
import tempfile
from pathlib import Path

import tiny_llm
import torch
from harness import ROOT, run_alone, run_workers
from transformers import AutoModelForCausalLM

from lightning_distrain.checkpoint.schema import FORMAT_VERSION

KIND, SAVED_AT = "hugging_face", 5
SETTINGS = {"compressor": {"name": "powersgd", "rank": 1, "min_elements": 0}, "sync_frequency": 2, "min_workers": 1}
OPTIONS = {"max_steps": 9, "save_strategy": "steps", "save_steps": SAVED_AT, "optim": "adamw_torch"}


def train(output, stored, resume=None):
    """Resumes from ``output / "recovery"`` if that has a checkpoint."""
    torch.manual_seed(0)
    network = tiny_llm.with_lora(AutoModelForCausalLM.from_pretrained(stored / "base"))
    settings = SETTINGS | {"recovery": {"resume_folder": str(output / "recovery")}}
    result = tiny_llm.train(output, settings, resume, network=network, learning_rate=0.01, adam_epsilon=1e-4, **OPTIONS)
    return {name: each for name, each in result["weights"].items() if "lora" in name}


def _save_base(folder):
    tiny_llm.model().save_pretrained(folder)


def store():
    folder = ROOT / "tests" / "stored" / f"version{FORMAT_VERSION}" / KIND
    (folder / "recovery").mkdir(parents=True)
    run_alone(_save_base, folder / "base")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(run_workers(2, train, Path(scratch), folder)[0], folder / "uninterrupted.pt")
        unused = shutil.ignore_patterns("README.md", "tokenizer*", "training_args.bin", "adapter_config.json")
        shutil.copytree(Path(scratch, f"checkpoint-{SAVED_AT}"), folder / "checkpoint", ignore=unused)
        shutil.copy(Path(scratch, "recovery", f"recovery-step={SAVED_AT}.ckpt"), folder / "recovery")


if __name__ == "__main__":
    store()
