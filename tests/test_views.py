"""Views, and writes through them, against the CPU."""

import pytest
import torch
from support import bits, compilations, executions, same, settle
from support.random_programs import Generator, apply

import torch_pjrt


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.numel():
        assert (actual.stride(), actual.storage_offset()) == (
            expected.stride(),
            expected.storage_offset(),
        )
        assert torch.equal(bits(actual), bits(expected))


@pytest.mark.parametrize("raw", [False, True], ids=["numbers", "dtype_views"])
@pytest.mark.parametrize("seed", range(25))
def test_random_programs_agree_with_the_cpu_exactly(seed, raw):
    program = Generator(seed, raw)
    tensors = [tensor.to("xla") for tensor in program.tensors]
    for _ in range(70):
        apply(program.next_step(), tensors)
        live = [i for i, tensor in enumerate(tensors) if tensor is not None]
        chosen, chance = program.random.choice(live), program.random.random()
        if chance < 0.04:
            torch_pjrt.sync()
        elif chance < 0.08:
            assert_identical(tensors[chosen], program.tensors[chosen])
        elif chance < 0.25 and len(live) > 3:
            tensors[chosen] = program.tensors[chosen] = None
    for actual, expected in zip(tensors, program.tensors, strict=True):
        if expected is not None:
            assert_identical(actual, expected)


def on_both(function):
    same(function("xla"), function("cpu"), rtol=0, atol=0)


def test_bytes_written_over_a_bool_tensor_keep_their_bits():
    def program(device):
        flags = torch.zeros(8, dtype=torch.bool, device=device)
        flags.view(torch.uint8)[1:6:2] = 77
        flags[0] = True
        return flags.view(torch.uint8), flags.view(torch.int32) + 1

    on_both(program)


def test_complex_parts_and_lazy_conjugates():
    def program(device):
        z = torch.complex(torch.arange(6.0), -torch.arange(6.0)).to(device)
        z.imag[1::2] += 3
        z.conj()[:2].copy_(z[4:] * 2)
        return z, z.conj().imag.clone(), z.conj().cpu().resolve_conj(), torch.view_as_real(z) + 1

    on_both(program)


def test_resizing_keeps_the_contents_and_the_views():
    def program(device):
        x = torch.arange(4.0).to(device) + 1
        view = x[1:]
        x.resize_(2, 4)[1] = 9
        view.mul_(2)
        return x, torch.empty(0, device=device).set_(x.untyped_storage(), 2, (2, 2), (1, 3))

    on_both(program)


def test_gradients_flow_through_writes_to_views():
    def program(device):
        x = torch.arange(12.0).view(3, 4).to(device).requires_grad_()
        y = x * 2
        y[1].mul_(x[0])
        y.t()[2] = x[:, 0]
        y.square().sum().backward()
        return y, x.grad

    on_both(program)


def test_reading_a_view_of_computed_data_needs_no_program():
    x = torch.arange(24.0).view(4, 6).to("xla")
    same(x.t()[1::2, 1:], torch.arange(24.0).view(4, 6).t()[1::2, 1:])
    assert x[2, 3].item() == 15
    assert executions() == 0


def test_a_storage_filled_in_pieces_is_joined_once():
    parts = [torch.full((3,), float(i)).to("xla") for i in range(20)]
    flat = torch.empty(60, device="xla")
    settle()
    for i, part in enumerate(parts):
        torch.neg(part, out=flat[3 * i : 3 * i + 3])
    same(flat, -torch.arange(20.0).repeat_interleave(3))
    assert torch_pjrt.metrics.metrics()["TensorsGraphSize"].total == len(parts) + 1


def test_a_moving_write_stops_compiling():
    cache, expected = torch.zeros(3, 12, 5).to("xla"), torch.zeros(3, 12, 5)
    for position in range(12):
        if position == 3:
            settle()
        row = torch.randn(3, 5)
        cache[:, position] = row.to("xla") * 2
        expected[:, position] = row * 2
        torch_pjrt.sync()
    assert compilations() == 0
    same(cache, expected)


def test_addresses_tell_storages_apart():
    a, b = torch.empty(100, device="xla"), torch.empty(100, device="xla")
    assert a[3:].data_ptr() == a.data_ptr() + 12
    assert abs(a.data_ptr() - b.data_ptr()) >= 400


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_moving_half_types_keeps_every_pattern_of_bits(dtype):
    def program(x):
        boxed, strided, scattered, joined = (x.clone() for _ in range(4))
        boxed[5:9, 3:9] = 1
        strided[:, 1::3] = x[:, :255:3]
        scattered.as_strided((2, 2), (3, 2)).fill_(2)
        joined[:100], joined[100:] = x[156:], x[:156]
        window = x.flatten()[1::7].clone()
        return boxed, strided, scattered, joined, window, torch.cat([x, x[:9]])

    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(256, 256).view(dtype)
    for actual, expected in zip(program(every.to("xla")), program(every), strict=True):
        assert torch.equal(bits(actual), bits(expected))
