"""Quality against bytes on the text job."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.catalogue import FASTER_RATE, NAMES, SETTINGS
from benchmarks.report import fewer_bytes, kept


def draw(results: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    axes = figure.subplots()
    methods = sorted(
        results.keys() - {"no_communication", *FASTER_RATE}, key=lambda method: fewer_bytes(results, method)
    )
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
