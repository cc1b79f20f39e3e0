"""What the server that workers are forked from does once, so that no worker has to."""

import gc
import importlib
import sys
from pathlib import Path

import torch.distributed.pipelining
import torch.export._trace
import torch.profiler

from lightning_distrain.compression import default_compressor

for path in sorted(Path(__file__).parents[1].rglob("test_*.py")):
    sys.path.append(str(path.parent))
    importlib.import_module(path.stem)
for dtype in (torch.float32, torch.float64):  # Loads Numba's kernels.
    default_compressor().decode(default_compressor().encode(one := torch.ones(1, dtype=dtype)), one)
gc.freeze()
