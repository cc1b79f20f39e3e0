"""The workers' timelines in the Trace Event format, which Perfetto opens."""

from typing import Any, NamedTuple

from lightning_distrain.comm.stopwatch import Phase, Span

_NAMES = {phase: phase.name.lower() for phase in Phase} | {Phase.BLOCKED: "transfer or waiting"}


class Timeline(NamedTuple):
    rank: int
    host: str
    spans: list[Span]


def trace_of(timelines: list[Timeline]) -> dict[str, Any]:
    origin = min((each.spans[0].end - each.spans[0].seconds for each in timelines if each.spans), default=0.0)
    events: list[dict[str, Any]] = []
    for number, (rank, host, spans) in enumerate(sorted(timelines, key=lambda each: each.rank), start=1):
        track = {"pid": number, "tid": number}
        events.append({"ph": "M", "name": "process_name", "args": {"name": f"worker {rank} on {host}"}} | track)
        events.append({"ph": "M", "name": "thread_name", "args": {"name": "training"}} | track)
        free_from = 0
        for span in spans:
            # Perfetto drops slices that overlap, as they may by rounding.
            start = max(free_from, round(1e6 * (span.end - span.seconds - origin)))
            if (end := round(1e6 * (span.end - origin))) > start:
                events.append({"ph": "X", "name": _NAMES[Phase(span.phase)], "ts": start, "dur": end - start} | track)
                free_from = end
    return {"traceEvents": events, "displayTimeUnit": "ms"}
