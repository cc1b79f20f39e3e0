"""A joiner gets the large tensors while the others train, and so the handover that they wait for is small."""

import pytest
from joining import share_handed_over

COMPRESSED = {"gradient_compression": True}
SETTINGS = {
    "compressed": COMPRESSED,
    "clipped": COMPRESSED | {"max_grad_norm": 0.01, "warmup_steps": 1000},
    "hierarchical": COMPRESSED | {"sync_strategy": "hierarchical"},
    "local steps": COMPRESSED | {"sync_frequency": 3, "local_steps": {"overlap": 1}},
}


@pytest.mark.parametrize("founders", [2, 3])
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.slow_grid
def test_the_handover_has_none_of_the_large_tensors(tmp_path, settings, founders):
    assert share_handed_over(SETTINGS[settings], tmp_path, founders) < 0.1


@pytest.mark.slow
def test_a_frozen_base_is_not_sent(tmp_path):
    assert share_handed_over({}, tmp_path, 1, is_frozen=True) < 0.1


@pytest.mark.slow
def test_updates_that_cannot_be_repeated_are_made_up_for_by_the_handover(tmp_path):
    assert 3 < share_handed_over(COMPRESSED, tmp_path, 2, clips_values=True) < 3.1
