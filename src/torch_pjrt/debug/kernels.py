"""The kernels of a program that XLA has optimized for a GPU, read from its HLO text."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) \(.*\{\n((?: .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# Such as %fusion.2, or %fusion.2#1 for an element of a tuple.
_OPERAND = re.compile(r"(%[\w.-]+)(?:#(\d+))?")
# These launch nothing, or end what another instruction has started.
_FREE = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|after-all|.*-done"
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    #: The instruction, or the library's function, such as `fusion` or `__cublas$lt$matmul`.
    kind: str
    #: Of its operands and results, whole, even if it touches only a slice.
    bytes: int
    #: More than one in a loop. A loop whose length depends on the data counts once.
    launches: int


def _bytes_of_each(shape: str) -> list[int]:
    return [
        math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8
        for _, bits, sizes in _ARRAY.findall(shape)
    ]


def kernels_in(hlo: str) -> list[Kernel]:
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    def walk(computation: str, launches: int) -> Iterator[Kernel]:
        sizes: dict[str, list[int]] = {}
        for name, shape, opcode, operands, rest in _INSTRUCTION.findall(bodies[computation]):
            sizes[name] = _bytes_of_each(shape)
            if opcode in ("while", "call"):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                for inner in re.findall(r"(?:body|to_apply)=(%[\w.-]+)", rest):
                    yield from walk(inner, launches * (int(trips[1]) if trips else 1))
            elif not _FREE.fullmatch(opcode):
                target = re.search(r'custom_call_target="(.*?)"', rest)
                moved = sum(sizes[name])
                for operand, element in _OPERAND.findall(operands):
                    moved += sizes[operand][int(element)] if element else sum(sizes[operand])
                yield Kernel(name[1:], target[1] if target else opcode, moved, launches)

    return [kernel for is_entry, name, _ in found if is_entry for kernel in walk(name, 1)]
