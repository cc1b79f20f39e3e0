"""The plots of the docs."""

from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.catalogue import NAMES, SETTINGS
from benchmarks.report import best_peer, fewer_bytes, kept, link_name, seconds_by_seed


def draw_quality(results: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    axes = figure.subplots()
    methods = sorted(results.keys() - {"no_communication"}, key=lambda method: fewer_bytes(results, method))
    points = {method: (fewer_bytes(results, method), 100 * kept(results, method)) for method in methods}
    quantizers = [point for method, point in points.items() if NAMES[method].startswith("quantize")]
    axes.plot(*zip(*quantizers, strict=True), color="tab:blue", linewidth=1, zorder=1)
    markers = {True: iter("sD^v<>P*phHd1234"), False: iter("oX8")}
    for method, point in points.items():
        ours = method in SETTINGS
        colours = {"color": "tab:blue"} if ours else {"color": "none", "edgecolors": "tab:red", "s": 130}
        axes.scatter(*point, marker=next(markers[ours]), label=NAMES[method], **({"s": 50} | colours))
    axes.axhline(0, color="grey", linewidth=1, linestyle="--", label="One worker alone")
    axes.set(xscale="log", xlabel="Times fewer bytes than stock DDP", ylabel="Share of DDP's gain that is kept (%)")
    axes.set_xticks(ticks := [1, 2, 4, 8, 16, 32, 64, 128], map(str, ticks))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.set_title("Text job, two workers: distrain (blue) and torch (red)")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def draw_scaling(results: dict[str, dict[str, Any]], sent: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    losses = {method: [run["loss"] for run in own["runs"]] for method, own in results.items()}
    axes.axhline(fmean(losses.pop("no_communication")), color="grey", linestyle="--", label="One worker alone")
    axes.axhline(fmean(losses["ddp"]), color="tab:red", linewidth=0.6)
    for (method, own), marker in zip(losses.items(), "oXs^D+vP", strict=False):
        kilobytes = sent[method if method in SETTINGS else "ddp"] / 1000
        colour = "tab:blue" if method in SETTINGS else "tab:red"
        axes.scatter(kilobytes, fmean(own), 70, colour, marker=marker, label=NAMES[method])
        axes.vlines(kilobytes, min(own), max(own), colour)
    axes.set(xscale="log", xlabel="Sent by a worker in a step (kB)", ylabel="Validation loss")
    axes.set_title("Text job, eight workers: distrain (blue) and torch (red). Bars span the seeds.", fontsize=11)
    axes.grid(alpha=0.25)
    axes.legend(framealpha=1, loc="upper right", bbox_to_anchor=(1, 0.92))
    figure.savefig(path, dpi=110)


def draw_race(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7 * len(results), 4), layout="constrained")
    for axes, (job, result) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        labels = []
        for place, (link, races) in enumerate(result["races"].items()):
            peer = best_peer(races)
            ours, theirs = (seconds_by_seed(races, method) for method in ("auto_tune", peer))
            for shift, seconds, colour in ((-0.2, ours, "tab:blue"), (0.2, theirs, "silver")):
                axes.barh(place + shift, fmean(seconds), 0.38, color=colour)
                axes.plot(seconds, [place + shift] * len(seconds), "k|", markersize=6)
            axes.text(max(ours), place - 0.2, f"  {fmean(theirs) / fmean(ours):.2f}x", va="center", weight="bold")
            axes.text(max(theirs), place + 0.2, f"  {NAMES[peer].partition(',')[0]}", va="center", fontsize=9)
            labels.append(link_name(link))
        axes.set_yticks(range(len(labels)), labels)
        axes.invert_yaxis()
        axes.margins(x=0.45)
        axes.set(title=f"{job.capitalize()} job", xlabel=f"Seconds to a validation loss of {result['target']}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("distrain with auto_tune (blue) and the best peer (grey). Ticks are seeds.", fontsize=11)
    figure.savefig(path, dpi=110)
