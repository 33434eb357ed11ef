"""Matmul with its epilogue, for one row or a whole chunk of a prompt. Reference: ops.linear.

Split   threads pack the rows, meet, and then each takes a run of panels: one long stream of weights
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specc.codegen.plan.layout import PANEL
from specc.codegen.tvm.builder import LANES, Expr, index
from specc.codegen.tvm.formulas import emit_formula
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.quantized_panels import panels_for
from specc.codegen.tvm.maths import floats
from specc.ir import ops
from specc.ir.formulas import Formula


@kernel(ops.linear)
def linear(
    k: Kernel, out: Matrix, x: Matrix, weights: Sequence[Matrix], epilogue: Formula, extras: Sequence[Matrix]
) -> None:
    with products(k, x, weights, epilogue, extras) as (row, column, values):
        out[row].set_vector(column, values)


@contextmanager
def products(
    k: Kernel, x: Matrix, weights: Sequence[Matrix], epilogue: Formula, extras: Sequence[Matrix]
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Loops over this thread's vectors of the result."""
    rows, columns = x.count, weights[0].shape.pitch
    routines = [panels_for(k.library, each.shape.dtype) for each in weights]
    # A drafter may gate a borrowed matrix with one of its own, in another precision.
    packings = {each.packer(): each for each in routines}
    room = x.shape.capacity * max(each.row_bytes(columns // each.block_columns) for each in routines)
    scratch = k.shared(room * len(packings))
    packed = {name: scratch + i * room for i, name in enumerate(packings)}
    for name, each in packings.items():
        source = (x.data.address(), x.shape.pitch, x.width, rows)
        k.call(name, *source, packed[name], *k.share_of(rows), columns // each.block_columns)

    sums = [k.private(x.shape.capacity * PANEL) for _ in weights]
    with k.meet_and_balance(index(-(-weights[0].shape.capacity // PANEL))) as panel:
        for each, weight, total in zip(routines, weights, sums, strict=True):
            blocks, start = (
                columns // each.block_columns,
                (weight.data + panel * each.panel_elements(columns)).address(),
            )
            k.call(each.multiplier(), packed[each.packer()], rows, blocks, start, total.address())
        with k.loop(0, rows) as row, k.loop(0, PANEL, LANES) as lane:
            column = panel * PANEL + lane
            operands = [total.vector(row * PANEL + lane) for total in sums]
            operands += [floats(extra[row], column) for extra in extras]
            yield row, column, emit_formula(k, epilogue, operands)
