"""What the server that workers are forked from does once, so that no worker has to."""

import gc
import importlib
import sys
from pathlib import Path

import torch.distributed.pipelining
import torch.export._trace
import torch.profiler  # noqa: F401

for path in sorted(Path(__file__).parents[1].rglob("test_*.py")):
    sys.path.append(str(path.parent))
    importlib.import_module(path.stem)
gc.freeze()
