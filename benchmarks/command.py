"""What the commands that run in parts on test hosts share."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import hosts

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_with_shared_options(
    parser: argparse.ArgumentParser, needs_images: Callable[[argparse.Namespace], bool], plot: str | None = None
) -> argparse.Namespace:
    """``plot`` says what the command can draw."""
    if plot is not None:
        parser.add_argument("--plot", type=Path, metavar="FILE", help=f"draw {plot}")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if problem := hosts.unavailable():
        parser.error(problem)
    if needs_images(arguments) and not arguments.fashion_mnist.is_dir():
        parser.error(f"{arguments.fashion_mnist} is no folder. Install Debian's dataset-fashion-mnist.")
    for path in filter(None, (arguments.json, getattr(arguments, "plot", None))):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is no folder.")
    return arguments


def report_parts(
    arguments: argparse.Namespace, measure: Callable[[str, argparse.Namespace], Any], tables: dict[str, Any]
) -> dict[str, Any]:
    results = {}
    for part in arguments.parts:
        results[part] = measure(part, arguments)
        if arguments.json is not None:
            arguments.json.write_text(json.dumps(results))
        print(f"### {part}\n\n{tables[part](results[part])}\n", flush=True)
    return results
