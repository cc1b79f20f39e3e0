"""transformers.Trainer on two test hosts: how soon it reaches stock DDP's final loss under with_distrain."""

import argparse
import tempfile
from typing import Any

from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.finetune import save_model
from benchmarks.launch import run_part
from benchmarks.report import table

PARTS = ["race"]
METHODS: dict[str, dict[str, Any]] = {
    "compressed": {"gradient_compression": True},
    "auto_tune": {"auto_tune": True, "min_workers": 1},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hugging_face", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--link", default="100mbit,50ms")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--steps", type=positive, default=24, help="of stock DDP. The others get four times as many")
    return parse_with_shared_options(parser, lambda _: False)


def measure(_: str, arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as model:
        save_model(arguments.model, model)
        task = {"model": model, "variables": {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "eth0"}}
        runs = {"ddp": run_part("hugging_face", arguments.link, settings=None, steps=arguments.steps, **task)}
        task |= {"steps": 4 * arguments.steps, "target": runs["ddp"]["points"][-1]["loss"]}
        for method in arguments.methods:
            job = {"min_workers": METHODS[method].get("min_workers")}
            runs[method] = run_part("hugging_face", arguments.link, job_settings=job, settings=METHODS[method], **task)
        return runs


def race_table(runs: dict[str, Any]) -> str:
    target, rows = runs["ddp"]["points"][-1]["loss"], []
    ends = {
        method: next((point for point in run["points"] if point["loss"] <= target), run["points"][-1])
        for method, run in runs.items()
    }
    for method, run in runs.items():
        first, last, stock = run["points"][0], ends[method], ends["ddp"]
        settings = ", ".join(f"{name}={value}" for name, value in METHODS.get(method, {}).items())
        gains = [f"{stock[key] / last[key]:.1f}x" if last["loss"] <= target else "" for key in ("seconds", "bytes")]
        figures = [
            f"{first['loss']:.3f}",
            f"{last['loss']:.3f}",
            f"{last['seconds']:.0f} s",
            f"{last['bytes'] / 1e6:,.0f} MB",
        ]
        rows.append([f"`{settings}`" if settings else "Stock DDP", str(last["step"]), *figures, *gains])
    return table(["Method", "Steps", "First loss", "Last loss", "Time", "Sent", "Sooner", "Fewer bytes"], rows)


def main() -> None:
    report_parts(parse_arguments(), measure, {"race": race_table})


if __name__ == "__main__":
    main()
