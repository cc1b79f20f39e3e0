"""Runs ``training_step`` on the batches that this worker takes over from lost ones, within the same Trainer batch.

The Trainer's counters, schedulers and batch hooks see only this worker's own batch.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_distrain.data.catch_up import CatchUp
from lightning_distrain.engine.engine import Engine
from lightning_distrain.frontends.lightning.patches.feed import TrainingFeed
from lightning_distrain.frontends.lightning.patches.names import module_beside, patch
from lightning_distrain.recovery.deferral import Deferral


class ExtraBatches:
    def __init__(self, trainer: Any, engine: Engine, deferral: Deferral, feed: TrainingFeed, undo: ExitStack) -> None:
        self._trainer, self._engine, self._deferral, self._feed = trainer, engine, deferral, feed
        self._loop = loop = trainer.fit_loop.epoch_loop
        self._takes_iterator = False
        deferral.is_inside_backward = trainer.lightning_module.automatic_optimization
        self._hooks_edit_batches = False
        self._before_hooks: list[tuple[int, int]] = []
        # No hook sees the batch before the user's `on_train_batch_start` does.
        patch(undo, trainer._logger_connector, "on_batch_start", self._note_batch)
        # Under manual optimization, the step is repeated for each extra batch.
        manual = loop.manual_optimization
        patch(undo, manual, "run", partial(self.run_whole_steps, manual.optim_step_progress))

    def after_first_hooks(self, batch: Any) -> None:
        """Record whether ``on_train_batch_start`` edited the batch. If so, it is run for the extra batches too."""
        self._hooks_edit_batches |= _versions(batch) != self._before_hooks

    def after_backward(self, backward: Callable[[Tensor], object]) -> None:
        """With automatic optimization, add the extra batches' gradients before the optimizer goes on."""
        catch_up, engine = self._catch_up, self._engine
        if catch_up is None or not self._deferral.is_inside_backward or not self._deferral.can_hold:
            return
        if not catch_up.owes:
            catch_up.end_window(begins=False)
            return
        with engine.data.weights.preserved():
            while catch_up.owes:
                engine.hold()
                catch_up.end_window(begins=True)
                backward(self._loop.automatic_optimization._training_step(self._arguments(catch_up)).closure_loss)
        catch_up.end_window(begins=False)

    @property
    def _catch_up(self) -> CatchUp | None:
        return None if self._feed.epoch is None else self._feed.epoch.catch_up

    def _note_batch(self, original: Callable[..., None], batch: Any, *rest: Any) -> None:
        self._before_hooks = _versions(batch) if self._trainer.training else []
        original(batch, *rest)

    def run_whole_steps(self, progress: Any, original: Callable[..., Any], *args: Any) -> Any:
        """Run the step. If extra batches cannot be added in its backward pass, rerun it for each, and count it once."""
        catch_up, deferral, self._takes_iterator = self._catch_up, self._deferral, "any" in args[-1]
        if catch_up is None or (deferral.is_inside_backward and deferral.can_hold):
            return original(*args)
        before = progress.state_dict()
        output = original(*args)
        with self._engine.data.weights.preserved():
            while True:
                deferral.bookkeeping.before_batch()
                is_last = self._loop._num_ready_batches_reached() and not self._engine.replica.steps_alone
                if not catch_up.is_running and (is_last or not deferral.can_hold):
                    catch_up.flush()
                if not catch_up.is_running:
                    return output
                progress.load_state_dict(before)
                original(*args[:-1], self._arguments(catch_up))

    def _arguments(self, catch_up: CatchUp) -> "OrderedDict[str, Any]":
        # A step that counts its own window by `batch_idx` passes through that window's indices again.
        index = self._loop.batch_idx - max(0, catch_up.padding - 1)
        if self._takes_iterator:
            return OrderedDict(any=self._batches(catch_up, index))
        trainer, batch = self._trainer, self._trainer.precision_plugin.convert_input(self._feed.draw())
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
        trainer._logger_connector.on_batch_start(batch)
        if self._hooks_edit_batches:
            hooks = module_beside(trainer, "trainer.call")
            with self._engine.comm.job.alone():
                hooks._call_callback_hooks(trainer, "on_train_batch_start", batch, index)
                hooks._call_lightning_module_hook(trainer, "on_train_batch_start", batch, index)
        arguments: OrderedDict[str, Any] = self._loop._build_kwargs(OrderedDict(), batch, index)
        return arguments

    def _batches(self, catch_up: CatchUp, index: int) -> Iterator[tuple[Any, int, int]]:
        while catch_up.is_running:
            yield self._feed.draw(), index, 0


def _versions(batch: Any) -> list[tuple[int, int]]:
    """Return what changes when one of the batch's tensors is replaced or written to."""
    tensors = (each for each in tree_leaves(batch) if isinstance(each, Tensor) and not each.is_inference())
    return [(id(each), each._version) for each in tensors]
