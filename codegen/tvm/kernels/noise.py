"""Gumbel noise for 16 token ids at a time. Reference: ops.noise."""

import math
from collections.abc import Sequence

from specc.codegen.tvm import maths
from specc.codegen.tvm.builder import (
    Expr,
    Function,
    bits_as,
    cast,
    lane_numbers,
    like,
    select,
    smaller,
    splat,
)
from specc.ir.ops.round.noise import KEY_SALTS, MIX_LAST_SHIFT, MIX_STEPS

# No draw is further than this above another, so a score this far below the best cannot win.
NOISE_RANGE = 25.1
LEAST_NOISE = -2.9
_BITS_OF_ONE, _ROUNDING = 0x3F800000, 0.001


def _mix(f: Function, value: Expr) -> Expr:
    for shift, multiplier in MIX_STEPS:
        value = f.let(value)
        value = (value ^ (value >> like(value, shift))) * like(value, multiplier)
    value = f.let(value)
    return f.let(value ^ (value >> like(value, MIX_LAST_SHIFT)))


def noise_keys(f: Function, words: Sequence[Expr]) -> list[Expr]:
    unsigned = [cast(word, "uint32") for word in words]
    keys = [like(unsigned[0], salt) for salt in KEY_SALTS]
    for word in unsigned:
        keys = [_mix(f, key ^ word) for key in keys]
    return keys


def uniforms(f: Function, keys: Sequence[Expr], first_token: Expr) -> Expr:
    bits = _mix(f, _mix(f, cast(lane_numbers(first_token), "uint32") ^ splat(keys[0])) + splat(keys[1]))
    drawn = cast(cast(bits >> like(bits, 1), "int32"), "float32")
    return f.let(smaller((drawn + splat(0.5)) * splat(2.0**-31), 1 - 2.0**-24))


def gumbel_ceiling(uniform: Expr) -> Expr:
    """The noise is below -log(u), and a float's bits, as an integer, are a chord under its logarithm."""
    bits = bits_as(uniform, "int32")
    return cast(like(bits, _BITS_OF_ONE) - bits, "float32") * splat(math.log(2) / 2**23) + splat(_ROUNDING)


def gumbel(f: Function, uniform: Expr) -> Expr:
    # -log(1 - u), in a form that keeps the low bits of a small u.
    small = maths.log_ratio(f, uniform / (splat(2.0) - uniform))
    exponential = select(uniform < splat(0.25), small, maths.negated(maths.log(f, splat(1.0) - uniform)))
    return maths.negated(maths.log(f, exponential))
