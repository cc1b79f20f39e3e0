"""The ``Accelerator``'s collectives, with our timeout and checks, and repeated among the survivors after a loss."""

from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch import Tensor

from lightning_distrain.comm import in_step
from lightning_distrain.frontends.huggingface.evaluation import EvaluationPass
from lightning_distrain.frontends.huggingface.worker import Worker
from lightning_distrain.parsing import parse_choice


class Collectives(Accelerator):
    _worker: Worker
    _evaluation: EvaluationPass | None = None
    _gathers_results = True
    """Whether an evaluation's results are what the loop gathers. In Trainer, those gathers are only for logs."""
    _stands_for_all = False
    """Whether ``gather_for_metrics`` repeats this worker's value for each worker, which needs no message."""

    def gather(self, tensor: Any) -> Any:
        if self._evaluation is not None:
            return self._gather_tensors(tensor, has_stand_ins=True)
        comm = self._worker.comm

        def gather_one(own: Tensor) -> Tensor:
            # Only a count is taken for a divisor of the loss. Other values are mostly gathered for logs.
            return _joined(
                in_step.all_gather(comm, own) if in_step.is_count(own) else comm.all_gather("all_gather", own)
            )

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Return the workers' data, joined in rank order, without that of stand-in batches. Nothing is unpickled."""
        if not use_gather_object and _has_only_tensors(input_data):
            return self._repeated(input_data) if self._stands_for_all else self._gather_tensors(input_data)
        parts = [input_data] * self.num_processes if self._stands_for_all else self._gather_objects(input_data)
        return [each for part in parts for each in part]

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        op = parse_choice("reduction", reduction, ("sum", "mean", "max"), {"none": "sum"})
        comm = self._note_collective()

        def reduce_one(own: Tensor) -> Tensor:
            own = own.detach().clone()
            return (
                in_step.all_reduce(comm, own, op) if in_step.is_count(own) else comm.all_reduce("all_reduce", own, op)
            )

        return recursively_apply(reduce_one, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        comm = self._note_collective()

        def pad(own: Tensor) -> Tensor:
            if not -own.dim() <= dim < own.dim():
                return own
            shape = list(own.shape)
            shape[dim] = max(comm.all_gather_object("pad_across_processes", shape[dim])) - shape[dim]
            parts = own, own.new_full(shape, pad_index)
            return torch.cat(parts[::-1] if pad_first else parts, dim) if shape[dim] else own

        return recursively_apply(pad, tensor, error_on_other_type=True)

    def _note_collective(self) -> Any:
        if self._evaluation is not None:
            self._evaluation.has_collectives = True
        return self._worker.comm

    def _repeated(self, data: Any) -> Any:
        return recursively_apply(lambda own: _joined([own] * self.num_processes), data, error_on_other_type=True)

    def _gather_tensors(self, data: Any, has_stand_ins: bool = False) -> Any:
        """Gather all tensors of ``data`` in one collective, so that they are from the same workers."""
        own: list[Tensor] = []
        recursively_apply(own.append, data, error_on_other_type=True)
        columns = zip(*self._gather_objects(own, has_stand_ins), strict=True)
        return recursively_apply(lambda each: _joined(list(next(columns))).to(each.device), data)

    def _gather_objects(self, value: object, has_stand_ins: bool = False) -> list[Any]:
        comm, evaluation = self._note_collective(), self._evaluation
        number = (None if self._is_training_on_stand_in() else -1) if evaluation is None else evaluation.number
        reports = comm.all_gather_object("gather", (number, value))
        if evaluation is not None and self._gathers_results:
            evaluation.note_delivery([number for number, _ in reports])
        return [each for number, each in reports if has_stand_ins or number is not None] or [_emptied(value)]

    def _is_training_on_stand_in(self) -> bool:
        raise NotImplementedError


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(torch.atleast_1d([each.detach() for each in parts]))


def _emptied(value: Any) -> Any:
    """Return ``value`` with no samples, for a round in which the only real batch was lost with its worker."""
    return [torch.atleast_1d(each)[:0] for each in value] if _has_only_tensors(value) else []


def _has_only_tensors(data: object) -> bool:
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
