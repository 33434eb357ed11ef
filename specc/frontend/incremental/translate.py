"""Walks an exported graph and rebuilds what depends on the tokens from row-wise ops and attention."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specc.frontend.exported import (
    LAYOUT_OPS,
    Exported,
    apply,
    chooses_matrices,
    named_arguments,
    op_name,
    sources,
)
from specc.frontend.incremental import attention, elementwise, experts
from specc.frontend.incremental.arithmetic import Arithmetic, Constant, Operand
from specc.frontend.incremental.attention import Scores
from specc.frontend.incremental.cells import (
    PROBE_LENGTH,
    Columns,
    MixesPositions,
    Unsupported,
    columns_of,
    rows_of,
)
from specc.frontend.incremental.constants import Constants
from specc.frontend.incremental.masks import Mask, MaskReader
from specc.frontend.incremental.positions import data_nodes, tabulate
from specc.frontend.incremental.score_ops import apply_to_scores
from specc.frontend.incremental.site import Site
from specc.frontend.sources.messages import unforeseen
from specc.ir import ops
from specc.ir.attention import Reach
from specc.ir.errors import CompileError
from specc.ir.formulas import operand
from specc.ir.graph import add_input, add_weight, call, remove_dead_nodes
from specc.ir.types import Type
from specc.runtime.artifact.tables import Row

_RECURRENT = (
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "mkldnn_rnn_layer",
    "scan",
    "associative_scan",
    "while_loop",
)
_ACROSS_POSITIONS = ("convolution", "cumsum", "cumprod", "cummax", "logcumsumexp", "avg_pool2d", "_fft_r2c")
_ADD, _MULTIPLY = (("add", operand(0), operand(1)), ("mul", operand(0), operand(1)))


@dataclass(frozen=True)
class _Complex:
    real: Tensor
    imaginary: Tensor


def make_incremental(exported: Exported, site: Site, input_types: Mapping[str, Type]) -> Graph:
    """The graph's outputs are `result0`, `result1`, ... and its caches. Each result has positions first."""
    refuse_sequence_ops(exported)
    return _Translator(exported, site, input_types).run()


def refuse_sequence_ops(exported: Exported) -> None:
    """Such an op is the cause to name, whatever else the layers around it would run into."""
    suspects = [node for node in exported.graph.nodes if op_name(node) in _RECURRENT + _ACROSS_POSITIONS]
    data = data_nodes(exported) if suspects else ()
    for node in suspects:
        if node in data:
            cause = Unsupported("is recurrent") if op_name(node) in _RECURRENT else MixesPositions()
            raise _refusal(exported, node, cause)


class _Translator:
    def __init__(self, exported: Exported, site: Site, input_types: Mapping[str, Type]) -> None:
        self._exported, self._site, self._input_types = exported, site, input_types
        self._graph = Graph()
        self._columns = Columns(self._graph, site.weights)
        self._emit = Arithmetic(self._columns, site)
        self._constants = Constants(exported, site.length)
        self._masks = MaskReader(exported, self._constants.full)
        self._data = self._constants.data
        self._values: dict[Node, Any] = {}
        self._caches = attention.Caches(self._columns, site)
        self._tables: dict[str, Tensor] = {}

    def run(self) -> Graph:
        results = {}
        try:
            for node in self._exported.live_nodes():
                if node in self._data:
                    self._values[node] = self._translate(node)
            for number, node in enumerate(self._exported.results):
                results[f"result{number}"] = self._result(node)
        except Unsupported as cause:
            raise _refusal(self._exported, node, cause) from None
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(
                f"rewriting {_described(node)} of {self._exported.name} {unforeseen(error)}"
            ) from error
        self._graph.output({**results, **self._caches.newest})
        remove_dead_nodes(self._graph)
        return self._graph

    def _result(self, node: Node) -> Node:
        cells = self._cells(node)
        axis = self._exported.length_axes(node)[0]
        cells = (cells[:1] if axis and cells.ndim > 2 else cells).movedim(axis, 0).flatten(1)
        in_order = rows_of(cells).unique(dim=1).tolist() == [[row] for row in range(PROBE_LENGTH)]
        if not in_order or (columns_of(cells) != columns_of(cells[0])).any():
            raise MixesPositions
        return self._columns.value(columns_of(cells[0]))

    def _translate(self, node: Node) -> Any:
        name = op_name(node)
        if node.op == "placeholder":
            role = self._exported.roles[node]
            cells = self._columns.cells(add_input(self._graph, role, self._input_types[role]))
            shape = self._exported.shape_at(node, PROBE_LENGTH)
            return (cells if node.meta["val"].is_floating_point() else cells[:, 0]).expand(shape)
        operands = [self._values.get(source) for source in sources(node)]
        if any(isinstance(each, Scores) for each in operands) and name not in ("bmm", "matmul", "mm"):
            return apply_to_scores(node, self._values, self._constants)
        if any(isinstance(each, _Complex) for each in operands):
            return self._on_complex(node, name)
        if name == "clamp" and isinstance(ids := operands[0], Tensor) and len(operands) == 1:
            bounds = named_arguments(node)
            if experts.are_within(ids, bounds["min"], bounds["max"], self._columns):
                return ids
        if name in elementwise.RULES:
            return self._elementwise(node, name)
        if name in ("index", "index_select") and node.args[0] not in self._data:
            return self._indexed_table(node)
        if name in LAYOUT_OPS:
            return self._layout(node, name)
        rule: Callable[..., Any] | None = getattr(self, f"_aten_{name.lstrip('_')}", None)
        if rule is None:
            raise Unsupported("has no lowering")
        return rule(node, **named_arguments(node))

    # Operands

    def _cells(self, node: Node) -> Tensor:
        if node not in self._values:
            self._values[node] = self._looked_up(node, lambda table: table)
        if not isinstance(self._values[node], Tensor):
            raise Unsupported("has no lowering at that point of attention")
        return self._values[node]

    def _looked_up(self, node: Node, part: Callable[[Tensor], Tensor]) -> Tensor:
        table, axis = tabulate(self._exported, node, self._constants.short, self._constants.full)
        weight = self._site.weights.add(part(table).reshape(len(table), -1).float())
        if weight.name not in self._tables:
            rows = self._site.signature.input(self._graph, "rows")
            found = call(self._graph, ops.lookup, add_weight(self._graph, weight), rows, int(Row.POSITION))
            self._tables[weight.name] = self._columns.cells(found)
        cells = self._tables[weight.name].view(PROBE_LENGTH, *table.shape[1:]).movedim(0, axis)
        return cells.expand(self._exported.shape_at(node, PROBE_LENGTH))

    def _operand(self, value: Any) -> Operand | float:
        if isinstance(value, Node) and isinstance(value.meta["val"], Tensor):
            if value in self._data and value.meta["val"].dtype in (torch.int32, torch.int64):
                raise Unsupported("does arithmetic on token ids, which has no lowering")
            if value in self._data or self._exported.length_axes(value):
                return self._cells(value)
        constant = self._constants.value(value)
        return (
            Constant(constant) if isinstance(constant, Tensor) and constant.numel() > 1 else float(constant)
        )

    def _with(self, formula: Any, x: Tensor, other: Any) -> Tensor:
        """`x` combined with an optional operand, such as a bias."""
        if other is None:
            return x
        value = self._operand(other)
        if isinstance(value, float):
            return self._emit.pointwise((formula[0], operand(0), value), x)
        return self._emit.pointwise(formula, x, value)

    # Kinds of op

    def _elementwise(self, node: Node, name: str) -> Tensor:
        operands: list[Operand] = []

        def as_formula(argument: Any) -> Any:
            if argument is None or isinstance(argument, str):
                return argument
            if isinstance(value := self._operand(argument), float):
                return value
            operands.append(value)
            return operand(len(operands) - 1)

        args, kwargs = [as_formula(each) for each in node.args], node.kwargs.items()
        formula = elementwise.RULES[name](*args, **{key: as_formula(each) for key, each in kwargs})
        return self._emit.pointwise(formula, *operands).expand(self._exported.shape_at(node, PROBE_LENGTH))

    def _layout(self, node: Node, name: str) -> Any:
        def value_of(source: Node) -> Any:
            value = source.meta.get("val")
            is_moved = source is node.args[0] or (isinstance(value, Tensor) and value.is_floating_point())
            if source in self._data and not is_moved and name not in ("cat", "stack"):
                raise Unsupported("selects by a value that depends on the tokens, which has no lowering")
            if source in self._data:
                return self._values[source]
            if is_moved and not self._exported.length_axes(source):
                raise MixesPositions
            return self._cells(source) if is_moved else self._constants.short(source)

        # A part of the sequence would be followed rightly at the probe's length alone.
        values = node.meta["val"] if isinstance(node.meta["val"], list | tuple) else [node.meta["val"]]
        for value in values:
            short, double = (math.prod(self._exported.size_at(n, t) for n in value.shape) for t in (64, 128))
            if double != 2 * short:
                raise Unsupported("takes only some positions, so there are not logits for each token")
        return apply(node, value_of)

    def _indexed_table(self, node: Node) -> Any:
        table: Any = node.args[0]
        ids: Any = node.args[-1]
        if isinstance(ids, list):
            ids = ids[0] if len(ids) == 1 else None
        if ids is None or (op_name(node) == "index_select" and node.args[1] != 0):
            raise Unsupported("has no lowering")
        rule = experts.Chosen if chooses_matrices(node) else self._emit.embed
        return rule(self._constants.value(table), self._cells(ids))

    def _on_complex(self, node: Node, name: str) -> Any:
        """Just enough for rotary embeddings written as a complex product."""
        if name == "view_as_real":
            value = self._values[node.all_input_nodes[0]]
            return torch.stack([value.real, value.imaginary], -1)
        if name != "mul" or len(node.all_input_nodes) != 2:
            raise Unsupported("has no lowering on complex numbers")
        x, y = (
            self._values.get(each)
            or _Complex(self._looked_up(each, torch.real), self._looked_up(each, torch.imag))
            for each in node.all_input_nodes
        )
        first, second = ("mul", operand(0), operand(1)), ("mul", operand(2), operand(3))
        return _Complex(
            self._emit.pointwise(("sub", first, second), x.real, y.real, x.imaginary, y.imaginary),
            self._emit.pointwise(("add", first, second), x.real, y.imaginary, x.imaginary, y.real),
        )

    def _attend(
        self, scores: Scores, values: Tensor, reach: Reach | None = None, layer: int | None = None
    ) -> Tensor:
        reach = reach or Reach(self._masks.window(scores.masks, scores.is_causal))
        return attention.attend(scores, values, self._columns, self._site, self._caches, reach, layer)

    def _grouped(self, query: Node, key: Node, value: Node, scale: Any) -> tuple[Scores, Tensor]:
        queries, keys, values = map(self._cells, (query, key, value))
        if queries.ndim > 2 and queries.shape[-3] > keys.shape[-3]:
            keys, values = (
                each.repeat_interleave(queries.shape[-3] // each.shape[-3], -3) for each in (keys, values)
            )
        scale = self._constants.value(scale)
        return attention.multiply(queries, keys).scaled(
            queries.shape[-1] ** -0.5 if scale is None else scale
        ), values

    # One rule for each remaining ATen op, with its arguments by name. `input` is ATen's `self` too.

    def _aten_scaled_dot_product_attention(
        self, node: Node, query: Node, key: Node, value: Node, attn_mask: Node | None, **options: Any
    ) -> Tensor:
        if options["dropout_p"]:
            raise Unsupported("has dropout on, so call eval() before exporting")
        scores, values = self._grouped(query, key, value, options["scale"])
        if attn_mask in self._data:
            raise Unsupported("has a mask that depends on the tokens")
        if attn_mask is not None:
            scores = scores.masked(
                Mask(attn_mask, "shows" if attn_mask.meta["val"].dtype == torch.bool else "adds")
            )
        return self._attend(replace(scores, is_causal=options["is_causal"]).normalised(-1), values)

    def _aten_cached_attention(
        self, node: Node, query: Node, key: Node, value: Node, layer: int, **reach: Any
    ) -> Tensor:
        scores, values = self._grouped(query, key, value, None)
        return self._attend(scores.normalised(-1), values, Reach(**reach), layer)

    def _aten_earlier_rows(self, node: Node, x: Node, back: int) -> Tensor:
        return self._emit.earlier(self._cells(x), back)

    def _aten_topk(self, node: Node, input: Node, k: int, dim: int, largest: bool, **_: Any) -> list[Tensor]:
        if not largest:
            raise Unsupported("has no lowering for the smallest values")
        return [each.movedim(-1, dim) for each in self._emit.top_k(self._cells(input).movedim(dim, -1), k)]

    def _aten_matmul(self, node: Node, **operands: Node) -> Any:
        left, right = operands.values()
        for matrices, vectors in ((left, right), (right, left)):
            if isinstance(chosen := self._values.get(matrices), experts.Chosen):
                return experts.multiply(
                    chosen, self._cells(vectors), matrices is left, self._columns, self._site
                )
        if isinstance(self._values.get(left), Scores):
            return self._attend(self._values[left], self._cells(right))
        if left in self._data and right in self._data:
            return attention.multiply(self._cells(left), self._cells(right).mT)
        is_left = left in self._data
        x, matrix = self._cells(left if is_left else right), self._constants.value(right if is_left else left)
        if matrix.ndim < 2 or x.ndim < 2:
            raise Unsupported("has no lowering for a vector")
        x, matrix = (x, matrix.mT) if is_left else (x.mT, matrix)
        if matrix.ndim == 2:
            product = self._emit.linear(x, matrix)
        else:
            batch = torch.broadcast_shapes(x.shape[:-2], matrix.shape[:-2])
            pairs = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (x, matrix))
            product = torch.stack(list(map(self._emit.linear, *pairs))).unflatten(0, batch)
        return product if is_left else product.mT

    _aten_mm = _aten_bmm = _aten_matmul

    def _aten_linear(self, node: Node, input: Node, weight: Node, bias: Node | None) -> Tensor:
        return self._with(_ADD, self._emit.linear(self._cells(input), self._constants.value(weight)), bias)

    def _aten_addmm(
        self, node: Node, input: Node, mat1: Node, mat2: Node, beta: float, alpha: float
    ) -> Tensor:
        if beta != 1 or alpha != 1:
            raise Unsupported("has no lowering with alpha or beta")
        return self._with(_ADD, self._aten_matmul(node, left=mat1, right=mat2), input)

    def _aten_embedding(self, node: Node, weight: Node, indices: Node, **_: Any) -> Tensor:
        return self._emit.embed(self._constants.value(weight), self._cells(indices))

    def _aten_to_copy(self, node: Node, input: Node, **_: Any) -> Tensor:
        before, after = input.meta["val"].dtype, node.meta["val"].dtype
        if after == torch.bool:
            return self._emit.pointwise(("ne", operand(0), 0.0), self._cells(input))
        if after.is_floating_point != (before.is_floating_point or before == torch.bool):
            raise Unsupported("converts between integers and floats, which has no lowering")
        return self._cells(input)

    def _aten_layer_norm(
        self,
        node: Node,
        input: Node,
        normalized_shape: list[int],
        weight: Any,
        eps: Any,
        bias: Any = None,
        **_: Any,
    ) -> Tensor:
        x = self._cells(input)
        eps = torch.finfo(input.meta["val"].dtype).eps if eps is None else eps
        normed = self._emit.norm(x.flatten(-len(normalized_shape)), eps, op_name(node) == "layer_norm")
        return self._with(_ADD, self._with(_MULTIPLY, normed.view(x.shape), weight), bias)

    _aten_rms_norm = _aten_layer_norm

    def _aten_mean(
        self, node: Node, input: Node, dim: Any = None, correction: Any = None, **_: Any
    ) -> Tensor:
        x, name = self._cells(input), op_name(node)
        axes = dim or range(x.ndim)
        if name == "var":
            reduced = self._emit.variance(x, axes, 1 if correction is None else correction)
        else:
            reduced = self._emit.reduce(x, name, axes)
        return reduced.reshape(self._exported.shape_at(node, PROBE_LENGTH))

    _aten_sum = _aten_amax = _aten_var = _aten_mean

    def _aten_softmax(self, node: Node, input: Node, dim: int, **_: Any) -> Tensor:
        return self._emit.softmax(self._cells(input), dim, logarithm="log" in op_name(node))

    _aten_log_softmax = _aten_softmax

    def _aten_view_as_complex(self, node: Node, input: Node) -> _Complex:
        return _Complex(*self._cells(input).unbind(-1))

    def _aten_native_dropout(self, node: Node, **_: Any) -> Tensor:
        raise Unsupported("is random, so call eval() before exporting")


def _refusal(exported: Exported, node: Node, cause: Unsupported) -> CompileError:
    return CompileError(
        f"{exported.name} cannot be served: {_described(node)} {cause}; "
        "specc takes causal models in which only softmax attention joins positions"
    )


def _described(node: Node) -> str:
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    return f"the op {op_name(node)}" + (f" in {modules[-1]}" if modules else "")
