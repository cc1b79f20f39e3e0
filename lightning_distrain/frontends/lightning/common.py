"""The code that the Trainer's and Fabric's strategies share. They cannot be one class: their signatures clash."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_only
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_distrain.checkpoint import worker_files
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.fault_tolerant import communicator_for, evict
from lightning_distrain.config import DistributedConfig, resolve_config
from lightning_distrain.engine.engine import Engine
from lightning_distrain.errors import CheckpointError, ConfigurationError
from lightning_distrain.frontends import process
from lightning_distrain.frontends.lightning import checkpoints, reuse
from lightning_distrain.frontends.lightning.collectives import Collectives
from lightning_distrain.frontends.lightning.environment import DistrainEnvironment
from lightning_distrain.frontends.lightning.patches.required import check_lightning
from lightning_distrain.frontends.lightning.takeover import Takeover
from lightning_distrain.frontends.plain.executor import ParallelExecutor
from lightning_distrain.frontends.shared import FrontEnd
from lightning_distrain.launch import command, current_job, devices, notebook
from lightning_distrain.membership.elastic.job import ElasticJob
from lightning_distrain.membership.layout import MeshPlace, layout_for
from lightning_distrain.membership.placement import Placement
from lightning_distrain.membership.process import STOPPED_STATUS

if TYPE_CHECKING:
    Keywords = Any
else:
    # LightningCLI accepts only the keywords that it can find in a signature.
    Keywords = Unpack[TypedDict("Keywords", {each.name: Any for each in fields(DistributedConfig)}, total=False)]


class Launcher:
    """The launcher that Lightning calls to run ``fit`` or a Fabric function."""

    is_interactive_compatible = True

    def __init__(self, launch: Callable[..., Any]) -> None:
        self.launch = launch

    def kill(self, signum: int) -> None:
        """Do nothing: a request to stop is sent with the gradient exchange instead, which reaches other hosts too."""


class StrategyCore(FrontEnd):
    accelerator: Any
    cluster_environment: Any
    parallel_devices: Any
    checkpoint_io: Any
    global_rank: Any
    _comm: Communicator | None
    _collectives: Collectives
    _lineage: reuse.Lineage

    def _configure(self, config: DistributedConfig | Mapping[str, Any] | None, settings: Mapping[str, Any]) -> None:
        check_lightning("lightning.fabric")
        self.config = resolve_config(config, **settings)
        self._empty()
        vars(self).update(self._outside_a_job())
        reuse.patch_holders()

    def _empty(self) -> None:
        """Forget what a Trainer or Fabric has filled in, and the results of its runs."""
        super().__init__()
        self._num_nodes = 1
        self._is_filled_in = self._has_run = False
        self._figures = FrontEnd._figures

    def _outside_a_job(self) -> dict[str, Any]:
        """Return the first value of each attribute that belongs to this process and its job, and cannot be copied."""
        return {
            "_comm": None,
            "_engine": None,
            "_takeover": None,
            "_collectives": Collectives(self._comm_for_collectives),
            "_lineage": reuse.Lineage(self),
        }

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the job, as a model may keep its strategy and be copied. The copy keeps the latest figures."""
        left_out = {*self._outside_a_job(), "_launcher"}
        # During a run, some methods are replaced on the object.
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in left_out and not (isinstance(value, MethodType) and value.__self__ is self)
        }
        figures = self.get_metrics(), self.get_profiling_report()
        return state | {"_figures": figures, "own plugins": self._lineage.plugins}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | self._outside_a_job())
        self._lineage.plugins = vars(self).pop("own plugins")
        self._launcher: Any = Launcher(self._launch) if self._is_filled_in else None
        reuse.patch_holders()

    @property
    def executor(self) -> ParallelExecutor:
        """The job's ``ParallelExecutor``. Reading it before the workers have started raises ``ValueError``."""
        if self._comm is None:
            raise ConfigurationError("The executor exists only in a worker, after fit() or launch() has started it.")
        return ParallelExecutor._around(self._comm, self.config)

    @property
    def device_mesh(self) -> DeviceMesh:
        """The mesh of this replica's workers, along ``data_parallel``, ``tensor_parallel`` or ``pipeline_parallel``.

        Raises:
            ValueError: If the model is not split, or if the workers have not started.
        """
        return self.executor.device_mesh

    @property
    def is_global_zero(self) -> bool:
        """Whether this is the job's worker 0. A worker that is about to join is not, whatever its rank."""
        return bool(self.global_rank == 0) and not (self._comm is not None and self._comm.job.is_detached)

    def handle_failure(self, rank: int) -> None:
        """Evict the worker with this ``rank`` from the job. Any one worker may call it.

        Raises:
            ValueError: If ``min_workers`` is not set, if the workers have not started, or if none has this rank.
        """
        evict(self.executor._comm, rank)

    def get_gpu_count(self) -> int:
        """Return how many of the job's workers train on a GPU.

        Raises:
            ValueError: If the strategy has not been passed to ``Trainer`` or ``Fabric`` yet.
        """
        if not self.parallel_devices:
            raise ConfigurationError("The devices are not known yet: pass the strategy to Trainer or Fabric first.")
        return self._placement.world_size if self.root_device.type != "cpu" else 0

    @property
    def root_device(self) -> torch.device:
        device: torch.device = self.parallel_devices[self._placement.local_rank]
        return device

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        self._num_nodes = count

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    def barrier(self, name: str | None = None) -> None:
        self._collectives.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._collectives.broadcast(obj, src)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return self._collectives.all_gather(tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return self._collectives.decide(decision, unanimous=all)

    def remove_checkpoint(self, filepath: Any) -> None:
        """Delete the checkpoint, and the files that this host keeps beside it."""
        super().remove_checkpoint(filepath)  # type: ignore[misc]
        if (path := self._on_this_host(filepath)) is not None:
            worker_files.remove(path)

    def _on_this_host(self, path: Any) -> Path | None:
        return checkpoints.plain_path(path, self.checkpoint_io)

    def _find_worker_files(self, path: Any, optimizers: Iterable[object]) -> None:
        if (local := self._on_this_host(path)) is not None:
            worker_files.look_beside(local, optimizers)

    @property
    def _placement(self) -> Placement:
        placement: Placement = self.cluster_environment._current
        return placement

    @property
    def _place(self) -> MeshPlace:
        return (
            layout_for(self.config, self._placement).place(self._placement) if self._comm is None else self._comm.place
        )

    @property
    def _splits(self) -> bool:
        return self.config.parallelism != "data"

    @property
    def _reports_to_notebook(self) -> bool:
        return self._placement.local_rank == 0 or self.config.min_workers is not None

    @property
    def _forks(self) -> bool:
        placement = self._placement
        has_others = placement.local_size > 1 if self.config.min_workers is None else not placement.is_alone
        return placement.started_by is None and has_others and command.is_interactive()

    def _usable_comm(self) -> Communicator | None:
        return self._comm if self._comm is not None and self._comm.job.connected else None

    def _comm_for_collectives(self) -> Communicator | None:
        """Return the communicator. If the first Trainer has not run, the user's object takes a later one's."""
        owner: StrategyCore = self if self._comm is not None else reuse.latest(self)
        return owner._usable_comm()

    def _configure_launcher(self) -> None:
        self._is_filled_in = True
        self._resolve_shape()
        self._launcher = Launcher(self._launch)

    def _launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _observe(self, engine: Engine, loggers: Callable[[], Sequence[Any]]) -> None:
        engine.observer.loggers = loggers
        if self._wants_profile:
            engine.observer.enable_profiling()

    def _resolve_shape(self) -> None:
        """Choose the workers and devices after Lightning has assigned its own, as presetting overrides ``devices=``."""
        assigned = list(self.parallel_devices)
        device_type = assigned[0].type
        indices = [device.index or 0 for device in assigned]
        visible = self.accelerator.auto_device_count()
        automatic = 1 if command.has_prompt() else visible
        chosen = len(assigned) != automatic or (device_type != "cpu" and indices != list(range(automatic)))
        self._backend = devices.torch_backend(self.config, device_type)
        request = devices.shape_request(
            self.config,
            device_type,
            len(assigned) if chosen else None,
            automatic,
            self._num_nodes if self._num_nodes > 1 else None,
        )
        ids = self.config.device_ids
        if ids is not None and indices not in (list(ids), list(range(len(indices)))):
            raise ConfigurationError(f"device_ids={list(ids)} contradicts devices={indices}. Set one of them.")

        if not isinstance(self.cluster_environment, DistrainEnvironment):
            self.cluster_environment = DistrainEnvironment(self.cluster_environment)
        placement = self.cluster_environment._resolve(request)
        self.config.local_steps.staleness_limit(placement.world_size)
        current_job.check_recovery(self.config, placement)
        layout_for(self.config, placement)
        self.config.telemetry.make_folder()
        if ids is not None or not chosen:
            self.parallel_devices = devices.host_devices(self.config, placement, device_type, visible)
        self._num_nodes = placement.num_hosts
        _tell_lightning(self._placement.rank)

    def _connect(self, loggers: Iterable[Any]) -> Communicator:
        _tell_lightning(self._placement.rank)
        self.accelerator.setup_device(self.root_device)
        running = current_job.start_job(self._placement, self.config)
        if self._comm is None or self._comm.job is not running:
            self._comm = communicator_for(running, self._backend, self.root_device, self.config)
        process.prepare(self._comm, self.config)
        if isinstance(running, ElasticJob):
            self._takeover = Takeover(self._comm, running, loggers)
        return self._comm

    def _write(self, checkpoint: dict[str, Any], path: Any, storage_options: Any, comm: Communicator | None) -> bool:
        if self._splits and comm is None and self._comm is not None:
            raise CheckpointError(
                "A split model can be saved only by all workers together, and the others are not here."
            )
        write = (
            checkpoints.write_folder if self.config.model_parallel.distributed_checkpoint else checkpoints.write_file
        )
        is_written = write(checkpoint, path, storage_options, self.checkpoint_io, self.global_rank, comm)
        if is_written and (local := self._on_this_host(path)) is not None:
            worker_files.keep_latest_save(local)
        return is_written

    def _run_forked(self, work: Callable[[], Any]) -> list[Any]:
        return notebook.run_forked(self._placement, self.config, work)

    def _run_here(self, work: Callable[[], Any]) -> Any:
        running = current_job.start_job(self._placement, self.config)
        running.failed = False
        try:
            return work()
        except SystemExit as stop:
            running.failed |= stop.code not in (None, 0, STOPPED_STATUS)
            raise
        except BaseException as error:
            running.note_failure(error)
            running.failed = True
            raise


def _tell_lightning(rank: int) -> None:
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
