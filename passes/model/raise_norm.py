"""Finds RMS and layer norms that the model spells out."""

import torch
from torch.fx import Node

from specc.ir import formulas, ops
from specc.ir.formulas import Formula, operand
from specc.ir.graph import arguments, is_call, type_of
from specc.passes.model.columns import operands_of, origin_of
from specc.passes.rules import Replacement, rewrite

_SQUARE = ("mul", operand(0), operand(0))
_MEAN_SQUARES = torch.cat([torch.zeros(1), torch.logspace(-8, 8, 33)])


@rewrite(ops.pointwise, preserves_bits=False)
def raise_norm(out: Node) -> Replacement | None:
    """x * f(mean(x^2)) or x / f(mean(x^2)) -> norm(x), where that scales by 1 / sqrt(mean + epsilon).

    `f` is recognised by its values, so any spelling does. Other scales stay as they are, and still run.
    """
    product = operands_of(out, "mul")
    candidates = [product, product[::-1]] if product else [operands_of(out, "div")]
    for x, spread in filter(None, candidates):
        chain, statistic = _unary_chain(origin_of(spread).base)
        if not is_call(statistic, ops.reduce):
            continue
        squares, kind, group = arguments(statistic)
        if kind == "amax" or not is_call(squares, ops.pointwise) or arguments(squares) != (_SQUARE, [x]):
            continue
        scales = formulas.evaluate(chain, [_MEAN_SQUARES * (group if kind == "sum" else 1)]).double()
        variances = scales ** (-2 if product else 2)
        epsilon = float(f"{variances[0]:.5g}")
        if _is_spread(spread, group) and torch.allclose(variances, _MEAN_SQUARES.double() + epsilon, 2e-5, 0):
            source = _uncentred(x, group)
            args: tuple[object, ...] = (source or x, group, epsilon, source is not None, operand(0), [])
            return lambda g, args=args: g.call(ops.norm, *args)  # type: ignore[misc]
    return None


def _unary_chain(node: Node) -> tuple[Formula, Node]:
    chain = operand(0)
    while is_call(node, ops.pointwise) and len(arguments(node)[1]) == 1:
        formula, (node,) = arguments(node)
        chain = formulas.substitute(chain, [formula])
    return chain, node


def _is_spread(node: Node, group: int) -> bool:
    """Whether each column of its base is repeated over one group."""
    origin = origin_of(node)
    return origin.equals(origin.base, torch.arange(type_of(node).width) // group)


def _uncentred(x: Node, group: int) -> Node | None:
    """`y`, if `x` is `y - mean(y)`."""
    if difference := operands_of(x, "sub"):
        y, spread = difference
        mean = origin_of(spread).base
        if is_call(mean, ops.reduce) and arguments(mean) == (y, "mean", group) and _is_spread(spread, group):
            return y
    return None
