"""A Hugging Face Trainer that loses workers, takes in others or is stopped ends as one undisturbed process does."""

import os
import signal
from functools import partial

import peft
import pytest
import tiny_llm
import torch
from harness import Raised, messages, outcomes, run_alone, run_workers, torchrun_variables
from tiny_llm import Death, after_a_death, assert_same, train, with_heir
from transformers import AutoModelForCausalLM, EarlyStoppingCallback

from lightning_distrain.launch.current_job import current_job

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}


def dying(folder, settings, death, **options):
    result = train(folder, settings, callbacks=[Death(folder, *death)], **options)
    return result | {"workers": current_job().view.founders}


def without_train_losses(logs):
    """A lost worker takes along the losses that it had not yet reported."""
    return [{key: value for key, value in each.items() if key not in ("loss", "train_loss")} for each in logs]


def assert_undisturbed(results, expected):
    for result in results:
        assert not isinstance(result, Raised), result.trace
        assert result["workers"] == 2
        assert_same(result["weights"], expected["weights"])
        assert_same(without_train_losses(result["logs"]), without_train_losses(expected["logs"]))


@pytest.mark.parametrize(
    ("death", "options"),
    [
        ((0, "on_substep_end", 3), {"gradient_accumulation_steps": 3, "disable_tqdm": False}),
        ((2, "on_step_begin", 7), {"kind": "SFTTrainer"}),
        ((1, "on_prediction_step", 2), {}),
        ((0, "on_step_end", 4), {"stream": True, "gradient_accumulation_steps": 2, "kind": "SFTTrainer"}),
        ((1, "on_epoch_end", 1), {"save_strategy": "epoch"}),
    ],
)
def test_the_survivors_end_as_one_process(death, options, tmp_path):
    expected = run_alone(train, tmp_path / "one", **EVALUATING | options)
    results = outcomes(3, dying, tmp_path, {"min_workers": 2}, death, **EVALUATING | options)
    assert results.pop(death[0]) is None
    assert_undisturbed(results, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "num_train_epochs": 8, "eval_on_start": True},
        {
            "kind": "SFTTrainer",
            "stream": True,
            "lora": True,
            "max_steps": 25,
            "save_strategy": "steps",
            "save_steps": 4,
        },
    ],
)
def test_a_replacement_joins_in_a_later_epoch_and_ends_as_one_process(options, tmp_path):
    options = ADAM | EVALUATING | options
    expected, variables = run_alone(train, tmp_path / "one", **options), with_heir(torchrun_variables(3), 0)
    death = 0, "on_step_end", 9, True
    results = outcomes(4, after_a_death, dying, tmp_path, {"min_workers": 2}, death, variables=variables, **options)
    assert_undisturbed(results[1:], expected)


def with_local_steps(folder, *death):
    settings = {"min_workers": 2, "sync_frequency": 3, "gradient_compression": True}
    options = {"num_train_epochs": 6, "kind": "SFTTrainer", "eval_strategy": "epoch", "net": {"width": 64}}
    trainer = tiny_llm.trainer(folder, settings, callbacks=[Death(folder, *death)] if death else [], **ADAM | options)
    trainer.train()
    return {"weights": tiny_llm.weights(trainer.model), "logs": trainer.state.log_history}


def test_under_local_steps_a_replacement_joins_and_the_loss_stays_near_the_undisturbed_one(tmp_path):
    expected, variables = run_workers(3, with_local_steps, tmp_path)[0], with_heir(torchrun_variables(3), 1)
    results = outcomes(4, after_a_death, with_local_steps, tmp_path, 1, "on_step_end", 8, True, variables=variables)
    assert_same(results[3]["weights"], results[0]["weights"], tolerance=0)
    assert results[3]["logs"][-1]["step"] == expected["logs"][-1]["step"]
    assert results[3]["logs"][-2]["eval_loss"] < expected["logs"][-2]["eval_loss"] + 0.1 < 1
    tokens = results[3]["logs"][-2]["eval_num_tokens"], expected["logs"][-2]["eval_num_tokens"]
    assert tokens[0] == pytest.approx(tokens[1], rel=0.15)


def fail_at_step(step, args, state, control, **_):
    if state.global_step == step:
        raise ValueError("a corrupt sample")


def stopping(folder, settings, event=None, count=0, **options):
    death = Death(folder, 0, event or "on_log", count, how=signal.SIGTERM)
    if event == "on_substep_end":
        death.on_substep_end = partial(fail_at_step, count)
    best = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 6}
    callbacks = [EarlyStoppingCallback(100), *([death] if event else [])]
    return train(folder, settings, callbacks=callbacks, **ADAM | EVALUATING | best | options)


@pytest.mark.parametrize(
    ("event", "count", "workers", "options"),
    [
        ("on_step_end", 8, 3, {}),
        ("on_substep_end", 5, 3, {"gradient_accumulation_steps": 2}),
        ("on_step_end", 6, 3, {"stream": True}),
        ("on_step_end", 3, 2, {"per_device_train_batch_size": 2}),
    ],
)
def test_the_same_command_resumes_from_the_folder(event, count, workers, options, tmp_path):
    expected = run_alone(stopping, tmp_path / "one", None, **options | {"per_device_train_batch_size": 6})
    settings = {"min_workers": 3, "recovery": {"resume_folder": str(tmp_path / "recovery")}}
    first = messages(3, stopping, tmp_path, settings, event, count, **options)[0]
    assert first == ("a corrupt sample" if event == "on_substep_end" else "143")
    assert os.listdir(tmp_path / "recovery")
    result = run_workers(workers, stopping, tmp_path, settings | {"min_workers": 2}, resume=True, **options)[-1]
    assert_same(result["weights"], expected["weights"])
    assert_same(without_train_losses(result["logs"]), without_train_losses(expected["logs"]))


def training_twice(folder, settings):
    train(folder, settings, num_train_epochs=1)
    train(folder, settings, callbacks=[Death(folder, 0, "on_step_end", 2, how=signal.SIGTERM)])


def test_a_signal_stops_the_second_run_and_a_resume_folder_is_refused_for_it(tmp_path):
    assert messages(2, training_twice, tmp_path, {"min_workers": 2}) == ["143"] * 2
    settings = {"min_workers": 2, "recovery": {"resume_folder": str(tmp_path / "recovery")}}
    assert all("is for one training run" in each for each in messages(2, training_twice, tmp_path, settings))


def with_frozen_weights(folder, base, steps, added_tokens=0):
    settings = {"min_workers": 1, "recovery": {"resume_folder": str(folder / "recovery")}}
    torch.manual_seed(steps if added_tokens else 0)
    network = AutoModelForCausalLM.from_pretrained(base)
    network.resize_token_embeddings(tiny_llm.WORDS + added_tokens)
    options = ADAM | {"save_strategy": "steps", "lr_scheduler_type": "constant", "max_steps": steps}
    trainer = tiny_llm.trainer(folder, settings, network=tiny_llm.with_lora(network), **options)
    trainer.train()
    return tiny_llm.weights(trainer.model), trainer.accelerator.get_metrics().bytes_sent


def pretrained(folder, shift=0):
    network = tiny_llm.model(width=256)
    network.model.layers[0].mlp.up_proj.weight.data += shift
    network.save_pretrained(folder)


def test_an_adapters_base_model_is_neither_sent_nor_saved_and_another_one_is_refused(tmp_path):
    run_alone(pretrained, base := tmp_path / "base")
    run_alone(pretrained, other := tmp_path / "other", shift=1)
    expected, sent = run_workers(2, with_frozen_weights, tmp_path / "whole", base, 6, strategy="all_reduce")[0]
    adapter = sum(each.nbytes for name, each in expected.items() if "lora" in name)
    assert sent < 6 * 2 * adapter < sum(each.nbytes for each in expected.values()) / 20
    run_workers(2, with_frozen_weights, tmp_path, base, 3)
    assert max(each.stat().st_size for each in (tmp_path / "recovery").iterdir()) < 10 * adapter
    assert all("0.mlp.up_proj.weight differs" in each for each in messages(2, with_frozen_weights, tmp_path, other, 6))
    assert_same(run_workers(2, with_frozen_weights, tmp_path, base, 6)[0][0], expected, tolerance=1e-6)


def test_the_random_embeddings_of_added_tokens_are_saved(tmp_path):
    run_alone(pretrained, base := tmp_path / "base")
    first, second = (run_workers(2, with_frozen_weights, tmp_path, base, steps, 2)[0][0] for steps in (3, 6))
    assert torch.equal(*(each["base_model.model.model.embed_tokens.weight"] for each in (first, second)))


def with_pissa(folder, base, steps):
    settings = {"min_workers": 1, "recovery": {"resume_folder": str(folder / "recovery")}}
    torch.manual_seed(steps)
    adapter = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights="pissa_niter_1")
    network = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), adapter)
    return train(folder, settings, network=network, save_strategy="steps", max_steps=steps)["weights"]


def test_base_weights_that_the_adapter_has_rewritten_are_saved(tmp_path):
    run_alone(pretrained, base := tmp_path / "base")
    first, second = (run_workers(2, with_pissa, tmp_path, base, steps)[0] for steps in (2, 4))
    assert all(torch.equal(first[name], second[name]) for name in first if "base_layer" in name)
