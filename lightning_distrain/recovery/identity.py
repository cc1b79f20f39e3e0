"""Identifies a job, so that a worker of another experiment is refused before it is admitted."""

import itertools
import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fingerprint import outline
from lightning_distrain.data.loader import is_indexed, length_of, shards_of
from lightning_distrain.data.reader import Reader
from lightning_distrain.membership.elastic.rendezvous_server import JOB_ID

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")
_OF_THE_HOST = ("batch_size", "num_workers", "node_rank", "local_rank", "device", "addr", "hydra.")


class Identity:
    """Named facts about the job, which a joiner must match."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._facts: dict[str, str] = {}

    def agree_on(self, facts: dict[str, str]) -> None:
        """Keep those facts that are the same on all workers. Every worker must call it."""
        reports = (
            [facts] if self._comm.job.is_detached else self._comm.all_gather_object("the description of the job", facts)
        )
        self._facts = {name: value for name, value in facts.items() if all(each.get(name) == value for each in reports)}

    def text(self, settings: list[str], reports: dict[int, dict[str, Any]]) -> str:
        return json.dumps([settings, self._facts, list(reports.items())])

    def difference(self, settings: list[str], readers: dict[int, Reader], theirs: str) -> str | None:
        """Describe the first difference from a member's ``text``, or return None. Adopt its facts if they match."""
        their_settings, facts, reports = json.loads(theirs)
        pairs = list(zip(settings, their_settings, strict=False))
        pairs += [
            (f"{name} {self._facts[name]}", value)
            for name, value in facts.items()
            if self._facts.get(name, value) != value
        ]
        if (pair := next((pair for pair in pairs if pair[0] != pair[1]), None)) is not None:
            return f"it has {pair[0]}, and the running job has {pair[1]}"
        self._facts = facts
        problems = (readers[number].too_small_for(report) for number, report in reports if number in readers)
        return next(filter(None, problems), None)


def facts_of_model(module: nn.Module, number: int) -> dict[str, str]:
    shapes = {name.replace("_orig_mod.", ""): str(list(each.shape)) for name, each in module.named_parameters()}
    facts = {f"model {number} with a number of parameters of": str(len(shapes))}
    return facts | {f"model {number} with {name} of shape": shape for name, shape in shapes.items()}


def facts_of_hyperparameters(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    facts: dict[str, str] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            facts |= facts_of_hyperparameters(value, f"{prefix}{name}.")
        elif _is_plain(value) and _is_of_the_job(str(name), value):
            facts[f"the hyperparameter {prefix}{name} ="] = repr(value)
    return facts


def facts_of_command() -> dict[str, str]:
    """Return the job's id if the user has given one, and otherwise the seed, the program's name and its arguments."""
    facts = {f"{JOB_ID} =": repr(os.environ.get(JOB_ID))}
    if os.environ.get(JOB_ID):
        return facts
    arguments = {name: value for name, value in _arguments() if _is_of_the_job(name, value)}
    facts |= {f"the argument {name} =": value for name, value in arguments.items()}
    facts |= {"the arguments": " ".join(sorted(arguments)) or "none", "the program": os.path.basename(sys.argv[0])}
    return facts | ({"the seed": os.environ["PL_GLOBAL_SEED"]} if "PL_GLOBAL_SEED" in os.environ else {})


def _arguments() -> Iterator[tuple[str, str]]:
    """Yield each argument's name, or else its position, and its value. A config file's path loses its folder."""
    words, places = deque(sys.argv[1:]), itertools.count(1)
    while words:
        name, has_value, value = words.popleft().partition("=")
        if not has_value and not name.startswith("-"):
            name, value = f"#{next(places)}", name
        elif not has_value and words and not words[0].startswith("--") and "=" not in words[0]:
            value = words.popleft()
        is_config = value.lower().endswith(_CONFIG_SUFFIXES)
        yield name.lstrip("-+").replace("-", "_"), os.path.basename(value) if is_config else value


def _is_plain(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return isinstance(value, str) or all(isinstance(each, int | float | None) for each in parts)


def _is_of_the_job(name: str, value: object) -> bool:
    """Return whether a setting identifies the job. Paths and machine-specific settings may differ on a new host."""
    return not any(word in name.lower() for word in _OF_THE_HOST) and not (isinstance(value, str) and os.sep in value)


def facts_of_data(loader: Any, number: int) -> dict[str, str]:
    """Return the length and checksum of a data set that we share out. Any other may be this worker's own part."""
    if not is_indexed(loader) or shards_of(loader) is None:
        return {}
    return {
        f"data set {number} of length": str(length_of(loader.dataset)),
        f"data set {number} with the checksum": f"{outline(loader.dataset):08x}",
    }
