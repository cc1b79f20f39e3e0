"""An Accelerate loop under ``with_distrain``, against the same loop under Accelerate alone in one process."""

import os

import accelerate
import pytest
import tiny_llm
import torch
import transformers
from harness import Raised, messages, outcomes, run_alone, run_workers, torchrun_variables
from tiny_llm import BATCH, Death, after_a_death, assert_same, with_heir
from torch.utils.data import DataLoader

from lightning_distrain import DistributedDataParallel, with_distrain


def accelerator_for(settings, **arguments):
    tiny_llm.offline()
    kind = accelerate.Accelerator if settings is None else with_distrain(accelerate.Accelerator, settings)
    return kind(
        dataloader_config=accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=3), **arguments
    )


def prepared(accelerator, stream=False, width=16):
    model, workers = tiny_llm.model(width=width), int(os.environ.get("WORLD_SIZE", 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2 * workers, 80 * workers)
    data = tiny_llm.texts().to_iterable_dataset() if stream else tiny_llm.texts()
    training = DataLoader(data, BATCH // workers, shuffle=not stream, collate_fn=tiny_llm.collate)
    evaluation = DataLoader(tiny_llm.texts(13, seed=2), 2, collate_fn=tiny_llm.collate)
    return accelerator.prepare(model, optimizer, scheduler, training, evaluation)


def mean_over_texts(model, batch):
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return losses.sum(1) / (labels != -100).sum(1)


def step(accelerator, model, optimizer, scheduler, batch):
    with accelerator.accumulate(model):
        accelerator.gather((loss := mean_over_texts(model, batch).mean()).detach() * 0 + 0.7)  # As for a log.
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return loss


def evaluate(accelerator, model, loader, death=None):
    model.eval()
    rows = []
    for batch in loader:
        if death is not None:
            death.reach()
        with torch.no_grad():
            losses = mean_over_texts(model, batch)
        tokens = accelerator.pad_across_processes(batch["input_ids"], dim=1)
        losses, tokens = accelerator.gather_for_metrics((losses, tokens))
        rows += [(row[row > 0].tolist(), loss) for row, loss in zip(tokens, losses.tolist(), strict=True)]
    model.train()
    return rows


def loop(folder, settings, epochs=2, accumulation=1, stream=False, death=(None, "step", 0), keeps_state=False):
    accelerator = accelerator_for(settings, gradient_accumulation_steps=accumulation)
    model, optimizer, scheduler, training, evaluation = prepared(accelerator, stream)
    with torch.no_grad():
        next(_kept := iter(evaluation))
    fate, state = Death(folder, *death) if death[0] is not None else None, {"epoch": 0, "steps": 0}
    if keeps_state:
        accelerator.restore(state)
    for epoch in range(state["epoch"], epochs):
        state["epoch"] = epoch
        for batch in training:
            if fate is not None and death[1] == "step":
                fate.reach()
            loss = step(accelerator, model, optimizer, scheduler, batch)
            state["steps"] += accelerator.sync_gradients
        assert loss.isfinite()
        rows = evaluate(accelerator, model, evaluation, fate if death[1] == "evaluation" else None)
    accelerator.wait_for_everyone()
    accelerator.unwrap_model(model).save_pretrained(folder, is_main_process=accelerator.is_main_process)
    accelerator.end_training()
    return {"weights": tiny_llm.weights(accelerator.unwrap_model(model)), "rows": rows, "steps": state["steps"]}


@pytest.mark.parametrize("options", [{"accumulation": 3}, {}, {"stream": True, "accumulation": 2}])
def test_three_workers_train_evaluate_and_save_as_one_process(options, tmp_path):
    expected = run_alone(loop, tmp_path / "one", None, **options)
    for result in run_workers(3, loop, tmp_path, {}, **options):
        assert_same(result, expected)
    assert_same(tiny_llm.weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected["weights"])


def weighted_by_tokens(settings):
    """As Accelerate's guide to gradient accumulation does it."""
    accelerator = accelerator_for(settings, gradient_accumulation_steps=2)
    model, optimizer, scheduler, training, _ = prepared(accelerator)
    batches = iter(training)
    for _ in range(3):
        window = [next(batches), next(batches)]
        tokens = accelerator.gather(sum((each["labels"][:, 1:] != -100).sum() for each in window)).sum().item()
        for batch in window:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch, num_items_in_batch=tokens).loss * 2 * accelerator.num_processes)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return tiny_llm.weights(model.module if settings is not None else model), accelerate.utils.gather_object([1])


def test_a_loop_that_counts_tokens_ahead_trains_as_one_process():
    weights, gathered = run_workers(3, weighted_by_tokens, {})[2]
    assert_same(weights, run_alone(weighted_by_tokens, None)[0])
    assert gathered == [1, 1, 1]


def saving(folder, settings, stream, resume_at=0, on_main_alone=False):
    accelerator = accelerator_for(settings)
    model, optimizer, scheduler, training, _ = prepared(accelerator, stream, width=64)
    if steps := resume_at:
        accelerator.load_state(folder / str(steps))
    for epoch in range(steps // 7, 3):
        for batch in accelerator.skip_first_batches(training, steps % 7) if steps % 7 else training:
            step(accelerator, model, optimizer, scheduler, batch)
            steps += 1
            if not resume_at and steps in (7, 9) and (accelerator.is_main_process or not on_main_alone):
                accelerator.save_state(folder / str(steps))
        assert steps == 7 * (epoch + 1)
    return tiny_llm.weights(accelerator.unwrap_model(model))


@pytest.mark.parametrize(
    ("settings", "stream", "resume_at"),
    [({"gradient_compression": True}, False, 9), ({"sync_frequency": 4}, True, 9), ({"sync_frequency": 4}, False, 7)],
)
def test_load_state_and_skipping_give_the_uninterrupted_run(settings, stream, resume_at, tmp_path):
    expected = run_workers(2, saving, tmp_path, settings, stream)[0]
    assert_same(run_workers(2, saving, tmp_path, settings, stream, resume_at)[1], expected, tolerance=0)


@pytest.mark.slow
def test_the_main_process_may_save_alone(tmp_path):
    (stale := tmp_path / "9" / "distrain.pt").parent.mkdir()
    stale.write_text("of an earlier checkpoint")
    expected = run_workers(2, saving, tmp_path, {}, True, on_main_alone=True)[0]
    assert_same(run_workers(2, saving, tmp_path, {}, True, 9)[1], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"death": (0, "step", 5), "accumulation": 3},
        {"death": (1, "step", 7), "accumulation": 3},
        {"death": (2, "step", 3), "stream": True},
        {"death": (1, "evaluation", 4)},
    ],
)
def test_the_survivors_end_as_one_process(options, tmp_path):
    expected = run_alone(loop, tmp_path / "one", None, **options | {"death": [None, ""]})
    results = outcomes(3, loop, tmp_path, {"min_workers": 2}, **options)
    assert results.pop(options["death"][0]) is None
    for result in results:
        assert not isinstance(result, Raised), result.trace
        assert_same(result | {"rows": sorted(result["rows"])}, expected | {"rows": sorted(expected["rows"])})


@pytest.mark.parametrize("keeps_state", [False, True])
def test_a_replacement_joins_in_a_later_epoch_and_ends_as_one_process(keeps_state, tmp_path):
    options, variables = {"epochs": 4, "accumulation": 2}, with_heir(torchrun_variables(3), 0)
    expected = run_alone(loop, tmp_path / "one", None, **options)
    options |= {"death": (0, "step", 9, True), "keeps_state": keeps_state}
    results = outcomes(4, after_a_death, loop, tmp_path, {"min_workers": 2}, variables=variables, **options)
    for result in results[1:]:
        assert not isinstance(result, Raised), result.trace
        assert_same((result["weights"], result["rows"]), (expected["weights"], expected["rows"]))
    assert (results[3]["steps"] == expected["steps"]) == keeps_state


def losing_all_founders(folder):
    accelerator = accelerator_for({"min_workers": 1})
    model, optimizer, scheduler, training, _ = prepared(accelerator)
    death, job = Death(folder, 1, "step", 3, has_heir=True), tiny_llm.current_job()
    for _ in range(20):
        for batch in training:
            death.reach()
            step(accelerator, model, optimizer, scheduler, batch)
            if job.founding.rank == 0 and job.view.founders < len(job.view.members):
                os._exit(1)


def test_a_loop_without_restore_stops_with_a_checkpoint_when_nobody_knows_its_counters(tmp_path):
    *_, heir = outcomes(3, after_a_death, losing_all_founders, tmp_path, variables=with_heir(torchrun_variables(2), 1))
    assert "give those counters to accelerator.restore(state). The checkpoint is" in heir.message


def in_eval_mode():
    model, optimizer, scheduler, training, _ = prepared(accelerator := accelerator_for({}))
    model.eval()
    for batch in training:
        step(accelerator, model, optimizer, scheduler, batch)


def rebuilding_the_loader():
    accelerate.skip_first_batches(prepared(accelerator_for({}), stream=True)[3], 2)


def stock_on_top_of_ours():
    accelerate.Accelerator(cpu=True).prepare(DistributedDataParallel(tiny_llm.model()))


def ours_twice():
    accelerator_for({}).prepare(DistributedDataParallel(tiny_llm.model()))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (stock_on_top_of_ours, "wrapped in torch's DistributedDataParallel as well"),
        (ours_twice, "wrapper"),
        (in_eval_mode, "Call model.train() before the loop"),
        (rebuilding_the_loader, "call accelerator.skip_first_batches"),
    ],
)
def test_a_script_that_would_go_wrong_is_refused(script, cause):
    assert all(cause in each for each in messages(2, script))
