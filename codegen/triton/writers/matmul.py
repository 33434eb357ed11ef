"""Matmuls: a kernel for each size of batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from specc.codegen.plan.gpu import Grid
from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import RUN, Tile, blocks, matmul_tiles, part_length, power_of_two
from specc.codegen.weights import fragments
from specc.ir.formulas import Formula
from specc.ir.ops.model.routing import expert_rows
from specc.ir.quantization import BITS
from specc.ir.types import ITEM_BYTES

_MOST_TILES, _FEW_ROWS = 6, 16


def words_of(weight: TritonMatrix) -> tuple[int, int]:
    """In a slab and in a block of a quantized matrix."""
    dtype = weight.shape.dtype
    return fragments.slab_bytes(weight.width, dtype) // 4, fragments.block_bytes(dtype) // 4


class _Weights:
    """The text that reads a block's tile of one matrix, whose outputs start at `first`."""

    def __init__(self, matrix: TritonMatrix, tile: Tile, first: str) -> None:
        self.matrix, self._tile, self._first, self._dtype = matrix, tile, first, matrix.shape.dtype
        self._together = fragments.SLAB if self._dtype in BITS else 1  # rows that are stored as one run
        self.runs = tile.outputs // self._together

    def rows(self) -> str:
        matrix, together = self.matrix, self._together
        pitch = words_of(matrix)[0] if self._dtype in BITS else matrix.pitch
        last = (matrix.shape.capacity - 1) // together
        return f"matmul.weight_rows({matrix}, ({self._first}) // {together}, {self.runs}, {last}, {pitch})"

    def at(self, start: str) -> str:
        matrix, depth = self.matrix, self._tile.depth
        if self._dtype not in BITS:
            return f"matmul.plain_tile({self.rows()}, {start}, {matrix.pitch}, {depth})"
        sizes = f"{matrix.width}, {depth}, {words_of(matrix)[1]}"
        return f"quantized.tile({self.rows()}, {start}, {sizes}, {self._dtype!r})"

    def bytes_in(self, columns: int) -> int:
        """Of one run."""
        if self._dtype in BITS:
            return columns // fragments.BLOCK * fragments.block_bytes(self._dtype)
        return columns * ITEM_BYTES[self._dtype]

    def by_row(self, sums: str) -> str:
        if self._dtype == "fp8":
            last = self.matrix.shape.capacity - 1
            outputs = f"tl.minimum({self._first} + tl.arange(0, {self._tile.outputs}), {last})"
            sums += f" * quantized.row_scales({self.matrix}, {outputs}, {words_of(self.matrix)[0]})[:, None]"
        return f"tl.trans({sums})"


def _tile(
    s: KernelSource, number: int, weights: Sequence[TritonMatrix], outputs: int, most_rows: int
) -> Tile | None:
    tiles = matmul_tiles([each.shape for each in weights], outputs, s.architecture, s.tuning)
    least = tiles[number - 1].most_rows + 1 if 0 < number < len(tiles) else 1
    if number >= len(tiles) or least > most_rows:
        return None
    s.kernel.rows, s.warps, s.uses_wgmma = (
        (least, tiles[number].most_rows),
        tiles[number].warps,
        tiles[number].wgmma,
    )
    if any(each.shape.dtype == "float32" for each in weights):
        s.registers = 255  # its tiles are multiplied in registers
    return tiles[number]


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
    if not (tile := _tile(s, number, weights, out.width, x.shape.capacity)):
        return
    readers, is_row = (
        [_Weights(each, tile, f"tl.program_id(1) * {tile.outputs}") for each in weights],
        "rows < count",
    )
    sums, others = _products(s, tile, out, x, readers), [*extras, *(gain[1] if gain else ())]
    loads = [f"other{i} = {each.load('rows[:, None]', 'columns[None, :]')}" for i, each in enumerate(others)]
    if norm:
        sizes = norm[0].width, power_of_two(norm[0].width), x.width, norm[1]
        loads.append(f"scale = matmul.inverse_rms({norm[0]['rows']}, {is_row}, {', '.join(map(str, sizes))})")
    is_early = tile.rows <= _FEW_ROWS  # every part then reads them, and the last need not wait for them
    s.write("\n".join(loads * is_early))
    if s.kernel.grid.z > 1:
        _add_parts(s, sums, min(x.shape.capacity, tile.most_rows), out)
    s.write("\n".join(loads * (not is_early)))
    products = [
        reader.by_row(name) + " * scale" * bool(norm) for name, reader in zip(sums, readers, strict=True)
    ]
    names = [f"other{i}" for i in range(len(others))]
    result, mask = s.formula(epilogue, [*products, *names[: len(extras)]]), "mask"
    if round_tables:
        s.call(
            "sampling.store_best", *best_of_runs(s, out), result, "rows", is_row, "columns", out.width, RUN
        )
        s.call("is_read = sampling.needs_logits", "tl.minimum(rows, count - 1)", *round_tables)
        mask = "mask & is_read[:, None]"
    out.store("rows[:, None]", result, "columns[None, :]", mask)
    if for_norm and gain:
        scaled, squares = for_norm
        scaled.store("rows[:, None]", s.formula(gain[0], [result, *names[len(extras) :]]), "columns[None, :]")
        s.call("matmul.store_squares", squares["rows"], result, "mask", is_row, squares.width, RUN)


def _products(
    s: KernelSource, tile: Tile, out: TritonMatrix, x: TritonMatrix, readers: Sequence[_Weights]
) -> list[str]:
    """The lines after this know `rows`, `columns` and `mask`, and have the sums of this block's parts."""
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
    sums, zeros = (
        [f"sum{i}" for i in range(len(readers))],
        f"tl.zeros([{tile.outputs}, {tile.rows}], tl.float32)",
    )

    def one_part(part: str, names: Sequence[str]) -> None:
        s.write("\n".join(f"{name} = {zeros}" for name in names))
        end = length if x.width % length == 0 else f"tl.minimum({length}, {x.width} - {part} * {length})"
        with s.block(f"for step in tl.range(0, {end}, {tile.depth}, num_stages={tile.stages}):"):
            s.write(f"start = {part} * {length} + step")
            s.call("x = matmul.inputs", x["rows"], "rows < count", "start", x.width, tile.depth)
            for name, reader in zip(names, readers, strict=True):
                s.call(f"{name} = matmul.add_products", name, reader.at("start"), "x")

    if is_split or parts == 1:
        one_part("tl.program_id(2)", sums)
    else:
        s.write("\n".join(f"{name} = {zeros}" for name in sums))
        with s.block(f"for part in range({parts}):"):
            one_part("part", [f"part_{name}" for name in sums])
            s.write("\n".join(f"{name} += part_{name}" for name in sums))
    s.write(f"""
        columns = {first} + tl.arange(0, {tile.outputs})
        mask = (rows < count)[:, None] & (columns < {out.width})[None, :]
    """)
    return sums


def _add_parts(s: KernelSource, sums: Sequence[str], rows: int, out: TritonMatrix) -> None:
    """The lines after this run in the block that ends last."""
    stride, tiles, parts = rows * out.pitch, s.kernel.grid.y, s.kernel.grid.z
    partials = s.scratch("partials", len(sums) * parts * stride)
    s.write(f"places = {partials} + rows[None, :] * {out.pitch} + columns[:, None]")
    for i, name in enumerate(sums):
        s.call("tl.store", f"places + ({i * parts} + tl.program_id(2)) * {stride}", name, "tl.trans(mask)")
    s.write(f"if matmul.is_last_part({s.scratch('counters', blocks(rows, 8) * tiles, 'int32')}, {parts}):")
    for i, name in enumerate(sums):
        s.call(
            f"{name} = matmul.sum_parts", f"places + {i * parts * stride}", "tl.trans(mask)", parts, stride
        )


def _prefetch(s: KernelSource, readers: Sequence[_Weights], length: int, shortest: int) -> None:
    """Weights wait for no kernel, so memory need not idle between two.

    Each part has at least `shortest` columns.
    """
    runs = s.kernel.grid.y * s.kernel.grid.z * sum(each.runs for each in readers)
    for reader in readers:
        if size := min(s.tuning.prefetch_bytes // runs, reader.bytes_in(shortest)) // 128 * 128:
            rows = f"{reader.rows()}.to(tl.pointer_type(tl.uint8))"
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
def route(
    s: KernelSource,
    out: TritonMatrix,
    x: TritonMatrix,
    experts: TritonMatrix,
    ids: TritonMatrix,
    outputs: int,
) -> None:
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
    if (is_last and few >= ids.shape.capacity) or not (tile := _tile(s, number, [experts], outputs, 1 << 30)):
        return
    s.kernel.rows = (few + 1, 1 << 30) if is_last else (1, few)
    s.kernel.grid = Grid(blocks(outputs, tile.outputs), count, tile.rows * count, ids.width)
    reader = _Weights(
        experts, tile, f"tl.program_id(2) * {expert_rows(outputs)} + tl.program_id(1) * {tile.outputs}"
    )
    s.write(f"""
        listed = {routes} + tl.program_id(2) * {most + 1}
        size, columns = tl.load(listed), tl.program_id(1) * {tile.outputs} + tl.arange(0, {tile.outputs})
        for first in range(tl.program_id(0) * {tile.rows}, size, tl.num_programs(0) * {tile.rows}):
            is_row = first + tl.arange(0, {tile.rows}) < size
            choices = tl.load(listed + 1 + first + tl.arange(0, {tile.rows}), is_row, 0)
            rows, total = choices // {ids.width}, tl.zeros([{tile.outputs}, {tile.rows}], tl.float32)
            inputs = {x["rows"]} + choices % {x.width // experts.width} * {experts.width}
            for start in tl.range(0, {experts.width}, {tile.depth}, num_stages={tile.stages}):
                x = matmul.inputs(inputs, is_row, start, {experts.width}, {tile.depth})
                total = matmul.add_products(total, {reader.at("start")}, x)
            results = {out["rows"]} + choices % {ids.width} * {outputs}
            mask = is_row[:, None] & (columns < {outputs})[None, :]
            tl.store(results[:, None] + columns[None, :], {reader.by_row("total")}, mask)
    """)


for _number in range(2):
    writes("routed_linear")(partial(_routed_linear, _number))
