import pytest
import report
import torch


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it counts 2.13's op_db")
def test_the_page_of_operators_is_current():
    assert report.PAGE.read_text() == report.page(), "run `make operators`"


def test_every_core_op_has_a_kernel_for_the_device():
    from torch_pjrt.compile import decompositions

    has = torch._C._dispatch_has_kernel_for_dispatch_key
    missing = []
    for name in torch._C._dispatch_get_all_op_names():
        base, _, overload = name.partition(".")
        if not name.startswith("aten::") or has(name, "XLA") or not has(name, "CPU"):
            continue
        op = getattr(getattr(torch.ops.aten, base.removeprefix("aten::")), overload or "default")
        if torch.Tag.core in op.tags and not decompositions.exists(base, overload):
            missing.append(name)
    assert missing == []
