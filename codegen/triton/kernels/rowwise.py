"""Parts of the row-wise kernels, and of those that write the cache. References: ops.rowwise, ops.cache."""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import HIDDEN, SEQUENCE, SLOT, field, narrowed, places
from specc.ir.types import LARGEST_CACHED

_LARGEST_CACHED = tl.constexpr(LARGEST_CACHED)


@triton.jit
def mean_power(
    values: tl.tensor, centre: tl.tensor, SQUARED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        terms = tl.where(columns < WIDTH, tl.load(values + columns, columns < WIDTH, 0.0) - centre, 0.0)
        total += terms * terms if SQUARED else terms
    return tl.sum(total) / WIDTH


@triton.jit
def largest(values: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    best = tl.full([BLOCK], HIDDEN, tl.float32)
    for start in tl.range(0, WIDTH, BLOCK, num_stages=3):
        columns = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, tl.load(values + columns, columns < WIDTH, HIDDEN))
    return tl.max(best)


@triton.jit
def rotated(
    values: tl.tensor,
    partners: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    within: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    straight = values * tl.load(cos + within, within < SIZE, 0.0)
    return straight + tl.where(within < SIZE // 2, -partners, partners) * tl.load(
        sin + within, within < SIZE, 0.0
    )


@triton.jit
def slot_of(rows: tl.tensor, row: tl.tensor, page_table: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    return places(page_table + field(rows, row, SEQUENCE) * PAGES, field(rows, row, SLOT), row >= 0)


@triton.jit
def store_entries(
    entry: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """A slot's `entry` holds every head's key, then every head's value."""
    DTYPE: tl.constexpr = entry.dtype.element_ty
    keys, values = keys.to(tl.float32), values.to(tl.float32)
    is_finite = (tl.abs(keys) < _LARGEST_CACHED) & (tl.abs(values) < _LARGEST_CACHED)
    keys = tl.where(is_finite, narrowed(keys, DTYPE).to(tl.float32), float("nan"))  # narrowing drops a NaN
    tl.store(entry + columns, keys.to(DTYPE), mask)
    tl.store(entry + WIDTH + columns, narrowed(tl.where(is_finite, values, 0.0), DTYPE), mask)


@triton.jit
def store_head(
    entry: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """As `store_entries`, for a key and a value of any widths. The key's last column is in no value."""
    DTYPE: tl.constexpr = entry.dtype.element_ty
    columns = tl.arange(0, COLUMNS)
    key = tl.load(keys + head * KEY_SIZE + columns, columns < KEY_SIZE, 0.0)
    value = tl.load(values + head * VALUE_SIZE + columns, columns < VALUE_SIZE, 0.0)
    is_finite = (tl.abs(key) < _LARGEST_CACHED) & (tl.abs(value) < _LARGEST_CACHED)
    is_spoiled = (tl.min(is_finite.to(tl.int32)) == 0) & (columns == KEY_SIZE - 1)
    key = tl.where(is_spoiled, float("nan"), narrowed(tl.where(is_finite, key, 0.0), DTYPE).to(tl.float32))
    tl.store(entry + head * KEY_SIZE + columns, key.to(DTYPE), columns < KEY_SIZE)
    value = narrowed(tl.where(is_finite, value, 0.0), DTYPE)
    tl.store(entry + HEADS * KEY_SIZE + head * VALUE_SIZE + columns, value, columns < VALUE_SIZE)


@triton.jit
def move_entries(
    cache: tl.tensor,
    moves: tl.tensor,
    count: tl.tensor,
    page_table: tl.tensor,
    WIDTH: tl.constexpr,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block makes a sequence's moves, in order, since one's source may be the next one's destination."""
    columns, total = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.load(count)
    for first in range(tl.program_id(0), total, tl.num_programs(0)):
        sequence = tl.load(moves + 3 * first)
        pages = page_table + sequence * PAGES
        move = tl.where(tl.load(moves + 3 * first - 3, first > 0, -1) == sequence, total, first)
        while tl.load(moves + 3 * move, move < total, -1) == sequence:
            source, destination = tl.load(moves + 3 * move + 1), tl.load(moves + 3 * move + 2)
            entry = tl.load(cache + places(pages, source, source >= 0) * WIDTH + columns, columns < WIDTH)
            tl.debug_barrier()
            tl.store(
                cache + places(pages, destination, source >= 0) * WIDTH + columns, entry, columns < WIDTH
            )
            move += 1


@triton.jit
def spread(
    out: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills the columns from `first`, and then places the values that fall among them."""
    tl.store(out + first + tl.arange(0, BLOCK), HIDDEN, first + tl.arange(0, BLOCK) < WIDTH)
    tl.debug_barrier()
    for start in range(0, VALUES, BLOCK):
        at = start + tl.arange(0, BLOCK)
        columns = tl.load(ids + at, at < VALUES, -1)
        is_ours = (columns >= first) & (columns < tl.minimum(first + BLOCK, WIDTH))
        tl.store(out + columns, tl.load(values + at, is_ours, 0.0), is_ours)
