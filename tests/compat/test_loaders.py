"""The loaders, which upload in the background and sync between batches."""

import itertools
import threading
import time

import pytest
import torch
from support import compilations, counter, run_python, same

import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.utils.utils as xu


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "xla loader"]


def counting(made):
    for index in itertools.count():
        made.append(index)
        yield torch.tensor([index])


def test_batches_are_fetched_ahead_in_order_and_no_further_than_asked():
    made = []
    loader = pl.ParallelLoader(counting(made), ["xla:0"], device_prefetch_size=3)
    batches = loader.per_device_loader(torch.device("xla"))
    assert [next(batches).item(), batches.next().item()] == [0, 1]
    deadline = time.monotonic() + 30
    while len(made) < 5 and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.05)
    assert len(made) == 5
    loader.close()
    assert (list(batches), loader_threads()) == ([], [])


def test_a_data_loader_with_workers_gives_the_batches_it_would_have():
    data = torch.utils.data.DataLoader(torch.arange(10.0), 4, shuffle=True, num_workers=1)
    expected = list(data)
    torch.manual_seed(0)
    loader = pl.ParallelLoader(data, ["xla"])
    assert loader.per_device_samples() == len(loader.per_device_loader("xla")) == 3
    same(list(loader.per_device_loader("xla")), expected)


def test_breaking_off_ends_the_thread():
    for _ in pl.MpDeviceLoader(counting([]), "xla"):
        assert len(loader_threads()) == 1
        break
    assert loader_threads() == []


def test_the_loaders_exception_follows_its_batches():
    def failing():
        yield torch.ones(1)
        raise OSError("bad sector")

    batches = iter(pl.MpDeviceLoader(failing(), "xla"))
    assert next(batches).is_xla
    with pytest.raises(OSError, match="bad sector"):
        next(batches)


def test_prefetching_does_not_make_programs_differ():
    total = torch.zeros(43).to("xla")
    for batch in pl.MpDeviceLoader((torch.ones(43) for _ in range(200)), "xla"):
        total += batch.mul_(2)
    assert compilations() == 1
    same(total, torch.full((43,), 400.0))


def test_a_step_trace_takes_the_place_of_the_loaders_sync():
    samples = xu.SampleGenerator(data=(torch.ones(1), "label"), sample_count=4)
    for step, _ in enumerate(pl.MpDeviceLoader(samples, "xla")):
        with xp.StepTrace("train", step_num=step):
            assert counter("MarkStep") == step + 1
    assert (len(samples), next(samples)[1], counter("MarkStep")) == (4, "label", 5)


@pytest.mark.parametrize(
    ("devices", "options", "error", "message"),
    [
        (["xla:0", "xla:1"], {}, ValueError, "one device"),
        (["xla:1"], {}, ValueError, "one xla device"),
        (["xla"], {"batches_per_execution": 0}, ValueError, "at least 1, got 0"),
    ],
)
def test_bad_arguments_are_named(devices, options, error, message):
    with pytest.raises(error, match=message):
        pl.ParallelLoader([], devices, **options)


def test_a_process_may_end_in_the_middle_of_a_pass():
    done = run_python("""
        import torch, torch_xla.distributed.parallel_loader as pl
        endless = (torch.rand(1000, 1000) for _ in iter(int, 1))
        batches = iter(pl.MpDeviceLoader(endless, "xla", device_prefetch_size=50))
        next(batches)
    """)
    assert done.stderr == ""
