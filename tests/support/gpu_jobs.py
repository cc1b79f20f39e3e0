"""Places workers on GPUs, real or simulated. With too few GPUs, they share one as if each were a host."""

import harness
import pytest
import simulated_gpu
import torch

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
each_backend = pytest.mark.parametrize("backend", ["gloo", "nccl", "mixed"])


def gpu_count():
    """The number of GPUs that the current test's workers see."""
    return simulated_gpu.DEVICES if harness.gpus == "simulated" else torch.cuda.device_count()


def on_gpus(function, *args, workers=2, **kwargs):
    if gpu_count() >= workers:
        return harness.run_workers(workers, function, *args, **kwargs)
    # NCCL refuses two workers on one GPU, unless it takes them for two hosts. Then it uses sockets.
    as_hosts = [
        variables
        | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GROUP_RANK": rank, "NCCL_HOSTID": f"host{rank}"}
        | LOOPBACK
        for rank, variables in enumerate(harness.torchrun_variables(workers))
    ]
    return harness.run_workers(workers, function, *args, variables=as_hosts, **kwargs)
