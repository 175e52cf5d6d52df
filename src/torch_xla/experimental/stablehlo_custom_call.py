"""A call of a target that the plugin, or whoever takes an export, provides."""

from collections.abc import Mapping, Sequence

import torch

from torch_pjrt import _C
from torch_pjrt.compile import mlir


def stablehlo_custom_call(
    args: Sequence[torch.Tensor],
    call_target: str,
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[torch.dtype],
    has_side_effect: bool = False,
    backend_config: str | bytes = "",
    api_version: int = 0,
    frontend_attributes: Mapping[str, str] | None = None,
) -> torch.Tensor | list[torch.Tensor]:
    """One result, or a list of several. It has no gradient."""
    if len(output_shapes) != len(output_dtypes) or not output_shapes:
        raise ValueError(
            f"stablehlo_custom_call: expected a dtype for each of one or more shapes, "
            f"got {output_dtypes} for {output_shapes}"
        )
    takes_a_dict = api_version == 4 and not backend_config
    attributes = [
        f"call_target_name = {mlir.attribute(call_target)}",
        f"has_side_effect = {mlir.attribute(bool(has_side_effect))}",
        f"backend_config = {mlir.attribute({} if takes_a_dict else backend_config)}",
        f"api_version = {api_version or 1} : i32",
    ]
    if frontend_attributes:
        attributes.append(f"mhlo.frontend_attributes = {mlir.attribute(frontend_attributes)}")
    shapes = list(zip(output_shapes, output_dtypes, strict=True))
    text = ", ".join(attributes)
    results = _C.raw_op("stablehlo.custom_call", list(args), shapes, text, "", has_side_effect)
    return results[0] if len(results) == 1 else results


def place_to_host(t: torch.Tensor) -> torch.Tensor:
    """A copy, which stays in the device's memory: nothing is offloaded."""
    return t.clone()


place_to_device = place_to_host
