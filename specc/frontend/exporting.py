"""Capture by `torch.export` itself: for archives, and for what the recorder does not take."""

import contextlib
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from specc.frontend.exported import Exported, is_kept
from specc.frontend.guards import longest_traced, place_that_fixes_a_size
from specc.frontend.sources.messages import one_line, shortage, unforeseen
from specc.ir.errors import CompileError

REEXPORT = (
    "torch.export.save(torch.export.export(model, (torch.zeros(1, 8, dtype=torch.long),), "
    'dynamic_shapes=({1: torch.export.Dim.DYNAMIC},)), "model.pt")'
)
_SIDE_INPUTS = {"attention_mask": "ones", "position_ids": "positions", "positions": "positions"}


def from_archive(program: ExportedProgram, name: str) -> Exported:
    program = _functional(program, name)
    roles: dict[Node, str] = {}
    for node in _tensor_inputs(program):
        is_ids = not node.meta["val"].is_floating_point() and "tokens" not in roles.values()
        if not (role := _SIDE_INPUTS.get(node.name, "tokens" if is_ids else "")):
            raise CompileError(f"{name} needs the input {node.name}; export it with input_ids alone")
        roles[node] = role
    if "tokens" not in roles.values():
        raise CompileError(f"{name} takes no token ids; export it with input_ids alone")
    tokens = next(node for node, role in roles.items() if role == "tokens")
    return _assemble(program, name, roles, tokens.meta["val"].shape[-1])


def export(module: nn.Module, examples: Mapping[str, Tensor], name: str) -> tuple[Exported, bool]:
    """Also whether it returns a list. The examples are each `[1, T, ...]`, and named by their roles."""
    shapes: Any = torch.export.ShapesCollection()
    for example in examples.values():
        shapes[example] = {1: Dim.DYNAMIC}
    with _weightless(module) as parameters, _refusing(name), torch.no_grad():
        program = torch.export.export(module, tuple(examples.values()), dynamic_shapes=shapes, strict=False)
    program = _functional(program, name)
    program.state_dict.update(parameters)
    roles = dict(zip(_tensor_inputs(program), examples, strict=True))
    exported = _assemble(program, name, roles, next(iter(roles)).meta["val"].shape[1])
    return exported, not program.call_spec.out_spec.is_leaf()


@contextlib.contextmanager
def _weightless(module: nn.Module) -> Iterator[dict[str, nn.Parameter]]:
    """Swaps the parameters for memory that is never touched, and yields the real ones by name."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    stand_ins = {
        id(each): nn.Parameter(torch.empty(each.shape, dtype=each.dtype), requires_grad=False)
        for each in parameters.values()
    }

    def assign(choose: Callable[[nn.Parameter], nn.Parameter]) -> None:
        for key, parameter in parameters.items():
            owner, _, attribute = key.rpartition(".")
            setattr(module.get_submodule(owner), attribute, choose(parameter))

    try:
        assign(lambda parameter: stand_ins[id(parameter)])
        yield parameters
    finally:
        assign(lambda parameter: parameter)


def _functional(program: ExportedProgram, name: str) -> ExportedProgram:
    with _refusing(name):
        table = torch.export.default_decompositions()
        for op in [op for op in table if is_kept(op)]:
            table.pop(op)
        return program.run_decompositions(table)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Export gives long advice when it fails; keep the first line."""
    try:
        yield
    except Exception as error:
        if shortage(error):
            raise CompileError(f"capturing {name} {unforeseen(error)}") from error
        text = str(error).strip() or type(error).__name__
        if re.search(r"data.dependent", text):
            cause = f"its Python code{_place_of(error)} branches on a tensor's values"
        elif "specialized" in text:
            place = place_that_fixes_a_size(error)
            cause = f"its Python code{place} fixes the sequence length, as a loop over positions does"
        else:
            cause = one_line(text.splitlines()[0])
        raise CompileError(
            f"torch.export cannot capture {name}: {cause}; it must export with a dynamic length"
        ) from error


def _place_of(error: Exception) -> str:
    """The innermost function on the traceback that is not torch's own."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [
        each
        for each in frames
        if each.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "specc")
    ]
    return f" in {own[-1].f_code.co_qualname}" if own else ""


def _placeholders(program: ExportedProgram) -> list[tuple[Node, Any]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return list(zip(nodes, program.graph_signature.input_specs, strict=True))


def _tensor_inputs(program: ExportedProgram) -> list[Node]:
    return [
        node
        for node, spec in _placeholders(program)
        if spec.kind is InputKind.USER_INPUT and isinstance(node.meta.get("val"), Tensor)
    ]


def _results(program: ExportedProgram, name: str) -> list[Node]:
    returned: Any = program.graph.output_node().args[0]
    results = []
    for node, spec in zip(returned, program.graph_signature.output_specs, strict=True):
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise CompileError(
                f"{name} keeps state between calls, in {spec.target}; "
                "its forward pass must write to no buffer, as a cache or a layer in training mode does"
            )
        if spec.kind is OutputKind.USER_OUTPUT and isinstance(node, Node):
            results.append(node)
    return [node for node in results if isinstance(node.meta.get("val"), Tensor)]


def _assemble(program: ExportedProgram, name: str, roles: dict[Node, str], length: Any) -> Exported:
    results = _results(program, name)
    if not isinstance(length, torch.SymInt) or not length.node.expr.free_symbols:
        raise CompileError(f"{name} was exported at a fixed length of {length}; re-export it with {REEXPORT}")
    symbol = length.node.expr
    if not symbol.is_symbol:
        raise CompileError(f"{name} takes only lengths of the form {symbol}; re-export it with {REEXPORT}")
    stored = {**program.constants, **program.state_dict}
    constants = {
        node: node.meta.get("val") if spec.kind is InputKind.USER_INPUT else stored[spec.target].detach()
        for node, spec in _placeholders(program)
        if node not in roles
    }
    # Each input may have a symbol of its own, though all are as long as the first.
    sizes = [node.meta["val"].shape[1 if node.meta["val"].ndim > 1 else 0] for node in roles]
    symbols = frozenset(size.node.expr for size in sizes if isinstance(size, torch.SymInt))
    bounds = program.range_constraints.get(symbol)
    upper = math.inf if bounds is None else bounds.upper
    longest = longest_traced(length.node.shape_env, symbols, length.node.hint or 2, upper)
    return Exported(name, program.graph, constants, roles, results, symbols, longest)
