"""The base class and the helpers that sharded, tensor and pipeline parallelism share."""

import fnmatch
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_distrain.averaging import consistency
from lightning_distrain.averaging.checksums import checksums
from lightning_distrain.comm.communicator import Communicator
from lightning_distrain.comm.mesh import DIMENSIONS, Mesh, mesh_of
from lightning_distrain.config.model_parallel import ModelParallel
from lightning_distrain.errors import ConfigurationError, ReplicaError
from lightning_distrain.model_parallel import loading, meta
from lightning_distrain.model_parallel.shard_spec import local_of
from lightning_distrain.parsing import suggest
from lightning_distrain.rng import random_state

ATTRIBUTE = "_distrain_parts"
_FIRST_CHECKS = 3


def refusal(message: str) -> ConfigurationError:
    return ConfigurationError(message, on_all_workers=True)


def modules_named(module: nn.Module, pattern: str, setting: str, by_class: bool = False) -> dict[str, nn.Module]:
    """Return the submodules that match ``pattern``, by name. A ``*`` matches a part between dots, as in torch."""
    named = {name.replace("._orig_mod", ""): each for name, each in reversed(list(module.named_modules())) if name}
    atoms = pattern.split(".")
    found = {
        name: each
        for name, each in reversed(named.items())
        if (len(parts := name.split(".")) == len(atoms) and all(map(fnmatch.fnmatchcase, parts, atoms)))
        or (by_class and type(each).__name__ == pattern)
    }
    if not found:
        hint = suggest(pattern, named) or f" Its modules begin with: {', '.join(list(named)[::-1][:8])}."
        raise refusal(f"model_parallel.{setting} has {pattern!r}, which names no module of the model.{hint}")
    return found


def without_views(module: nn.Module, inputs: object, output: Any) -> Any:
    """Clone outputs that are views, as a forward hook. An in-place ReLU on a view would break torch's backward."""
    if not any(isinstance(each, Tensor) and each._base is not None for each in tree_leaves(output)):
        return None
    return tree_map_only(Tensor, lambda each: each if each._base is None else each.clone(), output)


class Parts(ABC):
    """This worker's part of one module. The module stays split for as long as it lives."""

    def __init__(self, module: nn.Module, comm: Communicator, settings: ModelParallel) -> None:
        self.module, self.comm, self.settings = module, comm, settings
        self._depth = self._passes = 0
        self._during_pass = ExitStack()
        self._check_dtensors()
        consistency.check_same_model(comm, module, may_be_meta=True)
        state = itertools.chain(module.parameters(), module.buffers())
        whole = [each for each in state if not (each.is_meta or each.is_sparse or isinstance(each, DTensor))]
        consistency.make_equal(self.mesh.group, whole)

        earlier = dict(module.named_parameters())
        self._split()
        self._unset = meta.materialise(module, comm)
        module.to(comm.device)
        self.named = dict(module.named_parameters())
        """The split parameters by name, even while ``fully_shard`` has put gathered ones in their place."""
        self._successors = WeakTensorKeyDictionary(
            {old: self.named[name] for name, old in earlier.items() if old is not self.named[name]}
        )
        loading.accept_whole_state(module)
        setattr(module, ATTRIBUTE, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy as None, as a copy of the module is not part of the job."""
        return type(None), ()

    @property
    def mesh(self) -> Mesh:
        return mesh_of(self.comm)

    @abstractmethod
    def _split(self) -> None: ...

    def adopt(self, optimizer: Optimizer) -> None:
        """Give an optimizer that was made before the split the new parameters, and this worker's part of its state."""
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                new = group["params"][index] = self._successors.get(old, old)
                if old in optimizer.state and (state := loading.part_of_state(new, optimizer.state.pop(old))):
                    optimizer.state[new] = state

    def run(self, step: Callable[[], Any], batch: object) -> Any:
        """Run ``step`` as one forward pass. Like a ``training_step``, it may use layers without calling the module."""
        with self.forward_pass(batch):
            return step()

    @contextmanager
    def forward_pass(self, inputs: object) -> Iterator[None]:
        try:
            self.enter(inputs)
            with self.mesh.explaining_losses("a forward pass"):
                yield
        finally:
            self.leave()

    def enter(self, inputs: object) -> None:
        self._depth += 1
        if self._depth == 1:
            if torch.is_inference_mode_enabled():
                # What is gathered or traced in that mode could not be trained on afterwards.
                self._during_pass.enter_context(torch.inference_mode(False))
                self._during_pass.enter_context(torch.no_grad())
            self._check_values()
            self._begin_forward(inputs)

    def leave(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._during_pass.close()

    def begin_backward(self, share: float) -> None:  # noqa: B027
        """Prepare for a backward pass. ``share`` is this worker's fraction of the weight of its group's batch."""

    def note_gradient(self, parameter: Tensor) -> None:  # noqa: B027
        """Handle a parameter's gradient, which backward has just produced."""

    def end_backward(self) -> None:  # noqa: B027
        """Finish a backward pass, while ``.grad`` still holds the gradient of this pass alone."""

    def rest(self) -> None:  # noqa: B027
        """Free any gathered parameters, so that the module holds only this worker's part."""

    def _watch_forward(self) -> None:
        self.module.register_forward_pre_hook(_enter, prepend=True, with_kwargs=True)
        self.module.register_forward_hook(_leave, always_call=True)

    def _begin_forward(self, inputs: object) -> None:
        """Check that the group's workers have the same batch, and make their random generators equal."""
        group, device = self.mesh.group, self.comm.device
        tensors = [each for each in tree_leaves(inputs) if type(each) is Tensor and not each.is_sparse]
        self._passes += 1
        is_checked = self._passes <= _FIRST_CHECKS or self._passes % consistency.DRIFT_CHECK_INTERVAL == 0
        sums = checksums({str(index): each for index, each in enumerate(tensors)}) if is_checked else None
        batch = zlib.crc32(repr(([each.shape for each in tensors], sums)).encode())
        generators = [torch.get_rng_state()]
        generators += [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
        label = "a forward pass" + " without gradients" * (not torch.is_grad_enabled())
        batches, randoms = zip(
            *group.all_gather_object(label, (batch, zlib.crc32(torch.cat(generators).numpy().tobytes()))), strict=True
        )
        if len(set(batches)) > 1:
            raise ReplicaError(
                f"Workers {list(group.ranks)} hold one replica together, but have different batches. Share the data "
                "out by executor.mesh_place.data_rank, not by rank, and give all workers one seed (seed_everything)."
            )
        if len(set(randoms)) > 1:
            first = group.all_gather_object("the agreement on random numbers", random_state.capture(device))[0]
            random_state.restore(first, device)

    def _check_values(self) -> None:
        """Raise if a tensor from the meta device still has no values from an initialiser or a checkpoint."""
        unset = self._unset
        state = self.named | dict(self.module.named_buffers()) if unset else {}
        if name := next((name for name in unset if meta.is_unset(local_of(state[name]))), None):
            raise ReplicaError(
                f"{name} was built on the meta device, and has no values. Give its module a reset_parameters() that "
                "sets them, or load a checkpoint first."
            )
        self._unset = []

    def _check_dtensors(self) -> None:
        kind, inner = self.mesh.layout.kind, self.mesh.inner_mesh
        for name, each in self.module.named_parameters():
            if isinstance(each, DTensor) and kind == "pipeline":
                raise refusal(f"{name} is a DTensor already, but a pipeline's stages are not split any further.")
            if isinstance(each, DTensor) and (each.device_mesh.ndim > 1 or each.device_mesh != inner):
                raise refusal(
                    f"{name} is laid out on {each.device_mesh}, but under {kind} parallelism all DTensors must be on "
                    f"device_mesh[{DIMENSIONS[kind]!r}]. Two kinds of parallelism inside one group are not supported."
                )


@torch.compiler.disable
def _enter(module: nn.Module, args: object, kwargs: object) -> None:
    if (parts := getattr(module, ATTRIBUTE)) is not None:
        parts.enter((args, kwargs))


@torch.compiler.disable
def _leave(module: nn.Module, *_: object) -> None:
    if (parts := getattr(module, ATTRIBUTE)) is not None:
        parts.leave()
