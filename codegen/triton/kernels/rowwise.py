"""Parts of the row-wise kernels, and of those that write the cache. References: ops.rowwise, ops.cache."""

import triton
import triton.language as tl

from specc.codegen.triton.kernels.common import HIDDEN, SEQUENCE, SLOT, field, narrowed, places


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
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        best = tl.maximum(best, tl.load(values + columns, columns < WIDTH, HIDDEN))
    return tl.max(best)


@triton.jit
def rotated(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, columns: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    within = columns % SIZE
    is_low = within < SIZE // 2
    partner = tl.load(x + columns + tl.where(is_low, SIZE // 2, -(SIZE // 2)), mask, 0.0)
    straight = tl.load(x + columns, mask, 0.0) * tl.load(cos + within, mask, 0.0)
    return straight + tl.where(is_low, -partner, partner) * tl.load(sin + within, mask, 0.0)


@triton.jit
def store_entries(
    cache: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    page_table: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """A slot holds every head's key, then every head's value."""
    entry = (
        cache
        + places(page_table + field(rows, row, SEQUENCE) * PAGES, field(rows, row, SLOT), row >= 0)
        * 2
        * WIDTH
    )
    tl.store(entry + columns, narrowed(keys, cache.dtype.element_ty), columns < WIDTH)
    tl.store(entry + WIDTH + columns, narrowed(values, cache.dtype.element_ty), columns < WIDTH)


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
    """In order, since one move's source may be the next one's destination."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for move in range(tl.load(count)):
        pages = page_table + tl.load(moves + 3 * move) * PAGES
        source, destination = tl.load(moves + 3 * move + 1), tl.load(moves + 3 * move + 2)
        entry = tl.load(cache + places(pages, source, source >= 0) * WIDTH + columns, columns < WIDTH)
        tl.debug_barrier()
        tl.store(cache + places(pages, destination, source >= 0) * WIDTH + columns, entry, columns < WIDTH)


@triton.jit
def spread(
    out: tl.tensor,
    values: tl.tensor,
    ids: tl.tensor,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each block fills its own columns, and then places the values that fall among them."""
    first = tl.program_id(1) * BLOCK
    tl.store(out + first + tl.arange(0, BLOCK), HIDDEN, first + tl.arange(0, BLOCK) < WIDTH)
    tl.debug_barrier()
    for start in range(0, VALUES, BLOCK):
        at = start + tl.arange(0, BLOCK)
        columns = tl.load(ids + at, at < VALUES, -1)
        is_ours = (columns >= first) & (columns < tl.minimum(first + BLOCK, WIDTH))
        tl.store(out + columns, tl.load(values + at, is_ours, 0.0), is_ours)
