"""Runs a program on the CPU as some other correct device might, with each ATen op rounded anew.

An op's result is rounded once, for all its readers, and keeps its dtype. So `y - y.max()` is still
0 at the maximum, and `exp(95)` still overflows. What may change depends on the op:

- A move changes nothing.
- Any other op may flush denormals to zero. Exactly rounded ops do no more than that.
- An elementary function may be computed in float64, and be off by a few ulps.
- So may a composite op, which is any that is not listed. It may also give the result for operands
  that are off by a few ulps (its backward error), which covers cancellation inside it.
- A sum or a product may overflow, if it does so in any order of its terms.
- Where infinities meet in a norm's gradient, the grouping of terms decides between one and NaN.
"""

import contextlib
import math
import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

ULPS = 4


def _names(text):
    return frozenset(text.split())


MOVES = _names("""
    clone cat stack flip roll repeat tril triu constant_pad_nd reflection_pad1d reflection_pad2d
    replication_pad1d replication_pad2d where masked_fill index index_select index_fill gather
    scatter embedding fill zero _unsafe_view slice_backward select_backward diagonal_backward
    upsample_nearest2d rand randn randint randperm arange full zeros ones empty full_like zeros_like
    ones_like empty_like new_zeros new_ones new_empty new_full new_empty_strided scalar_tensor
    _local_scalar_dense as_strided squeeze unsqueeze transpose resize masked_scatter
""")
ARITHMETIC = _names("add sub rsub mul div reciprocal")
#: Which of two zeros is the larger is not defined, and the CPU's own loops disagree.
EXTREMA = _names("""
    maximum minimum max min amax amin relu clamp clamp_min clamp_max hardtanh cummax topk
    max_pool2d_with_indices
""")
EXACT = (
    ARITHMETIC
    | EXTREMA
    | _names("""
        neg abs sign sgn floor ceil round trunc frac nan_to_num sort copy _to_copy
        threshold_backward hardtanh_backward
    """)
)
#: The CPU's sqrt is not exactly rounded either.
ELEMENTARY = _names("""
    exp exp2 expm1 log log2 log1p sqrt rsqrt pow sin cos tan atan atan2 asin sinh cosh asinh tanh
    sigmoid erf hypot
""")
#: Ops that add up their operands' elements, or products of those.
SUMS = _names("""
    sum mean cumsum mm bmm mv dot addmm addcmul addcdiv add convolution convolution_backward
    avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward index_add
    index_put scatter_add embedding_dense_backward max_pool2d_with_indices_backward unfold_backward
    reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
    replication_pad2d_backward upsample_nearest2d_backward
""")
MEANS = _names("mean avg_pool2d _adaptive_avg_pool2d")
PRODUCTS = _names("prod cumprod")
#: Ops that add a small term to 1, with the factor by which the first operand scales that error.
ABSOLUTE_ERROR = {
    "gelu": torch.abs,
    "gelu_backward": torch.abs,
    "_log_softmax": lambda _: 1,
    "logsumexp": lambda _: 1,
}


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _map_floats(function, tree):
    return tree_map(lambda value: function(value) if _is_float(value) else value, tree)


def _widened(tree, dtype):
    def widen(value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return dtype
        return value.to(dtype, copy=True) if _is_float(value) else value

    return tree_map(widen, tree)


def _call(func, operands):
    args, kwargs = operands
    return tree_leaves(func(*args, **kwargs))


@contextlib.contextmanager
def flushing_denormals(enabled):
    torch.set_flush_denormal(enabled)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _is_move(name, func, args):
    if name == "index_put":
        accumulates = len(args) > 3 and args[3]
        return not accumulates
    return func.is_view or name in MOVES


def _is_exact(name, args, kwargs):
    if name == "pow":
        return not isinstance(args[1], torch.Tensor) and args[1] in (0, 1, 2)
    return name in EXACT and kwargs.get("alpha", 1) == 1 and not kwargs.get("rounding_mode")


def _terms(func, operands, results):
    """About the most terms that make up one element of a result."""
    if torch.Tag.pointwise in func.tags:
        return 1
    tensors = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor)]
    smallest = min(x.numel() for x in results if x is not None and x.numel())
    return max(max(x.numel() // smallest, *x.shape, 1) for x in tensors)


def _may_overflow(name, func, operands, dtype, terms):
    """For each result of a sum or a product, where some order of the terms leaves the range."""

    def bounds(magnitude):
        return _call(func, _map_floats(magnitude, _widened(operands, torch.float64)))

    if name in SUMS:
        limit = torch.finfo(dtype).max / (max(terms, 9) if name in MEANS else 1.001)
        totals = bounds(lambda x: x.abs().nan_to_num(1, 1))
        return [None if total is None else total > limit for total in totals]
    # The CPU keeps a running product in float64.
    limits = torch.finfo(torch.float64 if name == "cumprod" else dtype)
    (largest,) = bounds(lambda x: x.abs().nan_to_num(1, 1).clamp(min=1))
    (smallest,) = bounds(lambda x: x.abs().nan_to_num(1, 1).clamp(max=1) + (x == 0))
    return [(largest > limits.max) | (smallest < limits.tiny)]


class RandomRounding(TorchDispatchMode):
    """Sees the ops of a backward pass too, since it works below autograd."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        # A real device treats many ops alike, which independent draws would seldom do.
        self.flush_rate = (1, 0.5, 1, 0)[seed % 4]
        self.noise_rate = (1, 1, 0.5, 0.2, 0)[seed % 5]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if _is_move(name, func, args):
            return func(*args, **kwargs)
        flushes = self._chance(self.flush_rate)
        with flushing_denormals(flushes):
            operands = tree_map(lambda x: self._copy(x, flushes), (args, kwargs))
        # The op runs as written too, to give its results the CPU's dtypes, strides and aliases.
        returned = func(*args, **kwargs)
        results = tree_leaves(returned)
        if not isinstance(results[0], torch.Tensor | None):
            return returned
        with flushing_denormals(flushes):
            if _is_exact(name, args, kwargs) or not any(map(_is_float, results)):
                values = self._exact(name, func, operands, results)
            else:
                values = self._inexact(name, func, operands, results)
            for result, value in zip(results, values, strict=True):
                if result is not None and value is not None:
                    result.copy_(self._copy(value.to(result.dtype), flushes))
        return returned

    def _chance(self, probability):
        return self.random.random() < probability

    @staticmethod
    def _copy(value, flushes):
        if not isinstance(value, torch.Tensor):
            return value
        return value * 1 if flushes and value.is_floating_point() else value.clone()

    def _uniform(self, like):
        """Errors between -1 and 1: independent ones, or the same for all, which then add up."""
        if self._chance(0.6):
            return torch.rand(like.shape, generator=self.generator, dtype=torch.float64) * 2 - 1
        error = self.random.choice([-1, 1, self.random.uniform(-1, 1)])
        return torch.full(like.shape, error, dtype=torch.float64)

    def _error(self, like, ulps):
        """Relative errors for a tensor. A 16-bit op computes in float32, and then rounds once."""
        bound = torch.finfo(like.dtype).eps * (1 if like.element_size() == 2 else ulps)
        return self._uniform(like) * bound * self.random.choice([0.3, 1, 1])

    def _perturbed_operand(self, x, ulps, wide):
        limit = torch.finfo(x.dtype).max
        noisy = (x * (1 + self._error(x, ulps))).clamp(-limit, limit).where(x.isfinite(), x)
        # Some kernels insist on the operand's layout.
        return torch.empty_like(x, dtype=torch.float64 if wide else x.dtype).copy_(noisy)

    def _either_zero(self, value):
        if not _is_float(value) or self._chance(0.5):
            return value
        return value.where(value != 0, (self._uniform(value) * 0).to(value.dtype))

    def _exact(self, name, func, operands, results):
        if name in ARITHMETIC and _is_float(results[0]) and results[0].element_size() == 2:
            # The CPU rounds a number to 16 bits before some ops, and not before others.
            operands = _widened(operands, torch.float32) if self._chance(0.5) else operands
        values = _call(func, operands)
        return [self._either_zero(value) for value in values] if name in EXTREMA else values

    def _inexact(self, name, func, operands, results):
        wide, noisy = self._chance(0.6), self._chance(self.noise_rate)
        composite = name not in ELEMENTARY
        terms = _terms(func, operands, results)
        ulps = ULPS + math.sqrt(terms - 1)

        inputs = operands
        if not composite and isinstance(x := operands[0][0], torch.Tensor) and not _is_float(x):
            inputs = (x.to(results[0].dtype), *operands[0][1:]), operands[1]
        if noisy and composite:
            inputs = _map_floats(lambda x: self._perturbed_operand(x, ulps, wide), inputs)
        values = _call(func, _widened(inputs, torch.float64) if wide else inputs)
        if not noisy:
            return values

        overflows = [None] * len(results)
        if name in SUMS | PRODUCTS and self._chance(0.3):
            dtype = next(filter(_is_float, results)).dtype
            overflows = _may_overflow(name, func, operands, dtype, terms)
        for i, (result, value) in enumerate(zip(results, values, strict=True)):
            if not _is_float(result) or value is None:
                continue
            value = value * (1 + self._error(result, ulps))
            if name in ABSOLUTE_ERROR:
                error = self._error(result, ulps) * ABSOLUTE_ERROR[name](operands[0][0])
                value = value + error.nan_to_num(0, 0, 0)
            if composite and self._chance(0.2):
                # Terms that nearly cancel may do so exactly, which noise alone would never show.
                cancels = ((value - result).abs() > result.abs() / 2) & value.isfinite()
                value = value.masked_fill(cancels, 0)
            if name.endswith("_norm_backward") and self._chance(0.3):
                value = value.where(value.isfinite(), self.random.choice([math.nan, math.inf]))
            if overflows[i] is not None:
                outcomes = torch.tensor([math.nan, math.inf, -math.inf, 0], dtype=value.dtype)
                shape = value.shape if self._chance(0.5) else ()
                chosen = outcomes[torch.randint(4, shape, generator=self.generator)]
                value = torch.where(overflows[i], chosen, value)
            values[i] = self._either_zero(value) if composite else value
        return values
