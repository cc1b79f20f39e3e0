"""The part of an ``Accelerator`` that Trainer and hand-written loops share: preparing objects, and backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_distrain.data.loader import batch_size_of_loader, resized
from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends import process
from lightning_distrain.frontends.huggingface import options
from lightning_distrain.frontends.huggingface.collectives import Collectives
from lightning_distrain.frontends.huggingface.evaluation import EvaluationPass
from lightning_distrain.frontends.huggingface.loader import PreparedLoader
from lightning_distrain.frontends.huggingface.training_loader import TrainingLoader
from lightning_distrain.frontends.huggingface.wrappers import PreparedModel, PreparedOptimizer
from lightning_distrain.frontends.plain.data_parallel import set_up_optimizer
from lightning_distrain.frontends.shared import FrontEnd


class BaseAccelerator(Collectives, FrontEnd):
    _engine: Engine | None = None
    _gain = 1.0
    """The factor by which Trainer has divided the loss."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options.check_no_other_engine(kwargs)
        super().__init__(*args, **kwargs)
        options.check_accelerator(self)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        # In this mode Accelerate places, casts and compiles the model, but does not add torch's wrapper.
        model = super().prepare_model(_unwrapped(model), device_placement, evaluation_mode=True)
        if evaluation_mode or not any(each.requires_grad for each in model.parameters()):
            return model
        return PreparedModel(model, self._training_engine())

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if optimizer in self._optimizers:
            return optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        set_up_optimizer(engine := self._training_engine(), optimizer, self.scaler)
        self._optimizers.append(PreparedOptimizer(optimizer, engine))
        return self._optimizers[-1]

    def prepare_data_loader(self, data_loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        if self.split_batches:
            size, workers = batch_size_of_loader(data_loader), self._worker.comm.job.founding.world_size
            if size is None or size % workers:
                raise ConfigurationError(
                    f"split_batches needs a batch_size that is a multiple of the {workers} workers, got {size}.",
                    on_all_workers=True,
                )
            data_loader = resized(data_loader, size // workers)
        loader = PreparedLoader(data_loader, self)
        loader.moves_batches = self.device_placement if device_placement is None else device_placement
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, PreparedLoader):
            return dataloader.skipping(num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(_unwrapped(model), *args, **kwargs)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        engine, run = self._training_engine(), super().backward
        if engine.comm.job.is_detached:
            return
        if self._evaluation is not None:
            raise ConfigurationError(
                "This pass over a loader began with the model in eval() mode, so it is an evaluation, but the loop "
                "trains in it. Call model.train() before the loop.",
                on_all_workers=True,
            )
        engine.data.weights.note_loss(loss)
        engine.data.weights.note_step_end()  # Accelerate's own division of the loss is no normalisation.
        engine.backward(lambda: run(loss, **kwargs), self._gain)

    def _new_engine(self) -> Engine:
        self._engine = engine = Engine(self._worker.config, self._worker.comm)
        process.check_progress_at_end(engine)
        if self._wants_profile:
            engine.observer.enable_profiling()
        return engine

    def _set_up_for_training(self, loader: PreparedLoader) -> None:
        """Give the loader what its training passes need. Every worker must call it."""
        seed = self.dataloader_config.data_seed
        order_seed = (torch.initial_seed() if seed is None else seed) if self.use_seedable_sampler else None
        loader._dataloader = TrainingLoader(loader.source, self._training_engine(), order_seed)

    def _batches_of(self, loader: PreparedLoader) -> Iterator[Any]:
        with self._evaluating(loader) as evaluation:
            yield from (self._placed(batch, loader) for batch in evaluation)

    @contextmanager
    def _evaluating(self, loader: PreparedLoader) -> Iterator[EvaluationPass]:
        """Begin an evaluation, with the workers' mean weights in the model. Every worker must call it."""
        if (engine := self._engine) is not None and not engine.replica.is_closed:
            engine.observer.pause()
            engine.replica.swap_in_averaged()
            engine.data.is_evaluating = True
        earlier = self._evaluation
        self._evaluation = own = EvaluationPass(loader.source, self._worker.comm, loader.skipped)
        try:
            yield own
        finally:
            if self._evaluation is own:
                self._set_evaluation(earlier)

    def _set_evaluation(self, evaluation: EvaluationPass | None) -> None:
        self._evaluation = evaluation
        if self._engine is not None:
            self._engine.data.is_evaluating = evaluation is not None

    def _placed(self, batch: Any, loader: PreparedLoader) -> Any:
        return send_to_device(batch, self.device, self.non_blocking) if loader.moves_batches else batch

    def _is_training_on_stand_in(self) -> bool:
        return self.is_stand_in_batch


def _unwrapped(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, PreparedModel) else model
