"""Cuts a module's traced forward pass into stages.

torch's own ``pipeline()`` gives the inputs only to the first stage, and has no backward for a value that skips one.
"""

import random
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_distrain.model_parallel.base import refusal
from lightning_distrain.model_parallel.shard_spec import spec_of


class Trace:
    """One stage's traced code, for inputs of one shape. It also passes on what later stages need from earlier ones."""

    def __init__(self, module: nn.Module, points: dict[str, nn.Module], stage: int, inputs: tuple[Any, Any]) -> None:
        program = _export(module, list(points.values()), inputs)
        self._module, self._constants, self._out_spec = module, program.constants, program.call_spec.out_spec
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        nodes = list(program.graph.nodes)
        self._stage_of = _stages_of(nodes, points)
        self._is_trained: dict[fx.Node, bool] = {}
        for node in nodes:
            is_weight = self._kind(node) == InputKind.PARAMETER and self._state(node).requires_grad
            self._is_trained[node] = is_weight or any(self._is_trained[each] for each in node.all_input_nodes)
        self.buffer_stages: dict[str, set[int]] = {}
        """The stages that use each buffer, by the buffer's name."""
        self._check_ownership(nodes, points)

        self._received, sent = self._crossing(stage), self._crossing(stage + 1)
        self._results = list(nodes[-1].args[0])
        own = [node for node, its in self._stage_of.items() if its == stage and node.op != "output"]
        is_last = stage == len(points)
        returned = self._results if is_last else sent
        needed = {each for node in [*own, *nodes[-1:] * is_last] for each in node.all_input_nodes}
        self._given = [node for node in nodes if node.op == "placeholder" and node in needed]
        self._users = [node for node in nodes if self._kind(node) == InputKind.USER_INPUT]
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in [*self._received, *self._given]}
        for node in [*(each for each in nodes if each.op == "get_attr" and each in needed), *own]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[each] if isinstance(each, fx.Node) else each for each in returned))
        self._code = fx.GraphModule(program.graph_module, graph)
        self.receives, self.sends = (tuple(map(self._example, each)) for each in (self._received, sent))

    def run(
        self, received: Sequence[Tensor], inputs: tuple[Any, Any], weights: dict[Tensor, Tensor]
    ) -> tuple[Any, ...]:
        """Run the stage on what it has received. ``weights`` maps parameters to the tensors to use in their place."""
        values = dict(zip(self._users, tree_flatten(inputs)[0], strict=True))
        given = [values[node] if node in values else self._state(node) for node in self._given]
        given = [weights.get(each, each) if isinstance(each, Tensor) else each for each in given]
        return tuple(self._code(*(each.clone() for each in received), *given))

    def blank_results(self, device: torch.device) -> list[Any]:
        """Return the model's flat outputs with uninitialised tensors, into which the last stage's can be received."""
        values = (each.meta["val"] if isinstance(each, fx.Node) else each for each in self._results)
        return [
            torch.empty(each.shape, dtype=each.dtype, device=device) if isinstance(each, Tensor) else each
            for each in values
        ]

    def output_of(self, results: Sequence[Any]) -> Any:
        return tree_unflatten(list(results), self._out_spec)

    def _kind(self, node: fx.Node) -> InputKind | None:
        if node.op != "placeholder":
            return None
        return self._specs[node.name].kind if node.name in self._specs else InputKind.USER_INPUT

    def _state(self, node: fx.Node) -> Any:
        target = self._specs[node.name].target or ""
        if self._kind(node) not in (InputKind.PARAMETER, InputKind.BUFFER):
            return self._constants[target]
        owner, _, name = target.rpartition(".")
        return getattr(self._module.get_submodule(owner), name)

    def _crossing(self, stage: int) -> list[fx.Node]:
        """Return the values that are computed before ``stage``, and are needed in it or after it."""
        stage_of = self._stage_of
        nodes = [
            node
            for node, its in stage_of.items()
            if its < stage <= max(map(stage_of.__getitem__, node.users), default=-1)
        ]
        for node in nodes:
            value = node.meta.get("val")
            if not isinstance(value, Tensor) or not all(isinstance(size, int) for size in value.shape):
                raise refusal(f"Only tensors of a known shape can pass between stages, but {node.name} is {value}.")
        return nodes

    def _example(self, node: fx.Node) -> Tensor:
        value = node.meta["val"]
        is_trained = self._is_trained[node] and value.is_floating_point()
        return torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=is_trained)

    def _check_ownership(self, nodes: list[fx.Node], points: dict[str, nn.Module]) -> None:
        for node in nodes:
            stages = {self._stage_of[user] for user in node.users} if node.op == "placeholder" else set()
            if stages and self._kind(node) == InputKind.BUFFER:
                self.buffer_stages[self._specs[node.name].target or ""] = stages
            elif stages and self._kind(node) == InputKind.PARAMETER:
                holders = spec_of(self._state(node)).holders or ()
                if strangers := stages - set(holders):
                    raise refusal(
                        f"{self._specs[node.name].target} is used in stage {min(strangers)}, but is defined in stage "
                        f"{holders[0]} of the split points {list(points)}. Define the layers in the order of their use."
                    )


def _export(module: nn.Module, points: list[nn.Module], inputs: tuple[Any, Any]) -> torch.export.ExportedProgram:
    from torch.distributed.pipelining import pipe_split  # Slow to import, and only pipelines need it.

    with ExitStack() as undo:
        undo.enter_context(_with_whole_shapes(module))
        for point in points:
            undo.callback(point.register_forward_pre_hook(lambda *_: pipe_split()).remove)
        if not torch.is_grad_enabled():
            # This trace stands in for ``forward`` alone, inside a call that runs the module's hooks.
            for table in ("_forward_pre_hooks", "_forward_hooks"):
                undo.callback(setattr, module, table, getattr(module, table))
                setattr(module, table, OrderedDict())
        assigned: list[str] = []
        own = {id(each) for each in module.modules()}
        note = register_module_buffer_registration_hook(
            lambda owner, name, _: assigned.extend([name] * (id(owner) in own))
        )
        undo.callback(note.remove)
        generators = _other_generators()
        try:
            program = torch.export.export(module, *inputs, strict=False)
        except Exception as error:
            raise refusal(
                f"A pipeline is cut from a trace by torch.export, which fails on {type(module).__name__}.forward with "
                f"this micro-batch (for one thing, it must not branch on a tensor's values): {str(error)[:500]}"
            ) from error
    if assigned:
        raise refusal(
            f"forward assigns to the buffer {assigned[0]}, which a pipeline's trace loses. Change it in place."
        )
    if generators != _other_generators():
        raise refusal("forward draws from Python's or NumPy's generator, which a pipeline's trace would do only once.")
    return program


def _other_generators() -> object:
    return random.getstate(), tuple(np.random.get_state())[2]


@contextmanager
def _with_whole_shapes(module: nn.Module) -> Iterator[None]:
    """Give other stages' parameters their whole shapes inside this context, without allocating their memory."""
    foreign = {each: (each.data, each.grad) for each in module.parameters() if spec_of(each).is_foreign}
    for parameter, (empty, _) in foreign.items():
        parameter.grad, parameter.data = None, empty.new_zeros(()).expand(spec_of(parameter).shape)
    try:
        yield
    finally:
        for parameter, (empty, grad) in foreign.items():
            parameter.data, parameter.grad = empty, grad


def _stages_of(nodes: list[fx.Node], points: dict[str, nn.Module]) -> dict[fx.Node, int]:
    stages, stage = {}, 0
    for node in nodes:
        if node.target is torch.ops.pippy._pipe_split.default:
            stage += 1
        elif node.op not in ("placeholder", "get_attr"):
            stages[node] = stage
    if stage != len(points):
        raise refusal(
            f"Each of the split points {list(points)} must be called once in forward, outside any no_grad or autocast "
            f"block of its own, but {stage} such call(s) were seen."
        )
    return stages
