"""The collectives of `xm` on tensors, as functional collectives, so that Dynamo can trace them.

They need no process group and define no gradient. `pin_layout` and the channel arguments steered
XLA's own collectives, and have no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_pjrt import ranks
from torch_pjrt.distributed import process_groups
from torch_pjrt.spmd import mode
from torch_xla import _replication

__all__ = [
    "REDUCE_AND",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "REDUCE_MUL",
    "REDUCE_OR",
    "REDUCE_SUM",
    "all_gather",
    "all_gather_bucketized",
    "all_reduce",
    "all_reduce_bucketized_gradients",
    "all_to_all",
    "collective_broadcast",
    "collective_permute",
    "reduce_scatter",
    "reduce_scatter_bucketized",
]

REDUCE_SUM = "sum"
REDUCE_MUL = "mul"
REDUCE_AND = "and"
REDUCE_OR = "or"
REDUCE_MIN = "min"
REDUCE_MAX = "max"
_REDUCTIONS = {
    "sum": "sum",
    "mul": "product",
    "and": "band",
    "or": "bor",
    "min": "min",
    "max": "max",
}

Groups = Sequence[Sequence[int]] | None
Tensors = torch.Tensor | Sequence[torch.Tensor]

_ops = torch.ops._c10d_functional


class _Group(NamedTuple):
    name: str
    members: tuple[int, ...]
    own_rank: int


def _find_group(groups: Groups) -> tuple[str, tuple[int, ...], int]:
    rank, world = ranks.rank(), range(ranks.world_size())
    groups = groups or [_replication.replicas()]
    listed = [member for group in groups for member in group]
    if rank not in listed or len(set(listed)) != len(listed) or not set(listed) <= set(world):
        raise ValueError(
            f"expected groups of distinct ranks below {len(world)}, one of them with rank {rank}, "
            f"got {groups}"
        )
    members = next(tuple(group) for group in groups if rank in group)
    # Under SPMD the one rank has whole tensors, and a partitioned program takes no collective.
    return "" if mode.is_on() else process_groups.group_of(members).group_name, members, rank


# What torch.compiler.assume_constant_result does, without importing Dynamo.
_find_group._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _group(groups: Groups) -> _Group:
    return _Group(*_find_group(groups))


def _reduction(reduce_type: str) -> str:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"expected a reduce type in {list(_REDUCTIONS)}, got {reduce_type!r}")
    return _REDUCTIONS[reduce_type]


def _waited(result: torch.Tensor) -> torch.Tensor:
    return _ops.wait_tensor(result)  # type: ignore[no-any-return]


def _run(
    group: _Group, op: Callable[..., torch.Tensor], tensor: torch.Tensor, *args: object
) -> torch.Tensor:
    return _waited(op(tensor, *args, group.name)) if group.name else tensor.clone()


def _scaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    return tensor if scale == 1 else (tensor * scale).to(tensor.dtype)


class _WithoutGradient(torch.autograd.Function):
    """Gives a result that requires grad, and passes none on."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(context: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None


def _keeping_requires_grad(result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if not source.requires_grad:
        return result
    if not torch.compiler.is_compiling():
        return result.detach().requires_grad_()
    with torch.enable_grad():  # Dynamo cannot make a leaf in the middle of a graph.
        return _WithoutGradient.apply(result, source)  # type: ignore[no-any-return]


def _check_count(call: str, count: int, group: _Group) -> None:
    if count != len(group.members):
        raise ValueError(f"{call}: expected the group's size, {len(group.members)}, got {count}")


def _each(
    call: str, collective: Callable[[torch.Tensor], torch.Tensor], value: Any, output: Any
) -> Any:
    """Applies `collective` to a tensor or to each of a list, into `output` if there is one."""
    if isinstance(value, torch.Tensor):
        if output is not None and not isinstance(output, torch.Tensor):
            raise TypeError(f"{call}: expected a tensor as output, got {type(output).__name__}")
        result = collective(value)
        if output is None:
            return result
        if output.shape == result.shape:
            output.detach().copy_(result.detach())
        elif call == "reduce_scatter":  # PyTorch/XLA's own tests pass one of the input's shape.
            output.data = result.detach()
        else:
            raise ValueError(f"{call}: expected an output of {result.shape}, got {output.shape}")
        return output
    if not isinstance(value, list | tuple) or not all(isinstance(t, torch.Tensor) for t in value):
        raise TypeError(f"{call}: expected a tensor or a list of them, got {type(value).__name__}")
    if output is None:
        return [collective(tensor) for tensor in value]
    if not isinstance(output, list | tuple):
        raise TypeError(f"{call}: expected a list as output, got {type(output).__name__}")
    if len(output) != len(value):
        raise ValueError(f"{call}: expected {len(value)} outputs, got {len(output)}")
    for tensor, target in zip(value, output, strict=True):
        _each(call, collective, tensor, target)
    return output


def all_reduce(
    reduce_type: str,
    inputs: Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Returns a new tensor for a tensor, but reduces a list in place."""
    reduction, group = _reduction(reduce_type), _group(groups)

    def reduce(tensor: torch.Tensor) -> torch.Tensor:
        return _scaled(_run(group, _ops.all_reduce, tensor.detach(), reduction), scale)

    if isinstance(inputs, torch.Tensor):
        return _keeping_requires_grad(reduce(inputs), inputs)
    return _each("all_reduce", reduce, inputs, inputs)


def _average_(tensors: Sequence[torch.Tensor], groups: Groups) -> None:
    group = _group(groups)
    if len(group.members) > 1 and tensors:
        for tensor in _ops.all_reduce_coalesced_(list(tensors), "avg", group.name):
            _waited(tensor)


def all_gather(
    value: Tensors,
    dim: int = 0,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """Concatenates the group's tensors along `dim`."""
    group = _group(groups)

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        own = torch.atleast_1d(tensor.detach()).movedim(dim, 0).contiguous()
        joined = _run(group, _ops.all_gather_into_tensor, own, len(group.members))
        return joined.movedim(0, dim).contiguous()

    return _each("all_gather", gather, value, output)


def reduce_scatter(
    reduce_type: str,
    input: Tensors,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensors | None = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """Reduces, and keeps this rank's slice of `scatter_dim`."""
    reduction, group = _reduction(reduce_type), _group(groups)
    _check_count("reduce_scatter", shard_count, group)

    def scatter(tensor: torch.Tensor) -> torch.Tensor:
        whole = _split_first("reduce_scatter", tensor, scatter_dim, shard_count)
        share = _run(group, _ops.reduce_scatter_tensor, whole, reduction, shard_count)
        return _keeping_requires_grad(
            _scaled(share.movedim(0, scatter_dim).contiguous(), scale), tensor
        )

    return _each("reduce_scatter", scatter, input, output)


def _split_first(call: str, tensor: torch.Tensor, dim: int, count: int) -> torch.Tensor:
    if tensor.size(dim) % count != 0:
        raise ValueError(f"{call}: cannot split dimension {dim} of {tensor.shape} into {count}")
    return tensor.detach().movedim(dim, 0).contiguous()


def all_to_all(
    value: torch.Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> torch.Tensor:
    """Splits evenly, sends a part to each rank, and concatenates what arrives."""
    group = _group(groups)
    _check_count("all_to_all", split_count, group)
    sent = _split_first("all_to_all", value, split_dimension, split_count)
    sizes = [sent.size(0) // split_count] * split_count
    parts = _run(group, _ops.all_to_all_single, sent, sizes, sizes).split(sizes)
    result = torch.cat([part.movedim(0, split_dimension) for part in parts], concat_dimension)
    return _keeping_requires_grad(result, value)


def collective_permute(value: torch.Tensor, pairs: Sequence[Sequence[int]]) -> torch.Tensor:
    """`pairs` holds [source, target]. A rank that is nobody's target gets zeros."""
    group = _group(None)
    sent, received = [0] * len(group.members), [0] * len(group.members)
    targets = [target for _, target in pairs]
    if len(set(targets)) != len(targets) or any(r not in group.members for p in pairs for r in p):
        raise ValueError(f"collective_permute: expected ranks, each a target once, got {pairs}")
    for source, target in pairs:
        if source == group.own_rank:
            sent[target] = 1
        if target == group.own_rank:
            received[source] = 1
    copies = value.detach().expand(sum(sent), *value.shape).contiguous()
    arrived = _run(group, _ops.all_to_all_single, copies, received, sent)
    return _keeping_requires_grad(arrived[0] if sum(received) else torch.zeros_like(value), value)


def collective_broadcast(
    tensors: Sequence[torch.Tensor],
    root_ordinal: int = 0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> None:
    """Copies the root's bits into `tensors`."""
    group = _group(groups)
    if root_ordinal not in group.members:
        raise ValueError(
            f"collective_broadcast: expected a root in {group.members}, got {root_ordinal}"
        )
    root = group.members.index(root_ordinal)
    _each(
        "collective_broadcast",
        lambda tensor: _run(group, _ops.broadcast, tensor.detach(), root),
        tensors,
        tensors,
    )


# A collective costs too little here for buckets to pay, so these are the list forms.


def all_gather_bucketized(
    input_list: Sequence[torch.Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: Sequence[torch.Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> Any:
    return all_gather(input_list, dim, groups, output)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: Sequence[torch.Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Sequence[torch.Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> Any:
    return reduce_scatter(reduce_type, input_list, scale, scatter_dim, shard_count, groups, output)


def all_reduce_bucketized_gradients(
    gradients: Sequence[torch.Tensor],
    scale: float,
    groups: Groups,
    pin_layout: bool,
    bucket_cap_mb: float = 0,
) -> None:
    all_reduce(REDUCE_SUM, gradients, scale, groups)
