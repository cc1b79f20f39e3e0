"""The command that runs this program again, as another worker."""

import os
import subprocess
import sys
import traceback
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

# LightningCLI's parser imports a class_path while it is in the config file's folder.
_IS_PARSING = any(frame.f_globals.get("__package__") == "jsonargparse" for frame, _ in traceback.walk_stack(None))
_DIRECTORY_AT_IMPORT = None if _IS_PARSING else os.getcwd()
_HYDRA_FLAGS_WITH_VALUE = ("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd")
_HYDRA_SWEEP_KEYS = ("hydra.mode", "hydra.run.dir", "hydra.output_subdir", "hydra.sweep", "hydra.launcher")


def has_prompt() -> bool:
    """Return whether this is a notebook or a prompt, where Lightning's ``devices="auto"`` means one GPU."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def is_interactive() -> bool:
    """Return whether there is no script to run again, as in a notebook, a prompt, ``python -c`` or standard input."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return has_prompt() or script is None or script.startswith("<")


def hydra_job() -> tuple[str, object] | None:
    """Return what identifies the running Hydra job, so that each job of a sweep gets workers of its own."""
    if not HydraConfig.initialized():
        return None
    hydra = HydraConfig.get()
    return hydra.runtime.output_dir, _sweep_identity()


def is_hydra_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode is RunMode.MULTIRUN


def sweep_number() -> str:
    """Return the number of the running job in a Hydra sweep, or an empty string outside a sweep."""
    job: Any = HydraConfig.get().job if HydraConfig.initialized() else {}
    return str(job["num"]) if "num" in job else ""


def worker_command() -> tuple[list[str], str]:
    """Return the command that starts another worker, and the directory to run it in."""
    main = sys.modules["__main__"]
    spec = getattr(main, "__spec__", None)
    program = ["-m", spec.name] if spec is not None and spec.name != "__main__" else [str(main.__file__)]
    python = [sys.executable, *subprocess._args_from_interpreter_flags(), *program]  # type: ignore[attr-defined]
    if hydra_job() is None:
        return [*python, *sys.argv[1:]], _first_directory(str(main.__file__))
    return [*python, *_hydra_arguments()], HydraConfig.get().runtime.cwd


def quote_for_hydra(text: str) -> str:
    """Quote ``text`` as the value of a Hydra override, whatever characters it has."""
    return '"' + text.replace("${", "\\${").replace('"', '\\"') + '"'


def _first_directory(script: str) -> str:
    """Return the directory that the script started in and may have left. Python puts it before a relative path."""
    typed = os.sep + sys.argv[0]
    if not os.path.isabs(sys.argv[0]) and script.endswith(typed):
        return script.removesuffix(typed) or os.sep
    return _DIRECTORY_AT_IMPORT or os.getcwd()


def _hydra_arguments() -> list[str]:
    """Return arguments that run only the current Hydra job, in its folder. The original ones would replay a sweep."""
    hydra = HydraConfig.get()
    flags = []
    for argument, following in zip(sys.argv[1:], [*sys.argv[2:], ""], strict=False):
        if argument in _HYDRA_FLAGS_WITH_VALUE:
            flags += [argument, following]
        elif argument.partition("=")[0] in _HYDRA_FLAGS_WITH_VALUE:
            flags.append(argument)
    kept = [entry for entry in hydra.overrides.hydra if not entry.lstrip("+~").startswith(_HYDRA_SWEEP_KEYS)]
    folder = [f"hydra.run.dir={quote_for_hydra(hydra.runtime.output_dir)}", "hydra.output_subdir=null"]
    return [*flags, *hydra.overrides.task, *kept, *_sweep_identity(), *folder, "hydra.mode=RUN"]


def _sweep_identity() -> list[str]:
    job: Any = HydraConfig.get().job
    return [f"hydra.job.{key}={job[key]}" for key in ("num", "id") if key in job]
