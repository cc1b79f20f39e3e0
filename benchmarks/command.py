"""What the commands that run in parts on test hosts share."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import hosts


def parse_with_shared_options(parser: argparse.ArgumentParser, part_with_images: str) -> argparse.Namespace:
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="FOLDER")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if problem := hosts.unavailable():
        parser.error(problem)
    if part_with_images in arguments.parts and not arguments.fashion_mnist.is_dir():
        parser.error(f"{arguments.fashion_mnist} is no folder. Install Debian's dataset-fashion-mnist.")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is no folder.")
    return arguments


def report_parts(
    arguments: argparse.Namespace, measure: Callable[[str, argparse.Namespace], Any], tables: dict[str, Any]
) -> None:
    results = {}
    for part in arguments.parts:
        results[part] = measure(part, arguments)
        if arguments.json is not None:
            arguments.json.write_text(json.dumps(results))
        print(f"### {part}\n\n{tables[part](results[part])}\n", flush=True)
