"""PyTorch's own samples for each op, against the CPU."""

import math

import known
import pytest
import torch
from comparison import Comparisons, gradients, labelled, moved, tensors_in
from selection import case, check_fallbacks, share, some
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_map_only

import torch_pjrt

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(1200)]

# With the share of its entries that a short run takes.
DTYPES = {
    torch.float32: 0.3,
    torch.int64: 0.05,
    torch.bool: 0.05,
    torch.bfloat16: 0.05,
    torch.float64: 0.05,
    torch.float16: 0.02,
    torch.uint8: 0.02,
    torch.complex64: 0.02,
}


def entries(dtype):
    supported = [
        op
        for op in op_db
        if op.supports_dtype(dtype, "cpu") and not op.name.startswith("jiterator")
    ]  # CUDA's alone.
    return [case(op.full_name, known.WRONG, op, dtype, dtype=dtype) for op in supported]


def on_both(op, sample):
    arguments = (sample.input, *sample.args), sample.kwargs
    (args, kwargs), on_cpu = moved(arguments, "xla"), moved(arguments, "cpu")
    if op.name == "tensor_split":  # Its indices must be on the host.
        args = (args[0], *on_cpu[0][1:])
    return on_cpu, (args, kwargs)


def detached(arguments):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


def in_place(op, arguments):
    (first, *rest), kwargs = detached(arguments)
    target = first.clone()
    op.inplace_variant(target, *rest, **kwargs)
    return target


def into(op, arguments, like):
    args, kwargs = detached(arguments)
    device = next((each.device for each in tensors_in(arguments)), kwargs.get("device"))
    out = [torch.empty(y.shape, dtype=y.dtype, device=device) for y in tensors_in(like)]
    op(*args, **kwargs, out=out[0] if isinstance(like, torch.Tensor) else tuple(out))
    return out


def raises(op, arguments):
    try:
        op(*arguments[0], **arguments[1])
    except Exception:
        return True
    return False


def add_sample(comparisons, op, label, sample, every_form):
    # Torch 2.11 does not mark them.
    values = not getattr(op, "has_nondeterministic_output", "empty" in op.name)
    both = on_both(op, sample)
    outcome = comparisons.add(label, lambda given: op(*given[0], **given[1]), *both, values)
    if outcome is None or not every_form:
        return
    actual, expected, is_random = outcome
    if op.inplace_variant and not sample.broadcasts_input:
        comparisons.add(f"{label}, in place", lambda given: in_place(op, given), *both, values)
    # Along one axis, PyTorch's own ihfftn leaves out= unwritten on every device.
    if op.supports_out and op.name not in ("fft.ihfft2", "fft.ihfftn"):
        comparisons.add(f"{label}, out=", lambda given: into(op, given, expected), *both, values)
    comparisons.add(
        f"{label}, gradients",
        lambda pair: gradients(sample.output_process_fn_grad(pair[0]), pair[1]),
        (expected, both[0]),
        (actual, both[1]),
        values=not is_random,
        strides=False,
    )


@pytest.mark.parametrize(
    ("op", "dtype"),
    [each for dtype, part in DTYPES.items() for each in share(entries(dtype), part)],
)
def test_samples(op, dtype):
    """Float32 has every form, gradients and non-contiguous inputs; other dtypes the plain call."""
    thorough = dtype == torch.float32
    differentiable = thorough and op.supports_autograd and dtype in op.backward_dtypes
    comparisons = Comparisons()
    samples = some(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    for number, sample in samples:
        add_sample(comparisons, op, f"sample {number}", sample, thorough)
        if thorough and "as_strided" not in op.name:
            add_sample(comparisons, op, f"strided sample {number}", sample.noncontiguous(), False)
        comparisons.check(at_least=60)
    comparisons.check()
    assert comparisons.count >= len(samples)
    if thorough:
        check_fallbacks(known.FALLS_BACK, op.full_name)


EDGES = {
    torch.float32: [
        0.0,
        -0.0,
        1e-20,
        0.5,
        1,
        -1,
        2,
        -2.5,
        3,
        100,
        -100,
        1e20,
        -1e20,
        math.inf,
        -math.inf,
        math.nan,
    ],
    torch.int64: [0, 1, -1, 2, -3, 7, 64, -100, 2**40 + 1, -(2**40)],
}
# These are CUDA's, are random, or would be of degree 2**40.
NO_EDGES = ("jiterator", "rrelu", "polynomial")
ELEMENTWISE = [
    case(op.full_name, known.WRONG | known.OTHER_EDGES, op, dtype, dtype=dtype)
    for dtype in EDGES
    for op in op_db
    if isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo)
    and op.supports_dtype(dtype, "cpu")
    and not any(word in op.name for word in NO_EDGES)
]


@pytest.mark.parametrize(("op", "dtype"), share(ELEMENTWISE, 0.3))
def test_edge_values(op, dtype):
    values = torch.tensor(EDGES[dtype], dtype=dtype)
    sample = next(iter(op.sample_inputs("cpu", dtype)))
    operands = [values, *sample.args]
    if isinstance(op, BinaryUfuncInfo):
        others = (
            values[values != 0]
            if op.rhs_make_tensor_kwargs.get("exclude_zero") and dtype == torch.int64
            else values
        )
        operands = [values[:, None], others]
    if op.name == "__rmod__":
        operands[0] = values[values != 0, None]
    expected = op(*operands, **sample.kwargs)
    actual = op(*moved(operands, "xla"), **moved(sample.kwargs, "xla"))
    for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=True):
        torch.testing.assert_close(
            ours.cpu(),
            theirs,
            equal_nan=True,
            rtol=1e-4 * theirs.is_floating_point() + 1e-4 * theirs.is_complex(),
            atol=1e-6,
        )
        if theirs.is_floating_point():
            zeros = (theirs == 0) & (ours.cpu() == 0)
            assert torch.equal(ours.cpu().signbit() & zeros, theirs.signbit() & zeros), (
                "signs of zeros"
            )


@pytest.mark.parametrize(
    "op", share([case(o.full_name, known.OTHER_ERRORS, o) for o in op_db if o.error_inputs_func], 1)
)
def test_errors(op):
    """At the call, the CPU's own error. Bad data raises at the next read instead."""
    for number, wrong in enumerate(op.error_inputs("cpu")):
        on_cpu, (args, kwargs) = on_both(op, wrong.sample_input)
        if not raises(op, on_cpu):
            continue
        with labelled(f"error input {number}: {wrong.error_regex}"):
            try:
                results = op(*args, **kwargs)
            except Exception:
                with pytest.raises(wrong.error_type, match=wrong.error_regex or None):
                    raise
            else:
                with pytest.raises((IndexError, RuntimeError)):
                    torch_pjrt.sync(wait=True)
                del results
