"""ATen's elementwise ops as formulas. Each rule takes the op's arguments, with tensors as formulas."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from specc.ir.formulas import BINARY, UNARY, Formula


def _scaled(x: Formula, factor: float) -> Formula:
    return x if factor == 1 else ("mul", x, float(factor))


def _power(base: Formula, exponent: Formula) -> Formula:
    if exponent in (1.0, 2.0, 3.0, 4.0):
        return reduce(lambda product, x: ("mul", product, x), [base] * int(exponent))
    special = {0.5: ("sqrt", base), -0.5: ("rsqrt", base), -1.0: ("div", 1.0, base)}
    return special.get(exponent, ("pow", base, exponent))


def quotient(x: Formula, y: Formula, rounding_mode: str = "floor") -> Formula:
    """Of integers. It aims between two of them, since a GPU's division is not exact."""
    return ("floor", ("add", ("div", x, y), ("div", 0.5, ("abs", y))))


def remainder(x: Formula, y: Formula) -> Formula:
    return ("sub", x, ("mul", y, quotient(x, y)))


def _gelu(x: Formula, approximate: str = "none") -> Formula:
    if approximate == "tanh":
        cubic = ("add", x, _scaled(_power(x, 3.0), 0.044715))
        step = ("tanh", _scaled(cubic, math.sqrt(2 / math.pi)))
    else:
        step = ("erf", _scaled(x, math.sqrt(0.5)))
    return ("mul", _scaled(x, 0.5), ("add", step, 1.0))


def _clamp(x: Formula, min: Formula = None, max: Formula = None) -> Formula:
    x = x if min is None else ("maximum", x, min)
    return x if max is None else ("minimum", x, max)


def _elu(x: Formula, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Formula:
    negative = _scaled(("sub", ("exp", _scaled(x, input_scale)), 1.0), alpha)
    return _scaled(("where", ("gt", x, 0.0), x, negative), scale)


def _named(function: str) -> Callable[..., Formula]:
    return lambda *arguments: (function, *arguments)


RULES: dict[str, Callable[..., Any]] = {name: _named(name) for name in (*UNARY, *BINARY, "where")} | {
    "add": lambda x, y, alpha=1: ("add", x, _scaled(y, alpha)),
    "sub": lambda x, y, alpha=1: ("sub", x, _scaled(y, alpha)),
    "div": lambda x, y, rounding_mode=None: ("div", x, y),
    "pow": _power,
    "reciprocal": lambda x: ("div", 1.0, x),
    "log1p": lambda x: ("log", ("add", x, 1.0)),
    "expm1": lambda x: ("sub", ("exp", x), 1.0),
    "sign": lambda x: ("sub", ("gt", x, 0.0), ("lt", x, 0.0)),
    "gelu": _gelu,
    "relu": lambda x: ("maximum", x, 0.0),
    "leaky_relu": lambda x, negative_slope=0.01: ("where", ("gt", x, 0.0), x, _scaled(x, negative_slope)),
    "elu": _elu,
    "clamp": _clamp,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: _clamp(x, min_val, max_val),
    "masked_fill": lambda x, mask, value: ("where", mask, value, x),
    "logical_not": lambda x: ("eq", x, 0.0),
    "logical_and": lambda x, y: ("mul", ("ne", x, 0.0), ("ne", y, 0.0)),
    "logical_or": lambda x, y: ("maximum", ("ne", x, 0.0), ("ne", y, 0.0)),
}
RULES |= {f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("not", "and", "or")}  # of truth values
