"""Tensor parallelism: single layers are split by a DTensor plan."""

import copy
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from lightning_distrain.errors import ReplicaError
from lightning_distrain.model_parallel.base import Parts, modules_named, refusal, without_views
from lightning_distrain.model_parallel.shard_spec import spec_of

_CHECKED_PASSES, _ROUNDING = 3, 0.05
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gathered": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def _is_rowwise_linear(layer: nn.Module, style: ParallelStyle) -> bool:
    return isinstance(layer, nn.Linear) and isinstance(style, RowwiseParallel)


class TensorParts(Parts):
    _checked_passes = 0

    @torch.no_grad()
    def end_backward(self) -> None:
        """Check in the first passes that unsplit gradients agree. They differ if a layer sees a split activation."""
        if self._checked_passes == _CHECKED_PASSES:
            return
        self._checked_passes += 1
        whole = {name: each.grad for name, each in self.named.items() if not isinstance(each, DTensor)}
        own = {
            name: (float(grad.double().norm()), float(grad.double().sum()))
            for name, grad in whole.items()
            if grad is not None and not grad.is_sparse
        }
        first, *others = self.mesh.group.all_gather_object("the comparison of unsplit gradients", own)
        for name, (norm, total) in first.items():
            pairs = [other.get(name, (0.0, 0.0)) for other in others]
            if any(max(abs(norm - its), abs(total - its_total)) > _ROUNDING * norm + 1e-9 for its, its_total in pairs):
                raise ReplicaError(
                    f"{name} is not split, but its gradient differs between the workers of one replica. If it acts "
                    "between a colwise and a rowwise layer, make the first colwise_gathered and the second "
                    "rowwise_split, or give its layer a style such as SequenceParallel."
                )

    def _split(self) -> None:
        module, size = self.module, self.mesh.layout.group_size
        if any(isinstance(each, FSDPModule) for each in module.modules()):
            raise refusal("The model has been through fully_shard, which does not go with tensor parallelism here.")
        styles = self._styles()
        for layer, style in styles.values():
            parallelize_module(layer, self.mesh.inner_mesh, style, src_data_rank=None)
            layer.register_forward_hook(without_views)
        if not any(isinstance(each, DTensor) for each in module.parameters()):
            raise refusal(
                "Tensor parallelism splits none of the model's parameters. Set model_parallel.plan, or apply a plan "
                "on device_mesh['tensor_parallel'] first, as in configure_model."
            )
        for name, (layer, style) in styles.items():
            # Between two layers, torch assumes that all workers' slices of a plain tensor have the same size.
            is_uneven = isinstance(style, ColwiseParallel) and not style.output_layouts[0].is_replicate()
            if is_uneven and (spec := spec_of(layer.get_parameter("weight"))).shape[spec.dim or 0] % size:
                raise refusal(f"{name} has {spec.shape[spec.dim or 0]} outputs, which {size} workers do not divide.")
        self._watch_forward()

    def _styles(self) -> dict[str, tuple[nn.Module, ParallelStyle]]:
        uses = Counter(each for _, each in self.module.named_parameters(remove_duplicate=False))
        styles, by_name_colwise = {}, []
        for pattern, given in (self.settings.plan or {}).items():
            for name, layer in modules_named(self.module, pattern, "plan").items():
                style = _STYLES[given]() if isinstance(given, str) else copy.copy(given)
                if problem := self._objection(name, layer, style, uses, name in styles):
                    raise refusal(f"model_parallel.plan cannot split {name}: {problem}.")
                styles[name] = layer, style
                by_name_colwise += [name] * (given == "colwise")
        rowwise = [name for name, (layer, style) in styles.items() if _is_rowwise_linear(layer, style)]
        order = {id(each): index for index, each in enumerate(self.module.modules())}
        for name in by_name_colwise:
            parent, place = name.rpartition(".")[0], order[id(styles[name][0])]
            if not any(each.rpartition(".")[0] == parent or order[id(styles[each][0])] > place for each in rowwise):
                raise refusal(
                    f"model_parallel.plan makes {name} colwise, so each worker has a slice of its output, but no "
                    "rowwise layer follows. Add one, or use colwise_gathered."
                )
        return styles

    def _objection(
        self, name: str, layer: nn.Module, style: ParallelStyle, uses: Counter[nn.Parameter], is_repeated: bool
    ) -> str | None:
        if is_repeated or any(isinstance(each, DTensor) for each in layer.parameters()):
            return "it would be split twice"
        if not isinstance(style, ColwiseParallel | RowwiseParallel):
            return None
        if not isinstance(layer, nn.Linear | nn.Embedding):
            return f"it is a {type(layer).__name__}, and this style is for Linear and Embedding"
        if isinstance(self.module.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention):
            return "MultiheadAttention uses its weights without calling it"
        if any(uses[each] > 1 for each in layer.parameters()):
            return "its weights are tied to another layer's, and splitting would untie them"
        return None
