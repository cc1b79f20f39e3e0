"""``DistrainEnvironment``: the job's membership, as Lightning asks for it."""

import os

from lightning.fabric.plugins.environments import ClusterEnvironment

from lightning_distrain.launch import current_job
from lightning_distrain.membership.placement import Placement, Request, check_request, count_hosts
from lightning_distrain.parsing import parse_count

# `membership` reads these launchers' variables itself, for plain loops too, and knows each host's worker count.
_READ_DIRECTLY = ("LightningEnvironment", "TorchElasticEnvironment", "SLURMEnvironment")


class DistrainEnvironment(ClusterEnvironment):
    """The ``ClusterEnvironment`` that tells Lightning this worker's ranks and the job's size and address.

    It covers one host, several hosts by ``MASTER_ADDR`` and ``NODE_RANK``, torchrun, SLURM and MPI. The strategies make
    one themselves.

    Args:
        detected: The environment that Lightning chose or the user passed as a plugin. One for any other scheduler (LSF,
            Kubeflow, mpi4py, the user's own) supplies the ranks and the address, if it starts the processes itself.

    Raises:
        ValueError: On use, if the launcher's job contradicts ``num_workers``, ``num_nodes`` or ``devices``.

    Example:
        .. code-block:: python

            trainer = L.Trainer(strategy=DistrainStrategy(), accelerator="cpu", devices=2)
            environment = trainer.strategy.cluster_environment
            print(environment.global_rank(), environment.world_size())
    """

    def __init__(self, detected: ClusterEnvironment | None = None) -> None:
        self._detected = detected
        self._placement: Placement | None = None

    def _resolve(self, request: Request) -> Placement:
        """Work out this worker's placement. Raise if the launcher contradicts ``request``."""
        detected = self._detected
        if detected is None or type(detected).__name__ in _READ_DIRECTLY or not detected.creates_processes_externally:
            self._placement = current_job.locate(request)
            return self._placement
        world_size = detected.world_size()
        stated = os.environ.get("LOCAL_WORLD_SIZE")  # Ray sets it. Lightning's interface has no such number.
        local_size = parse_count("LOCAL_WORLD_SIZE", stated) if stated else request.per_host
        local_size = local_size or max(1, world_size // (request.num_hosts or 1))
        self._placement = Placement(
            rank=detected.global_rank(),
            world_size=world_size,
            local_rank=detected.local_rank(),
            local_size=local_size,
            node_rank=detected.node_rank(),
            num_hosts=count_hosts(world_size, local_size, detected.node_rank(), request.num_hosts),
            address=detected.main_address,
            port=detected.main_port,
            started_by=type(detected).__name__,
        )
        check_request(request, self._placement)
        return self._placement

    @property
    def _current(self) -> Placement:
        running = current_job.current_job()
        placement = self._placement or self._resolve(Request())
        is_same = running is not None and (placement.most_hosts or running.founding.world_size == placement.world_size)
        return running.placement if running and is_same else placement

    @property
    def _shown(self) -> tuple[int, int]:
        running, placement = current_job.current_job(), self._current
        return running.shown if running and placement is running.placement else (placement.rank, placement.world_size)

    @property
    def creates_processes_externally(self) -> bool:
        return self._current.started_by is not None

    @property
    def main_address(self) -> str:
        return self._current.address

    @property
    def main_port(self) -> int:
        return self._current.port

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._shown[1]

    def global_rank(self) -> int:
        return self._shown[0]

    def local_rank(self) -> int:
        return self._current.local_rank

    def node_rank(self) -> int:
        return self._current.node_rank

    def set_world_size(self, size: int) -> None:
        """Raise if ``size`` differs from the job's size, which the launcher decides."""
        check_request(Request(num_workers=size), self._current)

    def set_global_rank(self, rank: int) -> None:
        """Ignore Lightning's rank, which assumes that all hosts have the same number of workers."""
