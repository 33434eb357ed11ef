"""Sees through the ops that only move or negate columns."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from specc.ir import ops
from specc.ir.formulas import operand
from specc.ir.graph import arguments, is_call, type_of, weight_of

_NEGATIONS = (("neg", operand(0)), ("mul", operand(0), -1.0), ("mul", -1.0, operand(0)))


@dataclass(frozen=True)
class ColumnOrigin:
    """A value equal to `base[:, columns] * signs`."""

    base: Node
    columns: Tensor
    signs: Tensor

    def at(self, index: Tensor | slice) -> "ColumnOrigin":
        return ColumnOrigin(self.base, self.columns[index], self.signs[index])

    def equals(self, base: Node, columns: Tensor, signs: Tensor | int = 1) -> bool:
        return self.base is base and torch.equal(self.columns, columns) and bool((self.signs == signs).all())


def origin_of(node: Node) -> ColumnOrigin:
    args = arguments(node)
    if is_call(node, ops.slice_columns):
        return origin_of(args[0]).at(slice(args[1], args[1] + args[2]))
    if is_call(node, ops.gather_columns):
        return origin_of(args[0]).at(weight_of(args[1]).exact()[0].long())
    if is_call(node, ops.pointwise) and args[0] in _NEGATIONS:
        negated = origin_of(args[1][0])
        return ColumnOrigin(negated.base, negated.columns, -negated.signs)
    if is_call(node, ops.concat):
        parts = [origin_of(part) for part in args[0]]
        if all(part.base is parts[0].base for part in parts):
            return ColumnOrigin(
                parts[0].base, torch.cat([p.columns for p in parts]), torch.cat([p.signs for p in parts])
            )
    width = type_of(node).width
    return ColumnOrigin(node, torch.arange(width), torch.ones(width))


def operands_of(node: Node, function: str) -> list[Node] | None:
    """The two operands, if the node is just that function of them."""
    is_plain = is_call(node, ops.pointwise) and arguments(node)[0] == (function, operand(0), operand(1))
    return list(arguments(node)[1]) if is_plain else None
