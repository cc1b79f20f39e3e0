"""Eight ``cuda`` devices and an ``nccl`` backend for a CPU-only torch, so that the GPU code runs without a GPU.

The values are real, as the CPU's kernels compute them. These rules of CUDA and NCCL are enforced:

- An operator's tensors and its generator are on one device.
- NCCL takes only contiguous GPU tensors of its own dtypes, and a worker allocates on one GPU only.
- All ranks are in the same collective, and a GPU runs one collective at a time.
- A collective's memory is neither used nor freed before the stream has waited for it.
- A non-blocking copy to pinned memory arrives only when the host has waited for it.
- A collective with a lost peer hangs until it is aborted, and then leaves garbage.

It shows nothing about speed, memory use, a GPU's rounding, or races between kernels on different streams.

The harness calls ``install`` in the workers of tests marked ``cuda`` or ``simulated_gpu``. There::

    with simulated_gpu.counting() as counts:
        step()
    assert len(counts.launches) < 100 and counts.host_waits == []

A kernel that torch does not dispatch, such as Triton's, calls ``launch`` and then works on ``on_host(tensor)``.
"""

from simulated_gpu import cuda_api, generators, gloo, kernels, nccl, shim, streams
from simulated_gpu.compiling import build, why_unavailable
from simulated_gpu.counts import Call, Counts, counting
from simulated_gpu.races import Violation
from simulated_gpu.shim import DEVICES, is_installed, on_host
from simulated_gpu.streams import launch
from simulated_gpu.work import stall_collectives

__all__ = [
    "DEVICES",
    "Call",
    "Counts",
    "Violation",
    "build",
    "counting",
    "install",
    "is_installed",
    "launch",
    "on_host",
    "stall_collectives",
    "why_unavailable",
]


def install():
    """Give this process the devices for good. It must not have run a backward pass yet."""
    for part in (shim, kernels, streams, generators, cuda_api, nccl, gloo):
        part.install()
