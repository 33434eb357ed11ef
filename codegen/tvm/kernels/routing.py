"""The parts of routers, and matmuls by the experts that rows choose. References: ops.routing.

Split   choices are sorted by expert, and threads share out the panels of the experts in use
Why     an expert is read once however many rows chose it, and not at all if none did
"""

import math

from specc.codegen.plan.layout import PANEL
from specc.codegen.tvm.builder import Pointer, both, cast, ceil_div, div, equal, larger, mod, smaller, splat
from specc.codegen.tvm.kernel import Kernel, Matrix, kernel
from specc.codegen.tvm.kernels.matmul import item_count, panels_at, room_for_sums
from specc.codegen.tvm.kernels.quantized_panels import panels_for
from specc.codegen.tvm.kernels.rowwise import copy
from specc.codegen.tvm.kernels.scores import RowScores
from specc.ir import ops
from specc.ir.ops.model.routing import expert_rows


@kernel(ops.top_k)
def top_k(k: Kernel, values: Matrix, columns: Matrix, x: Matrix, count: int, groups: int = 1) -> None:
    width = x.width // groups
    with k.split(x.count) as row, k.loop(0, groups) as group:
        scores = x[row] + group * width
        with RowScores(k, scores, width).ranking(count) as (rank, column):
            values[row][group * count + rank] = scores[column]
            columns[row][group * count + rank] = column


@kernel(ops.take_columns)
def take_columns(k: Kernel, out: Matrix, x: Matrix, ids: Matrix) -> None:
    with k.split(out.count) as row, k.each(out.width) as place:
        out[row][place] = x[row][smaller(larger(ids[row][place], 0), x.width - 1)]


@kernel(ops.put_columns)
def put_columns(k: Kernel, out: Matrix, x: Matrix, ids: Matrix, values: Matrix) -> None:
    with k.split(out.count) as row:
        copy(k, out[row], x[row], out.width)
        with k.loop(0, ids.width) as place:
            column = ids[row][place]
            with k.when(both(column >= 0, column < out.width)):
                out[row][column] = values[row][place]


@kernel(ops.convert)
def convert(k: Kernel, out: Matrix, x: Matrix, dtype: str) -> None:
    with k.split(out.count) as row, k.each(out.width) as column:
        out[row][column] = cast(x[row][column], dtype)


@kernel(ops.spread)
def spread(k: Kernel, out: Matrix, values: Matrix, columns: Matrix, width: int) -> None:
    with k.split(out.count) as row:
        spread_row(k, out[row], values[row], columns[row], values.width, width)


def spread_row(k: Kernel, out: Pointer, values: Pointer, columns: Pointer, count: int, width: int) -> None:
    for at, lanes in k.spans(width):
        out.set_vector(at, splat(-math.inf), lanes)
    with k.each(count) as i:
        column = columns[i]
        with k.when(both(column >= 0, column < width)):
            out[column] = values[i]


@kernel(ops.routed_linear)
def routed_linear(k: Kernel, out: Matrix, x: Matrix, experts: Matrix, ids: Matrix, outputs: int) -> None:
    routines, shape = panels_for(k.library, experts.shape.dtype), experts.shape
    count, panels = shape.capacity // expert_rows(outputs), expert_rows(outputs) // PANEL
    blocks, most = shape.pitch // routines.block_columns, ids.shape.capacity * ids.width
    choices = k.let(ids.count * ids.width)

    # A counting sort, which every thread repeats for itself.
    sizes, starts, used = (k.private(count, "int32") for _ in range(3))
    owners, ranks, order = (k.private(most, "int32") for _ in range(3))
    with k.loop(0, count) as expert:
        sizes[expert] = 0
    with k.loop(0, choices) as choice:
        owners[choice] = expert = k.let(smaller(larger(ids.data[choice], 0), count - 1))
        ranks[choice] = rank = sizes[expert]
        sizes[expert] = rank + 1
    total, in_use = k.cell(0), k.cell(0)
    with k.loop(0, count) as expert, k.when(sizes[expert] > 0):
        starts[expert], used[in_use.get()] = total.get(), expert
        total.add(sizes[expert])
        in_use.add(1)
    with k.loop(0, choices) as choice:
        order[starts[owners[choice]] + ranks[choice]] = choice

    row_bytes = routines.row_bytes(blocks)
    packed = k.shared(most * row_bytes)
    with k.split(choices) as choice:
        expert, rank = owners[choice], ranks[choice]
        source = x[div(choice, ids.width)] + mod(choice, x.width // shape.width) * shape.width
        tiles = packed + starts[expert] * row_bytes
        k.call(
            routines.packer(), source.address(), 0, shape.width, sizes[expert], tiles, rank, rank + 1, blocks
        )

    sums, items = k.private(room_for_sums(ids.shape.capacity, ids.width)), item_count(k, ids.count, panels, 1)
    with k.meet_and_balance(in_use.get() * items) as item:
        expert, lowest = used[div(item, items)], k.let(mod(item, items))
        first, size, streams = starts[expert], sizes[expert], k.let(ceil_div(panels - lowest, items))
        weights = panels_at(routines, experts, expert * panels + lowest, items)
        k.call(
            routines.multiplier(), packed + first * row_bytes, size, blocks, *weights, streams, sums.address()
        )
        with k.loop(0, streams) as stream, k.loop(0, size) as i:
            choice, panel = order[first + i], k.let(lowest + stream * items)
            result = out[div(choice, ids.width)] + mod(choice, ids.width) * outputs + panel * PANEL
            with k.when(panel < outputs // PANEL):
                copy(k, result, sums + (stream * size + i) * PANEL, PANEL)
            with k.when(equal(panel, outputs // PANEL)):
                copy(k, result, sums + (stream * size + i) * PANEL, outputs % PANEL)
