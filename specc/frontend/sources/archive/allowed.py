"""The operators and shape expressions that an archive may hold without being trusted."""

import ast
import re
from decimal import Decimal
from functools import lru_cache

import torch


class NeedsTrustError(Exception):
    """Loading the archive could run code. The message names the part that could."""


MAX_EXPRESSION_CHARACTERS = 10_000
# sympy computes exactly, so `9**9**9` would never end.
MAX_EXPONENT, MAX_NESTED_POWERS, _LARGEST_NUMBER = 64, 2, 1 << 64

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift getitem"
_PLAIN_FUNCTIONS = {
    *(f"_operator.{name}" for name in _ARITHMETIC.split()),
    *(f"math.{name}" for name in ("trunc", "floor", "ceil")),
    *(f"torch.sym_{name}" for name in ("not", "int", "float", "ite", "max", "min", "sqrt")),
    "torch._sym_sqrt",
    "torch.ops.higher_order.wrap_with_set_grad_enabled",
    "torch.ops.higher_order.wrap_with_autocast",
}
_ATEN_TARGET = re.compile(r"torch\.ops\.aten\.(\w+)\.(\w+)", re.ASCII)
_ATEN_WITH_SIDE_EFFECTS = {"from_file", "save", "_print", "warn"}

_SHAPE_FUNCTION_NAMES = """
    Integer Rational Add Mul Pow Max Min Abs Mod floor ceiling And Or Not Piecewise ExprCondPair
    Eq Ne Lt Le Gt Ge Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan
    FloorDiv CleanDiv CeilDiv PythonMod ModularIndexing Where CeilToInt FloorToInt TruncToInt RoundToInt
    LShift RShift PowByNatural FloatPow FloatTrueDiv IntTrueDiv TruncToFloat RoundDecimal ToFloat Identity
    IsNonOverlappingAndDenseIndicator OpaqueUnaryFn_sqrt BitwiseFn_bitwise_and BitwiseFn_bitwise_or
"""
_SHAPE_FUNCTIONS = set(_SHAPE_FUNCTION_NAMES.split())
_POWERS = {"Pow", "PowByNatural", "FloatPow", "LShift", "RShift"}
_SYMBOL = re.compile(r"(s|u|zf|zuf)\d{1,6}")
_DECIMAL = re.compile(r"-?\d{1,40}(\.\d{0,40})?(e[+-]?\d{1,3})?")
_LONG_EXPONENT = re.compile(r"[eE][+-]?[\d_]{4}")
# No comments, escapes or line breaks, so that sympy's tokenizer and `ast` read the text alike.
_EXPRESSION_TEXT = re.compile(r"[\w ()+\-*/%,.='<>]+", re.ASCII)


@lru_cache(maxsize=4096)
def is_plain_operator(target: str) -> bool:
    if target in _PLAIN_FUNCTIONS:
        return True
    match = _ATEN_TARGET.fullmatch(target)
    if match is None or match[1] in _ATEN_WITH_SIDE_EFFECTS:
        return False
    operator = getattr(getattr(torch.ops.aten, match[1], None), match[2], None)
    # TorchScript's builtins share the namespace, but the dispatcher does not know them.
    return isinstance(operator, torch._ops.OpOverload) and (
        match[1].startswith("sym_") or torch._C._dispatch_has_kernel(operator.name())
    )


@lru_cache(maxsize=4096)
def is_plain_expression(text: str) -> bool:
    """torch hands these to `sympify`, which evaluates them, and any string inside them, as Python."""
    if len(text) > MAX_EXPRESSION_CHARACTERS or not _EXPRESSION_TEXT.fullmatch(text):
        return False
    try:
        tree = ast.parse(text, mode="eval").body
        return _is_arithmetic(tree) and not _LONG_EXPONENT.search(text) and _is_cheap(tree, MAX_NESTED_POWERS)
    except (SyntaxError, RecursionError, MemoryError):  # the last is how Python's parser says "too deep"
        return False


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Constant(int() | float()):
            return True
        case ast.Name(name):
            return name in ("true", "false", "oo", "int_oo") or bool(_SYMBOL.fullmatch(name))
        case ast.UnaryOp(_, operand):
            return _is_arithmetic(operand)
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(ast.Name("Symbol" | "Float" as function), [ast.Constant(str(text))], keywords):
            pattern = _SYMBOL if function == "Symbol" else _DECIMAL
            return bool(pattern.fullmatch(text)) and all(k.arg and _is_arithmetic(k.value) for k in keywords)
        case ast.Call(ast.Name(function), arguments, []):
            return function in _SHAPE_FUNCTIONS and all(map(_is_arithmetic, arguments))
    return False


def _is_cheap(node: ast.AST, powers: int) -> bool:
    """Whether its numbers stay small. Powers and shifts may nest `powers` deep."""
    match node:
        case ast.Constant(int() | float() as number):
            return abs(number) <= _LARGEST_NUMBER
        case ast.keyword(_, value):  # such as a Float's precision
            return _is_small(value)
        case ast.BinOp(base, ast.Pow() | ast.LShift() | ast.RShift(), exponent):
            return powers > 0 and _is_small(exponent) and _is_cheap(base, powers - 1)
        case ast.Call(ast.Name(function), arguments) if function in _POWERS:
            is_power = powers > 0 and len(arguments) == 2 and _is_small(arguments[1])
            return is_power and _is_cheap(arguments[0], powers - 1)
    return all(_is_cheap(each, powers) for each in ast.iter_child_nodes(node))


def _is_small(node: ast.expr) -> bool:
    """A number that is written out, and is no larger than `MAX_EXPONENT`."""
    match node:
        case ast.Constant(int() | float() | str() as number):
            return abs(Decimal(number)) <= MAX_EXPONENT
        case ast.UnaryOp(_, operand):
            return _is_small(operand)
        case ast.Call(ast.Name("Integer" | "Float"), [number], keywords):
            return all(map(_is_small, [number, *(each.value for each in keywords)]))
        case ast.Call(ast.Name("Rational"), [top, ast.Constant(int()) as bottom]):
            return _is_small(top) and _is_small(bottom)
    return False
