"""Prints docs/patches.md from the patches' own docstrings."""

import itertools

from torch_pjrt.patches.registry import PATCHES

INTRODUCTION = """\
# Patches

Where PyTorch or a library offers no hook, `src/torch_pjrt/patches` changes it as it is imported. A
patch is a generator of edits, which are made together or not at all. One that does not fit its
target's version costs a warning, and [the doctor](debugging.md#the-doctor) lists it.
`tests/patches` runs a scenario for each, which must fail once the patch is lifted.

`python tools/list_patches.py > docs/patches.md` writes this page.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for file, patches in itertools.groupby(PATCHES, lambda each: each.editor.__module__):
        lines += [f"## {file.rpartition('.')[2]}.py\n", "| Patch | Changes | Why |\n|---|---|---|"]
        for editor, (first, *others) in itertools.groupby(patches, lambda each: each.editor):
            target = f"`{first.target}`" + (f" and {len(others)} more" if others else "")
            reason = " ".join((editor.__doc__ or "").split())
            lines.append(f"| `{first.name}` | {target} | {reason} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
