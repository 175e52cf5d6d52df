"""TorchScript's loader, whose list of devices is fixed in C++."""

import functools
import io
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_pjrt.patches.registry import Edits, Replace, patch


def _constants(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        if node.kind() == "prim::Constant" and node.hasAttribute("value"):
            yield node
        for inner in node.blocks():
            yield from _constants(inner)


def _moved(root: Any, device: torch.device) -> Any:
    """As `map_location` does, this moves plain attributes and the graphs' constants too."""
    root.to(device)
    for module in root.modules():
        compiled = module._c
        kind: Any = torch._C.ConcreteModuleType.from_jit_type(compiled._type())
        for name, (declared, _) in kind.get_attributes().items():
            if "Tensor" in str(declared):
                value = compiled.getattr(name)
                compiled.setattr(name, tree_map_only(torch.Tensor, lambda x: x.to(device), value))
        for name in compiled._method_names():
            for node in _constants(compiled._get_method(name).graph):
                if node.kindOf("value") == "t":
                    node.t_("value", node.t("value").to(device))
    return root


@patch("torch.jit")
def load_scripts_onto_the_device(module: ModuleType) -> Edits:
    """It refuses the device as `map_location`, and files that were saved from it."""
    stock_load = module.load

    @functools.wraps(stock_load)
    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_named = isinstance(map_location, str | torch.device)
        if is_named and torch.device(map_location).type == "xla":
            return _moved(stock_load(f, "cpu", *args, **kwargs), torch.device(map_location))
        is_path = isinstance(f, str | os.PathLike)
        source = f if is_path else io.BytesIO(f.read())
        try:
            return stock_load(source, map_location, *args, **kwargs)
        except RuntimeError as error:
            if "however got XLA" not in str(error):
                raise
        return load(f if is_path else io.BytesIO(source.getvalue()), "xla", *args, **kwargs)

    yield Replace(module, "load", load)
