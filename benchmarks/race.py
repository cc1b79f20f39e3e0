"""Head to head: the time to the same loss, for auto_tune and the best of stock DDP and torch's hooks on each link."""

import argparse
from statistics import fmean
from typing import Any

from benchmarks import recorded
from benchmarks.catalogue import NAMES, PEERS
from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.launch import ONE_HOST, UNSHAPED, run_part
from benchmarks.report import best_peer, choice_text, link_name, seconds_by_seed, table

TARGETS = {"text": 1.84, "vision": 0.35}
"""The text job's is stock DDP's final loss in ``benchmarks.exchange --parts quality``."""
PARTS = list(TARGETS)
_MAY_WIN_WITHIN = 1.2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--links", nargs="+", default=[ONE_HOST, UNSHAPED, "1gbit", "100mbit", "20mbit"])
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--record", action="store_true", help="tune the rates again, and update records/rates.json")
    return parse_with_shared_options(parser, lambda arguments: "vision" in arguments.parts, plot="the times")


def measure(part: str, arguments: argparse.Namespace) -> dict[str, Any]:
    task = {"job": [part, str(arguments.fashion_mnist.resolve())], "target": TARGETS[part]}
    known, rates = {} if arguments.record else recorded.read("rates", part), {}

    def tuned(method: str, link: str) -> dict[str, Any]:
        """A peer's steps do not depend on the link, but auto_tune's choice does. The fp16 hook learns as DDP does."""
        method = "ddp" if method == "fp16" else method
        key, link = (method, ONE_HOST) if method in PEERS else (f"{method}, {link}", link)
        if key in known:
            rates[key] = known[key]
        elif key not in rates:
            rates[key] = run_part("tune_rate", link, method=method, notch=rates.get("ddp", {}).get("notch", 0), **task)
            if arguments.record:
                recorded.update("rates", part, {key: {name: rates[key][name] for name in ("notch", "steps")}})
        return rates[key]

    races, estimates = {}, {}
    for link in arguments.links:
        steps = {peer: tuned(peer, link)["steps"] for peer in PEERS}
        seconds = run_part("time_steps", link, job=task["job"], methods=PEERS)
        estimates[link] = {peer: steps[peer] * seconds[peer] for peer in PEERS}
        peers = [peer for peer in PEERS if estimates[link][peer] <= _MAY_WIN_WITHIN * min(estimates[link].values())]
        notches = {method: tuned(method, link)["notch"] for method in ("auto_tune", *peers)}
        races[link] = [run_part("race", link, notches=notches, seed=seed, **task) for seed in range(arguments.seeds)]
    return {"target": TARGETS[part], "rates": rates, "estimates": estimates, "races": races}


def race_tables(result: dict[str, Any]) -> str:
    def times(races: list[dict[str, Any]], method: str) -> str:
        return ", ".join(f"{seconds:.1f}" for seconds in seconds_by_seed(races, method))

    def step_time(races: list[dict[str, Any]], method: str) -> float:
        return fmean(seconds for race in races for seconds in race[method]["turns"])

    rows = [
        [
            link_name(link),
            times(races, "auto_tune"),
            NAMES[peer := best_peer(races)],
            times(races, peer),
            f"{sum(seconds_by_seed(races, peer)) / sum(seconds_by_seed(races, 'auto_tune')):.2f}x",
            f"{step_time(races, 'no_communication') / step_time(races, 'auto_tune'):.0%}",
            "; ".join(dict.fromkeys(choice_text(race["auto_tune"]["choice"]) for race in races)),
        ]
        for link, races in result["races"].items()
    ]
    header = ["Link", "`auto_tune`, s", "Best peer", "Its time, s", "Sooner", "Step rate", "Last choice"]
    rates = [[key, f"{2 ** (rate['notch'] / 2):.2f}"] for key, rate in result["rates"].items()]
    return f"{table(header, rows)}\n\n{table(['Tuned', 'Times the usual rate'], rates)}"


def main() -> None:
    arguments = parse_arguments()
    results = report_parts(arguments, measure, dict.fromkeys(PARTS, race_tables))
    if arguments.plot is not None:
        from benchmarks import plot  # Only this needs Matplotlib.

        plot.draw_race(results, arguments.plot)


if __name__ == "__main__":
    main()
