"""Makes a failing program as short as it will go and still fail."""

import re

from fuzz.generator import REFUSALS
from fuzz.program import Program, defined_by, names_in


def _without(program, positions):
    """Drops those steps, and every step and output that then lacks a tensor."""
    steps, defined = [], set()
    for i, step in enumerate(program.steps):
        if i not in positions and set(names_in(step)) <= defined | {defined_by(step)}:
            steps.append(step)
            defined.add(defined_by(step))
    return Program(tuple(steps), tuple(name for name in program.outputs if name in defined))


def _pruned(program):
    """Drops the tensors that no output, write or other step needs."""
    needed, unused = set(program.outputs), set()
    for i, step in reversed(list(enumerate(program.steps))):
        if defined_by(step) in needed | {None}:
            needed.update(names_in(step))
        else:
            unused.add(i)
    return _without(program, unused)


def _bypassed(program, position, operand):
    """Drops a step, and gives its readers one of its operands instead."""
    pattern = re.compile(rf"\b{defined_by(program.steps[position])}\b")
    steps = (pattern.sub(operand, step) for i, step in enumerate(program.steps) if i != position)
    outputs = (pattern.sub(operand, name) for name in program.outputs)
    return Program(tuple(steps), tuple(dict.fromkeys(outputs)))


def _candidates(program, position):
    """Programs without the step at that position."""
    step = program.steps[position]
    yield _without(program, {position})
    if defined_by(step):
        for operand in names_in(step)[1:]:
            yield _bypassed(program, position, operand)


def shrink(program, fails):
    """`fails(program)` may raise for a program that the CPU refuses."""
    tried = {program}

    def adopt(candidates):
        nonlocal program
        for candidate in map(_pruned, candidates):
            if candidate in tried or not candidate.outputs:
                continue
            tried.add(candidate)
            try:
                if fails(candidate):
                    program = candidate
                    return
            except REFUSALS:
                continue

    previous = None
    while program != previous:
        previous = program
        adopt(Program(program.steps, (name,)) for name in program.outputs)
        for name in program.outputs:
            adopt([Program(program.steps, tuple(n for n in program.outputs if n != name))])
        for position in reversed(range(len(program.steps))):
            if position < len(program.steps):
                adopt(_candidates(program, position))
    return program
