"""Lets gloo take GPU tensors, as it does in a CUDA build: in collectives, but not in sends and receives."""

import torch.distributed as dist

from simulated_gpu import counts, streams
from simulated_gpu.nested import map_nested, tensors_in
from simulated_gpu.races import Violation
from simulated_gpu.shim import on_host

_COLLECTIVES = (
    "allreduce",
    "broadcast",
    "allgather",
    "all_gather_single",
    "reduce_scatter_single",
    "all_to_all_single",
)


def _through_the_host(name):
    method = getattr(dist.ProcessGroup, name)

    def call(group, *args, **kwargs):
        if on_gpu := [each for each in tensors_in(args) if each.is_cuda]:
            if name not in _COLLECTIVES:
                raise Violation(f"gloo's {name} does not take GPU tensors")
            counts.note("host_waits", f"gloo's {name}")
            streams.access(name, on_gpu, ())
            args = map_nested(lambda each: on_host(each) if tensors_in(each) else each, args)
        return method(group, *args, **kwargs)

    return call


def install():
    for name in (*_COLLECTIVES, "send", "recv"):
        setattr(dist.ProcessGroup, name, _through_the_host(name))
