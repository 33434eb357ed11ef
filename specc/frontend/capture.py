"""Gets a functional ATen graph of any length from `torch.export`, and names its inputs and results."""

import contextlib
import gc
import io
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx import config as fx_config

from specc.frontend.exported import LAYOUT_OPS, Exported
from specc.frontend.sources.messages import one_line, quiet_libraries
from specc.ir.errors import CompileError

EXAMPLE_LENGTH = 5  # export freezes a length of 1
REEXPORT = (
    "torch.export.save(torch.export.export(model, (torch.zeros(1, 8, dtype=torch.long),), "
    'dynamic_shapes=({1: torch.export.Dim.DYNAMIC},)), "model.pt")'
)
# Left whole, since the passes read them more easily than their parts. Recurrent ops are kept to be named.
_KEPT = LAYOUT_OPS | {
    *("scaled_dot_product_attention", "linear", "matmul", "layer_norm", "rms_norm", "gelu", "softmax"),
    *("masked_fill", "tril", "triu", "lstm", "gru", "rnn_tanh", "rnn_relu"),
}
_SIDE_INPUTS = {"attention_mask": "ones", "position_ids": "positions", "positions": "positions"}


def capture_model(model: nn.Module | ExportedProgram, name: str) -> Exported:
    """A model that maps `input_ids[1, T]` to logits."""
    if isinstance(model, nn.Module):
        _refuse_recurrent_layers(model, name)
        model = _export(model, (torch.zeros(1, EXAMPLE_LENGTH, dtype=torch.long),), name)
    program = _functional(model, name)
    roles: dict[Node, str] = {}
    for node in _tensor_inputs(program):
        is_ids = not node.meta["val"].is_floating_point() and "tokens" not in roles.values()
        if not (role := _SIDE_INPUTS.get(node.name, "tokens" if is_ids else "")):
            raise CompileError(f"{name} needs the input {node.name}; export it with input_ids alone")
        roles[node] = role
    if "tokens" not in roles.values():
        raise CompileError(f"{name} takes no token ids; export it with input_ids alone")
    tokens = next(node for node, role in roles.items() if role == "tokens")
    logits = [node for node in _results(program, name) if node.meta["val"].ndim >= 2][:1]
    if not logits or not logits[0].meta["val"].is_floating_point():
        raise CompileError(f"{name} returns no logits; it must map input_ids[1, T] to logits[1, T, V]")
    return _assemble(program, name, roles, logits, tokens.meta["val"].shape[-1])


def capture_function(
    owner: nn.Module, function: Callable[..., Any], examples: Mapping[str, Tensor]
) -> tuple[Exported, bool]:
    """A drafter's method, and whether it returns a list. It is called on the examples, each `[1, T, ...]`."""
    name = f"{type(owner).__name__}.{getattr(function, '__name__', 'forward')}"
    program = _functional(_export(_Method(owner, function), tuple(examples.values()), name), name)
    roles = dict(zip(_tensor_inputs(program), examples, strict=True))
    length = next(iter(roles)).meta["val"].shape[1]
    return _assemble(
        program, name, roles, _results(program, name), length
    ), not program.call_spec.out_spec.is_leaf()


class _Method(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.call = owner, lambda *inputs: function(*inputs)

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(*inputs)


def _refuse_recurrent_layers(model: nn.Module, name: str) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            raise CompileError(
                f"{name} is recurrent ({type(layer).__name__}); use a model built on attention"
            )


def _export(module: nn.Module, examples: tuple[Tensor, ...], name: str) -> ExportedProgram:
    shapes: Any = torch.export.ShapesCollection()
    for example in examples:
        shapes[example] = {1: Dim.DYNAMIC}
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with _refusing(name), _tracing_quickly(), torch.no_grad():
            return torch.export.export(module.eval(), examples, dynamic_shapes=shapes, strict=False)
    finally:
        for layer, training in modes.items():
            layer.training = training


def _functional(program: ExportedProgram, name: str) -> ExportedProgram:
    with _refusing(name), _tracing_quickly():
        table = torch.export.default_decompositions()
        for op in [op for op in table if op.overloadpacket.__name__ in _KEPT and not _may_alias(op)]:
            table.pop(op)
        return program.run_decompositions(table)


def _may_alias(op: Any) -> bool:
    """Export cannot keep a composite op that returns a view."""
    return any(argument.alias_info is not None for argument in op._schema.arguments)


@contextlib.contextmanager
def _tracing_quickly() -> Iterator[None]:
    was_collecting, had_no_traces = gc.isenabled(), getattr(fx_config, "do_not_emit_stack_traces", False)
    gc.disable()  # tracing makes millions of objects, and scanning them takes a fifth of its time
    fx_config.do_not_emit_stack_traces = True  # no pass reads them
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = had_no_traces
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Export prints graphs and long advice when it fails; keep the first line."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with quiet_libraries(), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        text = str(error).strip() or type(error).__name__
        if re.search(r"data.dependent", text):
            cause = "its Python code branches on a tensor's values"
        elif "specialized" in text:
            cause = "its Python code fixes the sequence length, as a loop over positions does"
        else:
            cause = one_line(text.splitlines()[0])
        raise CompileError(
            f"torch.export cannot capture {name}: {cause}; it must export with a dynamic length"
        ) from error
    finally:
        logging.disable(disabled)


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
                f"{name} keeps state between calls, in {spec.target}; export it in eval mode, with no cache"
            )
        if spec.kind is OutputKind.USER_OUTPUT and isinstance(node, Node):
            results.append(node)
    return [node for node in results if isinstance(node.meta.get("val"), Tensor)]


def _assemble(
    program: ExportedProgram, name: str, roles: dict[Node, str], results: list[Node], length: Any
) -> Exported:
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
    longest = int(bounds.upper) if bounds is not None and bounds.upper < 2**31 else None
    return Exported(name, program.graph, constants, roles, results, symbols, longest)
