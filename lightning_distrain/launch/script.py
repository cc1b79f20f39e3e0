"""Supervises workers that run this script again. A spare worker waits with its imports done."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from lightning_distrain.config import DistributedConfig
from lightning_distrain.errors import ConfigurationError, DistrainError
from lightning_distrain.launch import command
from lightning_distrain.launch.processes import Process, Script
from lightning_distrain.launch.supervisor import Supervisor
from lightning_distrain.membership import process, routes
from lightning_distrain.membership.placement import Placement

_SPARE = "DISTRAIN_SPARE_PIPE"


def supervise(placement: Placement, config: DistributedConfig) -> NoReturn:
    if command.is_interactive():
        raise ConfigurationError(
            "min_workers needs a script that can be run again. In a notebook, use Trainer or fabric.launch(function)."
        )
    if command.is_hydra_sweep():
        raise ConfigurationError(
            "With min_workers, the process that starts the workers exits with them, which would end this Hydra sweep "
            "after its first job. Run each job with a command of its own."
        )
    workers = _Workers()
    try:
        supervisor = Supervisor(placement, config, workers.start, workers.prepare)
    except DistrainError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if threading.current_thread() is threading.main_thread():
        for number in process.STOP_SIGNALS:
            signal.signal(number, supervisor.stop)
    try:
        failure, was_stopped = supervisor.run(), supervisor.was_stopped
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        workers.dismiss_spare()
        routes.close()
    if failure and not was_stopped:
        print(failure, file=sys.stderr)
        sys.exit(1)
    if failure and placement.host_id:
        print("This host's workers have stopped, as they were asked to.", file=sys.stderr)
    sys.exit(process.STOPPED_STATUS if failure else 0)


def wait_if_spare() -> None:
    """In a spare process, wait until the supervisor says which worker it replaces. Exit if it is not needed."""
    if (pipe := os.environ.pop(_SPARE, None)) is None:
        return
    with suppress(KeyboardInterrupt), open(int(pipe), encoding="utf-8") as orders:
        if line := orders.readline():
            os.environ.update(json.loads(line))
            return
    process.exit_now(0)


class _Workers:
    def __init__(self) -> None:
        self._script = Script()
        self._spare: tuple[Process, int] | None = None

    def start(self, variables: dict[str, str]) -> Process:
        spare, self._spare = self._spare, None
        if spare is not None:
            with suppress(BrokenPipeError), open(spare[1], "w", encoding="utf-8") as orders:
                print(json.dumps(variables), file=orders)
            if spare[0].poll() is None:
                return spare[0]
        return self._run(variables)

    def prepare(self, variables: dict[str, str]) -> None:
        if self._spare is None:
            theirs, ours = os.pipe()
            self._spare = self._run(variables | {_SPARE: str(theirs)}, theirs), ours
            os.close(theirs)

    def dismiss_spare(self) -> None:
        if self._spare is not None:
            self._spare[0].kill()
            self._spare[0].wait()
            os.close(self._spare[1])

    def _run(self, variables: dict[str, str], *pipes: int) -> Process:
        # Tie the worker to this process before it starts, because its imports take seconds.
        return self._script.start(variables, pass_fds=pipes, preexec_fn=process.end_with_parent)
