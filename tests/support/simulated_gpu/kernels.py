"""CUDA kernels for torch's operators. Each enforces CUDA's rules, and runs the CPU's kernel on the same bytes."""

from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from simulated_gpu import batch_norm, counts, downloads, generators, streams
from simulated_gpu.nested import map_nested, tensors_in
from simulated_gpu.shim import on_host

_METADATA_ONLY = {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_METADATA_ONLY |= {"resize_", "set_", "is_set_to"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKES_CPU_TENSORS = _INDEXING | {"copy_", "_fused_adam_", "_fused_adamw_"}
_BLOCKS_THE_HOST = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_linalg_eigh",
    "_linalg_svd",
}
_BLOCKS_THE_HOST |= {"_unique2", "unique_dim", "unique_consecutive", "cholesky_inverse"}
_CPU = torch._C.DispatchKey.CPU
_libraries = []


class Kernel:
    def __init__(self, operator):
        arguments = operator._schema.arguments
        self._operator, self._name = operator, operator._schema.name.removeprefix("aten::")
        self._compute = batch_norm.KERNELS.get(self._name, operator)
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags
        self._parameters = [each.name for each in arguments]
        self._outputs = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
        self._tensor_positions = {index for index, each in enumerate(arguments) if str(each.type) == "Tensor"}
        if torch._C._should_allow_numbers_as_tensors(self._name):
            self._tensor_positions.clear()

    def __call__(self, *args, **kwargs):
        if self._name in _METADATA_ONLY:
            return self._operator._op_dk(_CPU, *args, **kwargs)
        args = self._with_numbers_as_tensors(args)
        named = dict(zip(self._parameters, args, strict=False)) | kwargs
        tensors, written = tensors_in(list(named.values())), tensors_in([named.get(name) for name in self._outputs])
        self._check_devices(tensors, written, named.get("generator"))
        on_gpu, written = [each for each in tensors if each.is_cuda], [each for each in written if each.is_cuda]
        if wait := self._host_wait(named):
            counts.note_blocking_call(wait)
            streams.access(self._name, on_gpu, written)
            downloads.deliver()
        elif not on_gpu or any(each.numel() for each in on_gpu):
            for _ in range(_foreach_launches(args) if self._name.startswith("_foreach_") else 1):
                streams.launch(self._name, on_gpu, written)
        if self._name.startswith("_foreach_"):  # These kernels count their writes themselves.
            torch.autograd.graph.increment_version(written)
        is_background_copy = self._name == "copy_" and not wait and len(on_gpu) == 1
        if is_background_copy:
            downloads.deliver_into(named["src"] if written else named["self"])
        result = self._run(args, kwargs, tensors, written, on_gpu[0].device if on_gpu else kwargs["device"])
        if is_background_copy and result.is_pinned():
            downloads.hold_back(result)
        return result

    def _with_numbers_as_tensors(self, args):
        """Undo the dispatcher's turning of wrapped scalars into Python numbers."""
        args = list(args)
        for index in self._tensor_positions:
            if index < len(args) and isinstance(args[index], int | float):
                args[index] = torch.tensor(args[index], dtype=torch.result_type(tensors_in(args)[0], args[index]))
        return args

    def _check_devices(self, tensors, written, generator):
        devices = {each.device for each in tensors if each.is_cuda or each.dim()} | {each.device for each in written}
        if len(devices) > 1 and self._name not in _TAKES_CPU_TENSORS:
            found = " and ".join(sorted(map(str, devices)))
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self._operator} got {found}")
        if generator is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")

    def _host_wait(self, named):
        """Return a name for the wait, if this call blocks the host until the GPU has caught up."""
        if self._name == "copy_" and named["self"].is_cuda != named["src"].is_cuda and not named.get("non_blocking"):
            return "copy to the GPU" if named["self"].is_cuda else "copy to the CPU"
        if self._name == "index" and any(each.dtype == torch.bool for each in tensors_in(named["indices"])):
            return "index by a mask"
        if self._name in _INDEXING and any(each.is_cpu for each in tensors_in(named["indices"])):
            return "copy to the GPU"
        return self._name if self._name in _BLOCKS_THE_HOST else None

    def _run(self, args, kwargs, tensors, written, device):
        for tensor in () if self._name.startswith("_foreach_") else written:
            tensor.data_ptr()  # Clears a copy-on-write mark, as all but CUDA's foreach kernels do.
        aliases = {id(each): on_host(each) for each in tensors}
        originals = {id(aliases[id(each)]): each for each in tensors}

        def to_host(value):
            return torch.device("cpu") if isinstance(value, torch.device) else aliases.get(id(value), value)

        def to_device(value):
            if id(value) in originals:
                return originals[id(value)]
            return _copy_to(device, value) if isinstance(value, Tensor) else value

        drawing = generators.drawing_on(device) if self._is_random else nullcontext()
        with torch._C._AutoDispatchBelowADInplaceOrView(), drawing:
            result = self._compute(
                *map_nested(to_host, args), **{name: map_nested(to_host, each) for name, each in kwargs.items()}
            )
            for tensor in written:
                if _layout(alias := aliases[id(tensor)]) != _layout(tensor):  # The kernel has resized an output.
                    torch.ops.aten.set_.source_Tensor._op_dk(_CPU, tensor, _copy_to(device, alias))
            return map_nested(to_device, result)


def _foreach_launches(args):
    """CUDA batches lists only if each has one dtype, and their tensors match in shape and strides, without gaps."""
    lists = [each for each in args if isinstance(each, list | tuple) and each and isinstance(each[0], Tensor)]
    has_one_dtype = all(len({tensor.dtype for tensor in each}) == 1 for each in lists)
    dense_strides = [torch.empty_like(tensor, device="meta").stride() for tensor in lists[0]]
    are_alike = all(
        tensor.shape == first.shape and (tensor.stride() == strides or tensor.numel() <= 1)
        for each in lists
        for tensor, first, strides in zip(each, lists[0], dense_strides, strict=True)
    )
    return 1 if has_one_dtype and are_alike else len(lists[0])


def _layout(tensor):
    return tensor.const_data_ptr(), tensor.shape, tensor.stride()


def _copy_to(device, tensor):
    copy = torch.empty_like(tensor, device=device)
    on_host(copy).copy_(tensor)
    return copy


@cache
def _kernel(full_name):
    name, _, overload = full_name.partition(".")
    return Kernel(getattr(getattr(torch.ops.aten, name), overload or "default"))


def _call(full_name, /, *args, **kwargs):
    return _kernel(full_name)(*args, **kwargs)


def _needs_a_kernel(full_name):
    """Other operators are composed of these, as they are on a GPU."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{full_name}")
    if has_kernel("CUDA") or full_name == "_fused_sdp_choice":  # Without it, attention is composed of plain kernels.
        return False
    return has_kernel("CPU") or full_name.startswith("_foreach_") or full_name in ("copy_", *batch_norm.KERNELS)


def install():
    """Register the kernels. Each is set up at its first call, as a test uses few of them."""
    _libraries.append(library := torch._C._dispatch_library("IMPL", "aten", ""))
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified_name.partition("::")
        if namespace == "aten" and _needs_a_kernel(full_name):
            library.impl(full_name, "CUDA", partial(_call, full_name), False)
    library.impl("record_stream", "CUDA", lambda tensor, stream: None, False)
    Tensor.record_stream = lambda tensor, stream: None  # The built-in method takes only real streams.
