"""Measures each kind of model parallelism beside torch's own."""

import argparse
from statistics import median
from typing import Any

from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.launch import ONE_HOST, UNSHAPED, run_part
from benchmarks.report import interval_of_median, table

PARTS = ["memory", "sharded", "hybrid", "quality", "tensor", "pipeline"]
_NAMES = {
    "ddp": "Stock DDP",
    "data": "distrain, data",
    "fully_shard": "torch's fully_shard",
    "sharded": "distrain, sharded",
    "sharded_gloo": "distrain, sharded, without shared memory",
    "hsdp": "torch's hybrid sharding",
    "hybrid": "distrain, hybrid",
    "hybrid_compressed": "distrain, hybrid, compressed",
    "hybrid_local": "distrain, hybrid, compressed, every 10 steps",
    "stock_tensor": "torch's parallelize_module",
    "tensor": "distrain, tensor",
    "stock_pipeline": "torch's Schedule1F1B",
    "pipeline": "distrain, pipeline",
}
_HYBRIDS = ["hsdp", "hybrid", "hybrid_compressed", "hybrid_local"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=positive, default=12)
    return parse_with_shared_options(parser, lambda arguments: "hybrid" in arguments.parts)


def measure(part: str, arguments: argparse.Namespace) -> Any:
    text, vision = ([name, str(arguments.fashion_mnist.resolve())] for name in ("text", "vision"))
    match part:
        case "memory":
            methods = ["data", "ddp", "fully_shard", "sharded"]
            return {method: run_part("peak", ONE_HOST, 4, method=method) for method in methods}
        case "sharded":
            methods = ["fully_shard", "sharded", "sharded_gloo"]
            return run_part("large", ONE_HOST, 4, methods=methods, rounds=arguments.rounds)
        case "tensor" | "pipeline":
            return run_part("split", "1gbit", kind=part, rounds=arguments.rounds)
        case "hybrid":
            return run_part(part, "100mbit", 4, 2, job=vision, methods=_HYBRIDS, rounds=arguments.rounds)
    return run_part("hybrid_quality", UNSHAPED, 4, 2, job=text, methods=_HYBRIDS, steps=600)


def memory_table(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [_NAMES[method], f"{run['bytes'] / 1e6:,.0f} MB", f"{run['bytes'] / results['data']['bytes']:.2f}"]
        for method, run in results.items()
    ]
    return table([f"{results['data']['parameters'] / 1e6:.0f} M parameters", "Peak", "Of data parallel's"], rows)


def speed_table(results: dict[str, list[list[float]]]) -> str:
    """The first method is torch's own."""
    rows, stock = [], next(iter(results.values()))
    for method, turns in results.items():
        ratios = [theirs / ours for (theirs, _), (ours, _) in zip(stock, turns, strict=True)]
        rate = "{:.2f}x ({:.2f}-{:.2f})".format(median(ratios), *interval_of_median(ratios))
        seconds, sent = map(median, zip(*turns, strict=True))
        rows.append([_NAMES[method], f"{1000 * seconds:,.0f} ms", rate * (turns is not stock), f"{sent / 1e3:,.0f} kB"])
    return table(["Method", "Step", "Step rate (95% interval)", "From each host"], rows)


def quality_table(results: dict[str, float]) -> str:
    return table(["Method", "Validation loss"], [[_NAMES[method], f"{loss:.3f}"] for method, loss in results.items()])


def main() -> None:
    tables = [memory_table, speed_table, speed_table, quality_table, speed_table, speed_table]
    report_parts(parse_arguments(), measure, dict(zip(PARTS, tables, strict=True)))


if __name__ == "__main__":
    main()
