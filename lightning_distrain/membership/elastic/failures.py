"""A file in which supervised workers record their exceptions, so that the supervisor can name the first cause."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from lightning_distrain.errors import CommunicationError, ConfigurationError

VARIABLE = "DISTRAIN_FAILURE_FILE"
_LONGEST_TEXT = 2000


class Failure(NamedTuple):
    worker: str
    time: float
    text: str
    would_recur: bool
    """Whether a replacement would fail in the same way."""
    is_consequence: bool


def record(error: Exception, worker: str, rank: int) -> None:
    if path := os.environ.get(VARIABLE):
        text = f"worker {rank} failed with {type(error).__name__}: {str(error).strip()[-_LONGEST_TEXT:]}"
        recurs, follows = isinstance(error, ConfigurationError), isinstance(error, CommunicationError)
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(Failure(worker, time.monotonic(), text, recurs, follows)) + "\n")


def read(path: Path) -> list[Failure]:
    whole_lines = path.read_text("utf-8").rpartition("\n")[0]
    return [Failure(*json.loads(line)) for line in whole_lines.splitlines()]


def first_cause(failures: list[Failure], seconds: float) -> str | None:
    """Return the likely cause of the latest run of failures, each within ``seconds`` of the next or of now."""
    recent, later = [], time.monotonic()
    for failure in reversed(failures):
        if later - failure.time > seconds:
            break
        recent.append(failure)
        later = failure.time
    return min(recent, key=lambda each: (each.is_consequence, each.time)).text if recent else None
