"""Kills, freezes and cuts off the workers of jobs with ``min_workers``, on test hosts."""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import fmean, median
from typing import Any

from benchmarks.command import parse_with_shared_options, positive, report_parts
from benchmarks.fault_rig import Rig, Run, rig
from benchmarks.ledger import ledger
from benchmarks.report import interval_of_median, table
from lightning_distrain.config.recovery import Recovery

STRATEGIES: dict[str, dict[str, Any]] = {
    "all_reduce": {},
    "hierarchical": {"sync_strategy": "hierarchical"},
    "parameter_server": {"sync_strategy": "parameter_server"},
    "local steps, streamed": {"sync_frequency": 4, "local_steps": {"fragments": 2, "overlap": 2}},
    "asynchronous": {"sync_strategy": "asynchronous", "sync_frequency": 2, "local_steps": {"overlap": 1}},
}
_OURS = f"distrain, heartbeat_timeout {Recovery().heartbeat_timeout:g} s (the default)"
_TORCHFT: dict[str, dict[str, Any]] = {
    "torchft, its defaults": {"module": "benchmarks.torchft_job"},
    "torchft, heartbeat 0.5 s, time-out 2 s": {
        "module": "benchmarks.torchft_job",
        "timeout": 2,
        "lighthouse": {"heartbeat_timeout_ms": 500, "quorum_tick_ms": 10},
    },
}
# It imports a name that later versions of the second have removed.
_TORCHFT_PACKAGES = "torchft==0.2.0 opentelemetry-sdk==1.39.1"
_KILLS_IN_A_RUN = 5
_ALWAYS_REPLACED = {"min_workers": 1, "recovery": {"max_restarts": 1000}}


def progress(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)


def kills(on: Rig, arguments: argparse.Namespace) -> str:
    """Any worker may be the victim, also one that is joining, but never the last one that has the weights."""
    generator, rows = random.Random(arguments.seed), {name: Counter[str]() for name in STRATEGIES}
    kinds = itertools.cycle(itertools.product((2, 1), ("trainer", "fabric"), (True, False), STRATEGIES))
    for host_count, front_end, compressed, name in itertools.islice(kinds, -(-arguments.kills // _KILLS_IN_A_RUN)):
        settings = STRATEGIES[name] | _ALWAYS_REPLACED | {"num_workers": 2 + host_count}
        task = {"job": "small", "front_end": front_end, "settings": settings | {"gradient_compression": compressed}}
        with on.run(task, host_count) as run:
            killed = _kill_at_random(run, generator)
            statuses, ends = run.finish(60), run.ends()
            finished = bool(ends) and None not in statuses and all(statuses[end["host"]] == 0 for end in ends)
            agree = len({tuple(end["weights"]) for end in ends}) == 1
            rows[name].update(runs=1, kills=killed, finished=finished, agree=agree, hung=None in statuses)
            progress(f"{name}, {front_end}, compressed={compressed}, hosts={host_count}: {statuses}, {len(ends)} ends")
            if not (finished and agree) or "Traceback" in run.output():
                progress(run.output())
    columns = {"Runs": "runs", "Kills": "kills", "Finished": "finished", "Survivors agree": "agree", "Hung": "hung"}
    return table(
        ["Strategy", *columns],
        [[name, *(str(int(row[key])) for key in columns.values())] for name, row in rows.items()],
    )


def _kill_at_random(run: Run, generator: random.Random) -> int:
    victims: list[int] = []

    def candidates() -> list[int]:
        training = [pid for pid in run.training() if pid not in victims]
        return [pid for pid in run.alive() if pid not in victims and set(training) - {pid}]

    try:
        while len(victims) < _KILLS_IN_A_RUN:
            run.wait_for(candidates, 60)
            time.sleep(generator.choice([0.05, 1, 2.5]) * generator.random())
            if choices := candidates():
                victims.append(generator.choice(choices))
                os.kill(victims[-1], signal.SIGKILL)
    except TimeoutError:
        return len(victims)
    time.sleep(generator.random())
    return len(victims)


def latency(on: Rig, arguments: argparse.Namespace) -> str:
    """From the fault to the first step that all survivors have completed without that worker."""
    systems = {_OURS: {}} | (_TORCHFT if find_spec("torchft") else {})
    rows = []
    faults = (("SIGKILL", 1, 9), ("SIGSTOP", 1, 3), ("Link cut", 3, 3))
    for fault, host_count, repeats in faults[: 1 if arguments.only_kills else None]:
        seconds: dict[str, list[float]] = {system: [] for system in (systems if host_count == 1 else [_OURS])}
        for turn, system in itertools.product(range(repeats), seconds):
            if system == _OURS or turn < 3:
                seconds[system].append(_seconds_to_recover(on, systems[system], fault, host_count, turn % 3))
        progress(f"{fault}: {seconds}")
        rows += [
            [fault, system, str(host_count), str(len(own)), f"{median(own):.2f} s", f"{max(own):.2f} s"]
            for system, own in seconds.items()
        ]
    hint = f"\n\nFor torchft beside it: ./run pip install {_TORCHFT_PACKAGES}" * (len(systems) == 1)
    return table(["Fault", "System", "Hosts", "Runs", "Median", "Longest"], rows) + hint


def _seconds_to_recover(on: Rig, system: dict[str, Any], fault: str, host_count: int, rank: int) -> float:
    task = {"job": "text", "settings": {"num_workers": 3, "min_workers": 2}} | system
    with on.run(task, host_count, forked=not system) as run:
        run.wait_for(lambda: sum(_has_warmed_up(steps) for steps in run.steps().values()) == 3)
        time.sleep(random.random() / 4)
        others = list(run.steps())
        others.remove(victim := next(pid for pid, steps in run.steps().items() if steps[0]["rank"] == rank))
        start = time.monotonic()
        if fault == "Link cut":
            on.hosts.set_link(rank, up=False)
        else:
            os.kill(victim, signal.Signals[fault])

        def first_steps() -> list[float]:
            later = ([step for step in run.steps()[pid] if step["time"] > start] for pid in others)
            times = ([step["time"] for step in own if step["workers"] == 2] for own in later)
            return [own[0] for own in times if own]

        run.wait_for(lambda: len(first_steps()) == 2, 300)
        on.hosts.set_link(rank, up=True)
        return max(first_steps()) - start


def _has_warmed_up(steps: list[dict[str, Any]]) -> bool:
    """torchft may begin before all workers have come."""
    return [step["workers"] for step in steps[-5:]] == [3] * 5


def churn(on: Rig, arguments: argparse.Namespace) -> str:
    """The text job as a script, with the older of its two workers killed every 20 s."""
    rows = []
    for seed in range(arguments.seeds):
        (loss, seconds, *_), (disturbed, longer, count, share) = (_text_job(on, seed, every) for every in (3600, 20))
        losses = [f"{loss:.3f}", f"{disturbed:.3f} ({disturbed / loss - 1:+.1%})"]
        rows.append([str(seed), *losses, str(count), f"{share:.1%}", f"{seconds:.0f} s, {longer:.0f} s"])
        progress(str(rows[-1]))
    return table(["Seed", "Undisturbed loss", "With kills", "Kills", "Time spent training", "Lengths"], rows)


def _text_job(on: Rig, seed: int, every: float) -> tuple[float, float, int, float]:
    settings = _ALWAYS_REPLACED | {"num_workers": 2, "warmup_steps": 30}
    with on.run({"job": "text", "settings": settings, "steps": 600, "seed": seed}, hosts=1, forked=False) as run:
        run.wait_for(run.steps)
        count = 0
        while run.statuses[0](every) is None:
            if len(training := run.training()) == 2:
                os.kill(training[0], signal.SIGKILL)
                count += 1
        steps = sorted(
            (step for own in run.steps().values() for step in own if not step["rank"]), key=lambda step: step["time"]
        )
        if run.statuses[0](0) or not run.ends():
            raise RuntimeError(f"The job failed:\n{run.output()}")
        gaps = [
            (after["time"] - before["time"], before["workers"] != after["workers"])
            for before, after in itertools.pairwise(steps)
        ]
        # A step in which the workers change counts as lost altogether.
        total, lost = sum(gap for gap, _ in gaps), sum(gap for gap, is_change in gaps if is_change)
        return run.ends()[0]["loss"], total, count, 1 - lost / total


def cost(on: Rig, arguments: argparse.Namespace) -> str:
    """Two jobs take turns, the one suspended while the other runs."""
    rows = []
    free = itertools.product(("text", "vision"), (1, 2), [None], [False])
    slow = [("text", 2, "100mbit", False), ("text", 2, "100mbit", True), ("text", 3, "100mbit", True)]
    for job, host_count, rate, is_compressed in (*free, *slow):
        seconds = 3 if rate and not is_compressed else 1
        with ExitStack() as stack:
            runs, hosts = [], on if rate is None else stack.enter_context(rig(host_count, rate))
            shared = {"num_workers": max(2, host_count), "gradient_compression": is_compressed}
            for settings in ({}, {"min_workers": 1}):
                task = {"job": job, "settings": settings | shared, "steps": 10**6}
                runs.append(
                    run := stack.enter_context(
                        hosts.run(task | {"fashion_mnist": str(arguments.fashion_mnist.resolve())}, host_count, False)
                    )
                )
                run.wait_for(run.steps)
                time.sleep(1)
                run.signal_all(signal.SIGSTOP)
            orders = [1, -1] * (arguments.rounds // 2)
            pairs = [[_step_time(run, seconds) for run in runs[::order]][::order] for order in orders]
        ratios = [plain / elastic for plain, elastic in pairs]
        times = [f"{1000 * median(each):.1f} ms" for each in zip(*pairs, strict=True)]
        low, high = interval_of_median(ratios)
        link = str(host_count) + ", 100 Mbit/s" * (rate is not None) + ", compressed" * is_compressed
        rows.append([job, link, *times, f"{median(ratios):.1%} ({low:.1%}-{high:.1%})"])
        progress(str(rows[-1]))
    return table(["Job", "Hosts", "Without", "With min_workers", "Step rate (95% interval)"], rows)


def _step_time(run: Run, seconds: float) -> float:
    start = time.monotonic()
    run.signal_all(signal.SIGCONT)
    time.sleep(seconds)
    run.signal_all(signal.SIGSTOP)
    times = [step["time"] for step in next(iter(run.steps().values())) if step["time"] > start]
    return fmean(after - before for before, after in itertools.pairwise(times))


def overload(on: Rig, arguments: argparse.Namespace) -> str:
    busy = 3 * (os.cpu_count() or 1)
    with ExitStack() as stack, on.run({"job": "small", "settings": {"num_workers": 4, "min_workers": 1}}, 2) as run:
        run.wait_for(lambda: len(run.steps()) == 4)
        for _ in range(busy):
            stack.callback((process := subprocess.Popen([sys.executable, "-c", "while True: pass"])).wait)
            stack.callback(process.kill)
        time.sleep(60 * arguments.minutes)
        steps, statuses = run.steps(), run.finish(600)
        evicted = 4 - sum(pid in steps for pid, notes in run.notes().items() if "weights" in notes[-1])
        fewest = min(step["workers"] for own in steps.values() for step in own)
        row = [arguments.minutes, busy, min(map(len, steps.values())), evicted, fewest, statuses]
    return table(
        ["Minutes", "Busy processes", "Steps", "Evicted", "Fewest workers", "Exit statuses"], [list(map(str, row))]
    )


PARTS = {"ledger": ledger, "kills": kills, "latency": latency, "churn": churn, "cost": cost, "overload": overload}


def measure(part: str, arguments: argparse.Namespace) -> str:
    with rig(hosts=3) as on:
        return PARTS[part](on, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--faults", type=positive, default=1000, help="for ledger")
    parser.add_argument("--run-length", type=positive, default=42, help="the faults in each of its runs")
    parser.add_argument("--kills", type=positive, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the faults and the kills")
    parser.add_argument("--only-kills", action="store_true", help="leave freezes and link cuts out of latency")
    parser.add_argument("--seeds", type=positive, default=1, help="for churn")
    parser.add_argument("--rounds", type=positive, default=40, help="for cost")
    parser.add_argument("--minutes", type=positive, default=15, help="of overload")
    arguments = parse_with_shared_options(parser, lambda given: "cost" in given.parts)
    report_parts(arguments, measure, dict.fromkeys(PARTS, str))


if __name__ == "__main__":
    main()
