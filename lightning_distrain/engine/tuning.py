"""``auto_tune``: the workers measure together between two steps, and all apply worker 0's choice."""

import time
from dataclasses import replace
from itertools import pairwise
from typing import Any

from lightning_distrain.comm.signals import TUNE, Signals
from lightning_distrain.config import COMPRESSION_FIELDS, compressor_for, leaves_compression, leaves_frequency
from lightning_distrain.engine.observer import Observer
from lightning_distrain.gradients.saved_state import saved_compressor
from lightning_distrain.log import log
from lightning_distrain.replica.optimizer_states import OptimizerStates
from lightning_distrain.replica.replica import Replica
from lightning_distrain.telemetry import overrides, tuner
from lightning_distrain.telemetry.costs import Cluster, gentlest
from lightning_distrain.telemetry.probe import measure_link
from lightning_distrain.telemetry.worker_stats import Totals

_LABEL = "auto_tune's choice"
_LATEST_STEPS = 9


class Tuning:
    """Chooses compression and sync frequency. Worker 0 asks for a measurement by a signal, so no step needs a vote."""

    def __init__(self, replica: Replica, observer: Observer, signals: Signals, states: OptimizerStates) -> None:
        self.choice: dict[str, Any] | None = None
        """The chosen values for the config fields that the user has left unset."""
        self._replica, self._observer, self._meter, self._signals = replica, observer, observer.meter, signals
        states.restore_tuned = self.restore
        self._watch = tuner.Watch(self._meter)
        self._members = replica.comm.job.members
        self._was_unsure = False
        self._at_start: Cluster | None = None
        """The measurement of the link from before training, kept until the first choice is made."""
        self._seconds_at_start = 0.0

    def start(self) -> None:
        """Measure the link, and start with compression if it is slow, so that the first timed steps are not slow."""
        replica, comm = self._replica, self._replica.comm
        has_begun = any(update.updates or update.skipped for update in replica.optimizer_steps.values())
        if has_begun or comm.job.is_detached or self.choice is not None or not leaves_compression(replica.config):
            return
        with self._observer.outside_steps():
            started = time.monotonic()
            self._at_start = comm.run_atomic(lambda: measure_link(comm, self._model_bytes()))
            self._seconds_at_start = time.monotonic() - started
            self._members = comm.job.members
            is_slow = tuner.should_start_compressed(self._model_bytes(), self._at_start)
            if is_slow and self._observer.situation().may_compress:
                self._put_in_force({"gradient_compression": True}, is_loaded=False)

    def after_step(self) -> None:
        replica = self._replica
        if TUNE in self._signals.agreed:
            with self._observer.outside_steps():
                self._meet()
            self._signals.take(TUNE)  # Only now, as a fragment that arrives meanwhile may repeat the request.
        elif replica.comm.rank == 0 and self._meter.totals.steps >= tuner.FIRST_STEPS:
            has_other_members = replica.comm.job.members != self._members
            if self._is_first or has_other_members or self._watch.is_due():
                self._signals.request(TUNE)

    def restore(self, choice: dict[str, Any] | None) -> None:
        """Apply a choice from a checkpoint or another worker, except for fields that the user has set since."""
        if choice is None:
            return
        if choice.get("compressor") is not None:
            saved_compressor(choice["compressor"])  # Refuse a compressor that names code before the config can load it.
        config = self._replica.config
        unset = COMPRESSION_FIELDS * leaves_compression(config) + overrides.FREQUENCY_FIELDS * leaves_frequency(config)
        choice = {name: value for name, value in choice.items() if name in unset}
        if choice.get("sync_frequency", 1) > 1:
            timing = {key: each for key, each in choice["local_steps"].items() if key in ("overlap", "fragments")}
            choice["local_steps"] = overrides.given_in(replace(config.local_steps, **timing))
        self._put_in_force(choice, is_loaded=True)

    @property
    def _is_first(self) -> bool:
        return self.choice is None or self._at_start is not None

    def _model_bytes(self) -> int:
        parameters = (each for group in self._replica.groups for each in group.parameters.values())
        return sum(each.nbytes for each in parameters if each.requires_grad)

    def _meet(self) -> None:
        replica, comm = self._replica, self._replica.comm
        if replica.local is not None:
            replica.local.settle()  # Otherwise the measurement would share the link with a pending fragment.
        self._meter.catch_up()
        situation, started = self._observer.situation(), time.monotonic()

        def measure() -> Any:
            # A joiner lacks the first measurement, but then all workers see changed members and measure again.
            known = self._at_start if comm.job.members == self._members else None
            cluster = known or measure_link(comm, self._model_bytes())
            return cluster, comm.all_gather_object(_LABEL, [self._typical_step(), situation.may_step_alone])

        cluster, answers = comm.run_atomic(measure)
        seconds, steps = time.monotonic() - started, [Totals(*step) for step, _ in answers]
        situation = replace(situation, may_step_alone=all(may for _, may in answers))
        mean = Totals(*(sum(column) / len(steps) for column in zip(*steps, strict=True)))
        workload = situation.workload(max(steps, key=lambda step: step.work))

        def decide() -> dict[str, Any]:
            present = situation.setting(mean, cluster.workers, cluster.hosts)
            free = leaves_compression(replica.config), leaves_frequency(replica.config)
            present = replace(present, is_period_pinned=not free[1])
            choices = situation.choices(present, *free)
            if cluster.workers == 1:
                wanted = choices[0]
            elif self._is_first:
                wanted = gentlest(choices, workload, cluster)
            else:
                wanted = tuner.reconsider(present, choices, workload, cluster)
            differs = str(wanted) != str(present)
            changes = self._is_first or (differs and self._was_unsure)
            chosen = wanted if changes else present
            choice = overrides.compression_of(chosen.codec) if free[0] else {}
            choice |= overrides.frequency_of(chosen, replica.config) if free[1] else {}
            pins = overrides.as_written(replica.config, overrides.settings_for(chosen, replica.config))
            why = f"{tuner.explain(chosen, choices, workload, cluster)}\n  To pin it: {pins}"
            return {
                "choice": choice if changes else None,
                "why": why if changes else "",
                "is_unsure": differs and not changes,
                "is_gentlest": str(chosen) == str(choices[0]),
                "transfer": chosen.exposed_seconds(workload, cluster),
            }

        # Only worker 0 decides, so the others need not time the codecs.
        decision = comm.run_atomic(lambda: comm.all_gather_object(_LABEL, None if comm.rank else decide())[0])
        has_changed, is_first = decision["choice"] is not None, self._is_first
        self._at_start = None
        if has_changed:
            self._put_in_force(decision["choice"], is_loaded=False)
            if comm.rank == 0:
                log.info(decision["why"])
        self._was_unsure, self._members = decision["is_unsure"], comm.job.members
        pause = tuner.pause_after(
            seconds + self._seconds_at_start * is_first, is_first, self._was_unsure, decision["is_gentlest"]
        )
        self._watch.note_measurement(pause, decision["transfer"], has_changed)

    def _typical_step(self) -> list[float]:
        """Return the lower quartile of recent steps, to ignore warm-up, but the mean of their bytes and encoding."""
        recent = list(self._meter.recent)[-_LATEST_STEPS - 1 :]
        steps = [later.since(earlier) for earlier, later in pairwise(recent)] or [Totals()]
        typical = Totals(*(sorted(column)[len(steps) // 4] for column in zip(*steps, strict=True)))
        mean = self._meter.recent_step
        return list(typical._replace(payload_bytes=mean.payload_bytes, encoding=mean.encoding))

    def _put_in_force(self, choice: dict[str, Any], is_loaded: bool) -> None:
        replica, self.choice = self._replica, choice
        no_period_yet: dict[str, Any] = {"local_steps": {}} if leaves_frequency(replica.config) else {}
        earlier, config = replica.in_force, replace(replica.config, auto_tune=False, **(no_period_yet | choice))
        replica.in_force = config
        for update in replica.optimizer_steps.values():
            update.tuned = choice
        if repr(compressor := compressor_for(config)) != repr(compressor_for(earlier)):
            averagers = [update.group.averager for update in replica.optimizer_steps.values()]
            for averager in averagers + [
                policy.averager for policy in (replica.local.policies.values() if replica.local else ())
            ]:
                averager.use(compressor)
        if replica.local is not None:
            replica.local.reconfigure(config, is_loaded)
        if config != earlier and self._observer.profile is not None:
            self._observer.profile.start_afresh()
