"""A compressed reduce-scatter and all-gather, so that a worker's traffic does not grow with the number of workers."""

from functools import partial

import torch
from torch import Tensor

from lightning_distrain.averaging.buckets import LABEL, Inputs
from lightning_distrain.averaging.packed import PackedBucket
from lightning_distrain.averaging.pieces import deal
from lightning_distrain.comm.transport import Transfer
from lightning_distrain.compression import working_dtype
from lightning_distrain.compression.batch import Segment, Sources, to_device

_WEIGHT_BYTES = 8


class ShardedBucket(PackedBucket):
    """Each worker owns a shard. It receives the others' payloads for it, and sends their mean back, compressed again.

    Its own gradient for that shard is never sent, so there its residual holds the error of the second compression. That
    is stored times the number of workers, so that the workers' mean residual is all that is unsent.
    Weights travel in the messages, as the second round may start before the headers are exchanged.
    """

    def _lay_out(self) -> list[Segment]:
        """Place a message for each other owner, and then this worker's own. Each starts with its sender's weight."""
        rank, size, layout = self._transport.rank, self._transport.size, self._layout
        shards, self._lengths = deal(self.templates, size), [0] * size
        starts, placed = [], []
        for owner in [*range(rank), *range(rank + 1, size), rank]:
            starts.append(layout.reserve(_WEIGHT_BYTES))
            placed.append(layout.place(shards[owner]))
            self._lengths[owner] = layout.nbytes - starts[-1]
        theirs, own, self._own_start = [each for shard in placed[:-1] for each in shard], placed[-1], starts.pop()
        self._for_others = layout.batches(theirs)
        self._for_own = layout.batches([each._replace(offset=each.offset - self._own_start) for each in own])
        like = next(iter(self.templates.values()))
        self._dtype = working_dtype(like.dtype)
        self._weight_places = to_device([start // _WEIGHT_BYTES for start in starts], torch.int64, like.device)
        return theirs + own

    def _allocate(self) -> None:
        """Make the buffers of both rounds. The second reuses those of the first, in the opposite direction."""
        others, own_length = self._transport.size - 1, self._lengths[self._transport.rank]
        memory = self._new_bytes(self._own_start + others * own_length)
        self._theirs, self._mine = memory[: self._own_start], memory[self._own_start :].view(others, own_length)
        self._results = memory[None, : self._layout.nbytes]

    def _send(self, inputs: Inputs, earlier: dict[str, Tensor]) -> None:
        theirs, mine, (sources, residuals) = self._theirs, self._mine, self._operands(inputs)
        if inputs.weight:
            theirs.view(torch.float64).index_fill_(0, self._weight_places, inputs.weight)
            for batch in self._for_others:
                batch.encode(theirs, sources, earlier, residuals)
        else:
            theirs.zero_()
            sources = {}
            for name, residual in residuals.items():
                residual.copy_(earlier[name]) if name in earlier else residual.zero_()
        first = self._transport.to_owners(mine, theirs, self._lengths, LABEL)
        reduce = partial(self._reduce, theirs, mine, inputs.weight, sources, earlier, residuals)
        self._transfer = self._link.relay(first, reduce)

    def _reduce(
        self,
        theirs: Tensor,
        mine: Tensor,
        weight: float,
        sources: Sources,
        earlier: dict[str, Tensor],
        residuals: dict[str, Tensor],
    ) -> Transfer:
        """Sum this worker's shard, in which its old residual counts once whatever its weight, and send it to all."""
        weights = torch.nn.functional.pad(mine[:, :_WEIGHT_BYTES].view(torch.float64).flatten(), (0, 1), value=weight)
        shares = (weights / weights.mean().clamp_min_(torch.finfo(torch.float64).tiny)).to(self._dtype)
        for batch in self._for_own:
            batch.combine(mine, shares, sources, residuals)
        for batch in self._for_own:
            batch.encode(
                mine[0], {each.name: (residuals[each.name], 1.0) for each in batch.segments}, earlier, residuals
            )
        mine[1:].copy_(mine[0])
        return self._link.second.from_owners(theirs, mine, self._lengths, LABEL)

    def _alphas(self, weights: list[float], multiplier: float) -> list[float]:
        return [multiplier / len(weights)]
