"""Pipeline parallelism: each worker holds consecutive layers, and torch's schedules pass micro-batches through."""

import pydoc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torchmetrics import Metric

from lightning_distrain.averaging.consistency import broadcast_tensors
from lightning_distrain.data.weights import BatchWeights, batch_size_of
from lightning_distrain.errors import ConfigurationError
from lightning_distrain.log import log
from lightning_distrain.membership.layout import STAGE_SPEC
from lightning_distrain.model_parallel import schedule
from lightning_distrain.model_parallel.base import Parts, modules_named, refusal
from lightning_distrain.model_parallel.losses import MicroBatch, SummedLoss, WholeLoss
from lightning_distrain.model_parallel.shard_spec import ShardSpec, spec_of
from lightning_distrain.model_parallel.stages import Trace
from lightning_distrain.patching import replace_method
from lightning_distrain.rng import random_state

_KEPT_TRACES = 16
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class PipelineParts(Parts):
    """This worker's stage. Other stages' parameters stay, empty, so names and optimizer indices stay the same."""

    _takes_whole_loss = False

    def loss(self, inputs: Any, targets: Any) -> Tensor:
        """Run forward and backward, and return a loss whose own backward pass delivers the gradients as usual."""
        call: Inputs = ((), dict(inputs)) if isinstance(inputs, Mapping) else ((inputs,), {})
        call = (tuple(inputs), {}) if isinstance(inputs, tuple | list) else call
        if not torch.is_grad_enabled():
            return self._loss(self._model(*call[0], **call[1]), targets)
        watcher, device = self.comm.step_watcher, self.comm.device
        weights = watcher if isinstance(watcher, BatchWeights) else BatchWeights()
        trained: list[Tensor] = [each for each in self._model.parameters() if each.requires_grad]
        # A loss that is a mean over anything but samples cannot be put together from the micro-batches' losses.
        self._takes_whole_loss |= weights.is_given
        is_whole = self._takes_whole_loss or _has_ignored(targets)
        before = None if is_whole else (random_state.capture(device), [each.clone() for each in self._model.buffers()])
        cast = partial(torch.autocast, device.type, *_autocast_settings(device.type))
        weights.on_set = _refuse_weight_inside
        try:
            value, gradients = self._train(call, targets, trained, is_whole)
        finally:
            weights.on_set = lambda: None
        loss: Tensor = _HandOver.apply(value, gradients, *trained)

        def repeat_whole() -> None:
            """Redo the pass with the loss on the whole batch, as the batch weight was set only after the loss."""
            assert before is not None
            self._takes_whole_loss, weights.on_set = True, lambda: None
            for buffer, earlier in zip(self._model.buffers(), before[1], strict=True):
                buffer.data.copy_(earlier)
            with random_state.preserved(device), cast(), torch.enable_grad():
                random_state.restore(before[0], device)
                value, gradients[:] = self._train(call, targets, trained, is_whole=True)
            loss.data.copy_(value)

        if not is_whole:
            weights.on_set = repeat_whole
        return loss

    def _train(self, call: Inputs, targets: Any, trained: list[Tensor], is_whole: bool) -> tuple[Tensor, list[Any]]:
        with self.forward_pass((call, targets)):
            batches = self._micro_batches(call, targets)
            weights = {each: each.detach().requires_grad_() for each in trained}
            trace = self._trace(batches[0].inputs)
            loss = WholeLoss(self._loss, batches, targets) if is_whole else SummedLoss(self._loss, batches)
            with self._running(trace):
                value = schedule.train(self.mesh, trace, batches, weights, loss)
            return value, [self._gradient(parameter, alias.grad) for parameter, alias in weights.items()]

    def _split(self) -> None:
        if self.comm.device.type != "cpu" and self.comm.backend == "gloo":
            raise refusal("gloo cannot send GPU tensors between a pipeline's stages. Use backend='gpu' or 'mixed'.")
        self._loss = _find_loss(self.settings.loss)
        self._points: dict[str, nn.Module] = {}
        for pattern in self.settings.split_points or ():
            if len(found := modules_named(self.module, pattern, "split_points")) > 1:
                raise refusal(
                    f"model_parallel.split_points has {pattern!r}, which names {len(found)} modules, not one."
                )
            self._points |= found
        self._model = self._called_module()
        self._traces: dict[object, Trace] = {}
        self._is_tracing = self._has_warned = False
        for parameter, stages in self._holders().items():
            spec = ShardSpec(tuple(parameter.shape), holders=stages, is_foreign=self.mesh.group.rank not in stages)
            if spec.is_foreign:
                parameter.data = parameter.new_empty((0, *parameter.shape[1:]))
            setattr(parameter, STAGE_SPEC, spec)
        replace_method(self._model, "forward", self._forward)
        for name, each in self._model.named_modules():
            if each is not self._model and any(spec_of(own).is_foreign for own in each.parameters(recurse=False)):
                each.register_forward_pre_hook(partial(self._refuse_call, name))

    def __deepcopy__(self, memo: object) -> None:
        raise refusal("A pipelined model cannot be copied: a worker has only its own stage. Copy it from a checkpoint.")

    def _refuse_call(self, name: str, *_: object) -> None:
        if not self._is_tracing:
            raise ConfigurationError(
                f"{name} is in another stage of the pipeline. Call {type(self._model).__name__} itself, not its layers."
            )

    @contextmanager
    def _running(self, trace: Trace) -> Iterator[None]:
        """Give this stage its own random numbers, then broadcast changed buffers, such as batch norm's, to all."""
        own = [index for index, stages in enumerate(trace.buffer_stages.values()) if self.mesh.group.rank in stages]
        names = list(trace.buffer_stages)
        before = [self._model.get_buffer(names[index]).clone() for index in own]
        with self._own_random_numbers():
            yield
        if not names:
            return
        buffers, label = list(map(self._model.get_buffer, names)), "the broadcast of the stages' buffers"
        changed = [index for index, old in zip(own, before, strict=True) if not torch.equal(buffers[index], old)]
        for stage, indices in enumerate(self.mesh.group.all_gather_object(label, changed)):
            if shared := [names[index] for index in indices if len(trace.buffer_stages[names[index]]) > 1]:
                raise refusal(f"The buffer {shared[0]} changes in forward, so only one stage can use it.")
            broadcast_tensors(self.mesh.group, label, [buffers[index] for index in indices], stage)

    def _called_module(self) -> nn.Module:
        """Return the outermost module that has a ``forward`` and all split points. A LightningModule may lack one."""
        module, points = self.module, set(self._points.values())
        while not _has_forward(module):
            inner = next((each for each in module.children() if points <= set(each.modules()) - {each}), None)
            if inner is None:
                raise refusal(f"A pipeline needs one forward method that calls all of {list(self._points)}.")
            module = inner
        return module

    def _holders(self) -> dict[Tensor, tuple[int, ...]]:
        """Return each parameter's stages, by order of definition. Waiting for a trace would save no memory."""
        holders: dict[Tensor, dict[int, None]] = {}
        coming, stage = list(self._points.values()), 0
        for _, module in self._model.named_modules(remove_duplicate=False):
            stage += stage < len(coming) and module is coming[stage]
            for parameter in module.parameters(recurse=False):
                holders.setdefault(parameter, {})[stage] = None
        if stage < len(coming):
            raise refusal(f"model_parallel.split_points={list(self._points)} must be in the model's order.")
        if idle := set(range(stage + 1)).difference(*holders.values()):
            raise refusal(f"model_parallel.split_points={list(self._points)} leaves stage {min(idle)} no parameters.")
        return {parameter: tuple(stages) for parameter, stages in holders.items()}

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_tracing:
            return original(*args, **kwargs)
        if torch.is_grad_enabled():
            raise refusal(
                "A pipeline runs forward and backward together. To train, get the loss from "
                "pipeline_loss(inputs, targets), of the strategy or the DistributedTrainer. Call the model itself "
                "only under torch.no_grad()."
            )
        return self._infer((args, kwargs))

    @torch.compiler.disable
    def _infer(self, inputs: Inputs) -> Any:
        with self.forward_pass(inputs):
            trace = self._trace(inputs)
            with self._running(trace):
                return schedule.infer(self.mesh, trace, inputs, self.comm.device)

    def _micro_batches(self, inputs: Inputs, targets: Any) -> list[MicroBatch]:
        """Cut the batch into parts of one shape. The last is padded with repeated samples, which the loss ignores."""
        total = batch_size_of(inputs)
        if not total:
            raise refusal("pipeline_loss needs inputs with a tensor whose first dimension is the batch, and a sample.")
        size = -(-total // (self.settings.micro_batches or self.mesh.layout.group_size))

        def rows(tree: Any, indices: Tensor) -> Any:
            return tree_map_only(Tensor, lambda each: each[indices] if each.shape[:1] == (total,) else each, tree)

        spans = [torch.arange(start, start + size) for start in range(0, total, size)]
        return [
            MicroBatch(rows(inputs, span % total), rows(targets, real), size, len(real), len(real) / total)
            for span in spans
            for real in [span[span < total]]
        ]

    def _trace(self, inputs: Inputs) -> Trace:
        leaves, structure = tree_flatten(inputs)
        device_type = self.comm.device.type
        key = (
            structure,
            *((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in leaves),
            *(_attributes_of(each) for each in self._model.modules() if not isinstance(each, Metric)),
            *((each.requires_grad, each.dtype) for each in self._model.parameters()),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        )
        if key not in self._traces:
            self._is_tracing = True
            try:
                with random_state.preserved(self.comm.device):
                    self._traces[key] = Trace(self._model, self._points, self.mesh.group.rank, inputs)
            finally:
                self._is_tracing = False
            if len(self._traces) == _KEPT_TRACES + 1 and not self._has_warned and self.comm.rank == 0:
                self._has_warned = True
                log.warning(
                    f"The pipeline has been traced over {_KEPT_TRACES} times, which is slow. It is traced for each "
                    "shape of its inputs, and each value of its modules' attributes."
                )
            for old in list(self._traces)[:-_KEPT_TRACES]:
                del self._traces[old]
        return self._traces[key]

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Seed each stage apart and then restore the generators, which must stay equal to make the next batch."""
        seed, device = int(torch.randint(2**62, (), device="cpu")) + self.mesh.group.rank, self.comm.device
        with random_state.preserved(device):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device).manual_seed(seed)
            yield

    def _gradient(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Return the parameter's gradient: summed over the stages if it is tied, and empty if it is another stage's."""
        spec = spec_of(parameter)
        if spec.is_shared:
            total = parameter.new_zeros(spec.shape) if gradient is None else gradient.contiguous()
            self.mesh.transport.all_reduce(total, "the sum of a tied weight's gradients").wait()
            gradient = total
        return torch.empty_like(parameter) if spec.is_foreign else gradient


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor | None], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if (gradients := vars(context).pop("gradients", None)) is None:
            raise RuntimeError("A loss from pipeline_loss allows only one backward pass.")
        return None, None, *(None if each is None else each.mul_(factor) for each in gradients)


def _has_ignored(targets: Any) -> bool:
    """Return whether any class index is negative, as torch's ``ignore_index`` is."""
    return any(
        each.dtype == torch.long and (each < 0).any() for each in tree_leaves(targets) if isinstance(each, Tensor)
    )


def _autocast_settings(device_type: str) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)


def _refuse_weight_inside() -> None:
    raise ConfigurationError(
        "set_batch_weight was called inside pipeline_loss, where only one stage would see it. Call it beside "
        "pipeline_loss, with the weight of the whole batch."
    )


def _attributes_of(module: nn.Module) -> tuple[Any, ...]:
    """Return the attributes that a trace treats as constants, such as ``training`` or a dropout rate."""
    return tuple(
        (name, id(value) if isinstance(value, Tensor) else repr(value))
        for name, value in vars(module).items()
        if isinstance(value, Tensor | int | float | str | None) and name != "_current_fx_name"
    )


def _has_forward(module: nn.Module) -> bool:
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return owner.__name__ not in ("Module", "LightningModule")


def _find_loss(given: Any) -> Callable[[Any, Any], Tensor]:
    loss = (getattr(nn.functional, given, None) or pydoc.locate(given)) if isinstance(given, str) else given
    if not callable(loss):
        raise refusal(f"model_parallel.loss={given!r} names no function of torch.nn.functional, nor one to import.")
    return loss() if isinstance(loss, type) else loss
