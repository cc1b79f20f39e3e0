"""The outer optimizers, and which of them a job gets."""

import pytest
import torch
from local_rule import flattened

from lightning_distrain import DistributedConfig
from lightning_distrain.config.local_steps import OUTER_OPTIMIZERS
from lightning_distrain.errors import CheckpointError
from lightning_distrain.local_sgd.outer import spectrum
from lightning_distrain.local_sgd.outer.base import Change
from lightning_distrain.local_sgd.outer.isotropic import Isotropic
from lightning_distrain.local_sgd.outer.rule import KINDS, rule_for
from lightning_distrain.local_sgd.outer.spectrum import flatten_spectrum


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def with_values(rows, columns, values):
    left, _, right = torch.linalg.svd(noise(rows, columns), full_matrices=False)
    return left[:, : len(values)] * values @ right[: len(values)]


@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (7, 30), (30, 7), (8, 3, 3, 3)], ids=str)
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_flattening_equals_its_formula_on_the_singular_values(shape, size):
    tensor = noise(*shape)
    flat = flatten_spectrum((tensor * size).float()).double() / size
    torch.testing.assert_close(flat, flattened(tensor.flatten(1)).view(shape), rtol=0, atol=1e-4)


def test_values_within_a_factor_of_40_end_within_a_factor_of_2_and_the_rank_stays():
    matrix = with_values(40, 90, 40 ** -torch.linspace(0, 1, 20, dtype=torch.float64))
    values = torch.linalg.svdvals(flatten_spectrum(matrix))
    assert values[0] < 2 * values[19]
    assert values[20] < 1e-9
    assert values.norm() < matrix.norm()


def test_a_zero_matrix_stays_zero():
    assert not flatten_spectrum(torch.zeros(4, 6)).any()


def test_a_large_matrix_is_flattened_in_blocks(monkeypatch):
    monkeypatch.setattr(spectrum, "BLOCK", 4)
    matrix = noise(20, 9)
    torch.testing.assert_close(flatten_spectrum(matrix), torch.cat(list(map(flattened, matrix.split(3, 1))), 1))


def test_the_users_precision_settings_neither_apply_nor_change():
    matrix = noise(64, 256).float()
    expected = flatten_spectrum(matrix)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert torch.equal(flatten_spectrum(matrix), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("is_embedding", [False, True])
def test_a_row_without_a_change_ignores_its_momentum(is_embedding):
    mean = noise(6, 4).index_fill(0, torch.tensor([1, 4]), 0)
    step, _ = Isotropic.default(10, True).step(Change(mean, 1.0, is_embedding, 0.0), noise(6, 4, seed=1))
    assert step.any(1).tolist() == [True, False, True, True, False, True]


@pytest.mark.parametrize(("size", "raw_share"), [(0.001, 0.6), (0.01, 0.3), (0.1, 0)])
def test_a_small_change_mostly_keeps_its_singular_values(size, raw_share):
    mean = noise(6, 9)
    step, _ = Isotropic(1, 0).step(Change(mean, mean.norm() / size, agreement=0.0), None)
    torch.testing.assert_close(step, flattened(mean).lerp(mean, raw_share))


@pytest.mark.parametrize(
    ("shape", "size", "plain_share"), [((4, 64), 0.1, 0), ((4, 64), 0.3, 0.5), ((64, 4), 5, 1), ((4, 60), 5, 0)]
)
def test_a_thin_matrix_that_changes_fast_is_only_averaged(shape, size, plain_share):
    mean = noise(*shape)
    step, _ = Isotropic(2, 0).step(Change(mean, mean.norm() / size, agreement=0.0), None)
    torch.testing.assert_close(step, (2 * flattened(mean)).lerp(mean, plain_share))


def test_under_sgd_half_of_any_change_keeps_its_singular_values():
    mean = noise(6, 9)
    step, _ = Isotropic.default(10, is_like_adam=False).step(Change(mean, mean.norm(), agreement=0.0), None)
    torch.testing.assert_close(step, 1.5 * flattened(mean).lerp(mean, 0.5))


def test_the_config_knows_every_kind():
    assert set(KINDS) == set(OUTER_OPTIMIZERS)


ADAM = torch.optim.Adam([torch.zeros(1)])
SAVED = {"name": "isotropic", "rate": 1.1, "momentum": 0.2, "inner_lr_scale": 2.0}


@pytest.mark.parametrize(
    ("settings", "saved", "expected"),
    [
        ({}, None, ("isotropic", 1.3, 0.6, 1)),
        ({"sync_frequency": 100}, None, ("isotropic", 2, 0.6, 1)),
        ({"sync_strategy": "asynchronous"}, None, ("isotropic", 1.3, 0.6, 1)),
        ({"local_steps": {"outer_lr": 0.7}}, None, ("nesterov", 0.7, 0, 1)),
        ({"local_steps": {"outer_optimizer": "isotropic", "outer_momentum": 0}}, None, ("isotropic", 1.3, 0, 1)),
        ({"local_steps": {"outer_lr": 0.5}}, SAVED | {"name": "nesterov"}, ("nesterov", 0.5, 0.2, 2)),
        ({}, SAVED, ("isotropic", 1.1, 0.2, 2)),
        ({"local_steps": {"inner_lr_scale": 1}}, SAVED, ("isotropic", 1.1, 0.2, 1)),
        ({"local_steps": {"outer_optimizer": "average"}}, SAVED, ("average", 1, 0, 2)),
        ({"sync_strategy": "asynchronous"}, SAVED, ("isotropic", 1.1, 0.2, 2)),
    ],
)
def test_the_config_comes_before_a_checkpoint_and_that_before_the_default(settings, saved, expected):
    rule = rule_for(DistributedConfig(**{"sync_frequency": 10} | settings), ADAM, saved)
    assert (rule.outer.name, rule.outer.rate, rule.outer.momentum, rule.inner_lr_scale) == expected


@pytest.mark.parametrize(("strategy", "expected"), [("all_reduce", "isotropic"), ("asynchronous", "average")])
@pytest.mark.parametrize("saved", [None, SAVED])
def test_sgd_gets_no_outer_momentum_on_stale_changes(strategy, expected, saved):
    config = DistributedConfig(sync_frequency=10, sync_strategy=strategy)
    assert rule_for(config, torch.optim.SGD([torch.zeros(1)], 0.1), saved).outer.name == expected


def test_an_unknown_saved_rule_is_refused():
    with pytest.raises(CheckpointError, match="unknown outer optimizer"):
        rule_for(DistributedConfig(sync_frequency=10), ADAM, SAVED | {"name": "os.system"})
