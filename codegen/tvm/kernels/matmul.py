"""Matmul with its epilogue, for one row or a whole chunk of a prompt. Reference: ops.linear.

Split   threads pack the rows, meet, and then each takes a run of panels. For a few rows it takes several runs
        side by side, since a core reads one stream from memory more slowly than three
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specc.codegen.plan.layout import PANEL
from specc.codegen.tvm.builder import LANES, Expr, ceil_div, index, larger, select, smaller
from specc.codegen.tvm.formulas import emit_formula
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.panels import Panels
from specc.codegen.tvm.kernels.quantized_panels import QuantizedPanels, panels_for
from specc.codegen.tvm.maths import floats
from specc.ir import ops
from specc.ir.formulas import Formula

_STREAMS, _MOST_STREAMED_ROWS = 3, 6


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

    panels = -(-weights[0].shape.capacity // PANEL)
    sums = [k.private(room_for_sums(x.shape.capacity, 1)) for _ in weights]
    items = item_count(k, rows, panels, k.threads)
    with k.meet_and_balance(items) as item:
        streams = k.let(ceil_div(panels - item, items))
        for each, weight, total in zip(routines, weights, sums, strict=True):
            blocks, place = columns // each.block_columns, panels_at(each, weight, item, items)
            k.call(each.multiplier(), packed[each.packer()], rows, blocks, *place, streams, total.address())
        with k.loop(0, streams) as stream, k.loop(0, rows) as row, k.loop(0, PANEL, LANES) as lane:
            column = (item + stream * items) * PANEL + lane
            operands = [total.vector((stream * rows + row) * PANEL + lane) for total in sums]
            operands += [floats(extra[row], column) for extra in extras]
            yield row, column, emit_formula(k, epilogue, operands)


def item_count(k: Kernel, rows: Expr, panels: int, threads: Expr) -> Expr:
    """Of n items, the one numbered i has the panels i, i + n, and so on. Each thread gets as many."""
    fewest = larger(ceil_div(-(-panels // _STREAMS), threads), 2) * threads
    return k.let(select(rows <= _MOST_STREAMED_ROWS, smaller(fewest, panels), index(panels)))


def room_for_sums(rows: int, choices: int) -> int:
    """Of one item, where each row makes that many choices."""
    return max(rows, _STREAMS * _MOST_STREAMED_ROWS) * choices * PANEL


def panels_at(
    routines: Panels | QuantizedPanels, matrix: Matrix, first: Expr, step: Expr
) -> tuple[Expr, Expr]:
    """The address of one, and the bytes to the next."""
    size = routines.panel_bytes(matrix.shape.pitch)
    return index(matrix.data.address()) + first * size, step * size
