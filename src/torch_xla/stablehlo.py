"""Exports models as StableHLO that runs without PyTorch."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from torch_pjrt.compile import artifacts, export_files, exporting

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Folder = str | os.PathLike[str]


@dataclasses.dataclass
class StableHLOExportOptions:
    """`inline_all_constant` and `export_node_metadata` have no effect."""

    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: dict[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = dataclasses.field(default_factory=set)
    export_node_metadata: bool = False


class StableHLOGraphModule:
    """An exported model. Calling it runs the StableHLO on the current xla device."""

    def __init__(self, function: exporting.Function) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def get_stablehlo_text(self, method_name: str | None = None) -> str:
        if method_name not in (None, "forward"):
            raise ValueError(f"expected the one exported method, 'forward', got {method_name!r}")
        return self._function.text

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        """A portable artifact if jaxlib is installed. Else the text, which MLIR parses too."""
        return artifacts.of_text(self.get_stablehlo_text(method_name))

    def save(self, directory_path: Folder, options: StableHLOExportOptions | None = None) -> None:
        options = options or StableHLOExportOptions()
        export_files.save(
            self._function,
            Path(directory_path),
            with_weights=options.save_weights,
            with_mlir_file=options.include_human_readable_text,
        )

    @staticmethod
    def load(directory_path: Folder) -> "StableHLOGraphModule":
        return StableHLOGraphModule(export_files.load(Path(directory_path)))


def exported_program_to_stablehlo(
    exported_model: "ExportedProgram", options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    options = options or StableHLOExportOptions()
    if not isinstance(exported_model, torch.export.ExportedProgram):
        raise TypeError(f"expected a result of torch.export, got {type(exported_model).__name__}")
    if options.custom_ops_allowed_in_graph:
        raise NotImplementedError("custom_ops_allowed_in_graph: an export has no custom calls")
    args, kwargs = exported_model.example_inputs or ((), {})
    if options.override_tracing_arguments is not None:
        args = options.override_tracing_arguments
    if options.override_tracing_kwargs is not None:
        kwargs = options.override_tracing_kwargs
    function = exporting.lower(exported_model, args, kwargs)
    if not options.export_weights:
        function.parameters.clear()
    return StableHLOGraphModule(function)


def save_as_stablehlo(
    exported_model: "ExportedProgram",
    stablehlo_dir: Folder,
    options: StableHLOExportOptions | None = None,
) -> None:
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: Folder,
    options: StableHLOExportOptions | None = None,
) -> None:
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)
