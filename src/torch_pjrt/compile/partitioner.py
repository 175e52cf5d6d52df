"""Splits a graph into its forward and backward halves, as PyTorch does, then adapts the two."""

from typing import Any

import torch
from torch._functorch.partitioners import default_partition, must_recompute
from torch._prims.rng_prims import get_device, run_and_save_rng_state, run_with_rng_state
from torch.fx import GraphModule, Node

from torch_pjrt import _C, device_module

# Below this, saving a tensor costs the host more than a copy of it would cost the device.
_LARGEST_BUNDLED = 2**14
_FEWEST_BUNDLED = 16


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    recomputed = {node.name for node in joint.graph.nodes if must_recompute(node)}
    forward, backward = default_partition(joint, inputs, **options)
    placeholders = forward.graph.find_nodes(op="placeholder")
    parameters = {placeholders[i].name for i in options.get("static_lifetime_input_indices") or ()}
    _fence_recomputation(backward, recomputed, parameters)
    _bundle_small_saved_tensors(forward, backward, options["num_fwd_outputs"], parameters)
    for half in (forward, backward):
        for stock, ours in ((run_and_save_rng_state, _draw), (run_with_rng_state, _draw_again)):
            for node in half.graph.find_nodes(op="call_function", target=stock):
                node.target = ours
        _allow_other_strides(half)
        half.recompile()
    return forward, backward


def _allow_other_strides(half: GraphModule) -> None:
    """Tracing misses some of the CPU's strides, as after a convolution of channels-last images."""
    for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        for node in half.graph.find_nodes(op="call_function", target=view):
            node.target = torch.ops.aten.reshape.default


def _draw(op: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own way to repeat a checkpoint's random ops knows a fixed list of devices."""
    if get_device(args, kwargs) != "xla":
        return run_and_save_rng_state(op, *args, **kwargs)
    return device_module.get_rng_state(), op(*args, **kwargs)


def _draw_again(state: torch.Tensor, op: Any, *args: Any, **kwargs: Any) -> Any:
    if get_device(args, kwargs) != "xla":
        return run_with_rng_state(state, op, *args, **kwargs)
    with torch.random.fork_rng(device_type="xla"):
        device_module.set_rng_state(state)
        return op(*args, **kwargs)


def _fenced(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.clone()
    _C.fence([copy])
    return copy


def _fence_recomputation(backward: GraphModule, recomputed: set[str], parameters: set[str]) -> None:
    """Else XLA merges a checkpoint's recomputation with the first run, and keeps all that made."""
    for saved in backward.graph.find_nodes(op="placeholder"):
        users = [user for user in saved.users if user.name in recomputed]
        is_activation = saved.name not in parameters and _storage_of(saved) is not None
        if users and is_activation and saved.meta["val"].is_xla:
            with backward.graph.inserting_before(min(users)):
                fence = backward.graph.call_function(_fenced, (saved,))
            for user in users:
                user.replace_input_with(saved, fence)


def _storage_of(node: object) -> int | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_plain else None  # type: ignore[union-attr]


def _is_small(node: Node) -> bool:
    value = node.meta["val"]
    return (
        value.is_xla
        and value.dtype == torch.float32
        and all(type(number) is int and number > 0 for number in (*value.shape, *value.stride()))
        and value.numel() <= _LARGEST_BUNDLED
        and not node.meta.get("saved_tensor_with_no_vc_check")
        # Out of training its statistics are empty, though they are not when traced.
        and not any("batch_norm" in str(source.target) for source in node.all_input_nodes)
    )


def _bundle_small_saved_tensors(
    forward: GraphModule, backward: GraphModule, first: int, parameters: set[str]
) -> None:
    """Saves them as one. Within a program, XLA cancels the joining against the splitting."""
    output = forward.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    # Autograd must still notice a write to the caller's own inputs and outputs.
    inputs = forward.graph.find_nodes(op="placeholder")
    visible = (*(node for node in inputs if node.name not in parameters), *results[:first])
    shared = {None, *map(_storage_of, visible)}
    small = [n for n in results[first:] if _storage_of(n) not in shared and _is_small(n)]
    if len(small) < _FEWEST_BUNDLED:
        return
    values = [node.meta["val"] for node in small]
    orders = [sorted(range(x.dim()), key=lambda axis: -x.stride(axis)) for x in values]
    whole = values[0].new_empty(sum(x.numel() for x in values))

    with forward.graph.inserting_before(output):
        bundle = forward.graph.call_function(_join, (small, orders, whole.numel()))
    bundle.meta["val"] = whole
    bundled = set(small)
    kept = [i for i, node in enumerate(results) if i < first or node not in bundled]
    output.args = ((*results[:first], bundle, *(results[i] for i in kept[first:])),)
    if descriptions := output.meta.get("desc"):
        output.meta["desc"] = descriptions[: len(kept) + 1]

    graph = backward.graph
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    first_saved = next(n for n in results[first:] if _storage_of(n) is not None)
    with graph.inserting_before(placeholders[first_saved.name]):
        received = graph.placeholder("bundle")
    received.meta["val"] = whole
    start = 0
    for node, value, order in zip(small, values, orders, strict=True):
        old = placeholders[node.name]
        with graph.inserting_before(min(old.users)):
            part = graph.call_function(_part, (received, start, list(value.shape), order))
        old.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(old)
        start += value.numel()


def _join(tensors: list[torch.Tensor], orders: list[list[int]], size: int) -> torch.Tensor:
    parts = [x.permute(order).flatten() for x, order in zip(tensors, orders, strict=True)]
    return torch.cat(parts).view(size)  # Raises if any is not as it was traced.


def _part(bundle: torch.Tensor, start: int, shape: list[int], order: list[int]) -> torch.Tensor:
    """Its axes lie in memory as the saved tensor's did, which later views rely on."""
    stored = torch.Size(shape[axis] for axis in order)
    piece = bundle[start : start + stored.numel()].view(stored)
    return piece.permute([order.index(axis) for axis in range(len(order))])
