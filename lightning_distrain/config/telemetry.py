"""``Telemetry``: where the metrics go, and whether a run is profiled."""

from dataclasses import dataclass
from pathlib import Path

from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import is_none, parse_count, parse_flag, parse_folder


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    """The metrics themselves are always on."""

    log_every: int | None = None
    """Steps between two entries in Lightning's loggers; 0: none. None: Trainer's own interval, or 50 in Fabric."""

    progress_bar: bool = True
    """Whether Trainer's progress bar shows the step time and communication's share of it."""

    profile_folder: str | None = None
    """Profiles the whole run, and writes the report there at its end."""

    def __post_init__(self) -> None:
        interval = None if is_none(self.log_every) else parse_count("telemetry.log_every", self.log_every, minimum=0)
        object.__setattr__(self, "log_every", interval)
        object.__setattr__(self, "progress_bar", parse_flag("telemetry.progress_bar", self.progress_bar))
        object.__setattr__(self, "profile_folder", parse_folder("telemetry.profile_folder", self.profile_folder))

    def make_folder(self, job: str = "") -> Path | None:
        """Each ``job`` of a sweep has its own inside."""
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
