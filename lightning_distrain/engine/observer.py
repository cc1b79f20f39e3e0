"""Measures one replica's steps, and provides its metrics and its profile."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import LBFGS

from lightning_distrain.averaging.norms import total_norm
from lightning_distrain.averaging.plan import plan_buckets
from lightning_distrain.comm.stopwatch import Phase
from lightning_distrain.data.training_data import TrainingData
from lightning_distrain.gradients.group import GradientGroup
from lightning_distrain.launch.command import sweep_number
from lightning_distrain.local_sgd.switch import has_plain_state
from lightning_distrain.log import log
from lightning_distrain.replica.replica import Replica
from lightning_distrain.telemetry.codecs import Codecs
from lightning_distrain.telemetry.diagnosis import diagnose
from lightning_distrain.telemetry.meter import Meter
from lightning_distrain.telemetry.metrics import TrainingMetrics, read_metrics
from lightning_distrain.telemetry.profile import Profile
from lightning_distrain.telemetry.report import ProfilingReport
from lightning_distrain.telemetry.situation import Situation
from lightning_distrain.telemetry.trace import Timeline

_DEFAULT_LOG_EVERY = 50
_PREFIX = "distrain/"


class Observer:
    """Times steps without waiting for other workers. A step is an update of the optimizer that updates most often."""

    def __init__(self, replica: Replica, data: TrainingData, meter: Meter) -> None:
        self.meter, self._data = meter, data
        self.profile: Profile | None = None
        self.loggers: Callable[[], Sequence[Any]] = tuple
        self.logged: Callable[[], Mapping[str, Any]] = dict
        """Returns the values that the script has logged last. Any thread may call it."""
        self.log_every = _DEFAULT_LOG_EVERY
        self.log_step: Callable[[], int] = lambda: self._steps
        """Returns the step number for the loggers. Under a ``Trainer``, it is Lightning's own count."""
        self.on_step: Callable[[], None] = lambda: None
        self.raw_bytes = 0
        """The bytes that this worker would have sent for its gradients in a plain all-reduce."""
        self._replica, self._settings = replica, replica.config.telemetry
        self._steps: int = 0
        self._saw_forward = False
        self._leader: GradientGroup | None = None
        self._updated_since_leader: list[GradientGroup] = []
        self._codecs: Codecs | None = None
        self._bytes_before: int | None = None
        self._bytes_at_close: int | None = None
        self._spans_at_close: list[Any] | None = None
        self._folder = self._settings.make_folder(sweep_number())
        if self._folder is not None:
            self.enable_profiling()
            replica.comm.job.end_callbacks.insert(0, self.close)  # End callbacks run in reverse, so this is last.

    def enable_profiling(self) -> None:
        self.profile = self.profile or Profile(self.meter)

    def note_work(self, phase: Phase = Phase.COMPUTE) -> None:
        if self._bytes_before is None:
            self._bytes_before = self._bytes_on_link()
        self.meter.enter(phase)

    def note_exchange(self) -> None:
        workers = self._replica.peers.world_size
        self.raw_bytes += sum(group.dense_bytes for group in self._replica.groups) * 2 * (workers - 1) // workers

    def pause(self) -> None:
        """Stop counting time towards steps until training continues."""
        self._replica.comm.instruments.stopwatch.pause()

    def outside_steps(self) -> AbstractContextManager[None]:
        return self._replica.comm.instruments.stopwatch.aside()

    def note_forward(self) -> None:
        self._saw_forward = True
        self.note_work()

    def note_step(self, updated: GradientGroup | None) -> None:
        """Record a call of the optimizer's step. ``updated`` is None if the step was held."""
        replica = self._replica
        if updated is not None and self._leads(updated):
            self._steps += 1
            self.meter.end_step(self._samples(), replica.sent_bytes)
            self._log_if_due()
            self.on_step()
        # A loader that is not ours is not timed, so the time until the next forward pass counts as data loading.
        if self._saw_forward and not self._data.epochs:
            self.meter.enter(Phase.DATA)
        self._saw_forward = False

    def metrics(self) -> TrainingMetrics:
        replica, job = self._replica, self._replica.comm.job
        if self._bytes_at_close is None:
            self.meter.catch_up()
        averagers = [group.averager for group in replica.groups]
        averagers += (
            [policy.averager for policy in replica.local.policies.values()] if replica.local is not None else []
        )
        norms = [group.norms for group in replica.groups if group.norms is not None]
        before, after = (math.hypot(*(float(pair[side]) for pair in norms)) if norms else None for side in (0, 1))
        sent = self._bytes_on_link() if self._bytes_at_close is None else self._bytes_at_close
        return read_metrics(
            self.meter,
            replica.comm.rank,
            bytes_raw=self.raw_bytes,
            bytes_sent=0 if self._bytes_before is None else sent - self._bytes_before,
            grad_norm_before=before,
            grad_norm_after=after,
            residual_norm=float(
                total_norm((each, 1.0) for averager in averagers for each in averager.feedback.residuals.values())
            ),
            learning_rate=next((update.applied_rate for update in replica.optimizer_steps.values()), None),
            mean_staleness=0.0 if replica.staleness is None else replica.staleness.mean,
            failures=job.failures,
            recovery_seconds=job.recovery_seconds,
        )

    def report(self) -> ProfilingReport | None:
        if self.profile is None:
            return None
        comm, spans = self._replica.comm, self._spans_at_close
        with self.outside_steps():
            if spans is None:
                self.meter.catch_up()
                spans = list(comm.instruments.stopwatch.spans)
            return diagnose(self.profile, self.situation(), Timeline(comm.rank, self.meter.own_stats.host, spans))

    def situation(self) -> Situation:
        replica, updates = self._replica, list(self._replica.optimizer_steps.values())
        *owned, spare = replica.groups
        trained = [each for group in replica.groups for each in group.parameters.values() if each.requires_grad]
        if (codecs := Codecs(trained, replica.comm.device)).shapes != getattr(self._codecs, "shapes", None):
            self._codecs = codecs
        assert self._codecs is not None
        is_ordinary = bool(updates) and not any(
            isinstance(update.optimizer, LBFGS) or update.group.borrowed for update in updates
        )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        busy = torch.get_num_threads() if replica.comm.device.type == "cpu" else 1
        return Situation(
            config=replica.config,
            in_force=replica.in_force,
            compressor=updates[0].group.averager.compressor if updates else None,
            codecs=self._codecs,
            tail_share=self._tail_share(),
            micro_batches=self._data.accumulation,
            batch_size=next(iter(self._data.loader_batch_sizes), None),
            loader_workers=self._data.loader_workers,
            spare_cores=max(0, cores // replica.comm.job.placement.local_size - busy),
            loader_cpu_share=replica.comm.instruments.stopwatch.loader_cpu_share,
            round_trip=max(replica.comm.job.status.round_trips.values(), default=0.0),
            may_compress=is_ordinary,
            may_step_alone=is_ordinary
            and len(owned) == 1
            and not any(each.requires_grad for each in spare.parameters.values())
            and has_plain_state(updates[0].optimizer),
        )

    def close(self) -> None:
        """Freeze the metrics, and on worker 0 write the profile if a folder is set for it."""
        if self._bytes_at_close is not None:
            return
        comm = self._replica.comm
        self.pause()
        self.meter.catch_up()
        self._bytes_at_close, self._spans_at_close = self._bytes_on_link(), list(comm.instruments.stopwatch.spans)
        if self.close in comm.job.end_callbacks:
            comm.job.end_callbacks.remove(self.close)
        if self._folder is not None and comm.rank == 0 and self._steps and (report := self.report()) is not None:
            try:
                log.info(f"{report}\n\nThe profile is {report.save(self._folder)}")
            except OSError as error:
                log.warning(f"{report}\n\nThe profile could not be written to {self._folder}: {error}")

    def _samples(self) -> int:
        return self._data.weights.samples

    def _leads(self, group: GradientGroup) -> bool:
        """Return whether this group's updates count as steps. It leads once it updates twice without the leader."""
        if self._leader is None or group is self._leader or group in self._updated_since_leader:
            self._leader, self._updated_since_leader = group, []
        else:
            self._updated_since_leader.append(group)
        return group is self._leader

    def _log_if_due(self) -> None:
        wanted, replica = self._settings.log_every, self._replica
        every = self.log_every if wanted is None else wanted
        if not every or self._steps % every or replica.comm.rank or not ((loggers := self.loggers()) or wanted):
            return
        figures = self.metrics().as_dict()
        for logger in loggers:
            logger.log_metrics({_PREFIX + name: value for name, value in figures.items()}, step=self.log_step())
            logger.save()
        if not loggers:
            log.info(" ".join(f"{name}={value:.6g}" for name, value in figures.items() if "/" not in name))

    def _bytes_on_link(self) -> int:
        instruments = self._replica.comm.instruments
        return instruments.traffic.bytes_sent - instruments.bytes_within_hosts

    def _tail_share(self) -> float:
        """Estimate the share of the gradients that is unsent when backward ends: the last bucket and a half."""
        group = self._replica.groups[0]
        names = sorted(group.active, key=lambda name: -group.averager.order.get(name, 0))[::-1]
        sizes = [
            sum(group.active[name].nbytes for name in bucket)
            for bucket in plan_buckets({name: group.active[name] for name in names}, None)
        ]
        return (sizes[-1] + sum(sizes[-2:-1]) / 2) / sum(sizes) if any(sizes) else 1.0
