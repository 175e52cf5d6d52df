"""Not built: each name raises when it is used."""

from torch_xla import _unbuilt

StableHLOExportOptions = _unbuilt.cls("StableHLOExportOptions", _unbuilt.EXPORT)
StableHLOGraphModule = _unbuilt.cls("StableHLOGraphModule", _unbuilt.EXPORT, "load")
exported_program_to_stablehlo = _unbuilt.function("exported_program_to_stablehlo", _unbuilt.EXPORT)
save_as_stablehlo = _unbuilt.function("save_as_stablehlo", _unbuilt.EXPORT)
save_torch_model_as_stablehlo = _unbuilt.function("save_torch_model_as_stablehlo", _unbuilt.EXPORT)
