"""Trains a LoRA adapter on streamed texts, on machines that may vanish, and saves it for peft alone to load.

It needs: pip install ".[transformers]" peft datasets

python examples/lora.py texts.jsonl --model distilbert/distilgpt2 --workers 2
"""

import argparse
import json
from pathlib import Path

from datasets import IterableDataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers import DataCollatorForLanguageModeling as Collator

from lightning_distrain import with_distrain


def read_texts(paths, key):
    for path in paths:
        with open(path, "rb") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield {"text": text_of(line, key, f"Line {number} of {path}")}


def text_of(line, key, place):
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{place} is not JSON in UTF-8: {error}") from None
    if not isinstance(record, dict) or not isinstance(record.get(key), str):
        raise ValueError(
            f"{place} has no text under the key {key!r}. Fix or remove that line, or name another key with --key."
        )
    return record[key]


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("files", nargs="+", help="with one JSON object on each line")
    parser.add_argument("--key", default="text", help="of the text in each object")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--output", type=Path, default="lora", help="for the adapter and the checkpoints")
    parser.add_argument("--resume-folder", help="a folder or URL that outlives the machines. None: in --output")
    parser.add_argument("--workers", type=int, help="in all. None: one for each GPU")
    parser.add_argument("--steps", type=int, default=200, help="in all, also after a resume")
    parser.add_argument("--checkpoint-every", type=int, default=50, metavar="STEPS", help="between checkpoints")
    parser.add_argument("--batch-size", type=int, default=4, help="for each worker")
    parser.add_argument("--context", type=int, default=128, metavar="TOKENS", help="longer texts are cut")
    parser.add_argument("--lr", type=float, default=5e-4, help="of AdamW")
    arguments = parser.parse_args()
    for name in ("steps", "checkpoint_every", "batch_size", "context", "lr"):
        if not 0 < getattr(arguments, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be above 0.")
    try:
        for path in arguments.files:
            if next(read_texts([path], arguments.key), None) is None:
                parser.error(f"{path} is empty.")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return arguments


def main():
    arguments = parse_arguments()
    recovery = {"resume_folder": arguments.resume_folder or str(arguments.output / "recovery")}
    trainer_class = with_distrain(Trainer, num_workers=arguments.workers, min_workers=1, recovery=recovery)
    settings = TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=arguments.lr,
        logging_steps=10,
        save_steps=arguments.checkpoint_every,
        save_total_limit=2,
    )

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))

    texts = IterableDataset.from_generator(read_texts, gen_kwargs={"paths": arguments.files, "key": arguments.key})
    tokens = texts.shuffle(seed=0).map(
        lambda sample: tokenizer(sample["text"], truncation=True, max_length=arguments.context), remove_columns="text"
    )
    tokens = tokens.filter(lambda sample: len(sample["input_ids"]) > 1)  # A single token has nothing to predict.

    trainer = trainer_class(model, settings, Collator(tokenizer, mlm=False), tokens, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(arguments.output / "adapter")
    if trainer.is_world_process_zero():
        print(f"The adapter is in {arguments.output / 'adapter'}")


if __name__ == "__main__":
    main()
