import compileall
import os
import threading
from collections import Counter
from itertools import combinations, cycle, groupby
from pathlib import Path

import harness
import pytest
import simulated_gpu
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only

_EXCHANGE = pytest.StashKey()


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


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        choices=["quick", "rest", "pairs", "all"],
        help="pairs: of each grid, enough cases for every pair of values. It is the default if you select tests. "
        "quick: the unit tests and one case of each multiprocess test, if not slow. It is the default otherwise. "
        "rest: what pairs adds to quick. all: every case of every grid.",
    )
    parser.addoption("--require-gpu", action="store_true", help="fail if a GPU is neither there nor can be simulated")
    for name in harness.exchange:
        choices = sorted({each[name] for each in harness.EXCHANGES})
        parser.addoption(f"--{name}", choices=choices, help="for all workers, in place of taking turns")


def _chosen(cases, wanted):
    pairs = cases if wanted == "all" else list(_covering(cases))
    folder = cases[0].path.relative_to(Path(__file__).parent).parts[0]
    fast = [case for case in pairs if not case.get_closest_marker("slow")]
    quick = {"unit": fast, "multiprocess": fast[:1], "e2e": []}[folder]
    return {"quick": quick, "rest": [case for case in pairs if case not in quick]}.get(wanted, pairs)


def pytest_collection_modifyitems(config, items):
    is_selection = config.args_source is config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    names_case = any("[" in argument for argument in config.args)
    wanted = config.option.cases or ("all" if names_case else "pairs" if is_selection else "quick")
    grids = groupby(items, lambda item: (item.parent, item.originalname))
    kept = {item for _, cases in grids for item in _chosen(list(cases), wanted)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """The cases of a file take ``harness.EXCHANGES`` in turn, whichever of them are selected."""
    report = yield
    for item, exchange in zip(report.result, cycle(harness.EXCHANGES), strict=False):
        item.stash[_EXCHANGE] = exchange
    return report


@pytest.fixture(autouse=True)
def _exchange(request):
    for name, own in request.node.stash[_EXCHANGE].items():
        harness.exchange[name] = request.config.getoption(name) or own
    request.node.add_report_section("setup", "exchange", str(harness.exchange))


def _gpus_for(item):
    if not item.get_closest_marker("simulated_gpu"):
        if not item.get_closest_marker("cuda"):
            return None
        if torch.cuda.is_available():
            return "real"
    if reason := simulated_gpu.why_unavailable():
        is_required = item.config.option.require_gpu and not torch.cuda.is_available()
        (pytest.fail if is_required else pytest.skip)(reason)
    simulated_gpu.build()  # Here, it does not count against the workers' deadline.
    return "simulated"


def pytest_runtest_setup(item):
    harness.gpus = _gpus_for(item)


@pytest.fixture(autouse=True)
def nothing_leaks():
    variables = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    yield
    rank_zero_only.rank = 0
    assert not torch.distributed.is_initialized()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("distrain")]
    assert all(os.environ.get(name) == variables.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
