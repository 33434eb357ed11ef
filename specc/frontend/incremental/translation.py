"""What is known so far in the walk over a graph, and the tables of rules that extend it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specc.frontend.exported import Exported, named_arguments
from specc.frontend.incremental.arithmetic import Arithmetic, Constant, Operand
from specc.frontend.incremental.attention import Caches
from specc.frontend.incremental.cells import PROBE_LENGTH, Columns, Unsupported, cells_at, columns_of
from specc.frontend.incremental.constants import Constants
from specc.frontend.incremental.masks import MaskReader
from specc.frontend.incremental.positions import tabulate
from specc.frontend.incremental.site import Site
from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import add_weight, call
from specc.runtime.artifact.tables import Row

Rule = TypeVar("Rule", bound=Callable[..., Any])
OP_RULES: dict[str, Callable[..., Any]] = {}
VALUE_RULES: dict[type, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """For the ops of those names. It takes the translation and the node, and returns the node's value."""

    def register(function: Rule) -> Rule:
        OP_RULES.update(dict.fromkeys(names, function))
        return function

    return register


def by_name(function: Callable[..., Any]) -> Callable[[Any, Node], Any]:
    """Also gives a rule the op's arguments, by name. `input` is ATen's `self` too."""
    return lambda t, node: function(t, node, **named_arguments(node))


def reads(kind: type) -> Callable[[Rule], Rule]:
    """As `rule`, for any op with an operand whose value is of that kind. It comes before the op's own."""
    return lambda function: VALUE_RULES.setdefault(kind, function)  # type: ignore[return-value]


class Translation:
    """`values` has the cells of each node so far that depends on the tokens, or what a rule made instead."""

    def __init__(self, exported: Exported, site: Site) -> None:
        self.exported, self.site, self.graph = exported, site, Graph()
        self.columns = Columns(self.graph, site.weights)
        self.emit = Arithmetic(self.columns, site)
        self.constants = Constants(exported, site.length)
        self.masks = MaskReader(exported, self.constants.full)
        self.caches = Caches(self.columns, site)
        self.slots: dict[str, Node] = {}  # the newest of each array of recurrent state
        self.data = self.constants.data
        self.values: dict[Node, Any] = {}
        self._tables: dict[str, Tensor] = {}

    def shape(self, node: Node) -> list[int]:
        return self.exported.shape_at(node, PROBE_LENGTH)

    def cells(self, node: Node) -> Tensor:
        if node not in self.values and 0 in self.shape(node):
            return torch.empty(self.shape(node), dtype=torch.long)
        if node not in self.values:
            self.values[node] = self.looked_up(node, lambda table: table)
        if not isinstance(self.values[node], Tensor):
            raise Unsupported("has no lowering at that point of attention")
        return self.values[node]

    def looked_up(self, node: Node, part: Callable[[Tensor], Tensor]) -> Tensor:
        """The cells of a value that depends on positions alone."""
        table, axis = tabulate(self.exported, node, self.constants.short, self.constants.full)
        for each in range(1, table.ndim):  # a tensor that was only allocated is one number, however wide
            table = table.narrow(each, 0, 1) if table.stride(each) == 0 else table
        return self._by_position(part(table)).movedim(0, axis).expand(self.shape(node))

    def filled(self, rows: Tensor, value: Tensor) -> Tensor:
        """Cells of those rows that hold a constant. The two broadcast."""
        return cells_at(rows, columns_of(self._by_position(value[None])[0]))

    def _by_position(self, table: Tensor) -> Tensor:
        weight = self.site.weights.add(table.reshape(len(table), -1).float())
        if weight.name not in self._tables:
            rows = self.site.signature.input(self.graph, "rows")
            found = call(self.graph, ops.lookup, add_weight(self.graph, weight), rows, int(Row.POSITION))
            self._tables[weight.name] = self.columns.cells(found)
        return self._tables[weight.name].view(PROBE_LENGTH, *table.shape[1:])

    def operand(self, value: Any) -> Operand | float:
        is_tensor = isinstance(value, Node) and isinstance(value.meta["val"], Tensor)
        if is_tensor and (value in self.data or self.exported.length_axes(value)):
            return self.cells(value)
        constant = self.constants.value(value)
        return (
            Constant(constant) if isinstance(constant, Tensor) and constant.numel() > 1 else float(constant)
        )

    def combined(self, function: str, x: Tensor, other: Any) -> Tensor:
        """`x` with an optional argument, such as a bias."""
        if other is None:
            return x
        value = self.operand(other)
        if isinstance(value, float):
            return self.emit.pointwise((function, operand(0), value), x)
        return self.emit.pointwise((function, operand(0), operand(1)), x, value)
