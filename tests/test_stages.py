"""A long cut runs as several executables, of which repeated layers share one."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from support import address, bits, compilations, counter, executions, same, settle
from support.fresh import in_fresh_process, run_fresh
from support.random_programs import Generator, apply
from support.ranks import on_ranks
from torch import nn

import torch_pjrt


def in_stages_of(ops):
    return in_fresh_process(TORCH_PJRT_STAGE_OPS=str(ops))


def stages():
    return counter("StagesCompiled") + counter("StagesShared")


@pytest.mark.parametrize("compiles", [False, True], ids=["lazy", "compiled"])
@in_stages_of(3)
def test_random_programs_agree_with_the_cpu_exactly(compiles):
    for seed in range(100, 108):
        program = Generator(seed, raw=seed % 2 == 1)
        tensors = [tensor.to("xla") for tensor in program.tensors]
        for _ in range(2):
            steps = [program.next_step() for _ in range(45)]

            def run(*given, steps=steps):
                made = list(given)
                for step in steps:
                    apply(step, made)
                return made

            torch.compiler.reset()
            tensors = (torch.compile(run, backend="openxla") if compiles else run)(*tensors)
            torch_pjrt.sync()
        for actual, expected in zip(tensors, program.tensors, strict=True):
            assert torch.equal(bits(actual), bits(expected)), seed
    assert stages() > 3 * executions()


def train_layers(depth, compiles):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    reference = nn.Sequential(*(copy.deepcopy(layer) for _ in range(depth)))
    for parameter in reference.parameters():
        nn.init.normal_(parameter, std=0.3)
    model, x = copy.deepcopy(reference).to("xla"), torch.randn(200, 5, 16)
    forward = torch.compile(model, backend="openxla") if compiles else model
    for each, function, data in ((reference, reference, x), (model, forward, x.to("xla"))):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
        settle()
        for _ in range(3):
            optimizer.zero_grad()
            function(data).sin().mean().backward()
            optimizer.step()
            torch_pjrt.sync()
    same(model.state_dict(), reference.state_dict())
    assert (executions(), compilations()) == (3, 2)
    return counter("StagesCompiled"), counter("StagesShared")


@pytest.mark.parametrize("compiles", [False, True], ids=["lazy", "compiled"])
def test_more_layers_compile_no_more_stages(compiles):
    (few, few_shared), (many, many_shared) = (
        run_fresh(train_layers, depth=depth, compiles=compiles) for depth in (4, 9)
    )
    assert 0 < many <= few
    assert many_shared > few_shared + 10


@in_stages_of(24)
def test_repeats_over_small_arrays_are_launched_a_few_at_a_time():
    counts = []
    for size in (8, 128):
        x = torch.eye(size).to("xla")
        settle()
        for _ in range(24):
            x = (x.flip(0) @ x.flip(1)).abs() + x - x
        same(x, torch.eye(size))
        counts.append(stages())
    assert 2 <= counts[0] <= counts[1] / 3


@in_stages_of(4)
def test_state_that_several_stages_update_keeps_its_buffer():
    total, x = torch.zeros(128, 128).to("xla"), torch.eye(128).to("xla")
    before = address(total)
    settle()
    for _ in range(10):
        total += ((x @ x).sum(0, keepdim=True) @ x).expand(128, 128)
    same(total, torch.full((128, 128), 10.0))
    assert (address(total), counter("DonatedInputs"), executions()) == (before, 1, 1)
    assert stages() >= 10


@in_stages_of(2)
def test_a_value_that_a_later_stage_reads_is_not_overwritten():
    x = torch.eye(4).to("xla")
    old = x.clone()
    y = x.mul_(3)
    for _ in range(6):
        y = y.flip(0).sum(0, keepdim=True).expand(4, 4) / 4
    y = y + old
    del old
    same((x, y), (3 * torch.eye(4), 0.75 + torch.eye(4)))
    assert stages() > 3


@in_stages_of(4)
def test_arrays_between_stages_are_freed_as_it_goes():
    x = torch.ones(512, 512).to("xla")
    torch.xla.reset_peak_memory_stats()
    for _ in range(60):
        x = x.flip(0) + x[:1]
    assert x[0, 0].item() == 2.0**60
    assert stages() >= 20
    assert torch.xla.max_memory_allocated() <= 6 * x.nbytes


@in_stages_of(2)
def test_the_first_bad_index_of_any_stage_raises_and_the_rest_runs():
    table, index = torch.arange(4.0).to("xla"), torch.tensor([9]).to("xla")
    first = table.flip(0).flip(0).flip(0).index_select(0, index)
    last = table.flip(0).flip(0).flip(0).gather(0, index)
    table += 1
    with pytest.raises((IndexError, RuntimeError), match="index_select"):
        (first + last).item()
    same(table, torch.arange(1.0, 5))


def one_op_a_stage(_rank):
    os.environ["TORCH_PJRT_STAGE_OPS"] = "1"


@on_ranks(2, prepare=one_op_a_stage, timeout=300)
def test_collectives_that_ranks_start_in_opposite_orders_stay_in_one_stage():
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.full((4,), 1.0 + i).to("xla") for i in range(2)]
    order = (0, 1) if dist.get_rank() == 0 else (1, 0)
    works = [dist.all_reduce(tensors[i].neg_(), group=groups[i], async_op=True) for i in order]
    for work in works:
        work.wait()
    same(torch.cat(tensors).flip(0), torch.tensor([-4.0] * 4 + [-2.0] * 4))
    assert stages() >= 3


def test_a_longer_unrolled_loop_compiles_few_more_stages():
    def compiled_for(length):
        sequence, weight = torch.randn(4, length, 6), torch.randn(6, 6) / 3
        before, results = counter("StagesCompiled"), []
        for device in ("xla", "cpu"):
            x, w = sequence.to(device), weight.to(device)
            states = [x[:, 0]]
            for t in range(length):
                states.append(torch.tanh(states[-1] @ w + x[:, t]))
            results.append(torch.stack(states))
        same(*results)
        return counter("StagesCompiled") - before

    assert 0 < compiled_for(600) <= compiled_for(100) + 2
