"""A seeded minute of the fuzzer, and proof that it can fail."""

import sys

import pytest
from support import ROOT, run_command

from fuzz.judge import judge
from fuzz.program import Program
from fuzz.shrinker import shrink

PROGRAM = Program(
    (
        "t0 = torch.randn(4, 5, generator=rng(0)).to(device)",
        "t1 = t0.exp()",
        "t2 = t0.flip(0)",
        "t3 = t1.sum(1)",
    ),
    ("t2", "t3"),
)


def test_random_programs_give_the_cpus_values():
    command = [sys.executable, "-m", "fuzz", "--seed", 0, "--programs", 400]
    assert (
        "400 programs, 0 failed" in run_command(command, {"PYTHONPATH": str(ROOT / "tests")}).stdout
    )


@pytest.mark.parametrize(("output", "factor"), [("t2", 1 + 2**-23), ("t3", 1 + 1e-4)])
def test_the_judge_tells_error_from_rounding(output, factor):
    def run(program):
        return {name: x * factor if name == output else x for name, x in program.run("cpu").items()}

    assert judge(PROGRAM) is None
    assert judge(PROGRAM, run).output == output


def test_a_failure_shrinks_to_the_steps_that_cause_it():
    small = shrink(PROGRAM, lambda program: ".sum(" in str(program))
    assert small.steps == (PROGRAM.steps[0], "t3 = t0.sum(1)")
