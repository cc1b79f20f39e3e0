"""``ParallelExecutor``: checked collectives, blocking or asynchronous."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_distrain.comm import in_step
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fault_tolerant import communicator_for
from lightning_distrain.comm.handle import Handle
from lightning_distrain.comm.instruments import Traffic
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.comm.transport import REDUCTIONS
from lightning_distrain.config import DistributedConfig, resolve_config
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.launch import current_job, devices
from lightning_distrain.membership.layout import MeshPlace
from lightning_distrain.parsing import parse_choice, parse_count

Result = TypeVar("Result")


def connect(config: DistributedConfig, on_all_gpus: bool = False) -> Communicator:
    """Join the launcher's job, or start ``config.num_workers`` workers, for a loop without Lightning.

    If neither gives a number, there is one worker, or with ``on_all_gpus`` one for each GPU.
    """
    device_type = devices.default_device_type(config)
    backend = devices.torch_backend(config, device_type)
    automatic = torch.cuda.device_count() if on_all_gpus and device_type == "cuda" else 1
    placement = current_job.locate(
        devices.shape_request(config, device_type, devices=None, automatic=automatic, num_hosts=None)
    )
    device = devices.host_devices(config, placement, device_type, torch.cuda.device_count())[placement.local_rank]
    # A process that only supervises ends here, without a CUDA context.
    running = current_job.start_job(placement, config)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return communicator_for(running, backend, device, config)


def parse_reduction(op: object) -> str:
    if isinstance(op, str) and op in REDUCTIONS:
        return op
    name = (
        str(getattr(op, "op", op)).rpartition(".")[2] if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType) else op
    )
    return parse_choice("op", name, REDUCTIONS, {"avg": "mean"})


class ParallelExecutor:
    """Collectives between the workers of a job, with a timeout and a check that all workers make the same call.

    Making one joins the job that a launcher started, or starts ``config.num_workers`` workers by running the script
    again. Every worker must then make the same calls in the same order.

    With ``async_op=True`` a call returns at once, with a handle to ``wait()`` on or ``await``. Leave the tensor alone
    until then.

    Args:
        config: A ``DistributedConfig`` or a mapping of its fields. Those that act on training are not used.

    Raises:
        ValueError: If a setting is invalid or contradicts the launcher.
        RuntimeError: From a collective: at once if the workers' calls differ or a worker's death ends the job, and
            after ``config.timeouts.collective`` seconds if a worker does not make the call.
        TypeError: From a collective that is given anything but a dense tensor.

    Example:
        .. code-block:: python

            executor = ParallelExecutor(DistributedConfig(num_workers=2, backend="cpu"))
            total = executor.all_reduce(torch.ones(3))
            if executor.is_master:
                print(total)  # tensor([2., 2., 2.])
    """

    def __init__(self, config: DistributedConfig | Mapping[str, Any] | None = None) -> None:
        self.config = resolve_config(config)
        self._comm = connect(self.config)

    @classmethod
    def _around(cls, comm: Communicator, config: DistributedConfig) -> "ParallelExecutor":
        executor = cls.__new__(cls)
        executor.config, executor._comm = config, comm
        return executor

    @property
    def rank(self) -> int:
        """This worker's rank in the whole job. With ``min_workers``, it and ``world_size`` can change."""
        return self._comm.job.shown[0]

    @property
    def world_size(self) -> int:
        return self._comm.job.shown[1]

    @property
    def device(self) -> torch.device:
        return self._comm.device

    @property
    def is_master(self) -> bool:
        return self.rank == 0 and not self._comm.job.is_detached

    @property
    def mesh_place(self) -> MeshPlace:
        """This worker's ``replica`` of ``replicas``, ``part`` of ``parts``, and ``data_rank`` of ``data_size``."""
        return self._comm.place

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh of this replica's workers, along ``data_parallel``, ``tensor_parallel`` or ``pipeline_parallel``.

        Raises:
            ValueError: If the model is not split.
        """
        if self._comm.mesh is None:
            raise ConfigurationError("Under parallelism=data there is no device mesh: each worker has a whole model.")
        return mesh_of(self._comm).device_mesh

    @property
    def traffic(self) -> Traffic:
        """The totals so far: ``collectives``, ``bytes_sent`` and ``seconds_waited``."""
        return copy(self._comm.instruments.traffic)

    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Handle[None]: ...
    def barrier(self, *, async_op: bool = False) -> Handle[None] | None:
        """Wait until every worker has called it."""
        return self._run(lambda: self._comm.barrier("barrier"), None, async_op)

    @overload
    def all_reduce(self, tensor: Tensor, op: Any = "sum", *, async_op: Literal[False] = False) -> Tensor: ...
    @overload
    def all_reduce(self, tensor: Tensor, op: Any = "sum", *, async_op: Literal[True]) -> Handle[Tensor]: ...
    def all_reduce(self, tensor: Tensor, op: Any = "sum", *, async_op: bool = False) -> Tensor | Handle[Tensor]:
        """Combine the workers' tensors in place, and return the tensor.

        Args:
            tensor: This worker's tensor.
            op: ``sum``, ``mean``, ``min``, ``max``, ``product``, or the ``ReduceOp`` for one of them.
            async_op: Whether to return a handle at once.

        Raises:
            ValueError: If ``op`` is unknown, or is ``mean`` for a tensor of integers or booleans.
        """
        name = parse_reduction(op)
        _check_dense(tensor)
        if name == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
            raise ConfigurationError(f"A mean does not fit in a tensor of {tensor.dtype}. Convert it to float first.")
        return self._run(lambda: in_step.all_reduce(self._comm, tensor, name), tensor, async_op)

    @overload
    def all_gather(self, tensor: Tensor, *, async_op: Literal[False] = False) -> list[Tensor]: ...
    @overload
    def all_gather(self, tensor: Tensor, *, async_op: Literal[True]) -> Handle[list[Tensor]]: ...
    def all_gather(self, tensor: Tensor, *, async_op: bool = False) -> list[Tensor] | Handle[list[Tensor]]:
        """Return every worker's tensor, in rank order. Their shapes may differ."""
        _check_dense(tensor)
        return self._run(lambda: in_step.all_gather(self._comm, tensor), tensor, async_op)

    @overload
    def broadcast(self, tensor: Tensor, src: int = 0, *, async_op: Literal[False] = False) -> Tensor: ...
    @overload
    def broadcast(self, tensor: Tensor, src: int = 0, *, async_op: Literal[True]) -> Handle[Tensor]: ...
    def broadcast(self, tensor: Tensor, src: int = 0, *, async_op: bool = False) -> Tensor | Handle[Tensor]:
        """Overwrite ``tensor`` with that of the worker whose rank is ``src``, and return it.

        Raises:
            ValueError: If no worker has that rank.
        """
        source = parse_count("src", src, minimum=0, maximum=self.world_size - 1)
        _check_dense(tensor)
        return self._run(lambda: self._comm.broadcast("broadcast", tensor, source), tensor, async_op)

    def _run(self, call: Callable[[], Result], tensor: Tensor | None, async_op: bool) -> Result | Handle[Result]:
        if not async_op:
            return call()
        # The current stream is per thread, and the tensor is ready only on the caller's.
        stream = torch.cuda.current_stream(tensor.device) if tensor is not None and tensor.is_cuda else None

        def on_callers_stream() -> Result:
            if self.device.type == "cuda":
                torch.cuda.set_device(self.device)  # The current device is per thread too.
            with nullcontext() if stream is None else torch.cuda.stream(stream):
                return call()

        return Handle(self._comm.queue.submit(on_callers_stream))


def _check_dense(tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        kind = f"a tensor with layout {tensor.layout}" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"A collective takes a dense tensor, got {kind}.")
