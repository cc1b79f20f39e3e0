import compileall
import os
import threading
from itertools import combinations, groupby
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each script that a test starts would compile the package again."""
    compileall.compile_dir(Path(__file__).parent.parent / "lightning_distrain", quiet=2)


def _pairs(item):
    axes = [mark.args[0] for mark in item.iter_markers("parametrize")]
    names = [axis.split(",") if isinstance(axis, str) else axis for axis in axes]
    values = [tuple((name, id(item.callspec.params[name.strip()])) for name in axis) for axis in names]
    if item.get_closest_marker("slow_grid"):
        return set(values)
    return set(combinations(values, 2)) if len(values) > 2 else {item.nodeid}


def pytest_collection_modifyitems(config, items):
    """Of a grid with three or more axes, only enough cases for every pair of values; of a slow one, for every
    value. TEST_GRIDS=whole runs all."""
    if os.environ.get("TEST_GRIDS") == "whole" or any("[" in argument for argument in config.args):
        return
    kept = set()
    for _, cases in groupby(items, lambda item: (item.path, item.originalname)):
        open_pairs = {item: _pairs(item) for item in cases}
        while open_pairs[best := max(open_pairs, key=lambda item: len(open_pairs[item]))]:
            kept.add(best)
            open_pairs = {item: pairs - open_pairs[best] for item, pairs in open_pairs.items()}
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
