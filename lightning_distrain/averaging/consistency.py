"""Make replicas equal, and detect when they differ."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_distrain import foreach
from lightning_distrain.averaging.checksums import checksums
from lightning_distrain.averaging.norms import sketches
from lightning_distrain.comm import wire
from lightning_distrain.comm.agreement import first_difference
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.compression import working_dtype
from lightning_distrain.config import DistributedConfig, compressor_for, leaves_compression
from lightning_distrain.errors import ConfigurationError, ReplicaError
from lightning_distrain.log import log
from lightning_distrain.membership.layout import STAGE_SPEC

DRIFT_CHECK_INTERVAL = 100
MAX_COMPRESSED_ENTRIES = 2**31 - 1
_CHUNK_BYTES = 64 << 20
_ROUNDING_DRIFT = 1e-3
_HARMLESS_DRIFT = 1e-4


def check_sizes(config: DistributedConfig, module: nn.Module) -> None:
    if compressor_for(config) is None and not leaves_compression(config):
        return
    for prefix, owner in module.named_modules():
        for name, parameter in owner.named_parameters(prefix, recurse=False):
            is_dense = not nn.parameter.is_lazy(parameter) and not getattr(owner, "sparse", False)
            if is_dense and parameter.requires_grad and parameter.numel() > MAX_COMPRESSED_ENTRIES:
                raise ConfigurationError(
                    f"{name} has {parameter.numel():,} entries, and compression is for up to "
                    f"{MAX_COMPRESSED_ENTRIES:,} in one parameter. Split it, or set gradient_compression=false.",
                    on_all_workers=True,
                )


def check_same_model(comm: Communicator, module: nn.Module, may_be_meta: bool = False) -> None:
    lines = []
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or (tensor.is_meta and not may_be_meta):
            raise ReplicaError(
                f"{name} has no values yet. Initialise the model first; a lazy module needs one forward pass.",
                on_all_workers=True,
            )
        if comm.mesh is None and (isinstance(tensor, DTensor) or hasattr(tensor, STAGE_SPEC)):
            raise ConfigurationError(
                f"{name} is split over several workers, but under parallelism=data each needs a whole model.",
                on_all_workers=True,
            )
        frozen = ", frozen" if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
        lines.append(f"{name} ({wire.dtype_name(tensor.dtype)}{list(tensor.shape)}{frozen})")
    if difference := first_difference(comm, "the comparison of models", lines):
        raise ReplicaError(f"The workers' models differ: {difference}.", on_all_workers=True)


def broadcast_module(comm: Communicator, module: nn.Module) -> None:
    tensors = [tensor for tensor in itertools.chain(module.parameters(), module.buffers()) if not tensor.is_sparse]
    make_equal(comm, tensors)


def make_equal(comm: Communicator, tensors: Sequence[Tensor], label: str = "the broadcast of the model") -> None:
    """Copy worker 0's tensors to all. Only those that differ are sent, so a seeded or pretrained model costs little."""
    if comm.world_size == 1 or comm.job.is_detached:
        return
    by_position = {str(position): tensor for position, tensor in enumerate(tensors)}
    broadcast_tensors(comm, label, [by_position[each] for each in _differing(comm, label, by_position)], source=0)


def broadcast_tensors(comm: Communicator, label: str, tensors: Sequence[Tensor], source: int) -> None:
    if comm.world_size == 1 or comm.job.is_detached:
        return
    # With the widest first, each part of the message is aligned for its dtype.
    for chunk in _chunks(sorted(tensors, key=lambda tensor: -tensor.itemsize)):
        flat = torch.cat([wire.as_bytes(tensor).to(comm.device) for tensor in chunk])
        comm.broadcast(label, flat, source, through_host=comm.backend == "gloo")
        if comm.rank != source:
            parts = zip(chunk, flat.split([tensor.nbytes for tensor in chunk]), strict=True)
            values = [wire.from_bytes(part, tensor.dtype, tensor.shape) for tensor, part in parts]
            # Use .data, as a graph that is kept for a second backward pass may have saved these tensors.
            foreach.copy_([tensor.data for tensor in chunk], values)


@torch.no_grad()
def check_drift(comm: Communicator, parameters: Mapping[str, Tensor], updates: int) -> None:
    """Compare the workers' weights. Repair rounding differences between processors, and raise for larger ones."""
    if comm.world_size == 1 or not parameters:
        return
    label = "the comparison of weights"
    if not (drifted := _differing(comm, label, parameters)):
        return
    for name in drifted:
        own = parameters[name]
        first = comm.broadcast(label, own.detach().clone(), source=0)
        dtype = working_dtype(own.dtype)
        distance = float((own.to(dtype) - first.to(dtype)).norm() / first.to(dtype).norm().clamp_min(1e-12))
        for rank, drift in zip(comm.ranks, comm.all_gather_object(label, distance), strict=True):
            if not drift <= max(_ROUNDING_DRIFT, torch.finfo(own.dtype).eps):
                raise ReplicaError(
                    f"The replicas have drifted apart: after {updates} update(s), {name} on worker {rank} differs "
                    f"from worker {comm.ranks[0]}'s by {drift:.2g} of its norm. Something changes weights or "
                    "gradients on some workers only.",
                    on_all_workers=True,
                )
        own.data.copy_(first)
    if comm.rank == 0:
        log.warning(f"{len(drifted)} parameter(s), first {drifted[0]}, differed slightly between workers. Made equal.")


@torch.no_grad()
def check_anchors(comm: Communicator, anchors: Mapping[str, Tensor], updates: int) -> None:
    """Do as ``check_drift``, but send no tensor that differs only as unlike processors round an outer step."""
    if anchors:
        by_worker = torch.stack(comm.all_gather("the comparison of anchors", sketches(anchors.values(), comm.device)))
        are_close = is_harmless_drift(by_worker)
        check_drift(
            comm, {name: anchors[name] for name, close in zip(anchors, are_close, strict=True) if not close}, updates
        )


def is_harmless_drift(sketches_by_worker: Tensor) -> list[bool]:
    """Return for each tensor whether all workers' sketches of it are close to the first's."""
    drifts = (sketches_by_worker - sketches_by_worker[0]).norm(dim=2).amax(0)
    return (drifts <= _HARMLESS_DRIFT * sketches_by_worker[0].norm(dim=1)).tolist()


@torch.no_grad()
def average_differing(comm: Communicator, label: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Set each tensor that differs to the workers' mean (worker 0's value for integers), and return the old values."""
    before = {name: tensors[name].detach().clone() for name in _differing(comm, label, tensors)}
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for name in before:
        by_dtype.setdefault(tensors[name].dtype, []).append(tensors[name].data)
    for dtype, alike in by_dtype.items():
        if not (dtype.is_floating_point or dtype.is_complex):
            broadcast_tensors(comm, label, alike, source=0)
            continue
        for chunk in _chunks(alike):
            flat = torch.cat([tensor.reshape(-1).to(comm.device, working_dtype(dtype)) for tensor in chunk])
            parts = comm.all_reduce(label, flat, "mean").split([tensor.numel() for tensor in chunk])
            comm.confirm()
            foreach.copy_(chunk, [part.view(tensor.shape) for tensor, part in zip(chunk, parts, strict=True)])
    return before


def raise_different_names(comm: Communicator, trained: set[str]) -> NoReturn:
    lists = comm.all_gather_object("the comparison of the parameters in training", trained)
    rank = next((rank for rank, names in enumerate(lists) if names != lists[0]), 0)
    name = min(lists[0] ^ lists[rank], default="the order of the parameters")
    raise ReplicaError(
        f"Workers {comm.ranks[0]} and {comm.ranks[rank]} disagree on {name}: it is being trained on one and not "
        "on the other. Freeze and unfreeze the same parameters on every worker.",
        on_all_workers=True,
    )


def _differing(comm: Communicator, label: str, tensors: Mapping[str, Tensor]) -> list[str]:
    own = checksums(tensors)
    if len(set(comm.all_gather_object(label, zlib.crc32(repr(own).encode())))) == 1:
        return []
    by_worker = comm.all_gather_object(label, own)
    if any(list(sums) != list(own) for sums in by_worker):
        raise_different_names(comm, set(own))
    return [name for name in own if any(sums[name] != own[name] for sums in by_worker)]


def _chunks(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    chunks: list[list[Tensor]] = []
    size = _CHUNK_BYTES
    for tensor in tensors:
        if size + tensor.nbytes >= _CHUNK_BYTES:
            chunks.append([])
            size = 0
        chunks[-1].append(tensor)
        size += tensor.nbytes
    return chunks
