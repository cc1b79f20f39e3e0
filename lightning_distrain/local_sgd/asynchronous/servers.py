"""Pushes to and pulls from the server shards, and serves this worker's own shard."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_distrain.averaging.pieces import Piece, deal
from lightning_distrain.comm import wire
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.rpc import Rpc
from lightning_distrain.compression import Compressor
from lightning_distrain.compression.feedback import take_payload
from lightning_distrain.config import DistributedConfig, compressor_for
from lightning_distrain.errors import Interrupted
from lightning_distrain.local_sgd.asynchronous.shard import Pushed, PushHeader, Shard
from lightning_distrain.local_sgd.asynchronous.staleness import Staleness, StalenessLimiter

_POLL_SECONDS = 0.01
_PIECE_ELEMENTS = 1 << 17
"""A smaller tensor is not cut, because the outer optimizer does better on a whole matrix."""


class Servers:
    def __init__(self, comm: Communicator, config: DistributedConfig) -> None:
        self._comm, self._size = comm, comm.world_size
        self.staleness = Staleness(0.0, 0, config.local_steps.staleness_limit(self._size))
        """The staleness as of this worker's last push or pull, like ``job_step``."""
        self._steps, self._steps_before = 0, 0.0
        self.shard = Shard(self._size, compressor_for(config), config.compression_schedule)
        self._limiter = StalenessLimiter(self._size, self.staleness.limit)
        self.is_open, self._timeout = True, config.timeouts.collective
        comm.job.is_exiting_with_error = False
        self._rpc = Rpc(comm, config.timeouts.collective, self._answer)
        comm.job.long_wait_listeners.append(self._rest)
        comm.job.end_callbacks.append(self.close)
        comm.job.generation_cleanups.append(self._abort)

    @property
    def bytes_sent(self) -> int:
        return self._rpc.bytes_sent

    @property
    def job_step(self) -> float:
        """The number of steps that have been pushed, divided by the number of workers."""
        return self._steps_before + self._steps / self._size

    @job_step.setter
    def job_step(self, steps: float) -> None:
        self._steps_before = steps - self._steps / self._size

    def push(
        self,
        changes: Mapping[str, Tensor],
        codecs: Mapping[str, Compressor | None],
        anchors: Mapping[str, Tensor],
        embeddings: set[str],
        header: PushHeader,
    ) -> Callable[[], dict[str, Tensor]]:
        """Start a push, leaving what is unsent in ``changes``. Return a function that waits for the weights' moves."""
        self._comm.job.is_exiting_with_error = False  # The script has caught the exit.
        pushed: dict[int, dict[str, Pushed]] = {}
        for name, change in changes.items():
            for owner, piece in self.pieces(name, change):
                part, layout = piece.of(change), None
                if (codec := codecs[name]) is None:
                    payload = part.to("cpu", copy=True)
                    part.zero_()
                else:
                    payload, layout = take_payload(codec, part).cpu(), (list(part.shape), wire.dtype_name(part.dtype))
                anchor_norm = float(piece.of(anchors[name]).norm())
                pushed.setdefault(owner, {})[name] = payload, layout, anchor_norm, name in embeddings

        def converse() -> dict[int, Any]:
            self._note(self._rpc.ask({0: ("admit", header.steps)})[0])
            return self._rpc.ask({owner: ("push", own, *header) for owner, own in pushed.items()})

        future = self._rpc.submit(converse)
        return lambda: self._assemble(self._rpc.wait(future, "a push to the servers"), changes, codecs)

    def pull(self, templates: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return all updates that this worker lacks. Every worker must call it, after its last push is answered."""
        self._comm.barrier("the meeting of the asynchronous workers")

        def converse() -> dict[int, Any]:
            self._note(self._ask_for_figures())
            return self._rpc.ask(dict.fromkeys(range(self._size), ("pull",)))

        replies = self._rpc.wait(self._rpc.submit(converse), "a pull from the servers")
        self._limiter.level()
        return self._assemble(replies, templates, {})

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Mark this worker as resting for a block of collectives, which starts once no worker is pushing."""
        self._rest(True)
        questions, pushes, since = dict.fromkeys(range(self._size), ("activity",)), -1, time.monotonic()
        while time.monotonic() - since < self._timeout / 2:
            latest = self._rpc.wait(self._rpc.submit(lambda: self._rpc.ask(questions)), "its wait for the others")[0]
            if latest is None:
                break
            pushes, since = latest, since if latest == pushes else time.monotonic()
            time.sleep(_POLL_SECONDS)
        yield
        self._rest(False)

    @contextmanager
    def starting_over(self, names: Iterable[str]) -> Iterator[None]:
        """Reset the named pieces, and keep pushes out while the block loads a checkpoint. All workers must enter."""
        with self.resting():
            self._comm.barrier("the loading of a checkpoint")
            self._note(self._rpc.wait(self._rpc.submit(self._ask_for_figures), "the loading of a checkpoint"))
            self.shard.forget(names)
            self._limiter.level()
            yield
            self._comm.barrier("the end of the loading of a checkpoint")

    def pieces(self, name: str, like: Tensor) -> list[tuple[int, Piece]]:
        """Return the tensor's pieces, each with the rank of its owner."""
        return _pieces(name, like.shape, self._size)

    def close(self) -> None:
        """Stop serving. Unless this worker has failed, first wait for the others, who may still need its shard."""
        job = self._comm.job
        job.failed |= job.is_exiting_with_error
        try:
            job.retry_on_reconfigure(self._wait_for_all)
            if self.is_open and not job.failed and not job.is_detached:
                with suppress(Interrupted):
                    self._rpc.close()
                    self._withdraw()
        finally:
            self._abort()

    def _wait_for_all(self) -> None:
        if self.is_open and not self._comm.job.failed and not self._comm.job.is_detached:
            with self.resting():
                self._comm.barrier("the end of asynchronous training")

    def _abort(self) -> None:
        if self.is_open:
            self._withdraw()
            self._limiter.open_to_all()
            self._rpc.abort()

    def _withdraw(self) -> None:
        self.is_open, job = False, self._comm.job
        job.long_wait_listeners.remove(self._rest)
        for calls, call in ((job.end_callbacks, self.close), (job.generation_cleanups, self._abort)):
            if call in calls:
                calls.remove(call)

    def _rest(self, is_resting: bool) -> None:
        self._rpc.submit(lambda: self._rpc.ask({0: ("rest", is_resting)}))

    def _answer(self, sender: int, request: tuple[Any, ...]) -> Any:
        match request:
            case ("push", pushed, *header):
                return self.shard.push(sender, PushHeader(*header), pushed)
            case ("pull",):
                return self.shard.pull(sender)
            case ("activity",):
                return self._limiter.activity()
            case ("admit", steps):
                self._limiter.admit(sender, steps)
            case ("rest", is_resting):
                self._limiter.rest(sender, is_resting)
        return self._limiter.figures()

    def _ask_for_figures(self) -> Any:
        return self._rpc.ask({0: ("figures",)})[0]

    def _note(self, figures: tuple[float, int, int]) -> None:
        mean, largest, self._steps = figures
        self.staleness = Staleness(mean, largest, self.staleness.limit)

    def _assemble(
        self, replies: dict[int, Any], templates: Mapping[str, Tensor], codecs: Mapping[str, Compressor | None]
    ) -> dict[str, Tensor]:
        moves = {name: like.new_zeros(like.shape) for name, like in templates.items()}
        for name, move in moves.items():
            for owner, piece in self.pieces(name, move):
                if (payload := replies[owner].get(name)) is None:
                    continue
                if (codec := codecs.get(name)) is None:
                    piece.of(move).copy_(payload)
                else:
                    codec.add_decoded(payload.to(move.device), piece.of(move), 1.0)
        return moves


@lru_cache(maxsize=1 << 14)
def _pieces(name: str, shape: torch.Size, owners: int) -> list[tuple[int, Piece]]:
    """Cut a tensor into pieces with owners. The name rotates the owners, so that small tensors are spread out."""
    count = min(owners, -(-shape.numel() // _PIECE_ELEMENTS))
    shards = deal({name: torch.empty(shape, device="meta")}, count) if count else []
    turn = zlib.crc32(name.encode())
    return [((index + turn) % owners, piece) for index, shard in enumerate(shards) for piece in shard]
