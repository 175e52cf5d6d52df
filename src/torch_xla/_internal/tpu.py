"""What libraries ask to learn whether there is a TPU. None is supported, and no server is asked."""

from typing import NoReturn


def num_available_chips() -> int:
    return 0


def num_available_devices() -> int:
    return 0


def get_tpu_env() -> NoReturn:
    """Libraries take an OSError to mean that this is no TPU host."""
    raise OSError("there is no TPU: this device runs on the CPU, or on a plugin of your own")


def version() -> NoReturn:
    get_tpu_env()
