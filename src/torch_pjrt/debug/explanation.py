"""Says in plain words why programs ended, why they were compiled, and what was not reused."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch_pjrt import _C


class Finding(NamedTuple):
    kind: Literal["cut", "compilation", "not donated", "fallback"]
    #: A whole sentence, which names the line too.
    message: str
    #: The line of yours that it is about; empty and zero if that is not known.
    file: str
    line: int


@dataclasses.dataclass
class Explanation:
    """Filled in when its block ends."""

    findings: list[Finding] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        lines = [_C.format_finding(finding.kind, finding.message) for finding in self.findings]
        return "".join(lines).rstrip() or "no program was launched"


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
        if not quiet:
            print(explanation, file=sys.stderr, flush=True)
