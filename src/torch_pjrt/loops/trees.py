"""`scan` over trees of tensors, in which a leaf may be None."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_pjrt.loops import bodies, scan
from torch_pjrt.loops.bodies import Tensors

Step = Callable[[Any, Any], tuple[Any, Any]]


class Tree:
    """The leaves that are not None, and how to put others in their places."""

    def __init__(self, tree: Any) -> None:
        leaves, structure = pytree.tree_flatten(tree)
        self.leaves = [leaf for leaf in leaves if leaf is not None]
        self.form = structure, [leaf is None for leaf in leaves]

    def filled(self, leaves: Tensors) -> Any:
        (structure, gaps), remaining = self.form, iter(leaves)
        return structure.unflatten([None if is_gap else next(remaining) for is_gap in gaps])


def scan_on_device(step: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    carries, rows, outputs = Tree(init), Tree(xs), Tree(None)
    count = len(carries.leaves)
    bodies.require_plain(carries.leaves + rows.leaves)

    def flat_step(values: Tensors) -> Tensors:
        nonlocal outputs
        after, outputs = map(
            Tree, step(carries.filled(values[:count]), rows.filled(values[count:]))
        )
        bodies.require(after.form == carries.form)
        return after.leaves + outputs.leaves

    results = scan.scan(flat_step, carries.leaves, rows.leaves)
    return carries.filled(results[:count]), outputs.filled(results[count:])


def scan_in_python(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    rows, outputs = Tree(xs), []
    for row in zip(*(leaf.unbind() for leaf in rows.leaves), strict=True):
        carry, output = step(carry, rows.filled(list(row)))
        outputs.append(Tree(output))
    columns = zip(*(output.leaves for output in outputs), strict=True)
    return carry, outputs[0].filled([torch.stack(column) for column in columns])
