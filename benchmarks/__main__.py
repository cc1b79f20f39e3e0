"""Measures distrain beside stock DDP and torch's hooks, on test hosts."""

import argparse
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import catalogue, hosts, report
from benchmarks.launch import ONE_HOST, UNSHAPED, run_part

PARTS = ["speed", "quality", "traffic", "hosts", "streaming", "uneven", "codecs", "transport", "size"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=["vision", "text"],
        default=["vision", "text"],
        help="for speed, quality and streaming",
    )
    parser.add_argument("--methods", nargs="+", choices=catalogue.NAMES, help="for the parts that train a job")
    parser.add_argument(
        "--links", nargs="+", default=[ONE_HOST, UNSHAPED, "1gbit", "100mbit"], help="for speed; rates in tc's terms"
    )
    parser.add_argument("--rounds", type=positive, default=20, help="a third as many below 1gbit")
    parser.add_argument("--round-steps", type=positive, default=4)
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--quality-steps", type=positive, default=600)
    parser.add_argument("--quality-workers", type=positive, default=2)
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="FOLDER")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the text job's quality against bytes")
    arguments = parser.parse_args()
    methods = set(arguments.methods or catalogue.QUALITY["text"])
    if problem := hosts.unavailable():
        parser.error(problem)
    parts = set(arguments.parts)
    needs_images = "uneven" in parts or ("vision" in arguments.jobs and {"speed", "quality", "streaming"} & parts)
    if needs_images and not arguments.fashion_mnist.is_dir():
        parser.error(f"{arguments.fashion_mnist} is no folder. Install Debian's dataset-fashion-mnist.")
    if parts != {"speed"} and any(method.startswith("trainer_") for method in methods):
        parser.error("The trainer_ methods are only for --parts speed.")
    if "uneven" in parts and arguments.methods and not methods <= catalogue.SETTINGS.keys():
        parser.error("--parts uneven takes only distrain's own methods.")
    if arguments.plot and not (
        "quality" in arguments.parts and "text" in arguments.jobs and {"ddp", "no_communication"} <= methods
    ):
        parser.error("--plot needs the quality of the text job, with the methods ddp and no_communication.")
    for path in filter(None, (arguments.json, arguments.plot)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is no folder.")
    return arguments


def measure(part: str, arguments: argparse.Namespace) -> Any:
    def job(name: str) -> list[str]:
        return [name, str(arguments.fashion_mnist.resolve())]

    def speed(name: str, link: str) -> Any:
        is_fast = link in (ONE_HOST, UNSHAPED) or link.endswith("gbit")
        rounds = arguments.rounds if is_fast else -(-arguments.rounds // 3)
        methods = arguments.methods or catalogue.SPEED
        return run_part(part, link, job=job(name), methods=methods, rounds=rounds, steps=arguments.round_steps)

    def quality(name: str) -> Any:
        seeds = dict.fromkeys(arguments.methods or catalogue.QUALITY[name], arguments.seeds)
        seeds |= dict.fromkeys(catalogue.SURVEY if name == "text" and not arguments.methods else [], 1)
        return run_part(
            part, UNSHAPED, arguments.quality_workers, job=job(name), seeds=seeds, steps=arguments.quality_steps
        )

    match part:
        case "speed":
            return {name: {link: speed(name, link) for link in arguments.links} for name in arguments.jobs}
        case "quality":
            return {name: quality(name) for name in arguments.jobs}
        case "traffic":
            methods = arguments.methods or catalogue.TRAFFIC
            return {count: run_part(part, UNSHAPED, count, job=job("text"), methods=methods) for count in (2, 4, 8)}
        case "hosts":
            return run_part("traffic", UNSHAPED, 4, 2, job=job("text"), methods=arguments.methods or catalogue.HOSTS)
        case "streaming":
            task = {"methods": arguments.methods or catalogue.STREAMING, "rounds": arguments.rounds, "steps": 10}
            return {name: {"100mbit": run_part("speed", "100mbit", job=job(name), **task)} for name in arguments.jobs}
        case "uneven":
            methods = arguments.methods or catalogue.UNEVEN
            return run_part(part, UNSHAPED, job=job("vision"), methods=methods, seeds=arguments.seeds)
        case "codecs":
            return run_part(part, ONE_HOST, 1, methods=catalogue.CODECS)
        case "transport":
            return run_part(part, ONE_HOST, megabytes=[1, 25])
    return {
        width: {method: run_part(part, ONE_HOST, method=method, width=width) for method in catalogue.SIZE}
        for width in (500, 1581, 5000)
    }


def main() -> None:
    arguments = parse_arguments()
    versions = f"torch {version('torch')}, Lightning {version('lightning')}"
    results: dict[str, Any] = {"machine": f"{os.cpu_count()} cores ({platform.machine()}), {versions}"}
    for part in arguments.parts:
        results[part] = measure(part, arguments)
        if arguments.json is not None:
            arguments.json.write_text(json.dumps(results))
    print(report.render(results))
    if arguments.plot is not None:
        from benchmarks import plot  # Only this needs Matplotlib.

        plot.draw(results["quality"]["text"], arguments.plot)


if __name__ == "__main__":
    main()
