"""The quantiser for GPUs: three Triton kernels encode a whole batch, and one decodes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_distrain.compression.batch import Segment, Sources, to_device
from lightning_distrain.compression.kernels import gpu_programs
from lightning_distrain.compression.kernels.format import STEPS
from lightning_distrain.compression.kernels.table import TableBatch

ROW_TILE = {"height": 8, "width": 256}
COLUMN_TILE = {"height": 128, "width": 32}
BLOCK = {"length": 1024}
OPTIONS = {"enable_fp_fusion": False}
"""A fused multiply-add would round a decoded sum differently from the other kernels."""


class TritonBatch(TableBatch):
    def __init__(self, segments: Sequence[Segment], dtype: torch.dtype, device: torch.device, bits: int) -> None:
        super().__init__(segments, dtype, device, bits)
        rows, columns, _, code_bytes = zip(*self.matrices, strict=True)
        self._rows = sum(rows)
        self._row_tiles = self._tiles(rows, ROW_TILE["height"])
        self._column_tiles = self._tiles(columns, COLUMN_TILE["width"])
        self._blocks = self._tiles([count * 8 // bits for count in code_bytes], BLOCK["length"])

    def encode(
        self, message: Tensor, sources: Sources, earlier: Mapping[str, Tensor], residuals: Mapping[str, Tensor]
    ) -> None:
        table = to_device(self.table(message, sources, earlier, residuals), torch.int64, self.device)
        shared = table, message, torch.empty(self._rows, dtype=self.dtype, device=self.device)
        self._launch(gpu_programs.fit_rows, self._row_tiles, *shared, **ROW_TILE)
        self._launch(gpu_programs.fit_columns, self._column_tiles, *shared, step=STEPS[self.bits], **COLUMN_TILE)
        self._launch(gpu_programs.quantize, self._blocks, *shared, bits=self.bits, **BLOCK)

    def combine(self, messages: Tensor, shares: Tensor, sources: Sources, totals: Mapping[str, Tensor]) -> None:
        table = to_device(self.table(messages, sources, {}, totals), torch.int64, self.device)
        arguments = table, messages, messages.stride(0), len(messages), shares
        self._launch(gpu_programs.combine, self._blocks, *arguments, bits=self.bits, **BLOCK)

    def _tiles(self, lengths: Sequence[int], size: int) -> Tensor:
        """Return a row for each ``size`` positions of each segment, with the segment's index and the first position."""
        firsts = [np.arange(0, length, size) for length in lengths]
        segments = np.repeat(np.arange(len(firsts)), list(map(len, firsts)))
        return to_device(np.c_[segments, np.concatenate(firsts)], torch.int64, self.device)

    def _launch(self, kernel: Any, tiles: Tensor, *arguments: object, **constants: float) -> None:
        # Triton launches on the current device, and a worker's model may be on another.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            kernel[len(tiles),](tiles, *arguments, **constants, **OPTIONS)
