"""Every ``sync_frequency`` of its own steps, a worker pushes its weight changes to the servers and pulls theirs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_distrain.averaging.averager import Averager
from lightning_distrain.averaging.plan import is_compressed
from lightning_distrain.compression import Compressor, working_dtype
from lightning_distrain.compression.built_in import at_update
from lightning_distrain.config.local_steps import OUTER_SETTINGS
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.local_sgd.anchors import keep_zeros
from lightning_distrain.local_sgd.asynchronous.servers import Servers
from lightning_distrain.local_sgd.asynchronous.shard import PushHeader
from lightning_distrain.local_sgd.policy import PolicyContext, SyncPolicy

_MOMENTA = ("velocities", "gathered")


class _PendingFragment(NamedTuple):
    due: int
    sent: dict[str, Tensor] | None
    pull: Callable[[], dict[str, Tensor]]


class AsyncLocalSGD(SyncPolicy):
    """Pushes to the servers without waiting for others. Only applied steps count, and all pushes weigh the same."""

    reads = ("compression", *OUTER_SETTINGS, "overlap")
    servers: Servers

    def __init__(self, group: GradientGroup, averager: Averager, context: PolicyContext) -> None:
        super().__init__(group, averager, context)
        self.counts_for_job = False
        """Whether its steps are those that ``Servers.job_step`` adds up."""
        self._unpushed = self._pushes = 0
        self._starts_afresh = False
        self._pending: _PendingFragment | None = None

    @torch.no_grad()
    def after_step(self, applied: bool) -> None:
        if not applied:
            return
        self.steps += 1
        self._unpushed += 1
        self.averager.comm.job.retry_on_reconfigure(self._exchange_if_due)

    def change_servers(self, servers: Servers) -> None:
        """Switch to new servers. A pending push is still in the weights, so it is pushed again."""
        self.servers, self._pending, self._unpushed = servers, None, max(1, self._unpushed)
        self.averager.feedback.load({}, {})

    @torch.no_grad()
    def settle(self) -> None:
        """Push all of this worker's remaining changes, residuals included, and merge the servers' answer."""
        self._merge()
        if self._unpushed or self.averager.feedback.residuals:
            self._push(exactly=True)

    def finish_collectives(self) -> None:
        """Do nothing, as a push is no collective."""

    def note_edited(self, names: set[str]) -> None:
        if not names.isdisjoint(self.group.parameters):  # The workers have met, so no parameter has an anchor.
            self.note_replaced_weights()

    def note_replaced_weights(self) -> None:
        self._merge(keep=False)
        self._starts_afresh = True
        self.anchors.drop(self.group.parameters)
        self.averager.feedback.load({}, {})

    def outer_state(self) -> dict[str, Any]:
        """Gather the shards' momenta on worker 0 as whole tensors, so that any number of workers can load them."""
        comm, label = self.averager.comm, "the collection of the servers' state"
        own: dict[str, Any] = {}
        for name in self.group.parameters:
            if (outer := self.servers.shard.outer_if_any(name)) is not None:
                own[name] = outer.velocity, outer.gathered, outer.count
        state: dict[str, Any] = {kind: {} for kind in (*_MOMENTA, "counts")}
        state |= {"steps": 0, "job_step": self.servers.job_step}
        for owner, held in enumerate(comm.gather_object(label, own) or ()):
            for name, (*parts, count) in held.items():
                state["counts"][name], like = count, self.group.parameters[name]
                piece = dict(self.servers.pieces(name, like))[owner]
                for kind, part in zip(_MOMENTA, parts, strict=True):
                    if part is not None:
                        piece.of(state[kind].setdefault(name, part.new_zeros(like.shape))).copy_(part)
        return state

    def own_state(self) -> dict[str, Any]:
        return {"steps": self.steps, "pushes": self._pushes}

    def restore(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        self._merge(keep=False)
        self._unpushed, self._starts_afresh = 0, False
        self.steps, self._pushes = (0, 0) if own is None else (own["steps"], own["pushes"])
        if self.counts_for_job:
            self.servers.job_step = outer.get("job_step", self.group.averager.updates)
        self.servers.shard.use(self.averager.compressor)
        for name, like in self.group.parameters.items():
            wholes = [outer.get(kind, {}).get(name) for kind in _MOMENTA]
            piece = dict(self.servers.pieces(name, like)).get(self.averager.comm.rank)
            if piece is not None and any(whole is not None for whole in wholes):
                dtype = working_dtype(like.dtype)
                outer_step = self.servers.shard.outer(name, torch.empty(piece.shape, dtype=dtype, device="meta"))
                velocity, gathered = (
                    None if whole is None else piece.of(whole.cpu()).to(dtype, copy=True) for whole in wholes
                )
                outer_step.load(velocity, gathered, outer.get("counts", {}).get(name, 0))

    def restore_together(self, outer: dict[str, Any], own: dict[str, Any] | None) -> None:
        def restore() -> None:
            self._merge(keep=False)
            with self.servers.starting_over(self.group.parameters):
                self.restore(outer, own)

        self.averager.comm.job.retry_on_reconfigure(restore)

    def _exchange_if_due(self) -> None:
        if self._pending is not None and self._pending.due <= self.steps:
            self._merge()
        if self._unpushed >= self.period:
            self._push(exactly=False)

    def _push(self, exactly: bool) -> None:
        feedback, waits = self.averager.feedback, exactly or not self._overlap
        changes, _ = self.changes(self.parameters)
        unsent = changes if waits else {name: change.clone() for name, change in changes.items()}
        for name in unsent.keys() & feedback.residuals.keys():
            unsent[name].add_(feedback.residuals[name])
        self.averager.updates = updates = max(0, self.group.averager.updates - 1)
        compressor = None if exactly else self.averager.compressor_in_force()
        steps = self._unpushed * self.counts_for_job
        header = PushHeader(self.rule.outer.state(), updates, self._pushes, steps, self._starts_afresh)
        pull = self.servers.push(unsent, self._codecs(unsent, compressor), self.anchors, self._embeddings(), header)
        feedback.residuals = {} if compressor is None else unsent
        self._pushes, self._unpushed, self._starts_afresh = self._pushes + 1, 0, False
        self._pending = _PendingFragment(self.steps + self._overlap, None if waits else changes, pull)
        if waits:
            self._merge()

    def _codecs(self, changes: dict[str, Tensor], compressor: Compressor | None) -> dict[str, Compressor | None]:
        names = {name for name, change in changes.items() if is_compressed(change, compressor)}
        if self.rule.outer.needs_agreement and (flattened := list(names - self._embeddings())):
            # The servers do not know a mask, so only exact zeros in the changes keep them from moving those weights.
            is_masked = keep_zeros([self.anchors[name] for name in flattened], [changes[name] for name in flattened])
            names -= set(itertools.compress(flattened, is_masked.tolist()))
        return dict.fromkeys(changes) | dict.fromkeys(names, compressor and at_update(compressor, self._pushes))

    def _merge(self, keep: bool = True) -> None:
        pending, servers, self._pending = self._pending, self.servers, None
        if pending is None:
            return
        if not keep:
            self.averager.comm.job.retry_on_reconfigure(lambda: pending.pull() if servers is self.servers else None)
            return
        steps, parameters = pending.pull(), self.parameters
        for name in steps.keys() & parameters.keys():
            self.anchors.move(name, parameters[name], steps[name], None if pending.sent is None else pending.sent[name])
