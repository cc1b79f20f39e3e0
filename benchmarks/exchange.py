"""Measures the exchange's speed, bytes and quality beside stock DDP and torch's hooks, on test hosts."""

import argparse
from typing import Any

from benchmarks import catalogue, recorded, report
from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.launch import ONE_HOST, UNSHAPED, run_part

PARTS = list(report.EXCHANGE_TABLES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exchange", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=["vision", "text"],
        default=["vision", "text"],
        help="for speed, quality, streaming and uneven",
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
    parser.add_argument("--record", action="store_true", help="run the peers' quality again, and update its record")
    arguments = parse_with_shared_options(parser, _needs_images, plot="the text job's quality against bytes")
    methods = set(arguments.methods or catalogue.QUALITY["text"])
    parts = set(arguments.parts)
    if parts != {"speed"} and any(method.startswith("trainer_") for method in methods):
        parser.error("The trainer_ methods are only for --parts speed.")
    if "uneven" in parts and arguments.methods and not methods <= catalogue.SETTINGS.keys():
        parser.error("--parts uneven takes only distrain's own methods.")
    if arguments.plot and not (
        "quality" in arguments.parts and "text" in arguments.jobs and {"ddp", "no_communication"} <= methods
    ):
        parser.error("--plot needs the quality of the text job, with the methods ddp and no_communication.")
    return arguments


def _needs_images(arguments: argparse.Namespace) -> bool:
    return "vision" in arguments.jobs and bool({"speed", "quality", "streaming", "uneven"} & set(arguments.parts))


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
        workers, steps = arguments.quality_workers, arguments.quality_steps
        key = f"{name}, {workers} workers, {steps} steps"
        peers = {} if arguments.record else recorded.read("quality", key)
        runs = {method: peers[method][:count] for method, count in seeds.items() if len(peers.get(method, ())) >= count}
        if missing := {method: count for method, count in seeds.items() if method not in runs}:
            runs |= run_part(part, UNSHAPED, workers, job=job(name), seeds=missing, steps=steps)
        if arguments.record:
            recorded.update("quality", key, {each: runs[each] for each in runs if each not in catalogue.SETTINGS})
        return {method: runs[method] for method in seeds}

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
            task = {"methods": methods, "seeds": arguments.seeds}
            return {name: run_part(part, UNSHAPED, job=job(name), **task) for name in arguments.jobs}
        case "codecs":
            return run_part(part, ONE_HOST, 1, methods=catalogue.CODECS)
        case "tensors":
            methods = arguments.methods or catalogue.SIZE
            return {ONE_HOST: run_part(part, ONE_HOST, methods=methods, rounds=arguments.rounds)}
        case "transport":
            return run_part(part, ONE_HOST, megabytes=[1, 25])
    return {
        width: {method: run_part(part, ONE_HOST, method=method, width=width) for method in catalogue.SIZE}
        for width in (500, 1581, 5000)
    }


def main() -> None:
    arguments = parse_arguments()
    results = report_parts(arguments, measure, report.EXCHANGE_TABLES)
    if arguments.plot is not None:
        from benchmarks import plot  # Only this needs Matplotlib.

        plot.draw_quality(results["quality"]["text"], arguments.plot)


if __name__ == "__main__":
    main()
