"""Renders a profiling report as one HTML page with SVG plots. Every text goes through ``_tag``, which escapes it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from html import escape

from lightning_distrain.telemetry.figures import Figures
from lightning_distrain.telemetry.findings import Recommendation, StepTimes
from lightning_distrain.telemetry.overrides import for_a_shell

NAMES = {
    "communication": "communication",
    "compute": "compute",
    "data": "data loading",
    "slow_worker": "a slow worker",
    "memory": "memory",
}
_PARTS = [part.name for part in fields(StepTimes)]
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 760, 220, 70, 36
_MOST_WORKERS = 64
_PROJECTED_WORKERS = (2, 8, 64, 256, 1024)
_PROJECTED_GIGABITS = (0.1, 1, 10, 100)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_STYLE = """
:root{color-scheme:light dark}body{font:15px/1.5 system-ui,sans-serif;max-width:780px;margin:2em auto;padding:0 1em}
h2{margin-top:1.6em}.scroll{overflow-x:auto}table{border-collapse:collapse;width:100%}
th,td{padding:.3em .6em;border-bottom:1px solid #8884;text-align:right;white-space:nowrap}
th:first-child,td:first-child,.text :is(th,td):last-child{text-align:left;white-space:normal}
code{display:block;padding:.5em;background:#8882;user-select:all;overflow-wrap:anywhere}
svg{width:100%;height:auto}svg text{font-size:12px;fill:currentColor}line{stroke:#8885}
.key{margin-right:1em;white-space:nowrap}.key:before{content:"";display:inline-block;width:.8em;height:.8em;
margin-right:.3em;background:var(--colour)}rect{fill:var(--colour)}
.data{--colour:#009e73}.compute{--colour:#0072b2}.encoding{--colour:#cc79a7}.transfer{--colour:#d55e00}
.waiting{--colour:#e69f00}
"""


class _Markup(str):
    """HTML that ``_tag`` must not escape again."""


def headline(report: Figures) -> str:
    text = f"{len(report.workers)} worker{'s' * (len(report.workers) > 1)}, "
    text += f"{report.steps} step{'s' * (report.steps > 1)} ({report.setting}): "
    text += f"{1000 * report.step_seconds:,.1f} ms each, {report.samples_per_second:,.0f} samples/s, "
    return text + f"efficiency {report.efficiency:.0%}"


def verdict(report: Figures) -> str:
    if report.cause is None:
        return "No bottleneck: nothing but compute takes a fifth of the step."
    return f"Bottleneck: {NAMES[report.cause.kind]}."


def prediction(recommendation: Recommendation) -> str:
    seconds, gain = recommendation.predicted_step_seconds, recommendation.predicted_gain
    return f"Predicted: {1000 * seconds:,.1f} ms, {gain:.2f} times as fast."


def render(report: Figures) -> str:
    head = [
        _Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'),
        _Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none';style-src 'unsafe-inline'">"""
        ),
        _tag("title", "Training profile"),
        _tag("style", _Markup(_STYLE)),
    ]
    body = [_tag("h1", "Training profile"), *(_sections(report) if report.steps else [_tag("p", str(report))])]
    return "<!doctype html>" + _tag("html", _tag("head", *head), _tag("body", *body), lang="en")


def _sections(report: Figures) -> Iterable[_Markup]:
    yield _tag("p", headline(report) + ".")
    if report.link_gigabits is not None:
        link = f"The link carried {1000 * report.link_gigabits:,.0f} Mbit/s while in use"
        yield _tag("p", f"{link}, and {report.hidden_share:.0%} of the transfer was hidden behind other work.")
    yield _tag("h2", verdict(report).removesuffix("."))
    rows = [
        [NAMES[each.kind], f"{1000 * each.seconds:,.1f}", f"{each.share:.0%}", each.detail]
        for each in report.bottlenecks
    ]
    yield _table(["Cost", "ms", "Share", "What"], rows, "text")
    if report.recommendations:
        yield _tag("h2", "Recommendations")
        items = (
            _tag("li", _tag("p", f"{each.advice} {prediction(each)}"), _tag("code", for_a_shell(each.overrides)))
            for each in report.recommendations
        )
        yield _tag("ol", *items)

    legend = _tag("p", *(_tag("span", part, class_=f"key {part}") for part in _PARTS))
    slowest_first = sorted(report.workers, key=lambda worker: -worker.times.data - worker.times.compute)
    workers = sorted(slowest_first[:_MOST_WORKERS], key=lambda worker: worker.rank)
    yield _tag("h2", "Workers" if len(workers) == len(report.workers) else f"The {len(workers)} slowest workers")
    yield from (legend, _bars([(worker.rank, worker.times) for worker in workers], "worker"))
    rows = [
        [
            f"{each.rank} on {each.host}",
            *(f"{1000 * seconds:,.1f} ms" for seconds in astuple(each.times)),
            *(f"{each.utilization:.0%}", f"{each.memory_bytes / 1e6:,.0f} MB"),
        ]
        for each in workers
    ]
    yield _table(["Worker", *_PARTS, "utilization", "memory"], rows)
    yield from (_tag("h2", "Over time"), legend, _bars([(point.step, point.times) for point in report.trend], "step"))

    if report._forecast is None:
        return
    yield _tag("h2", "Projection")
    yield _tag("p", "Computed from this profile, not measured: the efficiency with these settings, and with auto_tune.")
    rows = [
        [f"{count:,}", *(_projected(report, count, gigabits) for gigabits in _PROJECTED_GIGABITS)]
        for count in _PROJECTED_WORKERS
    ]
    yield _table(["Hosts, of one worker", *(f"{gigabits:g} Gbit/s" for gigabits in _PROJECTED_GIGABITS)], rows)


def _projected(report: Figures, workers: int, gigabits: float) -> str:
    there = report.project(workers, gigabits, workers_per_host=1)
    return f"{there.efficiency:.0%}, {there.efficiency * there.step_seconds / there.tuned_step_seconds:.0%}"


def _bars(bars: Sequence[tuple[int, StepTimes]], axis: str) -> _Markup:
    """Draw step times as stacked bars, in milliseconds."""
    highest = 1000 * max(times.total for _, times in bars)
    power = 10.0 ** math.floor(math.log10(highest / 4))
    tick = next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= highest)
    floor, ticks = _HEIGHT - _BOTTOM, math.ceil(highest / tick)
    scale, slot = (floor - 10) / (ticks * tick), (_WIDTH - _LEFT) / len(bars)
    shapes = []
    for index in range(ticks + 1):
        y = floor - index * tick * scale
        shapes.append(_tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y))
        shapes.append(_tag("text", f"{index * tick:,g} ms", x=_LEFT - 6, y=y + 4, text_anchor="end"))
    for index, (label, times) in enumerate(bars):
        middle, width, y = _LEFT + (index + 0.5) * slot, min(0.85 * slot, 90), float(floor)
        for part, seconds in zip(_PARTS, astuple(times), strict=True):
            y -= (height := 1000 * seconds * scale)
            hint = _tag("title", f"{axis} {label}: {part} {1000 * seconds:,.1f} ms")
            shapes.append(_tag("rect", hint, class_=part, x=middle - width / 2, y=y, width=width, height=height))
        if index % math.ceil(len(bars) / 10) == 0:
            shapes.append(_tag("text", f"{label:,}", x=middle, y=floor + 15, text_anchor="middle"))
    shapes.append(_tag("text", axis, x=(_LEFT + _WIDTH) / 2, y=_HEIGHT - 3, text_anchor="middle"))
    return _tag("svg", *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"Step time by {axis}")


def _table(header: list[str], rows: list[list[str]], kind: str = "figures") -> _Markup:
    lines = [_tag("tr", *(_tag("th", cell) for cell in header))]
    lines += [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("div", _tag("table", *lines, class_=kind), class_="scroll")


def _tag(name: str, *children: str, **attributes: str | float) -> _Markup:
    listed = "".join(
        f' {key.strip("_").replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 2)}"'
        for key, value in attributes.items()
    )
    inside = "".join(child if isinstance(child, _Markup) else escape(child) for child in children)
    return _Markup(f"<{name}{listed}>{inside}</{name}>")
