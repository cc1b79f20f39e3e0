"""What tells one job from another, so that a worker of another experiment is refused before it is admitted."""

import itertools
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_distrain.cluster.elastic.desk import JOB_ID
from lightning_distrain.comm.courier import Courier
from lightning_distrain.training.data.fingerprint import outline
from lightning_distrain.training.data.reader import Reader
from lightning_distrain.training.loader import is_indexed, length_of, shards_of

_OF_THE_HOST = ("batch_size", "num_workers", "node_rank", "local_rank", "device", "addr", "hydra.")


class Identity:
    """Facts about the job, by name. A fact that differs among the founders is each worker's own, and is not kept."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._facts: dict[str, str] = {}

    def agree_on(self, facts: dict[str, str]) -> None:
        """Every worker must call it."""
        reports = [facts] if self._courier.job.is_detached else self._courier.share("the description of the job", facts)
        self._facts = {name: value for name, value in facts.items() if all(each.get(name) == value for each in reports)}

    def text(self, settings: list[str], reports: dict[int, dict[str, Any]]) -> str:
        return json.dumps([settings, self._facts, list(reports.items())])

    def difference(self, settings: list[str], readers: dict[int, Reader], theirs: str) -> str | None:
        """Compare with a member's ``text``. If nothing differs, take its facts over for later workers."""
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


def facts_of_hyperparameters(values: Mapping[str, Any]) -> dict[str, str]:
    plain = {name: value for name, value in values.items() if isinstance(value, str | int | float | None)}
    return {
        f"the hyperparameter {name} =": repr(value) for name, value in plain.items() if _is_of_the_job(str(name), value)
    }


def facts_of_command() -> dict[str, str]:
    """Return the job's id, the seed, the program's name, and its arguments that have a name and a value."""
    words = sys.argv[1:]
    pairs = [each.partition("=")[::2] for each in words if "=" in each]
    pairs += [pair for pair in itertools.pairwise(words) if pair[0].startswith("--") and not pair[1].startswith("--")]
    named = {name.lstrip("-+").replace("-", "_"): value for name, value in pairs if "=" not in name}
    arguments = {f"the argument {name} =": value for name, value in named.items() if _is_of_the_job(name, value)}
    own = {f"{JOB_ID} =": repr(os.environ.get(JOB_ID)), "the program": os.path.basename(sys.argv[0])}
    seed = {"the seed": os.environ["PL_GLOBAL_SEED"]} if "PL_GLOBAL_SEED" in os.environ else {}
    # An id that the user has given says which workers belong together, whatever their commands.
    return {f"{JOB_ID} =": own[f"{JOB_ID} ="]} if os.environ.get(JOB_ID) else own | seed | arguments


def _is_of_the_job(name: str, value: object) -> bool:
    """Paths, and settings that suit a machine, may differ on a new host."""
    return not any(word in name.lower() for word in _OF_THE_HOST) and not (isinstance(value, str) and os.sep in value)


def facts_of_data(loader: Any, number: int) -> dict[str, str]:
    """Only of a data set that we share out. Any other may be this worker's own part."""
    if not is_indexed(loader) or shards_of(loader) is None:
        return {}
    return {
        f"data set {number} of length": str(length_of(loader.dataset)),
        f"data set {number} with the checksum": f"{outline(loader.dataset):08x}",
    }
