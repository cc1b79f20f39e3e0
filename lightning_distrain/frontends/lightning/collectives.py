"""The collectives that Lightning and its users ask a strategy for."""

import argparse
import io
import pathlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm import in_step, wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.errors import CommunicationError
from lightning_distrain.frontends.lightning.patches import names
from lightning_distrain.frontends.plain.executor import parse_reduction
from lightning_distrain.parsing import parse_count

_ALSO_SAFE: list[Any] = [argparse.Namespace, pathlib.PosixPath, pathlib.WindowsPath]


class Collectives:
    """A strategy's collectives. They do nothing without a job: before launch, and in a notebook's own process."""

    def __init__(self, comm: Callable[[], Communicator | None]) -> None:
        self._comm = comm
        self._subject: str | None = None
        self._abstains = False
        self._muted = False
        self._is_alone = False

    @contextmanager
    def about(self, subject: str, abstain: bool = False, mute: bool = False) -> Iterator[None]:
        """Label the block's reductions with ``subject``. ``abstain`` leaves our value out, and ``mute`` skips them."""
        earlier = self._subject, self._abstains, self._muted
        self._subject, self._abstains, self._muted = subject, abstain, mute or self._muted or self._is_alone
        try:
            yield
        finally:
            self._subject, self._abstains, self._muted = earlier

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Leave logged values unreduced inside the block, which no other worker is running."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def barrier(self) -> None:
        if comm := self._comm():
            comm.barrier("barrier")

    def decide(self, decision: bool, unanimous: bool) -> bool:
        comm = self._comm()
        votes = comm.all_gather_among_active("a joint decision", bool(decision)).values() if comm else [decision]
        return all(votes) if unanimous else any(votes)

    def broadcast(self, obj: Any, source: int) -> Any:
        if not (comm := self._comm()):
            return obj
        source = parse_count("src", source, minimum=0, maximum=comm.world_size - 1)
        if comm.world_size == 1:
            return obj
        find = comm.follow(source)

        def send() -> bytes:
            return comm.broadcast_bytes("broadcast", _encode(obj) if comm.rank == find() else b"", find())

        if not (message := comm.job.retry_on_reconfigure(send)):
            return obj  # A detached worker has no recorded answer to this broadcast.
        decoded = _decode(message)  # On the source too, so that all workers fail alike.
        return obj if comm.rank == find() else _to_own_device(decoded, comm.device)

    def reduce(self, tensor: Any, group: Any, op: Any) -> Any:
        """Reduce ``tensor`` in place and return it. The mean of integers is a new tensor of floats instead."""
        comm = self._comm()
        if not isinstance(tensor, Tensor) or comm is None or self._muted:
            return tensor
        if group not in (None, dist.group.WORLD):
            return names.sync_on_group(tensor, group, op)
        name = parse_reduction("sum" if op is None else op)
        if name == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor.to(torch.get_default_dtype())
        if self._subject is None:
            return in_step.all_reduce(comm, tensor, name)
        is_counted_twice = comm.rank % comm.layout.batch_sharers > 0
        return comm.all_reduce(self._subject, tensor, name, self._abstains or is_counted_twice)

    def all_gather(self, tensor: Tensor, group: Any, sync_grads: bool) -> Tensor:
        """Return one row for each worker with a batch. Tensors of unequal length are joined into one row, unpadded."""
        comm = self._comm()
        if comm is None:
            return tensor
        if group not in (None, dist.group.WORLD):
            return names.gather_on_group(tensor, group, sync_grads)
        parts = in_step.all_gather(comm, tensor, may_abstain=True, sync_grads=sync_grads)
        shapes = [tuple(part.shape) for part in parts]
        if len(set(shapes)) == 1:
            return torch.stack(parts)
        parts = [part for part in parts if part.shape != (0,)]
        if len({part.shape[1:] if part.dim() else None for part in parts}) > 1:
            raise CommunicationError(
                f"all_gather got the shapes {shapes}, which differ in more than their length. "
                "strategy.executor.all_gather takes any shapes.",
                on_all_workers=True,
            )
        return torch.cat([torch.atleast_1d(part) for part in parts]).unsqueeze(0)


def _encode(obj: object) -> bytes:
    try:
        return b"d" + wire.dumps(obj)
    except TypeError:
        buffer = io.BytesIO()
        torch.save(obj, buffer)
        return b"t" + buffer.getvalue()


def _decode(message: bytes) -> Any:
    """Decode a broadcast. Anything but plain data goes through torch's restricted loader, which runs no code."""
    if message[:1] == b"d":
        return wire.loads(message[1:])
    try:
        with torch.serialization.safe_globals(_ALSO_SAFE):
            return torch.load(io.BytesIO(message[1:]), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        unsafe = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(message[1:])))
        raise CommunicationError(
            f"broadcast does not unpickle {', '.join(unsafe) or 'this object'} from the network. Send plain data, or "
            "allow the class on every worker with torch.serialization.add_safe_globals.",
            on_all_workers=True,
        ) from None


def _to_own_device(obj: Any, device: torch.device) -> Any:
    return obj.to(device) if isinstance(obj, Tensor) else obj
