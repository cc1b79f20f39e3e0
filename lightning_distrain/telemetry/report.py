"""``ProfilingReport``: what ``get_profiling_report()`` returns."""

import json
import os
from dataclasses import asdict, astuple, fields, replace
from pathlib import Path
from typing import Any

from lightning_distrain.telemetry import page
from lightning_distrain.telemetry.figures import Figures
from lightning_distrain.telemetry.findings import StepTimes
from lightning_distrain.telemetry.overrides import for_a_shell
from lightning_distrain.telemetry.trace import trace_of

_FORMAT_VERSION = 1
_MOST_PRINTED_WORKERS = 8


class ProfilingReport(Figures):
    """Where the time of a step goes, and what would help, as ``get_profiling_report()`` returns it.

    Times are seconds for one step of the mean worker. They cover the steps since the workers or ``auto_tune``'s choice
    last changed, without the first two. Printing the report shows a short table.

    Args:
        steps: The number of steps that the figures cover.
        setting: The compression and the frequency of exchanges, in words.
        step_seconds: The time of a step.
        times: The five parts of that time: data, compute, encoding, transfer and waiting.
        efficiency: The step rate as a share of that without communication.
        samples_per_second: The throughput of the whole job.
        hidden_share: The share of the time with a transfer under way that overlapped with work. None on one worker.
        link_gigabits: The Gbit/s that the link carried while in use. A link that is no bottleneck may be faster.
        workers: The figures of each worker.
        trend: The figures at up to 128 points of the run.
        bottlenecks: All that cost at least 5% of a step, the costliest first.
        cause: The first bottleneck other than compute that costs at least 20%. None: the job is healthy.
        recommendations: The changes that should help, each with its predicted step time.

    Example:
        >>> strategy.enable_profiling()
        >>> ...  # Train for some steps.
        >>> report = strategy.get_profiling_report()
        >>> print(report, report.project(workers=256, gigabits=10, workers_per_host=8))
        >>> report.save("profile")
    """

    def as_dict(self) -> dict[str, Any]:
        figures = asdict(replace(self, _forecast=None, _timelines=[]))
        return {"format_version": _FORMAT_VERSION} | {key: part for key, part in figures.items() if key[0] != "_"}

    def save_json(self, path: str | os.PathLike[str]) -> Path:
        return _write(path, json.dumps(self.as_dict(), indent=1, default=repr))

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the report as one HTML page, which loads nothing else and runs no script. Return its path."""
        return _write(path, page.render(self))

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the latest steps of all workers as a trace that Perfetto opens. Return its path."""
        return _write(path, json.dumps(trace_of(self._timelines)))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write ``profile.json``, ``profile.html`` and ``trace.json`` into ``folder``. Return the page's path."""
        self.save_json(Path(folder, "profile.json"))
        self.save_trace(Path(folder, "trace.json"))
        return self.save_html(Path(folder, "profile.html"))

    def __str__(self) -> str:
        if not self.steps:
            return "No profile yet: the workers have not told each other of a step since profiling began."
        lines = [page.headline(self), ""]
        lines.append(f"{'ms':<12}" + "".join(f"{part.name:>10}" for part in fields(StepTimes)) + f"{'memory':>11}")
        slowest_first = sorted(self.workers, key=lambda worker: -worker.times.data - worker.times.compute)
        for worker in sorted(slowest_first[:_MOST_PRINTED_WORKERS], key=lambda worker: worker.rank):
            times = "".join(f"{1000 * seconds:>10,.1f}" for seconds in astuple(worker.times))
            lines.append(f"{f'worker {worker.rank}':<12}{times}{worker.memory_bytes / 1e6:>8,.0f} MB")
        if (hidden := len(self.workers) - _MOST_PRINTED_WORKERS) > 0:
            lines.append(f"and {hidden} faster")
        lines += ["", page.verdict(self)]
        lines += [f"  {each.share:>4.0%}  {page.NAMES[each.kind]}: {each.detail}" for each in self.bottlenecks]
        for number, each in enumerate(self.recommendations, start=1):
            lines += ["", f"{number}. {each.advice} {page.prediction(each)}", f"   {for_a_shell(each.overrides)}"]
        return "\n".join("".join(filter(str.isprintable, line)) for line in lines)


def _write(path: str | os.PathLike[str], text: str) -> Path:
    """Write a file atomically, even if several workers write it at once. Return its path."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.resolve().with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target.resolve())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    finally:
        draft.unlink(missing_ok=True)
    return target
