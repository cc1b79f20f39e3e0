"""Measures the metrics, the profile and auto_tune, on two test hosts."""

import argparse
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.catalogue import NAMES, SETTINGS
from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.launch import ONE_HOST, UNSHAPED, run_part
from benchmarks.report import choice_text, interval_of_median, table

PARTS = ["accuracy", "stages", "cost", "memory", "projection", "retuning"]
_STAGES = {"slow link": "100mbit", "slow loader": UNSHAPED, "slow worker": UNSHAPED, "healthy": UNSHAPED}
_STAGE_RUNS = 3
_CHECKED = [
    "distrain",
    "distrain_compressed",
    "topk",
    "parameter_server",
    "hierarchical",
    "slow_network",
    "asynchronous",
]
_TIMES = ["data", "compute", "encoding", "transfer", "waiting"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.telemetry", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=positive, default=32, help="of each run that is profiled or checked")
    parser.add_argument("--rounds", type=positive, default=40, help="for cost")
    parser.add_argument("--reports", type=Path, metavar="FOLDER", help="keep the staged runs' reports here")
    return parse_with_shared_options(parser, lambda arguments: "cost" in arguments.parts)


def measure(part: str, arguments: argparse.Namespace) -> Any:
    text, vision = ([name, str(arguments.fashion_mnist.resolve())] for name in ("text", "vision"))
    match part:
        case "accuracy":
            return run_part(part, "100mbit", job=text, methods=_CHECKED, steps=arguments.steps)
        case "stages":
            task = {
                "job": text,
                "steps": arguments.steps,
                "folder": arguments.reports and str(arguments.reports.resolve()),
            }
            return {
                stage: [run_part("stage", link, stage=stage, **task) for _ in range(_STAGE_RUNS)]
                for stage, link in _STAGES.items()
            }
        case "cost":
            return {job[0]: run_part(part, UNSHAPED, job=job, rounds=arguments.rounds) for job in (text, vision)}
        case "memory":
            return run_part(part, ONE_HOST, steps=1_000_000)
        case "projection":
            settings = [SETTINGS[method] for method in ("distrain", "distrain_compressed")]
            return run_part(part, UNSHAPED, job=text, settings=settings, rates=[1000, 300, 50], steps=arguments.steps)
    return run_part(part, UNSHAPED, job=text, rates=[10_000, 100, 10_000], most_seconds=180)


def accuracy_table(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [
            NAMES[method],
            f"{run['bytes'] / run['counter']:.1%}",
            *(f"{1000 * run[part]:.1f}" for part in _TIMES),
            f"{sum(run[part] for part in _TIMES) / run['clock']:.1%}",
            f"{run['hidden']:.0%}",
        ]
        for method, run in results.items()
    ]
    return table(["Method", "Bytes, of the counter", *_TIMES, "Their sum, of the clock", "Hidden"], rows)


def stages_table(results: dict[str, list[dict[str, Any]]]) -> str:
    rows = []
    for stage, run in ((stage, run) for stage, runs in results.items() for run in runs):
        cause = run["cause"] or {"kind": "none", "worker": None}
        row = [stage, _ms(run["seconds"]), cause["kind"] + (f" {cause['worker']}" * (cause["worker"] is not None))]
        if run["applied"] is not None:
            predicted, overrides = run["advice"]["predicted_step_seconds"], " ".join(run["advice"]["overrides"])
            row += [f"`{overrides.replace('distributed.', '')}`", _ms(predicted), _beside(run["applied"], predicted)]
        rows.append(row + [""] * (6 - len(row)))
    return table(["Run", "Step", "Cause named", "First recommendation", "Predicted", "Measured"], rows)


def cost_table(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    rows = [
        [
            f"{job}, {name}",
            _ms(run["step"]),
            f"{1000 * run['inside']:.2f} ms, {run['inside'] / run['step']:.2%}",
            "{:.1%} ({:.1%}-{:.1%})".format(median(run["ratios"]), *interval_of_median(run["ratios"])),
        ]
        for job, runs in results.items()
        for name, run in runs.items()
    ]
    return table(["Job", "Step", "Inside the instruments", "Step time, of that without (95% interval)"], rows)


def memory_table(sizes: list[tuple[int, int]]) -> str:
    return table(
        ["Steps", *(f"{steps:,}" for steps, _ in sizes)], [["MB", *(f"{size / 1e6:.1f}" for _, size in sizes)]]
    )


def projection_table(results: list[dict[str, Any]]) -> str:
    rows = [
        [row["setting"], f"{row['rate']} Mbit/s", _ms(row["projected"]), _beside(row["real"], row["projected"])]
        for row in results
    ]
    return table(["Setting", "Link", "Projected from 1 Gbit/s", "Measured"], rows)


def retuning_table(results: list[dict[str, Any]]) -> str:
    rows = [
        [f"{row['rate']:,} Mbit/s", f"{row['after']:.0f} s", choice_text(row["choice"]), _ms(row["step"])]
        for row in results
    ]
    return table(["The link becomes", "Chosen after", "Choice", "Step"], rows)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms"


def _beside(measured: float, predicted: float) -> str:
    return f"{_ms(measured)} ({measured / predicted - 1:+.0%})"


def main() -> None:
    tables = [accuracy_table, stages_table, cost_table, memory_table, projection_table, retuning_table]
    report_parts(parse_arguments(), measure, dict(zip(PARTS, tables, strict=True)))


if __name__ == "__main__":
    main()
