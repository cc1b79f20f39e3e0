"""Fine-tunes a Hugging Face causal language model on your own text file. It needs: pip install ".[transformers]"

python examples/finetune.py book.txt --model distilbert/distilgpt2 num_workers=2 gradient_compression=true
"""

import argparse
import unicodedata
import zipfile
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import OmegaConf
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from yaml import YAMLError

from lightning_distrain import DistrainStrategy, DistributedConfig

MAX_TEXT_BYTES = 100_000_000  # Every worker tokenises all of it, in memory.
HELD_OUT_WINDOWS = 32


class LanguageModel(L.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.save_hyperparameters()
        # from_pretrained leaves it in eval mode, and Trainer would keep that.
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def loss(self, tokens):
        logits = self.model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, tokens):
        self.log("train_loss", loss := self.loss(tokens), prog_bar=True)
        return loss

    def validation_step(self, tokens):
        self.log("val_loss", self.loss(tokens), batch_size=len(tokens), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, fused=True)


def read_text(path, encoding):
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {MAX_TEXT_BYTES:,}.")
    try:
        return unicodedata.normalize("NFC", path.read_text(encoding))
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be read as {encoding} ({error}). Name its encoding with --encoding.") from None


def make_loaders(text, tokenizer, context, batch_size):
    """A window has one token more than the context, for the last target. Evenly spaced ones are held out."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)
    if len(tokens) < 10 * (context + 1):
        raise ValueError(f"The text has {len(tokens)} tokens, and --context {context} needs {10 * (context + 1)}.")
    windows = tokens.unfold(0, context + 1, context + 1)
    held_out = torch.arange(len(windows)) % max(10, len(windows) // HELD_OUT_WINDOWS) == 0
    return DataLoader(windows[~held_out], batch_size, shuffle=True), DataLoader(windows[held_out], batch_size)


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="fields of DistributedConfig")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the text file, such as utf-16 or latin-1")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--output", type=Path, default="finetuned", help="for the model, checkpoints and logs")
    parser.add_argument("--resume", type=Path, metavar="CHECKPOINT", help="a .ckpt file")
    parser.add_argument("--steps", type=int, default=200, help="in all, also after a resume")
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS", help="also validates")
    parser.add_argument("--context", type=int, default=128, metavar="TOKENS", help="of each sample")
    parser.add_argument("--batch-size", type=int, default=4, help="for each worker")
    parser.add_argument("--lr", type=float, default=1e-4, help="of AdamW")
    parser.add_argument("--accelerator", default="auto", help="cpu or gpu")
    return parser


def read_settings(entries):
    for entry in entries:
        if "=" not in entry:
            raise ValueError(f"{entry!r} is not KEY=VALUE. A path with spaces needs quotes.")
    config = DistributedConfig(**OmegaConf.to_container(OmegaConf.from_dotlist(entries)))
    if config.model_parallel.distributed_checkpoint:
        raise ValueError("This example saves single files: leave model_parallel.distributed_checkpoint out.")
    return config


def check(arguments):
    for name in ("steps", "checkpoint_every", "context", "batch_size", "lr"):
        if not 0 < getattr(arguments, name) < float("inf"):
            raise ValueError(f"--{name.replace('_', '-')} must be above 0.")
    if arguments.output.is_file():
        raise ValueError(f"--output {arguments.output} is a file.")
    if arguments.model.startswith((".", "/")) and not Path(arguments.model).is_dir():
        raise ValueError(f"--model {arguments.model} is no folder.")
    if (resume := arguments.resume) is not None:
        if not zipfile.is_zipfile(resume):
            raise ValueError(f"--resume {resume} is no checkpoint. Name a .ckpt file.")
        if (done := torch.load(resume, "cpu", weights_only=True, mmap=True)["global_step"]) >= arguments.steps:
            raise ValueError(f"{resume} is from step {done}. --steps counts all steps, so it must be larger.")
    is_own = resume is not None and resume.resolve().is_relative_to(arguments.output.resolve())
    if (arguments.output / "model").exists() and not is_own:
        raise ValueError(f"{arguments.output} has a model already. Choose another --output, or --resume from it.")
    longest = getattr(AutoConfig.from_pretrained(arguments.model), "max_position_embeddings", arguments.context)
    if arguments.context > longest:
        raise ValueError(f"--context {arguments.context} is more than the {longest} tokens that this model takes.")


def save_pretrained(trainer, module, tokenizer, folder):
    """By way of the last checkpoint, which is whole even if the model is split."""
    file = folder.parent / "checkpoints" / f"{trainer.global_step}.ckpt"
    if Path(trainer.checkpoint_callback.best_model_path).name != file.name:
        trainer.save_checkpoint(file, weights_only=False)
    if trainer.is_global_zero:
        weights = torch.load(file, map_location="cpu", weights_only=True, mmap=True)["state_dict"]
        model = AutoModelForCausalLM.from_pretrained(module.hparams.name, dtype=torch.float32)
        model.load_state_dict({name.removeprefix("model."): tensor for name, tensor in weights.items()})
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def main():
    parser = make_parser()
    arguments = parser.parse_intermixed_args()
    try:
        config = read_settings(arguments.settings)
        text = read_text(arguments.text, arguments.encoding)
        check(arguments)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        training, validation = make_loaders(text, tokenizer, arguments.context, arguments.batch_size)
        L.seed_everything(0, verbose=False)
        module = LanguageModel(arguments.model, arguments.lr)
        saver = ModelCheckpoint(arguments.output / "checkpoints", "{step}", auto_insert_metric_name=False)
        trainer = L.Trainer(
            strategy=DistrainStrategy(config),
            accelerator=arguments.accelerator,
            max_steps=arguments.steps,
            max_epochs=arguments.steps,  # Never reached, but the progress bar wants one.
            val_check_interval=arguments.checkpoint_every * (config.gradient_accumulation_steps or 1),
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            log_every_n_steps=1,
            default_root_dir=arguments.output,
            callbacks=[saver],
        )
    except (OSError, ValueError, YAMLError, MisconfigurationException) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    trainer.fit(module, training, validation, ckpt_path=arguments.resume)
    save_pretrained(trainer, module, tokenizer, arguments.output / "model")
    (result,) = trainer.validate(module, validation, verbose=False)
    if trainer.is_global_zero:
        print(f"\nValidation loss {result['val_loss']:.4f}. The model is in {arguments.output / 'model'}")


if __name__ == "__main__":
    main()
