"""How a mean was decoded from compressed payloads, so that another worker can repeat it from far fewer bytes."""

from typing import Any

import torch
from torch import Tensor

from lightning_distrain.compression import working_dtype
from lightning_distrain.compression.batch import Segment
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.registry import built_in_compressor, describe_compressor

_SAMPLED = 4096


class Recipe:
    def __init__(self, codec: Packed) -> None:
        self._codec = describe_compressor(codec)
        self._terms: list[tuple[int, list[int], Tensor, float, bool]] = []
        self._sample = torch.empty(0)
        self.scale = 1.0
        """A factor on the sum of the terms."""

    def add(self, segment: Segment, payload: Tensor, alpha: float, add: bool) -> None:
        """Record a call of ``Packed.unpack``."""
        self._terms.append((segment.start, list(segment.shape), payload.to("cpu", copy=True), alpha, add))

    def note_result(self, mean: Tensor) -> None:
        self._sample = _sample_of(mean)

    def for_result(self, result: Tensor) -> dict[str, Any]:
        """Return plain data from which ``decode`` makes ``result``, if that is the mean times one number."""
        before, after = self._sample.to(result.dtype), _sample_of(result)
        fitted = before.double().dot(after.double()) / before.double().square().sum()
        guess = fitted.nan_to_num(1).to(working_dtype(result.dtype))
        up, down = guess.nextafter(2 * guess), guess.nextafter(0 * guess)
        factors = [1.0, *map(float, (guess, up, down, up.nextafter(2 * guess), down.nextafter(0 * guess)))]
        factor = next((each for each in factors if torch.equal(before * each, after)), None)
        return {"codec": self._codec, "terms": self._terms, "scale": self.scale, "factor": factor}


def decode(recipe: dict[str, Any], like: Tensor) -> Tensor:
    codec = built_in_compressor(recipe["codec"])
    assert isinstance(codec, Packed)
    total = torch.empty(like.shape, dtype=working_dtype(like.dtype), device=like.device)
    for start, shape, payload, alpha, add in recipe["terms"]:
        codec.unpack(payload.to(like.device), Segment("", start, torch.Size(shape), 0).of(total), alpha, add)
    return torch.empty_like(like, requires_grad=False).copy_(total).mul_(recipe["scale"]).mul_(recipe["factor"])


def _sample_of(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: max(1, tensor.numel() // _SAMPLED) | 1].to("cpu", copy=True)
