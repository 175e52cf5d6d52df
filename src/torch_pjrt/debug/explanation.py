"""Says in plain words why programs ended, why they were compiled, and what was not reused."""

import collections
import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch_pjrt import _C

_REMEDIES = {
    "interpreted": "none is needed. What repeats enough is compiled, and sooner with fewer shapes",
    "compiling": "compile less often, by keeping to a few shapes, or keep programs between runs "
    "with XLA_PERSISTENT_CACHE_PATH",
    "compiled": "none is needed: most of the time goes to compiled programs",
}


class Finding(NamedTuple):
    kind: Literal["cut", "compilation", "not donated", "fallback", "replicated", "gathered"]
    #: A whole sentence, which names the line too.
    message: str
    #: The line of yours that it is about; empty and zero if that is not known.
    file: str
    line: int


@dataclasses.dataclass
class Explanation:
    """Filled in when its block ends."""

    findings: list[Finding] = dataclasses.field(default_factory=list)
    #: The device's seconds in each phase: "interpreted", "compiling" and "compiled".
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The same for each "file:line", the costliest first.
    lines: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def summary(self) -> str:
        phases = ", ".join(f"{seconds:.3f} s {phase}" for phase, seconds in self.seconds.items())
        costliest = [f"  {seconds:.3f} s at {line}\n" for line, seconds in self.lines.items()]
        remedy = _REMEDIES[max(self.seconds, key=self.seconds.__getitem__)]
        return f"summary: {phases}\n{''.join(costliest[:3])}  remedy: {remedy}"

    def __str__(self) -> str:
        lines = [_C.format_finding(finding.kind, finding.message) for finding in self.findings]
        return "".join(lines) + self.summary if lines else "no program was launched"


@contextlib.contextmanager
def explain(quiet: bool = False) -> Iterator[Explanation]:
    """Explains the programs launched inside the block, on stderr unless `quiet`.

    It launches nothing itself, and waits at both ends for what has been launched.
    """
    _C.wait(False)
    explanation, listener = Explanation(), _C.FindingListener()
    try:
        yield explanation
    finally:
        try:
            if not isinstance(sys.exception(), KeyboardInterrupt):
                _C.wait(False)
        finally:
            explanation.findings = [Finding(*fields) for fields in listener.finish()]
            _add_costs(explanation, listener.finish_costs())
        if not quiet:
            print(explanation, file=sys.stderr, flush=True)


def _add_costs(explanation: Explanation, costs: dict[tuple[int, str, int], int]) -> None:
    explanation.seconds = dict.fromkeys(_REMEDIES, 0.0)
    lines: dict[str, float] = collections.defaultdict(float)
    for (phase, file, line), nanoseconds in costs.items():
        explanation.seconds[list(_REMEDIES)[phase]] += nanoseconds / 1e9
        if file:
            lines[f"{file}:{line}"] += nanoseconds / 1e9
    explanation.lines = dict(sorted(lines.items(), key=lambda each: -each[1]))
