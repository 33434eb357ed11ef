"""Float32 arithmetic on vectors. Each lane's result depends on that lane alone, bit for bit."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from specc.codegen.tvm.builder import (
    THREAD_BLOCK,
    Expr,
    Function,
    Pointer,
    bits_as,
    cast,
    dtype_of,
    equal,
    lane_count,
    like,
    select,
)
from specc.codegen.tvm.isa import Isa

_LN2_HIGH = 355 / 512  # few bits, so that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the low bits
_LARGEST_HALF = 65504.0
# erf by formula 7.1.26 of Abramowitz and Stegun: within 1.5e-7.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_TANH_TERMS = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)


def number(value: float) -> Expr:
    return tirx.const(value, "float32")


def intrinsic(name: str, *operands: Expr) -> Expr:
    if THREAD_BLOCK.get():
        return tirx.call_pure_extern("float32", f"{name}f", *operands)
    return tirx.call_llvm_pure_intrin(dtype_of(operands[0]), f"llvm.{name}", *operands)


def multiply_add(isa: Isa, left: Expr, right: Expr, total: Expr) -> Expr:
    return intrinsic("fma", left, right, total) if isa.has_fma else left * right + total


def widened(value: Expr) -> Expr:
    """From any stored precision. bfloat16 is held as uint16."""
    if dtype_of(value).startswith("uint16"):
        wide = cast(value, "uint32")
        return bits_as(wide << like(wide, 16), "float32")
    return cast(value, "float32")


def narrowed(f: Function, value: Expr, storage: str) -> Expr:
    """To the nearest, ties to even. float16 saturates. NaN stays NaN."""
    if storage == "uint16":
        bits = f.let(bits_as(value, "uint32"))
        sixteen = like(bits, 16)
        nearest = (bits + like(bits, 0x7FFF) + ((bits >> sixteen) & like(bits, 1))) >> sixteen
        is_nan = (bits & like(bits, 0x7FFFFFFF)) > like(bits, 0x7F800000)  # which rounding could carry to 0
        return cast(select(is_nan, 0x7FC0, nearest), "uint16")
    return cast(clamped(f, value, -_LARGEST_HALF, _LARGEST_HALF), storage) if storage == "float16" else value


def floats(pointer: Pointer, at: Expr = 0) -> Expr:
    return pointer.function.let(widened(pointer.vector(at)))


def clamped(f: Function, x: Expr, low: float, high: float) -> Expr:
    """NaN passes through."""
    x = f.let(x)
    x = f.let(select(x < like(x, low), low, x))
    return f.let(select(x > like(x, high), high, x))


def is_finite(x: Expr) -> Expr:
    return intrinsic("fabs", x) < like(x, math.inf)


def nan_as_infinity(x: Expr) -> Expr:
    """So that a maximum cannot pass over it."""
    return select(x < like(x, math.inf), x, math.inf)


def across_lanes(f: Function, vector: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int = 0) -> Expr:
    """Of all lanes, or on a GPU of each run of `lanes`."""
    lanes = lanes or lane_count()
    while lanes > 1:
        vector, lanes = f.let(vector), lanes // 2
        if THREAD_BLOCK.get():
            vector = combine(
                vector, f.let(tirx.call_extern(dtype_of(vector), "specc_exchange", vector, lanes))
            )
            continue
        vector = combine(*(tirx.Shuffle([vector], list(range(first, first + lanes))) for first in (0, lanes)))
    return f.let(vector)


def lane_sum(f: Function, vector: Expr) -> Expr:
    return across_lanes(f, vector, lambda low, high: low + high)


def _polynomial(f: Function, x: Expr, terms: Sequence[float]) -> Expr:
    total = like(x, terms[-1])
    for term in terms[-2::-1]:
        total = f.let(total * x + like(x, term))
    return total


def rounded(f: Function, x: Expr) -> tuple[Expr, Expr]:
    """The nearest whole number, as a float and as an int32. `x` must be within 2**22 of 0."""
    # As bits, which the simplifier cannot cancel against the subtraction.
    shifted = f.let(bits_as(x + like(x, _ROUNDER), "int32"))
    return f.let(bits_as(shifted, "float32") - like(x, _ROUNDER)), f.let(shifted - like(shifted, 0x4B400000))


def exp(f: Function, x: Expr) -> Expr:
    """Exactly 0 below -87, and so for a masked score."""
    x = f.let(x)
    limited = clamped(f, x, -87.0, 88.3)
    whole, power = rounded(f, limited * like(x, 1 / math.log(2)))
    rest = f.let(whole * like(x, -_LN2_HIGH) + limited)
    rest = f.let(whole * like(x, _LN2_HIGH - math.log(2)) + rest)
    scale = bits_as((power + like(power, 127)) << like(power, 23), "float32")
    value = _polynomial(f, rest, [1 / math.factorial(n) for n in range(8)]) * scale
    return f.let(select(x < like(x, -87.0), 0.0, select(x > like(x, 88.3), math.inf, value)))


def log_ratio(f: Function, s: Expr) -> Expr:
    """log((1 + s) / (1 - s)), for `s` within 0.18 of 0."""
    s = f.let(s)
    return s * _polynomial(f, f.let(s * s), [2 / (2 * n + 1) for n in range(5)])


def log(f: Function, x: Expr) -> Expr:
    x = f.let(x)
    bits = f.let(bits_as(x, "int32"))
    power = f.let((bits - like(bits, 0x3F3504F3)) >> like(bits, 23))  # leaves a mantissa near 1
    mantissa, one = f.let(bits_as(bits - (power << like(bits, 23)), "float32")), like(x, 1.0)
    value = cast(power, "float32") * like(x, math.log(2)) + log_ratio(f, (mantissa - one) / (mantissa + one))
    value = select(x < like(x, math.inf), value, x)
    return f.let(select(x > like(x, 0.0), value, select(equal(x, 0.0), -math.inf, like(x, math.nan))))


def sigmoid(f: Function, x: Expr) -> Expr:
    return like(x, 1.0) / (like(x, 1.0) + exp(f, negated(x)))


def tanh(f: Function, x: Expr) -> Expr:
    x = f.let(x)
    size, one = f.let(intrinsic("fabs", x)), like(x, 1.0)
    decay = exp(f, size * like(x, -2.0))
    near_zero = x * _polynomial(f, f.let(x * x), _TANH_TERMS)
    return select(size < like(x, 0.25), near_zero, intrinsic("copysign", (one - decay) / (one + decay), x))


def erf(f: Function, x: Expr) -> Expr:
    one = like(x, 1.0)
    t = f.let(one / (one + intrinsic("fabs", x) * like(x, _ERF_SCALE)))
    return intrinsic("copysign", one - _polynomial(f, t, _ERF_TERMS) * exp(f, negated(x * x)), x)


def negated(x: Expr) -> Expr:
    return x * like(x, -1.0)


def truth(condition: Expr, other: Expr) -> Expr:
    return select(condition, like(other, 1.0), 0.0)
