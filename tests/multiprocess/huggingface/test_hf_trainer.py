"""``transformers.Trainer`` and TRL's ``SFTTrainer`` under ``with_distrain``, against their own run in one process."""

import os

import datasets
import pytest
import tiny_llm
import torch
import transformers
import trl
from harness import messages, run_alone, run_hosts, run_workers
from scripted_link import SLOW, script_link
from tiny_llm import assert_same, train

from lightning_distrain import with_distrain

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
CASES = {
    "accumulating": {"gradient_accumulation_steps": 3, "eval_strategy": "epoch", "data_seed": 5},
    "plain": EVALUATING,
    "stream": {"stream": True, "gradient_accumulation_steps": 2} | EVALUATING,
    "checkpointing": {"activation_checkpointing": True, "lora": True, "optim": "adamw_torch", "learning_rate": 0.01},
    "sft": {"kind": "SFTTrainer", "gradient_accumulation_steps": 2} | EVALUATING,
    "sft on a stream": {"kind": "SFTTrainer", "stream": True, "lora": True},
}


@pytest.mark.parametrize("case", CASES)
def test_three_workers_train_evaluate_and_log_as_one_process(case, tmp_path):
    expected = run_alone(train, tmp_path, **CASES[case])
    assert expected["logs"][-1]["step"] >= 6
    for result in run_workers(3, train, tmp_path, {}, **CASES[case]):
        assert_same(result, expected)


def predict_generate_and_save(folder, settings):
    trainer = tiny_llm.trainer(folder, settings, include_num_input_tokens_seen="non_padding", num_train_epochs=1)
    trainer.train()
    counts = trainer.state.num_input_tokens_seen, trainer.state.global_step
    trainer.train()
    trainer.save_model(folder / "model")
    predicted = trainer.predict(tiny_llm.texts(9, seed=3))
    streamed = trainer.evaluate(tiny_llm.texts(9, seed=3).to_iterable_dataset())
    return {
        "counts": counts,
        "predictions": torch.as_tensor(predicted.predictions),
        "losses": (predicted.metrics["test_loss"], streamed["eval_loss"]),
        "text": trainer.model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False),
        "weights": tiny_llm.weights(trainer.model),
    }


def test_a_second_run_prediction_generation_and_saving_are_as_in_one_process(tmp_path):
    expected = run_alone(predict_generate_and_save, tmp_path / "one", None)
    for result in run_workers(3, predict_generate_and_save, tmp_path, {}):
        assert_same(result, expected)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same(tiny_llm.weights(saved), expected["weights"])


SAVING = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "learning_rate": 0.01, "logging_steps": 1}


@pytest.mark.parametrize(
    ("settings", "options", "step"),
    [
        ({"gradient_compression": True}, {}, 3),
        ({"gradient_compression": True}, {"gradient_accumulation_steps": 2}, 4),
        ({"sync_frequency": 3, "gradient_compression": True}, {"kind": "SFTTrainer"}, 8),
        ({"sync_frequency": 3}, {"stream": True}, 7),
        ({}, {"stream": True}, 9),
    ],
)
def test_a_resume_from_trainers_checkpoint_is_the_uninterrupted_run(settings, options, step, tmp_path):
    options = SAVING | options | {"net": {"width": 64, "dropout": 0.1}}
    whole = run_workers(2, train, tmp_path, settings, **options)[0]
    resumed = run_workers(2, train, tmp_path / "again", settings, resume=tmp_path / f"checkpoint-{step}", **options)[0]
    assert_same(resumed["weights"], whole["weights"], tolerance=0)
    assert resumed["logs"][:-1] == whole["logs"][:-1]


@pytest.mark.parametrize(("writer", "stream", "step"), [("ours", False, 9), ("theirs", False, 9), ("theirs", True, 4)])
def test_a_checkpoint_moves_between_one_stock_process_and_our_workers(writer, stream, step, tmp_path):
    options, checkpoint = SAVING | {"stream": stream}, tmp_path / writer / f"checkpoint-{step}"
    expected = run_alone(train, tmp_path / "theirs", **options)
    if writer == "ours":
        run_workers(2, train, tmp_path / "ours", {}, **options)
        result = run_alone(train, tmp_path, resume=checkpoint, **options)
    else:
        result = run_workers(2, train, tmp_path, {}, resume=checkpoint, **options)[1]
    assert_same(result["weights"], expected["weights"], tolerance=2e-4)


def with_a_folder_for_each_host(folder, **options):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch"} | best
    return train(folder / str(os.environ.get("RANK")), **options, **arguments)


def test_a_host_without_the_best_checkpoint_gets_the_best_model(tmp_path):
    expected = run_alone(with_a_folder_for_each_host, tmp_path)
    for result in run_hosts([1, 1], with_a_folder_for_each_host, tmp_path, settings={}):
        assert_same(result, expected)


def bytes_and_loss(folder, settings, **options):
    if settings.get("auto_tune"):
        script_link(SLOW)
    arguments = {"net": {"width": 128}, "optim": "adamw_torch", "learning_rate": 0.003, "num_train_epochs": 4}
    trainer = tiny_llm.trainer(folder, settings, **arguments, **options)
    trainer.train()
    return trainer.accelerator.get_metrics().bytes_sent, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("settings", "saving"), [({"gradient_compression": True}, 8), ({"sync_frequency": 4}, 2), ({"auto_tune": True}, 4)]
)
def test_the_settings_for_a_slow_link_send_less_and_still_learn(settings, saving, tmp_path):
    exact, loss = run_hosts([1, 1], bytes_and_loss, tmp_path, {}, kind="SFTTrainer", strategy="all_reduce")[0]
    first, second = run_hosts([1, 1], bytes_and_loss, tmp_path, settings, kind="SFTTrainer", strategy="all_reduce")
    assert first[0] * saving < exact
    assert first[1] == second[1] < loss + 0.3 < 1.5


def with_a_subclass_on_top(folder, settings, is_scaled):
    base = transformers.Trainer if settings is None else with_distrain(transformers.Trainer)

    class Own(base):
        loss_is_scaled_for_ga = is_scaled

        def training_step(self, model, inputs, num_items_in_batch=None):
            inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] > 0, -100)
            return super().training_step(model, inputs, num_items_in_batch)

        def compute_loss(self, model, inputs, **_):
            logits = model(input_ids=inputs["input_ids"]).logits[:, 0]
            return torch.nn.functional.cross_entropy(logits, inputs["labels"][:, 1]) / (2 if is_scaled else 1)

    size = 6 if settings is None else 3
    options = {"gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.3, "max_steps": 3, "use_cpu": True}
    args = transformers.TrainingArguments(folder, per_device_train_batch_size=size, save_strategy="no", **options)
    trainer = Own(tiny_llm.model(), args, tiny_llm.collate, tiny_llm.texts())
    return trainer.train().training_loss, tiny_llm.weights(trainer.model)


@pytest.mark.parametrize("is_scaled", [None, False, True])
def test_a_subclass_of_the_result_with_its_own_loss_trains_as_one_process(is_scaled, tmp_path):
    expected = run_alone(with_a_subclass_on_top, tmp_path, None, is_scaled)
    assert_same(run_workers(2, with_a_subclass_on_top, tmp_path, {}, is_scaled)[1], expected)


def on_preferences(folder, settings, kind):
    tiny_llm.offline()
    cls, tokenizer = getattr(trl, f"{kind}Trainer"), tiny_llm.tokenizer()
    cls = cls if settings is None else with_distrain(cls, settings)
    options = {"gradient_accumulation_steps": 3, "optim": "sgd", "learning_rate": 0.3, "max_steps": 2, "bf16": False}
    options |= {"per_device_train_batch_size": 6 if settings is None else 2, "use_cpu": True, "save_strategy": "no"}
    args, texts = (
        getattr(trl, f"{kind}Config")(str(folder), **options),
        tokenizer.decode(tiny_llm.texts()["input_ids"][:]),
    )
    pairs = datasets.Dataset.from_dict({"prompt": ["w5 "] * len(texts), "chosen": texts, "rejected": texts[::-1]})
    model, more = tiny_llm.model(), {"ref_model": tiny_llm.model()}
    if kind == "Reward":
        model.config.num_labels = 1
        model, more = transformers.LlamaForSequenceClassification(model.config), {}
    trainer = cls(model=model, args=args, train_dataset=pairs, processing_class=tokenizer, **more)
    return trainer.train().training_loss, tiny_llm.weights(model)


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_trls_trainers_on_preferences_train_as_one_process(kind, tmp_path):
    expected = run_alone(on_preferences, tmp_path, None, kind)
    assert_same(run_workers(3, on_preferences, tmp_path, {}, kind)[1], expected)


def with_two_samples_each(folder, resume=None):
    return train(folder, {}, resume, per_device_train_batch_size=2, **SAVING)["logs"][-1]


@pytest.mark.parametrize(("before", "after", "steps"), [(2, 3, 14), (3, 2, 20)])
def test_a_resume_on_other_workers_goes_on_to_the_last_step(before, after, steps, tmp_path):
    run_workers(before, with_two_samples_each, tmp_path)
    assert run_workers(after, with_two_samples_each, tmp_path, tmp_path / "checkpoint-9")[0]["step"] == steps


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"parallelism": "sharded"}, {}, "parallelism=sharded cannot take effect"),
        ({"gradient_accumulation_steps": 2}, {}, "Give it to TrainingArguments"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size=True cannot take effect"),
        ({}, {"average_tokens_across_devices": False}, "average_tokens_across_devices=False cannot take effect"),
        ({}, {"ddp_bucket_cap_mb": 5}, "bucket_cap_mb cannot take effect"),
        ({}, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches=True cannot take effect"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(settings, options, cause, tmp_path):
    assert all(cause in each for each in messages(2, train, tmp_path, settings, **options))


def too_late(folder):
    transformers.TrainingArguments(folder, use_cpu=True)
    with_distrain(transformers.Trainer)


def with_an_online_trainer(_):
    with_distrain(trl.GRPOTrainer)


def with_the_result_unused(folder):
    with_distrain(transformers.Trainer)
    transformers.Trainer(tiny_llm.model(), transformers.TrainingArguments(folder, use_cpu=True))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (too_late, "Call with_distrain before"),
        (with_the_result_unused, "not of the class"),
        (with_an_online_trainer, "not GRPOTrainer"),
    ],
)
def test_a_script_that_would_bypass_us_is_refused(script, cause, tmp_path):
    assert all(cause in each for each in messages(2, script, tmp_path))
