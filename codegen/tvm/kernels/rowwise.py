"""The other row-wise ops, split among threads by row. References: ops.rowwise."""

import math
from collections.abc import Callable, Sequence

from specc.codegen.plan.layout import PANEL
from specc.codegen.tvm.builder import Expr, Pointer, div, first_lanes, larger, like, mod, smaller, splat
from specc.codegen.tvm.formulas import emit_formula
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.stored_blocks import read_row
from specc.codegen.tvm.maths import across_lanes, floats, intrinsic, lane_sum, widened
from specc.ir import ops
from specc.ir.formulas import Formula
from specc.ir.schemes import is_quantized


@kernel(ops.pointwise)
def pointwise(k: Kernel, out: Matrix, formula: Formula, operands: Sequence[Matrix]) -> None:
    with k.split(out.count) as row:
        for column, lanes in k.spans(out.width):
            value = emit_formula(k, formula, [floats(each[row], column) for each in operands])
            out[row].set_vector(column, value, lanes)


@kernel(ops.lookup)
def lookup(k: Kernel, out: Matrix, table: Matrix, indices: Matrix, column: int) -> None:
    """A table that is also a matmul's weight is read where it lies, in panels."""
    shape = table.shape
    with k.split(out.count) as row:
        entry = k.let(smaller(larger(indices[row][column], 0), shape.capacity - 1))
        if is_quantized(shape.dtype):
            read_row(k, out[row], table, entry)
            return
        if not shape.is_tiled:
            for at, lanes in k.spans(out.width):
                out[row].set_vector(at, floats(table[entry], at), lanes)
            return
        together = 2 if shape.dtype == "bfloat16" else 1
        source = table.data + div(entry, PANEL) * PANEL * shape.pitch + mod(entry, PANEL) * together
        with k.loop(0, out.width, together) as at:
            for i in range(together):
                out[row][at + i] = widened(source[at * PANEL + i])


def _sum(k: Kernel, width: int, term: Callable[[Expr], Expr]) -> Expr:
    total = k.cell(splat(0.0))
    for column, lanes in k.spans(width):
        total.add(first_lanes(term(column), lanes, 0.0))
    return lane_sum(k, total.get())


def _mean(k: Kernel, width: int, term: Callable[[Expr], Expr]) -> Expr:
    total = _sum(k, width, term)
    return k.let(total / like(total, float(width)))


def largest(k: Kernel, values: Pointer, width: int) -> Expr:
    best = k.cell(splat(-math.inf))
    for column, lanes in k.spans(width):
        best.set(larger(first_lanes(values.vector(column), lanes, -math.inf), best.peek()))
    return across_lanes(k, best.get(), larger)


@kernel(ops.norm)
def norm(
    k: Kernel,
    out: Matrix,
    x: Matrix,
    group: int,
    epsilon: float,
    centred: bool,
    epilogue: Formula,
    extras: Sequence[Matrix],
) -> None:
    with k.split(out.count) as row, k.loop(0, x.width, group) as start:
        values = x[row] + start
        mean = _mean(k, group, values.vector) if centred else None

        def deviation(column: Expr) -> Expr:
            return values.vector(column) if mean is None else k.let(values.vector(column) - splat(mean))

        variance = _mean(k, group, lambda column: (each := deviation(column)) * each)
        scale = k.let(like(variance, 1.0) / intrinsic("sqrt", variance + like(variance, epsilon)))
        for column, lanes in k.spans(group):
            operands = [k.let(deviation(column) * splat(scale))]
            operands += [floats(extra[row], start + column) for extra in extras]
            out[row].set_vector(start + column, emit_formula(k, epilogue, operands), lanes)


@kernel(ops.rope)
def rope(k: Kernel, out: Matrix, x: Matrix, cos: Matrix, sin: Matrix) -> None:
    half = cos.width // 2
    with k.split(out.count) as row, k.loop(0, x.width, cos.width) as head:
        for at, lanes in k.spans(half):
            low, high = x[row].vector(head + at), x[row].vector(head + half + at)
            first = low * cos[row].vector(at) - high * sin[row].vector(at)
            second = high * cos[row].vector(half + at) + low * sin[row].vector(half + at)
            out[row].set_vector(head + at, first, lanes)
            out[row].set_vector(head + half + at, second, lanes)


@kernel(ops.reduce)
def reduce(k: Kernel, out: Matrix, x: Matrix, kind: str, group: int) -> None:
    with k.split(out.count) as row, k.loop(0, out.width) as column:
        values = x[row] + column * group
        if kind == "amax":
            out[row][column] = largest(k, values, group)
        else:
            out[row][column] = (_sum if kind == "sum" else _mean)(k, group, values.vector)


def copy(k: Kernel, destination: Pointer, source: Pointer, width: int) -> None:
    for column, lanes in k.spans(width):
        destination.set_vector(column, source.vector(column), lanes)


@kernel(ops.slice_columns)
def slice_columns(k: Kernel, out: Matrix, x: Matrix, start: int, width: int) -> None:
    with k.split(out.count) as row:
        copy(k, out[row], x[row] + start, width)


@kernel(ops.gather_columns)
def gather_columns(k: Kernel, out: Matrix, x: Matrix, columns: Matrix) -> None:
    with k.split(out.count) as row, k.each(out.width) as column:
        out[row][column] = x[row][columns[0][column]]


@kernel(ops.concat)
def concat(k: Kernel, out: Matrix, parts: Sequence[Matrix]) -> None:
    with k.split(out.count) as row:
        _join(k, out[row], parts, row)


@kernel(ops.gather_rows)
def gather_rows(
    k: Kernel, out: Matrix, parts: Sequence[Matrix], indices: Matrix, default: Matrix | None
) -> None:
    with k.split(out.count) as row:
        source = indices[row][0]
        if default is None:
            _join(k, out[row], parts, k.let(larger(source, 0)))
            return
        with k.when(source >= 0):
            _join(k, out[row], parts, source)
        with k.when(source < 0):
            copy(k, out[row], default[0], out.width)


def _join(k: Kernel, destination: Pointer, parts: Sequence[Matrix], row: Expr) -> None:
    for part in parts:
        copy(k, destination, part[row], part.width)
        destination += part.width
