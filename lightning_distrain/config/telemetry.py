"""``Telemetry``: where the metrics go, and whether a run is profiled."""

from dataclasses import dataclass
from pathlib import Path

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import is_none, parse_count, parse_fields, parse_folder


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """The settings for logging metrics and for profiling. The metrics are always measured."""

    log_every: int | None = None
    """Steps between two entries in Lightning's loggers; 0: none. None: Trainer's own interval, or 50 in Fabric."""

    progress_bar: bool = True
    """Whether Trainer's progress bar shows the step time and communication's share of it."""

    profile_folder: str | None = None
    """Profiles the whole run, and writes the report there at its end."""

    def __post_init__(self) -> None:
        parse_fields(self, Telemetry, "telemetry.", log_every=_parse_interval, profile_folder=parse_folder)

    def make_folder(self, job: str = "") -> Path | None:
        """Create and return the profile's folder, if one is set. Each ``job`` of a sweep gets its own subfolder."""
        if self.profile_folder is None:
            return None
        folder = Path(self.profile_folder, job).expanduser().absolute()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(
                f"telemetry.profile_folder={self.profile_folder} cannot be made a folder: {error.strerror}.",
                on_all_workers=True,
            ) from None
        return folder


def _parse_interval(name: str, value: object) -> int | None:
    return None if is_none(value) else parse_count(name, value, minimum=0)
