"""Turns what lies between the marks of `xla::mark_tensor` into one `stablehlo.composite`."""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_pjrt import _C
from torch_pjrt.compile import mlir


def _marks_by_pattern(graph: Graph) -> list[list[Node]]:
    """Inner patterns, which end sooner, come first."""
    marks: defaultdict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if str(node.target) == "xla.mark_tensor.default":
            marks[node.args[1], node.args[3]].append(node)
    return sorted(marks.values(), key=lambda nodes: nodes[-1])


def _call_of(name: str, attributes: Any, body: GraphModule) -> Callable[..., Sequence[Any]]:
    def composite(*operands: torch.Tensor) -> Sequence[Any]:
        shapes: list[tuple[torch.Size, torch.dtype]] = []

        def run(stand_ins: list[torch.Tensor]) -> list[torch.Tensor]:
            results = list(body(*stand_ins))
            shapes.extend((each.shape, each.dtype) for each in results)
            return results

        lowered = _C.export_function(operands, run)
        if lowered.written_arguments:
            raise NotImplementedError(f"export: the composite {name} writes to its inputs")
        keys = [
            operands[0].new_empty((), dtype=torch.int64).random_()
            for _ in range(lowered.random_draws)
        ]
        symbol, functions = mlir.private_functions(lowered.stablehlo)
        text = f"name = {mlir.attribute(name)}, decomposition = {symbol}"
        if attributes:
            named = json.loads(attributes) if isinstance(attributes, str) else dict(attributes)
            text += f", composite_attributes = {mlir.attribute(named)}"
        given = [*operands, *(each.to("xla") for each in lowered.constants), *keys]
        return _C.raw_op("stablehlo.composite", given, shapes, text, functions, False)

    return composite


def _fold(module: GraphModule, inputs: list[Node], outputs: list[Node]) -> None:
    """Whatever else the outputs need, such as a weight, is a further operand."""
    inside = set(inputs)
    for node in module.graph.nodes:
        if node < max(outputs) and inside.intersection(node.all_input_nodes):
            inside.add(node)
    operands, body = list(inputs), Graph()
    copies = {node: body.placeholder(node.name) for node in inputs}
    needed, stack = set(), [node.all_input_nodes[0] for node in outputs]
    while stack:
        if (node := stack.pop()) not in needed and node not in inputs:
            needed.add(node)
            stack += node.all_input_nodes if node in inside else []
    for node in sorted(needed - inside):
        operands.append(node)
        copies[node] = body.placeholder(node.name)
    for node in sorted(needed & inside):
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output([copies[node.all_input_nodes[0]] for node in outputs])
    _, name, _, _, _, attributes, *_ = (*outputs[0].args, outputs[0].kwargs.get("attr"))
    with module.graph.inserting_before(min(outputs)):
        call = _call_of(str(name), attributes, GraphModule(module, body))
        results = module.graph.call_function(call, tuple(operands))
        for index, output in enumerate(outputs):
            output.replace_all_uses_with(
                module.graph.call_function(operator.getitem, (results, index))
            )
    for node in sorted({*outputs, *(needed & inside)}, reverse=True):
        if not node.users:
            module.graph.erase_node(node)


def fold_marked_patterns(module: GraphModule) -> None:
    for marks in _marks_by_pattern(module.graph):
        marks.sort(key=lambda node: node.args[2])  # type: ignore[arg-type,return-value]
        inputs, outputs = ([n for n in marks if n.args[4] == side] for side in (True, False))
        if inputs and outputs:
            _fold(module, inputs, outputs)
