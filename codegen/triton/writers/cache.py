"""Attention, and writing and moving the KV cache."""

import math
from collections.abc import Sequence
from typing import Any

from specc.codegen.plan.architectures import ARCHITECTURES
from specc.codegen.plan.gpu import Grid
from specc.codegen.triton.source import KernelSource, TritonMatrix, writes
from specc.codegen.triton.tiles import (
    BLOCKS_TO_FILL_A_GPU,
    AttentionTile,
    attention_tile,
    blocks,
    power_of_two,
)
from specc.codegen.triton.writers.rowwise import each_element, rotated
from specc.ir.attention import Attention, KvHeads
from specc.ir.types import PAGE_SIZE

_JOINED_HEADS = 4  # by one block


@writes("write_cache", side_by_side=True)
def write_cache(
    s: KernelSource,
    cache: TritonMatrix,
    keys: TritonMatrix,
    values: TritonMatrix | None,
    rows: TritonMatrix,
    page_table: TritonMatrix,
    heads: KvHeads,
    rotation: Sequence[Any] = (),
) -> None:
    """With the further arguments of a `rope`, it rotates the keys on their way."""
    slot = f"rowwise.slot_of({rows}, row, {page_table}, {page_table.width})"
    entry = f"{cache} + {slot} * {cache.width // PAGE_SIZE}"
    if values is None or heads.key_width != heads.value_width:
        s.each_row(rows, heads.count)
        widths = heads.key_width, heads.value_width if values else 0
        given = entry, keys["row"], (values or keys)["row"], "tile"
        s.call("rowwise.store_head", *given, heads.count, *widths, power_of_two(max(widths)))
        return
    if not rotation:
        each_element(s, rows, keys.width)
    entries = rotated(s, rows, keys, *rotation) if rotation else keys.load("row"), values.load("row")
    s.call("rowwise.store_entries", entry, *entries, "columns", "mask", keys.width)


@writes("move_entries")
def move_entries(s: KernelSource, *operands: Any) -> None:
    """In any number of caches of one shape."""
    first, *others, moves, page_table, _ = operands
    block = power_of_two(width := first.width // PAGE_SIZE, most=2048)
    s.kernel.grid = Grid(blocks(width, block), 1 + len(others), most=32)
    s.write(f"cache = {first}")
    for number, cache in enumerate(others, 1):
        s.write(f"cache = tl.where(tl.program_id(2) == {number}, {cache}, cache)")
    s.call("rowwise.move_entries", "cache", moves, moves.count, page_table, width, page_table.width, block)


@writes("plan_attention")
def plan(s: KernelSource, tiles: TritonMatrix, rows: TritonMatrix, *sizes: int) -> None:
    s.kernel.grid = Grid(most=1)
    s.call("attention.plan", tiles, rows, rows.count, *sizes, power_of_two(rows.shape.capacity, most=512))


def _tiling(
    s: KernelSource, queries: TritonMatrix, cache: TritonMatrix, page_table: TritonMatrix, spec: Attention
) -> tuple[AttentionTile, str, str]:
    t = attention_tile(queries.width, cache.shape, page_table.width, spec, s.architecture, s.tuning)
    results = min(queries.shape.capacity, t.few * t.rows) * t.groups * t.group * t.parts
    s.waits_itself = s.starts_early and s.tuning.overlaps
    return t, s.scratch("partials", results * t.heads.value_width), s.scratch("scales", 2 * results)


def _per_head(**operands: TritonMatrix | None) -> list[str]:
    """Keyword arguments for those in use. One that is the same for every row has a pitch of 0."""
    return [
        f"{name}={each}, {name.upper()}_PITCH={0 if each.shape.is_weight else each.pitch}"
        for name, each in operands.items()
        if each
    ]


@writes("attention", may_narrow=True, rounds_input=True)
def attend(
    s: KernelSource,
    out: TritonMatrix,
    queries: TritonMatrix,
    cache: TritonMatrix,
    rows: TritonMatrix,
    page_table: TritonMatrix,
    spec: Attention,
    tiles: TritonMatrix,
    per_head: Sequence[TritonMatrix] = (),
) -> None:
    (t, *scratch), heads, reach = _tiling(s, queries, cache, page_table, spec), spec.heads, spec.reach
    sinks, slopes, biases = spec.operands(per_head)
    unit = math.gcd(heads.key_width, heads.value_width)
    sizes = t.groups, t.shares, t.group, heads.key_width, heads.value_width, unit, heads.values_in_keys
    options = spec.scale, reach.window, reach.chunk, reach.causal, spec.softcap, reach.anchored, spec.relative
    s.kernel.grid = Grid(per_row=t.groups * t.parts, most=4 * BLOCKS_TO_FILL_A_GPU)
    s.registers, stages = 255, 3 if ARCHITECTURES[s.architecture] > 200 << 10 else 2
    operands = (
        out,
        *scratch,
        queries,
        cache,
        rows,
        tiles,
        page_table,
        out.pitch,
        queries.pitch,
        page_table.width,
    )
    tiling = t.lanes, t.columns, t.value_columns, t.chunk, t.parts, stages, s.waits_itself
    s.call(
        "attention.attend",
        *operands,
        *sizes,
        *options,
        *tiling,
        *_per_head(sinks=sinks, slopes=slopes, biases=biases),
    )


@writes("attention")
def join(s: KernelSource, *operands: Any) -> None:
    out, queries, cache, rows, page_table, spec, tiles, *per_head = operands
    t, *scratch = _tiling(s, queries, cache, page_table, spec)
    heads, (sinks, *_) = t.groups * t.group, spec.operands(*per_head or [()])
    if t.parts > 1:
        s.kernel.grid = Grid(rows_per_block=_JOINED_HEADS, per_row=heads, most=2 * BLOCKS_TO_FILL_A_GPU)
        sizes = out.pitch, heads, spec.heads.value_width, _JOINED_HEADS, t.value_columns, t.parts
        s.call(
            "attention.join",
            out,
            *scratch,
            rows.count,
            tiles,
            *sizes,
            s.waits_itself,
            *_per_head(sinks=sinks),
        )
