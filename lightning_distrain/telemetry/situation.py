"""The job as it is now, in the terms of the cost model."""

from dataclasses import dataclass, replace

from lightning_distrain.compression import Compressor
from lightning_distrain.compression.registry import DEFAULT
from lightning_distrain.config import DistributedConfig, compressor_for
from lightning_distrain.telemetry.codecs import Codecs
from lightning_distrain.telemetry.costs import Setting, Workload, ladder
from lightning_distrain.telemetry.overrides import setting_of
from lightning_distrain.telemetry.worker_stats import Totals


@dataclass(frozen=True, kw_only=True)
class Situation:
    config: DistributedConfig
    """The config as the user wrote it."""
    in_force: DistributedConfig
    """The config with ``auto_tune``'s choice applied."""
    compressor: Compressor | None
    """The compressor in use. It may come from a checkpoint, if the config names none."""
    codecs: Codecs
    tail_share: float
    micro_batches: int
    batch_size: int | None
    loader_workers: int
    spare_cores: int
    """The number of cores per worker that its own threads do not use."""
    loader_cpu_share: float
    """The share of the wait for a batch in which this process itself was computing."""
    may_compress: bool
    may_step_alone: bool
    round_trip: float
    """The seconds from worker 0's host to the farthest other and back, as measured at the start."""

    def workload(self, step: Totals) -> Workload:
        is_overlapped = self.in_force.sync_strategy != "asynchronous"
        backward = step.backward / self.micro_batches * is_overlapped
        return Workload(
            step.work, backward, self.tail_share, self.codecs.dense.encode_seconds, self.codecs.outer_seconds
        )

    def setting(self, step: Totals, workers: int, hosts: int) -> Setting:
        """Return the setting in use, with its cost. ``step`` is one step of the mean worker."""
        config, compressor = self.in_force, self.compressor
        unit = setting_of(config, self.codecs.in_force(compressor, 1.0, 0.0))
        senders = hosts if unit.is_hierarchical else workers
        copies = unit.copies(senders, senders) * senders / workers
        payload = step.payload_bytes * unit.period / copies if copies else self.codecs.dense.payload_bytes
        codec = self.codecs.in_force(compressor, max(1.0, payload), step.encoding * unit.period)
        is_the_users = compressor is not None and compressor_for(self.config) is not None
        return replace(unit, codec=replace(codec, is_the_users=is_the_users))

    def choices(self, present: Setting, compression: bool = True, frequency: bool = True) -> list[Setting]:
        """List the settings to choose from, the gentlest first. The flags say what may differ from ``present``."""
        compression &= self.may_compress
        frequency &= self.may_step_alone
        base = replace(present, period=1, overlap=0, fragments=1) if frequency else present
        codecs = self.codecs.candidates if compression else [present.codec]
        for_local_steps = self.codecs.built_in(DEFAULT) if compression else present.codec
        return ladder(base, codecs, for_local_steps if frequency else None)
