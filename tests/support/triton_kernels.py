"""Ways to run the Triton kernels without a GPU. Each changes its process for good, so it is for workers."""

import numpy as np
import simulated_gpu
import torch
from simulated_gpu import on_host

from lightning_distrain.compression.kernels.cpu import NumbaBatch


def interpret():
    """Run the kernels in Triton's interpreter, on CPU tensors or on those of the simulated GPU."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def run(kernel, *args, **kwargs):
        if simulated_gpu.is_installed():
            simulated_gpu.launch(kernel.fn.__name__, [each for each in args if isinstance(each, torch.Tensor)])
            args = [on_host(each) if isinstance(each, torch.Tensor) else each for each in args]
        with np.errstate(all="ignore"):
            return InterpretedFunction(kernel.fn).run(*args, **kwargs)

    # TRITON_INTERPRET must be set before Triton is imported, and torch has imported it already.
    helpers = {}
    JITFunction.run = run
    JITFunction.__call__ = lambda self, *a, **k: helpers.setdefault(self.fn, InterpretedFunction(self.fn))(*a, **k)


def count_only():
    """Count the launches on the simulated GPU, but have the CPU's kernels compute, as the interpreter is slow."""
    from triton.runtime.jit import JITFunction

    from lightning_distrain.compression.kernels.gpu import TritonBatch

    def to_host(value):
        if isinstance(value, dict):
            return {name: to_host(each) for name, each in value.items()}
        return (on_host(value[0]), value[1]) if isinstance(value, tuple) else on_host(value)

    def computed_on_host(name):
        method = getattr(TritonBatch, name)

        def call(self, *args):
            method(self, *args)
            getattr(NumbaBatch(self.segments, self.dtype, torch.device("cpu"), self.bits), name)(*map(to_host, args))

        setattr(TritonBatch, name, call)

    JITFunction.run = lambda kernel, *_, **__: simulated_gpu.launch(kernel.fn.__name__)
    computed_on_host("encode")
    computed_on_host("combine")
