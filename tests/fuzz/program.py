"""A program: lines of Python over tensors named t0, t1, ..., which run on either device."""

import math
import re
from dataclasses import dataclass

import torch

import torch_pjrt
from torch_pjrt import _C

PRELUDE = """\
import torch, torch.nn.functional as F
from math import inf, nan
from torch_pjrt import sync
from torch_pjrt._C import set_executor
set_executor("compile")
device, rng = "xla", torch.Generator().manual_seed"""


def names_in(step):
    return list(dict.fromkeys(re.findall(r"\bt\d+\b", step)))


def defined_by(step):
    """The name that a step assigns, or None for a write or a sync."""
    match = re.match(r"(t\d+) = ", step)
    return match and match[1]


def namespace(device):
    """What PRELUDE defines, for any device."""
    return {
        "torch": torch,
        "F": torch.nn.functional,
        "inf": math.inf,
        "nan": math.nan,
        "sync": (lambda: None) if device == "cpu" else torch_pjrt.sync,
        "set_executor": (lambda _: None) if device == "cpu" else _C.set_executor,
        "device": device,
        "rng": torch.Generator().manual_seed,
    }


def _is_cut(step):
    return step == "sync()" or '.to("cpu"' in step


@dataclass(frozen=True)
class Program:
    """The outputs live to the end. Any other tensor dies at the first cut after its last use."""

    steps: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self):
        steps = (*self.steps, "sync()")
        last_use = {name: i for i, step in enumerate(steps) for name in names_in(step)}
        mortal = {name: i for name, i in last_use.items() if name not in self.outputs}
        lines = []
        for i, step in enumerate(steps):
            if _is_cut(step) and (dead := [name for name, last in mortal.items() if last < i]):
                lines.append(f"del {', '.join(dead)}")
                mortal = {name: last for name, last in mortal.items() if last >= i}
            lines.append(step)
        return "\n".join(lines)

    def run(self, device):
        """Returns the outputs by name, on the CPU."""
        variables = namespace(device)
        variables["set_executor"]("compile")
        try:
            exec(str(self), variables)
            return {name: variables[name].detach().cpu() for name in self.outputs}
        finally:
            # A traceback would keep the tensors alive, and so put them in the next program.
            variables.clear()
