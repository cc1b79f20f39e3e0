"""Error feedback: what compression leaves out is added to a later step (Karimireddy et al., arXiv 1901.09847)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.compression.base import Compressor
from lightning_distrain.errors import ConfigurationError


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return ``dtype`` promoted to at least float32, which sums of many small terms need."""
    return torch.promote_types(dtype, torch.float32)


def take_payload(compressor: Compressor, tensor: Tensor, subtract: bool = True) -> Tensor:
    """Encode ``tensor`` and return the payload. With ``subtract``, leave the residual in ``tensor``."""
    payload = compressor.encode(tensor)
    if not isinstance(payload, Tensor) or payload.dim() != 1:
        raise ConfigurationError(f"{compressor!r}.encode must return a 1-D tensor.")
    if payload.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
        payload = payload.clone()  # `tensor.to(dtype)` is the input itself if it has that dtype.
    if subtract:
        compressor.add_decoded(payload, tensor, -1.0)
    return payload


class ErrorFeedback:
    """One worker's residuals by name, in true gradient units (without the loss scale).

    A new residual is first staged. ``commit`` puts it in place of the old one when its step is applied.
    """

    def __init__(self) -> None:
        self.residuals: dict[str, Tensor] = {}
        self.may_send_nothing = True
        """Whether a tensor that is not zero can decode to zero."""
        self.warm_starts: dict[str, Tensor] = {}
        """PowerSGD's last right factor for each tensor. It is the same on all workers, and staged like a residual."""
        self._staged_warm_starts: dict[str, Tensor] = {}
        self._staged: dict[str, Tensor | None] = {}
        self._spares: dict[str, Tensor] = {}

    def current(self, name: str) -> Tensor | None:
        return self._staged[name] if name in self._staged else self.residuals.get(name)

    def is_staged(self, name: str) -> bool:
        return name in self._staged

    def spare(self, name: str, like: Tensor) -> Tensor:
        """Return contiguous memory for a new residual, which the caller owns."""
        out = self._spares.pop(name, None)
        return like.new_empty(like.shape, dtype=working_dtype(like.dtype)) if out is None else out

    def corrected(self, name: str, like: Tensor, tensor: Tensor | None, factor: float) -> Tensor:
        """Return ``tensor * factor`` plus the residual, in memory from ``spare``."""
        out, residual = self.spare(name, like), self.current(name)
        if tensor is None:
            return out.zero_() if residual is None else out.copy_(residual)
        if residual is None:
            return out.copy_(tensor).mul_(factor)
        return torch.add(residual, tensor, alpha=factor, out=out)

    def stage(self, name: str, residual: Tensor | None) -> None:
        """Hold a new residual until ``commit``. None means that nothing is left over."""
        self.recycle(name, self._staged.get(name))
        self._staged[name] = residual

    def stage_warm_start(self, name: str, warm_start: Tensor) -> None:
        self._staged_warm_starts[name] = warm_start

    def drop(self, name: str) -> None:
        self.recycle(name, self._staged.pop(name, None))
        self._staged_warm_starts.pop(name, None)

    def drop_all(self) -> None:
        for name in list(self._staged):
            self.drop(name)
        self._staged_warm_starts.clear()

    def forget(self, names: set[str]) -> None:
        for name in names:
            self.drop(name)
            for record in (self.residuals, self.warm_starts, self._spares):
                record.pop(name, None)

    def commit(self) -> None:
        self.warm_starts |= self._staged_warm_starts
        self._staged_warm_starts.clear()
        for name, residual in self._staged.items():
            replaced = self.residuals.pop(name, None)
            if residual is not None:
                self.residuals[name] = residual
                self.recycle(name, replaced)
        self._staged.clear()

    def load(self, residuals: Mapping[str, Tensor], warm_starts: Mapping[str, Tensor]) -> None:
        self.drop_all()
        self.residuals = {name: residual.contiguous() for name, residual in residuals.items()}
        self.warm_starts = dict(warm_starts)

    def recycle(self, name: str, tensor: Tensor | None) -> None:
        """Keep memory that ``spare`` gave out, so that its next call can reuse it."""
        if tensor is not None:
            self._spares[name] = tensor
