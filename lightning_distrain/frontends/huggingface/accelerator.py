"""The ``Accelerator`` of a hand-written loop."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import CheckpointError
from lightning_distrain.frontends.huggingface import checkpoints
from lightning_distrain.frontends.huggingface.base_accelerator import BaseAccelerator
from lightning_distrain.frontends.huggingface.loader import PreparedLoader
from lightning_distrain.frontends.huggingface.loop_position import LoopPosition
from lightning_distrain.frontends.huggingface.training_loader import TrainingLoader
from lightning_distrain.frontends.huggingface.wrappers import PreparedScheduler


class DistrainAccelerator(BaseAccelerator):
    step: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_anew()
        self._saves_together = True
        self.register_save_state_pre_hook(self._save_our_file)
        self.register_load_state_pre_hook(self._note_folder)

    def restore(self, state: dict[str, Any]) -> bool:
        """Fill ``state`` in place, keep it for joiners and checkpoints, and return whether it was filled.

        It is for the loop's counters. What has been prepared or registered for checkpointing is added to it.
        """
        return self._position.restore(state, self._stateful_objects())

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        loader = super().prepare_data_loader(data_loader, device_placement)
        if loader is not data_loader:
            self._set_up_for_training(loader)
            self._loaders.append(loader.training)
        return loader

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if scheduler in self._schedulers:
            return scheduler
        stock = super().prepare_scheduler(scheduler)
        self._schedulers[-1] = PreparedScheduler(stock, self._training_engine().data.plan.workers)
        return self._schedulers[-1]

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        if self._training_engine().comm.job.is_detached:
            return torch.zeros((), device=self.device)
        return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def wait_for_everyone(self) -> None:
        """Wait for all workers. Under local steps their mean weights are then in the model, so that it can be saved."""
        if self._engine is not None and self.sync_gradients:
            self._engine.replica.swap_in_averaged()
        super().wait_for_everyone()

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Save as Accelerate does. If all workers call it, the checkpoint also gets our file."""
        engine = self._training_engine()
        if engine.comm.job.is_detached:
            return output_dir
        may_be_alone = (
            self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process
        )
        self._saves_together = checkpoints.all_come(engine, "save_state", may_be_alone)
        if self._saves_together:
            engine.replica.swap_in_averaged()
        return super().save_state(output_dir, *args, **kwargs)

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        engine = self._training_engine()
        if not engine.comm.job.has_state:
            return  # A joiner gets later state from the others, and its host may not have the folder.
        super().load_state(input_dir, *args, **kwargs)
        if (saved := checkpoints.load(engine, self._loaded_folder)) is None:
            return
        if len(saved["loaders"]) != len(self._loaders):
            raise CheckpointError(
                f"The checkpoint has {len(saved['loaders'])} loaders, but {len(self._loaders)} have been prepared.",
                on_all_workers=True,
            )
        for loader, place in zip(self._loaders, saved["loaders"], strict=True):
            loader.load_as_accelerate_does(place, self.use_stateful_dataloader)

    def free_memory(self, *objects: Any) -> Any:
        if self._engine is not None:
            self._engine.close()
        self._start_anew()
        return super().free_memory(*objects)

    def _start_anew(self) -> None:
        self._loaders: list[TrainingLoader] = []
        self._position = LoopPosition(engine := self._new_engine())
        engine.data.accumulation = self.gradient_accumulation_steps

    def _training_engine(self) -> Engine:
        assert self._engine is not None
        return self._engine

    def _stateful_objects(self) -> dict[str, Any]:
        schedulers = {f"scheduler {index}": each.scheduler for index, each in enumerate(self._schedulers)}
        return schedulers | {f"registered object {index}": each for index, each in enumerate(self._custom_objects)}

    def _batches_of(self, loader: PreparedLoader) -> Iterator[Any]:
        modules = self._training_engine().replica.modules
        if not torch.is_grad_enabled() or not any(each.training for each in modules) or not self._optimizers:
            yield from super()._batches_of(loader)
            return
        self._set_evaluation(None)  # The script may have looked at a batch, and kept the iterator.
        loader.training.skipped = loader.skipped
        self.gradient_state._add_dataloader(loader)
        try:
            for batch in self._position.batches(loader.training, self._stateful_objects()):
                # Outside `accumulate`, nothing else would undo what a step that was held has set.
                if self.step % self.gradient_accumulation_steps == 0:
                    self.gradient_state._set_sync_gradients(True)
                yield self._placed(batch, loader)
        finally:
            self.gradient_state._remove_dataloader(loader)
            if self._training_engine().comm.job.is_detached:
                self.step = 0  # A joiner's first real batch begins a step.

    def _save_our_file(self, models: list[nn.Module], weights: list[Any], folder: str | os.PathLike[str]) -> None:
        if self._saves_together:
            on_each_host = self.project_configuration.save_on_each_node
            checkpoints.save(self._training_engine(), self._loaders, Path(folder), on_each_host)
        else:
            checkpoints.save_alone(self._training_engine(), Path(folder))

    def _note_folder(self, models: list[nn.Module], folder: str | os.PathLike[str]) -> None:
        self._loaded_folder = Path(folder)
