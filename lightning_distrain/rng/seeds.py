"""Passes this process's automatic seeds on to the workers that it starts.

Those run the script again from its top, so data that it draws or splits before training comes out the same on all.
"""

import json
import os
import random

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_VARIABLE = "DISTRAIN_SEEDS"
_SMALLEST_AUTOMATIC_SEED = 2**32
_PYTHON_RENEWALS = 16
_automatic_torch_seeds: set[int] = set()
_automatic_python_states: set[int] = set()
_at_import: dict[str, int] = {}


def inherit() -> None:
    """At import, give each generator that the user has not seeded the automatic seed of the launching process."""
    inherited = json.loads(os.environ.pop(_VARIABLE, "{}"))
    _note_python_state()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_python_state)  # Python gives each fork a new seed.
    # torch takes 64 random bits for its own seed, and Lightning allows a user's only 32.
    if torch.initial_seed() >= _SMALLEST_AUTOMATIC_SEED:
        if "torch" in inherited:
            torch.default_generator.manual_seed(inherited["torch"])
        _at_import["torch"] = torch.initial_seed()
        _automatic_torch_seeds.add(torch.initial_seed())
    if not is_numpy_seeded():
        if "numpy" in inherited:
            seed_numpy(inherited["numpy"])
        _at_import["numpy"] = get_bit_generator().seed_seq.entropy  # type: ignore[attr-defined]


def _note_python_state() -> None:
    """Remember the next few states of Python's generator, so that it still counts as unseeded after a few draws."""
    twin = random.Random()
    twin.setstate(random.getstate())
    for _ in range(_PYTHON_RENEWALS):
        _automatic_python_states.add(hash(twin.getstate()[1][:-1]))
        twin.getrandbits(32 * 624)


def variables() -> dict[str, str]:
    """Return the environment variables from which a worker's ``inherit`` reads the seeds."""
    return {_VARIABLE: json.dumps(_at_import)}


def is_torch_seeded() -> bool:
    return torch.initial_seed() not in _automatic_torch_seeds


def is_numpy_seeded() -> bool:
    return get_bit_generator().seed_seq is None  # `np.random.seed` clears it.


def is_python_seeded() -> bool:
    """Return whether the user has seeded Python's generator. A seed from before the import goes unnoticed."""
    return hash(random.getstate()[1][:-1]) not in _automatic_python_states


def seed_python(seed: int) -> None:
    """Seed Python's generator in such a way that it still counts as not seeded by the user."""
    random.seed(seed)
    _note_python_state()


def seed_torch(seed: int) -> None:
    """Seed torch's generators in such a way that they still count as not seeded by the user."""
    torch.manual_seed(seed)
    _automatic_torch_seeds.add(seed)


def seed_numpy(seed: int) -> None:
    """Seed NumPy's generator in such a way that it still counts as not seeded by the user."""
    set_bit_generator(np.random.MT19937(seed))
