"""Elementwise formulas: trees of ATen functions over numbered operands and numbers.

A formula is a float, ("operand", i) or (function, *formulas). Truth values are 0.0 and 1.0.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Formula = Any

UNARY = ("neg", "abs", "exp", "log", "tanh", "sigmoid", "erf", "sqrt", "rsqrt", "sin", "cos", "floor")
BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "gt", "ge", "eq", "ne")


def operand(number: int) -> Formula:
    return ("operand", number)


def substitute(formula: Formula, operands: Sequence[Formula]) -> Formula:
    if isinstance(formula, float):
        return formula
    function, *arguments = formula
    if function == "operand":
        return operands[arguments[0]]
    return (function, *(substitute(argument, operands) for argument in arguments))


def over(
    formula: Formula,
    operands: Sequence[Any],
    wanted: Sequence[Any],
    inlined: Mapping[Any, Formula] | None = None,
) -> Formula:
    """A formula over `operands`, renumbered to be over `wanted`. Those in `inlined` are replaced."""
    inlined = inlined or {}
    return substitute(formula, [inlined[x] if x in inlined else operand(wanted.index(x)) for x in operands])


def size(formula: Formula) -> int:
    return 1 + sum(map(size, formula[1:])) if isinstance(formula, tuple) else 0


def evaluate(formula: Formula, operands: Sequence[Tensor]) -> Tensor:
    if isinstance(formula, float):
        return torch.tensor(formula)
    function, *arguments = formula
    if function == "operand":
        return operands[arguments[0]].float()
    values = [evaluate(argument, operands) for argument in arguments]
    if function == "where":
        values[0] = values[0] != 0
    return getattr(torch, function)(*values).float()
