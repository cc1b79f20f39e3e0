"""``RecoveryManager``: what training does when workers are lost, ask to stop or want to join.

A recovery reads from top to bottom. When a collective fails, ``ElasticJob`` makes new process groups and calls
``reconfigure``. The step then waits for the lost worker's batches, and a replacement is admitted before a later batch.
"""

import io
import pickle
import time
from collections.abc import Mapping
from typing import Any

import torch

from lightning_distrain.checkpoint import files
from lightning_distrain.checkpoint.registry import Scope, StateRegistry
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.signals import ADMIT, STOP
from lightning_distrain.config.recovery import MAX_WORKERS_WITH_RECOVERY
from lightning_distrain.data.catch_up import CatchUp
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.errors import CheckpointError, CommunicationError
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.log import log
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.membership.process import STOPPED_STATUS
from lightning_distrain.recovery import heal, parcel
from lightning_distrain.recovery.deferral import Deferral
from lightning_distrain.recovery.feed import Feeds, Place
from lightning_distrain.recovery.identity import (
    Identity,
    facts_of_command,
    facts_of_data,
    facts_of_hyperparameters,
    facts_of_model,
)
from lightning_distrain.recovery.own_checkpoints import OwnCheckpoints
from lightning_distrain.recovery.prefetch import Prefetch, keys_for
from lightning_distrain.replica.replica import Replica
from lightning_distrain.tunnel.client import host_name

Holdings = tuple[list[str], dict[Place, torch.Tensor]]
_IDENTITY = "identity"
_POLL_SECONDS = 0.05
_HANDOVER = "the handover to a worker that joins"


class RecoveryManager:
    """Handles lost workers, joiners and stopping. Requests are ``Signals``, so all workers act at the same step."""

    def __init__(
        self, job: ElasticJob, replica: Replica, data: TrainingData, saved_state: StateRegistry, settings: list[str]
    ) -> None:
        """Attach to the job. ``settings`` lists what a joiner must match, and may still grow."""
        self.job, self.replica, self.data, self.saved_state = job, replica, data, saved_state
        self._comm, self._signals, self._settings = replica.comm, data.signals, settings
        self._is_signalled = self._must_all_stop = self._is_published = False
        self.identity = Identity(self._comm)
        self.deferral, self.checkpoints = Deferral(replica), OwnCheckpoints(replica, job, saved_state)
        self.feeds = Feeds(job, replica)
        replica.reducer.on_shared, data.on_draw = self._note_shared, self.deferral.note_draw
        job.rebuilders.append(self.reconfigure)
        saved_state.register("plan", lambda _: data.plan.state())
        self._request_stop_if_ending()

    def close(self) -> None:
        self.job.rebuilders.remove(self.reconfigure)
        self.feeds.close()
        self.deferral.bookkeeping.undo_held_step()

    # After a loss

    def reconfigure(self) -> None:
        """Connect the replica through the job's new process groups. All workers run it together."""
        self.job.store.carry_over(lambda value: self._comm.all_gather_object("the reconfiguration", value))
        if self.job.view.divisions and self._comm.all_gather_object("the reconfiguration", self.job.claims.is_lost)[0]:
            self.job.concede()
        self.replica.reconnect()
        self._request_stop_if_ending()

    def before_backward(self) -> None:
        """Have the step wait if a lost worker's batches are still to be trained on."""
        self.replica.reducer.agree_on_losses()
        self.deferral.mark_groups()

    def after_step(self, group: GradientGroup) -> None:
        self.job.progress = self.replica.job_step
        self.deferral.after_step(group)
        self.feeds.after_step()

    def find_readers(self, catch_up: CatchUp) -> bool:
        """Wait for a replacement while no worker can read a lost share. Return False if the job must stop.

        Every worker must call it, before an extra batch.
        """
        job, started = self.job, time.monotonic()
        patience = 0.0 if self.saved_state.front_end is None else job.replacement_patience
        while shares := catch_up.unreadable():
            self.feeds.decline()
            has_join_request, is_over = ADMIT in self._signals.pending, time.monotonic() - started >= patience
            reports = self._comm.all_gather_object(
                "the wait for a replacement", (has_join_request, is_over, self._is_signalled)
            )
            if any(is_signalled for *_, is_signalled in reports):
                job.is_stopping = True
                return False
            if reports[0][0] and job.ending is None:
                self._signals.agreed.add(ADMIT)
                self.admit()
            elif job.ending is not None or reports[0][1]:
                self.give_up(shares, f", and no replacement came within {patience:g} s" * bool(patience))
                return False
            else:
                time.sleep(_POLL_SECONDS)
        return True

    def give_up(self, shares: list[int], detail: str = "") -> None:
        """Have the job end because these shares of a loader cannot be read. Every worker must call it."""
        self.job.is_stopping = True
        self.job.end_training(
            f"Training cannot go on: the data of lost worker(s) {shares} cannot be read by another{detail}."
        )

    def _note_shared(self, comm: Communicator) -> None:
        """Tell the ledgers that the batches so far have reached all workers, so that they survive a worker's loss."""
        replica = self.replica
        for catch_up in self.data.epochs.values() if comm.wide.is_whole_job else ():
            if catch_up is not None:
                catch_up.note_shared(is_applied=replica.steps_alone or not replica.optimizer_steps)

    # Admitting a worker

    def describe_job(self, hyperparameters: Mapping[str, Any] | None = None) -> None:
        """Record the facts that a joiner must match. Every worker must call it, once everything is set up."""
        facts = facts_of_command() | facts_of_hyperparameters(hyperparameters or {})
        for number, module in enumerate(self.replica.modules):
            facts |= facts_of_model(module, number)
        for number, reader in self.data.readers.items():
            facts |= facts_of_data(reader.loader, number)
        self.identity.agree_on(facts)
        self._is_published = False

    def listen(self) -> None:
        """Publish the job's identity and direct join requests to this replica, as the one that is training."""
        if not self._is_published:
            self.job.notes.keep(_IDENTITY, self.identity.text(self._settings, self._reports()))
            self._is_published = True
        if self.replica.is_asynchronous:
            self.job.most_workers = MAX_WORKERS_WITH_RECOVERY  # Its batches go to whoever asks.
        self.job.quorum.on_join_request = self._note_join_request
        self._request_stop_if_ending()
        self.job.progress, self.job.runs.latest = self.replica.job_step, id(self)

    def admit(self) -> None:
        """Admit the waiting joiners and send them the state. All workers must call it just before the same batch."""
        if ADMIT not in self._signals.agreed:
            return
        self._comm.instruments.stopwatch.pause()
        for policy in self.replica.local.policies.values() if self.replica.local else ():
            policy.finish_collectives()
        join_requests = self.job.quorum.joiners() if self._comm.rank == 0 else []
        self._signals.take(ADMIT)
        if self._comm.all_gather_object("the admission of workers", bool(join_requests))[0] and self.job.ending is None:
            self.job.admit(join_requests)
            self.feeds.close(self.job.view.ids)
            self.job.retry_on_reconfigure(lambda: self._hand_over(None))

    def enter(self) -> dict[str, Any]:
        """Join the running job and return a member's state. This worker stays detached until its first step."""
        self.replica.refresh()
        theirs = self.job.notes.fetch(_IDENTITY)
        if difference := self.identity.difference(self._settings, dict(self.data.readers), theirs):
            self.job.turn_away(f"This worker cannot join: {difference}.")
        prefetch = Prefetch(self.job, self.replica)
        self.job.enter(prefetch.advance)
        prefetch.finish(self._comm.timeout / 2)
        tensors, anchors = prefetch.holdings()
        data = self.job.retry_on_reconfigure(lambda: self._hand_over((list(tensors), anchors)))
        self.job.set_detached(True)
        try:
            state = files.load(io.BytesIO(data or b""))
        except pickle.UnpicklingError:
            unsafe = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data or b""))))
            raise CheckpointError(
                f"This worker cannot join: the training state holds {unsafe}, which is not unpickled from the network. "
                "Keep state as plain data, or allow the class with torch.serialization.add_safe_globals."
            ) from None
        if "failure" in state:
            raise CheckpointError(f"This worker cannot join: the training state cannot be saved: {state['failure']}")
        if self.job.founding.spans_hosts:
            hosts = len({member.host for member in self.job.view.members})
            log.info(f"{host_name()} has joined the job, which has {self._comm.world_size} workers on {hosts} host(s).")
        return dict(parcel.with_known(state, tensors))

    def heal(self, saved: dict[str, Any]) -> None:
        """Take over the other worker's counters, once the front end has loaded the rest of what ``enter`` returned."""
        heal.restore(self.replica, self.data, self.deferral.bookkeeping, saved)

    def _hand_over(self, holdings: Holdings | None) -> bytes | None:
        """Send each joiner the state, from its own host if possible: that is nearest and shares its local weights.

        A joiner passes what it has already, and a member None.
        """
        job, comm = self.job, self._comm
        by_rank = comm.all_gather_object(_HANDOVER, holdings)
        holders = [rank for rank, each in enumerate(by_rank) if each is None]
        if not holders:
            raise CommunicationError("All workers that had the training state are lost.", on_all_workers=True)
        hosts = [member.host for member in job.view.members]
        sources = {
            rank: min(holders, key=lambda holder, host=host: hosts[holder] != host)  # type: ignore[misc]
            for rank, host in enumerate(hosts)
            if rank not in holders
        }
        served = [by_rank[rank] for rank, source in sources.items() if source == comm.rank]
        return comm.send_recv(_HANDOVER, self._encode(served) if served else b"", sources)

    def _encode(self, joiners: list[Holdings]) -> bytes:
        """Serialise what these joiners lack. An error is sent in its place, so that only the joiner fails."""
        try:
            with self.job.alone():
                state = self.saved_state.state_dict(Scope.JOINER)
                state["replica"] = heal.capture(self.replica, self.data, self.deferral.bookkeeping)
                keys = set.intersection(*(set(keys_for(self.replica, *each).items()) for each in joiners))
                torch.save(parcel.without_known(state, dict(keys)), buffer := io.BytesIO())
        except Exception as error:
            torch.save({"failure": f"{type(error).__name__}: {error}"}, buffer := io.BytesIO())
        return buffer.getvalue()

    def _reports(self) -> dict[int, dict[str, Any]]:
        return {key: reader.report() for key, reader in self.data.readers.items()}

    def _note_join_request(self) -> None:
        self._signals.request(ADMIT)

    # Stopping

    def note_signal(self, is_for_all: bool = False) -> None:
        self._is_signalled, self._must_all_stop = True, self._must_all_stop or is_for_all
        self._signals.request_stop()

    def must_stop(self) -> bool:
        """Return whether the whole job must stop. If enough workers would remain, only those with a SIGTERM exit."""
        job = self.job
        if STOP not in self._signals.agreed:
            return False
        own = self._is_signalled, self._must_all_stop
        told, for_all = zip(*self._comm.all_gather_object("the agreement to stop", own), strict=True)
        groups = self._comm.layout.groups(len(told))
        signalled = [any(told[rank] for rank in group) for group in groups for _ in group]
        is_signalled = signalled[self._comm.rank]
        if job.ending is not None or any(for_all) or signalled.count(False) < job.min_workers:
            job.is_stopping = True
            job.announce_end()
            return True
        self._signals.take(STOP)
        if is_signalled:
            job.failed = True
            job.leave()
            raise SystemExit(STOPPED_STATUS)
        if self._is_signalled:
            self._signals.request(STOP)
        return False

    def failure(self, checkpoint: object, folder: str) -> CommunicationError:
        """Return the error that ends the job. If a network split cost it the folder, write a separate checkpoint."""
        if self.job.claims.is_lost:
            own = None if self._comm.rank else self.checkpoints.write(folder, f"half{self.job.view.name}-step=")
            checkpoint = self._comm.all_gather_object("the writing of a checkpoint", own)[0]
        return CommunicationError(f"{self.job.ending} The checkpoint is {checkpoint}", on_all_workers=True)

    def _request_stop_if_ending(self) -> None:
        if self.job.ending is not None:
            self._signals.request(STOP)
