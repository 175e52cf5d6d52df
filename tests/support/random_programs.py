"""Random programs of views and writes, as data, so that they can run anywhere.

A step is `(name, operands, arguments)`. Operands are positions in a list of tensors, to which a
step that makes a tensor appends it. Every step is exact, so results must agree bit for bit.
"""

import random

import torch

SAFE_FOR_ARITHMETIC = [torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8]
REINTERPRETED = [*SAFE_FOR_ARITHMETIC, torch.int16, torch.float16, torch.bfloat16, torch.complex64]


def _subtract_into(t, other):
    if torch.compiler.is_compiling() and not t.is_contiguous():  # Which Dynamo cannot trace.
        return t.copy_(other - 1)
    return torch.sub(other, 1, out=t)


MAKERS = {
    "slice": lambda t, dim, start, stop, step: t[
        (slice(None),) * dim + (slice(start, stop, step),)
    ],
    "select": lambda t, dim, index: t.select(dim, index),
    "permute": lambda t, order: t.permute(order),
    "reshape": lambda t, shape: t.reshape(shape),
    "unsqueeze": lambda t, dim: t.unsqueeze(dim),
    "expand": lambda t: t.expand(2, *t.shape),
    "diagonal": lambda t, offset: t.diagonal(offset),
    "unfold": lambda t, dim, size, step: t.unfold(dim, size, step),
    "as_strided": lambda t, shape, strides, offset: t.as_strided(shape, strides, offset),
    "view_dtype": lambda t, dtype: t.view(dtype),
    "clone": lambda t: t.clone(),
    "contiguous": lambda t: t.contiguous(),
    "double": lambda t: t + t,
}
WRITERS = {
    "fill": lambda t, value: t.fill_(value),
    "add_scalar": lambda t, value: t.add_(value),
    "negate": lambda t: t.neg_(),
    "copy": lambda t, other: t.copy_(other),
    "add": lambda t, other: t.add_(other),
    "subtract_into": _subtract_into,
}


def apply(step, tensors):
    name, operands, arguments = step
    result = (MAKERS | WRITERS)[name](*(tensors[i] for i in operands), *arguments)
    if name in MAKERS:
        tensors.append(result)


def _overlaps_itself(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes())
    return places.as_strided(tensor.shape, tensor.stride()).unique().numel() != tensor.numel()


class Generator:
    """Chooses steps by running them on the CPU. With `raw`, floats may hold any bits at all."""

    def __init__(self, seed, raw):
        self.random, self.raw = random.Random(seed), raw
        dtypes = self.random.choices(SAFE_FOR_ARITHMETIC, k=2)
        source = torch.Generator().manual_seed(seed)
        self.tensors = [
            torch.randint(100, self._shape(), generator=source).to(dtypes[i % 2]) for i in range(4)
        ]

    def _shape(self):
        return [self.random.choice([1, 2, 3, 4, 4, 6, 8]) for _ in range(self.random.randint(1, 3))]

    def next_step(self):
        """Applies a random step to `self.tensors`, and returns it."""
        while True:
            live = [i for i, tensor in enumerate(self.tensors) if tensor is not None]
            target = self.random.choice(live + live[-3:])
            choose = self._choose_write if self.random.random() < 0.45 else self._choose_maker
            if step := choose(target, live):
                try:
                    apply(step, self.tensors)
                    return step
                except (RuntimeError, IndexError):
                    continue

    def _computes_exactly(self, tensor):
        return not (self.raw and (tensor.is_floating_point() or tensor.is_complex()))

    def _choose_maker(self, target, live):
        t, pick = self.tensors[target], self.random
        dim = pick.randrange(max(t.dim(), 1))
        size = t.size(dim) if t.dim() else 1
        start = pick.randrange(size + 1)
        like = self.tensors[pick.choice(live)]
        options = [
            *[("slice", dim, start // 2, pick.randint(start, size), pick.choice([1, 1, 2, 3]))] * 3,
            ("select", dim, start // 2),
            ("permute", pick.sample(range(t.dim()), t.dim())),
            ("reshape", pick.choice([(-1,), (2, -1), (-1, 4), tuple(like.shape)])),
            ("unsqueeze", dim),
            ("diagonal", pick.randint(-1, 1)),
            ("unfold", dim, pick.randint(1, 3), pick.randint(1, 3)),
            ("clone",),
            ("contiguous",),
            ("as_strided", (2, 3), (pick.randint(0, 7), pick.randint(0, 4)), pick.randint(0, 5)),
        ]
        if t.numel() < 100:
            options.append(("expand",))
        if self.raw:
            options += [("view_dtype", pick.choice(REINTERPRETED))] * 4
        if self._computes_exactly(t):
            options.append(("double",))
        name, *arguments = pick.choice(options)
        return name, [target], arguments

    def _choose_write(self, target, live):
        t = self.tensors[target]
        if t.numel() and _overlaps_itself(t):
            return None
        options = [("fill", [target], [self.random.randrange(100)])]
        if self._computes_exactly(t):
            options += [
                ("add_scalar", [target], [self.random.randrange(9)]),
                ("negate", [target], []),
            ]
        for i in live:
            other = self.tensors[i]
            apart = other.untyped_storage().data_ptr() != t.untyped_storage().data_ptr()
            if apart and other.dtype == t.dtype and other.shape in (t.shape, t.shape[1:], ()):
                options.append(("copy", [target, i], []))
                if self._computes_exactly(t):
                    name = "subtract_into" if other.shape == t.shape else "add"
                    options += [("add", [target, i], []), (name, [target, i], [])]
        return self.random.choice(options)
