"""Makes all workers follow one order of samples, whatever their samplers draw it from."""

import copy
import itertools
import json
import random
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from lightning_distrain.comm import wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import leaves, plain
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.rng import random_state

ITEMS_PER_DRAW = 16384
_LONGEST_MESSAGE = 1 << 24
_OWN_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LABEL = "the comparison of a loader's order"


def parts_of(sampler: Any) -> list[Any]:
    """Return the sampler, and the one inside it if it is a batch sampler."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, inner]


def seeded_order(sampler: Iterable[Any], entropy: list[int], variant: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the sampler's items, drawn with the global generators and its ``generator`` seeded from ``entropy``.

    Items are drawn in chunks, so that an endless sampler works too. The generators are restored after each chunk.
    """
    found = (getattr(part, "generator", None) for part in parts_of(sampler))
    generators, items = [each for each in found if isinstance(each, torch.Generator)], None
    for run in itertools.count():
        seed = int(np.random.SeedSequence([*(each % 2**64 for each in entropy), run, *variant]).generate_state(1)[0])
        states = [generator.get_state() for generator in generators]
        with random_state.preserved():
            random_state.seed_all(seed)
            for generator in generators:
                generator.manual_seed(seed)
            items = iter(sampler) if items is None else items
            drawn = list(itertools.islice(items, ITEMS_PER_DRAW))
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        yield from drawn
        if len(drawn) < ITEMS_PER_DRAW:
            return


class SharedOrder:
    """Sends worker 0's order to the others in each pass, for a sampler whose order does not follow from the seed."""

    def __init__(self, sampler: Any, comm: Communicator) -> None:
        self._sampler, self._comm = sampler, comm
        self._first_part: list[Any] | None = None

    def follow(self, own: Iterator[Any], is_same_pass: bool) -> Iterator[Any]:
        """Yield the items of worker 0's ``own``. With ``is_same_pass``, reuse the last order sent or loaded."""
        length = _length_of_part(self._sampler)
        for number in itertools.count():
            if number == 0 and is_same_pass and self._first_part is not None:
                part, own = self._first_part, itertools.islice(own, length, None)
            else:
                message = wire.dumps(plain(list(itertools.islice(own, length))))
                part = wire.loads(self._comm.broadcast_bytes("the order of a loader's samples", message, 0))
                self._first_part = part if number == 0 else self._first_part
            yield from part
            if len(part) < length:
                return

    @property
    def is_whole(self) -> bool:
        """Whether the current pass's order has come in one message, so that it can be followed again without others."""
        return self._first_part is not None and len(self._first_part) < _length_of_part(self._sampler)

    def state(self) -> dict[str, Any]:
        """Return the current pass's order, and the state of the sampler's own generators for the later passes."""
        return {"items": self._first_part, "generators": generator_states(self._sampler)}

    def load(self, state: dict[str, Any]) -> None:
        self._first_part = state["items"]
        load_generator_states(self._sampler, state["generators"])


def generator_states(sampler: Any) -> list[str]:
    """Return the states of the random generators among a sampler's attributes."""
    return [json.dumps(_state_of(each), default=np.ndarray.tolist) for each in _generators_of(sampler)]


def load_generator_states(sampler: Any, states: list[str]) -> None:
    for generator, text in zip(_generators_of(sampler), states, strict=False):
        _set_state(generator, json.loads(text))


def shared_order_for(sampler: Any, seed: int, comm: Communicator) -> SharedOrder | None:
    """Return a ``SharedOrder``, or None if all workers get the same order anyway. Every worker must call it."""
    if comm.job.founding.is_alone:
        return None
    starts = comm.all_gather_object(_LABEL, [_checksum(order) for order in _two_orders(sampler, seed, ITEMS_PER_DRAW)])
    if len({each for pair in starts for each in pair}) <= 1:
        return None
    length = _length_of_part(sampler)
    orders = [order for order in _two_orders(sampler, seed, length) if len(order) < length]
    contents = comm.all_gather_object(_LABEL, [_checksum(sorted(set(map(repr, _indices(order))))) for order in orders])
    is_each_fixed = all(len(set(pair)) == 1 for pair in contents)
    if is_each_fixed and len({pair[0] for pair in contents}) > 1:
        raise ConfigurationError(
            f"A loader's {type(sampler).__name__} gives each worker other samples, so they cannot be shared out. If it "
            "gives each its own part, pass use_distributed_sampler=False. If its samples come from a random split, "
            "call seed_everything before that.",
            on_all_workers=True,
        )
    return SharedOrder(sampler, comm)


def _two_orders(sampler: Any, seed: int, length: int) -> list[list[Any]]:
    """Return the start of two passes, drawn from a copy so that a sampler with state is not changed."""
    if type(sampler) in (RandomSampler, SequentialSampler) or isinstance(sampler, Iterator):
        return []
    try:
        twin = copy_of_sampler(sampler)
        return [plain(list(itertools.islice(seeded_order(twin, [seed, 0]), length))) for _ in range(2)]
    except Exception:
        return []  # It may not be ready before its first epoch. If it is broken, it raises again there.


def copy_of_sampler(sampler: Any, depth: int = 2) -> Any:
    """Return a copy that can be read without changing the sampler, and that shares its data set."""
    twin = copy.copy(sampler)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            vars(twin)[name] = value.clone_state()
        elif isinstance(value, (*_OWN_GENERATORS, list, dict, set)):
            vars(twin)[name] = copy.deepcopy(value) if isinstance(value, _OWN_GENERATORS) else copy.copy(value)
        elif name in ("sampler", "batch_sampler") and depth:
            vars(twin)[name] = copy_of_sampler(value, depth - 1)
    return twin


def _length_of_part(sampler: Any) -> int:
    """Return the number of items per message: one more than a finite sampler has, so that one message shows its end."""
    try:
        return min(len(sampler) + 1, _LONGEST_MESSAGE) if isinstance(sampler, Sized) else ITEMS_PER_DRAW
    except (TypeError, NotImplementedError):
        return ITEMS_PER_DRAW


def _indices(order: list[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(item if isinstance(item, list) else [item] for item in order)


def _checksum(items: list[Any]) -> int:
    return zlib.crc32(repr(list(leaves(items))).encode())


def _generators_of(sampler: Any) -> list[Any]:
    values = (value for part in parts_of(sampler) for value in getattr(part, "__dict__", {}).values())
    kinds = (*_OWN_GENERATORS, torch.Generator)
    return [value for value in values if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state().tolist() if isinstance(generator, torch.Generator) else generator.get_state(False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(torch.tensor(state, dtype=torch.uint8) if isinstance(generator, torch.Generator) else state)
