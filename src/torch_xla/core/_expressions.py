"""The graphs that `xla_builder` builds, whose nodes are functions of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

DTYPES = {
    "pred": torch.bool,
    "bf16": torch.bfloat16,
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"c{bits}": getattr(torch, f"complex{bits}") for bits in (64, 128)},
    **{f"s{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

#: Has an attribute for each name, such as `F32`.
Type = type("Type", (), {name.upper(): name for name in DTYPES})


class Shape:
    """An array's is a dict of its "type" and "sizes", and a tuple's is a tuple of those."""

    def __init__(self, shape: Any) -> None:
        self.shape = shape

    @classmethod
    def create(cls, dtype: str, sizes: Sequence[int], dynamic_dimensions: Any = None) -> "Shape":
        if dtype not in DTYPES or any(dynamic_dimensions or ()):
            raise ValueError(f"expected fixed sizes, and a type in {list(DTYPES)}, got {dtype!r}")
        return cls({"type": dtype, "sizes": tuple(sizes)})

    @classmethod
    def of(cls, value: Any) -> "Shape":
        if isinstance(value, tuple | list):
            return cls(tuple(cls.of(each).shape for each in value))
        return cls.create(NAMES[value.dtype], value.shape)

    def is_tuple(self) -> bool:
        return isinstance(self.shape, tuple | list)

    def tuple_size(self) -> int:
        return len(self.shape)

    def tuple_shape(self, index: int) -> "Shape":
        return Shape(self.shape[index])

    def is_dynamic(self) -> bool:
        return False

    def as_scalar(self) -> "Shape":
        return Shape.create(self.dtype, ())

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.shape["sizes"])

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def dtype(self) -> str:
        return str(self.shape["type"])

    def example(self) -> Any:
        if self.is_tuple():
            return tuple(Shape(each).example() for each in self.shape)
        return torch.empty(self.sizes, dtype=DTYPES[self.dtype], device="meta")


class Builder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.parameters: dict[int, Node] = {}
        #: In the order that they were made, which is one in which they can run.
        self.nodes: list[Node] = []


class Node:
    def __init__(
        self,
        builder: Builder,
        function: Callable[..., Any] | None,
        operands: Sequence["Node"] = (),
        example: Any = None,
    ) -> None:
        """A parameter has no function. `example` is a meta tensor, or a tuple of them."""
        self._builder, self._function, self._operands = builder, function, operands
        if example is None and function is not None:
            with torch.device("meta"):
                example = function(*(operand._example for operand in operands))
        self._example: Any = example
        builder.nodes.append(self)

    def builder(self) -> Builder:
        return self._builder

    def shape(self) -> Shape:
        return Shape.of(self._example)

    def build(self, name: str) -> "Computation":
        return Computation(self)


class Computation:
    def __init__(self, root: Node) -> None:
        self._root, builder = root, root.builder()
        self._parameters = [node for _, node in sorted(builder.parameters.items())]
        self._nodes = [node for node in builder.nodes if node._function is not None]

    @property
    def example(self) -> Any:
        return self._root._example

    def examples_of_parameters(self) -> list[Any]:
        return [parameter._example for parameter in self._parameters]

    def __call__(self, *arguments: Any) -> Any:
        """One of scalars also takes arrays, and is then applied to each element."""
        values = {id(node): x for node, x in zip(self._parameters, arguments, strict=True)}
        with torch.device(next((leaf.device for leaf in tree_leaves(arguments)), "xla")):
            for node in self._nodes:
                assert node._function is not None
                values[id(node)] = node._function(*(values[id(each)] for each in node._operands))
        return values[id(self._root)]
