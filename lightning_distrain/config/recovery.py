"""``Recovery``: the settings that go with ``min_workers``."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count, parse_fields, parse_folder_or_url, parse_positive

MAX_WORKERS_WITH_RECOVERY = 64
"""The most workers with ``min_workers``. It is low because each worker watches every other."""
_SHORTEST_HEARTBEAT_TIMEOUT = 0.5


def host_range(environ: Mapping[str, str] = os.environ) -> tuple[int, int] | None:
    """Return the fewest and the most hosts of ``NNODES=MIN:MAX``, or None if the variable is no range."""
    low, is_range, high = environ.get("NNODES", "").partition(":")
    if not is_range:
        return None
    fewest = parse_count("MIN in NNODES=MIN:MAX", low, maximum=MAX_WORKERS_WITH_RECOVERY)
    return fewest, parse_count("MAX in NNODES=MIN:MAX", high, fewest, MAX_WORKERS_WITH_RECOVERY)


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """What happens when a worker is lost."""

    heartbeat_timeout: float = 10.0
    """Seconds after which a worker that is frozen or cut off is evicted."""

    resume_folder: str | None = None
    """The job resumes from the furthest checkpoint under this folder or URL, and writes one there if it must stop."""

    max_restarts: int | None = None
    """How many times the package's own launcher replaces each worker. None: 3."""

    replacement_timeout: float = 60.0
    """Seconds to wait for a replacement when no other worker can read a lost worker's data."""

    def __post_init__(self) -> None:
        parse_fields(
            self,
            Recovery,
            "recovery.",
            heartbeat_timeout=partial(parse_positive, maximum=3600),
            resume_folder=parse_folder_or_url,
            max_restarts=partial(parse_count, minimum=0),
            replacement_timeout=partial(parse_positive, maximum=7 * 86400),
        )
        if (seconds := self.heartbeat_timeout) < _SHORTEST_HEARTBEAT_TIMEOUT:
            raise ConfigurationError(
                f"recovery.heartbeat_timeout must be at least {_SHORTEST_HEARTBEAT_TIMEOUT} s, got {seconds:g}."
            )

    @property
    def restarts(self) -> int:
        return 3 if self.max_restarts is None else self.max_restarts

    @property
    def folder(self) -> str | None:
        return None if self.resume_folder is None else os.path.expanduser(self.resume_folder)
