import compileall
import os
import threading
from collections import Counter
from itertools import combinations, groupby
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each script that a test starts would compile the package again."""
    compileall.compile_dir(Path(__file__).parent.parent / "lightning_distrain", quiet=2)


def _aims(item):
    """What a case covers, and how often each of that is to be covered."""
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    names = [axis.split(",") if isinstance(axis, str) else axis for axis in axes]
    values = [tuple((name, id(item.callspec.params[name.strip()])) for name in axis) for axis in names]
    if mark := item.get_closest_marker("slow_grid"):
        return dict.fromkeys(combinations(values, 2), 0) | dict.fromkeys(values, *mark.args or [1])
    return dict.fromkeys(combinations(values, 2) if len(values) > 2 else [item.nodeid], 1)


def _covering(cases):
    """Of cases that cover as much, it takes the one that repeats least."""
    aims, covered = {item: _aims(item) for item in cases}, Counter()

    def worth(item):
        own = aims[item]
        return sum(covered[aim] < times for aim, times in own.items()), -sum(covered[aim] for aim in own)

    while aims and worth(best := max(aims, key=worth))[0]:
        covered.update(aims.pop(best).keys())
        yield best


def pytest_collection_modifyitems(config, items):
    """Of a grid with three or more axes, only enough cases for every pair of values; of a slow one, for every
    value. TEST_GRIDS=whole runs all."""
    if os.environ.get("TEST_GRIDS") == "whole" or any("[" in argument for argument in config.args):
        return
    grids = groupby(items, lambda item: (item.parent, item.originalname))
    kept = {item for _, cases in grids for item in _covering(cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def nothing_leaks():
    variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    yield
    rank_zero_only.rank = 0
    assert not torch.distributed.is_initialized()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("distrain")]
    assert all(os.environ.get(name) == variables.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
