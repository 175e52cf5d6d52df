"""What libraries ask to learn whether there is a TPU. No metadata server is asked."""

from typing import NoReturn

from torch_pjrt.plugins import discovery


def num_available_chips() -> int:
    return discovery.tpu_chip_count()


def num_available_devices() -> int:
    return num_available_chips()


def get_tpu_env() -> NoReturn:
    """Libraries take an OSError to mean that the host's description cannot be had."""
    found = "the TPU's metadata is not read" if num_available_chips() else "there is no TPU"
    raise OSError(f"get_tpu_env: {found}")


def version() -> NoReturn:
    get_tpu_env()
