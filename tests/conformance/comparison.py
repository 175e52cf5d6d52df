"""Runs a call on the CPU and on the device, and compares all that can be seen of the results."""

import contextlib
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_pjrt

# Relative to each element, and to the largest of its tensor, since sums cancel in another order.
TOLERANCES = {
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (3e-2, 3e-2),
    torch.float32: (1e-4, 1e-5),
    torch.float64: (1e-7, 1e-9),
}


def moved(tree, device):
    """Copies whole storages, so that strides, offsets and aliases stay as they are."""
    storages, tensors = {}, {}

    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
            storages[storage._cdata] = whole.to(device, copy=True).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        view.set_(storages[storage._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        view = view.conj() if tensor.is_conj() else view
        return view.requires_grad_(tensor.requires_grad)

    def move(leaf):
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
            if id(leaf) not in tensors:
                tensors[id(leaf)] = copy(leaf)
            return tensors[id(leaf)]
        return device if isinstance(leaf, str | torch.device) and str(leaf) == "cpu" else leaf

    return tree_map(move, tree, is_leaf=lambda each: isinstance(each, torch.Size))


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(results, inputs):
    outputs = [each for each in tensors_in(results) if each.requires_grad]
    inputs = [each for each in tensors_in(inputs) if each.requires_grad]
    if not outputs or not inputs:
        return []
    source = torch.Generator().manual_seed(1)
    weights = [torch.randn(y.shape, generator=source, dtype=y.dtype).to(y.device) for y in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def _strides(tensor):
    sizes = tensor.shape if tensor.numel() else ()
    return [stride for size, stride in zip(sizes, tensor.stride(), strict=False) if size > 1]


def _compare(actual, expected, values, strides):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected or (actual != actual and expected != expected), (actual, expected)
        return
    kinds = [(x.dtype, x.shape, _strides(x) if strides else None) for x in (actual, expected)]
    assert kinds[0] == kinds[1], f"got {kinds[0]}, expected {kinds[1]}"
    actual, expected = actual.detach().cpu(), expected.detach()
    if values:
        relative, of_largest = TOLERANCES.get(expected.dtype.to_real(), (0, 0))
        sizes = expected.abs().nan_to_num(0, 0, 0) if relative and expected.numel() else None
        absolute = of_largest * (1 if sizes is None else max(1, sizes.max().item()))
        torch.testing.assert_close(actual, expected, rtol=relative, atol=absolute, equal_nan=True)


class Comparisons:
    """Collects calls, so that the device computes many in one program."""

    def __init__(self):
        self._pending = []
        self.count = 0

    def add(self, label, call, on_cpu, on_device, values=True, strides=True):
        """A call that the CPU refuses is left out. One that draws has only its shapes compared."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                expected = call(on_cpu)
            except Exception:
                return None
            torch.xla.manual_seed(42)  # As PyTorch's own wrappers of random ops do.
            state = torch.xla.get_rng_state()
            with labelled(label):
                actual = call(on_device)
        is_random = not torch.equal(state, torch.xla.get_rng_state())
        self._pending.append((label, actual, expected, values and not is_random, strides))
        self.count += 1
        return actual, expected, is_random

    def check(self, at_least=0):
        if len(self._pending) < at_least:
            return
        pending, self._pending = self._pending, []
        torch_pjrt.sync(wait=True)
        for label, actual, expected, values, strides in pending:
            with labelled(label):
                for pair in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
                    _compare(*pair, values, strides)


@contextlib.contextmanager
def labelled(label):
    try:
        yield
    except Exception as error:
        error.add_note(label)
        raise
