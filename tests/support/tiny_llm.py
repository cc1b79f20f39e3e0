"""A tiny language model on padded texts of unequal length, trained by Hugging Face's own classes or by ours."""

import os
import signal
import time
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from lightning_distrain import with_distrain
from lightning_distrain.launch.current_job import current_job

WORDS, SAMPLES, BATCH = 24, 38, 6
"""``BATCH`` is that of all workers together. The last step of an epoch has two samples."""


def offline():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", CI="1")
    datasets.disable_progress_bars()


def model(lora=False, width=16, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, pad_token_id=0, attention_dropout=dropout, **sizes))
    return with_lora(base) if lora else base


def with_lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{each}": each for each in range(WORDS)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def texts(count=SAMPLES, seed=1):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    starts = torch.randint(0, WORDS - 4, (count,), generator=generator).tolist()
    rows = [[4 + (start + each) % (WORDS - 4) for each in range(n)] for start, n in zip(starts, lengths, strict=True)]
    return datasets.Dataset.from_dict({"input_ids": rows})


def collate(samples):
    return dict(transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)(samples))


def weights(module):
    return {name: each.detach().clone() for name, each in module.named_parameters()}


def accuracy(prediction):
    real = prediction.label_ids[:, 1:] != -100
    return {"accuracy": (prediction.predictions[:, :-1] == prediction.label_ids[:, 1:])[real].mean()}


def trainer(
    folder, settings=None, kind="Trainer", stream=False, lora=False, callbacks=(), net=None, network=None, **arguments
):
    """With ``settings`` it is ours, and otherwise Hugging Face's own, for one process with the whole batch."""
    offline()
    is_sft = kind == "SFTTrainer"
    cls, config = (trl.SFTTrainer, trl.SFTConfig) if is_sft else (transformers.Trainer, transformers.TrainingArguments)
    cls = cls if settings is None else with_distrain(cls, settings)
    defaults = {
        "per_device_train_batch_size": BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "logging_steps": 2,
        "save_strategy": "no",
        "use_cpu": os.environ.get("TEST_ACCELERATOR") != "cuda",
        "bf16": False,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "report_to": [],
    }
    args = config(str(folder), **defaults | ({"max_steps": 10} if stream else {}) | arguments)
    data = texts().to_iterable_dataset().shuffle(seed=0, buffer_size=8) if stream else texts()
    own = {"data_collator": collate, "compute_metrics": accuracy}
    own |= {"preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
    return cls(
        model=network or model(lora, **net or {}),
        args=args,
        train_dataset=data,
        eval_dataset=texts(13, seed=2),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **({} if is_sft else own),
    )


def train(folder, settings=None, resume=None, **options):
    """The weights, and the logged values that do not depend on the clock."""
    made = trainer(folder, settings, **options)
    made.train(resume_from_checkpoint=resume)
    kept = ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy", "train_loss")
    logs = [{key: each[key] for key in kept if key in each} for each in made.state.log_history]
    return {"weights": weights(made.model), "logs": logs}


def assert_same(result, expected, tolerance=2e-5):
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


class Death(TrainerCallback):
    """Ends the first worker of this ``rank`` at the ``count``-th call of ``event``, and leaves a mark for its heir."""

    def __init__(self, folder, rank, event, count, has_heir=False, how=signal.SIGKILL):
        self._mark, self._rank, self._count, self._has_heir, self._how = (
            Path(folder, "dead"),
            rank,
            count,
            has_heir,
            how,
        )
        setattr(self, event, lambda *_, **__: self.reach())

    def reach(self):
        self._count -= 1
        job = current_job()
        if self._count == 0 and job.founding.rank == self._rank and "IS_HEIR" not in os.environ:
            self._mark.touch()
            os.kill(os.getpid(), self._how)
        if self._has_heir and job.placement.world_size < job.founding.world_size:
            time.sleep(0.5)  # Leaves the heir the time to come.


def after_a_death(function, folder, *args, **kwargs):
    """Run the function, but in an heir only once ``Death`` has struck."""
    while "IS_HEIR" in os.environ and not Path(folder, "dead").exists():
        time.sleep(0.05)
    time.sleep(0.3 * ("IS_HEIR" in os.environ))
    return function(folder, *args, **kwargs)


def with_heir(variables, rank):
    return [*variables, variables[rank] | {"IS_HEIR": 1}]
