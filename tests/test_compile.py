"""torch.compile(backend="openxla") in one process. Collectives are in distributed/."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import address, bits, compilations, counter, executions, same, settle
from support.random_programs import Generator, apply
from torch import nn

import torch_pjrt


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="openxla", **({"fullgraph": True} | options))


def templates():
    return counter("DynamoExtractCompiledGraph")


def op_by_op():
    return counter("DynamoRecordedOpByOp")


@pytest.mark.parametrize("raw", [False, True], ids=["numbers", "dtype_views"])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_with_the_cpu_exactly(seed, raw):
    program = Generator(seed, raw)
    tensors = [tensor.to("xla") for tensor in program.tensors]
    for _ in range(4):
        steps = [program.next_step() for _ in range(12)]

        def run(*given, steps=steps):
            made = list(given)
            for step in steps:
                apply(step, made)
            return made

        tensors = compiled(run, dynamic=False)(*tensors)
        if program.random.random() < 0.5:
            torch_pjrt.sync()
    for actual, expected in zip(tensors, program.tensors, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(bits(actual), bits(expected))
    assert op_by_op() == 0


def test_a_call_only_appends_one_node():
    function, x = (
        compiled(lambda x: (x.sin() + torch.arange(3, device=x.device)).sum(0)),
        torch.randn(2, 3),
    )
    results = [function(x.to("xla") * scale) for scale in (1, 2, 3)]
    assert (executions(), templates(), counter("xla::sin")) == (0, 1, 1)
    same(results, [((x * scale).sin() + torch.arange(3)).sum(0) for scale in (1, 2, 3)])
    assert torch_pjrt.metrics.metrics()["TensorsGraphSize"].total == 6


@pytest.mark.parametrize("compile_optimizer", [False, True])
def test_training_is_one_program_with_its_state_in_place(compile_optimizer):
    reference = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(), nn.Linear(16, 3)
    )
    model = copy.deepcopy(reference).to("xla")
    cpu_optimizer, optimizer = (torch.optim.AdamW(m.parameters(), 0.01) for m in (reference, model))
    forward = compiled(lambda x, y: F.cross_entropy(model(x), y))
    update = compiled(optimizer.step, fullgraph=False) if compile_optimizer else optimizer.step
    places = set()
    for step in range(6):
        if step == 3:
            settle()
        x, y = torch.randn(5, 2, 4, 4), torch.randint(3, (5,))
        F.cross_entropy(reference(x), y).backward()
        forward(x.to("xla"), y.to("xla")).backward()
        cpu_optimizer.step()
        update()
        cpu_optimizer.zero_grad()
        optimizer.zero_grad()
        torch_pjrt.sync()
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        places.add(tuple(address(t) for t in [*model.state_dict().values(), *moments]))
    same(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)
    assert (executions(), compilations(), templates(), len(places)) == (3, 0, 0, 1)
    assert compile_optimizer or op_by_op() == 0


def test_accumulated_gradients_are_donated():
    model = nn.Linear(5, 7).to("xla")
    forward, places = compiled(lambda x: model(x).tanh().sum()), set()
    for _ in range(3):
        forward(torch.randn(2, 5).to("xla")).backward()
        places.add((address(model.weight.grad), address(model.bias.grad)))
    assert len(places) == 1


@pytest.mark.parametrize("position_type", ["tensor", "cpu_tensor"])
def test_a_cache_is_updated_in_place_by_one_program(position_type):
    def attend(cache, position, key):
        cache.index_copy_(1, position.to("xla").view(1), key)
        return cache.sum(1)

    cache, keys = torch.zeros(2, 6, 4).to("xla"), torch.randn(2, 6, 4)
    place, step = address(cache), compiled(attend)
    for i in range(6):
        position = torch.tensor(i).to("xla" if position_type == "tensor" else "cpu")
        same(
            step(cache, position, keys[:, i : i + 1].contiguous().to("xla")),
            keys[:, : i + 1].sum(1),
        )
    assert address(cache) == place
    assert (templates(), op_by_op()) == (1, 0)
    assert compilations() <= 2


def test_aliases_among_the_inputs_may_change_between_calls():
    def function(a, b):
        a.add_(1)
        return b * 2, a[1:], a

    def program(device, function):
        x, y = torch.arange(8.0).to(device), torch.arange(4.0).to(device)
        results = [function(x[:4], y), function(x[:4], x[2:6]), function(x[4:], x[3:7])]
        results[0][1].mul_(10)
        return results, x, function(y, y.detach())[2] is y

    same(program("xla", compiled(function)), program("cpu", function))
    assert op_by_op() == 0


def test_aliased_inputs_that_need_gradients():
    def function(weight, a, b):
        a.mul_(2)
        return (weight * b).sum(), b.t()

    def program(device, function):
        weight, x = (
            torch.ones(2, 2, device=device, requires_grad=True),
            torch.arange(6.0).view(3, 2).to(device),
        )
        loss, view = function(weight, x[:2], x[1:])
        loss.backward()
        view.add_(100)
        return loss, weight.grad, x

    same(program("xla", compiled(function)), program("cpu", function))


def test_a_moving_window_needs_one_template(executor):
    width = {"compile": 3, "interpret": 5}[executor]  # The programs must be new to each.
    data, function = torch.randn(40, width), compiled(lambda a, b: (a * b).sum(0))
    on_device = data.to("xla")
    for i in range(8):
        same(
            function(on_device[i : i + 4], on_device[i + 1 : i + 5]),
            (data[i : i + 4] * data[i + 1 : i + 5]).sum(0),
        )
    assert (templates(), compilations()) == (1, 2)


def test_a_write_by_a_compiled_function_is_seen_by_autograd():
    weight, x = torch.ones(2, device="xla", requires_grad=True), torch.ones(2, device="xla")
    loss = (weight * x).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_dropout_draws_what_lazy_mode_draws(needs_gradient):
    def function(x):
        return F.dropout(F.dropout(x, 0.3), 0.3)

    x, masks = torch.ones(500, device="xla", requires_grad=needs_gradient), []
    for run in (function, compiled(function)):
        torch.manual_seed(1)
        masks.append([run(x) != 0 for _ in range(3)] + [torch.xla.get_rng_state()])
    same(masks[0], masks[1])
    assert not torch.equal(masks[1][0], masks[1][1])
    assert op_by_op() == 0


def test_random_numbers_from_the_host_are_fresh_on_each_call():
    x = torch.zeros(50, device="xla")
    for draw in (
        lambda x: x + torch.rand(50).to(x.device),
        lambda x: x + torch.randperm(50, device=x.device),
    ):
        function = compiled(draw)
        assert not torch.equal(function(x), function(x))


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_changing_shapes_take_one_template_each(dynamic, needs_gradient):
    def function(x):
        return (x.view(x.size(0) * 2, -1).sin() / x.size(0)).sum(1)

    run = compiled(function, dynamic=dynamic)
    for repeat in range(2):
        settle()
        for rows in (3, 5, 7):
            x = torch.randn(rows, 4, requires_grad=needs_gradient)
            on_device = x.detach().to("xla").requires_grad_(needs_gradient)
            results = run(on_device), function(x)
            same(*results)
            if needs_gradient:
                torch.autograd.backward([result.sum() for result in results][:1])
                results[1].sum().backward()
                same(on_device.grad, x.grad)
        assert repeat == 0 or templates() <= 1 + needs_gradient
        assert op_by_op() == 0


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_changing_python_floats_stop_compiling(needs_gradient):
    run, x = (
        compiled(lambda x, scale: x * scale + 1),
        torch.ones(3).to("xla").requires_grad_(needs_gradient),
    )
    for step in range(7):
        if step == 4:
            settle()
        same(run(x, step + 0.5), torch.full((3,), step + 1.5))
    assert compilations() == 0


def test_graph_breaks_stay_in_one_program():
    def function(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y.sin()

    same(compiled(function, fullgraph=False)(torch.ones(3).to("xla")), torch.full((3,), 2.0).sin())
    assert (templates(), executions()) == (2, 1)


@pytest.mark.filterwarnings("ignore:.*has no xla lowering")
def test_a_graph_with_a_fallback_runs_it_once_a_call():
    def function(x):
        return x.add_(1).igamma(x) * 2

    x, on_device, run = torch.ones(3), torch.ones(3).to("xla"), compiled(function)
    for _ in range(2):
        same(run(on_device), function(x))
    assert counter("aten::igamma") == 2


def test_a_custom_op_runs_on_every_call():
    calls = []

    @torch.library.custom_op("torch_pjrt_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.sum().item())
        return x + 1

    noted.register_fake(torch.empty_like)
    run = compiled(lambda x: noted(x) * 2)
    same(
        [run(torch.full((2,), value, device="xla")) for value in (1, 2)],
        [torch.full((2,), 4), torch.full((2,), 6)],
    )
    assert calls == [2, 4]


def test_cpu_tensors_and_inference_mode():
    run = compiled(lambda x: x.add_(1)[1:])
    same(run(torch.ones(3)), torch.full((2,), 2.0))
    with torch.inference_mode():
        same(run(torch.ones(3, device="xla")), torch.full((2,), 2.0))


def test_a_bad_index_raises_at_the_next_read():
    result = compiled(F.embedding)(torch.tensor([5]).to("xla"), torch.ones(2, 3).to("xla"))
    with pytest.raises(IndexError, match="aten::embedding"):
        result.cpu()


def test_a_changing_integer_stops_compiling():
    def write(cache, row, position):
        cache[:, position : position + 1] = row
        return cache.sum()

    cache, row, run = torch.zeros(2, 12).to("xla"), torch.ones(2, 1).to("xla"), compiled(write)
    for position in range(12):
        if position == 5:
            settle()
        assert run(cache, row, position).item() == 2 * (position + 1)
    assert compilations() == 0


def test_outputs_that_are_views_carry_gradients():
    def function(x):
        y = x * 2
        return y[1:], y

    def program(device, function):
        weight = torch.ones(4, device=device, requires_grad=True)
        view, base = function(torch.arange(4.0).to(device))
        base.mul_(weight)
        view.sum().backward()
        return weight.grad

    same(program("xla", compiled(function)), program("cpu", function))


@pytest.mark.parametrize("training", [True, False])
def test_a_network_of_channels_last_images_and_many_norms(training):
    norms = [torch.nn.BatchNorm2d(4) for _ in range(6)]
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), *norms, torch.nn.Flatten()).train(
        training
    )
    images, outcomes = torch.randn(2, 6, 6, 4), []
    for device in ("cpu", "xla"):
        moved, x = copy.deepcopy(model).to(device), images.to(device, copy=True).requires_grad_()
        run = torch.compile(moved, backend="openxla") if device == "xla" else moved
        run(x.permute(0, 3, 1, 2)).sin().sum().backward()
        outcomes.append([x.grad, *(p.grad for p in moved.parameters())])
    same(*outcomes, rtol=1e-3, atol=1e-3)
