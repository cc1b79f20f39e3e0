"""Group named tensors into buckets, and choose how each bucket is sent."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import Bucket, DenseBucket, UnsentBucket
from lightning_distrain.averaging.encoded import GatheredBucket, SummedBucket
from lightning_distrain.averaging.hierarchical import TieredBucket, TieredLink
from lightning_distrain.averaging.link import Link
from lightning_distrain.averaging.low_rank import LowRankBucket
from lightning_distrain.averaging.packed import DirectBucket
from lightning_distrain.averaging.parameter_server import DenseServerBucket, EncodedServerBucket
from lightning_distrain.averaging.sharded import ShardedBucket
from lightning_distrain.compression import Compressor, ErrorFeedback
from lightning_distrain.compression.built_in import Packed
from lightning_distrain.compression.powersgd import PowerSGDCompressor
from lightning_distrain.compression.quantize import QuantizeCompressor

# More buckets start the transfer earlier in backward, but each adds latency.
_TARGET_BUCKETS = 4
_SMALLEST_BUCKET_BYTES = 1 << 20
_LARGEST_BUCKET_BYTES = 25 << 20
# A quantised bucket sends a few MB of this, and costs a fixed number of kernel launches.
_LARGEST_QUANTIZED_BUCKET_BYTES = 100 << 20


def plan_buckets(tensors: Mapping[str, Tensor], compressor: Compressor | None) -> list[tuple[str, ...]]:
    """Group the names by dtype, device and compression. Input and output are in the order of becoming ready."""
    total = sum(tensor.nbytes for tensor in tensors.values())
    largest = _LARGEST_QUANTIZED_BUCKET_BYTES if isinstance(compressor, QuantizeCompressor) else _LARGEST_BUCKET_BYTES
    capacity = min(max(total // _TARGET_BUCKETS, _SMALLEST_BUCKET_BYTES), largest)
    filling: dict[tuple[torch.dtype, torch.device, bool], tuple[list[str], int]] = {}
    buckets = []
    for name, tensor in tensors.items():
        kind = (tensor.dtype, tensor.device, is_compressed(tensor, compressor))
        names, size = filling.pop(kind, ([], 0))
        names.append(name)
        if size + tensor.nbytes >= capacity:
            buckets.append(tuple(names))
        else:
            filling[kind] = (names, size + tensor.nbytes)
    buckets += [tuple(names) for names, _ in filling.values()]
    position = {name: index for index, name in enumerate(tensors)}
    return sorted(buckets, key=lambda names: position[names[-1]])


def make_bucket(
    templates: Mapping[str, Tensor], link: Link, feedback: ErrorFeedback, compressor: Compressor | None
) -> Bucket:
    if isinstance(link, TieredLink):
        return TieredBucket(templates, link, make_bucket(templates, link.between, feedback, compressor))
    if compressor is None or not is_compressed(next(iter(templates.values())), compressor):
        kind = UnsentBucket if link.first.size == 1 else DenseServerBucket if link.through_owners else DenseBucket
        return kind(templates, link, feedback)
    if link.through_owners:
        if isinstance(compressor, Packed):
            return ShardedBucket(templates, link, feedback, compressor)
        return EncodedServerBucket(templates, link, feedback, compressor)
    if isinstance(compressor, PowerSGDCompressor):
        return LowRankBucket(templates, link, feedback, compressor)
    if isinstance(compressor, Packed):
        # For two workers, swapping whole payloads costs no more bytes, and rounds once instead of twice.
        in_shards = compressor.shardable and link.first.size > 2
        return (ShardedBucket if in_shards else DirectBucket)(templates, link, feedback, compressor)
    return (SummedBucket if compressor.summable else GatheredBucket)(templates, link, feedback, compressor)


def is_compressed(like: Tensor, compressor: Compressor | None) -> bool:
    if compressor is None or not like.is_floating_point() or like.numel() < max(1, compressor.min_elements):
        return False
    return not isinstance(compressor, PowerSGDCompressor) or compressor.pays_for(like)
