"""The quantiser for CPUs. Numba compiles its loops, which read each tensor twice to encode and write it once."""

import inspect
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from torch import Tensor

from lightning_distrain.compression.batch import Sources
from lightning_distrain.compression.kernels import cpu_loops, format, table
from lightning_distrain.compression.kernels.format import STEPS
from lightning_distrain.compression.kernels.table import COLUMNS, ENTRIES, ROWS, TableBatch
from lightning_distrain.log import log

_ENTRIES_FOR_A_THREAD = 1 << 19
_PADDING = 32  # The most codes that fill up a payload's last word.


class NumbaBatch(TableBatch):
    def encode(
        self, message: Tensor, sources: Sources, earlier: Mapping[str, Tensor], residuals: Mapping[str, Tensor]
    ) -> None:
        loop = partial(compiled(cpu_loops.encode, self.dtype), message.data_ptr(), self.bits, STEPS[self.bits])
        self._run(loop, self.table(message, sources, earlier, residuals))

    def combine(self, messages: Tensor, shares: Tensor, sources: Sources, totals: Mapping[str, Tensor]) -> None:
        factors = shares.to(self.dtype).view(len(messages) + 1).numpy()
        loop = partial(
            compiled(cpu_loops.combine, self.dtype), messages.data_ptr(), messages.stride(0), self.bits, factors
        )
        self._run(loop, self.table(messages, sources, {}, totals))

    def _run(self, loop: Callable[..., Any], rows: np.ndarray) -> None:
        """Run ``loop`` on the table's rows, which are shared out among as many threads as torch has."""

        def run(part: np.ndarray) -> None:
            longest = int(part[:, [ROWS, COLUMNS]].max())
            vectors = np.zeros(
                (cpu_loops.VECTORS, longest + _PADDING), np.float32 if self.dtype.itemsize == 4 else np.float64
            )
            loop(np.ascontiguousarray(part), vectors, np.empty(cpu_loops.BLOCK_ROWS * longest + _PADDING, np.uint8))

        threads = min(torch.get_num_threads(), len(rows), rows[:, ENTRIES].sum() // _ENTRIES_FOR_A_THREAD)
        if threads <= 1:
            run(rows)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, [rows[first::threads] for first in range(threads)]))


@cache
def compiled(loop: Callable[..., None], dtype: torch.dtype) -> Callable[..., None]:
    """Return the loop for one dtype. Compiling takes seconds, so Numba keeps the result on the disk if it can."""
    # Workers that fill one cache entry at once can load each other's code. So each variant gets its own entry.
    processor = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    variant = dtype, processor, numba.__version__, *map(inspect.getsource, (cpu_loops, format, table))
    renamed = FunctionType(loop.__code__, loop.__globals__)
    renamed.__qualname__ += f"_{zlib.crc32(repr(variant).encode()):08x}"
    signature = cpu_loops.SIGNATURES[loop].format(real=f"float{8 * dtype.itemsize}")
    build = partial(numba.njit, signature, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    try:
        return build(cache=True)(renamed)
    except Exception as error:  # The cache may be read-only, full or damaged. Any other error comes again.
        log.info(f"Numba's cache cannot be used ({error!r}). NUMBA_CACHE_DIR can name another folder.")
        return build()(renamed)
