"""Each device's default random number generator, which is independent of the CPU's."""

from collections import defaultdict
from contextlib import contextmanager

import torch

from simulated_gpu import shim

_generators = defaultdict(lambda: torch.Generator().manual_seed(1))


def _of(device):
    return _generators[shim.index_of(device)]


@contextmanager
def drawing_on(device):
    """Make CPU kernels draw from ``device``'s generator."""
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(_of(device).get_state())
    try:
        yield
    finally:
        _of(device).set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def _seed_all(seed):
    for device in range(shim.DEVICES):
        _of(device).manual_seed(seed)


def install():
    torch.cuda.get_rng_state = lambda device=None: _of(device).get_state()
    torch.cuda.set_rng_state = lambda new_state, device=None: _of(device).set_state(new_state)
    torch.cuda.manual_seed = lambda seed: _of(None).manual_seed(seed)
    torch.cuda.manual_seed_all = _seed_all
