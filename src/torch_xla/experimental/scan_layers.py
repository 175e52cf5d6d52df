"""A stack of layers. Equal stages of a program are compiled once anyway, so it is a plain loop."""

from collections.abc import Iterable
from typing import Any

from torch import nn


def scan_layers(
    layers: Iterable[nn.Module],
    input_data: Any,
    partition_fn: object = None,
    is_layer_pure: bool = False,
) -> Any:
    """Gives each layer what the one before returned, a tuple as several arguments."""
    layers = list(layers)
    forms = [{k: v.shape for k, v in layer.state_dict().items()} for layer in layers]
    for index, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(
                f"scan_layers: expected layers like the first, {forms[0]}, got {form} at {index}"
            )
    for layer in layers:
        input_data = layer(*input_data) if isinstance(input_data, tuple) else layer(input_data)
    return input_data
