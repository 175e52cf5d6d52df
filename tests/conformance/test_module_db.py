"""PyTorch's own samples for each module, against the CPU: outputs, gradients and buffers."""

import copy

import known
import pytest
import torch
from comparison import Comparisons, gradients, moved
from selection import case, check_fallbacks, share, some
from torch.testing._internal.common_modules import module_db

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1200)]

CASES = [
    case(info.name, known.WRONG_MODULES, info, training, suffix="" if training else "-eval")
    for info in module_db
    for training in ([True, False] if info.train_and_eval_differ else [True])
]


def run(given):
    module, (args, kwargs) = given
    results = module(*args, **kwargs)
    inputs = (args, kwargs, list(module.parameters()))
    return results, gradients(results, inputs), list(module.buffers())


@pytest.mark.parametrize(("info", "training"), share(CASES, 0.2))
def test_modules(info, training):
    comparisons = Comparisons()
    samples = some(info.module_inputs_func(info, "cpu", torch.float32, True, training))
    for number, sample in samples:
        made, called = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).train(training)
        module.float()
        arguments = (called.args, called.kwargs)
        if info.is_lazy:
            module(*called.args, **called.kwargs)
        on_device = (copy.deepcopy(module).to("xla"), moved(arguments, "xla"))
        comparisons.add(f"sample {number}", run, (module, arguments), on_device, strides=False)
        comparisons.check(at_least=8)
    comparisons.check()
    assert comparisons.count == len(samples)
    check_fallbacks(known.MODULES_THAT_FALL_BACK, info.name)
