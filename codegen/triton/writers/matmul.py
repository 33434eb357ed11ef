"""Matmuls: a kernel for each size of batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from specc.codegen.plan.gpu import Grid
from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import RUN, Tile, blocks, matmul_tiles, part_length, power_of_two
from specc.codegen.triton.writers.products import WeightTile, readers_of, write_loop
from specc.ir.formulas import Formula
from specc.ir.ops.model.routing import expert_rows

_MOST_TILES, _FEW_ROWS = 6, 16


def _tiles(s: KernelSource, x: TritonMatrix, weights: Sequence[TritonMatrix], outputs: int) -> list[Tile]:
    return matmul_tiles(x.shape, [each.shape for each in weights], outputs, s.architecture, s.tuning)


def _use(s: KernelSource, tile: Tile, weights: Sequence[TritonMatrix], rows: tuple[int, int]) -> None:
    s.kernel.rows, s.warps, s.uses_wgmma = rows, tile.warps, tile.wgmma
    if any(each.shape.dtype == "float32" for each in weights):
        s.registers = 255  # its tiles are multiplied in registers


def _linear(number: int, s: KernelSource, out: TritonMatrix, *rest: Any) -> None:
    """Before a norm it has two more results."""
    is_before_norm = isinstance(rest[1], TritonMatrix)
    _write_linear(number, s, out, rest[:2] if is_before_norm else None, *rest[2 * is_before_norm :])


def _write_linear(
    number: int,
    s: KernelSource,
    out: TritonMatrix,
    for_norm: Sequence[TritonMatrix] | None,
    x: TritonMatrix,
    weights: Sequence[TritonMatrix],
    epilogue: Formula,
    extras: Sequence[TritonMatrix],
    norm: tuple[TritonMatrix, float] | None = None,
    gain: tuple[Formula, Sequence[TritonMatrix]] | None = None,
    round_tables: Sequence[TritonMatrix] = (),
) -> None:
    """The target's head also gets the tables that say which rows are plainly greedy."""
    tiles = _tiles(s, x, weights, out.width)
    least = tiles[number - 1].most_rows + 1 if 0 < number < len(tiles) else 1
    if number >= len(tiles) or least > x.shape.capacity:
        return
    _use(s, tile := tiles[number], weights, (least, tile.most_rows))
    readers = readers_of(s, weights, tile, f"tl.program_id(1) * {tile.outputs}")
    sums, others = _products(s, tile, out, x, readers), [*extras, *(gain[1] if gain else ())]
    loads = [f"other{i} = {each.load('rows[:, None]', 'columns[None, :]')}" for i, each in enumerate(others)]
    if norm:
        sizes = norm[0].width, power_of_two(norm[0].width), x.width, norm[1]
        loads.append(f"scale = matmul.inverse_rms({norm[0]['rows']}, is_row, {', '.join(map(str, sizes))})")
    # With few rows every part reads them, so that the last need not wait for them.
    is_early = tile.rows <= _FEW_ROWS and s.tuning.fuses
    s.write("\n".join(loads * is_early))
    if s.kernel.grid.z > 1:
        _add_parts(s, sums, min(x.shape.capacity, tile.most_rows), out)
    s.write("\n".join(loads * (not is_early)))
    products = [
        reader.finished(name) + " * scale" * bool(norm) for name, reader in zip(sums, readers, strict=True)
    ]
    names = [f"other{i}" for i in range(len(others))]
    result, mask = s.formula(epilogue, [*products, *names[: len(extras)]]), "mask"
    if round_tables:
        s.call(
            "sampling.store_best", *best_of_runs(s, out), result, "rows", "is_row", "columns", out.width, RUN
        )
        s.call("is_read = sampling.needs_logits", "tl.minimum(rows, count - 1)", *round_tables)
        mask = "mask & is_read[:, None]"
    out.store("rows[:, None]", result, "columns[None, :]", mask)
    if for_norm and gain:
        scaled, squares = for_norm
        scaled.store("rows[:, None]", s.formula(gain[0], [result, *names[len(extras) :]]), "columns[None, :]")
        s.call("matmul.store_squares", squares["rows"], result, "mask", "is_row", squares.width, RUN)


def _products(
    s: KernelSource, tile: Tile, out: TritonMatrix, x: TritonMatrix, readers: Sequence[WeightTile]
) -> list[str]:
    """The lines after this know `rows`, `is_row`, `columns` and `mask`, and have this block's sums."""
    length = min(
        part_length([each.matrix.shape for each in readers], s.tuning),
        blocks(x.width, tile.depth) * tile.depth,
    )
    parts, tiles = blocks(x.width, length), blocks(out.width, tile.outputs)
    is_split, first = tile.splits and parts > 1, f"tl.program_id(1) * {tile.outputs}"
    s.kernel.grid = Grid(tiles, parts if is_split else 1, rows_per_block=tile.rows)
    if s.starts_early and tile.rows >= tile.most_rows:
        _prefetch(s, readers, length, min(length, x.width - (s.kernel.grid.z - 1) * length))
    s.write(f"count = tl.load({x.count})\nif tl.program_id(0) * {tile.rows} < count:")
    s.write(f"rows = tl.program_id(0) * {tile.rows} + tl.arange(0, {tile.rows})")
    s.write(f"inputs, is_row = {x['rows']}, rows < count")
    sums = {f"sum{i}": reader for i, reader in enumerate(readers)}

    def one_part(part: str, totals: dict[str, WeightTile]) -> None:
        end = length if x.width % length == 0 else f"tl.minimum({length}, {x.width} - {part} * {length})"
        write_loop(s, tile, totals, f"{part} * {length}", end)

    for together in [sums] if tile.one_loop else [{name: reader} for name, reader in sums.items()]:
        if is_split or parts == 1:
            one_part("tl.program_id(2)", together)
            continue
        s.write("\n".join(f"{name} = {reader.zeros}" for name, reader in together.items()))
        with s.block(f"for part in range({parts}):"):
            one_part("part", {f"part_{name}": reader for name, reader in together.items()})
            s.write("\n".join(f"{name} += part_{name}" for name in together))
    s.write("\n".join(f"{name} = {reader.by_row(name)}" for name, reader in sums.items()))
    s.write(f"""
        columns = {first} + tl.arange(0, {tile.outputs})
        mask = is_row[:, None] & (columns < {out.width})[None, :]
    """)
    return list(sums)


def _add_parts(s: KernelSource, sums: Sequence[str], rows: int, out: TritonMatrix) -> None:
    """The lines after this run in the block that ends last."""
    stride, tiles, parts = rows * out.pitch, s.kernel.grid.y, s.kernel.grid.z
    partials = s.scratch("partials", len(sums) * parts * stride)
    s.write(f"places = {partials} + rows[:, None] * {out.pitch} + columns[None, :]")
    for i, name in enumerate(sums):
        s.call("tl.store", f"places + ({i * parts} + tl.program_id(2)) * {stride}", name, "mask")
    s.write(f"if matmul.is_last_part({s.scratch('counters', blocks(rows, 8) * tiles, 'int32')}, {parts}):")
    for i, name in enumerate(sums):
        s.call(f"{name} = matmul.sum_parts", f"places + {i * parts * stride}", "mask", parts, stride)


def _prefetch(s: KernelSource, readers: Sequence[WeightTile], length: int, shortest: int) -> None:
    """Weights wait for no kernel, so memory need not idle between two.

    Each part has at least `shortest` columns.
    """
    runs = s.kernel.grid.y * s.kernel.grid.z * sum(each.runs for each in readers)
    for reader in readers:
        if size := min(s.tuning.prefetch_bytes // runs, reader.bytes_in(shortest)) // 128 * 128:
            rows = f"{reader.pointers()}.to(tl.pointer_type(tl.uint8))"
            s.before_waiting(
                "common.prefetch", f"{rows} + tl.program_id(2) * {reader.bytes_in(length)}", size
            )


def best_of_runs(s: KernelSource, logits: TritonMatrix) -> tuple[str, str]:
    size = logits.shape.capacity * blocks(logits.width, RUN)
    return s.scratch("peaks", size), s.scratch("peak_ids", size, "int32")


for _number in range(_MOST_TILES):
    writes("linear", may_narrow=True, rounds_input=True)(partial(_linear, _number))


def _routes(s: KernelSource, experts: TritonMatrix, ids: TritonMatrix, outputs: int) -> tuple[str, int, int]:
    count, most = experts.shape.capacity // expert_rows(outputs), ids.shape.capacity * ids.width
    return s.scratch("routes", count * (most + 1), "int32"), count, most


@writes("routed_linear", rounds_input=True)
def route(s: KernelSource, *operands: Any) -> None:
    _, _, experts, ids, outputs = operands
    routes, count, most = _routes(s, experts, ids, outputs)
    s.kernel.grid = Grid(count, most=1)
    s.call("matmul.route", routes, ids, ids.count, ids.width, count, most, power_of_two(most, most=1024))


def _routed_linear(
    number: int,
    s: KernelSource,
    out: TritonMatrix,
    x: TritonMatrix,
    experts: TritonMatrix,
    ids: TritonMatrix,
    outputs: int,
) -> None:
    """An expert that no row chose is never read. The tile follows the rows that one gets on average."""
    (routes, count, most), is_last = _routes(s, experts, ids, outputs), number == 1
    few = 16 * count // ids.width
    if is_last and few >= ids.shape.capacity:
        return
    tile = [each for each in _tiles(s, x, [experts], outputs) if each.rows >= _FEW_ROWS][number]
    _use(s, tile, [experts], (few + 1, 1 << 30) if is_last else (1, few))
    s.kernel.grid = Grid(blocks(outputs, tile.outputs), count, tile.rows * count, ids.width)
    first = f"tl.program_id(2) * {expert_rows(outputs)} + tl.program_id(1) * {tile.outputs}"
    (reader,) = readers_of(s, [experts], tile, first)
    s.write(f"""
        listed = {routes} + tl.program_id(2) * {most + 1}
        size, columns = tl.load(listed), tl.program_id(1) * {tile.outputs} + tl.arange(0, {tile.outputs})
        for first in range(tl.program_id(0) * {tile.rows}, size, tl.num_programs(0) * {tile.rows}):
    """)
    s.write(f"""
        is_row = first + tl.arange(0, {tile.rows}) < size
        choices = tl.load(listed + 1 + first + tl.arange(0, {tile.rows}), is_row, 0)
        rows = choices // {ids.width}
        inputs = {x["rows"]} + choices % {x.width // experts.width} * {experts.width}
    """)
    write_loop(s, tile, {"total": reader}, "0", experts.width)
    s.write(f"""
        results = {out["rows"]} + choices % {ids.width} * {outputs}
        mask = is_row[:, None] & (columns < {outputs})[None, :]
        tl.store(results[:, None] + columns[None, :], {reader.finished(reader.by_row("total"))}, mask)
    """)


for _number in range(2):
    writes("routed_linear")(partial(_routed_linear, _number))
