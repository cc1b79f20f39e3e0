"""Prints what importing the package changes in the process, and what is left once ``pytorch_lightning`` is imported."""

import json
import os
import signal
import sys
import threading
import warnings

import hydra  # noqa: F401
import lightning  # noqa: F401
import torch


def state():
    modules = [each for name, each in list(sys.modules.items()) if name.startswith(("lightning.", "torchmetrics"))]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    owners = [sys, torch, torch.distributed, torch.distributed.ProcessGroup, *modules, *classes]
    functions = {(owner, name): each for owner in owners for name, each in vars(owner).items() if callable(each)}
    return functions | {
        "variables": dict(os.environ),
        "signals": [signal.getsignal(each) for each in signal.valid_signals()],
        "threads": threading.enumerate(),
        "import hooks": [each for each in sys.meta_path if "distrain" in type(each).__module__],
        "warning filters": list(warnings.filters),
        "random state": torch.get_rng_state().tolist(),
    }


before = state()
__import__("lightning_distrain")
after = state()
__import__("pytorch_lightning")
changed = [str(key) for key, each in before.items() if after[key] is not each and after[key] != each]
print(json.dumps([changed, state()["import hooks"]]))
