"""The `openxla` backend of torch.compile.

A graph that needs no gradients is captured as Dynamo traced it, since the device understands
views and writes by itself. Any other goes through AOTAutograd, and each half is captured.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves

from torch_pjrt import _C, steps
from torch_pjrt.compile import partitioner

# What their ops do besides computing tensors is nothing, or is recorded too.
_PURE_NAMESPACES = {"aten", "prims", "_c10d_functional", "_c10d_functional_autograd", "c10d", "xla"}
_CONTROL_FLOW = {"cond", "while_loop", "scan", "map_impl", "associative_scan"}
_STORAGE_WORDS = ("as_strided", "storage", "resize")


def openxla(module: GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    if not _needs_aot_autograd(module):
        run = _BoxedGraph(module, tracks_views=True)
        return lambda *arguments: run(list(arguments))
    if _differentiates_a_while_loop(module):
        return module.forward
    kept = _return_collectives(module)
    backend = aot_autograd(
        fw_compiler=_compile_half,
        partition_fn=partitioner.partition,
        keep_inference_input_mutations=True,
    )
    # Replaying views goes wrong on inputs that alias each other; as_strided is exact here.
    with torch._functorch.config.patch(view_replay_for_aliased_outputs=False):
        compiled = backend(module, example_inputs)
    return (lambda *arguments: compiled(*arguments)[:-kept]) if kept else compiled


def _compile_half(module: GraphModule, _example_inputs: object) -> "_BoxedGraph":
    return _BoxedGraph(module, tracks_views=False)  # AOTAutograd sees to that.


class _BoxedGraph:
    """Appends one template, or, where none could stand for the graph, records it op by op."""

    def __init__(self, module: GraphModule, tracks_views: bool) -> None:
        self._boxed_call = True  # On the instance, where functools.wraps finds it.
        self._module = module
        self._graph = None
        if _can_capture(module):
            _LazyGraphModule.force_recompile(module)  # Else its first call prints any error.
            inputs = module.graph.find_nodes(op="placeholder")
            targets = " ".join(str(node.target) for node in module.graph.nodes)
            self._graph = _C.CompiledGraph(
                len(inputs), any(w in targets for w in _STORAGE_WORDS), tracks_views
            )

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        return steps.run_compiled(self._record, arguments)

    def _record(self, arguments: list[Any]) -> Sequence[Any]:
        outputs = self._graph(arguments, self._trace) if self._graph else None
        if outputs is None:
            _C.increment("DynamoRecordedOpByOp")
            outputs = self._module(*arguments)
        arguments.clear()
        return outputs

    def _trace(self, stand_ins: list[Any]) -> Sequence[Any] | None:
        grad_mode = torch.is_grad_enabled()
        try:
            outputs: Sequence[Any] = self._module.forward(*stand_ins)
        except Exception:  # If this is the user's mistake, running op by op raises it again.
            return None
        finally:
            changes_mode = torch.is_grad_enabled() != grad_mode
            torch.set_grad_enabled(grad_mode)
        return None if changes_mode else outputs


def _tensors_of(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val", node.meta.get("example_value"))
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _needs_aot_autograd(module: GraphModule) -> bool:
    """For gradients, and to unwrap tensor subclasses and higher-order ops."""
    nodes = list(module.graph.nodes)
    tensors = [tensor for node in nodes for tensor in _tensors_of(node)]
    may_record = torch.is_grad_enabled() or any(
        node.target is torch._C._set_grad_enabled and node.args[0] for node in nodes
    )
    return (
        (may_record and any(tensor.requires_grad for tensor in tensors))
        or any(not isinstance(tensor, FakeTensor) for tensor in tensors)
        or any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in nodes)
    )


def _differentiates_a_while_loop(module: GraphModule) -> bool:
    """For xla tensors alone, AOTAutograd would ask for the count of its iterations, and fail."""
    loops = module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop)
    return any(tensor.requires_grad for loop in loops for tensor in _tensors_of(loop))


def _namespace_of(node: Node) -> str | None:
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return node.target._qualified_op_name.partition("::")[0]
    return node.target.namespace if isinstance(node.target, torch._ops.OperatorBase) else None  # type: ignore[attr-defined]


def _can_capture(module: GraphModule) -> bool:
    """Whether all the work is on the device, but for constants, which are computed once."""
    constants: set[Node] = set()
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            if node.target.name() not in _CONTROL_FLOW:
                return False
        elif _namespace_of(node) not in {None, *_PURE_NAMESPACES}:
            return False
        if any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in _tensors_of(node)):
            return False  # Arithmetic in float8 runs on the CPU.
        if node.op == "placeholder":
            continue
        if node.op == "get_attr" and isinstance(
            operator.attrgetter(str(node.target))(module), torch.Tensor
        ):
            # Any other is live state, such as an optimizer's, which capturing must not touch.
            if any(
                user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users
            ):
                return False
            constants.add(node)
            continue
        if all(tensor.device.type == "xla" for tensor in _tensors_of(node)):
            continue
        if not constants.issuperset(node.all_input_nodes) or _is_random(node):
            return False
        constants.add(node)
    return all(_can_capture(body) for body in module.children() if isinstance(body, GraphModule))


def _is_random(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return node.target not in (torch.tensor, operator.getitem)
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _return_collectives(module: GraphModule) -> int:
    """AOTAutograd deletes a collective whose result is unused, so each becomes an extra output."""
    graph = module.graph
    output = graph.output_node()
    collectives = [
        node
        for node in graph.nodes
        if (_namespace_of(node) or "").startswith("_c10d_functional") and _tensors_of(node)
    ]
    extras = []
    with graph.inserting_before(output):
        for node in collectives:
            is_list = isinstance(node.meta["example_value"], list | tuple)
            result = graph.call_function(operator.getitem, (node, 0)) if is_list else node
            detached = graph.call_function(torch.detach, (result,))
            waited = graph.call_function(torch.ops._c10d_functional.wait_tensor, (detached,))
            extras.append(graph.call_function(torch.clone, (waited,)))
    output.args = ((*output.args[0], *extras),)  # type: ignore[misc]
    module.recompile()
    return len(extras)
