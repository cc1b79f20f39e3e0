"""Sharded parallelism: torch's ``fully_shard``, with weighted gradients and transfers over our own transport."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

from lightning_distrain.compression.workspace import Recycler
from lightning_distrain.model_parallel.base import Parts, modules_named, refusal, without_views
from lightning_distrain.model_parallel.shard_spec import local_of, spec_of

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LARGE_LAYER = 1 << 20
_RUN = "_distrain_run"


def default_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of layer containers. Small single layers stay with the root, to save messages."""
    for child in module.children():
        size = sum(each.numel() for each in child.parameters())
        is_member = isinstance(module, _CONTAINERS) and type(child).forward is not nn.Module.forward
        is_compound = next(child.children(), None) is not None
        is_list = isinstance(child, nn.Sequential) and len({type(each) for each in child}) == 1
        if is_member and not is_list and size >= (1 if is_compound else _LARGE_LAYER):
            yield child
        else:
            yield from default_blocks(child)


class ShardedParts(Parts):
    share = 1.0
    """This worker's fraction of the weight of its group's batch."""

    def run(self, step: Callable[[], Any], batch: object) -> Any:
        def inside() -> Any:
            self._blocks[0].watch_use()
            result = step()
            self._blocks[0].keep_edits()
            return result

        return super().run(partial(getattr(self.module, _RUN), inside), batch)

    def begin_backward(self, share: float) -> None:
        self.share = share
        for block in self._blocks:
            block.used.clear()
            block.show_wholes()

    def note_gradient(self, parameter: Tensor) -> None:
        """Drop the gradient if no worker used the parameter. It was sent as zeros, as all must send the same shapes."""
        block, index = self._places.get(id(parameter), (None, 0))
        if block is not None and index not in block.used:
            parameter.grad = None

    def rest(self) -> None:
        for block in self._blocks:
            block.reshard()

    def _begin_forward(self, inputs: object) -> None:
        self.rest()  # The shards may have changed, and an idle worker must be asked for every block.
        self._blocks[0].note_values()
        self._during_pass.callback(self._end_forward)

    def _end_forward(self) -> None:
        self._blocks[0].keep_edits()
        for block in self._blocks:
            if torch.is_grad_enabled():
                block.show_shards()
            else:
                block.reshard()

    def _split(self) -> None:
        module = self.module
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise refusal(f"Sharding needs torch 2.13 or later, and this is {torch.__version__}.")
        if scalar := next((name for name, each in module.named_parameters() if not each.dim()), None):
            raise refusal(f"{scalar} is a scalar, which fully_shard cannot split. Give it the shape (1,).")
        for block in reversed(self._chosen_blocks()):
            block.register_forward_hook(without_views)
            fully_shard(block, mesh=self.mesh.inner_mesh)
        if not isinstance(module, FSDPModule):
            module.register_forward_hook(without_views)
            fully_shard(module, mesh=self.mesh.inner_mesh)
        self.pool = Recycler()
        named = [(name, each) for name, each in module.named_modules() if isinstance(each, FSDPModule)]
        self._blocks = [_Block(name or "the model's root", each, self) for name, each in named]
        self._places = {id(getattr(*place)): (block, index) for block in self._blocks for index, place in block.places}
        setattr(module, _RUN, _call)
        register_fsdp_forward_method(module, _RUN)
        self._watch_forward()

    def _chosen_blocks(self) -> list[nn.Module]:
        """Return the modules to shard as separate blocks, the outer ones first."""
        module, patterns = self.module, self.settings.blocks
        if any(isinstance(each, FSDPModule) for each in module.modules()):
            if patterns:
                raise refusal("model_parallel.blocks cannot take effect: the model has been through fully_shard.")
            return []
        if not patterns:
            return [block for block in dict.fromkeys(default_blocks(module)) if not self._tied_outside(block)]
        chosen: dict[str, nn.Module] = {}
        for pattern in patterns:
            chosen |= modules_named(module, pattern, "blocks", by_class=True)
        for name, block in chosen.items():
            if type(block).forward is nn.Module.forward:
                raise refusal(f"model_parallel.blocks has {name}, which has no forward. Name its members: {name}.*")
            if self._tied_outside(block):
                raise refusal(f"model_parallel.blocks has {name}, whose weights are tied to a layer outside it.")
        return [each for each in module.modules() if any(each is block for block in chosen.values())]

    def _tied_outside(self, block: nn.Module) -> bool:
        inside, own = set(block.modules()), set(block.parameters())
        return any(not own.isdisjoint(each.parameters(False)) for each in self.module.modules() if each not in inside)


class _Block:
    """One module that ``fully_shard`` gathers as a unit. This class replaces torch's all-gather and reduce-scatter."""

    def __init__(self, name: str, module: Any, parts: ShardedParts) -> None:
        self.module, self._name, self._parts = module, name, parts
        self.used: set[int] = set()
        """The indices of the parameters that have a gradient in this pass, here or on a worker that reported it."""
        numbers: dict[Tensor, int] = {}
        self.places = [(numbers.setdefault(getattr(*place), len(numbers)), place) for place in _own_places(module)]
        self._shards: list[Tensor] = list(numbers)
        self._wholes: list[tuple[tuple[nn.Module, str], Tensor]] = []
        self._before: list[tuple[Tensor, bool]] = []
        self._watched: set[int] = set()
        self._is_serving = False
        self._service = parts.mesh.add_service(self._serve)
        module.set_custom_all_gather(_Transport(self._gather, parts.pool))
        module.set_custom_reduce_scatter(_Transport(self._scatter, parts.pool))
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        module.set_reduce_scatter_unused_params(True, recurse=False)
        module.register_forward_pre_hook(self.watch_use)

    @torch.compiler.disable
    def watch_use(self, *_: object) -> None:
        """Hook the gathered parameters to note which get a gradient. They are in the module only during a pass."""
        for index, place in self.places:
            if index not in self._watched and (whole := getattr(*place)).requires_grad:
                self._watched.add(index)
                whole.register_post_accumulate_grad_hook(partial(self._note_use, index))

    def note_values(self) -> None:
        self._before = [(local_of(each).detach().clone(), each.requires_grad) for each in self._shards]

    @torch.no_grad()
    def keep_edits(self) -> None:
        """Copy to the shards what the user did to the gathered parameters in a pass, such as clamping or freezing."""
        before, self._before = self._before, []
        for index, place in self.places if before else ():
            shard, whole, (values, was_trained) = self._shards[index], getattr(*place), before[index]
            if whole is not shard and whole.dtype == shard.dtype:
                spec, local = spec_of(shard), local_of(shard)
                now = whole.narrow(spec.dim, spec.start, spec.length)
                torch.where(now == values, local, now, out=local)
            if whole.requires_grad != was_trained:
                shard.requires_grad_(whole.requires_grad)

    def show_shards(self) -> None:
        """Swap the shards in until backward, keeping the gathered copies, so that ``module.zero_grad()`` finds them."""
        for index, place in self.places:
            if (whole := getattr(*place)) is not self._shards[index]:
                self._wholes.append((place, whole))
                setattr(*place, self._shards[index])

    def show_wholes(self) -> None:
        while self._wholes:
            place, whole = self._wholes.pop()
            setattr(*place, whole)

    def reshard(self) -> None:
        self._wholes.clear()
        self.module.reshard()

    def _note_use(self, index: int, _: Tensor) -> None:
        if self._parts.share:
            self.used.add(index)

    def _serve(self) -> None:
        """Take part in gathering this block for the other workers, when this worker has no batch left."""
        self._is_serving = True
        try:
            self.reshard()
            self.module.unshard()
            self.reshard()
        finally:
            self._is_serving = False

    def _gather(self, whole: Tensor, shard: Tensor) -> None:
        mesh, label = self._parts.mesh, f"the gathering of {self._name}"
        if not self._is_serving:
            mesh.ask(label, self._service)
        mesh.transport.gather_shards(whole, shard, label).wait()

    def _scatter(self, shard: Tensor, whole: Tensor) -> None:
        mesh, label = self._parts.mesh, f"the sum of the gradients of {self._name}"
        self.used.update(*mesh.group.all_gather_object(f"{label} [{len(whole)}]", sorted(self.used)))
        if share := self._parts.share:
            whole.mul_(share)
        else:
            whole.zero_()  # Not even a stand-in batch's NaN may count.
        mesh.transport.sum_shards(
            shard, whole, partial(self._parts.pool.take, len(whole), whole.dtype, whole.device), label
        )


class _Transport:
    def __init__(self, transfer: Callable[[Tensor, Tensor], None], pool: Recycler) -> None:
        self._transfer, self._pool = transfer, pool

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._pool.take(math.prod(size), dtype, device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        self._transfer(output_tensor, input_tensor)


def _own_places(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    yield from ((module, name) for name, _ in module.named_parameters(recurse=False))
    for child in module.children():
        yield from () if isinstance(child, FSDPModule) else _own_places(child)


def _call(step: Callable[[], Any]) -> Any:
    return step()
