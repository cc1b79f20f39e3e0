"""What the server that workers are forked from does once, so that no worker has to."""

import gc
import importlib
from pathlib import Path

import torch.distributed.pipelining
import torch.export._trace
import torch.profiler  # noqa: F401

for path in sorted(Path(__file__).parent.glob("test_*.py")):
    importlib.import_module(path.stem)
gc.freeze()
