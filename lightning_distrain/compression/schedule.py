"""When compression starts, and how it ramps in."""

from dataclasses import dataclass

from lightning_distrain.compression.base import Compressor
from lightning_distrain.parsing import parse_fields

_RAMP_STAGES = 3


@dataclass(frozen=True, kw_only=True)
class CompressionSchedule:
    """When compression starts and how it ramps in, counted in applied updates of each optimizer."""

    start: int = 0
    """The number of updates before compression starts."""

    ramp: int = 0
    """The number of updates after ``start`` that are divided equally among gentler settings of the compressor."""

    def __post_init__(self) -> None:
        parse_fields(self, CompressionSchedule, "compression_schedule.")

    def stages(self, compressor: Compressor | None) -> list[tuple[int, Compressor | None]]:
        """Return each stage's first update and its compressor, the last stage first."""
        chain = [compressor]
        while self.ramp and len(chain) <= _RAMP_STAGES and chain[-1] is not None and (gentler := chain[-1].gentler()):
            chain.append(gentler)
        gentle = max(1, len(chain) - 1)
        starts = [self.start + self.ramp * (gentle - index) // gentle for index in range(len(chain))]
        return [*zip(starts, chain, strict=True), (0, None)]


def stage_at(stages: list[tuple[int, Compressor | None]], update: int) -> Compressor | None:
    return next(compressor for start, compressor in stages if start <= update)
