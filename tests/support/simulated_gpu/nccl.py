"""An ``nccl`` backend for ``torch.distributed`` that takes only what NCCL takes."""

import ctypes
import os
import threading
from contextlib import suppress
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist

from simulated_gpu import races, shim, streams
from simulated_gpu.races import Violation
from simulated_gpu.work import Work, any_abort

_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_UNUSED_TAG = 1 << 20


def _ignore(*args, **kwargs):
    pass


def _signature(name, tensors):
    return f"{name} of {[(each.dtype, each.numel()) for each in tensors]}"


class ProcessGroupNCCL(dist.ProcessGroup):
    """Both the group and its backend, which torch allows for backends written in Python."""

    class Options:
        """torch sets the attributes."""

    supports_splitting = False
    _device_types = (torch.device("cuda"),)
    _set_sequence_number_for_group = _set_group_name = _set_group_desc = _group_start = _group_end = shutdown = _ignore

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.timeout_seconds, self.aborted = options._timeout.total_seconds(), threading.Event()
        # torch reads these when it makes a group.
        self.has_watchdog = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        self.waits_block = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        self._name, self._store = options.group_name, store
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # gloo's destructor would wait for lost peers.

    @property
    def group_name(self):
        return self._name

    @cached_property
    def _cpu_backend(self):
        """The other half of a ``cpu:gloo,cuda:nccl`` group, which torch drops for a backend written in Python."""
        timeout = timedelta(seconds=self.timeout_seconds)
        return dist.ProcessGroupGloo(dist.PrefixStore("cpu", self._store), self.rank(), self.size(), timeout)

    def getBackendName(self):
        return "nccl"

    def _get_backend(self, device):
        return self

    def abort(self):
        self.aborted.set()
        for work in list(races.in_flight):
            work.is_aborted |= work.group is self and not work.has_ended.is_set()
        for peer in set(range(self.size())) - {self.rank()}:
            with suppress(RuntimeError):  # gloo closes its connections when a receive times out.
                self.gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        any_abort.set()

    def allreduce(self, tensors, opts=None):
        options = dist.AllreduceOptions()
        options.reduceOp = (opts or options).reduceOp

        def post(gloo, _, outputs):
            return gloo.allreduce(outputs, options)

        signature = _signature(f"all_reduce {options.reduceOp.op.name}", tensors)
        return self._collective("all_reduce", signature, tensors, tensors, post, opts)

    def broadcast(self, tensors, opts):
        options = dist.BroadcastOptions()
        options.rootRank = opts.rootRank

        def post(gloo, _, outputs):
            return gloo.broadcast(outputs, options)

        signature = _signature(f"broadcast from {opts.rootRank}", tensors)
        return self._collective("broadcast", signature, tensors, tensors, post, opts)

    def allgather(self, output_lists, tensors, opts=None):
        def post(gloo, inputs, outputs):
            return gloo.allgather([outputs], inputs)

        return self._collective("all_gather", _signature("all_gather", tensors), tensors, output_lists[0], post, opts)

    def all_gather_single(self, output, tensor, opts=None):
        def post(gloo, inputs, outputs):
            return gloo.allgather([list(outputs[0].view(self.size(), -1))], [inputs[0].view(-1)])

        return self._collective("all_gather", _signature("all_gather", [tensor]), [tensor], [output], post, opts)

    def reduce_scatter_single(self, output, tensor, opts=None):
        options = dist.AllreduceOptions()
        options.reduceOp = (opts or options).reduceOp

        def post(gloo, inputs, outputs):
            (summing := gloo.allreduce([total := inputs[0].clone()], options)).wait()
            outputs[0].view(-1).copy_(total.view(self.size(), -1)[self.rank()])
            return summing

        signature = _signature(f"reduce_scatter {options.reduceOp.op.name}", [tensor])
        return self._collective("reduce_scatter", signature, [tensor], [output], post, opts)

    def all_to_all_single(self, output, tensor, output_sizes, input_sizes, opts=None):
        def post(gloo, inputs, outputs):
            return gloo.alltoall_base(outputs[0], inputs[0], output_sizes, input_sizes, dist.AllToAllOptions())

        return self._collective("all_to_all", f"all_to_all of {tensor.dtype}", [tensor], [output], post, opts)

    def barrier(self, opts=None):
        work = self._collective("barrier", "barrier", [], [], lambda gloo, *_: gloo.barrier())
        work.wait()
        streams.current_stream().synchronize()
        return work

    def send(self, tensors, peer, tag):
        """NCCL ignores the tag."""
        work = self._work("send", f"send to {peer}", tensors, [])
        work.start_point_to_point(lambda gloo, inputs, _: gloo.send(inputs, peer, 0))
        return work

    def recv(self, tensors, peer, tag):
        work = self._work("recv", f"recv from {peer}", [], tensors)
        work.start_point_to_point(lambda gloo, _, outputs: gloo.recv(outputs, peer, 0))
        return work

    def _collective(self, name, signature, inputs, outputs, post, opts=None):
        if inputs and inputs[0].is_cpu and "gloo" in dist.get_backend(self):
            work = post(self._cpu_backend, inputs, outputs)
        else:
            work = self._work(name, signature, inputs, outputs)
            work.start_collective(post)
        if opts is None or opts.asyncOp:
            return work
        work.wait()
        return None

    def _work(self, name, signature, inputs, outputs):
        if self.aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        for tensor in (*inputs, *outputs):
            if tensor.is_cpu:
                raise RuntimeError("No backend type associated with device type cpu")
            if tensor.dtype not in _DTYPES or not tensor.is_contiguous():
                raise Violation(f"NCCL does not take a tensor of {tensor.dtype} with strides {tensor.stride()}")
            if self.bound_device_id not in (None, tensor.device):
                raise Violation(f"a tensor on {tensor.device} in a group that is bound to {self.bound_device_id}")
        if len(used := shim.used_devices()) > 1:
            raise Violation(f"this worker has allocated memory on several GPUs: {used}")
        return Work(self, name, signature, inputs, outputs)


def install():
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    dist.Logger.set_runtime_stats_and_log = _ignore  # torch's own DDP has no timer for CUDA in a CPU build.
