"""examples/finetune.py on two test hosts: beside stock DDP and torch's hooks, then with a worker killed and resumed."""

import argparse
import csv
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import psutil

from benchmarks.catalogue import NAMES, PEERS
from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.hosts import Hosts
from benchmarks.launch import ROOT, UNSHAPED, run_part
from benchmarks.report import link_name, table

PARTS = ["speed", "pause", "recovery"]
_CONTEXT, _BATCH_SIZE = 64, 4
_STEPS_OF_THE_SLOW = 3
_LAST_STEPS = 8
_PATIENCE_SECONDS = 900


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--links", nargs="+", default=["1gbit", "100mbit"], help="pause and recovery run on the last")
    parser.add_argument("--methods", nargs="+", choices=NAMES, default=[*PEERS, "distrain_compressed", "auto_tune"])
    parser.add_argument("--steps", type=positive, default=16)
    return parse_with_shared_options(parser, lambda _: False)


def save_model(name: str, folder: Path | str) -> None:
    """Test hosts reach no hub, so they get a folder."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(name).save_pretrained(folder)


def measure(part: str, arguments: argparse.Namespace) -> Any:
    with tempfile.TemporaryDirectory() as name:
        model, text = Path(name) / "model", Path(name) / "reference.txt"
        save_model(arguments.model, model)
        text.write_text("\n".join(topics.values()), "utf-8")
        if part == "recovery":
            return kill_and_resume(model, text, arguments.links[-1], arguments.steps)
        task = {"model": str(model), "text": str(text), "context": _CONTEXT, "batch_size": _BATCH_SIZE}
        if part == "pause":
            # Stock DDP sends nothing to validate or to save, so its pause is the local work.
            runs = {"ddp": (UNSHAPED, 2), "local_10": (arguments.links[-1], 13)}
            return {
                each: run_part(part, link, method=each, steps=steps, **task) for each, (link, steps) in runs.items()
            }
        return {link: run_part("finetune", link, steps=_steps(link, arguments), **task) for link in arguments.links}


def _steps(link: str, arguments: argparse.Namespace) -> dict[str, int]:
    """The loss of those that send whole gradients does not depend on the link, and on a slow one they take minutes."""
    steps = dict.fromkeys(arguments.methods, arguments.steps)
    if link == arguments.links[0]:
        return {"distrain": 0} | steps
    return steps | {method: _STEPS_OF_THE_SLOW for method in ("ddp", "fp16") if method in steps}


class _Example:
    """The script as a user runs it, on both hosts."""

    def __init__(self, launchers: list[subprocess.Popen[bytes]], output: Path) -> None:
        self.launchers, self.output = launchers, output

    def workers_by_step(self) -> dict[int, int]:
        """From the log that worker 0 writes after each step."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            newest = max(self.output.glob("lightning_logs/*/metrics.csv"), key=os.path.getmtime)
            rows = [row for row in csv.DictReader(newest.read_text().splitlines()) if row["distrain/steps"]]
            return {int(row["step"]) + 1: 1 + bool(row["distrain/worker_1/memory_bytes"]) for row in rows}
        return {}

    def wait_for(self, condition: Callable[[], object]) -> float:
        start = time.monotonic()
        while not condition():
            if time.monotonic() > start + _PATIENCE_SECONDS or any(each.poll() for each in self.launchers):
                sys.exit(f"The example failed or hangs:\n{self.log()}")
            time.sleep(0.1)
        return time.monotonic() - start

    def log(self) -> str:
        return self.output.with_suffix(".log").read_text(errors="replace")

    def final_loss(self) -> float:
        self.wait_for(lambda: all(each.poll() == 0 for each in self.launchers))
        return float(re.findall(r"Validation loss (\d+\.\d+)", self.log())[-1])


@contextmanager
def _running(hosts: Hosts, output: Path, options: list[object]) -> Iterator[_Example]:
    command = [sys.executable, ROOT / "examples" / "finetune.py", *options, "--output", output, "--accelerator=cpu"]
    with ExitStack() as cleanup, open(output.with_suffix(".log"), "ab") as log:
        launchers = []
        for host in range(hosts.count):
            variables = os.environ | hosts.variables(host) | {"OMP_NUM_THREADS": "1"}
            on_host = [*hosts.prefix(host, str(output.parent)), *map(str, command)]
            launchers.append(subprocess.Popen(on_host, env=variables, stdout=log, stderr=log))
            cleanup.callback(launchers[-1].wait)
            cleanup.callback(launchers[-1].kill)
        yield _Example(launchers, output)


def kill_and_resume(model: Path, text: Path, link: str, steps: int) -> dict[str, Any]:
    """The second host's worker is killed and replaced. After the next checkpoint all are killed, and started again."""
    options: list[object] = [text, "gradient_compression=true", "min_workers=1", f"--model={model}"]
    options += [f"--context={_CONTEXT}", f"--batch-size={_BATCH_SIZE}", f"--steps={steps}"]
    output, result = text.parent / "disturbed", {}
    with Hosts(2, link) as hosts:
        with _running(hosts, text.parent / "calm", options) as example:
            result["undisturbed"] = example.final_loss()
        options.append(f"--checkpoint-every={3 * steps // 4}")
        with _running(hosts, output, options) as example:
            example.wait_for(lambda: len(example.workers_by_step()) >= 2)
            # The other child is the spare, which has loaded no model.
            worker = max(psutil.Process(example.launchers[1].pid).children(), key=lambda each: each.memory_info().rss)
            worker.send_signal(signal.SIGKILL)
            result["next_step"] = example.wait_for(lambda: 1 in example.workers_by_step().values())
            waited = example.wait_for(lambda: list(example.workers_by_step().values())[-1:] == [2])
            result["replaced"] = result["next_step"] + waited
            result["steps_alone"] = list(example.workers_by_step().values()).count(1)
            example.wait_for(lambda: list(output.glob("checkpoints/*.ckpt")))
        (checkpoint,) = output.glob("checkpoints/*.ckpt")
        result |= {"checkpoint": int(checkpoint.stem), "bytes": checkpoint.stat().st_size}
        with _running(hosts, output, [*options, f"--resume={checkpoint}"]) as example:
            result["resumed"] = example.wait_for(
                lambda: max(example.workers_by_step(), default=0) > int(checkpoint.stem)
            )
            return result | {"loss": example.final_loss()}


def speed_table(by_link: dict[str, dict[str, Any]]) -> str:
    rows = []
    for link, method, run in ((link, *entry) for link, runs in by_link.items() for entry in runs.items()):
        if not run["steps"]:
            rows.append(["", "Before training", "0", "", "", "", "", f"{run['loss']:.3f}"])
            continue
        seconds, sent = map(fmean, zip(*run["steps"][1:][-_LAST_STEPS:], strict=True))
        figures = [
            f"{run['set_up'][0][0]:.1f} s",
            f"{seconds:.2f} s",
            f"{sent / 1e6:.1f} MB",
            f"{run['seconds']:.0f} s",
        ]
        rows.append([link_name(link), NAMES[method], str(len(run["steps"])), *figures, f"{run['loss']:.3f}"])
    return table(["Link", "Method", "Steps", "Set-up", "Step", "Sent in a step", "Whole `fit`", "Loss"], rows)


def pause_table(runs: dict[str, list[list[float]]]) -> str:
    rows = [
        [NAMES[each], *(f"{took:.1f} s, {sent / 1e6:.1f} MB" for took, sent in spans)] for each, spans in runs.items()
    ]
    return table(["Method", "A step", "Validation", "Checkpoint"], rows)


def recovery_table(run: dict[str, Any]) -> str:
    rows = [
        ["From the kill to the survivor's next step", f"{run['next_step']:.1f} s"],
        ["To the first step with the replacement", f"{run['replaced']:.0f} s, {run['steps_alone']} steps alone"],
        [f"The checkpoint of step {run['checkpoint']}", f"{run['bytes'] / 1e6:,.0f} MB"],
        ["From starting again to the next step", f"{run['resumed']:.0f} s"],
        ["Final loss, and undisturbed", f"{run['loss']:.3f}, {run['undisturbed']:.3f}"],
    ]
    return table(["Measure", "Result"], rows)


def main() -> None:
    report_parts(parse_arguments(), measure, {"speed": speed_table, "pause": pause_table, "recovery": recovery_table})


if __name__ == "__main__":
    main()
