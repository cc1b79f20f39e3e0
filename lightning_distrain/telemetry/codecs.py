"""Measures what each compressor would cost on tensors of the model's shapes."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging.plan import is_compressed
from lightning_distrain.compression import Compressor, build_compressor, working_dtype
from lightning_distrain.compression.batch import Segment
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.telemetry.costs import Codec

LADDER: list[dict[str, Any]] = [{"name": "bf16"}, *({"name": "quantize", "bits": bits} for bits in (8, 4, 2, 1))]
"""The compressors from which ``auto_tune`` chooses, those with the most bits first."""
_LARGEST_SAMPLE = {"cpu": 1 << 20}
_LARGEST_ACCELERATOR_SAMPLE = 1 << 24
_MOST_COPIES = 64
_TRIALS = 2
_FLATTENED_ROWS = 1024
# Timed alone, a tensor is in the cache. In a step it is not.
_COLD_CACHE = {"cpu": 1.5}


class Codecs:
    """Times compressors once per shape, on part of a large tensor. It touches no weight, gradient or generator."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self.shapes = Counter((tensor.shape, tensor.dtype) for tensor in tensors if tensor.numel())
        self._device = device
        self._known: dict[str, Codec] = {}

    @property
    def dense(self) -> Codec:
        if "" not in self._known:
            size = sum(count * shape.numel() * dtype.itemsize for (shape, dtype), count in self.shapes.items())
            seconds = self._time(self.shapes, lambda _, sample: [partial(torch.mul, sample, 1, out=sample.clone())])
            self._known[""] = Codec("uncompressed", None, "ring", size, sum(seconds), 0.0)
        return self._known[""]

    @property
    def candidates(self) -> list[Codec]:
        return [self.dense, *map(self.built_in, LADDER)]

    @cached_property
    def outer_seconds(self) -> float:
        """The time to flatten the spectra, which is that of about three products of each matrix with a square one."""

        def calls(_: Tensor, samples: Tensor) -> list[Callable[[], object]]:
            rows = samples.flatten(2)
            rows = rows if rows.shape[1] <= rows.shape[2] else rows.mT
            return [lambda: [torch.mm(block, block.T) for each in rows for block in each.split(_FLATTENED_ROWS)]]

        matrices = Counter({kind: count for kind, count in self.shapes.items() if len(kind[0]) > 1})
        return 3 * sum(self._time(matrices, calls))

    def built_in(self, choice: Any) -> Codec:
        compressor = build_compressor(choice)
        assert isinstance(compressor, Packed)
        if repr(compressor) not in self._known:
            self._known[repr(compressor)] = self._measure(compressor, choice)
        return self._known[repr(compressor)]

    def in_force(self, compressor: Compressor | None, payload_bytes: float, seconds: float) -> Codec:
        """Return the cost of the compressor in use: timed if it is in ``LADDER``, or else from training's figures."""
        if compressor is None:
            return self.dense
        for choice in LADDER:
            if type(known := build_compressor(choice)) is type(compressor) and repr(known) == repr(compressor):
                return self.built_in(choice)
        # Any other is not run, as it may have state, or a cost that depends on the gradients.
        is_summed = compressor.summable or isinstance(compressor, PowerSGDCompressor)
        is_sharded = isinstance(compressor, Packed) and compressor.shardable
        pattern: Any = "ring" if is_summed else "shards" if is_sharded else "gather"
        return Codec(
            repr(compressor), compressor, pattern, payload_bytes, seconds / 2, seconds / (2 if is_summed else 6)
        )

    def _measure(self, compressor: Packed, choice: Any) -> Codec:
        size, compressed = 0, Counter[tuple[torch.Size, torch.dtype]]()
        for (shape, dtype), count in self.shapes.items():
            like = torch.empty(shape, dtype=dtype, device="meta")
            if is_compressed(like, compressor):
                size += count * compressor.for_tensor(like).payload_bytes(shape)
                compressed[shape, dtype] = count
            else:
                size += count * like.nbytes

        def calls(like: Tensor, samples: Tensor) -> list[Callable[[], object]]:
            codec, shape = compressor.for_tensor(like), samples.shape[1:]
            length = -(-codec.payload_bytes(shape) // 8) * 8
            segments = [Segment("", index * shape.numel(), shape, index * length) for index in range(len(samples))]
            batch = codec.batch(segments, samples.dtype, samples.device)
            messages, out = samples.new_zeros((1, len(samples) * length), dtype=torch.uint8), {"": samples.clone()}
            encode = partial(batch.encode, messages[0], {"": (samples, 1.0)}, {"": samples.clone()}, out)
            return [encode, partial(batch.decode, messages, [1.0], out)]

        encode, decode = self._time(compressed, calls) or (0.0, 0.0)
        bits = getattr(compressor, "bits", None)
        name = compressor.name if bits is None else f"{bits} bit{'s' * (bits > 1)}"
        return Codec(name, choice, "shards", size, encode, decode, bits=bits)

    @torch.no_grad()
    def _time(
        self,
        shapes: Counter[tuple[torch.Size, torch.dtype]],
        make_calls: Callable[[Tensor, Tensor], list[Callable[[], object]]],
    ) -> list[float]:
        """Sum the seconds of the calls that ``make_calls(like, samples)`` returns for a stack of each shape."""
        largest, rows = _LARGEST_SAMPLE.get(self._device.type, _LARGEST_ACCELERATOR_SAMPLE), []
        for (shape, dtype), count in shapes.items():
            part = (max(1, shape[0] * largest // shape.numel()), *shape[1:]) if shape.numel() > largest else shape
            copies = max(1, min(count, largest // shape.numel(), _MOST_COPIES))
            sample = torch.ones((copies, *part), dtype=working_dtype(dtype), device=self._device)
            scale = count * shape.numel() / sample.numel() * _COLD_CACHE.get(self._device.type, 1.0)
            calls = make_calls(torch.empty(shape, device="meta"), sample)
            rows.append([scale * min(seconds_of(call, self._device) for _ in range(_TRIALS)) for call in calls])
        return [sum(column) for column in zip(*rows, strict=True)]


def seconds_of(call: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    call()
    return now() - start
