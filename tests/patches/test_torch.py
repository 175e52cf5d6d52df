"""What stock PyTorch refuses, or gets wrong, because of the device's name."""

import pytest
import torch
from following import Block
from needed import needs
from support import counter, executions, fallbacks, same, settle
from torch import _higher_order_ops, nn
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.utils import checkpoint

from torch_xla import _XLAC


def check_steps(make_optimizer, make_model=lambda: nn.Linear(4, 3), draw=lambda: torch.randn(5, 4)):
    outcomes = []
    for device in ("xla", "cpu"):
        torch.manual_seed(0)
        model = make_model().to(device)
        optimizer = make_optimizer(model.parameters(), device)
        for _ in range(3):
            optimizer.zero_grad()
            model(draw().to(device)).sin().sum().backward()
            optimizer.step()
        outcomes.append(model.state_dict())
    same(*outcomes)


@needs("default_to_foreach")
def test_foreach_is_the_default_on_the_device_alone():
    assert _default_to_fused_or_foreach([torch.ones(1, device="xla")], False) == (False, True)
    assert _default_to_fused_or_foreach([torch.ones(1)], False) == (False, False)


@needs("allow_fused_optimizers")
def test_fused_optimizers():
    check_steps(lambda weights, _: torch.optim.SGD(weights, 0.1, fused=True))


@needs("allow_capturable_optimizers")
def test_capturable_optimizers():
    check_steps(lambda weights, device: torch.optim.NAdam(weights, capturable=device == "xla"))


@needs("fuse_adam")
def test_adam_is_one_op_for_a_parameter():
    settle()
    check_steps(lambda weights, _: torch.optim.Adam(weights))
    assert counter("xla::sqrt") == 0


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RAdam])
@needs("loop_over_tensor_betas")
def test_betas_that_are_tensors(kind):
    betas = torch.tensor(0.8), torch.tensor(0.9)
    check_steps(
        lambda weights, _: kind(weights, betas=betas),
        lambda: nn.Linear(4, 3).double(),
        lambda: torch.randn(5, 4).double(),
    )


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@needs("step_sparse_adam_densely")
def test_sparse_adam_moves_only_the_rows_that_were_looked_up(kind):
    check_steps(
        lambda weights, _: torch.optim.SparseAdam(list(weights), 0.1),
        lambda: kind(12, 3, sparse=True, padding_idx=2),
        lambda: torch.randint(12, (2, 3)),
    )


def test_other_sparse_tensors_get_a_short_error():
    for make in (lambda x: x.to_sparse().to("xla"), lambda x: x.to("xla").to_sparse()):
        with pytest.raises(NotImplementedError, match="sparse") as caught:
            make(torch.eye(2))
        assert len(str(caught.value)) < 300


@needs("seed_the_device")
def test_manual_seed_reaches_the_device():
    torch.xla.manual_seed(1)
    torch.manual_seed(123)
    assert torch.xla.initial_seed() == 123


@pytest.mark.parametrize("reentrant", [False, True])
@needs("fence_recomputation")
def test_checkpointing_saves_memory_within_one_stage(reentrant):
    y = _leaf = torch.randn(1024, 32).to("xla").requires_grad_()
    weight = torch.randn(32, 512).to("xla")
    settle()
    torch.xla.reset_peak_memory_stats()
    for _ in range(6):
        y = checkpoint.checkpoint(
            lambda x: (x @ weight).tanh() @ weight.T, y, use_reentrant=reentrant
        )
    y.sum().backward()
    torch.xla.synchronize()
    assert torch.xla.max_memory_allocated() - torch.xla.memory_allocated() < 4 * (1024 * 512 * 4)


@needs("accept_own_type_names")
def test_type_by_name():
    like = torch.ones(1, dtype=torch.float64, device="xla")
    assert torch.arange(2).type(like.type()).type() == like.type()
    assert like.type("torch.FloatTensor").is_cpu


@needs("pin_memory_without_an_accelerator")
def test_pin_memory():
    plain = torch.arange(3)
    assert (plain.is_pinned(), plain.pin_memory().is_pinned()) == (False, True)
    same(plain.pin_memory().to("xla", non_blocking=True), plain)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@needs("allow_flex_attention")
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def biased(score, _batch, _head, row, column):
        return score + (column - row) * 0.1

    x = torch.randn(3, 1, 2, 16, 16)
    same(flex_attention(*x.to("xla"), biased), flex_attention(*x, biased))


@needs("stand_in_as_the_accelerator")
def test_torch_accelerator():
    x = torch.ones(1024, device=torch.accelerator.current_accelerator()) + 1
    torch.accelerator.synchronize()
    assert x.is_xla
    assert torch.accelerator.memory_allocated() >= x.nbytes
    assert torch.xla.get_device_name() == torch.xla.get_device_properties(0).name == "cpu"


@needs("default_events_to_the_device")
def test_events():
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = torch.ones(3, device="xla").cumsum(0)
    end.record()
    end.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0
    assert isinstance(end, torch.Event)
    assert x.tolist() == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*(CUDA|cuda)")
@needs("disable_cuda_amp_without_a_gpu")
def test_cuda_amp_is_off_without_a_gpu():
    assert not torch.amp.GradScaler().is_enabled()
    with torch.autocast("cuda", torch.bfloat16):
        assert not torch.is_autocast_enabled("cuda")


def check_compiled(**options):
    torch._dynamo.reset()
    layer, x = Block(3).to("xla"), torch.randn(2, 3).to("xla")
    expected = layer(x)
    layer.compile(fullgraph=True, **options)
    same(layer(x), expected)
    assert fallbacks() == []


@needs("compile_with_openxla_by_default")
def test_compile_without_a_backend():
    check_compiled()


@needs("take_over_openxla")
def test_openxla_takes_a_mode():
    check_compiled(backend="openxla", mode="reduce-overhead")


@needs("give_fake_tensors_an_index")
def test_a_fake_tensor_made_on_xla_meets_one_on_its_first_device():
    with torch._subclasses.FakeTensorMode():
        assert (torch.ones(2, device="xla") + torch.ones(2, device="xla:0")).device.index == 0


def test_operands_that_promote_to_complex32_say_so():
    with pytest.raises(NotImplementedError, match="complex32"):
        torch.ones(2, dtype=torch.half, device="xla") * 2j


def check_control_flow(function):
    rows = torch.randn(64, 2)
    given, expected = rows.to("xla"), function(rows)
    settle()
    result = function(given)
    assert executions() == 0
    assert len(_XLAC._get_xla_tensors_text([result]).splitlines()) < 40
    same(result, expected)


@needs("branch_on_the_device")
def test_cond():
    check_control_flow(lambda x: torch.cond(x.sum() > 0, lambda: x + 1, lambda: x * 2))


@needs("loop_on_the_device")
def test_while_loop():
    check_control_flow(
        lambda x: torch.while_loop(lambda v: v.max() < 9, lambda v: (v + 1,), (x,))[0]
    )


@needs("scan_on_the_device")
def test_scan():
    check_control_flow(lambda x: _higher_order_ops.scan(lambda c, v: (c + v, c * 2), x[0], x)[1])


@needs("map_on_the_device")
def test_map():
    check_control_flow(lambda x: _higher_order_ops.map(lambda row: row + 1, x))
