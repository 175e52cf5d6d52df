"""An exported function as a folder, laid out like PyTorch/XLA's. docs/plugins.md describes it.

Users keep these, so every version that was ever written must stay readable.
"""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch.utils import _pytree as pytree

from torch_pjrt.compile.exporting import Function, Input, Signature

VERSION = 1
_MLIR_MAGIC = b"ML\xefR"


def _file_of(folder: Path, source: Input) -> Path | None:
    if source.kind == "parameter":
        return folder / "data" / quote(source.name, safe="")
    return folder / "constants" / str(source.position) if source.kind == "constant" else None


def _describe(signature: Signature) -> dict[str, Any]:
    dtype = str(signature.dtype).removeprefix("torch.")
    return {"shape": signature.shape, "dtype": dtype, "dynamic_dims": []}


def _signature(described: dict[str, Any]) -> Signature:
    if not isinstance(dtype := vars(torch).get(described["dtype"]), torch.dtype):
        raise ValueError(f"{described['dtype']!r} is no dtype")
    return Signature(tuple(described["shape"]), dtype)


def _metadata(function: Function) -> str:
    locations = [{"type_": x.kind, "position": x.position, "name": x.name} for x in function.inputs]
    described = {
        "torch_pjrt_format": VERSION,
        "name": "forward",
        "input_signature": [_describe(each.signature) for each in function.inputs],
        "input_locations": locations,
        "output_signature": [_describe(each) for each in function.outputs],
        "written_inputs": function.written_inputs,
        "input_pytree_spec": pytree.treespec_dumps(function.in_spec),
        "output_pytree_spec": pytree.treespec_dumps(function.out_spec),
        "fixed_arguments": function.fixed_arguments,
        "fixed_results": function.fixed_results,
    }
    return json.dumps(described, indent=1) + "\n"


def _write_array(path: Path, tensor: torch.Tensor) -> None:
    # NumPy has no bfloat16, so those are saved as their bits.
    plain = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        np.save(file, plain.contiguous().numpy(force=True))


def _read_array(path: Path, expected: Signature) -> torch.Tensor:
    try:
        tensor = torch.from_numpy(np.load(path, allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if (tensor.dtype, expected.dtype) == (torch.uint16, torch.bfloat16):
        tensor = tensor.view(torch.bfloat16)
    if Signature.of(tensor) != expected:
        raise ValueError(f"{path}: expected {expected}, got {Signature.of(tensor)}")
    return tensor


def save(function: Function, folder: Path, with_weights: bool, with_mlir_file: bool) -> None:
    # If either fails, an earlier export is still whole.
    metadata, bytecode = _metadata(function), function.bytecode()
    stem = folder / "functions" / "forward"
    stem.parent.mkdir(parents=True, exist_ok=True)
    # The metadata goes first and comes last, so that a save which is cut short cannot be loaded.
    for suffix in (".meta", ".mlir"):
        stem.with_suffix(suffix).unlink(missing_ok=True)
    stem.with_suffix(".bytecode").write_bytes(bytecode)
    if with_mlir_file:
        stem.with_suffix(".mlir").write_text(function.text, "utf-8")
    for source in function.inputs:
        if (path := _file_of(folder, source)) is None:
            continue
        if source.kind == "constant":
            _write_array(path, function.constants[source.position])
        elif with_weights and source.name in function.parameters:
            _write_array(path, function.parameters[source.name])
        else:
            path.unlink(missing_ok=True)
    stem.with_suffix(".meta").write_text(metadata, "utf-8")


def _without_arrays(described: dict[str, Any], program: str | bytes) -> Function:
    if (version := described["torch_pjrt_format"]) != VERSION:
        raise ValueError(f"its format is {version}, and this release reads up to {VERSION}")
    sources = zip(described["input_locations"], described["input_signature"], strict=True)
    return Function(
        program=program,
        inputs=[Input(x["type_"], _signature(s), x["position"], x["name"]) for x, s in sources],
        outputs=[_signature(each) for each in described["output_signature"]],
        written_inputs=described["written_inputs"],
        in_spec=pytree.treespec_loads(described["input_pytree_spec"]),
        out_spec=pytree.treespec_loads(described["output_pytree_spec"]),
        fixed_arguments={int(i): x for i, x in described["fixed_arguments"].items()},
        fixed_results={int(i): x for i, x in described["fixed_results"].items()},
        parameters={},
        constants=[],
    )


def _program_of(bytecode: bytes, text_file: Path) -> str | bytes:
    if not bytecode.startswith(_MLIR_MAGIC):
        return bytecode.decode(errors="replace")
    return text_file.read_text("utf-8") if text_file.exists() else bytecode


def load(folder: Path) -> Function:
    path = folder / "functions" / "forward.meta"
    metadata, program = path.read_bytes(), path.with_suffix(".bytecode").read_bytes()
    try:
        function = _without_arrays(
            json.loads(metadata), _program_of(program, path.with_suffix(".mlir"))
        )
    except (KeyError, TypeError, ValueError) as error:
        why = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not an export that torch-pjrt can read: {why}") from None
    for source in function.inputs:
        if (file := _file_of(folder, source)) is None:
            continue
        if source.kind == "constant":
            function.constants.append(_read_array(file, source.signature))
        elif file.exists():
            function.parameters[source.name] = _read_array(file, source.signature)
    return function
