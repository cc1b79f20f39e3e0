"""Measures jobs on real networks: with delay and loss, with a token, while a host joins, and on many hosts."""

import argparse
import os
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil

from benchmarks import fault_rig
from benchmarks.catalogue import NAMES
from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.finetune import save_model
from benchmarks.launch import run_part
from benchmarks.report import table
from lightning_distrain.tunnel import frames, tokens

PARTS = ["delay", "token", "join", "growth", "many"]
_OURS = ["no_communication", "distrain_compressed", "auto_tune"]
_JOINS = {
    "distilgpt2": ("100mbit", {"gradient_compression": True}),
    "lora": ("100mbit", {"gradient_compression": True}),
    "text": ("10mbit,50ms", {"gradient_compression": True, "sync_frequency": 10, "local_steps": {"overlap": 4}}),
}
_LOOPBACK, _ESTABLISHED = "0100007F", "01"
_STEPS_AROUND = {"distilgpt2": 5, "lora": 8, "text": 60}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.network", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--links", nargs="+", default=["100mbit,50ms", "100mbit,150ms,0.5%"], help="for delay")
    parser.add_argument("--methods", nargs="+", choices=NAMES, help="for delay and token")
    parser.add_argument("--tokens", nargs="+", choices=["without", "with"], default=["without", "with"])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--workers", type=positive, default=2, help="for delay and token")
    parser.add_argument("--jobs", nargs="+", choices=_JOINS, default=list(_JOINS), help="for join")
    parser.add_argument("--hosts", nargs="+", type=positive, default=[2, 8], help="for many, with 4 workers each")
    return parse_with_shared_options(parser, lambda _: False)


def _fits(link: str, token: str, methods: list[str], rounds: int, workers: int) -> dict[str, Any]:
    variables = {tokens.VARIABLE: tokens.new()} if token == "with" else {}
    task = {"job": ["text", ""], "methods": methods, "rounds": rounds}
    return run_part("fits", link, workers, variables=variables, job_settings={"min_workers": 1}, **task)


def measure(part: str, arguments: argparse.Namespace) -> Any:
    if part == "delay":
        methods = {"with": arguments.methods or _OURS, "without": arguments.methods or [*_OURS, "ddp", "powersgd"]}
        cases = ((link, token) for link in arguments.links for token in arguments.tokens)
        return [[*case, _fits(*case, methods[case[1]], arguments.rounds, arguments.workers)] for case in cases]
    if part == "token":
        methods = arguments.methods or ["no_communication", "distrain", "distrain_compressed"]
        turns = arguments.tokens * arguments.rounds
        return [["1gbit", token, _fits("1gbit", token, methods, 2, arguments.workers)] for token in turns]
    if part == "join":
        return {name: _join(name, *_JOINS[name]) for name in arguments.jobs}
    if part == "growth":
        return _join("text", "1gbit", {"gradient_compression": True}, founders=1)
    return {hosts: _many(hosts) for hosts in arguments.hosts}


def _start(rig: fault_rig.Rig, run: fault_rig.Run, hosts: range, task: dict[str, Any]) -> None:
    for host in hosts:
        rig.start_host(run, host, task | {"module": "benchmarks.join_job"}, forked=False)


def _join(name: str, link: str, settings: dict[str, Any], founders: int = 2) -> dict[str, float]:
    """Let one more host join, and time the first worker's steps before, meanwhile and after."""
    around, grown = _STEPS_AROUND[name], founders + 1
    with tempfile.TemporaryDirectory() as source, fault_rig.rig(grown, link) as rig, rig.run({}, hosts=0) as run:
        if name != "text":
            save_model("distilbert/distilgpt2", source)
        task = {"job": name, "source": source, "settings": settings}
        run.variables |= {"NNODES": f"{founders}:{grown}", tokens.VARIABLE: tokens.new()}
        _start(rig, run, range(founders), task)
        run.wait_for(lambda: max(map(len, run.steps().values()), default=0) > around + 2, 600)
        first, before = min(run.steps()), len(run.steps()[min(run.steps())])
        _start(rig, run, range(founders, grown), task)
        run.wait_for(lambda: sum(step["workers"] == grown for step in run.steps()[first]) > around, 900)
        steps, ready = run.steps()[first], max(notes[0]["ready"] for notes in run.notes().values())
    joined = next(index for index, step in enumerate(steps) if step["workers"] == grown)
    asked = min(joined - 1, next(index for index, step in enumerate(steps) if step["time"] > ready))

    def seconds(start: int, end: int) -> float:
        return (steps[end]["time"] - steps[start]["time"]) / (end - start)

    usual = seconds(before - around - 1, before - 1)
    return {
        "step": usual,
        "joining": steps[joined]["time"] - ready,
        "meanwhile": usual / seconds(asked - 1, joined - 1),
        "pause": max(later["time"] - earlier["time"] for earlier, later in pairwise(steps[asked - 1 :])) - usual,
        "after": seconds(joined, joined + around),
        "loss_before": mean(step["loss"] for step in steps[joined - around : joined]),
        "loss_after": mean(step["loss"] for step in steps[joined : joined + around]),
        "failures": steps[-1]["failures"],
    }


def _peers_of(pid: int) -> list[str]:
    """Return the addresses that a process is connected to, in hexadecimal. psutil sees only our namespace."""
    folder = Path(f"/proc/{pid}")
    own = {os.path.realpath(each).rpartition("socket:")[2].strip("[]") for each in (folder / "fd").iterdir()}
    rows = (line.split() for name in ("tcp", "tcp6") for line in (folder / "net" / name).read_text().splitlines())
    return [row[2].partition(":")[0] for row in rows if row[3] == _ESTABLISHED and row[9] in own]


def _many(hosts: int) -> dict[str, float]:
    """Run a tiny model on four workers for each host, and count the sockets of the first host."""
    with fault_rig.rig(hosts) as rig, rig.run({}, hosts=0) as run:
        settings = {"num_workers": 4 * hosts, "min_workers": 1, "timeouts": {"startup": 900}}
        run.variables |= {"NNODES": str(hosts), tokens.VARIABLE: tokens.new()}
        _start(rig, run, range(hosts), {"job": "small", "source": "", "settings": settings})
        run.wait_for(lambda: max(map(len, run.steps().values()), default=0) > 20, 900)
        steps, processes = run.steps(), psutil.Process(run.launchers[0]).children()
        gateway = next(each for each in processes if each.pid not in steps)
        worker = next(each for each in processes if each.pid in steps)
        return {
            "step": median(later["time"] - earlier["time"] for earlier, later in pairwise(steps[worker.pid][10:])),
            "between_hosts": sum(not each.endswith(_LOOPBACK) for each in _peers_of(gateway.pid)),
            "of_a_worker": len(_peers_of(worker.pid)),
            "failures": steps[worker.pid][-1]["failures"],
        }


def fits_table(cases: list[list[Any]]) -> str:
    merged: dict[tuple[str, str, str], list[tuple[float, float, str]]] = {}
    for link, token, results in cases:
        for method, rounds in results.items():
            pairs = zip(rounds, results.get("no_communication", rounds), strict=True)
            merged.setdefault((link, token, method), []).extend(
                (own, free / own, how) for (own, how), (free, _) in pairs
            )
    rows = []
    for (link, token, method), rounds in merged.items():
        seconds, shares, settings = zip(*rounds, strict=True)
        by_round = ", ".join(f"{each:.0%}" for each in shares)
        figures = [f"{1000 * median(seconds):.0f} ms", f"{median(shares):.0%}", by_round]
        rows.append([link, token, NAMES[method], *figures, settings[-1] * (method == "auto_tune")])
    return table(["Link", "Token", "Method", "Step", "Of the speed without communication", "By round", "Choice"], rows)


def join_table(by_job: dict[str, dict[str, float]]) -> str:
    rows = [
        [
            *(name, _JOINS[name][0], f"{own['step']:.2f} s", f"{own['joining']:.0f} s", f"{own['meanwhile']:.0%}"),
            f"{own['pause']:.2f} s, {own['pause'] / own['step']:.1f} steps",
            *(f"{own['after']:.2f} s", f"{own['loss_before']:.2f}, {own['loss_after']:.2f}", str(own["failures"])),
        ]
        for name, own in by_job.items()
    ]
    heads = ["Job", "Link", "Step", "Joining", "Step rate meanwhile", "Longest pause", "Step after"]
    return table([*heads, "Loss before and after", "Evicted"], rows)


def growth_table(own: dict[str, float]) -> str:
    return table(["Hosts", "Step"], [["1", f"{1000 * own['step']:.0f} ms"], ["2", f"{1000 * own['after']:.0f} ms"]])


def many_table(by_hosts: dict[int, dict[str, float]]) -> str:
    rows = []
    for hosts, own in by_hosts.items():
        others, pairs = 4 * hosts - 1, 4 * hosts * (4 * hosts - 1)
        sockets = [
            f"{own['between_hosts']} ({2 * frames.LANES * (hosts - 1)})",
            f"{own['of_a_worker']} ({own['of_a_worker'] / others:.1f} each)",
        ]
        times = [f"{1000 * own['step']:.0f} ms", f"{1e6 * own['step'] / pairs:.0f} us"]
        rows.append([str(hosts), str(4 * hosts), *times, *sockets, str(own["failures"])])
    heads = ["Hosts", "Workers", "Step", "For each pair", "A host's connections (predicted)", "A worker's, on loopback"]
    return table([*heads, "Evicted"], rows)


def main() -> None:
    tables = {"delay": fits_table, "token": fits_table, "join": join_table, "many": many_table}
    report_parts(parse_arguments(), measure, tables | {"growth": growth_table})


if __name__ == "__main__":
    main()
