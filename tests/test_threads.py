"""Several threads on one device, and Ctrl-C."""

import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import compilations, counter, executions, run_python, same, settle
from support.fresh import in_fresh_process
from torch import nn

import torch_pjrt
import torch_xla
from torch_xla.experimental import eager_mode_context, is_eager_mode


def bad_lookup():
    return torch.arange(4.0).to("xla")[torch.tensor([9]).to("xla")]


@pytest.fixture
def other():
    """Runs a function in one other thread, which has launched work of its own and lives on."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (torch.ones(1).to("xla") + 1).item()).result()
        yield lambda function: pool.submit(function).result(60)


def test_bad_data_is_raised_in_the_thread_that_caused_it(other):
    wrong = other(bad_lookup)
    other(torch_pjrt.sync)
    torch_pjrt.sync(wait=True)
    assert (torch.ones(1).to("xla") + 1).item() == 2
    with pytest.raises(IndexError):
        other(wrong.item)


def test_bad_data_is_raised_in_a_thread_that_uses_the_result(other):
    derived = other(bad_lookup) + 1
    with pytest.raises(IndexError):
        derived.item()


def test_bad_data_in_a_backward_pass_is_raised_in_its_caller(other):
    x = torch.ones(1, device="xla", requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: grad + bad_lookup())
    y.sum().backward()
    assert other(lambda: (torch.ones(1).to("xla") + 1).item()) == 2
    with pytest.raises(IndexError):
        torch_pjrt.sync(wait=True)


def test_bad_data_that_no_thread_has_seen_fails_the_process():
    done = run_python(
        """
        import threading, time, torch, torch_pjrt
        launched = threading.Event()
        def work():
            wrong = torch.ones(2).to("xla")[torch.tensor([9]).to("xla")]
            torch_pjrt.sync()
            launched.set()
            time.sleep(600)
        threading.Thread(target=work, daemon=True).start()
        launched.wait(60)
        """,
        check=False,
    )
    assert done.returncode == 1
    assert "index out of range" in done.stderr


@in_fresh_process(TORCH_PJRT_MEMORY_LIMIT=str(64 << 20))
def test_a_want_of_memory_cancels_no_other_threads_work():
    own = torch.zeros(2).to("xla")
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(lambda: [torch.rand(7 << 20, device="xla") for _ in range(3)]).result()
        own += 1
        with pytest.raises(torch.OutOfMemoryError):
            pool.submit(large[0].cpu).result()
    assert own.tolist() == [1, 1]


def test_loops_in_several_threads_stop_compiling():
    def train(width, device):
        model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
        for i, parameter in enumerate(model.parameters()):
            nn.init.normal_(parameter, generator=torch.Generator().manual_seed(i))
        optimizer = torch.optim.Adam(model.to(device).parameters())
        pause = random.Random(width)
        while True:
            optimizer.zero_grad()
            loss = model(shared[device]).square().mean()
            time.sleep(pause.random() / 500)
            loss.backward()
            optimizer.step()
            yield loss.item()

    def advance(run, steps):
        return [next(run) for _ in range(steps)]

    shared = {device: torch.ones(3, 4).to(device) for device in ("cpu", "xla")}
    runs = [train(width, "xla") for width in (5, 6, 7)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(advance, runs, [4] * 3))
        settle()
        losses = list(pool.map(advance, runs, [30] * 3))
    assert (compilations(), executions()) == (0, 90)
    same(
        losses, [advance(train(width, "cpu"), 34)[4:] for width in (5, 6, 7)], rtol=1e-3, atol=1e-5
    )


def test_a_buffer_that_another_thread_still_reads_is_not_donated(other):
    x = torch.ones(4).to("xla")
    doubled = other(lambda: x * 2)
    x += 1
    torch_pjrt.sync(wait=True)
    assert (doubled.tolist(), x.tolist()) == ([2] * 4, [2] * 4)


def test_a_sync_launches_what_a_helper_has_recorded():
    made = []
    helper = threading.Thread(target=lambda: made.append(torch.ones(2).to("xla") + 1))
    helper.start()
    helper.join()
    torch_pjrt.sync(wait=True)
    assert executions() == 1


def test_overlapping_regions_keep_eager_mode(other):
    first, second = torch_xla.compile(), torch_xla.compile()
    with eager_mode_context(True):
        with first:
            assert (is_eager_mode(), other(is_eager_mode)) == (False, True)
            other(second.__enter__)
        assert is_eager_mode()
        other(lambda: second.__exit__(None))
        assert (is_eager_mode(), other(is_eager_mode)) == (True, True)


def test_a_compiled_call_that_waits_lets_other_threads_run():
    """Each rank's call waits for the other's collective, which that one needs the GIL to make."""
    run_python(
        """
        import time, torch, torch_xla, torch_xla.core.xla_model as xm
        from torch_pjrt.distributed import threads
        torch_xla.experimental.eager_mode(True)
        add = torch.compile(lambda x: x + 1, backend="openxla")
        def work(rank):
            x = add(torch.zeros(1).to("xla"))
            xm.rendezvous("compiled")
            time.sleep(rank / 2)
            x = xm.all_reduce("sum", x)
            for _ in range(5):
                x = add(x)
            return x.item()
        assert threads.run(2, work) == [7, 7]
        """,
        CPU_NUM_DEVICES="2",
    )


def test_an_interrupted_trace_is_tried_again():
    interrupts = [KeyboardInterrupt]

    @torch.compiler.allow_in_graph
    def shifted(x):
        if type(x) is torch.Tensor and interrupts:
            raise interrupts.pop()
        return x + 1

    compiled = torch.compile(lambda x: shifted(x), backend="openxla")
    with pytest.raises(KeyboardInterrupt):
        compiled(torch.ones(2).to("xla"))
    assert compiled(torch.ones(2).to("xla")).tolist() == [2, 2]
    assert counter("DynamoRecordedOpByOp") == 0


def test_a_tensor_that_outlives_its_capture_has_its_value_or_says_why_not():
    kept = []

    @torch.compiler.allow_in_graph
    def leak(x):
        if type(x) is torch.Tensor:
            kept.extend([torch.ones(2, device="xla") * 3, x * 2])
        return x + 1

    torch.compile(lambda x: leak(x), backend="openxla")(torch.ones(2).to("xla"))
    assert (kept[0] + 1).tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="made while a graph was being compiled"):
        kept[1].cpu()


@pytest.mark.parametrize("waiting", ["y[0, 0].item()", "time.sleep(600)"])
def test_ctrl_c_does_not_wait_for_a_long_program(waiting):
    code = f"""if True:
        import signal, time, torch, torch_pjrt
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        y = x = torch.eye(4096).to("xla")
        for _ in range(5000):
            y = y @ x
        torch_pjrt.sync()
        print(flush=True)
        {waiting}
        """
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            process.stdout.readline()
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == -signal.SIGINT  # The program takes an hour.
        finally:
            process.kill()
