"""When programs are cut, compiled and reused."""

import threading

import torch
from support import compilations, counter, executions, same, settle

import torch_pjrt


def test_ops_run_as_one_program_when_something_is_read():
    x = torch.ones(3, device="xla")
    y, z = x + 1, x * 3
    assert executions() == 0
    same((y, z), (torch.full((3,), 2.0), torch.full((3,), 3.0)))
    assert executions() == 1


def test_work_that_nothing_holds_is_dropped():
    x = torch.ones(3).to("xla")
    x.exp().sum()
    torch_pjrt.sync()
    assert executions() == 0


def test_a_scalar_that_moves_costs_one_more_compilation():
    x = torch.ones(13).to("xla")
    for scale, expected_compilations in [
        (2.0, 1),
        (2.0, 1),
        (3.0, 2),
        (0.0, 2),
        (1.0, 2),
        (2.0, 2),
    ]:
        same(x * scale + 7, torch.full((13,), scale + 7))
        assert compilations() == expected_compilations
    assert counter("CachedCompile") == 4


def test_the_end_of_a_growing_sequence_compiles_once():
    for length in range(19, 25):
        window = torch.arange(length)[None, -19:]
        same(window.to("xla") * 2, window * 2)
    assert compilations() == 1


def test_scalars_that_were_equal_may_part():
    tensors = [torch.ones(11).to("xla") for _ in range(3)]
    expected = torch.ones(3, 11)
    for factors in (
        [2.0, 2.0, 2.0],
        [3.0, 3.0, 3.0],
        [1.0, 5.0, 1.0],
        [2.0, 2.0, 2.0],
        [1.0, 7.0, 1.0],
    ):
        torch._foreach_mul_(tensors, factors)
        expected *= torch.tensor(factors)[:, None]
        same(tensors, list(expected))
    assert compilations() == 2


def test_programs_that_differ_only_in_wiring_are_kept_apart():
    a, b = torch.full((2,), 5.0).to("xla"), torch.full((2,), 3.0).to("xla")
    assert [(a * b - x)[0].item() for x in (a, b)] == [10, 12]


def test_an_optimizer_step_cuts_unless_the_loop_syncs():
    weight = torch.nn.Parameter(torch.ones(17).to("xla"))
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def step():
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()

    step()
    step()
    before = executions()
    step()
    assert executions() == before + 1
    torch_pjrt.sync()
    step()
    assert executions() == before + 1


def test_a_long_loop_is_cut_at_a_point_that_repeats():
    x, kept = torch.zeros(2).to("xla"), None

    def loop(count):
        nonlocal kept
        for _ in range(count):
            kept = x + 1  # Only the last is ever held, so the programs are small.
            x.abs().exp()

    loop(15_000)
    first = compilations()
    loop(30_000)
    assert executions() >= 9
    assert compilations() <= first + 1
    same(kept, torch.ones(2))


def test_a_long_tape_is_cut_at_the_end_of_a_backward_pass():
    x = torch.ones(2).to("xla").requires_grad_()
    for _ in range(7000):
        x.detach().neg()
    assert executions() == 0
    (x * 3).sum().backward()
    assert executions() == 1
    same(x.grad, torch.full((2,), 3.0))
    assert executions() == 1


def test_threads_share_the_tape():
    totals = [torch.zeros(4).to("xla") for _ in range(4)]
    settle()

    def count(total):
        for step in range(30):
            total[step % 4] += 1
            if step % 10 == 0:
                total.cpu()

    threads = [threading.Thread(target=count, args=(total,)) for total in totals]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    same(totals, [torch.tensor([8.0, 8, 7, 7])] * 4)


def test_a_program_outlasts_the_eviction_of_its_primitives():
    def step():
        return (torch.ones(7, 3).to("xla").tanh() + 1).cpu()

    step()
    for size in range(1, 8300):  # More signatures than an op's cache holds.
        torch.empty(size, device="xla").tanh()
        if size % 1000 == 0:
            torch_pjrt.sync()
    settle()
    same(step(), torch.ones(7, 3).tanh() + 1)
    assert (executions(), compilations()) == (1, 0)
