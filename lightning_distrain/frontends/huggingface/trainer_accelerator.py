"""The ``Accelerator`` that a Trainer makes for itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate import Accelerator
from torch import nn

from lightning_distrain.frontends.huggingface.base_accelerator import BaseAccelerator
from lightning_distrain.frontends.huggingface.worker import Worker


class TrainerAccelerator(BaseAccelerator):
    _gathers_results = _is_one_process = False

    def __init__(self, worker: Worker, **kwargs: Any) -> None:
        self._worker = worker
        super().__init__(**kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        """Do nothing, as ``TrainerSteps`` knows which batch is a step's last, and Trainer does not."""
        return nullcontext()

    @contextmanager
    def as_one_process(self, loader: Any) -> Iterator[None]:
        """Have gathers return their input, apart from what is beyond the end of ``loader``."""
        self._is_one_process = True
        self.gradient_state._add_dataloader(loader)
        try:
            yield
        finally:
            self._is_one_process = False
            self.gradient_state._remove_dataloader(loader)

    def gather(self, tensor: Any) -> Any:
        return tensor if self._is_one_process else super().gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if not self._is_one_process:
            return super().gather_for_metrics(input_data, use_gather_object)
        return input_data if use_gather_object else Accelerator.gather_for_metrics(self, input_data)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._is_one_process else super().pad_across_processes(tensor, *args, **kwargs)
