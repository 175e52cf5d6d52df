"""Finds the tensors from outside a function that its results have a gradient to."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary


class Closure(TorchFunctionMode):
    """Inside, ops are given a detached proxy for each such tensor, at which gradients stop."""

    def __init__(self, arguments: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.originals: list[torch.Tensor] = []
        self.proxies: list[torch.Tensor] = []
        self._first_node = torch.autograd._get_sequence_nr()
        self._replacements = WeakIdKeyDictionary()
        self._own = WeakIdKeyDictionary(dict.fromkeys(arguments))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self.inside, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._own.update((each, None) for each in tree_leaves(result) if torch.is_tensor(each))
        return result

    def inside(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad or tensor in self._own or self._is_new(tensor.grad_fn):
            return tensor
        if tensor not in self._replacements:
            self._replacements[tensor] = proxy = tensor.detach().requires_grad_()
            self._own[proxy] = None
            self.originals.append(tensor)
            self.proxies.append(proxy)
        return self._replacements[tensor]  # type: ignore[no-any-return]

    def has_found_all(self, results: Sequence[torch.Tensor]) -> bool:
        """An autograd.Function takes its inputs past the mode."""
        nodes, seen = [result.grad_fn for result in results], set()
        while nodes:
            if (node := nodes.pop()) is None or node in seen:
                continue
            seen.add(node)
            leaf = getattr(node, "variable", None)
            if not (self._is_new(node) if leaf is None else leaf in self._own):
                return False
            nodes.extend(earlier for earlier, _ in node.next_functions)
        return True

    def _is_new(self, node: Any) -> bool:
        return node is not None and node._sequence_nr() >= self._first_node
