"""Makes a program from a seed. Each step is tried on the CPU, and dropped if that refuses it."""

import math
import random
from functools import cached_property

import torch

from fuzz import table
from fuzz.program import Program, defined_by, names_in, namespace

#: What PyTorch raises for operands that an op does not take.
REFUSALS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)

ORDINARY_NUMBERS = [0, 1, -1, 2, 3, 0.0, 1.0, 0.5, 0.3, -0.7, 0.1, 41.0, 1e-3]
EXTREME_NUMBERS = [-0.0, 95.0, -110.0, 1e10, 1e20, -1e25, 1e-20, 1e-30, 3e38]
NOT_FINITE = [math.nan, math.inf, -math.inf]
SCALES = [30.0, 1e4, 1e10, 1e20, 1e30, 1e-10, 1e-22, 1e-30]
#: Shapes that reach the tuned reductions, the blocked matmul, Winograd and grouped convolutions.
LARGE_SHAPES = [(130, 128), (17000,), (4, 70, 64), (1, 32, 10, 10), (4, 32, 6, 6)]
MOST_ELEMENTS = 40_000

#: The fields of `Operands` that are one of a few values.
CHOICES = {
    "flag": [False, True],
    "small": [1, 2, 3],
    "offset": [-2, -1, 0, 1, 2],
    "stride": [1, 1, 2],
    "padding": [0, 1],
    "dilation": [1, 1, 2, 3],
    "exponent": [2, 2, 3, -1, -2, 0.5, -0.5, 1.7, 0, 1],
    "operator": "+-*/",
    "other_operator": "+-*/",
    "comparison": ["<", "<=", "==", "!=", ">=", ">"],
}


def generate(seed):
    return Generator(seed).program()


def _overlaps_itself(tensor):
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _broadcasts_to(tensor, shape):
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.variables = namespace("cpu")
        self.steps = []
        # NaN soon spreads to every element and hides all else, so many programs start with none.
        self.extremes = self.random.choice([0, 0.1, 0.3, 0.6])
        self.differentiates = self.random.random() < 0.35
        # Each program favours a few families, which makes long runs of related ops common.
        self.weights = [share * self.random.choice([0.3, 1, 4]) for _, share in table.FAMILIES]

    def switch_executor(self):
        """Most programs are compiled whole. "alternate" changes executor every few ops."""
        if self.random.random() < 0.3:
            name = self.random.choice(("alternate", "alternate", "interpret"))
            self.steps.append(f'set_executor("{name}")')

    def program(self):
        pick = self.random
        self.switch_executor()
        self.upload(self._shape())
        reads = []
        # Most programs are short, since compiling takes time for each fused kernel and output.
        for _ in range(min(3 + int(pick.expovariate(1 / 3.5)), 29)):
            (family, _), *_ = pick.choices(table.FAMILIES, self.weights)
            self.draw(table.GRADIENTS if self.differentiates and pick.random() < 0.08 else family)
            if pick.random() < 0.008:
                self.steps.append("sync()")
                self.switch_executor()
            elif pick.random() < 0.008:
                # A read's result is on the CPU, so it must not become an operand.
                reads.append(f"t{len(self.steps)}")
                self.steps.append(f'{reads[-1]} = {self.operand()}.to("cpu", copy=True)')
        if self.differentiates:
            self.draw(table.GRADIENTS)
        survival = pick.choice([0, 0, 0, 0.2])
        survivors = [name for name in self.tensors() if pick.random() < survival]
        outputs = dict.fromkeys([*reads, *survivors, *self._unread()[-2:]])
        return Program(tuple(self.steps), tuple(outputs))

    def tensors(self):
        names = filter(None, map(defined_by, self.steps))
        return {name: self.variables[name] for name in names if name in self.variables}

    def _unread(self):
        """The tensors whose last value no step reads."""
        last = {name: step for step in self.steps for name in names_in(step)}
        return [name for name in self.tensors() if names_in(last[name])[0] == name]

    def operand(self, suits=lambda tensor: True):
        """Mostly a recent tensor, so that steps form chains. Raises IndexError if none suits."""
        names = [name for name, tensor in self.tensors().items() if suits(tensor)]
        return names[-1] if self.random.random() < 0.88 else self.random.choice(names)

    def draw(self, family):
        """Adds a step of the family, after those that make its operands, and returns its name."""
        for _ in range(6):
            count = len(self.steps)
            try:
                source = self.random.choice(family).format_map(Operands(self))
                if family is not table.WRITES:
                    return self.assign(source)
                exec(source, self.variables)
                self.steps.append(source)
                break
            except REFUSALS:
                for step in self.steps[count:]:
                    del self.variables[defined_by(step)]
                del self.steps[count:]
        return None

    def assign(self, expression):
        tensor = eval(expression, self.variables)
        if not 0 < tensor.numel() <= MOST_ELEMENTS:
            raise ValueError(f"{expression} has {tensor.numel()} elements")
        name = f"t{len(self.steps)}"
        self.variables[name] = tensor
        self.steps.append(f"{name} = {expression}")
        return name

    def _shape(self):
        pick = self.random
        if pick.random() < 0.02:
            return pick.choice(LARGE_SHAPES)
        shape = pick.choices([1, 2, 3, 4, 4, 5, 8], k=pick.choice([1, 1, 2, 2, 2, 3, 4]))
        if len(shape) < 4 and pick.random() < 0.25:
            shape[pick.choice([0, -1, -1])] = pick.randint(17, pick.choice([40, 300]))
        return tuple(shape)

    def number(self):
        extreme = self.random.random() < self.extremes
        return self.random.choice(EXTREME_NUMBERS + NOT_FINITE if extreme else ORDINARY_NUMBERS)

    def sample(self, function, *arguments):
        """The source of a call to one of torch's random functions."""
        seed = self.random.randrange(100)
        return f"torch.{function}({', '.join(map(str, arguments))}, generator=rng({seed}))"

    def upload(self, shape, dtype=torch.float32):
        """Adds a tensor whose values the compiler cannot see."""
        pick = self.random
        normal = self.sample("randn", shape)
        if not dtype.is_floating_point:
            data = self.sample("randint", -4, 9, shape)
        elif pick.random() >= self.extremes:
            whole = f"({normal} * 3).round()"
            data = pick.choice([normal, normal, normal, self.sample("rand", shape), whole])
        elif pick.random() < 0.55:
            data = f"({normal} * {pick.choice(SCALES):g})"
        else:
            pool = [0.0, 1.0, *EXTREME_NUMBERS, *NOT_FINITE]
            values = pick.sample(pool, pick.randint(1, 4))
            data = f"torch.tensor({values})[{self.sample('randint', len(values), shape)}]"
            if pick.random() < 0.6:
                data = f"{data}.where({self.sample('rand', shape)} < 0.2, {normal})"
        cast = "" if dtype == torch.float32 else f".to({dtype})"
        is_leaf = self.differentiates and dtype.is_floating_point and pick.random() < 0.8
        return self.assign(f"{data}{cast}.to(device){'.requires_grad_()' * is_leaf}")


class Operands:
    """The fields of one entry in the table. Each is drawn when first used, to suit `x`."""

    def __init__(self, generator):
        self.generator, self.random = generator, generator.random
        self.x = generator.operand()
        self.tensor = generator.variables[self.x]
        self.shape = tuple(self.tensor.shape)
        self.dim, self.other_dim = (self.random.randrange(len(self.shape) or 1) for _ in range(2))
        self.size = self.shape[self.dim] if self.shape else 1
        self.position = self.random.randrange(self.size)
        self.number, self.other_number = generator.number(), generator.number()
        self._shift = self.random.choice([1, 1, 2])
        self._features = self.random.choice([1, 3, 4, 8, 32])

    def __getitem__(self, field):
        if field in CHOICES and field not in vars(self):
            setattr(self, field, self.random.choice(CHOICES[field]))
        return getattr(self, field)

    def _along_dim(self, index):
        return ":, " * self.dim + index

    def _upload(self, *shape):
        return self.generator.upload(shape, self.tensor.dtype)

    def _upload_indices(self, count, shape):
        return self.generator.assign(f"{self.generator.sample('randint', count, shape)}.to(device)")

    def _existing(self, suits):
        """Half of the time, a tensor other than `x` that suits, if there is one."""
        tensors = self.generator.tensors()
        names = [name for name in tensors if name != self.x and suits(tensors[name])]
        return self.random.choice(names) if names and self.random.random() < 0.5 else None

    @property
    def target(self):
        """`x`, if a write to it has a defined result."""
        if _overlaps_itself(self.tensor):
            raise ValueError(f"{self.x} overlaps itself")
        return self.x

    @property
    def head(self):
        return self._along_dim(f":-{self._shift}")

    @property
    def tail(self):
        return self._along_dim(f"{self._shift}:")

    @cached_property
    def part(self):
        stop = self.random.randint(self.position + 1, self.size)
        return self._along_dim(f"{self.position // 2}:{stop}:{self['stride']}")

    @cached_property
    def order(self):
        return self.random.sample(range(len(self.shape)), len(self.shape))

    @cached_property
    def new_shape(self):
        return self.random.choice([(2, -1), (-1, 4), (-1, 1), (1, -1), self.shape[::-1]])

    @cached_property
    def like(self):
        """A tensor of x's shape."""
        return self._existing(lambda t: t.shape == self.shape) or self._upload(*self.shape)

    @cached_property
    def y(self):
        """A tensor that broadcasts to x's shape."""
        if self.random.random() < 0.2:
            return self.generator.assign(self.random.choice(table.CONSTANTS).format_map(self))
        shape = [size if self.random.random() < 0.8 else 1 for size in self.shape]
        return self._existing(lambda t: _broadcasts_to(t, self.shape)) or self._upload(*shape)

    @cached_property
    def source(self):
        """What to write into `x`: a tensor of its shape that shares no memory with it."""
        other = self.generator.variables[self.like]
        if other.is_floating_point() and not self.tensor.is_floating_point():
            raise TypeError(f"{self.like} may be out of an integer's range")
        shares = other.untyped_storage().data_ptr() == self.tensor.untyped_storage().data_ptr()
        return self.like + ".clone()" * shares

    @cached_property
    def mask(self):
        if name := self._existing(lambda t: t.dtype == torch.bool and t.shape == self.shape):
            return name
        uploaded = f"({self.generator.sample('rand', self.shape)} < 0.5).to(device)"
        computed = f"{self.x} {self['comparison']} {self.other_number}"
        return self.generator.assign(self.random.choice([uploaded, computed]))

    @property
    def integers(self):
        return f"{self.x}.nan_to_num().clamp(-99, 99).long()"

    @cached_property
    def index(self):
        """Positions along `dim`, as many as there are, but with repeats."""
        return self._upload_indices(self.size, (self.size,))

    @cached_property
    def row_index(self):
        return self._upload_indices(self.shape[0], self.shape[:1])

    @cached_property
    def indices(self):
        return self._upload_indices(self.size, self.shape)

    @cached_property
    def permutation(self):
        data = self.generator.sample("randperm", self.shape[0])
        return self.generator.assign(f"{data}.to(device)")

    @cached_property
    def row(self):
        return self._upload(self.shape[-1])

    @cached_property
    def matrix(self):
        return self._upload(self.shape[-1], self._features)

    @cached_property
    def bias(self):
        return self._upload(self._features)

    @property
    def image(self):
        """`x` with four axes."""
        return self.x + "[None]" * (4 - len(self.shape))

    @property
    def pooled_image(self):
        """The CPU's gradient of a window that is all padding is written out of bounds."""
        may_miss = self["padding"] > 0 and self["dilation"] > 1
        return self.image + ".detach()" * may_miss

    @property
    def bounded_image(self):
        """Where NaN shows in the CPU's attention depends on the sizes of its vectors and blocks."""
        return f"{self.image}.tanh().nan_to_num()"

    @property
    def channels(self):
        return (1, 1, 1, *self.shape)[-3]

    @cached_property
    def filters(self):
        side = self.random.choice([1, 2, 3, 3])
        return self._upload(self._features, self.channels, side, side)

    @cached_property
    def depthwise_filters(self):
        return self._upload(self.channels, 1, *self.random.choices([1, 2, 3, 5], k=2))

    @cached_property
    def queries(self):
        batch, heads, _, features = (1, 1, 1, *self.shape)[-4:]
        name = self._upload(batch, heads, self.random.choice([1, 1, 3, 5]), features)
        return f"{name}.nan_to_num().clamp(-30, 30)"

    @cached_property
    def state(self):
        return self._upload(1, (1, *self.shape)[-2], 3)

    @cached_property
    def gru_weights(self):
        return ", ".join(self._upload(9, width) for width in (self.shape[-1], 3))

    @cached_property
    def result(self):
        return self.generator.operand(lambda t: t.grad_fn is not None)

    @cached_property
    def leaf(self):
        tensors = self.generator.tensors()
        return self.random.choice([n for n, t in tensors.items() if t.is_leaf and t.requires_grad])

    @cached_property
    def cotangent(self):
        if self.random.random() < 0.4:
            return f"torch.ones_like({self.result})"
        result = self.generator.variables[self.result]
        return self.generator.upload(tuple(result.shape), result.dtype)
