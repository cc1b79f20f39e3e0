"""Measures how much of DDP's gain over one worker local steps and compression keep, on up to 16 workers."""

import argparse
import tempfile
from typing import Any, NamedTuple

from benchmarks import recorded
from benchmarks.catalogue import NAMES, SETTINGS
from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.finetune import save_model
from benchmarks.launch import ONE_HOST, UNSHAPED, run_part
from benchmarks.report import kept, mean_of, table


class Plan(NamedTuple):
    steps: int
    rate: float
    """Where the search for the best rate starts."""
    methods: dict[int, list[str]]
    """By the number of workers."""


PLANS = {
    "text": Plan(
        1200,
        1e-2,
        {2: ["local_10"], 4: ["local_10"], 16: ["local_10"]}
        | {8: ["muon", "distrain_compressed", "local_10", "local_31"]},
    ),
    "lstm": Plan(600, 1e-2, {8: ["local_10"]}),
    "vision": Plan(600, 0.1, {8: ["local_10"]}),
    "distilgpt2": Plan(100, 4e-4, {4: ["local_10"]}),
    "lora": Plan(100, 8e-3, {4: ["local_10"]}),
}
PARTS = [*PLANS, "bytes"]
_BYTES_OF = ["ddp", "distrain_compressed", "local_10", "local_31"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workers", nargs="+", type=positive)
    parser.add_argument("--methods", nargs="*", choices=["muon", *SETTINGS], help="beside one worker and DDP")
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--untuned", action="store_true", help="run our methods only at DDP's best rate")
    parser.add_argument("--rate", type=float, help="run all methods only at this rate")
    parser.add_argument("--record", action="store_true", help="run the peers again, and update records/scaling.json")
    arguments = parse_with_shared_options(
        parser, lambda arguments: "vision" in arguments.parts, plot="loss against bytes"
    )
    if arguments.plot and not ({"text", "bytes"} <= set(arguments.parts) and 8 in (arguments.workers or [8])):
        parser.error("--plot needs the parts text and bytes, on 8 workers.")
    return arguments


def measure(part: str, arguments: argparse.Namespace) -> dict[Any, Any]:
    if part == "bytes":
        return run_part("traffic", UNSHAPED, 8, job=["text", ""], methods=_BYTES_OF)
    if part in ("text", "lstm", "vision"):
        return _compare([part, str(arguments.fashion_mnist.resolve())], arguments)
    with tempfile.TemporaryDirectory() as folder:
        save_model("distilbert/distilgpt2", folder)
        return _compare([part, folder], arguments)


def _compare(source: list[str], arguments: argparse.Namespace) -> dict[int, dict[str, Any]]:
    plan, results = PLANS[source[0]], {}
    task = {"source": source, "steps": plan.steps, "seeds": arguments.seeds}

    def peer(method: str, size: int) -> dict[str, Any]:
        """DDP is one process on the combined batch, which is the same computation."""
        key, tunes = f"{method} on {size}" + f" at {arguments.rate}" * bool(arguments.rate), arguments.rate is None
        known = None if arguments.record else recorded.read("scaling", source[0]).get(key)
        if known is None or len(known["runs"]) < arguments.seeds:
            rate = arguments.rate or plan.rate
            own = run_part("sweep", ONE_HOST, 1, methods=[method], size=size, rate=rate, tunes=tunes, **task)[method]
            known = {"rate": own["rate"], "runs": own["runs"]}
            recorded.update("scaling", source[0], {key: known})
        return known | {"runs": known["runs"][: arguments.seeds]}

    alone = peer("ddp", 1)
    for size in arguments.workers or sorted(plan.methods):
        methods = plan.methods.get(size, ["local_10"]) if arguments.methods is None else arguments.methods
        own = results[size] = {"no_communication": alone, "ddp": peer("ddp", size)}
        own |= {"muon": peer("muon", size)} if "muon" in methods else {}
        if ours := [each for each in methods if each in SETTINGS]:
            rate, tunes = own["ddp"]["rate"], not (arguments.untuned or arguments.rate)
            own |= run_part("sweep", ONE_HOST, size, methods=ours, size=size, rate=rate, tunes=tunes, **task)
    return results


def kept_table(by_workers: dict[int, dict[str, Any]]) -> str:
    rows = []
    for size, results in by_workers.items():
        best = {method: each["runs"] for method, each in results.items()}
        for method, own in results.items():
            at_ddps = f"{kept(best | {method: own['at_first_rate']}, method):.0%}" if method in SETTINGS else ""
            losses, accuracy = ", ".join(f"{run['loss']:.3f}" for run in own["runs"]), mean_of(own["runs"], "accuracy")
            figures = [f"{own['rate']:g}", losses, f"{accuracy:.2%}", f"{kept(best, method):.0%}", at_ddps]
            rows.append([str(size), NAMES[method], *figures])
    return table(["Workers", "Method", "Best rate", "Loss by seed", "Accuracy", "Kept", "At DDP's rate"], rows)


def bytes_table(sent: dict[str, float]) -> str:
    rows = [[NAMES[method], f"{own / 1000:,.0f} kB", f"{sent['ddp'] / own:.1f}x"] for method, own in sent.items()]
    return table(["Method", "Sent in a step", "Fewer bytes"], rows)


def main() -> None:
    arguments = parse_arguments()
    results = report_parts(arguments, measure, dict.fromkeys(PLANS, kept_table) | {"bytes": bytes_table})
    if arguments.plot is not None:
        from benchmarks import plot  # Only this needs Matplotlib.

        plot.draw_scaling(results["text"][8], results["bytes"], arguments.plot)


if __name__ == "__main__":
    main()
