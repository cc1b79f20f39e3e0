"""``GradientGroup``: one optimizer's parameters, and the state of their gradients in a backward pass."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_distrain.averaging.averager import Averager, Exchange, Report
from lightning_distrain.averaging.norms import total_norm
from lightning_distrain.comm.instruments import SAMPLING_STEPS
from lightning_distrain.compression import working_dtype
from lightning_distrain.errors import CheckpointError, ReplicaError
from lightning_distrain.gradients.accumulation import LocalGradients


@dataclass(frozen=True)
class Pass:
    """The weight and the scales of one backward pass."""

    weight: float | None
    """The batch's weight, or None if this worker has no pass and only joins the others' exchange."""
    loss_scale: float = 1.0
    gain: float = 1.0
    """The factor that undoes a division of the loss."""

    @property
    def factor(self) -> float:
        """The factor that turns the pass's gradient into its term of the weighted sum."""
        return (self.weight or 0.0) * self.gain / self.loss_scale


class GradientGroup:
    """One optimizer's parameters, accumulation window and residuals. One more group has those of no optimizer."""

    def __init__(self, averager: Averager, optimizer: Optimizer | None, micro_batches: int = 1) -> None:
        self.averager = averager
        self.optimizer = optimizer
        self.parameters: dict[str, Tensor] = {}
        self.borrowed: list[str] = []
        """The names of the optimizer's parameters that belong to a later optimizer's group."""
        self.local = LocalGradients(averager.feedback)
        self.micro_batches = micro_batches
        self.micro_batch = 0
        self.is_deferred = False
        """Whether the step waits for a lost worker's batches."""
        self.is_averaged = False
        """Whether ``.grad`` is what a step may apply."""
        self.steps = 0
        """The number of calls of ``step``, which the workers compare."""
        self.had_pass: bool | None = None
        """Whether this worker ran a backward pass for the last exchange. None unless only some workers did."""
        self.active: dict[str, Tensor] = {}
        self.exchange: Exchange | None = None
        self._pass = Pass(None)
        self.weight = 0.0
        self.dense_bytes = 0
        """The size of the dense gradients that the last pass averaged."""
        self.norms: tuple[Tensor, Tensor] | None = None
        """The norms of a recent gradient before and after averaging."""

    @property
    def is_due(self) -> bool:
        return self.micro_batch + 1 >= self.micro_batches and not self.is_deferred

    @property
    def loss_scale(self) -> float:
        """The ``GradScaler``'s scale in the last backward pass."""
        return self._pass.loss_scale

    @property
    def _adopts_edits(self) -> bool:
        # Edits inside a window that we count are ignored, as the loop also clips each micro-batch there.
        return self.micro_batches == 1 and not self.is_deferred

    def note_user_edits(self, has_values: Callable[[list[Tensor]], bool] | None = None) -> None:
        """Account for the gradients that the user has cleared or edited since the last pass."""
        if self.local.forget_cleared(has_values):
            self.is_averaged = False
        if self._adopts_edits:
            self.local.adopt_edits()

    def begin(self, backward: Pass, exchanged: bool) -> None:
        self._pass, self.dense_bytes = backward, 0
        self.active = {name: parameter for name, parameter in self.parameters.items() if parameter.requires_grad}
        self.note_user_edits()
        self.local.begin_pass(self.active)
        self.weight = self.local.total_weight(backward.weight)
        self.exchange = Exchange(self.averager, self.active, self.weight) if exchanged and self.active else None

    def offer_again(self) -> None:
        """Start a new exchange with the pass's gradients, which are still in ``.grad``."""
        assert self.exchange is not None
        arrivals, self.exchange = self.exchange.arrivals, Exchange(self.averager, self.active, self.weight)
        self.offer(list(dict.fromkeys([*arrivals, *self.active])))

    def offer(self, names: list[str]) -> None:
        """Give the exchange this pass's gradients with these names. One that has come twice is listed twice."""
        assert self.exchange is not None
        fresh = {name: self.active[name].grad for name in names}
        self.exchange.note_arrivals([name for name in names if fresh[name] is not None])
        self._offer(fresh if self._pass.weight else dict.fromkeys(names))

    def _offer(self, fresh: Mapping[str, Tensor | None]) -> None:
        assert self.exchange is not None
        self.exchange.offer(self.local.offers(fresh, self._pass.factor, self.weight))

    def report(self, demanded: bool, starts_all: bool) -> Report:
        assert self.exchange is not None
        touched = demanded or self.local.pending or any(entry.grad is not None for entry in self.active.values())
        earlier = self.active.keys() & (self.local.pending.keys() | self.local.held.keys())
        self._offer(dict.fromkeys(name for name in earlier if not self.exchange.has_offer(name)))
        if starts_all:
            self.exchange.start_all()
        report = self.exchange.report() | {"steps": self.steps}
        if not touched:
            report["untouched"] = True
        if self.optimizer is not None:
            report["rates"] = self.rates_checksum()
        return report

    def rates(self) -> list[float | None]:
        groups = self.optimizer.param_groups if self.optimizer is not None else []
        return [None if group.get("lr") is None else float(group["lr"]) for group in groups]

    def rates_checksum(self) -> int:
        return zlib.crc32(repr(self.rates()).encode())

    def placed(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return copies of a checkpoint's tensors, each on its parameter's device and in at least float32."""
        for name, tensor in saved.items():
            if name not in self.parameters or self.parameters[name].shape != tensor.shape:
                raise CheckpointError(
                    f"The checkpoint has unsent gradients or changes for {name} {list(tensor.shape)}, "
                    "but the optimizer has no such parameter."
                )
        return {
            name: tensor.to(self.parameters[name].device, working_dtype(self.parameters[name].dtype), copy=True)
            for name, tensor in saved.items()
        }

    def check_all_used(self, reports: list[Report]) -> None:
        assert self.exchange is not None
        for rank, report in zip(self.averager.comm.ranks, reports, strict=True):
            missing = self.exchange.missing(report)
            if missing and report.get("weight"):
                names = [name for name in self.active if name in missing]
                more = f" and {len(names) - 5} more" if len(names) > 5 else ""
                raise ReplicaError(
                    f"Worker {rank} has no gradient for {', '.join(names[:5])}{more}, and find_unused_parameters is "
                    "false. Use or freeze them, or leave that option out.",
                    on_all_workers=self.averager.comm.is_whole_job,
                )

    def end(self) -> None:
        exchange, self.exchange = self.exchange, None
        if exchange is None:
            self.local.end_local_pass(self.active, self._pass.weight, self._pass.factor)
            self.is_averaged &= not self.active or self._pass.weight is None
            return
        updates = self.averager.updates
        is_sampled = self.optimizer is not None and (self.norms is None or (updates + 1) % SAMPLING_STEPS == 0)
        own_norm = total_norm(exchange.offers) if is_sampled else None
        means = exchange.read(partial(self._spare, set()))
        if own_norm is not None:
            self.norms = own_norm, total_norm((mean, 1 / self._pass.loss_scale) for mean in means.values())
        self.dense_bytes = sum(mean.nbytes for mean in means.values() if not mean.is_sparse)
        self.local.end_exchanged_pass(self.active, means)
        self.is_averaged = True
        if self.optimizer is None:
            self.local.close_window()

    def end_untouched(self) -> None:
        """Discard the pass and restore the earlier gradients, as when it only reached another optimizer's group."""
        self.exchange = None
        self.local.end_local_pass(self.active, None, 0.0)

    def forget(self, names: set[str]) -> None:
        """Drop the unsent gradients of parameters that have been replaced."""
        self.averager.forget(names)
        self.local.forget(names)

    def hold(self) -> None:
        self.local.follow_edits_on_gpu(self._adopts_edits)
        self.note_user_edits()
        self.local.hold(self.is_deferred)
        self.is_averaged = False

    def close_window(self, applied: bool) -> None:
        if applied:
            self.averager.feedback.commit()
        self.local.close_window()
        self.steps += 1
        self.micro_batch = 0
        self.is_averaged, self.had_pass = False, None

    def _spare(self, taken: set[int], name: str) -> Tensor:
        """Return a tensor to hold the average. The pass's own gradient has been sent, so it is reused if possible."""
        grad = self.active[name].grad
        # Autograd can give several parameters the same memory, or parts of it.
        if grad is None or grad.is_sparse or grad.requires_grad or grad.storage_offset() or grad.data_ptr() in taken:
            return torch.empty_like(self.active[name])
        taken.add(grad.data_ptr())
        return grad
