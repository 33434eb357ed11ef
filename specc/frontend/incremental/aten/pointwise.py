"""Elementwise ops and casts."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import named_arguments, op_name, sources
from specc.frontend.incremental import elementwise, experts
from specc.frontend.incremental.arithmetic import Operand
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.translation import Translation, by_name, rule
from specc.ir.formulas import operand


@rule(*elementwise.RULES.keys() - {"clamp"})
def by_formula(t: Translation, node: Node) -> Tensor:
    operands: list[Operand] = []

    def as_formula(argument: Any) -> Any:
        if argument is None or isinstance(argument, str):
            return argument
        if isinstance(value := t.operand(argument), float):
            return value
        operands.append(value)
        return operand(len(operands) - 1)

    args, kwargs = [as_formula(each) for each in node.args], node.kwargs.items()
    formula = elementwise.RULES[op_name(node)](*args, **{key: as_formula(each) for key, each in kwargs})
    return t.emit.pointwise(formula, *operands).expand(t.shape(node))


@rule("clamp")
def clamp(t: Translation, node: Node) -> Tensor:
    bounds = named_arguments(node)
    if len(sources(node)) == 1:
        ids = t.cells(bounds["input"])
        if experts.are_within(ids, bounds["min"], bounds["max"], t.columns):
            return ids
    return by_formula(t, node)


@rule("_to_copy")
@by_name
def cast(t: Translation, node: Node, input: Node, **_: Any) -> Tensor:
    before, after = input.meta["val"].dtype, node.meta["val"].dtype
    if after == torch.bool:
        return t.emit.pointwise(("ne", operand(0), 0.0), t.cells(input))
    if after.is_floating_point != (before.is_floating_point or before == torch.bool):
        raise Unsupported("converts between integers and floats, which has no lowering")
    return t.cells(input)


@rule("native_dropout")
def dropout(t: Translation, node: Node) -> Tensor:
    raise Unsupported("is random, so call eval() before exporting")
