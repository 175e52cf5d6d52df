"""The calls of PyTorch/XLA's TPU kernels, over ops that every plugin has."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention

from torch_xla import _ops
from torch_xla.distributed import spmd as xs
from torch_xla.distributed.spmd._mesh import Mesh, PartitionSpec, given_or_global

DEFAULT_MASK_VALUE = -0.7 * torch.finfo(torch.float32).max


def flash_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    q_segment_ids: torch.Tensor | None = None,
    kv_segment_ids: torch.Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: torch.Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> torch.Tensor:
    """softmax((q·kᵀ + ab) * sm_scale)·v, in which tokens see only those of their own segment."""
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise AssertionError("flash_attention: expected both kinds of segment ids, or neither")
    if partition_spec is not None:
        mesh = given_or_global("flash_attention", mesh)
        q, k, v = (xs.mark_sharding_with_gradients(x, mesh, partition_spec) for x in (q, k, v))
    visible = None
    if q_segment_ids is not None and kv_segment_ids is not None:
        visible = q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None, :]
    if causal and (visible is not None or ab is not None):
        earlier = q.new_ones(q.size(2), k.size(2), dtype=torch.bool).tril()
        visible, causal = earlier if visible is None else visible & earlier, False
    mask = visible if ab is None else (ab * sm_scale).to(q.dtype)
    if mask is not None and visible is not None and ab is not None:
        mask = mask.masked_fill(~visible, -torch.inf)
    return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=sm_scale)


class FlashAttention:
    #: Scripts assign it. It has no effect.
    DEFAULT_BLOCK_SIZES: ClassVar[dict[str, int]] = {}

    @staticmethod
    def apply(*args: Any) -> torch.Tensor:
        *leading, ab, partition_spec, mesh = args
        return flash_attention(*leading, ab=ab, partition_spec=partition_spec, mesh=mesh)


class _Tiles:
    """Rows, laid out in equal tiles that each belong to one group, so that no size is read.

    There are twice as many places as rows, whatever the groups' sizes.
    """

    def __init__(self, rows: int, group_sizes: torch.Tensor) -> None:
        groups, sizes = len(group_sizes), group_sizes.long()
        self._height, self._count = max(1, -(-rows // groups)), 2 * groups
        ends, tiles = sizes.cumsum(0), (sizes + self._height - 1) // self._height
        tile_ends = tiles.cumsum(0)
        row, tile = (torch.arange(n, device=sizes.device) for n in (rows, self._count))
        #: Each tile's group.
        self.groups = torch.searchsorted(tile_ends, tile, right=True).clamp(max=groups - 1)
        group = torch.searchsorted(ends, row, right=True).clamp(max=groups - 1)
        shifts = (tile_ends - tiles) * self._height - (ends - sizes)
        self._is_in_a_group = (row < ends[-1])[:, None]
        self._places = torch.where(row < ends[-1], row + shifts[group], 0)

    def spread(self, rows: torch.Tensor) -> torch.Tensor:
        places = rows.new_zeros(self._count * self._height, rows.size(1))
        filled = places.index_add(0, self._places, rows.where(self._is_in_a_group, 0))
        return filled.view(self._count, self._height, rows.size(1))

    def collect(self, tiles: torch.Tensor) -> torch.Tensor:
        return tiles.flatten(0, 1)[self._places].where(self._is_in_a_group, 0)


def _check_groups(call: str, fits: bool, offset: object, *operands: torch.Tensor) -> None:
    if offset is not None:
        raise NotImplementedError(f"{call}: for group_offset, slice the operands instead")
    if not fits:
        raise ValueError(
            f"{call}: expected matrices that can be multiplied and a size for each group, "
            f"got shapes {[list(each.shape) for each in operands]}"
        )


def gmm(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    group_sizes: torch.Tensor,
    tiling: Sequence[int] | None = None,
    group_offset: torch.Tensor | None = None,
    transpose_rhs: bool = False,
) -> torch.Tensor:
    """Each group of consecutive rows of `lhs`, times its own matrix of `rhs`."""
    rhs = rhs.mT if transpose_rhs else rhs
    fits = (lhs.dim(), rhs.dim()) == (2, 3) and rhs.shape[:2] == (*group_sizes.shape, lhs.size(1))
    _check_groups("gmm", fits, group_offset, lhs, rhs, group_sizes)
    tiles = _Tiles(len(lhs), group_sizes.to(lhs.device))
    return tiles.collect(tiles.spread(lhs) @ rhs[tiles.groups])


def tgmm(
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    group_sizes: torch.Tensor,
    tiling: Sequence[int] | None = None,
    group_offset: torch.Tensor | None = None,
    num_actual_groups: int | None = None,
) -> torch.Tensor:
    """For each group, its columns of `lhs` times its rows of `rhs`."""
    fits = (lhs.dim(), rhs.dim(), group_sizes.dim()) == (2, 2, 1) and lhs.size(1) == len(rhs)
    _check_groups("tgmm", fits, group_offset, lhs, rhs, group_sizes)
    tiles = _Tiles(len(rhs), group_sizes.to(lhs.device))
    products = tiles.spread(lhs.T).mT @ tiles.spread(rhs)
    sums = products.new_zeros(len(group_sizes), *products.shape[1:])
    return sums.index_add(0, tiles.groups, products)[:num_actual_groups]


def gmm_backward(
    grad: torch.Tensor,
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    group_sizes: torch.Tensor,
    tiling: Sequence[int] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    return gmm(grad, rhs, group_sizes, transpose_rhs=True), tgmm(lhs.T, grad, group_sizes)


class GMM:
    apply = staticmethod(gmm)


def _shard_map(
    func: Callable[..., Any],
    mesh: Mesh,
    input_specs: Sequence[PartitionSpec | None],
    output_specs: Sequence[PartitionSpec | None],
) -> Callable[..., Any]:
    """Calls `func` on each device's shards. What has no spec is passed as it is."""

    def enter(value: Any, spec: PartitionSpec | None) -> Any:
        if spec is None or not torch.is_tensor(value):
            return value
        return xs.enable_manual_sharding(value, spec, mesh=mesh).global_tensor

    def leave(shard: Any, spec: PartitionSpec | None) -> Any:
        if spec is None or not torch.is_tensor(shard):
            return shard
        axes = zip(shard.shape, mesh.get_op_sharding(spec).tiles, strict=True)
        shape = [size * tiles for size, tiles in axes]
        return xs.disable_manual_sharding(shard, spec, shape, mesh=mesh).global_tensor

    def mapped(*args: Any, **kwargs: Any) -> Any:
        results = func(*(enter(*pair) for pair in zip(args, input_specs, strict=True)), **kwargs)
        if not isinstance(results, tuple | list):
            return leave(results, output_specs[0])
        return tuple(leave(*pair) for pair in zip(results, output_specs, strict=True))

    return mapped


_ops.composite(
    "flash_attention(Tensor q, Tensor k, Tensor v, bool casual=False) -> Tensor", flash_attention
)
_ops.composite(
    "gmm(Tensor lhs, Tensor rhs, Tensor group_sizes, int[]? tiling=None, "
    "Tensor? group_offset=None, bool transpose_rhs=False) -> Tensor",
    gmm,
)
