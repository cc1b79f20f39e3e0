"""Works out this process's rank and the job's shape, from the launcher's variables and the user's settings."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning_distrain.config import MAX_WORKERS
from lightning_distrain.config.recovery import host_range
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.parsing import parse_count

LOOPBACK = "127.0.0.1"
_HOST, _SLOT = "DISTRAIN_JOINED_AS", "DISTRAIN_FURTHER_SLOT"

# rank, world size, local rank, local size
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One worker's place in the job. A host is a node rank, not a hostname."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    node_rank: int = 0
    num_hosts: int = 1
    address: str = LOOPBACK
    port: int = 0
    """The port of the job's store, or 0 for any free port."""
    started_by: str | None = None
    """The variables with which a launcher started this worker, or None if this process starts its host's workers."""
    fewest_hosts: int = 0
    most_hosts: int = 0
    """The range in ``NNODES=MIN:MAX``, or 0 if the job cannot grow. The other counts are then those of its founders."""
    joined_as: int = 0
    """A number that identifies a host that is no founder."""
    further_slot: int = 0
    """A number that identifies a worker that replaces no founder. It sets itself up as the founder of its ``rank``."""

    @property
    def host_id(self) -> int:
        return self.joined_as or self.node_rank

    @property
    def slot(self) -> int:
        return self.further_slot or self.rank

    @property
    def spans_hosts(self) -> bool:
        """Whether the job has several hosts, or may get them."""
        return self.num_hosts > 1 or self.most_hosts > 0

    @property
    def is_alone(self) -> bool:
        """Whether the job has one worker, and cannot get more."""
        return self.world_size == 1 and not self.most_hosts

    def variables(self) -> dict[str, str]:
        """Return this placement as the environment variables that torchrun would set."""
        growing = {_HOST: str(self.joined_as), _SLOT: str(self.further_slot)} if self.most_hosts else {}
        return growing | {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "GROUP_RANK": str(self.node_rank),
            "NODE_RANK": str(self.node_rank),
            "GROUP_WORLD_SIZE": str(self.num_hosts),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }

    def describe(self) -> str:
        """Name the worker in a message of its own host, in words that stay true when ranks change."""
        if self.joined_as or self.further_slot:
            return f"This host's worker {self.local_rank}"
        return f"The worker that was started as rank {self.rank}"

    def sibling(self, local_rank: int) -> "Placement":
        return replace(self, local_rank=local_rank, rank=self.rank - self.local_rank + local_rank)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The job's shape as the user asked for it. None means that a value was not given."""

    num_workers: int | None = None
    num_hosts: int | None = None
    per_host: int | None = None
    per_host_source: str = "devices"
    automatic_per_host: int = 1

    def describe(self) -> str:
        said = {"num_workers": self.num_workers, "num_nodes": self.num_hosts, self.per_host_source: self.per_host}
        return ", ".join(f"{name}={value}" for name, value in said.items() if value is not None)


def place(request: Request, environ: Mapping[str, str] = os.environ) -> Placement:
    """Return this process's placement. Raise if the launcher and the request contradict each other."""
    variables = _Variables(environ)
    if (hosts := host_range(environ)) is not None:
        return _in_open_job(variables, request, *hosts)
    if _is_rank_of_a_host(variables, request):
        return _from_request(_Variables({**environ, "NODE_RANK": environ["RANK"], "WORLD_SIZE": ""}), request)
    if "RANK" in variables or "LOCAL_RANK" in variables:
        placement = _from_torch_variables(variables, request)
    elif mpi := next((names for names in _MPI_VARIABLES if all(name in variables for name in names)), None):
        placement = _from_mpi(variables, mpi)
    elif "SLURM_NTASKS" in variables and environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        placement = _from_slurm(variables)
    else:
        return _from_request(variables, request)
    if not (
        placement.local_rank <= placement.rank < placement.world_size
        and placement.local_rank < placement.local_size <= placement.world_size
        and placement.node_rank < placement.num_hosts
    ):
        raise ConfigurationError(f"The launcher's variables contradict each other: {variables.describe()}.")
    placement = replace(placement, started_by=variables.describe())
    check_request(request, placement)
    return _with_meeting_point(placement, variables)


def is_first_process(environ: Mapping[str, str] = os.environ) -> bool:
    """Return whether this process will be worker 0. This works before the job's shape is known."""
    variables = _Variables(environ)
    ranks = ("RANK", *(names[0] for names in _MPI_VARIABLES), "SLURM_PROCID")
    if (rank := variables.text(*ranks)) is not None:
        return rank == "0" and variables.text(_HOST) in (None, "0")
    if host_range(environ) is not None:
        return variables.text("NODE_RANK") == "0"
    return all(variables.text(name) in (None, "0") for name in ("NODE_RANK", "LOCAL_RANK"))


def check_request(request: Request, placement: Placement) -> None:
    """Raise if the job was started with another shape than the requested one."""
    for name, wanted, actual, unit in (
        ("num_workers", request.num_workers, placement.world_size, "worker(s)"),
        ("num_nodes", request.num_hosts, placement.num_hosts, "host(s)"),
        (request.per_host_source, request.per_host, placement.local_size, "worker(s) on this host"),
    ):
        if wanted not in (None, actual):
            raise ConfigurationError(
                f"{name}={wanted}, but the job was started with {actual} {unit} "
                f"({placement.started_by or 'earlier in this program'}). Make them agree, or leave {name} out."
            )


def count_hosts(world_size: int, local_size: int, node_rank: int, stated: int | None) -> int:
    """Return the number of hosts where the launcher gives none: the ``stated`` one if it is possible, or an estimate.

    A worker knows only its own host's size, and a scheduler such as Ray may put fewer or more on the others.
    """
    fewest = max(1 + (local_size < world_size), node_rank + 1)
    most = 1 + max(0, world_size - local_size)
    if stated is not None and fewest <= stated <= most:
        return stated
    return min(max(fewest, -(-world_size // local_size)), most)


class _Variables:
    """Reads environment variables, and remembers which, for error messages."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._read: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return bool(self._environ.get(name, "").strip())

    def text(self, *names: str) -> str | None:
        return next((self._environ[name].strip() for name in names if name in self), None)

    def optional(self, *names: str, minimum: int = 0, maximum: int = MAX_WORKERS) -> int | None:
        for name in filter(self.__contains__, names):
            self._read[name] = self._environ[name]
            return parse_count(name, self._environ[name], minimum, maximum)
        return None

    def required(self, name: str, minimum: int = 0) -> int:
        value = self.optional(name, minimum=minimum)
        if value is None:
            raise ConfigurationError(f"{name} must be set beside {self.describe() or 'the other launcher variables'}.")
        return value

    def describe(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._read.items())


def _is_rank_of_a_host(variables: _Variables, request: Request) -> bool:
    """Return whether ``RANK`` and ``WORLD_SIZE`` count hosts that should each have several workers, as on Kubeflow."""
    if "RANK" not in variables or "LOCAL_RANK" in variables or "LOCAL_WORLD_SIZE" in variables:
        return False
    hosts = request.num_hosts or 1
    per_host = request.per_host or (request.num_workers or hosts * request.automatic_per_host) // hosts
    return variables.text("WORLD_SIZE") == str(hosts) and per_host > 1


def _from_request(variables: _Variables, request: Request) -> Placement:
    node_rank = variables.optional("NODE_RANK")
    hosts, world = request.num_hosts, request.num_workers
    if node_rank is not None:
        stated_hosts = variables.optional("NNODES", minimum=1)
        stated_world = variables.optional("WORLD_SIZE", minimum=1)
        if stated_hosts not in (None, hosts or stated_hosts) or stated_world not in (None, world or stated_world):
            raise ConfigurationError(f"{request.describe()} contradicts {variables.describe()}.")
        hosts, world = hosts or stated_hosts, world or stated_world
        if hosts is None and stated_world:
            hosts = max(1, stated_world // (request.per_host or request.automatic_per_host))
    hosts = hosts or 1
    given = ", ".join(filter(None, [request.describe(), variables.describe()]))
    local_size = request.per_host or (world // hosts if world else request.automatic_per_host)
    if world not in (None, hosts * local_size):
        cause = f"{hosts} host(s) x {local_size} is not {world}" if request.per_host else "they must be shared evenly"
        raise ConfigurationError(f"The numbers of workers and hosts contradict each other ({given}): {cause}.")
    if hosts > 1 and node_rank is None:
        raise ConfigurationError(
            f"{given} needs NODE_RANK (0 to {hosts - 1}), MASTER_ADDR and MASTER_PORT on each host."
        )
    node_rank = node_rank or 0
    if node_rank >= hosts:
        raise ConfigurationError(f"NODE_RANK={node_rank}, but the job has {hosts} host(s). Set num_nodes or NNODES.")
    placement = Placement(
        rank=node_rank * local_size,
        world_size=parse_count("The number of workers", hosts * local_size, maximum=MAX_WORKERS),
        local_size=local_size,
        node_rank=node_rank,
        num_hosts=hosts,
    )
    return _with_meeting_point(placement, variables)


def _in_open_job(variables: _Variables, request: Request, fewest: int, most: int) -> Placement:
    """Return a worker's placement, or a provisional one for the launcher, which learns the real one from the job."""
    given = f"NNODES={fewest}:{most}"
    if request.num_workers is not None or request.num_hosts is not None:
        raise ConfigurationError(f"{given} lets the job grow, so leave num_workers and num_nodes out. Set devices.")
    if _HOST in variables:
        joined_as, slot = (variables.optional(name, maximum=1 << 31) or 0 for name in (_HOST, _SLOT))
        placement = replace(_from_torch_variables(variables, request), joined_as=joined_as, further_slot=slot)
        placement = replace(placement, started_by=variables.describe())
    elif any(name in variables for name in ("RANK", "LOCAL_RANK", *(names[0] for names in _MPI_VARIABLES))):
        raise ConfigurationError(f"{given} needs no launcher. Run the script with `python`, once on each host.")
    else:
        size, index = request.per_host or request.automatic_per_host, int(variables.optional("NODE_RANK") != 0)
        hosts = max(fewest, index + 1)
        placement = Placement(
            rank=index * size, world_size=hosts * size, local_size=size, node_rank=index, num_hosts=hosts
        )
    if not variables.text("MASTER_ADDR") or not variables.optional("MASTER_PORT", maximum=65535):
        raise ConfigurationError(f"{given} needs MASTER_ADDR and MASTER_PORT, at which a host of the job is reached.")
    return _with_meeting_point(replace(placement, fewest_hosts=fewest, most_hosts=most), variables)


def _from_torch_variables(variables: _Variables, request: Request) -> Placement:
    rank, local_rank = variables.optional("RANK"), variables.optional("LOCAL_RANK")
    world = variables.required("WORLD_SIZE", minimum=1)
    node_rank = variables.optional("GROUP_RANK", "NODE_RANK")
    hosts = variables.optional("GROUP_WORLD_SIZE", "NNODES", minimum=1)
    local_size = variables.optional("LOCAL_WORLD_SIZE", minimum=1)
    if local_size is None:
        local_size = 1 if local_rank is None else request.per_host or max(1, world // (hosts or request.num_hosts or 1))
    if rank is None:
        rank = (node_rank or 0) * local_size + (local_rank or 0)
    node_rank = rank // local_size if node_rank is None else node_rank
    return Placement(
        rank=rank,
        world_size=world,
        local_rank=rank % local_size if local_rank is None else local_rank,
        local_size=local_size,
        node_rank=node_rank,
        num_hosts=hosts or count_hosts(world, local_size, node_rank, request.num_hosts),
    )


def _from_mpi(variables: _Variables, names: tuple[str, ...]) -> Placement:
    rank, world, local_rank, local_size = (variables.required(name, index % 2) for index, name in enumerate(names))
    # MPI launchers do not number their hosts, so the node rank is derived from the rank.
    if world % local_size or rank % local_size != local_rank:
        raise ConfigurationError(
            f"Under MPI each host must have the same number of consecutive ranks ({variables.describe()}). "
            "With Open MPI, pass --map-by ppr:N:node."
        )
    job = variables.text("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    return Placement(
        rank=rank,
        world_size=world,
        local_rank=local_rank,
        local_size=local_size,
        node_rank=rank // local_size,
        num_hosts=world // local_size,
        port=_port_of_job(job) if job else 0,
    )


def _from_slurm(variables: _Variables) -> Placement:
    world = variables.required("SLURM_NTASKS", minimum=1)
    hosts = variables.optional("SLURM_STEP_NUM_NODES", "SLURM_NNODES", minimum=1) or 1
    node_rank = variables.optional("SLURM_NODEID") or 0
    # "2(x3),1": three hosts with two tasks, then one with one.
    runs = re.findall(
        r"(\d+)(?:\(x(\d+)\))?", variables.text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE") or ""
    )
    tasks = [int(count) for count, repeats in runs for _ in range(min(int(repeats or 1), MAX_WORKERS))]
    if node_rank < len(tasks):
        local_size = tasks[node_rank]
    else:
        local_size = variables.optional("SLURM_NTASKS_PER_NODE", minimum=1) or world // hosts
    # "gpu[03-05,9],big" starts with gpu03.
    nodes = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables.text("SLURM_STEP_NODELIST", "SLURM_NODELIST") or LOOPBACK)
    return Placement(
        rank=variables.required("SLURM_PROCID"),
        world_size=world,
        local_rank=variables.required("SLURM_LOCALID"),
        local_size=local_size,
        node_rank=node_rank,
        num_hosts=hosts,
        address=nodes.split(",")[0] if hosts > 1 else LOOPBACK,
        port=_port_of_job(f"{variables.text('SLURM_JOB_ID')}.{variables.text('SLURM_STEP_ID')}"),
    )


def _port_of_job(job: str) -> int:
    """Derive a port from the job's id, so that all workers get the same. It is below Linux's ephemeral range."""
    return 15000 + zlib.crc32(job.encode()) % 15000


def _with_meeting_point(placement: Placement, variables: _Variables) -> Placement:
    address = variables.text("MASTER_ADDR")
    port = variables.optional("MASTER_PORT", maximum=65535) or placement.port
    if placement.num_hosts > 1 and address is None and placement.address == LOOPBACK:
        raise ConfigurationError(f"A job on {placement.num_hosts} hosts needs MASTER_ADDR, the first host's address.")
    if not port and placement.world_size > 1 and (placement.num_hosts > 1 or placement.started_by):
        raise ConfigurationError("MASTER_PORT must name a free port on the first host, the same for every worker.")
    if not placement.spans_hosts and variables.text("TORCHELASTIC_USE_AGENT_STORE") != "True":
        address = LOOPBACK
    return replace(placement, address=(address or placement.address).strip("[]"), port=port)
