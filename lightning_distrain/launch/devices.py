"""Which device a worker computes on, and which torch backend carries its tensors."""

import os
import sys

import torch
import torch.distributed as dist

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.membership.placement import Placement, Request


def default_device_type(config: DistributedConfig) -> str:
    """Return the device type for a plain loop, which has no Trainer or Fabric accelerator to decide it."""
    wants_cpu = config.backend == "cpu" and config.device_ids is None
    return "cuda" if torch.cuda.is_available() and not wants_cpu else "cpu"


def torch_backend(config: DistributedConfig, device_type: str) -> str:
    if device_type == "mps":
        raise ConfigurationError(
            "Apple's GPU (mps) cannot be used: torch has no collectives for it, and it lacks the float64 that "
            "averaging needs. Set accelerator='cpu', or train on that one GPU without this strategy."
        )
    name = config.backend
    if name == "gpu" and device_type != "cuda":
        cause = "the job runs on the CPU" if torch.cuda.is_available() else "this machine has no GPU that torch can use"
        raise ConfigurationError(f"backend={name!r} needs CUDA devices, but {cause}. Use backend='cpu' or 'auto'.")
    if name == "cpu" or (device_type == "cpu" and name != "mpi"):
        return "gloo"
    needed = {"mpi": "mpi", "gpu": "nccl"}.get(name) or dist.get_default_backend_for_device(device_type)
    if not dist.is_backend_available(needed):
        raise ConfigurationError(
            f"backend={name!r} needs {needed.upper()}, which this build of torch ({torch.__version__}) lacks. "
            "backend='cpu' works everywhere, also under mpirun."
        )
    return f"cpu:gloo,{device_type}:{needed}" if name == "mixed" else needed


def shape_request(
    config: DistributedConfig, device_type: str, devices: int | None, automatic: int, num_hosts: int | None
) -> Request:
    """Combine the config with Trainer's or Fabric's ``devices`` (None if not given) and ``num_nodes``."""
    source = "devices"
    if config.device_ids is not None:
        ids = list(config.device_ids)
        if device_type == "cpu":
            raise ConfigurationError(f"device_ids={ids} selects accelerators, but the job runs on the CPU.")
        if devices not in (None, len(ids)):
            raise ConfigurationError(f"device_ids={ids} names {len(ids)} device(s), but devices={devices}.")
        devices, source = len(ids), "len(device_ids)"
    return Request(
        num_workers=config.num_workers,
        num_hosts=num_hosts,
        per_host=devices,
        per_host_source=source,
        automatic_per_host=automatic,
    )


def host_devices(config: DistributedConfig, placement: Placement, device_type: str, visible: int) -> list[torch.device]:
    """Return the device of each worker on this host, by local rank."""
    if device_type == "cpu":
        return [torch.device("cpu")] * placement.local_size
    if config.device_ids is None and visible == 1 and "SLURM_" in (placement.started_by or ""):
        # With --gpus-per-task each task sees only its own GPU.
        return [torch.device(device_type, 0)] * placement.local_size
    if config.device_ids is None and placement.started_by and (own := _given_by_ray(device_type)) is not None:
        return [own] * placement.local_size
    ids = config.device_ids or range(placement.local_size)
    if max(ids) >= visible:
        wanted = f"device_ids={list(ids)}" if config.device_ids else f"A job with {len(ids)} workers on this host"
        raise ConfigurationError(f"{wanted} needs {device_type}:{max(ids)}, but only {visible} device(s) are visible.")
    return [torch.device(device_type, index) for index in ids]


def _given_by_ray(device_type: str) -> torch.device | None:
    """Return the device of a Ray Train worker. Its index is not the local rank if workers share GPUs or get several."""
    name = os.environ.get("ACCELERATE_TORCH_DEVICE", "") if "ray.train" in sys.modules else ""
    return torch.device(name) if name.startswith(f"{device_type}:") else None
