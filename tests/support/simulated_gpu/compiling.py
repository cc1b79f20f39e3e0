"""Compiles ``shim.cpp`` on first use."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

import torch

TORCH_VERSION = "2.13.0"
"""The simulation reaches into torch's internals, so it is written for one version."""
_SOURCE = Path(__file__).with_name("shim.cpp")
_CACHE = Path(__file__).with_name(".cache")


def why_unavailable():
    """Return why a GPU cannot be simulated here, or None if it can."""
    if torch.__version__.partition("+")[0] != TORCH_VERSION or torch.backends.cuda.is_built():
        return f"the simulated GPU needs the CPU build of torch {TORCH_VERSION}, and this is {torch.__version__}"
    if shutil.which("g++") is None:
        return "the simulated GPU needs g++"
    return None


def build():
    """Return the path of the compiled shim. Of several processes, one compiles it and the others wait."""
    key = hashlib.sha256(_SOURCE.read_bytes() + torch.version.git_version.encode()).hexdigest()[:16]
    library = _CACHE / f"shim-{key}.so"
    if not library.exists():
        _CACHE.mkdir(exist_ok=True)
        with open(_CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(unfinished := library.with_suffix(".part"))
                unfinished.rename(library)
    return library


def _compile(output):
    root = Path(torch.__file__).parent
    against_torch = [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", output, *against_torch], check=True)
