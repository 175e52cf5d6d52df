"""Which cases run, and what is expected of those that `known.py` lists."""

import os
import random

import pytest
from support import SEED, fallbacks

from torch_pjrt import settings

# Without it, a seeded share of the cases, and a fixed few of each one's samples.
FULL = settings.flag("TORCH_PJRT_TEST_FULL", default=False)
MOST_SAMPLES = int(os.environ.get("TORCH_PJRT_TEST_SAMPLES", "0" if FULL else "3"))


def share(cases, fraction):
    return [
        case for case in cases if FULL or random.Random(f"{SEED} {case.id}").random() < fraction
    ]


def some(samples):
    samples = list(enumerate(samples))
    if 0 < MOST_SAMPLES < len(samples):
        return sorted(random.Random("0").sample(samples, MOST_SAMPLES), key=lambda each: each[0])
    return samples


def listed(table, name, dtype=None):
    """The reason given for `name`, or for `name:dtype`."""
    keys = {name, f"{name}:{str(dtype).removeprefix('torch.')}"}
    return next((reason for reason, names in table.items() if keys & set(names.split())), None)


def case(name, wrong, *values, dtype=None, suffix=""):
    reason = listed(wrong, name, dtype)
    marks = [pytest.mark.xfail(reason=reason, strict=MOST_SAMPLES == 0)] if reason else []
    label = f"{name}:{str(dtype).removeprefix('torch.')}" if dtype else name
    return pytest.param(*values, id=label + suffix, marks=marks)


def check_fallbacks(table, name):
    if not listed(table, name):
        assert not fallbacks(), f"fell back: {fallbacks()}"
    elif MOST_SAMPLES == 0:
        assert fallbacks(), f"{name} no longer falls back"
