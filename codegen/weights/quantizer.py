"""Quantizes weights on the compiling machine. Reference: `specc.ir.quantization.quantize`.

Reads   values [groups, 32] f32, with groups a multiple of 16
Writes  codes [groups, 32] u8; grids [groups] i32, which is -1 where a group is out of range
Lanes   one group each, so that no reduction crosses lanes
Why     the reference makes some forty passes over memory; here 16 groups stay in the L1 cache throughout
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import tvm
from torch import Tensor
from tvm import tirx

from specc.codegen.tvm.builder import (
    LANES,
    Expr,
    Function,
    Pointer,
    bits_as,
    both,
    cast,
    equal,
    index,
    larger,
    like,
    select,
    smaller,
    splat,
)
from specc.codegen.tvm.maths import clamped, rounded
from specc.ir import quantization
from specc.ir.quantization import (
    BITS,
    GROUP,
    LEAST_SPAN,
    MOST_STEP,
    OVERSHOOTS,
    ZERO_BITS,
    zero_unit,
)
from specc.ir.schemes import LEAST_STEP, STEP_SHIFT, Quantized

_COMPILING = threading.Lock()


def quantize(rows: Tensor, dtype: str) -> Quantized:
    """For a multiple of 16 rows of whole groups."""
    if not rows.is_cpu:
        return quantization.quantize(rows, dtype)
    values = rows.float().contiguous().unflatten(1, (-1, GROUP))
    if values.data_ptr() % 64:  # as TVM assumes
        values = values.clone()
    assert len(rows) % LANES == 0
    codes, grids = (
        torch.empty(values.shape, dtype=torch.uint8),
        torch.empty(values.shape[:2], dtype=torch.int32),
    )
    tile = torch.empty(GROUP, LANES)
    with _COMPILING:
        kernel = _compiled(dtype)
    kernel(*(each.data_ptr() for each in (values, codes, grids, tile)), grids.numel())
    if grids.min() < 0:
        raise quantization.out_of_range(dtype)
    return quantization.on_grids(codes, grids, dtype)


@functools.cache
def _compiled(dtype: str) -> Callable[..., None]:
    # In TVM's packed calling convention, the second parameter points to a type and a value for each argument.
    f = Function("__tvm_ffi_quantize", 2)
    *addresses, count = (f.pointer(f.parameters[1], "int64")[2 * place + 1] for place in range(5))
    values, codes, grids, tile = map(f.pointer, addresses, ("float32", "int32", "int32", "float32"))
    with f.loop(0, count, LANES) as first:
        groups = _Groups(f, values + first * GROUP, tile, dtype)
        grid = f.let(groups.fitted_grid() if dtype == "int4" else groups.covering_grid())
        groups.write_codes(grid, codes + first * (GROUP // 4))
        grids.set_vector(first, select(groups.are_in_range(), grid, -1))
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()})
    module = tvm.IRModule({f.name: f.finish().with_attr("target", target)})
    return tvm.get_global_func("target.build.llvm")(module, target)["quantize"]


class _Groups:
    """16 groups, transposed into `tile`."""

    def __init__(self, f: Function, values: Pointer, tile: Pointer, dtype: str) -> None:
        self._f, self._tile, self._top, self._unit = f, tile, (1 << BITS[dtype]) - 1, zero_unit(dtype)
        low, high, total = (f.cell(splat(0.0)) for _ in range(3))
        with f.loop(0, GROUP) as member:
            value = f.let(tirx.BufferLoad(values.buffer, [_strided(values + member, GROUP)]))
            tile.set_vector(member * LANES, value)
            low.set(smaller(low.peek(), value))
            high.set(larger(high.peek(), value))
            total.add(value)
        self._low, self._high, self._mean = low.get(), high.get(), f.let(total.peek() / splat(GROUP))
        self._span = f.let(larger(self._high - self._low, LEAST_SPAN))

    def are_in_range(self) -> Expr:
        is_a_number = equal(self._mean - self._mean, 0.0)
        return both(is_a_number, self._span / splat(self._top) < _step(splat(MOST_STEP, "int32")))

    def covering_grid(self) -> Expr:
        """Nothing is clipped."""
        f, top = self._f, splat(self._top)
        number = f.let(larger(self._zero_number(-self._low / (self._span / top)), 1))
        zero = f.let(cast(number, "float32") * splat(self._unit))
        step = larger(-self._low / zero, self._high / (top - zero))
        return _step_number(step, 1.0) << like(number, ZERO_BITS) | number

    def fitted_grid(self) -> Expr:
        step, zero = self._best_fit()
        number = self._f.let(_step_number(step, 0.5))
        zero = zero + self._mean / step - self._mean / _step(number)
        return number << like(number, ZERO_BITS) | self._zero_number(zero)

    def write_codes(self, grid: Expr, words: Pointer) -> None:
        f = self._f
        inverse = f.let(splat(1.0) / _step(grid >> like(grid, ZERO_BITS)))
        zero = f.let(cast(grid & like(grid, (1 << ZERO_BITS) - 1), "float32") * splat(self._unit))
        with f.loop(0, GROUP // 4) as place:
            word = splat(0, "int32")
            for byte in range(4):
                value = self._tile.vector((4 * place + byte) * LANES)
                code = rounded(f, clamped(f, value * inverse + zero, 0, self._top))[1]
                word = word | code << like(code, 8 * byte)
            f.emit(tirx.BufferStore(words.buffer, f.let(word), [_strided(words + place, GROUP // 4)]))

    def _best_fit(self) -> tuple[Expr, Expr]:
        f, top, size = self._f, splat(self._top), splat(GROUP)
        best_step, best_zero, best = map(
            f.cell, (self._span / top, -self._low * top / self._span, splat(0.0))
        )
        for below, above in OVERSHOOTS:
            step = f.let(self._span / splat(self._top + below + above))
            inverse, zero = f.let(splat(1.0) / step), f.let(-self._low / step - splat(below))
            codes, products, squares = (f.cell(splat(0.0)) for _ in range(3))
            with self._members() as value:
                code = rounded(f, value * inverse + zero)[0]  # in range, since no overshoot reaches a half
                codes.add(code)
                products.add(code * value)
                squares.add(code * code)
            total = codes.get()
            covariance = f.let(products.peek() - total * self._mean)
            variance = f.let(squares.peek() - total * total / size)
            step = f.let(covariance / larger(variance, 0.5))
            zero, gain = f.let(total / size - self._mean / step), f.let(step * covariance)
            is_better = both(gain > best.get(), variance > splat(0.5), zero >= splat(0.0), zero <= top)
            for cell, new in ((best_step, step), (best_zero, zero), (best, gain)):
                cell.set(select(is_better, new, cell.peek()))
        return best_step.get(), best_zero.get()

    @contextmanager
    def _members(self) -> Iterator[Expr]:
        with self._f.loop(0, GROUP) as member:
            yield self._tile.vector(member * LANES)

    def _zero_number(self, zero: Expr) -> Expr:
        return rounded(self._f, clamped(self._f, zero / splat(self._unit), 0, (1 << ZERO_BITS) - 1))[1]


def _strided(first: Pointer, stride: int) -> Expr:
    return tirx.Ramp(first.offset, index(stride), LANES)


def _step(number: Expr) -> Expr:
    return bits_as((number << like(number, STEP_SHIFT)) + like(number, LEAST_STEP), "float32")


def _step_number(step: Expr, rounding: float) -> Expr:
    bits = bits_as(step, "int32") + splat(int(rounding * (1 << STEP_SHIFT)) - 1 - LEAST_STEP, "int32")
    return smaller(larger(bits >> like(bits, STEP_SHIFT), 0), MOST_STEP)
