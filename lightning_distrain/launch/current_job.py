"""The job that this process belongs to. There is at most one, as torch has one default process group per process."""

import atexit
import os
import socket
import sys
import traceback
from dataclasses import replace

import torch.distributed as dist

from lightning_distrain.config import DistributedConfig
from lightning_distrain.config.recovery import MAX_WORKERS_WITH_RECOVERY
from lightning_distrain.errors import CommunicationError, ConfigurationError, DistrainError
from lightning_distrain.launch import command, script, systems
from lightning_distrain.launch.launcher import Launcher
from lightning_distrain.launch.processes import Script
from lightning_distrain.membership import process, routes
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.membership.job import Job
from lightning_distrain.membership.layout import layout_for
from lightning_distrain.membership.placement import Placement, Request, check_request, place
from lightning_distrain.tunnel import tokens

_current: Job | None = None
_hydra_job: object = None
"""The Hydra job in which the current job was started."""


def current_job() -> Job | None:
    return _current if _current is not None and _current.pid == os.getpid() else None


def locate(request: Request) -> Placement:
    """Return this process's placement in the running job, or in the one that it would start."""
    job = current_job()
    if job is not None and job.placement.started_by is None:
        if _hydra_job != command.hydra_job():
            end_job()
        elif job.founding.is_alone:
            return place(request)
    if job := current_job():
        placement = job.founding
    elif dist.is_initialized() and "RANK" not in os.environ:
        rank, size = dist.get_rank(), dist.get_world_size()
        placement = Placement(
            rank=rank, world_size=size, local_rank=rank, local_size=size, started_by="init_process_group"
        )
    else:
        return place(request)
    check_request(request, placement)
    return placement


def check_recovery(config: DistributedConfig, placement: Placement) -> None:
    """Raise if these workers are not protected, or if ``min_workers`` cannot take effect on them."""
    job = current_job()
    systems.check(config, placement)
    routes.check(placement)
    if placement.spans_hosts and config.backend not in ("auto", "cpu") and tokens.from_environment() is not None:
        raise ConfigurationError(
            f"backend={config.backend} cannot take effect with {tokens.VARIABLE}, as only gloo's traffic between hosts "
            "can be encrypted. Leave backend out.",
            on_all_workers=True,
        )
    if config.min_workers is None or isinstance(job, ElasticJob):
        return
    size, is_ours = placement.world_size, placement.started_by is None or process.is_supervised()
    if placement.most_hosts and placement.started_by is None:
        return  # The size is not known before the hosts have met.
    if config.min_workers > size:
        problem = f"min_workers={config.min_workers} is more than the job's {size} worker(s)"
    elif size > MAX_WORKERS_WITH_RECOVERY:
        problem = f"min_workers is for up to {MAX_WORKERS_WITH_RECOVERY} workers, and the job has {size}"
    elif job is None and dist.is_initialized() and "ray.train" in sys.modules:
        problem = (
            "min_workers cannot work under Ray Train, which owns torch's default process group and restarts all "
            "workers when one is lost. Leave min_workers out, and use Ray's FailureConfig"
        )
    elif job is None and dist.is_initialized():
        problem = "min_workers has to replace torch's default process group. Leave init_process_group to it"
    elif job is None and config.recovery.max_restarts and (not is_ours or placement.is_alone):
        problem = "recovery.max_restarts is for the workers that lightning_distrain starts, and it starts none here"
    else:
        return
    raise ConfigurationError(f"{problem}.", on_all_workers=True)


def start_job(placement: Placement, config: DistributedConfig) -> Job:
    """Return the running job, or start a new one and its workers. With ``min_workers``, the process that starts the
    workers supervises them and then exits, instead of returning."""
    job = current_job()
    if job is not None and placement.world_size in (job.placement.world_size, job.founding.world_size):
        same = isinstance(job, ElasticJob) and (job.min_workers, job.recovery) == (config.min_workers, config.recovery)
        if isinstance(job, ElasticJob) and job.group_size != layout_for(config, job.founding).group_size:
            raise ConfigurationError(
                f"The workers were started earlier in this program, to be lost in groups of {job.group_size}. "
                "With min_workers, all strategies and executors must have the same parallelism.",
                on_all_workers=True,
            )
        if same or config.min_workers is None:
            return job
        if not job.founding.is_alone:
            raise ConfigurationError(
                "The workers were started earlier in this program, with another min_workers or recovery. "
                "Set these on the first strategy or executor, and the same on later ones.",
                on_all_workers=True,
            )
    end_job()
    check_recovery(config, placement)
    layout_for(config, placement)
    routes.open_for(placement, config.timeouts.startup)
    if config.min_workers is not None and placement.started_by is None and not placement.is_alone:
        script.supervise(placement, config)
    job = Job(placement) if config.min_workers is None else ElasticJob(placement, config)
    if not dist.is_initialized() and not (job.is_elastic and process.is_supervised()):
        _start_workers(job)
    _adopt(job)
    return job


def inherit(placement: Placement, listener: socket.socket | None, config: DistributedConfig) -> None:
    """Make this forked process a worker of the job."""
    placement = replace(placement, started_by="a notebook")
    routes.open_for(placement, config.timeouts.startup)
    job = Job(placement) if config.min_workers is None else ElasticJob(placement, config)
    if listener is not None and placement.rank != 0:
        listener.close()
    else:
        job.listener = listener
    _adopt(job)


def end_job() -> None:
    """End the running job, if any. Raise if a worker that this process started has failed."""
    global _current
    job, _current = current_job(), None
    if job is not None and (failure := job.end()):
        raise CommunicationError(failure)


def end_job_if_started_here() -> None:
    """End the job, unless a launcher started its workers: those stay together for the next job of a sweep."""
    if (job := current_job()) and job.placement.started_by is None:
        end_job()


def report_failure(error: BaseException) -> None:
    """Tell the others of the error that ends this worker, and print it unless another worker prints the same."""
    job = current_job()
    placement = job.placement if job else Placement()
    if job is not None:
        job.note_failure(error)
        job.failed = True
        if not isinstance(error, CommunicationError):
            job.store.post_failure(error)
    on_all_workers = isinstance(error, DistrainError) and error.on_all_workers
    if job is not None and not job.speaks_for_host and (on_all_workers or isinstance(error, KeyboardInterrupt)):
        return
    lines = "".join(traceback.format_exception(error)).splitlines()
    if isinstance(error, DistrainError) and not os.environ.get("HYDRA_FULL_ERROR"):
        lines = f"{type(error).__name__}: {error}".splitlines()
    prefix = f"[rank{placement.rank}]: " if placement.world_size > 1 else ""
    sys.stderr.write("".join(f"{prefix}{line}\n" for line in lines))
    sys.stderr.flush()


def _start_workers(job: Job) -> None:
    """Open the store's port and, unless a launcher has done so, start this host's other workers."""
    job.listen()
    placement = job.placement
    if placement.started_by is None and placement.local_size > 1:
        if command.is_interactive():
            raise ConfigurationError(
                f"{placement.local_size} workers need a script that can be run again. "
                "In a notebook, use Trainer or fabric.launch(function)."
            )
        job.launcher = launcher = Launcher(Script().start)
        launcher.launch(map(placement.sibling, range(1, placement.local_size)))
        launcher.watch()
    if placement.world_size > 1:
        job.exports.add(placement.variables())


def _adopt(job: Job) -> None:
    global _current, _hydra_job
    _current, _hydra_job = job, command.hydra_job()
    atexit.unregister(_end_at_exit)
    atexit.register(_end_at_exit)
    if not job.founding.is_alone and sys.excepthook is sys.__excepthook__:
        # Else the other workers would not learn the cause, and each would print the same traceback.
        job.patches.add(sys, "excepthook", lambda _, kind, error, trace: report_failure(error))


def _end_at_exit() -> None:
    if (job := current_job()) and getattr(sys, "last_value", None) is not None:
        job.failed = True
    try:
        end_job()
    except CommunicationError as failure:
        print(failure, file=sys.stderr)
        process.exit_now(1)
