"""Disturbs jobs at random, and checks afterwards how often each sample was trained on, and what the weights are."""

import argparse
import itertools
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from benchmarks import ledger_job
from benchmarks.fault_rig import Rig, Run
from benchmarks.report import table

_HOSTS, _HEARTBEAT_SECONDS, _PATIENCE_SECONDS = 2, 1.5, 90
_FAULTS = {"kill": 64, "SIGTERM": 20, "freeze": 7, "link cut": 4, "SIGTERM to all": 5}
"""How many in a hundred are of each kind. A kill takes the least time."""
_EXACT, _LOCAL = "Every step", "Local steps, period 5"


def ledger(on: Rig, arguments: argparse.Namespace) -> str:
    generator, rows, faults = random.Random(arguments.seed), dict[tuple[str, ...], Counter[str]](), Counter[str]()
    exact = list(itertools.product([_EXACT], ledger_job.DATA_KINDS, ("trainer", "fabric")))
    kinds = itertools.cycle([*exact, (_LOCAL, "indexed", "trainer"), (_LOCAL, "shared stream", "fabric")])
    while (left := arguments.faults - faults.total()) > 0:
        kind = next(kinds)
        planned = generator.choices(list(_FAULTS), list(_FAULTS.values()), k=min(left, arguments.run_length))
        outcome = _run(on, kind, planned, generator)
        faults.update(planned)
        rows.setdefault(kind, Counter()).update(outcome)
        print(f"  {kind}: {dict(outcome)}", file=sys.stderr, flush=True)
    columns = [
        "Runs",
        "Faults",
        "Hung or failed",
        "Samples",
        "Missed",
        "Repeated",
        "Wrong validations",
        "Equal weights",
    ]
    lines = [[*kind, *(str(row[each]) if each in row else "-" for each in columns)] for kind, row in rows.items()]
    counts = ", ".join(f"{count} {fault}" for fault, count in faults.most_common())
    return f"{table(['Exchange', 'Data', 'Front end', *columns], lines)}\n\nFaults: {counts}."


def _run(on: Rig, kind: tuple[str, ...], faults: list[str], generator: random.Random) -> dict[str, int]:
    exchange, data, front_end = kind
    recovery = {"max_restarts": 1000, "heartbeat_timeout": _HEARTBEAT_SECONDS, "resume_folder": "{folder}/host{host}"}
    settings: dict[str, Any] = {"num_workers": ledger_job.WORKERS, "min_workers": 1, "recovery": recovery}
    if exchange == _LOCAL:  # A plain mean, so that the model still counts its samples.
        settings |= {"sync_frequency": 5, "local_steps": {"outer_lr": 1, "outer_momentum": 0, "inner_lr_scale": 1}}
    task = {"job": "ledger", "data": data, "front_end": front_end, "settings": settings}
    outcome = {"Runs": 1, "Faults": len(faults), "Hung or failed": 0}
    with on.run(task, _HOSTS) as run:
        try:
            for fault in faults:
                _Disturber(on, run, task, generator).cause(fault)
            _Disturber(on, run, task, generator).wait_for_workers(1)
        except TimeoutError as error:
            print(f"After {fault}: {error}", file=sys.stderr)
            outcome["Hung or failed"] = 1
        statuses = run.finish(_PATIENCE_SECONDS)
        ends = [torch.load(path) for path in run.folder.glob("*.end")]
        if None in statuses or not ends:
            print(run.output(), file=sys.stderr)
            return outcome | {"Hung or failed": 1}
        counts = _count(max(ends, key=lambda end: end["epochs"]), is_exact=exchange == _EXACT)
        if exchange == _EXACT and not counts["Equal weights"]:
            print(run.output(), file=sys.stderr)
        return outcome | counts | {"Wrong validations": sum(end["wrong_totals"] for end in ends)}


def _count(end: dict[str, Any], is_exact: bool) -> dict[str, int]:
    """Under local steps a sample's entry also depends on how many workers were averaged, so repeats are not seen."""
    uses = end["weights"]["uses"][: end["epochs"]]
    counts = {"Samples": uses.numel(), "Missed": int((uses < 1e-6).sum())}
    if not is_exact:
        return counts
    expected = ledger_job.undisturbed(end["epochs"])
    is_equal = all(torch.allclose(end["weights"][name], each, rtol=0, atol=1e-9) for name, each in expected.items())
    return counts | {"Repeated": int((uses > 1 + 1e-6).sum()), "Equal weights": int(is_equal)}


class _Disturber:
    """Any worker may be the victim, also one that is joining, but never the last one that has the weights."""

    def __init__(self, on: Rig, run: Run, task: dict[str, Any], generator: random.Random) -> None:
        self._on, self._run, self._task, self._generator = on, run, task, generator

    def cause(self, fault: str) -> None:
        if fault == "link cut":
            self._cut_link()
        elif fault == "SIGTERM to all":
            self._stop_and_resume()
        else:
            training = self.wait_for_workers(3)
            time.sleep(self._generator.choice([0.05, 0.5]) * self._generator.random())
            victim = self._generator.choice(self._run.alive() if fault == "kill" else training)
            with suppress(ProcessLookupError):
                os.kill(victim, {"kill": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "freeze": signal.SIGSTOP}[fault])
            if fault == "freeze" or self._generator.random() < 0.7:
                self._run.wait_for(lambda: victim not in self._run.alive(), _PATIENCE_SECONDS)

    def wait_for_workers(self, count: int) -> list[int]:
        """Wait until so many workers have taken another step together, and return them."""
        since, run = time.monotonic(), self._run

        def stepping() -> list[int]:
            self._start_ended_hosts()
            last = {pid: own[-1] for pid, own in run.steps().items()}
            return [
                pid
                for pid in run.training()
                if pid in last and last[pid]["time"] > since and last[pid]["workers"] >= count
            ]

        run.wait_for(lambda: len(stepping()) >= count, _PATIENCE_SECONDS)
        return stepping()

    def _start_ended_hosts(self) -> None:
        """As a scheduler would, with the same command."""
        for host, index in self._run.latest.items():
            if self._run.statuses[index](0) is not None:
                self._on.start_host(self._run, host, self._task)

    def _cut_link(self) -> None:
        self.wait_for_workers(ledger_job.WORKERS)
        time.sleep(self._generator.random() / 2)
        self._on.hosts.set_link(host := self._generator.randrange(_HOSTS), up=False)
        time.sleep(_HEARTBEAT_SECONDS * self._generator.uniform(0.5, 2.5))
        self._on.hosts.set_link(host, up=True)
        self.wait_for_workers(ledger_job.WORKERS)

    def _stop_and_resume(self) -> None:
        self.wait_for_workers(ledger_job.WORKERS)
        time.sleep(self._generator.random() / 2)
        self._run.signal_all(signal.SIGTERM)
        self._run.wait_for(lambda: None not in [each(0) for each in self._run.statuses], _PATIENCE_SECONDS)
        self._run.wait_for(lambda: not self._run.alive(), _PATIENCE_SECONDS)
