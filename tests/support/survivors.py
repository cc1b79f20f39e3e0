"""Jobs that lose workers, and the check that each sample was used once."""

from collections import Counter

import mortal
import pytest
import torch
from harness import Raised, on_hosts, outcomes
from mortal import RUN, SAMPLES, reports
from toy import assert_identical

each_front_end = pytest.mark.parametrize("front_end", RUN)


def survive(front_end, settings, folder, fate, hosts=(3,), survivors=None, **options):
    settings = {"min_workers": 1} | settings
    results = outcomes(sum(hosts), RUN[front_end], settings, folder, fate, variables=on_hosts(*hosts), **options)
    assert not [result.trace for result in results if isinstance(result, Raised)]
    found = reports(folder)
    assert [report["rank"] for report in found] == list(range(survivors or len(found)))
    assert {report["seven"] for report in found} == {7}
    assert "distrain" in torch.load(folder / "checkpoints" / "last.ckpt", "cpu", weights_only=True)
    assert not list(folder.rglob("*.part"))
    assert_identical(weights := [report["weights"] for report in found])
    return weights


def linear(founders):
    """The rate's multiplier under ``lr_scaling=linear``, which a loss does not change."""
    return lambda step, _: founders * mortal.schedule(step)


def assert_each_sample_once(diary, missing=0):
    counts = Counter((epoch, sample) for epoch, _, samples, _ in diary.steps() for sample in samples)
    assert set(counts.values()) == {1}
    assert len(counts) == mortal.EPOCHS * SAMPLES - missing
