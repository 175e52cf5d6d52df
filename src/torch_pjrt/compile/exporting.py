"""Turns a program of torch.export into one function of plain StableHLO, and runs such functions."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch.utils import _pytree as pytree

from torch_pjrt import _C
from torch_pjrt.compile import artifacts, composites

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class Signature(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Signature":
        return Signature(tuple(tensor.shape), tensor.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {list(self.shape)}"


class Input(NamedTuple):
    """A parameter is found by its name, and the others by their position among their kind."""

    kind: Literal["parameter", "input_arg", "constant", "random_key"]
    signature: Signature
    position: int = -1
    name: str = ""


@dataclasses.dataclass
class Function:
    """`main` takes `inputs`. It gives the model's tensors, then new values for `written_inputs`."""

    #: StableHLO: text, or a portable artifact that was loaded without its text.
    program: str | bytes
    inputs: list[Input]
    outputs: list[Signature]
    written_inputs: list[int]
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    #: The arguments and results that are no tensors, by their position. They are compiled in.
    fixed_arguments: dict[int, Any]
    fixed_results: dict[int, Any]
    #: On the CPU. Buffers count as parameters.
    parameters: dict[str, torch.Tensor]
    constants: list[torch.Tensor]

    @functools.cached_property
    def _program(self) -> _C.ImportedProgram:
        return _C.ImportedProgram(self.program)

    @property
    def text(self) -> str:
        return self.program if isinstance(self.program, str) else artifacts.text_of(self.program)

    def bytecode(self) -> bytes:
        return artifacts.of_text(self.program) if isinstance(self.program, str) else self.program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Its results are on the device of its first tensor."""
        given = _flatten(self.in_spec, args, kwargs)
        for position, value in self.fixed_arguments.items():
            if torch.is_tensor(given[position]) or given[position] != value:
                raise ValueError(
                    f"argument {position}: expected {value!r}, with which the model was exported, "
                    f"got {given[position]!r}"
                )
        operands = [self._operand(wanted, given) for wanted in self.inputs]
        computed = self._program.run(operands)
        count = len(computed) - len(self.written_inputs)
        with torch.no_grad():
            for index, value in zip(self.written_inputs, computed[count:], strict=True):
                operands[index].copy_(value)
        device = next((each.device for each in given if torch.is_tensor(each)), "cpu")
        results: list[Any] = [each.to(device) for each in computed[:count]]
        for position, value in sorted(self.fixed_results.items()):
            results.insert(position, value)
        return pytree.tree_unflatten(results, self.out_spec)

    def _operand(self, wanted: Input, given: Sequence[Any]) -> torch.Tensor:
        if wanted.kind == "random_key":
            return torch.empty((), dtype=torch.int64, device="cpu").random_()
        if wanted.kind != "parameter":
            value = (given if wanted.kind == "input_arg" else self.constants)[wanted.position]
        elif (value := self.parameters.get(wanted.name)) is None:
            raise RuntimeError(f"the model was exported or saved without its weight {wanted.name}")
        found = Signature.of(value) if isinstance(value, torch.Tensor) else type(value).__name__
        if found != wanted.signature:
            what = "argument" if wanted.kind == "input_arg" else wanted.kind
            raise ValueError(
                f"{what} {wanted.name or wanted.position}: expected {wanted.signature}, got {found}"
            )
        return value


def _flatten(spec: pytree.TreeSpec, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    order = spec.child(1).context
    if set(kwargs) == set(order):
        kwargs = {name: kwargs[name] for name in order}
    leaves, found = pytree.tree_flatten((tuple(args), dict(kwargs)))
    if found != spec:
        raise TypeError(
            f"expected arguments like {pytree.treespec_pprint(spec)}, "
            f"got {pytree.treespec_pprint(found)}"
        )
    return leaves


def _on_the_device(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """A copy in which whatever names a device names this one."""

    def replace(value: Any) -> Any:
        return torch.device("xla") if isinstance(value, torch.device) else value

    module = copy.deepcopy(module)
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs), replace
                )
                if getattr(node.target, "__name__", None) == "wrap_with_autocast":
                    node.update_arg(0, "xla")
            part.recompile()
    return module


def _placeholders(
    exported: "ExportedProgram", given: Sequence[Any]
) -> list[tuple[Any, Input | None]]:
    """The value of each of the graph's inputs, and its source if it is a tensor."""
    state, arguments = {**exported.state_dict, **exported.constants}, enumerate(given)
    found: list[tuple[Any, Input | None]] = []
    for spec in exported.graph_signature.input_specs:
        if spec.kind.name == "USER_INPUT":
            position, value = next(arguments)
            is_tensor = isinstance(value, torch.Tensor)
            found.append(
                (value, Input("input_arg", Signature.of(value), position) if is_tensor else None)
            )
        elif spec.target and isinstance(value := state.get(spec.target), torch.Tensor):
            found.append((value, Input("parameter", Signature.of(value), name=spec.target)))
        else:
            raise NotImplementedError(
                f"export: expected inputs that are tensors or numbers, got the {spec.kind.name} "
                f"{spec.arg.name}"
            )
    return found


def lower(exported: "ExportedProgram", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Function:
    """The function is for these arguments' shapes and dtypes. None of the model's ops is run."""
    if exported.range_constraints:
        warnings.warn(
            "dynamic shapes are not exported: the StableHLO has the sizes of the example inputs",
            stacklevel=3,
        )
    given = _flatten(exported.call_spec.in_spec, args, kwargs)
    placeholders = _placeholders(exported, given)
    tensors = [(value, source) for value, source in placeholders if source is not None]
    module, graph_signature = _on_the_device(exported.graph_module), exported.graph_signature
    composites.fold_marked_patterns(module)
    outputs: list[Signature] = []
    fixed_results: dict[int, Any] = {}

    @torch.no_grad()
    def run(stand_ins: list[torch.Tensor]) -> list[torch.Tensor]:
        remaining = iter(stand_ins)
        values = [value if source is None else next(remaining) for value, source in placeholders]
        names = [spec.target or spec.arg.name for spec in graph_signature.input_specs]
        produced = torch.fx.Interpreter(module).run(*values)
        results = []
        for spec, value in zip(graph_signature.output_specs, produced, strict=True):
            if spec.kind.name.endswith("_MUTATION"):
                values[names.index(spec.target or "")].copy_(value)
            else:
                results.append(value)
        fixed_results.update((i, x) for i, x in enumerate(results) if not torch.is_tensor(x))
        outputs.extend(Signature.of(x) for x in results if torch.is_tensor(x))
        return [x for x in results if torch.is_tensor(x)]

    lowered = _C.export_function([value for value, _ in tensors], run)
    inputs = [source for _, source in tensors]
    inputs += [Input("constant", Signature.of(x), i) for i, x in enumerate(lowered.constants)]
    key = Signature((), torch.int64)
    inputs += [Input("random_key", key, i) for i in range(lowered.random_draws)]
    return Function(
        program=lowered.stablehlo,
        inputs=inputs,
        outputs=outputs + [inputs[i].signature for i in lowered.written_arguments],
        written_inputs=lowered.written_arguments,
        in_spec=exported.call_spec.in_spec,
        out_spec=exported.call_spec.out_spec,
        fixed_arguments={i: x for i, x in enumerate(given) if not torch.is_tensor(x)},
        fixed_results=fixed_results,
        parameters={s.name: x.detach().to("cpu", copy=True) for x, s in tensors if s.name},
        constants=lowered.constants,
    )
