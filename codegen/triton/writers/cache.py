"""Attention, and writing and moving the cache."""

from specc.codegen.gpu_plan import Grid
from specc.codegen.triton.source import Matrix, Source, blocks, power_of_two, writes
from specc.codegen.triton.writers.rowwise import each_element, rotated
from specc.ir.types import ITEM_BYTES, PAGE_SIZE

_MOST_PARTS = 16  # with 8 key heads, one sequence then has a block for nearly every multiprocessor
_CHUNK_BYTES = 16 << 10


@writes("write_cache")
def write_cache(
    s: Source,
    cache: Matrix,
    keys: Matrix,
    values: Matrix,
    rows: Matrix,
    page_table: Matrix,
    heads: int,
    *angles: Matrix,
) -> None:
    """With the cosines and sines of RoPE, it rotates the keys on their way."""
    each_element(s, rows, keys.width)
    entries = rotated(keys, *angles) if angles else keys.load("row"), values.load("row")
    s.call(
        "rowwise.store_entries",
        cache,
        *entries,
        rows,
        "row",
        page_table,
        "columns",
        keys.width,
        page_table.width,
    )


@writes("move_entries")
def move_entries(s: Source, cache: Matrix, moves: Matrix, page_table: Matrix, heads: int) -> None:
    width = cache.width // PAGE_SIZE
    block = power_of_two(width, most=1024)
    s.kernel.grid = Grid(blocks(width, block), most=1)
    s.call("rowwise.move_entries", cache, moves, moves.count, page_table, width, page_table.width, block)


class _Tiling:
    def __init__(self, s: Source, queries: Matrix, cache: Matrix, page_table: Matrix, heads: int) -> None:
        self.size = cache.width // (2 * PAGE_SIZE * heads)
        self.group, self.columns = queries.width // (heads * self.size), power_of_two(self.size, 16)
        head_bytes = self.columns * ITEM_BYTES[cache.shape.dtype]
        self.chunk = power_of_two(_CHUNK_BYTES // head_bytes, 16, 64)
        self.tile = power_of_two(self.group, 32 if head_bytes <= 256 else 16)
        self.parts = power_of_two(blocks(page_table.width * PAGE_SIZE, 2 * self.chunk), most=_MOST_PARTS)
        results = queries.shape.capacity * heads * self.group * self.parts
        self.scratch = s.scratch("partials", results * self.size), s.scratch("scales", 2 * results)


@writes("attention")
def attend(
    s: Source,
    out: Matrix,
    queries: Matrix,
    cache: Matrix,
    rows: Matrix,
    page_table: Matrix,
    heads: int,
    *options: object,
) -> None:
    t = _Tiling(s, queries, cache, page_table, heads)
    s.each_row(rows, heads, t.parts)
    s.registers = 255  # or ptxas spills a little to fit more blocks
    operands = (
        *t.scratch,
        queries,
        cache,
        rows,
        rows.count,
        "row",
        page_table,
        queries.pitch,
        page_table.width,
    )
    tiling = (power_of_two(rows.shape.capacity), t.tile, t.columns, t.chunk, t.parts)
    s.call("attention.attend", *operands, heads, t.group, t.size, *options, *tiling)


@writes("attention")
def join(
    s: Source,
    out: Matrix,
    queries: Matrix,
    cache: Matrix,
    rows: Matrix,
    page_table: Matrix,
    heads: int,
    *options: object,
) -> None:
    t = _Tiling(s, queries, cache, page_table, heads)
    s.each_row(rows, heads * t.group)
    s.call("attention.join", out["row"], *t.scratch, "row", t.size, t.columns, t.parts)
