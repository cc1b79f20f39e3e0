"""The global random generators, as plain data that a checkpoint can store."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture(device: torch.device | None = None) -> dict[str, Any]:
    _, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": (torch.from_numpy(np.asarray(keys).view(np.int32)), *rest),
        "python": random.getstate(),
    }
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device | None = None) -> None:
    keys, position, has_gauss, gauss = state["numpy"]
    torch.set_rng_state(state["torch"].cpu())
    np.random.set_state(("MT19937", keys.cpu().numpy().view(np.uint32), position, has_gauss, gauss))
    random.setstate(state["python"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[dict[str, Any]]:
    """Restore the global generators after the block, whatever is drawn inside it."""
    state = capture(device)
    try:
        yield state
    finally:
        restore(state, device)


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
