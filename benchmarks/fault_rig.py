"""Starts the fault benchmark's jobs on test hosts, and reads what their workers note."""

import copy
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.hosts import Hosts
from benchmarks.launch import ROOT

_OUR_JOB = "benchmarks.fault_job"
_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
_ports = itertools.count(20000)


class Run:
    """One job. A launcher and its workers are one process group."""

    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.folder, self.variables = folder, variables
        self.launchers: list[int] = []
        self.statuses: list[Callable[[float], int | None]] = []
        """For each host, what waits so many seconds for its exit status."""
        self.latest: dict[int, int] = {}
        """For each host, the index of its latest start in ``launchers`` and ``statuses``."""
        self._notes: dict[int, list[dict[str, Any]]] = {}
        self._read: dict[int, int] = {}

    def notes(self) -> dict[int, list[dict[str, Any]]]:
        """By process id."""
        for path in self.folder.glob("*.log"):
            with open(path, "rb") as log:
                log.seek(start := self._read.get(pid := int(path.stem), 0))
                text = b"".join(log.read().rpartition(b"\n")[:2])
            self._read[pid] = start + len(text)
            self._notes.setdefault(pid, []).extend(map(json.loads, text.splitlines()))
        return self._notes

    def steps(self) -> dict[int, list[dict[str, Any]]]:
        steps = {pid: [note for note in notes if "workers" in note] for pid, notes in self.notes().items()}
        return {pid: own for pid, own in steps.items() if own}

    def alive(self) -> list[int]:
        """Only processes of our own launchers."""
        found = []
        for pid in self.notes():
            with suppress(OSError):
                state, _, group = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:3]
                found += [pid] * (state != "Z" and int(group) in self.launchers)
        return sorted(found)

    def training(self) -> list[int]:
        steps = self.steps()
        return [pid for pid in self.alive() if pid in steps]

    def wait_for(self, condition: Callable[[], object], seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The job hangs. Its output:\n{self.output()}")
            time.sleep(0.05)

    def signal_all(self, number: int) -> None:
        for launcher in (self.launchers[index] for index in self.latest.values()):
            with suppress(ProcessLookupError):
                os.killpg(launcher, number)

    def finish(self, seconds: float = 120) -> list[int | None]:
        (self.folder / "end").touch()
        statuses = [status(seconds) for status in self.statuses]
        for pid in self.alive():
            os.kill(pid, signal.SIGUSR2)  # It prints where it hangs.
            time.sleep(0.5)
        return statuses

    def ends(self) -> list[dict[str, Any]]:
        return [notes[-1] for notes in self.notes().values() if notes and "weights" in notes[-1]]

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")[-30000:]


class Rig:
    def __init__(self, hosts: Hosts, cleanup: ExitStack) -> None:
        self.hosts, self._cleanup = hosts, cleanup
        self._servers: dict[int, subprocess.Popen[bytes]] = {}

    @contextmanager
    def run(self, task: dict[str, Any], hosts: int, forked: bool = True) -> Iterator[Run]:
        """``forked``: the launcher forks its workers, as it does in a notebook."""
        with tempfile.TemporaryDirectory() as folder:
            run = Run(Path(folder), {"NNODES": str(hosts), "MASTER_PORT": str(next(_ports))})
            try:
                for host in range(hosts):
                    self.start_host(run, host, task, forked)
                yield run
            finally:
                run.signal_all(signal.SIGKILL)
                for status in run.statuses:
                    status(10)

    def start_host(self, run: Run, host: int, task: dict[str, Any], forked: bool = True) -> None:
        """In a ``resume_folder``, ``{folder}`` stands for the run's folder and ``{host}`` for the host's number."""
        start, own = self._fork if forked else self._start, copy.deepcopy(task) | {"folder": str(run.folder)}
        if "resume_folder" in (recovery := own.get("settings", {}).get("recovery", {})):
            recovery["resume_folder"] = recovery["resume_folder"].format(folder=run.folder, host=host)
        run.latest[host] = len(run.launchers)
        start(run, host, own, self.hosts.variables(host) | run.variables)

    def _python(self, host: int) -> list[str]:
        return [*self.hosts.prefix(host, str(ROOT)), sys.executable, "-m"]

    def _start(self, run: Run, host: int, task: dict[str, Any], variables: dict[str, str]) -> None:
        with open(run.folder / "output", "ab") as output:
            command = [*self._python(host), task.get("module", _OUR_JOB), json.dumps(task)]
            process = subprocess.Popen(
                command, env=_ENVIRONMENT | variables, stdout=output, stderr=output, process_group=0
            )

        def status(seconds: float) -> int | None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            return process.returncode

        run.launchers.append(process.pid)
        run.statuses.append(status)

    def _fork(self, run: Run, host: int, task: dict[str, Any], variables: dict[str, str]) -> None:
        if host not in self._servers:
            command = [*self._python(host), _OUR_JOB]
            server = subprocess.Popen(command, 0, env=_ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._servers[host] = self._cleanup.enter_context(server)
        orders, answers, known = self._servers[host].stdin, self._servers[host].stdout, []
        assert orders is not None
        assert answers is not None
        orders.write(json.dumps(task | {"variables": variables}).encode() + b"\n")

        def status(seconds: float) -> int | None:
            if not known and select.select([answers], [], [], seconds)[0]:
                known.append(int(answers.readline()))
            return known[0] if known else None

        run.launchers.append(int(answers.readline()))
        run.statuses.append(status)


@contextmanager
def rig(hosts: int, rate: str | None = None) -> Iterator[Rig]:
    with Hosts(hosts, rate) as cluster, ExitStack() as cleanup:
        yield Rig(cluster, cleanup)
