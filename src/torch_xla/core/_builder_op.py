"""`xla_builder.Op`: a value of a computation that is being built, with XLA's ops as methods."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla import _unbuilt
from torch_xla.core import _array_ops as arrays
from torch_xla.core._array_ops import Sizes
from torch_xla.core._expressions import DTYPES, NAMES, Builder, Computation, Node, Shape


def mkparam(builder: Builder, param_no: int, shape: Shape) -> "Op":
    builder.parameters[param_no] = parameter = Op(builder, None, example=shape.example())
    return parameter


def create_computation(
    name: str, fn: Callable[..., "Op"], shapes: Sequence[Shape], **kwargs: Any
) -> Computation:
    builder = Builder(name)
    return fn(*(mkparam(builder, *each) for each in enumerate(shapes)), **kwargs).build(name)


class Op(Node):
    def _then(self, function: Callable[..., Any], *others: "Op", example: Any = None) -> "Op":
        if strangers := [type(each).__name__ for each in others if not isinstance(each, Op)]:
            raise TypeError(f"expected Ops, got {strangers}: scalar_like makes one of a number")
        return Op(self.builder(), function, (self, *others), example)

    def reshape(
        self, sizes: Sizes, dimensions: Sizes | None = None, inferred_dimension: int | None = None
    ) -> "Op":
        ordered = self if dimensions is None else self.transpose(dimensions)
        return ordered._then(lambda x: x.reshape(sizes))

    def broadcast(self, sizes: Sizes) -> "Op":
        return self._then(lambda x: x.expand((*sizes, *x.shape)))

    def broadcast_in_dim(self, sizes: Sizes, dimensions: Sizes) -> "Op":
        return self._then(lambda x: arrays.broadcast_in_dim(x, sizes, dimensions))

    def transpose(self, permutation: Sizes) -> "Op":
        return self._then(lambda x: x.permute(permutation))

    def rev(self, dimensions: Sizes) -> "Op":
        return self._then(lambda x: x.flip(dimensions))

    def slice(
        self, start_indices: Sizes, limit_indices: Sizes, strides: Sizes | None = None
    ) -> "Op":
        steps = strides or [1] * len(start_indices)
        return self._then(lambda x: x[*map(slice, start_indices, limit_indices, steps)])

    def slice_in_dim(self, start_index: int, limit_index: int, dimno: int, stride: int = 1) -> "Op":
        return self._then(
            lambda x: torch.ops.aten.slice(x, dimno, start_index, limit_index, stride)
        )

    def dynamic_slice(self, start_indices: Sequence["Op"], slice_sizes: Sizes) -> "Op":
        return self._then(lambda x, *at: x[arrays.window(x, at, slice_sizes)], *start_indices)

    def dynamic_update_slice(self, update: "Op", start_indices: Sequence["Op"]) -> "Op":
        return self._then(
            lambda x, new, *at: x.index_put(arrays.window(x, at, new.shape), new),
            update,
            *start_indices,
        )

    def pad(self, value: "Op", config: Sequence[Sizes]) -> "Op":
        return self._then(lambda x, fill: arrays.pad(x, fill, config), value)

    def cast(self, to_type: str) -> "Op":
        return self._then(lambda x: x.to(DTYPES[to_type]))

    def bitcast(self, to_type: str) -> "Op":
        return self._then(lambda x: x.view(DTYPES[to_type]))

    def select(self, true_value: "Op", false_value: "Op") -> "Op":
        return self._then(torch.where, true_value, false_value)

    def clamp(self, min_value: "Op", max_value: "Op") -> "Op":
        return self._then(torch.clamp, min_value, max_value)

    def conv(
        self,
        kernel: "Op",
        window_strides: Sizes,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        padding: str = "valid",
        precision_config: object = None,
    ) -> "Op":
        sizes, windows = self.shape().sizes[2:], kernel.shape().sizes[2:]
        sides = arrays.padding_of(padding, sizes, windows, window_strides)
        groups = feature_group_count, batch_group_count
        return self.conv_with_general_padding(kernel, window_strides, sides, *groups)

    def conv_with_general_padding(
        self,
        kernel: "Op",
        window_strides: Sizes,
        padding: Sequence[Sizes],
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        precision_config: object = None,
    ) -> "Op":
        if batch_group_count != 1:
            raise NotImplementedError(f"conv: expected one batch group, got {batch_group_count}")
        return self._then(
            lambda x, w: arrays.convolve(x, w, window_strides, padding, feature_group_count), kernel
        )

    def reduce(self, init_value: "Op", computation: Computation, dimensions: Sizes) -> "Op":
        return self._then(lambda x, i: arrays.reduce(x, i, computation, dimensions), init_value)

    def reduce_all(self, init_value: "Op", computation: Computation) -> "Op":
        return self.reduce(init_value, computation, range(self.shape().rank))

    def reduce_window(
        self,
        init_value: "Op",
        computation: Computation,
        window_dimensions: Sizes,
        window_strides: Sizes,
        padding: str = "valid",
    ) -> "Op":
        how = computation, window_dimensions, window_strides, padding
        return self._then(lambda x, init: arrays.reduce_window(x, init, *how), init_value)

    def get_tuple_element(self, index: int) -> "Op":
        return self._then(operator.itemgetter(index))

    def get_dimension_size(self, dimension: int) -> "Op":
        return Op.scalar(self.builder(), self.shape().sizes[dimension], "s32")

    def conditional(
        self,
        true_operand: "Op",
        false_operand: "Op",
        true_computation: Computation,
        false_computation: Computation,
    ) -> "Op":
        like = true_computation.example

        def choose(predicate: torch.Tensor, a: Any, b: Any) -> Any:
            if predicate.is_meta:
                return like
            return arrays.conditional(
                predicate, lambda: true_computation(a), lambda: false_computation(b), like
            )

        return self._then(choose, true_operand, false_operand)

    def while_loop(self, condition_computation: Computation, body_computation: Computation) -> "Op":
        return self._then(lambda x: arrays.while_loop(x, condition_computation, body_computation))

    def mkconditional(
        self,
        ops: Sequence["Op"],
        true_fn: Callable[..., Any],
        false_fn: Callable[..., Any],
        **kwargs: Any,
    ) -> "Op":
        state = Op.tuple(ops)
        return self.conditional(
            state, state, *(state._spread_to(f, kwargs) for f in (true_fn, false_fn))
        )

    @classmethod
    def mkwhile(
        cls,
        ops: Sequence["Op"],
        condition_fn: Callable[..., Any],
        body_fn: Callable[..., Any],
        **kwargs: Any,
    ) -> "Op":
        state = Op.tuple(ops)
        return state.while_loop(*(state._spread_to(f, kwargs) for f in (condition_fn, body_fn)))

    def _spread_to(self, fn: Callable[..., Any], kwargs: dict[str, Any]) -> Computation:
        return create_computation("body", Op.wrap_function(fn), [self.shape()], **kwargs)

    @classmethod
    def wrap_function(cls, fn: Callable[..., Any]) -> Callable[..., "Op"]:
        """A function of a tuple, from one of its elements."""

        def spread(state: Op, **kwargs: Any) -> Op:
            result = fn(*map(state.get_tuple_element, range(state.shape().tuple_size())), **kwargs)
            return result if isinstance(result, Op) else Op.tuple(result)

        return spread

    @classmethod
    def make_computation(
        cls, name: str, computation: Any, args_or_shapes: Sequence["Op | Shape"], **kwargs: Any
    ) -> Computation:
        if isinstance(computation, Computation):
            return computation
        shapes = [each.shape() if isinstance(each, Op) else each for each in args_or_shapes]
        return create_computation(name, computation, shapes, **kwargs)

    def scalar_like(self, value: complex) -> "Op":
        return Op.scalar(self.builder(), value, self.shape().dtype)

    @classmethod
    def tuple(cls, ops: Sequence["Op"], builder: Builder | None = None) -> "Op":
        return Op(builder or ops[0].builder(), lambda *values: values, ops)

    @classmethod
    def concat_in_dim(cls, ops: Sequence["Op"], dimension: int, builder: object = None) -> "Op":
        return ops[0]._then(lambda *parts: torch.cat(parts, dimension), *ops[1:])

    @classmethod
    def call(
        cls, computation: Computation, ops: Sequence["Op"], builder: Builder | None = None
    ) -> "Op":
        return Op(builder or ops[0].builder(), computation, ops, computation.example)

    @classmethod
    def map(
        cls,
        ops: Sequence["Op"],
        computation: Computation,
        dimensions: Sizes,
        static_operands: Sequence["Op"] = (),
        builder: object = None,
    ) -> "Op":
        return ops[0]._then(computation, *ops[1:], *static_operands)

    @classmethod
    def constant(cls, builder: Builder, value: torch.Tensor) -> "Op":
        kept = value.detach().to("cpu", copy=True)
        return Op(builder, lambda: kept.to(torch.get_default_device()))

    @classmethod
    def scalar(cls, builder: Builder, value: complex, dtype: str | None = None) -> "Op":
        return Op(builder, lambda: torch.full((), value, dtype=DTYPES[dtype] if dtype else None))

    @classmethod
    def zero(cls, builder: Builder, dtype: str | None = None) -> "Op":
        return cls.scalar(builder, 0, dtype)

    @classmethod
    def one(cls, builder: Builder, dtype: str | None = None) -> "Op":
        return cls.scalar(builder, 1, dtype)

    @classmethod
    def iota(cls, builder: Builder, shape: Shape, iota_dimension: int) -> "Op":
        line = Op(builder, lambda: torch.arange(shape.sizes[iota_dimension]))
        return line.cast(shape.dtype).broadcast_in_dim(shape.sizes, [iota_dimension])

    to_torch_type = staticmethod(DTYPES.__getitem__)
    from_torch_type = staticmethod(NAMES.__getitem__)


def _method(function: Callable[..., Any]) -> Callable[..., Op]:
    return lambda self, *others: self._then(function, *others)


_OPERATORS = "add sub mul matmul pow neg and or xor eq ne le lt ge gt lshift rshift"
_FUNCTIONS = (
    "acos asin atan atan2 ceil conj cos cosh erf erfc exp expm1 floor imag log log1p ones_like "
    "real rsqrt sin sinh sqrt tan tanh zeros_like"
)
_UNBUILT = (
    "clz conv_general conv_general_dilated conv_with_general_dimensions dynamic_reshape gather "
    "max_pool scatter select_and_scatter select_and_scatter_with_general_padding "
    "set_dimension_size sort triangualr_solve"
)
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": getattr(operator, f"__{name}__") for name in _OPERATORS.split()},
    **{name: getattr(torch, name) for name in _FUNCTIONS.split()},
    "__truediv__": arrays.divide,
    "__mod__": torch.fmod,
    "__not__": torch.bitwise_not,
    "__invert__": torch.bitwise_not,
    "erfinf": torch.erfinv,
    "max": torch.maximum,
    "min": torch.minimum,
}
for _name, _function in _ELEMENTWISE.items():
    setattr(Op, _name, _method(_function))
for _name in _UNBUILT.split():
    setattr(Op, _name, _unbuilt.refusing(f"Op.{_name}", "use PyTorch's op on the tensors"))
