"""Decides which setting ``auto_tune`` takes, and when it measures again. It changes nothing itself."""

import math
from typing import NamedTuple

from lightning_distrain.telemetry.costs import (
    HIDDEN_SHARE,
    LEAST_GAIN,
    Cluster,
    Setting,
    Workload,
    allowance,
    gentlest,
    is_worth_leaving,
)
from lightning_distrain.telemetry.meter import Meter

FIRST_STEPS = 4
CONFIRM_SECONDS = 10.0
"""The time after which a second measurement must confirm a change before the setting is replaced."""
RECHECK_SECONDS = 60.0
"""The least time between routine measurements. Compressed traffic does not show that the link has become faster."""
_MOST_SHARE_FOR_MEASURING, _MOST_SHARE_FOR_CONFIRMING = 0.005, 0.02
_SLOWDOWN_SHARE = 0.15
# Between these multiples of the allowance, a setting stays.
_RELAX_BELOW, _TIGHTEN_ABOVE = 0.7, 1.5
_SLOW_BYTES_PER_SECOND, _LONG_EXCHANGE_SECONDS = 2.5e9 / 8, 0.2


def should_start_compressed(model_bytes: float, cluster: Cluster) -> bool:
    """Return whether to compress before any step is timed: only if the link is slow and an exchange is long."""
    seconds = 2 * model_bytes * (cluster.workers - 1) / cluster.workers / cluster.bytes_per_second
    # On a fast link, a long exchange means a large model, which leaves no room for residuals.
    is_slow = cluster.bytes_per_second < _SLOW_BYTES_PER_SECOND and seconds > _LONG_EXCHANGE_SECONDS
    return is_slow and not cluster.is_one_host


def reconsider(present: Setting, choices: list[Setting], workload: Workload, cluster: Cluster) -> Setting:
    """Return another setting if the present one is clearly too slow or needlessly harsh, or else the present one."""
    cost, limit = present.cost_seconds(workload, cluster), allowance(present, workload, cluster)
    # The margin keeps a link near the threshold from switching back and forth.
    if not is_worth_leaving(choices, workload, cluster, LEAST_GAIN / 2):
        return choices[0]
    if cost > _TIGHTEN_ABOVE * limit:
        best = gentlest(choices, workload, cluster)
        return best if best.cost_seconds(workload, cluster) < cost - limit / 2 else present
    for choice in choices:
        if str(choice) == str(present):
            break
        if choice.cost_seconds(workload, cluster) <= _RELAX_BELOW * allowance(choice, workload, cluster):
            return choice
    return present


def pause_after(measuring_seconds: float, is_first: bool, is_unsure: bool, is_gentlest: bool) -> float:
    """Return the seconds until the next measurement, which comes sooner if transfers slow down."""
    if is_gentlest and not is_unsure:
        return math.inf  # A faster link would change nothing.
    if is_unsure:
        return CONFIRM_SECONDS
    if is_first:
        return max(CONFIRM_SECONDS, measuring_seconds / _MOST_SHARE_FOR_CONFIRMING)
    return max(RECHECK_SECONDS, measuring_seconds / _MOST_SHARE_FOR_MEASURING)


def explain(chosen: Setting, choices: list[Setting], workload: Workload, cluster: Cluster) -> str:
    def share(setting: Setting) -> str:
        return f"{setting.cost_seconds(workload, cluster) / workload.seconds:.0%}"

    if cluster.workers == 1:
        return f"auto_tune chose: {chosen}.\n  One worker has nothing to send."
    text = f"auto_tune chose: {chosen}.\n  The link carries {8e-6 * cluster.bytes_per_second:,.0f} Mbit/s between "
    text += f"{cluster.workers} workers, and a step works for {1000 * workload.seconds:,.1f} ms. "
    if (delay := min(each.delay_seconds(cluster) for each in choices or [chosen])) > HIDDEN_SHARE * workload.seconds:
        text += f"A round trip takes {2000 * cluster.latency:,.0f} ms, and that delay alone would add "
        text += f"{delay / workload.seconds:.0%} to an exchange in every step. "
    added = chosen.added_seconds(workload, cluster)
    text += f"Communication should add {1000 * added:,.1f} ms ({added / workload.seconds:.0%})"
    if (further := chosen.steps_needed(cluster) - 1) >= 0.005:
        text += f", and the same loss should take {further:.0%} more steps"
    if cluster.is_one_host:
        return text + ". On one host, it never changes the result."
    if choices[:1] == [chosen] and added > allowance(chosen, workload, cluster):
        return text + f". No other setting would save {LEAST_GAIN:.0%} of a step."
    text += ". No setting costs much less" * (
        chosen.cost_seconds(workload, cluster) > allowance(chosen, workload, cluster)
    )
    gentler = choices[: choices.index(chosen)] if chosen in choices else []
    if not gentler:
        return text + "."
    nearest = min(gentler, key=lambda each: each.cost_seconds(workload, cluster))
    passed_over = "; ".join(dict.fromkeys(f"{each}: {share(each)}" for each in (gentler[0], nearest)))
    return text + f".\n  Gentler settings would add more to the time to the same loss ({passed_over})."


class _Look(NamedTuple):
    seconds: float
    steps: float
    transfer: float


class Watch:
    """Tells one worker when the link should be measured again. Its clock is the time spent in steps."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._due = CONFIRM_SECONDS
        self._usual_transfer = self._latest_transfer = 0.0
        self._look = self._now()

    def note_measurement(self, pause: float, expected_transfer: float, has_changed: bool) -> None:
        self._look = self._now()
        self._due = self._look.seconds + pause
        # A slowdown that the measurement did not confirm must not keep triggering new measurements.
        self._usual_transfer = expected_transfer if has_changed else max(expected_transfer, self._latest_transfer)

    def is_due(self) -> bool:
        totals, earlier = self._meter.totals, self._look
        if totals.seconds - earlier.seconds >= CONFIRM_SECONDS and totals.steps > earlier.steps:
            now = self._now()
            self._look, self._latest_transfer = now, (now.transfer - earlier.transfer) / (now.steps - earlier.steps)
            if self._latest_transfer > self._usual_transfer + _SLOWDOWN_SHARE * self._meter.recent_step.work:
                self._due = now.seconds
        return totals.seconds >= self._due

    def _now(self) -> _Look:
        self._meter.read_stats()
        return _Look(self._meter.totals.seconds, self._meter.totals.steps, self._meter.transfer_seconds)
