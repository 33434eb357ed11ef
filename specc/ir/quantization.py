"""Quantizes to specc's own schemes. In int8 and int4, each 32 columns have a grid: a step and a zero.

A grid is 16 bits. The high 10 are the step, as a float with 5 bits of exponent and no sign, and the low 6
are the zero, in 64ths of the range of codes. So a weight takes 8.5 or 4.5 bits.

fp8 is E4M3 with a float32 scale for each row.
"""

import torch
from torch import Tensor

from specc.ir.errors import CompileError
from specc.ir.schemes import LEAST_STEP, OWN_SCHEMES, STEP_SHIFT, Quantized

BITS = {"int8": 8, "int4": 4}
GROUP = 32
ZERO_BITS = 6
MOST_STEP = (1 << 16 - ZERO_BITS) - 1
LEAST_SPAN = 1e-30  # so that a group of zeros has a step
# Codes by which a trial overshoots a group's range at each end: clipping an outlier buys a finer step.
OVERSHOOTS = ((-0.3, -0.3), (0.2, 0.2), (0.3, -0.3), (-0.3, 0.3))


def quantize(rows: Tensor, dtype: str) -> Quantized:
    """To int8 or int4, for rows of whole groups."""
    groups, top = rows.float().unflatten(1, (-1, GROUP)), (1 << BITS[dtype]) - 1
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if ((high - low) / top >= _steps(torch.tensor(MOST_STEP))).any() or (high - low).isnan().any():
        raise out_of_range(dtype)
    if dtype == "int4":
        step, zero = _best_fit(groups, low, high, top)
        grids = _step_numbers(step, 0.5) << ZERO_BITS
        centre = groups.mean(-1)
        zero = zero + centre / step - centre / _steps(grids >> ZERO_BITS)
        grids |= _zero_numbers(zero, top).round().int()
    else:  # nothing is clipped
        step = (high - low).clamp(min=LEAST_SPAN) / top
        zeros = _zero_numbers(-low / step, top).round().clamp(min=1)
        zero = zeros * (top + 1 >> ZERO_BITS)
        grids = _step_numbers(torch.maximum(-low / zero, high / (top - zero)), 1.0) << ZERO_BITS | zeros.int()
    step, zero = _decoded(grids, dtype)
    return on_grids(_codes(groups, step, zero, top).to(torch.uint8), grids, dtype)


def out_of_range(dtype: str) -> CompileError:
    return CompileError(f"some weights are too large for {dtype}, or not numbers; use bf16 or f32 weights")


def quantize_fp8(rows: Tensor) -> Quantized:
    scales = (rows.float().abs().amax(1) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-30)
    if not scales.isfinite().all():
        raise CompileError("some weights are not numbers, which fp8 cannot hold; use bf16 or f32 weights")
    codes = (rows / scales[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
    return Quantized(OWN_SCHEMES["fp8"], codes, [scales[:, None]])


def on_grids(codes: Tensor, grids: Tensor, dtype: str) -> Quantized:
    return Quantized(OWN_SCHEMES[dtype], codes.flatten(1), [grids >> ZERO_BITS, grids & (1 << ZERO_BITS) - 1])


def _decoded(grids: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    return _steps(grids >> ZERO_BITS), (grids & (1 << ZERO_BITS) - 1) * zero_unit(dtype)


def zero_unit(dtype: str) -> float:
    return 2.0 ** (BITS[dtype] - ZERO_BITS)


def _steps(numbers: Tensor) -> Tensor:
    return ((numbers.int() << STEP_SHIFT) + LEAST_STEP).view(torch.float32)


def _step_numbers(steps: Tensor, rounding: float) -> Tensor:
    """`rounding` is 0.5 for the nearest, and 1 for the next above."""
    bits = steps.view(torch.int32) - LEAST_STEP + int(rounding * (1 << STEP_SHIFT)) - 1
    return (bits >> STEP_SHIFT).clamp(0, MOST_STEP)


def _zero_numbers(zeros: Tensor, top: int) -> Tensor:
    return (zeros * (1 << ZERO_BITS) / (top + 1)).clamp(0, (1 << ZERO_BITS) - 1)


def _codes(groups: Tensor, step: Tensor, zero: Tensor, top: int) -> Tensor:
    return torch.addcmul(zero[..., None], groups, 1 / step[..., None]).round_().clamp_(0, top)


def _best_fit(groups: Tensor, low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each trial gives codes. Of the lines fitted through them by least squares, the closest wins."""
    span, mean = (high - low).clamp(min=LEAST_SPAN), groups.mean(-1)
    best_step, best_zero, best = span / top, -low * top / span, torch.zeros_like(span)
    for below, above in OVERSHOOTS:
        step = span / (top + below + above)
        codes = _codes(groups, step, -low / step - below, top)
        total = codes.sum(-1)
        covariance = (codes * groups).sum(-1) - total * mean
        variance = codes.square_().sum(-1) - total * total / GROUP
        step = covariance / variance.clamp(min=0.5)
        zero = total / GROUP - mean / step
        is_better = (step * covariance > best) & (variance > 0.5) & (zero >= 0) & (zero <= top)
        best = torch.where(is_better, step * covariance, best)
        best_step, best_zero = (
            torch.where(is_better, step, best_step),
            torch.where(is_better, zero, best_zero),
        )
    return best_step, best_zero
