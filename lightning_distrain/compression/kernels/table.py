"""The table that tells a compiled kernel where each segment's tensors and payload are."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_distrain.compression.batch import Segment, Sources
from lightning_distrain.compression.kernels.format import QuantizeBatch

# The table's columns. The first three are addresses, or 0 for no tensor, and the factor is the bits of a float64.
SOURCE, EARLIER, TARGET, FACTOR, ROWS, COLUMNS, ENTRIES, CODES, SCALES, FIRST_ROW = range(WIDTH := 10)


class TableBatch(QuantizeBatch):
    """Gives the tensors to its kernels by address, so that they need not be gathered first."""

    def __init__(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device, bits: int) -> None:
        super().__init__(segments, dtype, device, bits)
        rows, columns, entries, code_bytes = np.array(self.matrices).T
        offsets = np.array([segment.offset for segment in self.segments])
        self._table = np.zeros((len(self.segments), WIDTH), np.int64)
        self._table[:, ROWS:] = np.c_[rows, columns, entries, offsets, offsets + code_bytes, rows.cumsum() - rows]
        self._names = [segment.name for segment in self.segments]
        self._spans = [(segment.start, segment.start + segment.shape.numel()) for segment in self.segments]
        self._message_bytes = max(offsets + [matrix.payload_bytes for matrix in self.matrices])

    def table(
        self, message: Tensor, sources: Sources, earlier: Mapping[str, Tensor], targets: Mapping[str, Tensor]
    ) -> np.ndarray:
        if message.shape[-1] < self._message_bytes or message.stride(-1) != 1 or message.device != self.device:
            raise ValueError(f"The message must have {self._message_bytes} consecutive bytes on {self.device}.")
        tensors, factors = zip(*(sources.get(name, (None, 0.0)) for name in self._names), strict=True)
        table = self._table.copy()
        table[:, FACTOR] = np.array(factors, np.float64).view(np.int64)
        table[:, SOURCE] = self._addresses(tensors)
        table[:, EARLIER] = self._addresses(list(map(earlier.get, self._names))) if earlier else 0
        table[:, TARGET] = self._addresses(list(map(targets.get, self._names)))
        return table

    def _addresses(self, tensors: Sequence[Tensor | None]) -> list[int]:
        """Return the segments' addresses. The kernels check no bounds, so the tensors are checked here."""
        dtype, device, size, addresses = self.dtype, self.device, self.dtype.itemsize, []
        for tensor, (start, stop) in zip(tensors, self._spans, strict=True):
            if tensor is None:
                addresses.append(0)
                continue
            fits = tensor.dtype is dtype and tensor.is_contiguous() and tensor.numel() >= stop
            # A subclass that only wraps other tensors has the address 0.
            if not (fits and tensor.device == device and (address := tensor.data_ptr())):
                raise ValueError(f"The quantiser needs {stop} or more consecutive entries of {dtype} on {device}.")
            addresses.append(address + start * size)
        return addresses
