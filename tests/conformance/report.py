"""Writes the coverage section of docs/operators.md. `make test-full` shows that it is true."""

from pathlib import Path

import known
import torch
from selection import listed
from test_op_db import entries

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
HEADING = "## Coverage\n"
DTYPES = (torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.float64)
TABLES = {
    "Not the CPU's result": known.WRONG,
    "Right, but by the CPU fallback": known.FALLS_BACK,
    "Other results for extreme values": known.OTHER_EDGES,
    "Other errors": known.OTHER_ERRORS,
    "Modules that use the CPU fallback": known.MODULES_THAT_FALL_BACK,
}


def summary(dtype):
    names = [case.values[0].full_name for case in entries(dtype)]
    right = [name for name in names if not listed(known.WRONG, name, dtype)]
    native = [name for name in right if not listed(known.FALLS_BACK, name)]
    shares = [f"{len(part)} ({len(part) / len(names):.1%})" for part in (right, native)]
    name = str(dtype).removeprefix("torch.")
    return f"| {name} | {len(names)} | {shares[0]} | {shares[1] if name == 'float32' else ''} |"


def page():
    lines = ["", "`make operators` writes this section.", ""]
    lines += [
        "| Dtype | Entries of `op_db` | Right | Right without the fallback |",
        "|---" * 4 + "|",
    ]
    lines += map(summary, DTYPES)
    for title, table in TABLES.items():
        lines += ["", f"### {title}", "", "| Reason | Entries |", "|---|---|"]
        for reason, names in table.items():
            lines.append(f"| {reason} | {', '.join(f'`{name}`' for name in names.split())} |")
    return PAGE.read_text().partition(HEADING)[0] + HEADING + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
