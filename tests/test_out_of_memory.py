"""Running out of memory means what it does in eager mode, and a smaller batch can be tried."""

import itertools
import resource
from pathlib import Path

import pytest
import torch
from support import counter, same
from support.fresh import in_fresh_process, run_fresh
from torch import nn

import torch_pjrt
from torch_pjrt import _C

MIB = 2**20
LIMITED = {"TORCH_PJRT_MEMORY_LIMIT": str(64 * MIB)}
OPTIMIZERS = {
    name: (getattr(torch.optim, name), {})
    for name in [
        "ASGD",
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
} | {
    "SGD": (torch.optim.SGD, {"momentum": 0.9}),
    "LBFGS": (torch.optim.LBFGS, {"max_iter": 2}),
    "fused": (torch.optim.AdamW, {"fused": True}),
    "loop": (torch.optim.Adam, {"foreach": False}),
}


def too_much():
    """Three arrays that fit one by one, and are all kept."""
    return [torch.rand(7 * MIB, device="xla") for _ in range(3)]


class Training:
    def __init__(self, device, optimizer="Adam", width=1024, style="stock"):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
        kind, options = OPTIMIZERS[optimizer]
        self.optimizer = kind(self.model.parameters(), lr=1e-3, **options)
        self.device, self.style = device, style

    def step(self, size):
        x = torch.randn(size, 8, generator=torch.Generator().manual_seed(size))

        def closure():
            if self.style != "clears afterwards":
                self.optimizer.zero_grad()
            loss = (self.model(x.to(self.device)) - 1).square().mean()
            loss.backward()
            return loss.detach()

        if isinstance(self.optimizer, torch.optim.LBFGS):
            return self.optimizer.step(closure).cpu()
        loss = closure()
        if self.style == "reads first":
            loss = loss.cpu()
        self.optimizer.step()
        if self.style == "clears afterwards":
            self.optimizer.zero_grad()
        if self.style == "syncs":
            torch_pjrt.sync()
        return loss if self.style in ("syncs", "never reads") else loss.cpu()


def check_a_retry(too_large=12_000, **options):
    reference = Training("cpu", **options)
    expected = [reference.step(size) for size in (4, 5, 4, 5)]
    for failing in (0, 2):
        training, losses = Training("xla", **options), []
        for i, size in enumerate((4, 5, 4, 5)):
            if i == failing:
                with pytest.raises(torch.OutOfMemoryError):
                    training.step(too_large)
            losses.append(training.step(size))
        same(losses, expected, rtol=1e-4, atol=1e-6, msg=lambda text: f"{options}: {text}")


@in_fresh_process(**LIMITED)
def test_a_retry_gives_the_cpus_losses_with_every_optimizer():
    for name in OPTIMIZERS:
        check_a_retry(optimizer=name)


@in_fresh_process(**LIMITED)
def test_a_retry_gives_the_cpus_losses_in_every_style_of_loop():
    # After a sync, an optimizer's first step leaves the cut to the loop, so that style is last.
    for style in ("reads first", "clears afterwards", "never reads", "syncs"):
        check_a_retry(style=style)


def limit_the_address_space_and_retry():
    resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
    Training("xla").step(4)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 1024 * MIB, 16 << 30))
    check_a_retry(too_large=300_000)


def test_a_retry_works_when_the_system_refuses_the_memory():
    run_fresh(limit_the_address_space_and_retry, {"TORCH_PJRT_MEMORY_POOL": "off"})


@pytest.mark.parametrize("refusals", [1, 10**6])
def test_each_allocation_of_a_run_can_be_refused(refusals):
    """One refusal is overcome by launching and dividing the work. Lasting ones must be raised."""
    sizes = (4, 4, 4)
    reference = Training("cpu", width=4)
    expected = [reference.step(size) for size in sizes]

    def retried(work):
        try:
            return work()
        except torch.OutOfMemoryError:
            raised.add(allocation)
            _C.inject_refusals(0, 0)
            return work()

    raised = set()
    for allocation in itertools.count():
        _C.inject_refusals(allocation, refusals)
        try:
            training = retried(lambda: Training("xla", width=4))
            losses = [retried(lambda t=training, size=size: t.step(size)) for size in sizes]
        finally:
            was_reached = _C.inject_refusals(0, 0) != refusals
        same(losses, expected)
        if not was_reached:
            break
    assert allocation >= 10  # Four weights, and a batch and a run for each step.
    assert len(raised) == allocation if refusals > 1 else len(raised) < allocation / 2


@in_fresh_process(**LIMITED)
def test_what_came_before_has_happened_and_nothing_after():
    whole, sliced, strided, copied, uploaded = (torch.zeros(4).to("xla") for _ in range(5))

    def write(number):
        whole.add_(number)
        sliced[number : number + 2] = number
        strided[::2] += number
        copied.copy_(whole)
        uploaded.copy_(torch.full((4,), number))

    write(1)
    kept = whole.clone()
    large = too_much()
    write(2)
    later = whole + 1
    with pytest.raises(torch.OutOfMemoryError, match="stopped before aten::uniform_"):
        torch_pjrt.sync()
    assert whole.tolist() == copied.tolist() == uploaded.tolist() == kept.tolist() == [1] * 4
    assert (sliced.tolist(), strided.tolist()) == ([0, 1, 1, 0], [1, 0, 1, 0])
    assert 0 <= large[1][0].item() < 1
    # A result that was lost spoils nothing that is computed from it in place.
    whole += later
    with pytest.raises(torch.OutOfMemoryError):
        whole.cpu()
    assert whole.tolist() == [1] * 4


@in_fresh_process(**LIMITED)
def test_work_that_fits_only_in_parts_is_run_in_parts():
    dropped = [torch.ones(4 * MIB).to("xla") for _ in range(3)]
    total = sum(x.sum() for x in dropped)
    del dropped
    filled = [torch.full((6 * MIB,), 2.0, device="xla") for _ in range(2)]
    assert (total.item(), filled[1][-1].item()) == (12 * MIB, 2)
    assert counter("ProgramsSplitForMemory") == 1


@in_fresh_process(**LIMITED)
def test_a_refused_upload_first_launches_what_is_waiting():
    x = torch.ones(MIB // 2).to("xla").repeat(20)
    torch_pjrt.sync(wait=True)
    total = x.sum()
    del x
    assert torch.ones(10 * MIB).to("xla")[0].item() + total.item() == 10 * MIB + 1


def test_an_evaluation_loop_keeps_few_batches():
    torch.xla.reset_peak_memory_stats()
    before, total = torch.xla.memory_allocated(), torch.zeros((), device="xla")
    for _ in range(100):
        total += torch.ones(MIB).to("xla").mean()
    assert total.item() == 100
    assert torch.xla.max_memory_allocated() - before < 64 * MIB
    assert counter("UncachedCompile") <= 4


@in_fresh_process(**LIMITED)
def test_the_batch_size_finders_know_the_error():
    from accelerate.utils.memory import should_reduce_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    with pytest.raises(torch.OutOfMemoryError) as at_the_call:
        torch.empty(2**40, device="xla")
    large = too_much()
    with pytest.raises(torch.OutOfMemoryError) as at_the_read:
        large[0].cpu()
    for caught in (at_the_call, at_the_read):
        assert should_reduce_batch_size(caught.value)
        assert is_oom_error(caught.value)
