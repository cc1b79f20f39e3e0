"""Trains the reference jobs on two test hosts with distrain, stock DDP and torch's hooks, side by side."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks import hosts, report

ROOT = Path(__file__).resolve().parent.parent
UNSHAPED = "unshaped"
_DEADLINE_SECONDS = 4 * 3600


def run_on_hosts(rate: str, task: dict[str, Any]) -> Any:
    print(f"{task['part']}: {task['job']}, {rate}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder, hosts.Hosts(2, None if rate == UNSHAPED else rate) as cluster:
        output = Path(folder) / "result.json"
        command = [sys.executable, "-m", "benchmarks.worker", json.dumps(task | {"output": str(output)})]
        workers = []
        try:
            for index in range(cluster.count):
                # In torchrun's terms, which the stock strategy reads too.
                ranks = {"RANK": str(index), "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
                environment = os.environ | cluster.variables(index) | ranks | {"OMP_NUM_THREADS": "1"}
                workers.append(subprocess.Popen([*cluster.prefix(index, str(ROOT)), *command], env=environment))
            deadline = time.monotonic() + _DEADLINE_SECONDS
            while (statuses := [worker.poll() for worker in workers]) != [0, 0]:
                if any(statuses) or time.monotonic() > deadline:
                    sys.exit(f"The benchmark's workers failed or hang (exit statuses {statuses}).")
                time.sleep(0.5)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        return json.loads(output.read_text())


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["speed", "quality"], default=["speed", "quality"])
    parser.add_argument("--jobs", nargs="+", choices=["vision", "text"], default=["vision", "text"])
    parser.add_argument("--methods", nargs="+", choices=report.NAMES, default=list(report.NAMES))
    parser.add_argument("--links", nargs="+", default=[UNSHAPED, "1gbit", "100mbit"], help="rates in tc's terms")
    parser.add_argument(
        "--rounds", type=positive, default=30, help="a fifth as many below 1gbit, where steps are steady"
    )
    parser.add_argument("--round-steps", type=positive, default=5)
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--quality-steps", type=positive, default=600)
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", metavar="FOLDER")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement here")
    arguments = parser.parse_args()
    if problem := hosts.unavailable():
        parser.error(problem)
    if "vision" in arguments.jobs and not arguments.fashion_mnist.is_dir():
        parser.error(
            f"{arguments.fashion_mnist} is no folder. Install Debian's dataset-fashion-mnist, or use --jobs text."
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    machine = (
        f"{os.cpu_count()} cores ({platform.machine()}), torch {version('torch')}, Lightning {version('lightning')}"
    )
    results: dict[str, Any] = {"machine": machine, "speed": {}, "quality": {}}
    for job in arguments.jobs:
        task = {"job": job, "fashion_mnist": str(arguments.fashion_mnist.resolve())}
        for link in arguments.links if "speed" in arguments.parts else ():
            rounds = arguments.rounds if link == UNSHAPED or link.endswith("gbit") else -(-arguments.rounds // 5)
            settings = {"methods": arguments.methods, "rounds": rounds, "steps": arguments.round_steps}
            results["speed"].setdefault(job, {})[link] = run_on_hosts(
                link, task | {"part": "speed", "arguments": settings}
            )
        if "quality" in arguments.parts:
            loops = [method for method in arguments.methods if not method.startswith("trainer_")]
            settings = {"methods": loops, "seeds": arguments.seeds, "steps": arguments.quality_steps}
            results["quality"][job] = run_on_hosts(UNSHAPED, task | {"part": "quality", "arguments": settings})
    print(report.render(results))
    if arguments.json is not None:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
