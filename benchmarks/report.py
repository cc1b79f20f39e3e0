"""Benchmark results as Markdown tables."""

import random
from statistics import fmean, median
from typing import Any

NAMES = {
    "no_communication": "No communication (the limit)",
    "ddp": "Stock DDP",
    "fp16": "torch's fp16 hook",
    "powersgd": "torch's PowerSGD hook, rank 4",
    "distrain": "distrain",
    "distrain_compressed": "distrain, compressed",
    "trainer_ddp": "Trainer: stock DDP",
    "trainer_distrain": "Trainer: distrain",
    "trainer_distrain_compressed": "Trainer: distrain, compressed",
}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def speed_table(by_link: dict[str, dict[str, list[list[float]]]]) -> str:
    """Each cell: the median step time, and the step rate as a multiple of stock DDP's with its 95% interval."""
    rows = []
    for method in next(iter(by_link.values())):
        row = [NAMES[method]]
        baseline = "trainer_ddp" if method.startswith("trainer_") else "ddp"
        for results in by_link.values():
            times = [seconds for seconds, _ in results[method]]
            row.append(f"{1000 * median(times):.1f} ms")
            if method != baseline and baseline in results:
                ratios = [stock / own for (stock, _), own in zip(results[baseline], times, strict=True)]
                low, high = _interval_of_median(ratios)
                row[-1] += f", {median(ratios):.2f}x ({low:.2f}-{high:.2f})"
        sent = median(count for results in by_link.values() for _, count in results[method])
        rows.append([*row, f"{sent / 1000:,.0f} kB"])
    return table(["Method", *by_link, "Sent per step"], rows)


def quality_table(results: dict[str, list[dict[str, float]]]) -> str:
    """ "Kept" is the share of the loss that DDP gains over one worker alone."""

    def mean(method: str, figure: str) -> float:
        return fmean(run[figure] for run in results[method])

    rows = []
    for method, runs in results.items():
        alone, fewer, kept = method == "no_communication", "", ""
        if "ddp" in results and not alone:
            fewer = f"{mean('ddp', 'bytes') / mean(method, 'bytes'):.1f}x"
        if {"ddp", "no_communication"} <= results.keys():
            baseline = mean("no_communication", "loss")
            kept = f"{(baseline - mean(method, 'loss')) / (baseline - mean('ddp', 'loss')):.0%}"
        losses = f"{mean(method, 'loss'):.3f} ({', '.join(format(run['loss'], '.3f') for run in runs)})"
        rows.append(
            ["One worker alone" if alone else NAMES[method], fewer, losses, kept, f"{mean(method, 'accuracy'):.2%}"]
        )
    return table(["Method", "Fewer bytes", "Validation loss (by seed)", "Kept", "Accuracy"], rows)


def render(results: dict[str, Any]) -> str:
    sections = [f"{results['machine']}"]
    for part, make in (("speed", speed_table), ("quality", quality_table)):
        sections += [f"### {part.capitalize()}: {job}\n\n{make(figures)}" for job, figures in results[part].items()]
    return "\n\n".join(sections)


def _interval_of_median(values: list[float]) -> tuple[float, float]:
    """By the bootstrap."""
    generator = random.Random(0)
    medians = sorted(median(generator.choices(values, k=len(values))) for _ in range(1000))
    return medians[25], medians[974]
