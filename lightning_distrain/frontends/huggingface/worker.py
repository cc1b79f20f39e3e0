"""Joins the job where Accelerate would make a process group, and keeps Accelerate's state in line with that job."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType, patch_environment

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends import process
from lightning_distrain.frontends.huggingface import options
from lightning_distrain.frontends.plain.executor import connect
from lightning_distrain.patching import Patches

# Accelerate would make a process group of its own if it saw a launcher's variables.
_NO_LAUNCHER = {"LOCAL_RANK": -1} | dict.fromkeys(
    ["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"], 1
)
_patches = Patches()


class Worker:
    """This process's part in the job. The one that was made last answers for Accelerate's process-wide state."""

    _has_taken_over = False

    def __init__(self, config: DistributedConfig) -> None:
        options.check_config(config)
        if PartialState._shared_state and not Worker._has_taken_over:
            raise ConfigurationError(
                "Accelerate has been set up already. Call with_distrain before the script makes its "
                "TrainingArguments, Accelerator or PartialState."
            )
        self.config = config
        self.listeners: list[weakref.WeakMethod[Callable[[], None]]] = []
        """Callbacks for when this worker's rank or the number of workers has changed."""
        self._comm: Communicator | None = None
        Worker._has_taken_over = True
        _patches.add(PartialState, "__init__", self._set_up_state)
        _patches.add(PartialState, "wait_for_everyone", lambda *_: self.comm.barrier("wait_for_everyone"))
        _patches.add(PartialState, "destroy_process_group", _destroy_other_group)
        _patches.add(Accelerator, "__init__", _refuse_stock_accelerator)

    @property
    def comm(self) -> Communicator:
        """The job's communicator. The first use joins the job, or starts its workers."""
        if self._comm is None:
            self._comm = connect(self.config, on_all_gpus=True)
            process.prepare(self._comm, self.config)
            self._comm.job.placement_listeners.append(weakref.WeakMethod(self.show_place))
        return self._comm

    def show_place(self) -> None:
        """Write this worker's device, rank and number of workers to Accelerate's state."""
        comm, job = self.comm, self.comm.job
        rank, size = job.shown
        kind = DistributedType.MULTI_CPU if comm.device.type == "cpu" else DistributedType.MULTI_GPU
        place = {
            "device": comm.device,
            "backend": comm.backend,
            "distributed_type": DistributedType.NO if job.founding.is_alone else kind,
            "num_processes": size,
            # A joiner must not write files before it has the others' state.
            "process_index": rank or (size - 1 if job.is_detached else 0),
            "local_process_index": 0 if job.speaks_for_host and job.has_state else job.founding.local_rank or 1,
        }
        for state in (PartialState._shared_state, AcceleratorState._shared_state):
            if state:
                state.update(place)
        for listener in filter(None, [each() for each in self.listeners]):
            listener()

    def _set_up_state(self, original: Callable[..., None], state: PartialState, cpu: bool = False, **_: Any) -> None:
        if PartialState._shared_state:
            original(state, cpu)
            return
        if cpu and self._comm is None and self.config.backend == "auto":
            self.config = replace(self.config, backend="cpu")
        if cpu and self.comm.device.type != "cpu":
            raise ConfigurationError("Hugging Face is told to use the CPU, but with_distrain's settings select GPUs.")
        is_on_cpu = self.comm.device.type == "cpu"
        with patch_environment(**_NO_LAUNCHER):
            original(state, is_on_cpu)
        self.show_place()


def _destroy_other_group(original: Callable[..., None], state: PartialState, group: Any = None) -> None:
    """Leave the default group to the job, which ends it together with its own."""
    if group is not None:
        original(state, group)


def _refuse_stock_accelerator(
    original: Callable[..., None], accelerator: Accelerator, *args: Any, **kwargs: Any
) -> None:
    if not hasattr(accelerator, "_worker"):
        raise ConfigurationError(
            "The script has called with_distrain, but this Trainer or Accelerator is not of the class that it "
            "returned, so none of its settings would apply. Write `Trainer = with_distrain(Trainer, ...)`.",
            on_all_workers=True,
        )
    original(accelerator, *args, **kwargs)
