"""An optimizer's step: hold it or take it, clip, scale the rate, and commit."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_distrain import foreach
from lightning_distrain.averaging.consistency import DRIFT_CHECK_INTERVAL, broadcast_tensors, check_drift
from lightning_distrain.averaging.norms import each_norm, sums_are_finite
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.config import DistributedConfig, rate_multiplier
from lightning_distrain.errors import CommunicationError, ConfigurationError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.gradients.registry import inner_optimizers, parameters_of
from lightning_distrain.gradients.skipping import BufferSnapshot, SkipCounter
from lightning_distrain.log import log


class LocalSteps(Protocol):
    """What an optimizer's step needs to know of ``LocalSGD``."""

    @property
    def counts_skipped_steps(self) -> bool: ...

    def rate_scale(self, group: GradientGroup) -> float: ...

    def rule_state(self, group: GradientGroup) -> dict[str, Any] | None: ...

    def after_step(self, group: GradientGroup, applied: bool) -> None: ...


class _StepRefused(Exception):
    """Aborts ``optimizer.step`` from inside its closure, before the step has changed anything."""


class OptimizerStep:
    """Replaces ``optimizer.step``. It scales ``lr`` only in the step, so schedulers and checkpoints never see that."""

    def __init__(
        self,
        group: GradientGroup,
        config: DistributedConfig,
        comm: Communicator,
        average: Callable[[GradientGroup], None],
        snapshot: BufferSnapshot,
    ) -> None:
        assert group.optimizer is not None
        self.group = group
        self.optimizer: Optimizer = group.optimizer
        self.skipped = 0
        self.skips = SkipCounter(lambda: self._subgroup.is_whole_job)
        self.did_update = False
        self.clipping: str | None = None
        """A description of how the user's loop last clipped the gradient, which the workers compare."""
        self.applied_rate: float | None = None
        """The learning rate of the first parameter group in the last update."""
        self.tuned: dict[str, Any] | None = None
        """What ``auto_tune`` has chosen, for checkpoints."""
        self._config, self._comm, self._average = config, comm, average
        self._own_rates: list[tuple[dict[str, Any], Any]] = []
        self._reached, self._snapshot = False, snapshot
        self._norms: list[float] | None = None
        """The gradients' norms, if ``ensure_averaged`` has read them from the GPU."""
        self.local: LocalSteps | None = None
        self.on_update: Callable[[GradientGroup], None] = lambda _: None
        """Called after each update, while the optimizer still has its gradients and the applied rates."""
        self.count_replicas: Callable[[], int] = lambda: comm.place.data_size
        """Returns the number of workers that ``lr_scaling`` multiplies by."""

    @property
    def updates(self) -> int:
        return self.group.averager.updates

    @updates.setter
    def updates(self, count: int) -> None:
        self.group.averager.updates = count

    @property
    def multiplier(self) -> float:
        """The factor on the learning rate in the next update."""
        warmup = min(1.0, (self.updates + 1) / max(1, self._config.warmup_steps))
        local = 1.0 if self.local is None else self.local.rate_scale(self.group)
        return rate_multiplier(self._config, self.count_replicas()) * warmup * local

    @property
    def _subgroup(self) -> Communicator:
        """The workers that share this step's gradient."""
        return self.group.averager.comm

    @contextmanager
    def applied_rates(self) -> Iterator[None]:
        self._multiply_rates()
        try:
            yield
        finally:
            self._restore_rates()

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        self._reached = True
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # Or a scheduler warns after a held step.
        if not self.group.is_due:
            return self.hold(closure)
        if closure is None and not self._average_and_clip():
            return self._skip()

        losses = []

        def evaluate() -> Any:
            assert closure is not None
            self._restore_rates()  # The closure may set the rate itself.
            losses.append(closure())
            if not self._average_and_clip() and len(losses) == 1:
                raise _StepRefused
            self._multiply_rates()
            return self._mean_loss(losses[-1]) if isinstance(self.optimizer, LBFGS) else losses[-1]

        if closure is not None:
            args, kwargs = ((evaluate, *args[1:]), kwargs) if args else (args, kwargs | {"closure": evaluate})
        try:
            with self.applied_rates():
                result = original(*args, **kwargs)
                self.applied_rate = self.group.rates()[0]
                self.on_update(self.group)
        except _StepRefused:
            self._skip()
            return losses[0]
        self._commit()
        return result

    def step_through(self, step: Callable[[], Any], closure: Callable[[], Any] | None, has_scaler: bool) -> Any:
        """Run the step of a precision plugin or a ``GradScaler``, which on overflow never calls the optimizer's."""
        if not self.group.is_due:
            return self.hold(closure)
        if closure is None and has_scaler:
            self.ensure_averaged()
            if not self.group.is_due:
                return self.hold()
            if not self.gradients():
                return self._skip()  # The scaler would raise.
        self._reached = False
        result = step()
        if not self._reached:
            self._skip()
        return result

    def hold(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.group.hold()
        self.group.micro_batch += not self.group.is_deferred
        self.group.steps += 1
        self.did_update = False
        return loss

    def ensure_averaged(self) -> None:
        """Average the gradients now if this worker skipped backward, or ran it only under ``no_sync``."""
        self._norms = None
        self.group.note_user_edits(self._has_values)
        if not self.group.is_averaged:
            self._norms = None
            self._average(self.group)

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in parameters_of(self.optimizer) if parameter.grad is not None]

    @torch.no_grad()
    def _average_and_clip(self) -> bool:
        """Average and clip the gradient, and return whether to apply it. The whole subgroup gets the same answer."""
        self.ensure_averaged()
        if self.group.is_deferred:
            return False
        if self.group.borrowed and (self.group.micro_batches > 1 or self.group.averager.compresses):
            raise ConfigurationError(
                f"{self.group.borrowed[0]} is stepped by two optimizers, so its residual or accumulated gradient has "
                "no one step to go with. Give it to one, or do without compression and accumulation.",
                on_all_workers=True,
            )
        gradients = self.gradients()
        if (had_pass := self.group.had_pass) is not None:
            self.group.had_pass = self._norms = None
            self._comm.job.retry_on_reconfigure(lambda: self._follow_edits(had_pass, gradients))
        return self._clip(gradients)

    def _clip(self, gradients: list[Tensor]) -> bool:
        if not gradients:
            return False
        if not all(grad.is_cpu for grad in gradients):
            norm = math.hypot(*self._read_norms(gradients))
        elif self._config.max_grad_norm is None and not any(grad.is_sparse for grad in gradients):
            # On the CPU a sum takes half the time of a norm. Uncompressed gradients are views of a few buckets.
            wholes = {id(whole := grad if grad._base is None else grad._base): whole for grad in gradients}
            return sums_are_finite(wholes.values()) or sums_are_finite(gradients)
        else:
            norm = float(torch.nn.utils.get_total_norm(list(map(values_for_norm, gradients))))
        if not math.isfinite(norm):
            return False
        if (limit := self._config.max_grad_norm) is not None:
            # A fused optimizer removes the loss scale itself, inside its step.
            scale = getattr(self.optimizer, "grad_scale", None)
            coefficient = limit / (norm / (1.0 if scale is None else float(scale)) + 1e-6)
            for batch in foreach.batches(dict(enumerate(gradients))) if coefficient < 1 else ():
                torch._foreach_mul_([gradients[index] for index in batch], coefficient)
        return True

    def _has_values(self, edited: list[Tensor]) -> bool:
        """Return whether the norms show that some of these gradients are not zero. That takes no wait of its own."""
        gradients, wanted = self.gradients(), {id(grad) for grad in edited if not grad.is_cpu}
        positions = [index for index, grad in enumerate(gradients) if id(grad) in wanted]
        return any(self._read_norms(gradients)[index] for index in positions)

    def _read_norms(self, gradients: list[Tensor]) -> list[float]:
        """Return the gradients' norms. This is the step's one wait for the GPU."""
        if self._norms is None:
            try:
                self._norms = self._comm.to_host(each_norm(gradients)).tolist()
            except CommunicationError:
                self._snapshot.restore(only_if_spoilt=False)  # An aborted broadcast leaves garbage in the buffers.
                raise
        return self._norms

    def _follow_edits(self, had_pass: bool, gradients: list[Tensor]) -> None:
        """Broadcast gradients that the loop has edited, as by clipping, to the workers that skipped backward."""
        label = "the step after a skipped backward pass"
        edits = self._subgroup.all_gather_object(label, self.group.local.is_changed() if had_pass else None)
        source = next((rank for rank, is_edited in enumerate(edits) if is_edited is not None), 0)
        if edits[source]:
            values = [grad._values() if grad.is_sparse else grad for grad in gradients]
            broadcast_tensors(self._subgroup, label, values, source)

    def _commit(self) -> None:
        self.group.close_window(applied=True)
        self.updates += 1
        self.did_update = True
        self.skips.reset()
        self._snapshot.end_step()
        if self.updates == 1 or self.updates % DRIFT_CHECK_INTERVAL == 0:
            self._comm.job.retry_on_reconfigure(self._check_replicas)
        if self.local is not None:
            self.local.after_step(self.group, applied=True)

    def _check_replicas(self) -> None:
        _check_same_clipping(self._subgroup, self.clipping)
        check_drift(self._subgroup, self.group.parameters, self.updates)

    def _skip(self) -> None:
        if self.group.is_deferred:
            self.hold()
            return
        self.group.close_window(applied=False)
        self._snapshot.restore(only_if_spoilt=not self.gradients())
        self._snapshot.end_step()
        if self.gradients():
            self.skipped += 1
            self.skips.note(self.group.loss_scale, self._cause_of_skip())
            if self._subgroup.rank == 0 and (self.skipped <= 10 or self.skipped % 100 == 0):
                who = "All workers skip" if self._subgroup.is_whole_job else f"Worker {self._comm.rank} skips"
                log.warning(
                    f"{who} a step of {type(self.optimizer).__name__} after {self.updates} update(s): "
                    f"the gradient is not finite ({self.skipped} skipped so far)."
                )
        self.did_update = self.local is not None and self.local.counts_skipped_steps
        self.updates += self.did_update
        if self.local is not None:
            self.local.after_step(self.group, applied=False)

    def _cause_of_skip(self) -> str:
        gradients = ((name, each.grad) for name, each in self.group.parameters.items() if each.grad is not None)
        name = next((name for name, grad in gradients if not values_for_norm(grad).isfinite().all()), "the model")
        return f"the gradient of {name} is not finite"

    def _multiply_rates(self) -> None:
        if (multiplier := self.multiplier) != 1:
            optimizers = (self.optimizer, *inner_optimizers(self.optimizer))
            groups = {id(group): group for each in optimizers for group in each.param_groups}
            self._own_rates = [(group, group["lr"]) for group in groups.values()]
            for group, rate in self._own_rates:
                group["lr"] = rate * multiplier

    def _restore_rates(self) -> None:
        for group, rate in self._own_rates:
            group["lr"] = rate
        self._own_rates = []

    def _mean_loss(self, loss: Tensor | None) -> Tensor:
        """Return the workers' weighted mean loss, so that LBFGS runs its closure equally often on all of them."""
        weight = 0.0 if loss is None else self.group.weight
        own = weight, float(loss.detach()) if loss is not None and weight else 0.0
        pairs = self._comm.job.retry_on_reconfigure(
            lambda: self._subgroup.all_gather_object("the mean of the loss", own)
        )
        total = sum(weight for weight, _ in pairs)
        return torch.tensor(sum(weight * value for weight, value in pairs) / (total or 1.0), dtype=torch.float64)

    def check_optimizer(self) -> None:
        config, name = self._config, type(self.optimizer).__name__
        changes_rate = config.lr_scaling != "none" or config.warmup_steps or config.local_steps.inner_lr_scale
        if changes_rate and None in self.group.rates():
            raise ConfigurationError(
                f"lr_scaling, warmup_steps and inner_lr_scale multiply a parameter group's 'lr', but {name} has none.",
                on_all_workers=True,
            )
        accumulates = (config.gradient_accumulation_steps or 1) > 1
        if isinstance(self.optimizer, LBFGS) and (self.group.averager.compresses or accumulates):
            raise ConfigurationError(
                "LBFGS needs the exact gradient each time that it runs its closure, "
                "so it does not work with compression or gradient accumulation.",
                on_all_workers=True,
            )


def values_for_norm(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    return values if values.itemsize >= 4 else values.float()


def _check_same_clipping(comm: Communicator, clipping: str | None) -> None:
    """Raise if the workers clip differently. Ignore one that has not clipped yet, as after a batch without a loss."""
    if comm.world_size == 1:
        return
    by_rank = zip(comm.ranks, comm.all_gather_object("the comparison of clipping", clipping), strict=True)
    ranks = {text: rank for rank, text in reversed(list(by_rank)) if text is not None}
    if len(ranks) > 1:
        places = ", and ".join(f"worker {rank} has {text}" for text, rank in reversed(ranks.items()))
        raise ConfigurationError(f"The workers' clipping differs: {places}.", on_all_workers=True)
