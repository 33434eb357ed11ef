"""Matmuls. A tile has 16 rows, or 32 for a prompt: both are too short for `wgmma`, so all use `mma`."""

from collections.abc import Sequence
from functools import partial

from specc.codegen.gpu_plan import Grid
from specc.codegen.triton.source import Matrix, Source, blocks, power_of_two, writes
from specc.ir.formulas import Formula
from specc.ir.ops.routing import expert_rows
from specc.ir.quantization import BITS

FEW_ROWS, MANY_ROWS = 16, 32
_BLOCKS_TO_FILL_A_GPU = 256
_MOST_PARTS = 8
_COLUMNS, _DEPTH, _STAGES = 64, 128, 3


def tile_columns(outputs: int) -> int:
    return power_of_two(outputs, 32, _COLUMNS)


def _depth(weights: Sequence[Matrix]) -> int:
    is_wide = any(each.shape.dtype == "float32" for each in weights)
    return power_of_two(weights[0].width, 32, 32 if is_wide else _DEPTH)


def _linear(
    height: int,
    s: Source,
    out: Matrix,
    x: Matrix,
    weights: Sequence[Matrix],
    epilogue: Formula,
    extras: Sequence[Matrix],
    *round_tables: Matrix,
) -> None:
    """The target's head also gets the tables that say which rows are plainly greedy."""
    breadth, depth = tile_columns(out.width), _depth(weights)
    tiles = blocks(out.width, breadth)
    parts = max(min(blocks(_BLOCKS_TO_FILL_A_GPU, tiles), _MOST_PARTS, x.width // (4 * depth)), 1)
    length = blocks(x.width, parts * depth) * depth
    s.kernel.grid, s.stages = Grid(tiles, parts, rows_per_block=height), _STAGES
    s.kernel.rows = (1, FEW_ROWS) if height == FEW_ROWS else (FEW_ROWS + 1, s.kernel.rows[1])
    if any(each.shape.dtype == "float32" for each in weights):
        s.registers = 255  # its tiles are multiplied in registers
    s.write(f"count = tl.load({x.count})\nif tl.program_id(0) * {height} < count:")
    s.write(f"""
        rows = tl.program_id(0) * {height} + tl.arange(0, {height})
        columns = tl.program_id(1) * {breadth} + tl.arange(0, {breadth})
        mask = (rows < count)[:, None] & (columns < {out.width})[None, :]
    """)
    sums = [f"sum{i}" for i in range(len(weights))]
    for name, weight in zip(sums, weights, strict=True):
        tile = f"tl.program_id(1) * {breadth}", f"tl.program_id(2) * {length}", out.width - 1, breadth
        sizes = length, x.width, weight.pitch, depth, BITS.get(weight.shape.dtype, 0)
        s.call(f"{name} = matmul.product", x["rows"], "rows < count", weight, *tile, *sizes)
    if parts > 1:
        stride = x.shape.capacity * out.pitch
        partials = s.scratch("partials", len(weights) * parts * stride)
        s.write(f"places = {partials} + rows[:, None] * {out.pitch} + columns[None, :]")
        for i, name in enumerate(sums):
            s.call("tl.store", f"places + ({i * parts} + tl.program_id(2)) * {stride}", name, "mask")
        counters = s.scratch("counters", blocks(x.shape.capacity, FEW_ROWS) * tiles, "int32")
        s.write(f"if matmul.is_last_part({counters}, {parts}):")
        for i, name in enumerate(sums):
            s.call(f"{name} = matmul.sum_parts", f"places + {i * parts * stride}", "mask", parts, stride)
    result = s.formula(
        epilogue, [*sums, *(each.load("rows[:, None]", "columns[None, :]") for each in extras)]
    )
    mask = "mask"
    if round_tables:
        bests = best_of_tiles(s, out)
        s.call("sampling.store_best", *bests, result, "rows", "rows < count", "columns", out.width)
        s.call("is_read = sampling.needs_logits", "tl.minimum(rows, count - 1)", *round_tables)
        mask = "mask & is_read[:, None]"
    s.call("tl.store", f"{out['rows[:, None]']} + columns[None, :]", result, mask)


def best_of_tiles(s: Source, logits: Matrix) -> tuple[str, str]:
    size = logits.shape.capacity * blocks(logits.width, tile_columns(logits.width))
    return s.scratch("peaks", size), s.scratch("peak_ids", size, "int32")


for _height in (FEW_ROWS, MANY_ROWS):
    writes("linear")(partial(_linear, _height))


def _routes(s: Source, experts: Matrix, ids: Matrix, outputs: int) -> tuple[str, int, int]:
    count, most = experts.shape.capacity // expert_rows(outputs), power_of_two(ids.shape.capacity * ids.width)
    return s.scratch("routes", count * (most + 1), "int32"), count, most


@writes("routed_linear")
def route(s: Source, out: Matrix, x: Matrix, experts: Matrix, ids: Matrix, outputs: int) -> None:
    routes, count, most = _routes(s, experts, ids, outputs)
    s.kernel.grid = Grid(count, most=1)
    s.call("matmul.route", routes, ids, ids.count, ids.width, count, most)


@writes("routed_linear")
def routed_linear(s: Source, out: Matrix, x: Matrix, experts: Matrix, ids: Matrix, outputs: int) -> None:
    (routes, count, most), breadth = _routes(s, experts, ids, outputs), tile_columns(outputs)
    s.kernel.grid, s.stages = Grid(blocks(outputs, breadth), count, FEW_ROWS * count, ids.width), 3
    layout = (out.pitch, x.pitch, x.width // experts.width, ids.width, most, outputs, expert_rows(outputs))
    s.call(
        "matmul.routed",
        out,
        x,
        experts,
        routes,
        *layout,
        experts.shape.capacity - 1,
        experts.width,
        experts.pitch,
        FEW_ROWS,
        breadth,
        _depth([experts]),
        BITS.get(experts.shape.dtype, 0),
    )
