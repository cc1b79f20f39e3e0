"""Half precision that neither overflows nor underflows."""

from typing import ClassVar

import torch
from torch import Tensor

from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.workspace import block_length, scratch

_SCALE_BYTES = 8
_LARGEST_VALUE = 2.0**15


class _Half(Packed):
    """The payload is a scale (float64), then the entries divided by it. Sums are taken in full precision."""

    dtype: ClassVar[torch.dtype]

    def payload_bytes(self, shape: torch.Size) -> int:
        return _SCALE_BYTES + shape.numel() * self.dtype.itemsize

    def pack(self, tensor: Tensor, payload: Tensor, subtract: bool) -> None:
        flat = tensor.view(-1)
        least, most = torch.aminmax(flat)
        scale = torch.maximum(-least, most).div_(_LARGEST_VALUE).clamp_min_(torch.finfo(flat.dtype).tiny)
        payload[:_SCALE_BYTES].view(torch.float64).copy_(scale)
        inverse, length = scale.reciprocal(), block_length(flat)
        for block, values in zip(flat.split(length), self._values(payload).split(length), strict=True):
            work = scratch("block", block.numel(), flat)
            values.copy_(torch.mul(block, inverse, out=work))
            if subtract:
                block.addcmul_(work.copy_(values), scale, value=-1)

    def unpack(self, payload: Tensor, total: Tensor, alpha: float, add: bool) -> None:
        flat = total.view(-1)
        scale, length = (payload[:_SCALE_BYTES].view(torch.float64) * alpha).to(flat.dtype), block_length(flat)
        for block, values in zip(flat.split(length), self._values(payload).split(length), strict=True):
            if add:
                block.addcmul_(scratch("block", block.numel(), flat).copy_(values), scale)
            else:
                block.copy_(values).mul_(scale)

    def _values(self, payload: Tensor) -> Tensor:
        return payload[_SCALE_BYTES:].view(self.dtype)


class Float16Compressor(_Half):
    name, dtype = "fp16", torch.float16


class BFloat16Compressor(_Half):
    name, dtype = "bf16", torch.bfloat16
