"""The checked collectives behind ``ParallelExecutor``, and the messages that the package sends for itself."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm import control, segment, wire
from lightning_distrain.comm.handle import CallQueue
from lightning_distrain.comm.instruments import Instruments
from lightning_distrain.comm.shared_memory import SharedMemory
from lightning_distrain.comm.step_watcher import StepWatcher
from lightning_distrain.comm.stopwatch import Stopwatch
from lightning_distrain.comm.transport import REDUCTIONS, Transport
from lightning_distrain.comm.watchdog import Watchdog
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.membership import routes
from lightning_distrain.membership.group_pool import Subgroups
from lightning_distrain.membership.job import Job, Result
from lightning_distrain.membership.layout import MeshPlace, layout_for

_SMALL_BYTES = control.INLINE_BYTES - 100


class _Split(NamedTuple):
    subgroups: Subgroups | Callable[[int], Subgroups]
    """The ranks of each subgroup. Subgroups that outlast a reconfiguration are a function of the number of workers."""
    within_hosts: bool
    instruments: Instruments


class Communicator:
    """Collectives with a timeout. Ranks first exchange a label, and raise ``CommunicationError`` if theirs differ."""

    mesh: object | None = None
    """Set on the whole job's communicator if the model is split. ``mesh_of`` returns it with its type."""
    before_post: Callable[[str], None] | None = None
    is_recorded = True
    step_watcher = StepWatcher()

    def __init__(
        self, job: Job, backend: str, device: torch.device, config: DistributedConfig, subgroup_of: _Split | None = None
    ) -> None:
        self._own_backend = backend
        if routes.current().is_encrypted and not (subgroup_of is not None and subgroup_of.within_hosts):
            backend = "gloo"  # Only its connections can be led through the gateways.
        job.connect(backend, device, config.timeouts)
        self.job = job
        self.device = device
        self.backend = backend
        self.instruments: Instruments = (
            subgroup_of.instruments if subgroup_of else Instruments(Stopwatch(device), Watchdog(job, device))
        )
        self.queue = CallQueue()
        self.transport_name = backend
        """The name of the transport in use, as the summary shows it."""
        self.layout = layout_for(config, job.founding)
        self.wide = self
        """The communicator for exchanges' headers. A split model uses the whole job's, so its parts commit as one."""
        self._config, self.timeout, self._subgroup_of = config, config.timeouts.collective, subgroup_of
        self._on_one_host = not job.placement.spans_hosts or (subgroup_of is not None and subgroup_of.within_hosts)
        self._take_place()
        self._connect()

    @property
    def is_whole_job(self) -> bool:
        return len(self.subgroups) == 1

    @property
    def place(self) -> MeshPlace:
        return self.layout.place(self.job.placement)

    def own_of(self, values: list[Result]) -> list[Result]:
        """Return the values of this communicator's workers, out of those gathered through ``wide``."""
        return values if self.wide is self else [values[rank] for rank in self.ranks]

    def commit(self, run: Callable[[], Result], is_step: bool = False) -> Result:
        """Call ``run`` as a transaction: if a worker is lost, all survivors complete it or all give it up.

        ``is_step`` marks a step's exchange, for which a job of two workers skips the confirming round trip.
        """
        return run()

    def run_atomic(self, run: Callable[[], Result]) -> Result:
        """Call ``run`` through ``commit``, and retry after each reconfiguration until it succeeds."""
        return self.job.retry_on_reconfigure(lambda: self.commit(run))

    def to_host(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the CPU. Raise if a collective that it may depend on has missed its deadline."""
        return self.instruments.watchdog.read(tensor)

    def confirm(self) -> None:
        """Wait until NCCL's results have arrived, and raise if they are garbage. Call it before they replace state."""
        self.instruments.watchdog.confirm()

    def follow(self, rank: int) -> Callable[[], int]:
        """Return a function that gives the current rank of the worker that now has ``rank``, or 0 once it is lost."""
        return lambda: rank

    def split(self, subgroups: Subgroups | Callable[[int], Subgroups], within_hosts: bool = False) -> "Communicator":
        """Return a communicator for this worker's subgroup. Every worker must call it at the same point."""
        split = _Split(subgroups, within_hosts, self.instruments)
        return type(self)(self.job, self._own_backend, self.device, self._config, split)

    def hosts(self) -> Subgroups:
        """Return the ranks grouped by host. Every worker must call it."""
        node_ranks = self.all_gather_object("the list of hosts", self.job.placement.host_id)
        ranks_at: dict[int, list[int]] = {}
        for rank, node_rank in enumerate(node_ranks):
            ranks_at.setdefault(node_rank, []).append(rank)
        return tuple(map(tuple, ranks_at.values()))

    def open_transport(self) -> Transport:
        """Return a transport on a group of its own, for gradients. Every worker must call it at the same point."""
        return self._add_shared_memory(
            self._transport(self.job.groups.lease(self.backend, self.timeout, self.subgroups))
        )

    def persistent_transport(self, group: dist.ProcessGroup) -> Transport:
        """Return a transport that outlasts reconfigurations, on a group from ``GroupPool.persistent``."""
        transport = self._transport(group if self.world_size > 1 else None)
        transport.alarm = self.job.groups.persistent_alarm
        return self._add_shared_memory(transport, self.job.groups.persistent_memories)

    def close_transport(self, transport: Transport) -> None:
        if transport.is_given_up or self.job.is_detached:
            return
        if transport.in_flight:
            self.job.failed = True
        elif self.job.connected:
            self.job.groups.release(transport.group, self.backend, self.timeout, self.subgroups)

    def post(self, label: str, body: bytes, idle_allowed: bool = False) -> list[bytes | None]:
        self.queue.drain()
        if self.before_post is not None:
            self.before_post(label)
        return self.commit(lambda: control.exchange(self._control, label, body, idle_allowed))

    def start_all_gather(self, label: str, value: object) -> Callable[[], list[Any]]:
        """Start ``all_gather_object`` for a few numbers, and return a function that waits for the result."""
        self.queue.drain()
        body = wire.dumps(value)
        assert len(body) <= control.INLINE_BYTES
        arrival = control.start_exchange(self._control, label, body)
        return lambda: [wire.loads(each or b"") for each in arrival()]

    def all_gather_object(self, label: str, value: object) -> list[Any]:
        """Return every worker's ``value``, which must be plain data, by rank."""
        return [wire.loads(body or b"") for body in self.post(label, wire.dumps(value))]

    def all_gather_among_active(self, label: str, value: object) -> dict[int, Any]:
        """Return the ``value`` of each worker that is not idle, by rank."""
        bodies = self.post(label, wire.dumps(value), idle_allowed=True)
        return {rank: wire.loads(body) for rank, body in enumerate(bodies) if body is not None}

    def gather_object(self, label: str, value: object) -> list[Any] | None:
        """Return every worker's ``value`` on worker 0, and None elsewhere. It suits values too large to send to all."""
        message = wire.byte_tensor(wire.dumps(value) if self.rank else b"")
        lengths = self.all_gather_object(label, len(message))

        def transfer() -> list[Any] | None:
            if self.rank:
                self._control.send(message, 0, label).wait()
                return None
            return [value, *(wire.loads(self._receive(lengths[rank], rank, label)) for rank in range(1, len(lengths)))]

        return self.commit(transfer)

    def send_recv(self, label: str, data: bytes, sources: dict[int, int]) -> bytes | None:
        """Return the ``data`` of worker ``sources[rank]`` on each rank in ``sources``, and None on the others."""
        lengths = self.all_gather_object(label, len(data))

        def transfer() -> bytes | None:
            if self.rank in sources:
                return self._receive(lengths[sources[self.rank]], sources[self.rank], label)
            for rank in (rank for rank, source in sources.items() if source == self.rank):
                self._control.send(wire.byte_tensor(data), rank, label).wait()
            return None

        return self.commit(transfer)

    def barrier(self, label: str) -> None:
        self.post(label, b"", idle_allowed=True)

    def idle_until_all_are(self) -> None:
        """Answer the other workers' messages as an idle worker, until all of them are idle too."""
        while not self.job.is_detached and any(body is not None for body in self.post(control.IDLE, b"", True)):
            pass

    def all_reduce(self, label: str, tensor: Tensor, op: str, abstain: bool = False) -> Tensor:
        """Reduce ``tensor`` in place, over the workers that are not idle and do not ``abstain``."""
        _, combine = REDUCTIONS[op]
        label = f"{label} [{op} of {_describe(tensor)}]"
        _, parts = self._announce(label, tensor, abstain)
        if parts == []:
            return tensor
        if parts is None:
            staged = self._staged(tensor)
            self.commit(lambda: self._data.all_reduce(staged, label, op).wait())
        else:
            staged = parts[0]
            for part in parts[1:]:
                staged = combine(staged, part)
        if op == "mean":
            staged = staged / (self.world_size if parts is None else len(parts))
        return _write_back(tensor, staged)

    def all_gather(self, label: str, tensor: Tensor, abstain: bool = False) -> list[Tensor]:
        """Return the tensors, of any shapes, of the workers that are not idle and do not ``abstain``."""
        layouts, parts = self._announce(label, tensor, abstain)
        if parts is None:
            lengths = [dtype.itemsize * torch.Size(shape).numel() for dtype, shape in layouts]
            own = wire.as_bytes(self._staged(tensor))
            padded = own if len(own) == max(lengths) else torch.nn.functional.pad(own, (0, max(lengths) - len(own)))
            rows = own.new_empty((self.world_size, max(lengths)))
            self.commit(lambda: self._data.all_gather(rows, padded, label).wait())
            parts = [wire.from_bytes(row[:n], *layout) for row, n, layout in zip(rows, lengths, layouts, strict=True)]
        return [part.to(tensor.device) for part in parts]

    def broadcast(self, label: str, tensor: Tensor, source: int, through_host: bool = True) -> Tensor:
        """Overwrite ``tensor`` in place with that of worker ``source``.

        With ``through_host``, a small tensor travels with the label, for which the host waits for its GPU.
        """
        label = f"{label} [{_describe(tensor)} from worker {source}]"
        if through_host and tensor.nbytes <= _SMALL_BYTES:
            body = wire.as_bytes(tensor).cpu().numpy().tobytes() if self.rank == source else b""
            received = self.post(label, body)[source] or b""
            staged = wire.from_bytes(wire.byte_tensor(received), tensor.dtype, tensor.shape)
        else:
            self.post(label, b"")
            staged = self._staged(tensor)
            self.commit(lambda: self._data.broadcast(wire.as_bytes(staged), source, label).wait())
        return tensor if self.rank == source else _write_back(tensor, staged)

    def broadcast_bytes(self, label: str, data: bytes, source: int) -> bytes:
        label = f"{label} from worker {source}"
        opening = len(data).to_bytes(8, "little") + (data if len(data) <= _SMALL_BYTES else b"")
        bodies = self.post(label, opening, idle_allowed=True)
        if (body := bodies[source]) is None:
            raise CommunicationError(f"Worker {source} has no batch left, so it cannot take part in {label}.")
        length = int.from_bytes(body[:8], "little")
        if length <= _SMALL_BYTES:
            return body[8:]
        if None in bodies:
            return self.post(label, data, idle_allowed=True)[source] or b""
        buffer = wire.byte_tensor(data) if self.rank == source else torch.empty(length, dtype=torch.uint8, device="cpu")
        self.commit(lambda: self._control.broadcast(buffer, source, label).wait())
        return buffer.numpy().tobytes()

    def _take_place(self) -> None:
        placement = self.job.placement
        subgroups = self._subgroup_of.subgroups if self._subgroup_of else (tuple(range(placement.world_size)),)
        self.subgroups: Subgroups = subgroups(placement.world_size) if callable(subgroups) else subgroups
        self.ranks = next(subgroup for subgroup in self.subgroups if placement.rank in subgroup)
        """The job-wide ranks of this communicator's workers. ``rank`` and ``world_size`` count among them."""
        self.rank, self.world_size = self.ranks.index(placement.rank), len(self.ranks)

    def _connect(self) -> None:
        job = self.job
        self._control = self._transport(job.groups.shared("control", "gloo", self.timeout, self.subgroups))
        self._control.long_wait_listeners = job.long_wait_listeners
        self._control.all_stats = None if self._subgroup_of else self.instruments.all_stats
        self._add_shared_memory(self._control)
        data = job.groups.shared("data", self.backend, self.timeout, self.subgroups)
        self._data = self._add_shared_memory(self._transport(data))

    def _receive(self, length: int, source: int, label: str) -> bytes:
        message = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._control.receive(message, source, label).wait()
        return message.numpy().tobytes()

    def _announce(
        self, label: str, tensor: Tensor, abstain: bool = False
    ) -> tuple[list[tuple[torch.dtype, list[int]]], list[Tensor] | None]:
        """Return the active workers' dtypes, shapes and tensors. Small tensors travel with the label; for large ones
        that need the data transport, return None in their place."""
        layout = f"{wire.dtype_name(tensor.dtype)} {' '.join(map(str, tensor.shape))}\n".encode()

        def message(with_data: bool) -> list[bytes]:
            data = wire.as_bytes(tensor).cpu().numpy().tobytes() if with_data else b""
            return [body for body in self.post(label, b"" if abstain else layout + data, idle_allowed=True) if body]

        bodies = message(with_data=tensor.nbytes <= _SMALL_BYTES)
        words = (body.partition(b"\n")[0].decode().split() for body in bodies)
        layouts = [(wire.named_dtype(name), list(map(int, shape))) for name, *shape in words]
        if any(dtype.itemsize * torch.Size(shape).numel() > _SMALL_BYTES for dtype, shape in layouts):
            if len(bodies) == self.world_size:
                return layouts, None
            bodies = message(with_data=True)  # Idle workers take part only in messages.
        data = [wire.byte_tensor(body.partition(b"\n")[2]) for body in bodies]
        return layouts, [wire.from_bytes(part, *layout) for part, layout in zip(data, layouts, strict=True)]

    def _staged(self, tensor: Tensor) -> Tensor:
        """Return ``tensor``, or a copy of it if the backend needs another device or contiguous memory."""
        device = self.device if self.backend == "nccl" else tensor.device
        return tensor.detach().to(device).contiguous()

    def _add_shared_memory(self, transport: Transport, memories: dict[Any, Any] | None = None) -> Transport:
        wanted, memories = self._config.shared_memory, self.job.groups.shared_memories if memories is None else memories
        has_tiers = self._config.sync_strategy == "hierarchical" or self._config.parallelism == "hybrid"
        is_between_hosts = has_tiers and not self._on_one_host
        if wanted is False or transport.group is None or is_between_hosts:
            return transport
        applies = self._on_one_host and (self.device.type, self.backend) == ("cpu", "gloo")
        if applies and transport.group not in memories:
            share = partial(self.all_gather_object, "the set-up of shared memory")
            memories[transport.group] = segment.connect(self.rank, self.world_size, share)
        outcome = memories[transport.group] if applies else "it is for CPU workers on one host, with the gloo backend"
        if isinstance(outcome, SharedMemory):
            transport.memory, self.transport_name = outcome, "shared memory"
        elif wanted:
            raise ConfigurationError(f"shared_memory=true cannot take effect: {outcome}.", on_all_workers=True)
        elif applies:
            self.transport_name = f"gloo; no shared memory: {outcome}"
        return transport

    def _transport(self, group: dist.ProcessGroup | None) -> Transport:
        if not self.job.connected:
            raise CommunicationError("The job has ended.")
        transport = Transport(self.job, group, self.ranks, self.timeout, self.instruments)
        transport.is_within_host = self._subgroup_of is not None and self._subgroup_of.within_hosts
        transport.is_eager = not self._on_one_host and self.layout.kind == "data"
        return transport


def _describe(tensor: Tensor) -> str:
    return f"{wire.dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _write_back(tensor: Tensor, result: Tensor) -> Tensor:
    if result.data_ptr() != tensor.data_ptr():
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(result)
    return tensor
