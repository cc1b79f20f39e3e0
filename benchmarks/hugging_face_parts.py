"""One worker's part of the Hugging Face race: a padded fine-tune of all weights on Python's reference manual."""

import random
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

from benchmarks.hosts import bytes_sent
from lightning_distrain import with_distrain

_CONTEXT, _BATCH_SIZE, _HELD_OUT, _EVALUATION_STEPS = 64, 4, 48, 4


def fine_tune(model: str, settings: dict[str, Any] | None, steps: int, target: float | None = None) -> dict[str, Any]:
    """Without ``settings`` it is stock DDP. A point counts all of ``train`` so far, apart from earlier evaluations."""
    import transformers

    kind = transformers.Trainer if settings is None else with_distrain(transformers.Trainer, settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = sorted({" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")})
    random.Random(0).shuffle(paragraphs)
    samples = [tokenizer(each, truncation=True, max_length=_CONTEXT) for each in paragraphs if len(each) > 80]
    points: list[dict[str, float]] = []

    class Race(transformers.TrainerCallback):
        seconds = sent = 0.0

        def go(self) -> None:
            self.since = time.monotonic(), bytes_sent()

        def spent(self) -> tuple[float, float]:
            return self.seconds + time.monotonic() - self.since[0], self.sent + bytes_sent() - self.since[1]

        def evaluate(self, step: int) -> float:
            if settings is not None and (local := trainer.accelerator._engine.replica.local) is not None:
                local.settle()  # An overlapped exchange must not finish off the clock.
            without_it = self.spent()
            loss = float(trainer.evaluate()["eval_loss"])
            seconds, sent = self.spent()  # Under local steps, the evaluation is what averages the weights.
            points.append({"step": step, "loss": loss, "seconds": seconds, "bytes": sent})
            self.seconds, self.sent = without_it
            self.go()
            return loss

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.evaluate(0)  # Not earlier: Accelerate does not wrap a model in DDP once it has evaluated it.

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step == steps or state.global_step % _EVALUATION_STEPS == 0:
                control.should_training_stop |= self.evaluate(state.global_step) <= (target or 0)

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=_BATCH_SIZE,
            # Stock DDP pools two workers' batches for their mean over tokens, so these sizes give the same loss.
            per_device_eval_batch_size=_HELD_OUT // (4 if settings is None else 2),
            learning_rate=1e-4,
            lr_scheduler_type="constant",
            logging_steps=10,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        network = transformers.AutoModelForCausalLM.from_pretrained(model)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = kind(network, args, collator, samples[_HELD_OUT:], samples[:_HELD_OUT], callbacks=[race := Race()])
        race.go()
        trainer.train()
    return {"points": points}
