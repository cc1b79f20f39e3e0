"""Recommends a change for each bottleneck, and predicts the step time with it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import harmonic_mean
from typing import Any, NamedTuple

from lightning_distrain.config.presets import PRESETS
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.telemetry.costs import gentlest
from lightning_distrain.telemetry.findings import Bottleneck, Recommendation
from lightning_distrain.telemetry.forecast import Forecast
from lightning_distrain.telemetry.overrides import as_overrides, changed, settings_for
from lightning_distrain.telemetry.situation import Situation
from lightning_distrain.telemetry.worker_stats import Totals

_WORTHWHILE_GAIN = 1.05
_MOST_LOADER_WORKERS = 32


class _Case(NamedTuple):
    bottleneck: Bottleneck
    step_seconds: float
    workers: list[Totals]
    forecast: Forecast
    situation: Situation


class _Idea(NamedTuple):
    advice: str
    seconds: float
    settings: dict[str, Any]
    other_overrides: tuple[str, ...] = ()


def recommend(
    causes: list[Bottleneck], step_seconds: float, workers: list[Totals], forecast: Forecast, situation: Situation
) -> Iterator[Recommendation]:
    given = set()
    for cause in causes:
        for idea in _IDEAS[cause.kind](_Case(cause, step_seconds, workers, forecast, situation)):
            try:
                replace(situation.config, **idea.settings)
            except ConfigurationError:
                continue
            overrides = as_overrides(situation.config, idea.settings) + idea.other_overrides
            if overrides and overrides not in given and step_seconds >= _WORTHWHILE_GAIN * idea.seconds:
                given.add(overrides)
                yield Recommendation(
                    bottleneck=cause.kind,
                    advice=idea.advice,
                    overrides=overrides,
                    settings=idea.settings,
                    predicted_step_seconds=idea.seconds,
                    predicted_gain=step_seconds / idea.seconds,
                )


def _for_communication(case: _Case) -> Iterator[_Idea]:
    forecast, config = case.forecast, case.situation.config
    cluster, choices = forecast.cluster, forecast.choices
    if cluster.hosts < cluster.workers and config.sync_strategy == "all_reduce":
        choices = [each for choice in choices for each in (choice, replace(choice, is_hierarchical=True))]
    in_every_step = [choice for choice in choices if choice.period == 1]
    for among in filter(None, (choices, in_every_step)):
        setting = gentlest(among, forecast.workload, cluster)
        what = "weight changes" if setting.period > 1 else "gradients"
        further = f" The same loss should take {setting.steps_needed(cluster) - 1:.0%} more steps."
        advice = f"Send {what}: {setting}." + further * (setting.steps_needed(cluster) > 1.05)
        yield _Idea(advice, forecast.step_seconds(setting, cluster), settings_for(setting, config))


def _for_data(case: _Case) -> Iterator[_Idea]:
    """Suggest enough loader processes to load the batches while the step computes."""
    situation, waited = case.situation, case.bottleneck.seconds
    rest = case.step_seconds - waited
    loading = situation.loader_workers * case.step_seconds or waited
    count = min(_MOST_LOADER_WORKERS, math.ceil(loading / rest) + 1)
    on_cpu = waited * situation.loader_cpu_share
    # Without spare cores, a loader that computes takes its time from the step.
    seconds = max(rest, loading / count, on_cpu / situation.spare_cores if situation.spare_cores else rest + on_cpu)
    advice = f"Load batches in the background, with DataLoader(num_workers={count})."
    yield _Idea(advice, seconds, {}, (f"data.num_workers={count}",))


def _for_a_slow_worker(case: _Case) -> Iterator[_Idea]:
    forecast, config = case.forecast, case.situation.config
    if not case.situation.may_step_alone or config.sync_strategy == "asynchronous":
        return
    preset = PRESETS["uneven_machines"]
    setting = replace(forecast.setting, period=preset["sync_frequency"], fragments=1, is_hierarchical=False)
    setting = replace(setting, **preset["local_steps"])
    added = setting.added_seconds(forecast.workload, forecast.cluster)
    yield _Idea(
        f"Mend worker {case.bottleneck.worker}; or train asynchronously, so that the others take more batches.",
        harmonic_mean([worker.work + added for worker in case.workers]),
        settings_for(setting, config) | changed(config, preset),
    )


def _for_memory(case: _Case) -> Iterator[_Idea]:
    size, micro_batches = case.situation.batch_size, case.situation.micro_batches
    if size is not None and size % 2 == 0:
        yield _Idea(
            "Take each batch in two halves, which needs less memory and gives the same gradient.",
            case.step_seconds - case.bottleneck.seconds,
            {"batch_size_per_worker": size // 2, "gradient_accumulation_steps": 2 * micro_batches},
        )


_IDEAS: dict[str, Callable[[_Case], Iterator[_Idea]]] = {
    "communication": _for_communication,
    "data": _for_data,
    "slow_worker": _for_a_slow_worker,
    "memory": _for_memory,
}
