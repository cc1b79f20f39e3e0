"""Splits a module as the configuration says, once."""

from torch import nn

from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import mesh_of
from lightning_distrain.config.model_parallel import ModelParallel
from lightning_distrain.gradients import hooks, stock_wrappers
from lightning_distrain.model_parallel.base import ATTRIBUTE, Parts, refusal
from lightning_distrain.model_parallel.pipeline import PipelineParts
from lightning_distrain.model_parallel.sharded import ShardedParts
from lightning_distrain.model_parallel.tensor import TensorParts

_KINDS: dict[str, type[Parts]] = {"sharded": ShardedParts, "tensor": TensorParts, "pipeline": PipelineParts}


def parts_of(module: nn.Module) -> Parts | None:
    return getattr(module, ATTRIBUTE, None)


def split(module: nn.Module, comm: Communicator, settings: ModelParallel) -> Parts:
    """Split ``module``, or reuse its parts if it was split in the same way before. Every worker must call it."""
    if (parts := parts_of(module)) is None:
        if any(map(parts_of, module.modules())):
            raise refusal("A layer of this model has been split before, as a model of its own. Build it anew.")
        stock_wrappers.check_holds_none(module, may_be_sharded=comm.layout.kind != "pipeline")
        hooks.release(module.parameters())  # Now, as splitting replaces them.
        return _KINDS[comm.layout.kind](module, comm, settings)
    if parts.mesh.process_group is not mesh_of(comm).process_group or repr(parts.settings) != repr(settings):
        raise refusal(
            "This model has been split before, in another way. Build it anew, and give it its weights by a checkpoint."
        )
    parts.comm = comm
    return parts


def pipeline_of(modules: list[nn.Module]) -> PipelineParts:
    found = [parts for parts in map(parts_of, modules) if isinstance(parts, PipelineParts)]
    if len(found) != 1:
        raise refusal(f"pipeline_loss needs one model that has been set up as a pipeline, and there are {len(found)}.")
    return found[0]
