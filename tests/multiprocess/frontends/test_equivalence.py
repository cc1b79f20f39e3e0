"""Several workers give the weights of one process on the combined batch."""

from functools import partial

import pytest
import torch
import toy
from front_ends import each_front_end, loader
from harness import run_workers
from toy import assert_identical, assert_match, combined, data, one_process, train


@each_front_end
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("accumulation", [None, 2])
@pytest.mark.parametrize("clip", [None, 0.3])
def test_equals_one_process(front_end, workers, accumulation, clip):
    settings = {"gradient_accumulation_steps": accumulation, "max_grad_norm": clip}
    expected = one_process(combined(data(), 2 * workers * (accumulation or 1)), clip=clip)
    assert_match(run_workers(workers, train, front_end, settings), expected)


def test_the_clip_above_bites():
    assert toy.distance(one_process(combined(data(), 4), clip=0.3), one_process(combined(data(), 4))) > 0.1


@each_front_end
@pytest.mark.parametrize("size", [1, 13, 14, 17])
@pytest.mark.slow_grid
def test_a_short_last_batch_is_not_padded(front_end, size):
    results = run_workers(3, train, front_end, loader=partial(loader, size))
    assert_match(results, one_process(combined(data(size), 6)))


@each_front_end
def test_drop_last_drops_the_short_combined_batch(front_end):
    results = run_workers(2, train, front_end, loader=partial(loader, 15, drop_last=True))
    assert_match(results, one_process(list(loader(15, 4, drop_last=True)) * 2))


def fit_with_trainer_options(size, **options):
    module = toy.Module()
    toy.trainer(max_epochs=2, **options).fit(module, loader(size))
    return toy.weights(module)


@pytest.mark.parametrize("size", [16, 17, 21])
def test_trainers_own_accumulation_and_clipping_with_a_short_last_window(size):
    results = run_workers(2, fit_with_trainer_options, size, accumulate_grad_batches=3, gradient_clip_val=0.3)
    assert_match(results, one_process(combined(data(size), 12), clip=0.3))


@each_front_end
def test_batch_size_per_worker_replaces_the_loaders(front_end):
    results = run_workers(2, train, front_end, {"batch_size_per_worker": 3})
    assert_match(results, one_process(combined(data(), 6)))


@each_front_end
@pytest.mark.parametrize(("scaling", "factor"), [("linear", 3), ("sqrt", 3**0.5), (0.5, 0.5)])
def test_rate_scaling_with_warm_up_and_accumulation(front_end, scaling, factor):
    settings = {"lr_scaling": scaling, "warmup_steps": 3, "gradient_accumulation_steps": 2}
    expected = one_process(combined(data(), 12), multiplier=toy.warm_up(3, factor))
    assert_match(run_workers(3, train, front_end, settings), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("accumulation", [1, 2])
def test_other_dtypes(dtype, tolerance, accumulation):
    settings = {"gradient_accumulation_steps": accumulation, "max_grad_norm": 1}
    results = run_workers(3, train, "plain", settings, partial(loader, dtype=dtype), partial(toy.network, dtype))
    assert {tensor.dtype for tensor in results[0].values()} == {dtype}
    expected = one_process(combined(data(dtype=dtype), 6 * accumulation), toy.network(dtype), clip=1)
    assert_match(results, expected, tolerance)


@each_front_end
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compression", [{"gradient_compression": True}, {"compression_threshold": 0.02}])
def test_compressed_workers_are_bit_identical_and_near_the_answer(front_end, dtype, compression):
    settings = compression | {"max_grad_norm": 5, "warmup_steps": 2, "lr_scaling": 0.2}
    results = run_workers(3, train, front_end, settings, partial(loader, 25, dtype=dtype), partial(toy.network, dtype))
    assert_identical(results)
    exact = one_process(combined(data(25), 6), clip=5, multiplier=toy.warm_up(2, 0.2))
    travelled = toy.distance(exact, toy.weights(toy.network()))
    assert 1e-3 * travelled < toy.distance(results[0], exact) < 0.25 * travelled
