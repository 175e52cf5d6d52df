"""The logging helpers that PyTorch/XLA's example scripts use."""

import datetime
import functools
import importlib
import multiprocessing
from collections.abc import Callable, Mapping
from typing import Any

from torch_xla import runtime
from torch_xla.debug import metrics, metrics_compare_utils


def now(format: str = "%H:%M:%S") -> str:
    return datetime.datetime.now().strftime(format)


def _print_update(title: str, device: object, **fields: object) -> None:
    given = (f"{name}={value}" for name, value in fields.items() if value is not None)
    where = f"Device={device}/{runtime.global_ordinal()}"
    line = " ".join(["|", title, where, *given, f"Time={now()}\n"])
    print(line, end="", flush=True)  # In one write, as several ranks print.


def print_training_update(
    device: object,
    step: int,
    loss: float,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print_update("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    scalars = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, dict_to_write=scalars)


def print_test_update(
    device: object, accuracy: float | None, epoch: int | None = None, step: int | None = None
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print_update("Test", device, Epoch=epoch, Step=step, Accuracy=shown)


def get_summary_writer(logdir: str | None) -> Any:
    if not logdir:
        return None
    return importlib.import_module("tensorboardX").SummaryWriter(log_dir=logdir)


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        scalars |= metrics_compare_utils.parse_metrics_report(metrics.metrics_report())
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.flush()
        summary_writer.close()


def mp_test(func: Callable[..., object]) -> Callable[..., None]:
    """Runs a test in a forked child, which gets a device of its own if the parent has used none."""

    @functools.wraps(func)
    def in_child(*args: object, **kwargs: object) -> None:
        child = multiprocessing.get_context("fork").Process(target=func, args=args, kwargs=kwargs)
        child.start()
        child.join()
        if child.exitcode != 0:
            raise AssertionError(f"{func.__name__} ended with exit status {child.exitcode}")

    return in_child
