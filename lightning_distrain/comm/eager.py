"""Sends short messages between hosts in one trip instead of two.

gloo sends nothing until the receiver has said that it is ready. So each worker keeps receives posted ahead of time.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_distrain.comm.handle import CallQueue

LONGEST_BYTES = 1 << 20
"""A longer message takes more time on the link than a round trip does."""
_POSTED = 8
_TAG = 1 << 19


class _Receive(NamedTuple):
    buffer: Tensor
    work: dist.Work


class EagerChannel:
    """All-to-all on one gloo group. Every member must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._queue = group, CallQueue()
        self._free: deque[Tensor] = deque()
        rank, size = group.rank(), group.size()
        peers = [(rank + offset) % size for offset in range(1, size)]
        self._posted = {peer: deque(self._post(peer) for _ in range(_POSTED)) for peer in peers}

    def swap(self, incoming: Sequence[Tensor], outgoing: Sequence[Tensor], then: Callable[[], object]) -> Future[None]:
        """Start to send ``outgoing[rank]`` to each other rank and fill ``incoming[rank]``. Call ``then`` afterwards."""
        sends = [
            self._group.send([_bytes(outgoing[peer])], peer, _TAG) for peer in self._posted if outgoing[peer].numel()
        ]
        due = [(_bytes(incoming[peer]), self._next(peer)) for peer in self._posted if incoming[peer].numel()]
        free = self._free

        def finish() -> None:
            for target, (buffer, work) in due:
                work.wait()
                target.copy_(buffer[: len(target)])
                free.append(buffer)
            for work in sends:
                work.wait()
            then()

        return self._queue.submit(torch.inference_mode()(finish))

    def close(self) -> None:
        self._queue.close()
        self._posted.clear()

    def _next(self, peer: int) -> _Receive:
        self._posted[peer].append(self._post(peer))
        return self._posted[peer].popleft()

    def _post(self, peer: int) -> _Receive:
        # The pages that no message reaches take no memory.
        buffer = self._free.pop() if self._free else torch.empty(LONGEST_BYTES, dtype=torch.uint8, device="cpu")
        return _Receive(buffer, self._group.recv([buffer], peer, _TAG))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)
