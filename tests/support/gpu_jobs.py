"""Places workers on GPUs, real or simulated. With too few GPUs, they share one as if each were a host."""

import harness
import pytest
import simulated_gpu
import torch
import toy
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
each_backend = pytest.mark.parametrize("backend", ["nccl", "gloo", "mixed"])


def gpu_count():
    """The number of GPUs that the current test's workers see."""
    return simulated_gpu.DEVICES if harness.gpus == "simulated" else torch.cuda.device_count()


def skip_without_gpus(count):
    if gpu_count() < count:
        pytest.skip(f"needs {count} GPUs")


def with_a_gpu_each(hosts):
    """Add to the variables of hosts with one worker each.

    NCCL refuses two workers on one GPU, unless it takes them for two hosts. Then it uses sockets.
    """
    return [
        variables | LOOPBACK | {"CUDA_VISIBLE_DEVICES": index % gpu_count(), "NCCL_HOSTID": f"host{index}"}
        for index, variables in enumerate(hosts)
    ]


def on_gpus(function, *args, workers=2, **kwargs):
    variables = None if gpu_count() >= workers else with_a_gpu_each(harness.on_hosts(*[1] * workers))
    return harness.run_workers(workers, function, *args, variables=variables, **kwargs)


def fit(backend, settings, precision=None, optimizer=toy.sgd):
    """Runs in a worker: two epochs of 21 samples, and a checkpoint."""
    dtype = torch.float32 if precision else torch.float64
    module = toy.Module(toy.network(dtype), optimizer)
    # A scale at which no step overflows.
    plugins = precision and MixedPrecision(precision, "cuda", torch.amp.GradScaler(init_scale=1024))
    trainer = toy.trainer(settings | {"backend": backend}, max_epochs=2, plugins=plugins)
    trainer.fit(module, DataLoader(toy.data(21, dtype), 2))
    trainer.save_checkpoint("gpu.ckpt")
    return toy.weights(module)
