"""Elementwise ops and casts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from specc.frontend.exported import named_arguments, op_name, sources
from specc.frontend.incremental import elementwise, experts
from specc.frontend.incremental.arithmetic import Operand
from specc.frontend.incremental.cells import Unsupported
from specc.frontend.incremental.integers import is_integer, require_small
from specc.frontend.incremental.translation import Translation, by_name, rule
from specc.ir.formulas import Formula, operand


@rule(*elementwise.RULES.keys() - {"clamp", "div"})
def by_formula(t: Translation, node: Node) -> Tensor:
    require_small(t, node)
    if op_name(node).startswith("bitwise") and is_integer(node):
        raise Unsupported("has no lowering on integers")
    return _computed(t, node, elementwise.RULES[op_name(node)])


@rule("div", "floor_divide", "remainder")
def divide(t: Translation, node: Node) -> Tensor:
    name = op_name(node)
    if name == "div" and not node.kwargs.get("rounding_mode"):
        return by_formula(t, node)
    if not is_integer(node) or node.kwargs.get("rounding_mode", "floor") != "floor":
        raise Unsupported("has no lowering, except on integers and rounding down")
    require_small(t, node)
    return _computed(t, node, elementwise.remainder if name == "remainder" else elementwise.quotient)


def _computed(t: Translation, node: Node, make: Callable[..., Formula]) -> Tensor:
    operands: list[Operand] = []

    def as_formula(argument: Any) -> Any:
        if argument is None or isinstance(argument, str):
            return argument
        if isinstance(value := t.operand(argument), float):
            return value
        operands.append(value)
        return operand(len(operands) - 1)

    args, kwargs = [as_formula(each) for each in node.args], node.kwargs.items()
    formula = make(*args, **{key: as_formula(each) for key, each in kwargs})
    return t.emit.pointwise(formula, *operands).expand(t.shape(node))


@rule("clamp")
def clamp(t: Translation, node: Node) -> Tensor:
    """Ids of experts often get one that changes nothing."""
    x, low, high = named_arguments(node).values()
    count = experts.ranked_count(t.cells(x), t.columns) if sources(node) == [x] else None
    if count and (low or 0) <= 0 and (high is None or high >= count - 1):
        return t.cells(x)
    return by_formula(t, node)


@rule("_to_copy", "copy")
def cast(t: Translation, node: Node) -> Tensor:
    (source,) = sources(node)
    x = t.cells(source).expand(t.shape(node))
    if node.meta["val"].dtype == torch.bool != source.meta["val"].dtype:
        return t.emit.pointwise(("ne", operand(0), 0.0), x)
    if is_integer(node) and source.meta["val"].is_floating_point():
        raise Unsupported("rounds floats to integers, which has no lowering")
    if node.meta["val"].is_floating_point() and node.meta["val"].itemsize < 2:
        raise Unsupported("rounds activations to 8 bits, which has no lowering")
    require_small(t, node)
    return x


@rule("index_put")
@by_name
def masked_assignment(
    t: Translation, node: Node, input: Node, indices: list[Node | None], values: Node, accumulate: bool
) -> Tensor:
    """`x[mask] = number`."""
    mask, *others = indices
    number = t.operand(values)
    if (
        not mask
        or mask.meta["val"].dtype != torch.bool
        or others
        or accumulate
        or not isinstance(number, float)
    ):
        raise Unsupported("has no lowering unless it puts one number where a mask is true")
    x, condition = t.cells(input), t.cells(mask)
    condition = condition.view(*condition.shape, *[1] * (x.ndim - condition.ndim))
    return t.emit.pointwise(("where", operand(0), number, operand(1)), condition, x)


@rule("native_dropout")
def dropout(t: Translation, node: Node) -> Tensor:
    raise Unsupported("is random, so call eval() before exporting")
