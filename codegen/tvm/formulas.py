"""Elementwise formulas as vector code."""

from collections.abc import Callable, Sequence
from functools import cache

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import Expr, Function, differs, equal, larger, like, select, smaller, splat
from specc.codegen.tvm.maths import intrinsic, truth
from specc.ir.formulas import Formula

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "exp": maths.exp,
    "log": maths.log,
    "tanh": maths.tanh,
    "sigmoid": maths.sigmoid,
    "erf": maths.erf,
    "neg": lambda f, x: maths.negated(x),
    "abs": lambda f, x: intrinsic("fabs", x),
    "sqrt": lambda f, x: intrinsic("sqrt", x),
    "rsqrt": lambda f, x: like(x, 1.0) / intrinsic("sqrt", x),
    "sin": lambda f, x: intrinsic("sin", x),
    "cos": lambda f, x: intrinsic("cos", x),
    "floor": lambda f, x: intrinsic("floor", x),
    "pow": lambda f, x, y: intrinsic("pow", x, y),
    "add": lambda f, x, y: x + y,
    "sub": lambda f, x, y: x - y,
    "mul": lambda f, x, y: x * y,
    "div": lambda f, x, y: x / y,
    "maximum": lambda f, x, y: larger(x, y),
    "minimum": lambda f, x, y: smaller(x, y),
    "lt": lambda f, x, y: truth(x < y, x),
    "le": lambda f, x, y: truth(x <= y, x),
    "gt": lambda f, x, y: truth(x > y, x),
    "ge": lambda f, x, y: truth(x >= y, x),
    "eq": lambda f, x, y: truth(equal(x, y), x),
    "ne": lambda f, x, y: truth(differs(x, y), x),
    "where": lambda f, condition, x, y: select(differs(condition, 0.0), x, y),
}


def emit_formula(f: Function, formula: Formula, operands: Sequence[Expr]) -> Expr:
    @cache
    def value(part: Formula) -> Expr:
        if isinstance(part, float):
            return f.let(splat(part))
        function, *arguments = part
        if function == "operand":
            return operands[arguments[0]]
        return f.let(_FUNCTIONS[function](f, *map(value, arguments)))

    return value(formula)
