"""``DistrainStrategy``: the adapter for ``Trainer``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_distrain.checkpoint import schema
from lightning_distrain.checkpoint.compiled_keys import with_keys_of
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig
from lightning_distrain.engine.split_engine import engine_for
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.frontends import metrics
from lightning_distrain.frontends.lightning import checkpoints, reuse
from lightning_distrain.frontends.lightning.common import Keywords, StrategyCore
from lightning_distrain.frontends.lightning.patches import evaluation, forked, names, trainer_settings
from lightning_distrain.frontends.lightning.patches.fit import Fit
from lightning_distrain.frontends.lightning.patches.logged import Logging
from lightning_distrain.frontends.lightning.patches.loops import extend_loops
from lightning_distrain.frontends.lightning.patches.required import check_lightning
from lightning_distrain.frontends.lightning.patches.split import adapt_to_split
from lightning_distrain.gradients import saved_state
from lightning_distrain.launch import current_job
from lightning_distrain.model_parallel.splitting import parts_of, pipeline_of, split

_NO_CHECKPOINT = "no checkpoint"


@reuse.follows_latest
class DistrainStrategy(StrategyCore, ParallelStrategy):
    """The strategy for data-parallel training with ``Trainer``, also registered as ``"distrain"``.

    In a script every worker returns from ``fit``, and without ``min_workers`` the process that was started is worker 0
    of its host. In a notebook the workers are forks, and the notebook gets back the weights and results of worker 0.

    One object may be passed to several Trainers. Each later one gets a new strategy with the same settings, and the
    object's own members, such as ``get_metrics``, are those of the latest ``fit``.

    Args:
        config: A ``DistributedConfig`` or a mapping of its fields. None means the defaults.
        **settings: Fields of ``DistributedConfig``, which override ``config``. One for a group, such as
            ``local_steps``, replaces the whole group.

    Raises:
        ValueError: If a setting is invalid, or later if it contradicts the ``Trainer`` or the launcher.
        RuntimeError: During a run, if a collective or a checkpoint fails, or if the workers' models differ.

    Example:
        .. code-block:: python

            strategy = DistrainStrategy(gradient_compression=True, lr_scaling="sqrt", warmup_steps=20)
            trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=3)
            trainer.fit(model, dataloader)
    """

    strategy_name = "distrain"
    is_distributed = True
    _trainer: Any
    _fit: Fit | None
    _saving_to: Path | None
    _undo: ExitStack

    def __init__(self, config: DistributedConfig | Mapping[str, Any] | None = None, **settings: Keywords) -> None:
        self._configure(config, settings)

    def _outside_a_job(self) -> dict[str, Any]:
        return super()._outside_a_job() | {
            "_trainer": None,
            "_fit": None,
            "_saving_to": None,
            "_reading": None,
            "_undo": ExitStack(),
            "_lightning_optimizers": [],
            "_in_forked_predict": False,
            "_is_model_ready": False,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        names.set_optimizers(self, self._optimizers)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self._place.data_size, "rank": self._place.data_rank}

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Set the optimizers, and update the engine if a callback replaces them during ``fit``."""
        names.set_optimizers(self, optimizers)
        if self._fit is None or not self._fit.running:
            return
        engine, wanted = self._fit.engine, list(map(names.unwrap_optimizer, optimizers))
        for optimizer in [known for known in engine.replica.optimizer_steps if known not in wanted]:
            engine.remove_optimizer(optimizer)
        for optimizer in wanted:
            if isinstance(optimizer, LBFGS) and self._trainer.accumulate_grad_batches > 1:
                raise ConfigurationError("LBFGS does not work with gradient accumulation.", on_all_workers=True)
            if optimizer not in engine.replica.optimizer_steps:
                engine.add_optimizer(optimizer)

    def setup_environment(self) -> None:
        reset_seed()
        comm, trainer = self._connect(self._trainer.loggers), self._trainer
        self._undo.close()
        logging = Logging(trainer, comm, self._collectives, self._undo)
        self._reading = evaluation.adapt(trainer, comm, logging, self._in_forked_predict, self._undo)
        self._undo.callback(delattr, self, "_reading")
        self._is_model_ready, self._resumed = False, _NO_CHECKPOINT
        if self._splits:
            adapt_to_split(trainer, comm, self._undo)
        if comm.job.members is not None or comm.job.is_detached or self._placement.spans_hosts:
            names.wrap_saving(trainer, self._save)
        if trainer.state.fn == "fit":
            # With automatic optimization, Lightning counts the accumulation windows itself.
            micro_batches = 1 if trainer.lightning_module.automatic_optimization else None
            self._engine = engine_for(self.config, comm, micro_batches, is_hand_written=False)
            self._engine.ownership.may_give_up = False
            self._engine.replica.scaler = getattr(self.precision_plugin, "scaler", None)
            self._observe(self._engine, lambda: trainer.loggers)
            # A backward pass outside training_step, as for a saliency map in a callback, is not averaged.
            self._engine.data.weights.is_in_step = False
            self._undo.callback(self._engine.close)
            self._engine.require_same("Trainer's settings", trainer_settings.shared(trainer))
            self._fit = Fit(trainer, self._engine, logging, self._undo)
            extend_loops(trainer, self._undo)

    def setup(self, trainer: Trainer) -> None:
        assert self._comm is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        if not self._comm.job.is_detached:
            schema.check_same_checkpoint(self._comm, self._resumed)
        self._prepare_model()
        metrics.route_metrics(self.model, self._comm, self._undo)
        if fitting:
            self._training_engine().replica.add_module(self.model)
            self.setup_optimizers(trainer)
        else:
            evaluation.share_model(self._comm, self.model)
        self.setup_precision_plugin()
        if fitting:
            names.optimizers_to_device(self.optimizers, self.root_device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        self.optimizers, self.lr_scheduler_configs = names.make_optimizers(trainer.lightning_module)

    def model_to_device(self) -> None:
        assert self.model is not None
        if self._splits and self._comm is not None:
            split(self.model, self._comm, self.config.model_parallel)
        else:
            self.model.to(self.root_device)

    def pipeline_loss(self, inputs: Any, targets: Any) -> Tensor:
        """Return ``model_parallel.loss`` of the pipelined model on this batch, for ``training_step`` to return.

        A tuple, list or mapping of ``inputs`` is unpacked into the model's arguments. It raises ``ValueError`` if the
        model is not a pipeline.
        """
        return pipeline_of([self._trainer.lightning_module] if self._trainer else []).loss(inputs, targets)

    def on_train_start(self) -> None:
        assert self._fit is not None
        self._fit.start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Prepare the step. Lightning calls this after the user's ``on_train_batch_start`` hooks."""
        assert self._fit is not None
        self._fit.before_step(batch)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(self._train, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(partial(self._evaluate, super().validation_step), *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(partial(self._evaluate, super().test_step), *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(partial(self._evaluate, super().predict_step), *args, **kwargs)

    def _run_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a step. A split model gathers its shards around it."""
        parts = parts_of(self._trainer.lightning_module) if self._splits else None
        return step(*args, **kwargs) if parts is None else parts.run(partial(step, *args, **kwargs), args[:1])

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._reading.step():
            return step(*args, **kwargs)

    def _train(self, *args: Any, **kwargs: Any) -> Any:
        assert self._fit is not None
        module, engine = self._trainer.lightning_module, self._fit.engine
        with ExitStack() as during:
            during.enter_context(engine.data.random.step())
            if self._fit.steps.is_passed_over:
                return self._fit.steps.no_loss()
            engine.prepare_for_training()
            if self.is_stand_in_batch:
                during.enter_context(metrics.metrics_unchanged(module))
            if engine.replica.is_asynchronous:
                # No other worker runs this step, so its logged values are not reduced.
                during.enter_context(self._collectives.alone())
            engine.data.weights.is_in_step = True
            try:
                output = super().training_step(*args, **kwargs)
            finally:
                engine.data.weights.is_in_step = False
        engine.data.weights.note_loss(output.get("loss") if isinstance(output, Mapping) else output)
        return self._fit.steps.no_loss() if output is None and module.automatic_optimization else output

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._fit is not None
        fit, module, precision = self._fit, self._trainer.lightning_module, self.precision_plugin
        # Lightning has divided the loss by the window's length, also in a window that the epoch's end cuts short.
        gain = self._trainer.accumulate_grad_batches if module.automatic_optimization else 1

        def run(loss: Tensor) -> Tensor:
            has_loss, fit.steps.has_no_loss = not fit.steps.has_no_loss, False
            if not has_loss:
                fit.engine.backward(lambda: None, has_loss=False)
                return loss
            if not module.automatic_optimization:
                fit.engine.data.weights.note_loss(loss)
            loss = precision.pre_backward(loss, module)
            fit.engine.backward(partial(precision.backward, loss, module, optimizer, *args, **kwargs), gain)
            return loss

        has_no_loss, closure_loss = fit.steps.has_no_loss, run(closure_loss)
        if fit.steps.extra_batches is not None:
            fit.steps.extra_batches.after_backward(run)
        fit.steps.has_no_loss = has_no_loss
        return closure_loss if has_no_loss else precision.post_backward(closure_loss, module)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        engine, module = self._training_engine(), self._trainer.lightning_module
        with engine.no_sync(module):
            yield
        if module.automatic_optimization:
            engine.hold()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        engine, module = self._training_engine(), model or self._trainer.lightning_module
        update = engine.replica.optimizer_steps[optimizer]

        def averaged_closure() -> Any:
            loss = closure()
            update.ensure_averaged()
            # None keeps Lightning's scaler from a step without gradients, on which it would raise.
            return loss if update.gradients() else None

        step = partial(
            self.precision_plugin.optimizer_step, optimizer, model=module, closure=averaged_closure, **kwargs
        )
        return engine.scaled_step(optimizer, step, closure)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._collectives.reduce(tensor, group, reduce_op)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._fit is not None and self._usable_comm() is not None:
            self._fit.before_checkpoint()
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = names.unwrap_optimizer(optimizer)
        saved: dict[str, Any] = super().optimizer_state(optimizer)
        if self._engine is None or optimizer not in self._engine.replica.optimizer_steps:
            return saved
        if self._usable_comm() is None:
            return saved | {schema.KEY: saved_state.replicated_state(self._engine.replica.optimizer_steps[optimizer])}
        return self._engine.states.with_ours(optimizer, saved, self._saving_to)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        comm = self._usable_comm()
        if self._fit is not None and comm is not None and "optimizer_states" in checkpoint:
            checkpoint[schema.KEY] = self._fit.engine.saved_state.own_entry()
        is_written = self._write(checkpoint, filepath, storage_options, comm)
        if self._fit is not None:
            if is_written and comm is not None:
                self._fit.state.keep_copies(filepath, checkpoint)
            self._fit.after_checkpoint(is_written)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        parts = ("state_dict", "optimizer_states") if self._splits else None
        checkpoint: dict[str, Any] = checkpoints.read(checkpoint_path, self.checkpoint_io, weights_only, parts)
        self._resumed = schema.describe_checkpoint(checkpoint)
        self._find_worker_files(checkpoint_path, checkpoint.get("optimizer_states", ()))
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._splits:
            self._prepare_model()  # So that only this worker's part is read.
        # In place, because the WeightAveraging callback loads both entries itself afterwards.
        for key in {"state_dict", "current_model_state"} & checkpoint.keys():
            cast(dict[str, Any], checkpoint)[key] = with_keys_of(self._trainer.lightning_module, checkpoint[key])
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._fit is not None and self._fit.running:
            self._fit.load(checkpoint)

    def teardown(self) -> None:
        self._undo.close()
        if not self._splits:
            return super().teardown()
        # Lightning's teardown would move the model to the CPU, but the parts must stay on their mesh's devices.
        for owner in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            owner.teardown()

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Run ``Trainer.save_checkpoint`` with its path known to ``optimizer_state``, and again if a worker is lost."""
        assert self._comm is not None
        self._saving_to = self._on_this_host(filepath)
        try:
            self._comm.job.retry_on_reconfigure(lambda: save(filepath, *args, **kwargs))
        finally:
            self._saving_to = None

    def _prepare_model(self) -> None:
        if self._is_model_ready:
            return
        self._is_model_ready = True
        if self._trainer.state.fn == "fit":
            names.apply_layer_sync(self, self._undo)
        assert self.model is not None
        self.model = self.precision_plugin.convert_module(self.model)
        self.model_to_device()

    def _usable_comm(self) -> Communicator | None:
        """Return the communicator, or None after an exception, so that a callback saves without waiting for others."""
        stopped_together = self._fit is not None and self._fit.stopping.has_stopped_together
        alone = self._trainer is not None and self._trainer.interrupted and not stopped_together
        return None if alone else super()._usable_comm()

    def _launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer: Trainer = kwargs.pop("trainer")
        check_lightning(names.package_of(trainer))
        self._trainer = trainer
        reuse.note_run(self, trains=trainer.state.fn == "fit")
        if trainer.state.fn == "fit":
            trainer_settings.check(trainer, self.config)
        work = partial(function, *args, **kwargs)
        if not self._forks:
            try:
                current_job.start_job(self._placement, self.config)
            except SystemExit:
                # This process only supervised, and has nothing to save on an exception.
                self._trainer.callbacks = []
                raise
            return self._run_here(work)

        def work_and_report() -> forked.Outcome:
            self._in_forked_predict = trainer.state.fn == "predict"
            result = work()
            assert self._comm is not None
            return forked.outcome_of(trainer, result, self._comm, self._reports_to_notebook)

        outcomes = self._run_forked(work_and_report)
        self._figures = outcomes[0].state["figures"] or self._figures
        return forked.take_over(trainer, outcomes[:: self._placement.world_size // self._place.data_size])
