"""The subclass of ``transformers.Trainer`` that ``with_distrain`` puts beneath the user's class."""

import sys
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import transformers.trainer
from accelerate import PartialState
from accelerate.utils import DistributedType
from transformers import Trainer, TrainerState
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils.versions import require_version

from lightning_distrain.data.loader import is_indexed
from lightning_distrain.frontends.huggingface import checkpoints, options
from lightning_distrain.frontends.huggingface.loader import PreparedLoader
from lightning_distrain.frontends.huggingface.trainer_accelerator import TrainerAccelerator
from lightning_distrain.frontends.huggingface.trainer_evaluation import EvaluatedBatches
from lightning_distrain.frontends.huggingface.trainer_run import TrainerRun
from lightning_distrain.frontends.huggingface.trainer_state import running_totals
from lightning_distrain.frontends.huggingface.worker import Worker
from lightning_distrain.patching import replace_method, replaced

require_version("transformers>=5.27", "with_distrain uses methods that older Trainers lack.")


class DistrainTrainer(Trainer):
    current_flos: float
    _worker: Worker
    _run: TrainerRun | None = None

    def create_accelerator_and_postprocess(self) -> None:
        options.check_training_arguments(self.args, self._worker.config)
        with replaced(transformers.trainer, Accelerator=partial(TrainerAccelerator, self._worker)):
            super().create_accelerator_and_postprocess()
        self.args._n_gpu = min(self.args.n_gpu, 1)  # Or a lone worker would add nn.DataParallel.
        self._worker.listeners.append(weakref.WeakMethod(self._follow_rank))
        self._worker.show_place()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            undo.callback(self._end_run)
            self._run = run = TrainerRun(self, undo)
            run.checkpoint = self._checkpoint_to_resume(resume_from_checkpoint)
            try:
                output = super().train(run.checkpoint and str(run.checkpoint), *args, **kwargs)
            except BaseException as error:
                run.engine.comm.job.note_failure(error)  # While the state for a last checkpoint is still there.
                raise
        return output._replace(training_loss=output.metrics["train_loss"])

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Allow any number of epochs in a resumed run, so that it ends at ``max_steps``.

        Trainer derives the epoch from the step, which goes wrong if the checkpoint is from other workers.
        """
        epochs, *rest = super().set_initial_training_values(args, dataloader)
        if self._run is None or self._run.checkpoint is None or not is_indexed(dataloader.source):
            return epochs, *rest
        self._run.epochs = epochs
        return sys.maxsize, *rest

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        assert self._run is not None
        self._run.steps.loader = dataloader.skipping(num_batches)
        return self._run.steps.loader

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loader: PreparedLoader = self.accelerator.prepare_data_loader(dataloader)
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        step, preprocess = self.prediction_step, self.preprocess_logits_for_metrics

        def predict(batch: Any) -> tuple[Any, Any, Any]:
            with replaced(self.args, average_tokens_across_devices=False):
                loss, logits, labels = step(self.model, batch, loss_only, ignore_keys=ignore_keys)
            # Before they are sent, as a language model's logits are large.
            return loss, logits if preprocess is None or logits is None else preprocess(logits, labels), labels

        batches = EvaluatedBatches(self, loader, predict)
        with ExitStack() as undo:
            undo.callback(replace_method(self, "prediction_step", lambda *_, **__: batches.results))
            undo.enter_context(replaced(self, preprocess_logits_for_metrics=None))
            return super().evaluation_loop(batches, description, prediction_loss_only, ignore_keys, metric_key_prefix)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if (run := self._run) is not None and not run.engine.replica.is_closed:
            engine, is_checkpoint = run.engine, _internal_call and output_dir is not None
            if is_checkpoint or (
                engine.replica.steps_alone and checkpoints.all_come(engine, "save_model", self.args.should_save)
            ):
                engine.replica.swap_in_averaged()
            if is_checkpoint and not self.args.save_only_model:
                checkpoints.save(
                    engine, [run.steps.loader.training], Path(output_dir or ""), self.args.save_on_each_node
                )
        super().save_model(output_dir, _internal_call)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Other calls, such as a script's own, may come from one worker alone.
        is_last = "train_loss" in logs and "train_runtime" in logs
        if (run := self._run) is not None and (is_last or (self.control.should_log and "loss" in logs)):
            totals = running_totals(self)
            means = run.logs.combined(logs | totals, run.steps.losses)
            for name in totals.keys() & means.keys():
                setattr(self, name, means.pop(name))
            logs.update(means)
            if is_last:
                run.finish()
        super().log(logs, start_time)

    def store_flos(self) -> None:
        self.current_flos = sum(self._worker.comm.all_gather_object("the count of operations", self.current_flos))
        super().store_flos()

    def _checkpoint_to_resume(self, wanted: Any) -> Path | None:
        """Return the checkpoint that the script names, unless this worker gets later state from elsewhere."""
        assert self._run is not None
        loop, job = self._run.engine.loop, self._run.engine.comm.job
        if not wanted or not job.has_state:
            return None
        found = get_last_checkpoint(self.args.output_dir) if wanted is True else wanted
        if loop is not None and (saved_steps := loop.steps_to_resume()) is not None:
            own = -1 if found is None else _steps_of(Path(found))
            if saved_steps >= min(self._worker.comm.all_gather_object("the search for a checkpoint", own)):
                return None
            loop.forgo_resume()
        if found is None:
            raise ValueError(f"resume_from_checkpoint=True finds no checkpoint in {self.args.output_dir}.")
        return Path(found)

    def _follow_rank(self) -> None:
        # Trainer calls torch.distributed itself if its arguments say that it is distributed. Those calls have no
        # deadline and would not outlive a worker, so the arguments get a copy of the state that says otherwise.
        self.args.distributed_state = state = object.__new__(PartialState)
        vars(state).update(vars(PartialState()), distributed_type=DistributedType.NO)
        if hasattr(self, "state"):
            self.state.is_world_process_zero = self.is_world_process_zero()
            self.state.is_local_process_zero = self.is_local_process_zero()
        if self._run is not None:
            self._run.follow_rank()

    def _end_run(self) -> None:
        self._run, self.model_wrapped = None, self.model


def _steps_of(checkpoint: Path) -> int:
    return int(TrainerState.load_from_json(checkpoint / transformers.trainer.TRAINER_STATE_NAME).global_step)
