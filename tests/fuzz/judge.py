"""Tells rounding from error.

The program runs on the CPU as written, with denormals flushed, and many times under
`RandomRounding`. Where all those runs agree on an integer, a boolean, NaN or an infinity, the
device must give it. Where they give finite values that are close together, the device must be
within a few times their spread, and so exact if there is no spread. Any other element depends on
rounding too much to be judged.
"""

import itertools
from dataclasses import dataclass

import torch

from fuzz.rounding import RandomRounding, flushing_denormals

#: The most runs for one program. Only a failure needs them all, as each run can only allow more.
RUNS = 160
#: How far beyond the runs' values the device may be, in multiples of their spread.
MARGIN = 2


class Envelope:
    """The values that the elements of one output have had."""

    def __init__(self, expected):
        self.expected = expected
        self.low = self.high = expected.double()
        self.unstable = torch.zeros(expected.shape, dtype=torch.bool)

    def _equals(self, values):
        return (values == self.expected) | (values.isnan() & self.expected.isnan())

    def add(self, values):
        differs = ~self._equals(values)
        if values.is_floating_point():
            self.low, self.high = self.low.minimum(values), self.high.maximum(values)
            # Runs that differ by half have lost every digit, and their spread bounds nothing.
            differs &= ~(self.high - self.low < self.high.abs().maximum(self.low.abs()) / 2)
        self.unstable |= differs

    def rejects(self, actual):
        allowed = self.unstable | self._equals(actual)
        if actual.is_floating_point():
            slack = (self.high - self.low) * MARGIN
            allowed |= (self.low - slack <= actual.double()) & (
                actual.double() <= self.high + slack
            )
        return ~allowed


@dataclass(frozen=True)
class Mismatch:
    """`output` is None if the device raised."""

    output: str | None
    description: str


def _envelopes(program):
    """Yields the outputs' envelopes, before the first run with random rounding and after each."""
    envelopes = {name: Envelope(value) for name, value in program.run("cpu").items()}
    yield envelopes
    # Under a mode, autograd takes other formulas, whose denormals are not the plain program's.
    for device in itertools.chain([flushing_denormals(True)], map(RandomRounding, range(RUNS))):
        with device:
            outputs = program.run("cpu")
        for name, values in outputs.items():
            envelopes[name].add(values)
        yield envelopes


def _describe(name, envelope, actual):
    wrong = envelope.rejects(actual)
    return (
        f"{name} ({actual.dtype}) is wrong in {int(wrong.sum())} of {wrong.numel()} elements, "
        f"at {wrong.nonzero()[:4].tolist()}\n"
        f"  cpu:    {envelope.expected[wrong][:4].tolist()}\n"
        f"  device: {actual[wrong][:4].tolist()}"
    )


def run_on_device(program):
    return program.run("xla")


def judge(program, run=run_on_device):
    """Returns a `Mismatch` or None. Raises if the CPU refuses the program."""
    runs = _envelopes(program)
    envelopes = next(runs)
    try:
        actual = run(program)
    except Exception as error:
        return Mismatch(None, f"the device raised {type(error).__name__}: {str(error)[:400]}")
    for name, envelope in envelopes.items():
        types = [(x.dtype, tuple(x.shape)) for x in (actual[name], envelope.expected)]
        if types[0] != types[1]:
            return Mismatch(name, f"{name} is {types[0]}, and on the CPU {types[1]}")
    suspects = list(actual)
    while suspects := [name for name in suspects if envelopes[name].rejects(actual[name]).any()]:
        if next(runs, None) is None:
            name = suspects[0]
            return Mismatch(name, _describe(name, envelopes[name], actual[name]))
    return None


def constrained_share(program):
    """The share of an output's elements that the judge can reject, averaged over the outputs."""
    *_, envelopes = _envelopes(program)
    shares = [1 - float(envelope.unstable.double().mean()) for envelope in envelopes.values()]
    return sum(shares) / len(shares)
