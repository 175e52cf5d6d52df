"""Reads the environment variables. A bad value is an error that names the variable."""

import functools
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from torch_pjrt import _C

Option = bool | int | float | str
_Value = TypeVar("_Value")

TRUE, FALSE = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def flag(name: str, default: bool = False) -> bool:
    value = choice(name, TRUE + FALSE)
    return default if value is None else value in TRUE


def choice(name: str, accepted: tuple[str, ...]) -> str | None:
    value = text(name)
    if value is not None and value.lower() not in accepted:
        raise ValueError(f"{name} must be one of {', '.join(accepted)}, got {value!r}")
    return value and value.lower()


def integer(name: str, least: int) -> int | None:
    if (value := text(name)) is None:
        return None
    if not value.isdecimal() or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return min(int(value), sys.maxsize)


def options(name: str) -> dict[str, Option]:
    """Parses `key=value,key=value`."""
    parsed: dict[str, Option] = {}
    for item in filter(None, (text(name) or "").split(",")):
        key, separator, value = item.partition("=")
        if not separator:
            raise ValueError(f"{name} must look like key=value,key=value, but has {item!r}")
        parsed[key.strip()] = _option(value.strip())
    return parsed


def _option(value: str) -> Option:
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for number in (int, float):
        try:
            return number(value)
        except ValueError:
            continue
    return value


#: Each variable's name, with the function that gives its present value.
READERS: dict[str, Callable[[], object]] = {}


def _variable(name: str, parse: Callable[..., _Value], **details: object) -> Callable[[], _Value]:
    READERS[name] = read = functools.partial(parse, name, **details)
    return read


def _read_at_each_step(
    name: str, parse: Callable[[str], _Value], unset: _Value
) -> Callable[[], _Value]:
    read = _variable(name, parse)
    return lambda: read() if _C.is_variable_set(name) else unset


def check_all() -> None:
    for read in READERS.values():
        read()


# The plugin.
device = _variable("PJRT_DEVICE", text)
select_default_device = _variable("PJRT_SELECT_DEFAULT_DEVICE", flag, default=True)
library_path = _variable("PJRT_LIBRARY_PATH", text)
tpu_library_path = _variable("TPU_LIBRARY_PATH", text)
client_options = _variable("TORCH_PJRT_CLIENT_OPTIONS", options)
plugin_threads = _variable("PJRT_NPROC", integer, least=1)
xla_flags = _variable("XLA_FLAGS", text)
cpu_kernels = _variable("TORCH_PJRT_CPU_KERNELS", flag, default=True)
cudnn_attention = _variable("TORCH_PJRT_CUDNN_ATTENTION", flag, default=True)
compile_options = _variable("TORCH_PJRT_COMPILE_OPTIONS", options)
memory_limit = _variable("TORCH_PJRT_MEMORY_LIMIT", integer, least=1)
memory_pool = _variable("TORCH_PJRT_MEMORY_POOL", flag, default=True)

# The job.
use_torch_xla = _variable("USE_TORCH_XLA", text)
cpu_devices = _variable("CPU_NUM_DEVICES", integer, least=1)
spmd = _variable("XLA_USE_SPMD", flag)
auto_spmd = _variable("XLA_AUTO_SPMD", flag)
rank = _variable("RANK", integer, least=0)
world_size = _variable("WORLD_SIZE", integer, least=1)
process_rank = _variable("PJRT_LOCAL_PROCESS_RANK", integer, least=0)
process_count = _variable("PJRT_LOCAL_PROCESS_COUNT", integer, least=1)
local_world_size = _variable("LOCAL_WORLD_SIZE", integer, least=1)
master_address = _variable("MASTER_ADDR", text)
master_port = _variable("MASTER_PORT", text)
torch_threads = _variable("OMP_NUM_THREADS", text)


def local_rank() -> int | None:
    """Libraries set it to -1 for a process that is alone."""
    return None if text("LOCAL_RANK") == "-1" else integer("LOCAL_RANK", least=0)


READERS["LOCAL_RANK"] = local_rank

# Programs.
executor = _variable(
    "TORCH_PJRT_EXECUTOR", choice, accepted=("auto", "compile", "interpret", "verify")
)
sync_waits = _read_at_each_step("XLA_SYNC_WAIT", flag, unset=False)
start_eager = _variable("XLA_USE_EAGER_DEBUG_MODE", flag)
donation = _variable("XLA_ENABLE_PARAM_ALIASING", flag, default=True)
stage_ops = _variable("TORCH_PJRT_STAGE_OPS", integer, least=1)
cached_programs = _variable("XLA_COMPILATION_CACHE_SIZE", integer, least=1)
disk_cache = _variable("XLA_PERSISTENT_CACHE_PATH", text)
disk_cache_read_only = _variable("XLA_PERSISTENT_CACHE_READ_ONLY", flag)
disk_cache_mebibytes = _variable("TORCH_PJRT_PERSISTENT_CACHE_MB", integer, least=1)

# Debugging.
explain = _variable("PT_XLA_DEBUG", flag)
explain_level = _variable("PT_XLA_DEBUG_LEVEL", integer, least=0)
explain_file = _variable("PT_XLA_DEBUG_FILE", text)
graph_file = _variable("XLA_SAVE_TENSORS_FILE", text)
graph_format = _variable(
    "XLA_SAVE_TENSORS_FMT", choice, accepted=("text", "hlo", "stablehlo", "dot")
)
ir_source_lines = _variable("XLA_IR_DEBUG", flag)
hlo_source_lines = _variable("XLA_HLO_DEBUG", flag)
metrics_file = _read_at_each_step("XLA_METRICS_FILE", text, unset=None)

# What PyTorch/XLA did on request, and this device does not.
NARROWER_DTYPES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_32BIT_LONG")
for _name in NARROWER_DTYPES:
    _variable(_name, flag)
