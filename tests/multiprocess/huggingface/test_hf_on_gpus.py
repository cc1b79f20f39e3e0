"""Hugging Face's Trainer on GPUs, against its own run in one process on the CPU."""

import pytest
from gpu_jobs import on_gpus
from harness import run_alone
from tiny_llm import assert_same, train


@pytest.mark.cuda
@pytest.mark.parametrize("has_scaler", [False, True])
def test_workers_on_gpus_train_and_evaluate_as_one_process(has_scaler, tmp_path):
    options = {"eval_strategy": "epoch", "gradient_accumulation_steps": 2}
    expected = run_alone(train, tmp_path, use_cpu=True, **options)
    result = on_gpus(train, tmp_path, {"backend": "nccl"}, fp16=has_scaler, **options)[1]
    assert_same(result, expected, tolerance=1e-2 if has_scaler else 1e-4)
