"""Which workers hold one replica of the model together, and which of them share a batch."""

from dataclasses import dataclass

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership.placement import Placement

STAGE_SPEC = "_distrain_cut"


@dataclass(frozen=True, kw_only=True)
class MeshPlace:
    """One worker's position in the layout. It can change after a failure, as ranks do."""

    replica: int
    replicas: int
    part: int
    """Which shard or stage of its replica it holds."""
    parts: int
    data_rank: int
    """Which share of the data it takes. The workers of a tensor-parallel or pipelined replica take the same."""
    data_size: int


@dataclass(frozen=True)
class Layout:
    """Splits the ranks into groups of consecutive ranks, one for each replica. Peers hold the same part of each."""

    kind: str = "data"
    group_size: int = 1

    @property
    def batch_sharers(self) -> int:
        return 1 if self.kind == "sharded" else self.group_size

    def place(self, placement: Placement) -> MeshPlace:
        replica, part = divmod(placement.rank, self.group_size)
        return MeshPlace(
            replica=replica,
            replicas=placement.world_size // self.group_size,
            part=part,
            parts=self.group_size,
            data_rank=placement.rank // self.batch_sharers,
            data_size=placement.world_size // self.batch_sharers,
        )

    def groups(self, workers: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(range(first, first + self.group_size)) for first in range(0, workers, self.group_size))

    def peers(self, workers: int) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(range(part, workers, self.group_size)) for part in range(self.group_size))


def layout_for(config: DistributedConfig, placement: Placement) -> Layout:
    """Return the layout that the config asks for. Raise if the job's workers do not fit it."""
    if config.parallelism == "data":
        return Layout()
    settings, workers = config.model_parallel, placement.world_size
    kind, size, source = settings.kind(config.parallelism), workers, "the job has"
    if config.parallelism == "hybrid":
        size, source = settings.group_size or placement.local_size, "a group has"
    stages = len(settings.split_points or ()) + 1
    if workers % size:
        problem = f"Groups of {size} do not divide the job's {workers} worker(s). Set model_parallel.group_size"
    elif config.parallelism == "hybrid" and size == workers:
        problem = (
            f"parallelism=hybrid would have one replica, of all {workers} worker(s). "
            f"Set a smaller model_parallel.group_size, or parallelism={kind}"
        )
    elif kind == "pipeline" and stages != size:
        problem = f"model_parallel.split_points makes {stages} stages, one for each worker, but {source} {size}"
    else:
        return Layout(kind, size)
    raise ConfigurationError(f"{problem}.", on_all_workers=True)
