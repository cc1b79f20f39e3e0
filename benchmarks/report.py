"""Benchmark results as Markdown tables."""

import math
import random
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

from benchmarks.catalogue import NAMES, PEERS
from benchmarks.launch import ONE_HOST, UNSHAPED


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def speed_table(by_link: dict[str, dict[str, list[list[float]]]]) -> str:
    """Each cell: the median step time; the step rate as a multiple of stock DDP's, with its 95% interval; and as a
    share of the rate without communication. Ratios are medians over the rounds."""
    rows = []
    for method in next(iter(by_link.values())):
        row = [NAMES[method]]
        baseline = "trainer_ddp" if method.startswith("trainer_") else "ddp"
        for results in by_link.values():
            cell = f"{1000 * median(seconds for seconds, _ in results[method]):.1f} ms"
            if method != baseline and baseline in results:
                ratios = _ratios(results[baseline], results[method])
                low, high = interval_of_median(ratios)
                cell += f", {median(ratios):.2f}x ({low:.2f}-{high:.2f})"
            if baseline == "ddp" and method != "no_communication" and "no_communication" in results:
                cell += f", {median(_ratios(results['no_communication'], results[method])):.0%}"
            row.append(cell)
        rows.append(row)
    return table(["Method", *by_link], rows)


def mean_of(runs: list[dict[str, float]], figure: str) -> float:
    return fmean(run[figure] for run in runs)


def kept(results: dict[str, list[dict[str, float]]], method: str) -> float:
    """The share of the loss that DDP gains over one worker alone, on the seeds that the method ran."""
    seeds = len(results[method])
    alone, ddp, own = (mean_of(results[each][:seeds], "loss") for each in ("no_communication", "ddp", method))
    return (alone - own) / (alone - ddp)


def fewer_bytes(results: dict[str, list[dict[str, float]]], method: str) -> float:
    return mean_of(results["ddp"], "bytes") / mean_of(results[method], "bytes")


def quality_table(results: dict[str, list[dict[str, float]]]) -> str:
    rows = []
    for method, runs in results.items():
        alone = method == "no_communication"
        rows.append(
            [
                "One worker alone" if alone else NAMES[method],
                f"{fewer_bytes(results, method):.1f}x" if "ddp" in results and not alone else "",
                ", ".join(f"{run['loss']:.3f}" for run in runs),
                f"{kept(results, method):.0%}" if {"ddp", "no_communication"} <= results.keys() else "",
                f"{mean_of(runs, 'accuracy'):.2%}",
            ]
        )
    return table(["Method", "Fewer bytes", "Validation loss by seed", "Kept", "Accuracy"], rows)


def traffic_table(by_workers: dict[str, dict[str, float]]) -> str:
    methods = next(iter(by_workers.values()))
    rows = [[NAMES[each], *(f"{sent[each] / 1000:,.0f} kB" for sent in by_workers.values())] for each in methods]
    return table(["Method", *(f"{count} workers" for count in by_workers)], rows)


def hosts_table(sent: dict[str, float]) -> str:
    rows = [
        [NAMES[method], f"{own / 1000:,.0f} kB", f"{own / sent['ddp']:.3f}" if "ddp" in sent else ""]
        for method, own in sent.items()
    ]
    return table(["Method", "From each host", "Share of stock DDP's"], rows)


def uneven_table(by_job: dict[str, dict[str, list[dict[str, float]]]]) -> str:
    rows = [
        [
            job,
            NAMES[method],
            f"{mean_of(runs, 'seconds'):.1f} s",
            f"{mean_of(next(iter(results.values())), 'seconds') / mean_of(runs, 'seconds'):.2f}x",
            f"{mean_of(runs, 'share'):.0%}",
            ", ".join(f"{run['loss']:.3f}" for run in runs),
            ", ".join(f"{run['accuracy']:.2%}" for run in runs),
        ]
        for job, results in by_job.items()
        for method, runs in results.items()
    ]
    return table(["Job", "Method", "Epoch", "Sooner", "Fast worker's samples", "Loss by seed", "Accuracy"], rows)


def codecs_table(seconds: dict[str, float]) -> str:
    rows = [
        [NAMES.get(name, "A copy"), f"{1000 * own:.3g} ms", f"{own / seconds['copy']:.1f}"]
        for name, own in seconds.items()
    ]
    return table(["Codec", "Encode and decode", "Copies"], rows)


def transport_table(by_size: dict[str, dict[str, float]]) -> str:
    rows = [
        [
            f"{size} MB",
            f"{1000 * own['gloo']:.2f} ms",
            f"{1000 * own['distrain']:.2f} ms",
            f"{own['gloo'] / own['distrain']:.1f}x",
        ]
        for size, own in by_size.items()
    ]
    return table(["All-reduce", "gloo", "Shared memory", "Faster"], rows)


def size_table(by_width: dict[str, dict[str, dict[str, float]]]) -> str:
    """Each cell: the step time, and the peak memory above an idle worker's in model sizes."""

    def cell(run: dict[str, float]) -> str:
        return f"{1000 * run['seconds']:,.0f} ms, {run['peak_bytes'] / (4 * run['parameters']):.2f}"

    methods = next(iter(by_width.values()))
    header = [f"{runs['ddp']['parameters'] / 1e6:.3g} M parameters" for runs in by_width.values()]
    return table(
        ["Method", *header], [[NAMES[each], *(cell(runs[each]) for runs in by_width.values())] for each in methods]
    )


def choice_text(choice: dict[str, Any]) -> str:
    compressor = choice["compressor"] or {"name": "quantize", "bits": 2}
    text = " ".join(map(str, compressor.values())) if choice["gradient_compression"] else "uncompressed"
    text += f", every {choice['sync_frequency']} steps" * (choice["sync_frequency"] > 1)
    return text + "".join(f", {key} {value}" for key, value in choice["local_steps"].items())


def link_name(link: str) -> str:
    names = {ONE_HOST: "One host", UNSHAPED: "Unshaped"}
    return names.get(link, link.replace("gbit", " Gbit/s").replace("mbit", " Mbit/s"))


def seconds_by_seed(races: list[dict[str, Any]], method: str) -> list[float]:
    """To the target loss. Infinite where it was never reached."""
    return [race[method]["reached"] or math.inf for race in races]


def best_peer(races: list[dict[str, Any]]) -> str:
    return min((each for each in PEERS if each in races[0]), key=lambda each: sum(seconds_by_seed(races, each)))


def for_each_job(make: Callable[[Any], str]) -> Callable[[dict[str, Any]], str]:
    return lambda by_job: "\n\n".join(f"{job.capitalize()}:\n\n{make(figures)}" for job, figures in by_job.items())


EXCHANGE_TABLES: dict[str, Callable[[Any], str]] = {
    "speed": for_each_job(speed_table),
    "quality": for_each_job(quality_table),
    "traffic": traffic_table,
    "hosts": hosts_table,
    "streaming": for_each_job(speed_table),
    "uneven": uneven_table,
    "codecs": codecs_table,
    "transport": transport_table,
    "size": size_table,
    "tensors": speed_table,
}


def _ratios(baseline: list[list[float]], own: list[list[float]]) -> list[float]:
    return [theirs / ours for (theirs, _), (ours, _) in zip(baseline, own, strict=True)]


def interval_of_median(values: list[float]) -> tuple[float, float]:
    """By the bootstrap."""
    generator = random.Random(0)
    medians = sorted(median(generator.choices(values, k=len(values))) for _ in range(1000))
    return medians[25], medians[974]
