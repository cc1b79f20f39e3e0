import compileall
import os
import threading
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each script that a test starts would compile the package again."""
    compileall.compile_dir(Path(__file__).parent.parent / "lightning_distrain", quiet=2)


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
